// The PTX behind the tensor-core parts. The simulator cannot run it, so kernels use gemm.cuh and attention.cuh.
// Shared memory is named by 32-bit addresses, from shared_address().
#pragma once
#include <cstdint>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <stdexcept>
#include <string>

namespace cuco_ray::ptx {

#define CUCO_PTX __device__ __forceinline__

// Whether this file is being compiled for Hopper alone. Host code sees the same answer.
constexpr int architectures[] = {__CUDA_ARCH_LIST__};
constexpr bool hopper = sizeof architectures == sizeof(int) && architectures[0] == 900;

CUCO_PTX uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

CUCO_PTX uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Adds eight bfloat16 values atomically, for all GPUs. Hopper and later.
CUCO_PTX void add_bf16x8(void* to, const uint32_t (&pairs)[4]) {
  asm volatile("red.relaxed.sys.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};"
               ::"l"(__cvta_generic_to_global(to)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// Named barriers, for whole warps.

CUCO_PTX void barrier_sync(int id, int threads) { asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

CUCO_PTX bool barrier_any(int id, int threads, bool vote) {
  uint32_t any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any) : "r"(id), "r"(threads), "r"(uint32_t(vote)) : "memory");
  return any;
}

// Ampere and later.

// Copies 16 bytes, or writes zeros and reads nothing.
CUCO_PTX void cp_async(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
CUCO_PTX void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> CUCO_PTX void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// Four 8x8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
CUCO_PTX void ldmatrix(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}
CUCO_PTX void ldmatrix_trans(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");
}

// d[16, 8] += a[16, 16] * b[8, 16]^T in bfloat16.
CUCO_PTX void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Hopper: memory barriers. A wait for parity 1 passes on a fresh barrier.

CUCO_PTX void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
CUCO_PTX void mbarrier_invalidate(uint32_t barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
CUCO_PTX void mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
CUCO_PTX void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
CUCO_PTX void mbarrier_arrive_in(uint32_t barrier, int block_of_cluster) {
  asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
               ::"r"(barrier), "r"(block_of_cluster) : "memory");
}
// Arrives, and makes the phase wait for `bytes` more from the copy engine.
CUCO_PTX void mbarrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
CUCO_PTX bool mbarrier_test(uint32_t barrier, int parity) {
  uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}
// No time-out: these order a block's own warps, which stall only behind a wait for a peer, and that one reports.
CUCO_PTX void mbarrier_wait(uint32_t barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(barrier), "r"(parity) : "memory");
}
CUCO_PTX void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Hopper: the copy engine (TMA).

// Order ordinary accesses before the copy engine's and the tensor cores'. Naming no memory would add a device-wide
// fence, which waits for all of the SM's stores.
CUCO_PTX void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
CUCO_PTX void fence_proxy_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
CUCO_PTX void tma_prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

CUCO_PTX void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int col, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row) : "memory");
}
CUCO_PTX void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int col, int row, int matrix) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row), "r"(matrix) : "memory");
}
// Writes to `to` and completes on `barrier` in every block of the cluster that has its bit in `blocks`.
CUCO_PTX void tma_multicast(uint32_t to, const CUtensorMap& map, uint32_t barrier, int col, int row, uint16_t blocks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row), "h"(blocks) : "memory");
}

// A map of dense bfloat16 [rows, cols], or with `matrices` of [matrices, rows, cols] for the 3-D load. A box row is
// 32, 64 or 128 bytes and is swizzled by that width. What lies outside reads as zero. Cheap enough for every step.
inline CUtensorMap tensor_map(const void* data, uint64_t rows, uint64_t cols, uint32_t box_rows, uint32_t box_cols,
                              uint64_t matrices = 0) {
  static const auto encode = [] {  // kernels are not linked with the driver
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled: it needs CUDA 12 or later");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cols, rows, matrices}, strides[] = {2 * cols, 2 * cols * rows};
  const cuuint32_t box[] = {box_cols, box_rows, 1}, steps[] = {1, 1, 1};
  const auto swizzle = box_cols == 64 ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box_cols == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, matrices ? 3 : 2, const_cast<void*>(data), sizes,
                                 strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(int(result)));
  return map;
}

// Hopper: warpgroup tensor cores.

// For a K-major operand, `stride_bytes` is 8 rows and `leading_bytes` is not used. `swizzle` is 32, 64 or 128 bytes.
CUCO_PTX uint64_t wgmma_descriptor(uint32_t address, uint32_t leading_bytes, uint32_t stride_bytes, int swizzle) {
  const uint64_t mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  return (address & 0x3ffff) >> 4 | uint64_t(leading_bytes >> 4) << 16 | uint64_t(stride_bytes >> 4) << 32 | mode << 62;
}
CUCO_PTX void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CUCO_PTX void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> CUCO_PTX void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }

