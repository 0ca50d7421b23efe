// Arithmetic in few instructions, for fused kernels, which have too few warps to hide the usual forms.
#pragma once
#include <cuco_ray/loops.cuh>
#include <cuco_ray/vector.cuh>

namespace cuco_ray::loops {

// Exactly float(bf16(value)). Converting a pair is four times as fast as converting one value.
__device__ __forceinline__ float rounded(float value) { return __uint_as_float(pack_pair<bf16>(0, value)); }

// Exactly float(values[lane]).
template <int Lanes> __device__ __forceinline__ float widened(const Fetched<bf16, Lanes>& values, int lane) {
  if constexpr (Lanes == 1) {
    return float(values[0]);
  } else {
    const uint32_t pair = bits<Pack<uint32_t, Lanes / 2>>(values.loaded)[lane / 2];
    return __uint_as_float(lane % 2 ? pair & 0xffff0000u : pair << 16);
  }
}

template <int Lanes> __device__ __forceinline__ float widened(const Fetched<int8_t, Lanes>& values, int lane) {
  if constexpr (Lanes < 4) {
    return float(values[lane]);
  } else {  // the byte, made unsigned, becomes the last of the float 2^23
    const uint32_t four = bits<Pack<uint32_t, Lanes / 4>>(values.loaded)[lane / 4] ^ 0x80808080u;
    return __uint_as_float(__byte_perm(four, 0x4b000000u, 0x7440 + lane % 4)) - (8388608.0f + 128);
  }
}

// These two are right to about five digits. A result below 2^-126 is 0.
__device__ __forceinline__ float quick_exp(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.442695041f));
  return value;
}
__device__ __forceinline__ float quick_tanh(float value) {
  return fabsf(value) < 0.01f ? value : 1 - __fdividef(2, 1 + quick_exp(2 * value));
}

}  // namespace cuco_ray::loops
