// What nvcc takes beyond the plainest CUDA. It needs no NCCL, so that nvcc compiles it quickly.
#pragma once
#include <cassert>
#include <cooperative_groups.h>
#include <cooperative_groups/scan.h>
#include <cuda/std/cstdint>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_profiler_api.h>
#include <math_constants.h>

#if __CUDACC_VER_MAJOR__ < 12 || CUDART_VERSION < 12000 || !defined(__NVCC__) || !defined(__CUDA_FP8_TYPES_EXIST__)
#error a macro of nvcc is missing
#endif
#if __CUDA_ARCH__ >= 900 && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define SIDE 1
#else
#define SIDE 0
#endif
#define BOUNDED __global__ __launch_bounds__(64)
#define TILE(name) __shared__ alignas(16) float name[64]

struct Timer {
  int ticks;
  __device__ int clock() const { return ticks; }
  __device__ float rsqrt(float a, float b) const { return a + b; }
};

template <int Side> BOUNDED void dialect(int side_of_host) {
  TILE(tile);
  assert(SIDE == 1 && Side == 0 && side_of_host == 0);
  assert(Timer{3}.clock() == 3 && Timer().rsqrt(1, 2) == 3 && rsqrtf(4) == 0.5f && clock() >= 0 && __isShared(tile));
  const __nv_bfloat162 pair = __floats2bfloat162_rn(1, -2);
  assert(__nv_bfloat162_raw(__lowhigh2highlow(pair)).x == 0xc000 && __hgt2_mask(pair, -pair) == 0xffff);
  assert(__low2float(__hmul2_rn(pair, __high2bfloat162(pair))) == -2 && float(__float2bfloat16_rz(1.007f)) == 1);
  const auto bytes = __nv_cvt_bfloat16raw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  assert(__high2float(__half2(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3))) == -2);
  assert(__nv_cvt_float_to_fp8(1e5f, __NV_NOSAT, __NV_E5M2) == 0x7c && __fadd_ru(1, 1e-9f) > 1);
  assert(__vmaxs2(0xffff0002, 0x00010001) == 0x00010002 && __vcmpeq4(0x01020304, 0x01000300) == 0xff00ff00);
  assert(__fns(0b101100, 0, 2) == 3 && __double2hiint(CUDART_INF) == 0x7ff00000);
  const auto eight = cooperative_groups::tiled_partition<8>(cooperative_groups::this_thread_block());
  assert(cooperative_groups::exclusive_scan(eight, 2) == 2 * eight.thread_rank());
}

void never_called() {
  void* memory;
  cudaSetDevice(0), cudaMallocManaged(&memory, 4);
}

void launch_dialect(cudaStream_t stream) {
  cudaProfilerStart();
  dialect<SIDE><< <1, {32, 2}, 0, stream>> >(SIDE);
}
