// CUDA's keywords, built-in variables, barriers and warp primitives.
#pragma once
#include <string.h>
#include <time.h>

#include "halves.h"

#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __CUDACC_VER_BUILD__ 88
#define __CUDA_API_VER_MAJOR__ 13
#define __CUDA_API_VER_MINOR__ 0
// These outlast preprocessing, and rewrite.py replaces them.
#define __global__ __global__
#define __device__ __device__
#define __host__ __host__
#define __shared__ __shared__
#define __launch_bounds__(...) __launch_bounds__(__VA_ARGS__)
#define __cluster_dims__(...) __cluster_dims__(__VA_ARGS__)
#define __maxnreg__(...) __maxnreg__(__VA_ARGS__)
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __inline_hint__
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define __builtin_assume(condition) ((void)0)

// It has a value, so it comes first and no __shared__ variable has offset 0, which the runtime reserves.
__attribute__((used)) inline thread_local char cuco_sim_first_thread_local = 1;

// The runtime rewrites these at each switch of fibers; to any one fiber they are constant.
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

inline void __syncthreads(int line = __builtin_LINE()) { cuco_sim::sync_block(0, line); }
inline int __syncthreads_count(int vote) { return cuco_sim::sync_block(vote != 0); }
inline int __syncthreads_or(int vote) { return cuco_sim::sync_block(vote != 0) != 0; }
inline int __syncthreads_and(int vote) { return cuco_sim::sync_block(vote == 0) == 0; }
inline void __barrier_sync(unsigned id) { cuco_sim::barrier_sync(id, 0); }
inline void __barrier_sync_count(unsigned id, unsigned threads) { cuco_sim::barrier_sync(id, threads); }
inline void __syncwarp(unsigned mask = ~0u) { cuco_sim::warp_gather(mask, 0, nullptr); }
inline unsigned __activemask() { return cuco_sim::active_lanes(); }
inline void __nanosleep(unsigned nanoseconds) { cuco_sim::sleep(nanoseconds / 1000.0); }
inline long long clock64() { return cuco_sim::nanoseconds() * 2; }
[[noreturn]] inline void __trap() { cuco_sim::reject("crash", "a kernel called __trap()"); }
[[noreturn]] inline void __brkpt() { cuco_sim::reject("crash", "a kernel called __brkpt()"); }
inline void cudaGridDependencySynchronize() { cuco_sim::wait_for_last_kernel(); }
inline void cudaTriggerProgrammaticLaunchCompletion() {}

namespace cuco_sim {

template <size_t Bytes> using Word =
    std::conditional_t<Bytes == 1, uint8_t,
                       std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>>;
template <class T> uint64_t to_bits(T value) { return __builtin_bit_cast(Word<sizeof(T)>, value); }
template <class T> T from_bits(uint64_t bits) { return __builtin_bit_cast(T, Word<sizeof(T)>(bits)); }

template <class T> T shuffle(unsigned mask, T value, int source) {
  uint64_t lanes[32];
  const unsigned present = warp_gather(mask, to_bits(value), lanes);
  return present >> source & 1 ? from_bits<T>(lanes[source]) : value;
}

// Folds combine(result, lane, that lane's value) over the lanes of `mask`.
template <class T, class Result, class Combine> Result fold(unsigned mask, T value, Result result, Combine combine) {
  uint64_t lanes[32];
  for (unsigned left = warp_gather(mask, to_bits(value), lanes); left; left &= left - 1)
    result = combine(result, __builtin_ctz(left), from_bits<T>(lanes[__builtin_ctz(left)]));
  return result;
}

}  // namespace cuco_sim

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return cuco_sim::shuffle(mask, value, (cuco_sim::lane() & -width) | (source & (width - 1)));
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = cuco_sim::lane();
  return cuco_sim::shuffle(mask, value, unsigned(lane % width) >= delta ? lane - delta : lane);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = cuco_sim::lane();
  return cuco_sim::shuffle(mask, value, lane % width + delta < unsigned(width) ? lane + delta : lane);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = cuco_sim::lane(), source = lane ^ (bits & 31);
  return cuco_sim::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  return cuco_sim::fold(mask, value, 0u,
                        [=](unsigned all, int lane, T other) { return all | unsigned(other == value) << lane; });
}
template <class T> unsigned __match_all_sync(unsigned mask, T value, int* alike) {
  return (*alike = cuco_sim::fold(mask, value, true, [=](bool all, int, T other) { return all && other == value; }))
             ? mask
             : 0;
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return cuco_sim::fold(mask, vote, 0u,
                        [](unsigned all, int lane, int other) { return all | unsigned(other != 0) << lane; });
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

#define CUCO_SIM_REDUCE(name, start, result)                                            \
  template <class T> T __reduce_##name##_sync(unsigned mask, T value) {                 \
    return cuco_sim::fold(mask, value, T(start), [](T a, int, T b) { return result; }); \
  }
CUCO_SIM_REDUCE(add, 0, a + b)
CUCO_SIM_REDUCE(min, value, min(a, b))
CUCO_SIM_REDUCE(max, value, max(a, b))
CUCO_SIM_REDUCE(and, value, a& b)
CUCO_SIM_REDUCE(or, value, a | b)
CUCO_SIM_REDUCE(xor, 0, a ^ b)
#undef CUCO_SIM_REDUCE

template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldca(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> T __ldlu(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) {
  T value;
  cuco_sim::uncached_load(&value, from, sizeof value);
  return value;
}
template <class T> T __ldcv(const T* from) { return __ldcg(from); }
template <class T> void __stwb(T* to, std::type_identity_t<T> value) { *to = value; }
template <class T> void __stcg(T* to, std::type_identity_t<T> value) { *to = value; }
template <class T> void __stcs(T* to, std::type_identity_t<T> value) { *to = value; }
template <class T> void __stwt(T* to, std::type_identity_t<T> value) { *to = value; }

inline size_t __cvta_generic_to_global(const void* pointer) { return reinterpret_cast<size_t>(pointer); }
inline void* __cvta_global_to_generic(size_t address) { return reinterpret_cast<void*>(address); }
inline unsigned __isGlobal(const void* pointer) { return !__isShared(pointer); }
inline void __cluster_barrier_arrive() { cuco_sim::cluster_arrive(true); }
inline void __cluster_barrier_arrive_relaxed() { cuco_sim::cluster_arrive(false); }
inline unsigned __clusterSizeInBlocks() { return __clusterDim().x * __clusterDim().y * __clusterDim().z; }
