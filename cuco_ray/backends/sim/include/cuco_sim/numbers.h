// Vector types, and floats narrower than 32 bits.
#pragma once
#include <math.h>
#include <type_traits>

#include "calls.h"

#define __CUDA_FP16_TYPES_EXIST__
#define __CUDA_BF16_TYPES_EXIST__
#define __CUDA_FP8_TYPES_EXIST__

// Inlined even in host code, so that a report can name the caller's line.
#define CUCO_SIM_INLINE inline __attribute__((always_inline))

// The makers are not constexpr, nor are CUDA's: g++ would store a constant member by member, hiding misalignment.
#define CUCO_SIM_VECTORS(name, T)                                               \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; }                            \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CUCO_SIM_VECTORS(char, signed char)
CUCO_SIM_VECTORS(uchar, unsigned char)
CUCO_SIM_VECTORS(short, short)
CUCO_SIM_VECTORS(ushort, unsigned short)
CUCO_SIM_VECTORS(int, int)
CUCO_SIM_VECTORS(uint, unsigned)
CUCO_SIM_VECTORS(long, long)
CUCO_SIM_VECTORS(ulong, unsigned long)
CUCO_SIM_VECTORS(longlong, long long)
CUCO_SIM_VECTORS(ulonglong, unsigned long long)
CUCO_SIM_VECTORS(float, float)
CUCO_SIM_VECTORS(double, double)
#undef CUCO_SIM_VECTORS
struct int3 {
  int x, y, z;
};
struct float3 {
  float x, y, z;
};
constexpr int3 make_int3(int x, int y, int z) { return {x, y, z}; }
constexpr uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
constexpr float3 make_float3(float x, float y, float z) { return {x, y, z}; }

namespace cuco_sim {

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <Type Format> struct Raw {
  unsigned short x;
};

template <Type Format> struct Narrow {
  static constexpr Type type = Format;
  std::conditional_t<Format == Type::f16 || Format == Type::bf16, unsigned short, unsigned char> __x;

  Narrow() = default;
  template <Number T> Narrow(T value) : __x(narrow(Format, value)) {}
  template <Type Other> explicit Narrow(Narrow<Other> other) : Narrow(float(other)) {}
  constexpr Narrow(Raw<Format> raw) : __x(raw.x) {}
  operator Raw<Format>() const { return {__x}; }
  operator float() const {
    if constexpr (Format == Type::bf16)
      return __builtin_bit_cast(float, unsigned(__x) << 16);
    else
      return widen(Format, __x);
  }
  Narrow operator-() const { return -float(*this); }
};

template <Type Format> struct alignas(4) RawPair {
  unsigned short x, y;
};

template <Type Format> struct alignas(4) Pair {
  Narrow<Format> x, y;

  Pair() = default;
  constexpr Pair(Narrow<Format> x, Narrow<Format> y) : x(x), y(y) {}
  constexpr Pair(RawPair<Format> raw) : x(Raw<Format>{raw.x}), y(Raw<Format>{raw.y}) {}
  operator RawPair<Format>() const { return {x.__x, y.__x}; }
  bool operator==(Pair other) const { return x == other.x && y == other.y; }
  Pair operator-() const { return {-x, -y}; }
};

// These take exactly two narrow floats; mixed operands fall to the built-in operators on float.
#define CUCO_SIM_OPERATOR(op)                                                                        \
  template <Type F> Narrow<F> operator op(Narrow<F> a, Narrow<F> b) { return float(a) op float(b); } \
  template <Type F> Pair<F> operator op(Pair<F> a, Pair<F> b) { return {a.x op b.x, a.y op b.y}; }   \
  template <Type F> Narrow<F>& operator op## = (Narrow<F> & a, std::type_identity_t<Narrow<F>> b) {  \
    return a = a op b;                                                                               \
  }                                                                                                  \
  template <Type F> Pair<F>& operator op## = (Pair<F> & a, Pair<F> b) { return a = a op b; }
CUCO_SIM_OPERATOR(+)
CUCO_SIM_OPERATOR(-)
CUCO_SIM_OPERATOR(*)
CUCO_SIM_OPERATOR(/)
#undef CUCO_SIM_OPERATOR

// Two or four fp8 values.
template <Type Format, class Storage, class Floats> struct Packed {
  static constexpr int count = sizeof(Storage);
  struct Values {
    float at[count];
  };
  Storage __x;

  Packed() = default;
  explicit Packed(Floats floats) : __x(0) {
    const auto values = __builtin_bit_cast(Values, floats);
    for (int i = 0; i < count; ++i) __x |= narrow(Format, values.at[i]) << 8 * i;
  }
  template <Type F> explicit Packed(Pair<F> pair) : Packed(Floats{pair.x, pair.y}) {}
  template <Type F> explicit Packed(Pair<F> low, Pair<F> high) : Packed(Floats{low.x, low.y, high.x, high.y}) {}
  explicit operator Floats() const {
    Values values;
    for (int i = 0; i < count; ++i) values.at[i] = widen(Format, __x >> 8 * i & 255);
    return __builtin_bit_cast(Floats, values);
  }
  explicit operator Pair<Type::f16>() const { return {widen(Format, __x & 255), widen(Format, __x >> 8 & 255)}; }
};

template <class T> constexpr Type type_of() {
  if constexpr (std::is_class_v<T>)
    return T::type;
  else if constexpr (std::is_floating_point_v<T>)
    return sizeof(T) == 8 ? Type::f64 : Type::f32;
  else if constexpr (sizeof(T) == 1)
    return std::is_signed_v<T> ? Type::i8 : Type::u8;
  else if constexpr (sizeof(T) == 4)
    return std::is_signed_v<T> ? Type::i32 : Type::u32;
  else
    return std::is_signed_v<T> ? Type::i64 : Type::u64;
}

template <class T> Matrix matrix(const T* data, ptrdiff_t row_stride, ptrdiff_t col_stride) {
  return {data, type_of<T>(), row_stride, col_stride};
}

}  // namespace cuco_sim

using __half = cuco_sim::Narrow<cuco_sim::Type::f16>;
using __half2 = cuco_sim::Pair<cuco_sim::Type::f16>;
using __half_raw = cuco_sim::Raw<cuco_sim::Type::f16>;
using __nv_bfloat16 = cuco_sim::Narrow<cuco_sim::Type::bf16>;
using __nv_bfloat162 = cuco_sim::Pair<cuco_sim::Type::bf16>;
using __nv_bfloat16_raw = cuco_sim::Raw<cuco_sim::Type::bf16>;
using __half2_raw = cuco_sim::RawPair<cuco_sim::Type::f16>;
using __nv_bfloat162_raw = cuco_sim::RawPair<cuco_sim::Type::bf16>;
using __nv_fp8_e4m3 = cuco_sim::Narrow<cuco_sim::Type::e4m3>;
using __nv_fp8_e5m2 = cuco_sim::Narrow<cuco_sim::Type::e5m2>;
using __nv_fp8x2_e4m3 = cuco_sim::Packed<cuco_sim::Type::e4m3, unsigned short, float2>;
using __nv_fp8x2_e5m2 = cuco_sim::Packed<cuco_sim::Type::e5m2, unsigned short, float2>;
using __nv_fp8x4_e4m3 = cuco_sim::Packed<cuco_sim::Type::e4m3, unsigned, float4>;
using __nv_fp8x4_e5m2 = cuco_sim::Packed<cuco_sim::Type::e5m2, unsigned, float4>;
using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
using __nv_half = __half;
using __nv_half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
