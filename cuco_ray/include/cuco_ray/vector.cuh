// The types of the parts, and 16 bytes of them.
#pragma once
#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <type_traits>

#include <cuda/atomic>

namespace cuco_ray {

using bf16 = __nv_bfloat16;
using fp16 = __half;
using fp8 = __nv_fp8_e4m3;

// Two floats, rounded to bf16 or fp16, in one word.
template <class T> __device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Eight adjacent bf16 or fp16, or four floats: one 16-byte load or store.
template <class T> struct alignas(16) Vector16 {
  static constexpr int size = 16 / sizeof(T);
  uint32_t words[4];

  // The vector in memory at `first`, which is aligned to 16 bytes.
  __device__ __forceinline__ static Vector16& at(T* first) { return *reinterpret_cast<Vector16*>(first); }
  __device__ __forceinline__ static const Vector16& at(const T* first) { return *reinterpret_cast<const Vector16*>(first); }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) return __uint_as_float(words[i]);
    else if constexpr (std::is_same_v<T, bf16>) return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    else return __half2float(__ushort_as_half(uint16_t(words[i / 2] >> i % 2 * 16)));
  }

  // Rounds the floats value(0) to value(size - 1).
  template <class Value> __device__ __forceinline__ static Vector16 of(Value value) {
    Vector16 result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) result.words[i] = __float_as_uint(value(i));
      else result.words[i] = pack_pair<T>(value(2 * i), value(2 * i + 1));
    }
    return result;
  }

  // For bf16 and fp16. It rounds as adding floats would, with a seventh of the instructions.
  __device__ __forceinline__ Vector16 operator+(Vector16 other) const {
#if __CUDA_ARCH__ >= 900
    static_assert(sizeof(T) == 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, bf16>) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(other.words[i]) : "r"(words[i]));
      else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(other.words[i]) : "r"(words[i]));
    }
    return other;
#else
    return of([&](int i) { return (*this)[i] + other[i]; });
#endif
  }

  // Adds it to global memory: atomic for each value among all GPUs, and relaxed. Before Hopper it is slow.
  __device__ __forceinline__ void add_to(T* first) const {
#if __CUDA_ARCH__ >= 900
#define CUCO_ADD(TYPE)                                                           \
  asm volatile("red.relaxed.sys.global.add" TYPE " [%0], {%1, %2, %3, %4};"      \
               ::"l"(__cvta_generic_to_global(first)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory")
    if constexpr (std::is_same_v<T, float>) CUCO_ADD(".v4.f32");
    else if constexpr (std::is_same_v<T, bf16>) CUCO_ADD(".noftz.v4.bf16x2");
    else CUCO_ADD(".noftz.v4.f16x2");
#undef CUCO_ADD
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cuda::atomic_ref<uint32_t, cuda::thread_scope_system> word(at(first).words[i]);
      Vector16 seen = {};
      const auto sum = [&](int j) { return seen[j] + (*this)[j]; };
      seen.words[i] = word.load(cuda::memory_order_relaxed);
      while (!word.compare_exchange_weak(seen.words[i], of(sum).words[i], cuda::memory_order_relaxed)) {}
    }
#endif
  }
};

using Bf16x8 = Vector16<bf16>;

}  // namespace cuco_ray
