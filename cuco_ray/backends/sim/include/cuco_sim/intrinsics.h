// CUDA's arithmetic, conversion and bit intrinsics.
#pragma once
#include <cfloat>
#include <climits>

#include "numbers.h"
#include "ptx.h"

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define CUDART_MAX_NORMAL_F FLT_MAX
#define CUDART_PI 3.1415926535897931
#define CUDART_SQRT_HALF_F 0.707106781f
#define CUDART_SQRT_TWO_F 1.414213562f
#define CUDART_SQRT_2OPI_F 0.797884561f
#define CUDART_PI_F 3.141592654f
#define CUDART_L2E_F 1.442695041f
#define CUDART_LN2_F 0.6931471806f

// The C library declares these names without defining them.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
// Newer C libraries have these, as calls.
#define rsqrtf cuco_sim_rsqrt
#define rsqrt cuco_sim_rsqrt
#define sinpif(x) sinf(CUDART_PI*(x))
#define cospif(x) cosf(CUDART_PI*(x))
inline float rsqrt(float a) { return 1 / sqrtf(a); }
template <class T>
  requires std::is_integral_v<T> || std::is_same_v<T, double>
double rsqrt(T a) {
  return 1 / sqrt(double(a));
}

template <cuco_sim::Number A, cuco_sim::Number B> constexpr std::common_type_t<A, B> min(A a, B b) {
  using T = std::common_type_t<A, B>;
  return T(b) < T(a) || a != a ? T(b) : T(a);
}
template <cuco_sim::Number A, cuco_sim::Number B> constexpr std::common_type_t<A, B> max(A a, B b) {
  using T = std::common_type_t<A, B>;
  return T(a) < T(b) || a != a ? T(b) : T(a);
}
constexpr unsigned umin(unsigned a, unsigned b) { return min(a, b); }
constexpr unsigned umax(unsigned a, unsigned b) { return max(a, b); }
constexpr long long llmin(long long a, long long b) { return min(a, b); }
constexpr long long llmax(long long a, long long b) { return max(a, b); }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float a) { return 1 / a; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline float __frsqrt_rn(float a) { return rsqrtf(a); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float rcbrtf(float a) { return 1 / cbrtf(a); }
inline float rhypotf(float a, float b) { return 1 / hypotf(a, b); }
inline void sincospif(float a, float* sine, float* cosine) { *sine = sinpif(a), *cosine = cospif(a); }
inline double normcdf(double a) { return erfc(-a * M_SQRT1_2) / 2; }
inline float __saturatef(float a) { return fminf(fmaxf(a, 0), 1); }
inline float normcdff(float a) { return erfcf(-a * 0.70710678f) / 2; }

inline int __float2int_rz(float a) { return a != a ? 0 : int(fmin(fmax(a, -2147483648.0), 2147483647.0)); }
inline int __float2int_rn(float a) { return __float2int_rz(rintf(a)); }
inline int __float2int_rd(float a) { return __float2int_rz(floorf(a)); }
inline int __float2int_ru(float a) { return __float2int_rz(ceilf(a)); }
inline unsigned __float2uint_rz(float a) { return unsigned(fmin(fmax(a, 0.0), 4294967295.0)); }
inline unsigned __float2uint_rn(float a) { return __float2uint_rz(rintf(a)); }
inline long long __float2ll_rz(float a) {
  return a >= 0x1p63f ? LLONG_MAX : a < -0x1p63f || a != a ? LLONG_MIN : (long long)a;
}
inline long long __float2ll_rn(float a) { return __float2ll_rz(rintf(a)); }
inline int __double2int_rz(double a) { return int(fmin(fmax(a, -2147483648.0), 2147483647.0)); }
inline int __double2int_rn(double a) { return __double2int_rz(rint(a)); }
inline float __double2float_rn(double a) { return a; }
inline float __ll2float_rn(long long a) { return a; }
inline float __ull2float_rn(unsigned long long a) { return a; }
inline double __int2double_rn(int a) { return a; }
inline double __ll2double_rn(long long a) { return a; }
inline float __int2float_rn(int a) { return a; }
inline float __uint2float_rn(unsigned a) { return a; }
constexpr int __float_as_int(float a) { return __builtin_bit_cast(int, a); }
constexpr unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
constexpr float __int_as_float(int a) { return __builtin_bit_cast(float, a); }
constexpr float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
constexpr long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }
constexpr double __longlong_as_double(long long a) { return __builtin_bit_cast(double, a); }
constexpr int __double2hiint(double a) { return __double_as_longlong(a) >> 32; }
constexpr int __double2loint(double a) { return __double_as_longlong(a); }
constexpr double __hiloint2double(unsigned high, unsigned low) {
  return __longlong_as_double(uint64_t(high) << 32 | low);
}

// The other roundings.
#define CUCO_SIM_DIRECTED(name, opcode)                                                                \
  inline float name(float a, float b = 0, float c = 0) {                                               \
    return __uint_as_float(                                                                            \
        cuco_sim::ptx::calculate(opcode, __float_as_uint(a), __float_as_uint(b), __float_as_uint(c))); \
  }
#define CUCO_SIM_ROUNDINGS(name, opcode)         \
  CUCO_SIM_DIRECTED(name##_rz, opcode ".rz.f32") \
  CUCO_SIM_DIRECTED(name##_rd, opcode ".rm.f32") CUCO_SIM_DIRECTED(name##_ru, opcode ".rp.f32")
CUCO_SIM_ROUNDINGS(__fadd, "add")
CUCO_SIM_ROUNDINGS(__fsub, "sub")
CUCO_SIM_ROUNDINGS(__fmul, "mul")
CUCO_SIM_ROUNDINGS(__fdiv, "div")
CUCO_SIM_ROUNDINGS(__fmaf, "fma")
CUCO_SIM_ROUNDINGS(__frcp, "rcp")
CUCO_SIM_ROUNDINGS(__fsqrt, "sqrt")
#undef CUCO_SIM_ROUNDINGS
#undef CUCO_SIM_DIRECTED

// On the halves or the bytes of a word.
#define CUCO_SIM_LANES(name, T, result)                           \
  inline unsigned name(unsigned left, unsigned right) {           \
    unsigned word = 0;                                            \
    for (int shift = 0; shift < 32; shift += 8 * sizeof(T)) {     \
      const int a = T(left >> shift), b = T(right >> shift);      \
      word |= unsigned(std::make_unsigned_t<T>(result)) << shift; \
    }                                                             \
    return word;                                                  \
  }
#define CUCO_SIM_SIMD(count, Signed, Unsigned)         \
  CUCO_SIM_LANES(__vadd##count, Unsigned, a + b)       \
  CUCO_SIM_LANES(__vsub##count, Unsigned, a - b)       \
  CUCO_SIM_LANES(__vmaxs##count, Signed, max(a, b))    \
  CUCO_SIM_LANES(__vmaxu##count, Unsigned, max(a, b))  \
  CUCO_SIM_LANES(__vmins##count, Signed, min(a, b))    \
  CUCO_SIM_LANES(__vminu##count, Unsigned, min(a, b))  \
  CUCO_SIM_LANES(__vcmpeq##count, Unsigned, -(a == b)) \
  CUCO_SIM_LANES(__vcmpne##count, Unsigned, -(a != b)) \
  CUCO_SIM_LANES(__vseteq##count, Unsigned, a == b)
CUCO_SIM_SIMD(2, int16_t, uint16_t)
CUCO_SIM_SIMD(4, int8_t, uint8_t)
#undef CUCO_SIM_SIMD
#undef CUCO_SIM_LANES

inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __popcll(unsigned long long a) { return __builtin_popcountll(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __ffsll(long long a) { return __builtin_ffsll(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
inline int __clzll(long long a) { return a ? __builtin_clzll(a) : 64; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }
inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) >> by % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) << by % 32 >> 32;
}
inline unsigned __brev(unsigned a) {
  unsigned reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (a >> i & 1) << (31 - i);
  return reversed;
}
inline unsigned long long __brevll(unsigned long long a) { return uint64_t(__brev(a)) << 32 | __brev(a >> 32); }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline unsigned __fns(unsigned mask, unsigned base, int offset) {
  if (!offset) return mask >> base & 1 ? base : ~0u;
  for (int left = abs(offset); base < 32; base += offset < 0 ? -1 : 1)
    if (mask >> base & 1 && !--left) return base;
  return ~0u;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  const auto pick = [=](int i) { return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}
inline int __dp4a(char4 a, char4 b, int c) { return c + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned c) { return c + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
inline int __dp4a(int a, int b, int c) { return __dp4a(__builtin_bit_cast(char4, a), __builtin_bit_cast(char4, b), c); }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned c) {
  return __dp4a(__builtin_bit_cast(uchar4, a), __builtin_bit_cast(uchar4, b), c);
}
