// The PTX behind the tensor-core parts. Kernels use gemm.cuh and attention.cuh.
// Shared memory is named by 32-bit addresses, from shared_address().
#pragma once
#include <cstdint>
#include <cuda.h>
#include <cuda_runtime.h>
#include <stdexcept>
#include <string>

#include <cuco_ray/memory_ptx.cuh>

namespace cuco_ray::ptx {

// Whether this file is being compiled for Hopper alone. Host code sees the same answer.
constexpr int architectures[] = {__CUDA_ARCH_LIST__};
constexpr bool hopper = sizeof architectures == sizeof(int) && architectures[0] == 900;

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
CUCO_PTX void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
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

// d[16, 8] += a[16, K] * b[8, K]^T, where K is 32 bytes of T. fp8 needs Ada or later.
template <class T> CUCO_PTX void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define CUCO_MMA(FORM)                                                                                   \
  asm("mma.sync.aligned." FORM ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>) CUCO_MMA("m16n8k16.row.col.f32.bf16.bf16");
  else if constexpr (std::is_same_v<T, fp16>) CUCO_MMA("m16n8k16.row.col.f32.f16.f16");
  else CUCO_MMA("m16n8k32.row.col.f32.e4m3.e4m3");
#undef CUCO_MMA
}

CUCO_PTX void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// True for one thread of the warp. The compiler then knows that it is alone, and issues its TMA without a loop over lanes.
CUCO_PTX bool elect() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Hopper: the copy engine (TMA).

CUCO_PTX void tma_prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
// Brings a box into L2.
CUCO_PTX void tma_prefetch(const CUtensorMap& map, int col, int row, int matrix) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(col), "r"(row), "r"(matrix) : "memory");
}

CUCO_PTX void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int col, int row) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row) : "memory");
}
CUCO_PTX void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int col, int row, int matrix) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row), "r"(matrix) : "memory");
}
// Writes to `to` and completes on `barrier` in every block of the cluster that has its bit in `blocks`.
CUCO_PTX void tma_multicast(uint32_t to, const CUtensorMap& map, uint32_t barrier, int col, int row, int matrix, uint16_t blocks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4, %5}], [%2], %6;"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row), "r"(matrix), "h"(blocks) : "memory");
}

// A map of dense [rows, cols], or with `matrices` of [matrices, rows, cols] for the 3-D load. A box row is 32, 64 or
// 128 bytes and is swizzled by that width. What lies outside reads as zero. Cheap enough for every step.
// Matrices are `matrix_rows` apart, by default `rows`.
template <class T>
CUtensorMap tensor_map(const T* data, uint64_t rows, uint64_t cols, uint32_t box_rows, uint32_t box_cols, uint64_t matrices = 0,
                       uint64_t matrix_rows = 0) {
  static_assert(sizeof(T) <= 2);
  static const auto encode = [] {  // kernels are not linked with the driver
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled: it needs CUDA 12 or later");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cols, rows, matrices}, strides[] = {sizeof(T) * cols, sizeof(T) * cols * (matrix_rows ? matrix_rows : rows)};
  const cuuint32_t box[] = {box_cols, box_rows, 1}, steps[] = {1, 1, 1};
  const auto swizzle = box_cols * sizeof(T) == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box_cols * sizeof(T) == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto type = sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult result = encode(&map, type, matrices ? 3 : 2, const_cast<T*>(data), sizes,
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

CUCO_PTX void store_shared(uint32_t to, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(x), "f"(y) : "memory");
}

// The inverse of ldmatrix.
CUCO_PTX void stmatrix(uint32_t row, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(r0), "r"(r1), "r"(r2), "r"(r3) : "memory");
}
CUCO_PTX void stmatrix(uint32_t row, uint32_t r0, uint32_t r1) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(r0), "r"(r1) : "memory");
}

}  // namespace cuco_ray::ptx