// Keeps the compiler from moving uses of accumulators across a wgmma_wait.
template <int Count> CUCO_PTX void pin(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int Registers> CUCO_PTX void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers)); }
template <int Registers> CUCO_PTX void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers)); }

// The inverse of ldmatrix.
CUCO_PTX void stmatrix(uint32_t row, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(r0), "r"(r1), "r"(r2), "r"(r3) : "memory");
}
CUCO_PTX void stmatrix(uint32_t row, uint32_t r0, uint32_t r1) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(r0), "r"(r1) : "memory");
}

// wgmma(d, a, b, accumulate): d[64, N] (+)= a[64, 16] * b[N, 16]^T, both K-major in shared memory, for float d[N / 2].
// The instruction names each accumulator, so every N extends the lists of the one before.
#define CUCO_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define CUCO_NAMES_32 CUCO_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define CUCO_NAMES_48 CUCO_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define CUCO_NAMES_64 CUCO_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define CUCO_NAMES_80 CUCO_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define CUCO_NAMES_96 CUCO_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define CUCO_NAMES_112 CUCO_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define CUCO_NAMES_128 CUCO_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define CUCO_NAMES_144 CUCO_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define CUCO_NAMES_160 CUCO_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define CUCO_NAMES_176 CUCO_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define CUCO_NAMES_192 CUCO_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define CUCO_NAMES_208 CUCO_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define CUCO_NAMES_224 CUCO_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define CUCO_NAMES_240 CUCO_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define CUCO_NAMES_256 CUCO_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define CUCO_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define CUCO_SUMS_16 CUCO_EIGHT(0)
#define CUCO_SUMS_32 CUCO_SUMS_16, CUCO_EIGHT(8)
#define CUCO_SUMS_48 CUCO_SUMS_32, CUCO_EIGHT(16)
#define CUCO_SUMS_64 CUCO_SUMS_48, CUCO_EIGHT(24)
#define CUCO_SUMS_80 CUCO_SUMS_64, CUCO_EIGHT(32)
#define CUCO_SUMS_96 CUCO_SUMS_80, CUCO_EIGHT(40)
#define CUCO_SUMS_112 CUCO_SUMS_96, CUCO_EIGHT(48)
#define CUCO_SUMS_128 CUCO_SUMS_112, CUCO_EIGHT(56)
#define CUCO_SUMS_144 CUCO_SUMS_128, CUCO_EIGHT(64)
#define CUCO_SUMS_160 CUCO_SUMS_144, CUCO_EIGHT(72)
#define CUCO_SUMS_176 CUCO_SUMS_160, CUCO_EIGHT(80)
#define CUCO_SUMS_192 CUCO_SUMS_176, CUCO_EIGHT(88)
#define CUCO_SUMS_208 CUCO_SUMS_192, CUCO_EIGHT(96)
#define CUCO_SUMS_224 CUCO_SUMS_208, CUCO_EIGHT(104)
#define CUCO_SUMS_240 CUCO_SUMS_224, CUCO_EIGHT(112)
#define CUCO_SUMS_256 CUCO_SUMS_240, CUCO_EIGHT(120)
#define CUCO_WGMMA(N, A, B, ACCUMULATE)                                                              \
  CUCO_PTX void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {                  \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %" #ACCUMULATE ", 0;"                                \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" CUCO_NAMES_##N "}, %" #A \
                 ", %" #B ", p, 1, 1, 0, 0;}"                                                        \
                 : CUCO_SUMS_##N : "l"(a), "l"(b), "r"(uint32_t(accumulate)));                       \
  }
CUCO_WGMMA(32, 16, 17, 18)
CUCO_WGMMA(64, 32, 33, 34)
CUCO_WGMMA(96, 48, 49, 50)
CUCO_WGMMA(128, 64, 65, 66)
CUCO_WGMMA(144, 72, 73, 74)
CUCO_WGMMA(160, 80, 81, 82)
CUCO_WGMMA(176, 88, 89, 90)
CUCO_WGMMA(192, 96, 97, 98)
CUCO_WGMMA(208, 104, 105, 106)
CUCO_WGMMA(224, 112, 113, 114)
CUCO_WGMMA(240, 120, 121, 122)
CUCO_WGMMA(256, 128, 129, 130)

}  // namespace cuco_ray::ptx
