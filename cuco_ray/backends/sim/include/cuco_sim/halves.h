// CUDA's functions on floats of 16 and 8 bits.
#pragma once
#include "intrinsics.h"

namespace cuco_sim {
template <class T> T directed(const char* opcode, float a) {
  return __builtin_bit_cast(T, uint16_t(ptx::calculate(opcode, __float_as_uint(a))));
}
}  // namespace cuco_sim

#define CUCO_SIM_COMPARE(T2, test)                                                             \
  inline T2 __h##test##2(T2 a, T2 b) { return {__h##test(a.x, b.x), __h##test(a.y, b.y)}; }    \
  inline bool __hb##test##2(T2 a, T2 b) { return __h##test(a.x, b.x) && __h##test(a.y, b.y); } \
  inline unsigned __h##test##2_mask(T2 a, T2 b) {                                              \
    return __h##test(a.x, b.x) * 0xFFFFu | __h##test(a.y, b.y) * 0xFFFF0000u;                  \
  }
#define CUCO_SIM_VARIANT(T, T2, name, suffix, result) \
  inline T name##suffix(T a, T b) { return result; }  \
  inline T2 name##2##suffix(T2 a, T2 b) { return {name##suffix(a.x, b.x), name##suffix(a.y, b.y)}; }
#define CUCO_SIM_BINARY(T, T2, name, result) \
  inline T name(T a, T b) { return result; } \
  inline T2 name##2(T2 a, T2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define CUCO_SIM_UNARY(T, T2, name, name2, result) \
  inline T name(T a) { return result; }            \
  inline T2 name2(T2 a) { return {name(a.x), name(a.y)}; }
#define CUCO_SIM_HALF(name, kind, T, T2)                                                                        \
  inline T __float2##name(float a) { return a; }                                                                \
  inline T __float2##name##_rn(float a) { return a; }                                                           \
  inline T __double2##name(double a) { return a; }                                                              \
  inline T __int2##name##_rn(int a) { return a; }                                                               \
  inline T __uint2##name##_rn(unsigned a) { return a; }                                                         \
  inline T __short2##name##_rn(short a) { return a; }                                                           \
  inline T __ushort2##name##_rn(unsigned short a) { return a; }                                                 \
  inline T __ll2##name##_rn(long long a) { return a; }                                                          \
  inline T __float2##name##_rz(float a) { return cuco_sim::directed<T>("cvt.rz." kind ".f32", a); }             \
  inline T __float2##name##_rd(float a) { return cuco_sim::directed<T>("cvt.rm." kind ".f32", a); }             \
  inline T __float2##name##_ru(float a) { return cuco_sim::directed<T>("cvt.rp." kind ".f32", a); }             \
  inline int __##name##2int_rz(T a) { return __float2int_rz(a); }                                               \
  inline T2 __low2##name##2(T2 a) { return {a.x, a.x}; }                                                        \
  inline T2 __high2##name##2(T2 a) { return {a.y, a.y}; }                                                       \
  inline T2 __lows2##name##2(T2 a, T2 b) { return {a.x, b.x}; }                                                 \
  inline T2 __highs2##name##2(T2 a, T2 b) { return {a.y, b.y}; }                                                \
  inline T2 __lowhigh2highlow(T2 a) { return {a.y, a.x}; }                                                      \
  inline float __##name##2float(T a) { return a; }                                                              \
  inline int __##name##2int_rn(T a) { return __float2int_rn(a); }                                               \
  inline T2 make_##name##2(T x, T y) { return {x, y}; }                                                         \
  inline T2 __halves2##name##2(T x, T y) { return {x, y}; }                                                     \
  inline T2 __##name##2##name##2(T a) { return {a, a}; }                                                        \
  inline T2 __float2##name##2_rn(float a) { return {a, a}; }                                                    \
  inline T2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                                          \
  inline T2 __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                                              \
  inline float2 __##name##22float2(T2 a) { return {a.x, a.y}; }                                                 \
  inline float __low2float(T2 a) { return a.x; }                                                                \
  inline float __high2float(T2 a) { return a.y; }                                                               \
  inline T __low2##name(T2 a) { return a.x; }                                                                   \
  inline T __high2##name(T2 a) { return a.y; }                                                                  \
  inline short __##name##_as_short(T a) { return a.__x; }                                                       \
  inline unsigned short __##name##_as_ushort(T a) { return a.__x; }                                             \
  inline T __short_as_##name(short a) { return __builtin_bit_cast(T, a); }                                      \
  inline T __ushort_as_##name(unsigned short a) { return __builtin_bit_cast(T, a); }                            \
  inline T __hfma(T a, T b, T c) { return double(a) * double(b) + double(c); }                                  \
  inline T2 __hfma2(T2 a, T2 b, T2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }                \
  inline T2 __h2div(T2 a, T2 b) { return a / b; }                                                               \
  inline T __hdiv(T a, T b) { return a / b; }                                                                   \
  inline bool __heq(T a, T b) { return a == b; }                                                                \
  inline bool __hne(T a, T b) { return a < b || a > b; }                                                        \
  inline bool __hlt(T a, T b) { return a < b; }                                                                 \
  inline bool __hle(T a, T b) { return a <= b; }                                                                \
  inline bool __hgt(T a, T b) { return a > b; }                                                                 \
  inline bool __hge(T a, T b) { return a >= b; }                                                                \
  inline int __hisinf(T a) { return __builtin_isinf_sign(float(a)); }                                           \
  inline T __hfma_relu(T a, T b, T c) { return __hfma(a, b, c) < 0.f ? T(0) : __hfma(a, b, c); }                \
  inline T2 __hfma2_relu(T2 a, T2 b, T2 c) { return {__hfma_relu(a.x, b.x, c.x), __hfma_relu(a.y, b.y, c.y)}; } \
  CUCO_SIM_COMPARE(T2, eq)                                                                                      \
  CUCO_SIM_COMPARE(T2, ne)                                                                                      \
  CUCO_SIM_COMPARE(T2, lt)                                                                                      \
  CUCO_SIM_COMPARE(T2, le)                                                                                      \
  CUCO_SIM_COMPARE(T2, gt)                                                                                      \
  CUCO_SIM_COMPARE(T2, ge)                                                                                      \
  CUCO_SIM_VARIANT(T, T2, __hadd, _rn, a + b)                                                                   \
  CUCO_SIM_VARIANT(T, T2, __hsub, _rn, a - b)                                                                   \
  CUCO_SIM_VARIANT(T, T2, __hmul, _rn, a* b)                                                                    \
  CUCO_SIM_VARIANT(T, T2, __hmax, _nan, a != a || b != b ? NAN : fmaxf(a, b))                                   \
  CUCO_SIM_VARIANT(T, T2, __hmin, _nan, a != a || b != b ? NAN : fminf(a, b))                                   \
  CUCO_SIM_UNARY(T, T2, hsin, h2sin, sinf(a))                                                                   \
  CUCO_SIM_UNARY(T, T2, hcos, h2cos, cosf(a))                                                                   \
  CUCO_SIM_UNARY(T, T2, htanh, h2tanh, tanhf(a))                                                                \
  CUCO_SIM_UNARY(T, T2, hlog2, h2log2, log2f(a))                                                                \
  CUCO_SIM_UNARY(T, T2, hlog10, h2log10, log10f(a))                                                             \
  CUCO_SIM_UNARY(T, T2, hexp10, h2exp10, exp10f(a))                                                             \
  CUCO_SIM_UNARY(T, T2, hceil, h2ceil, ceilf(a))                                                                \
  CUCO_SIM_UNARY(T, T2, hfloor, h2floor, floorf(a))                                                             \
  CUCO_SIM_UNARY(T, T2, hrint, h2rint, rintf(a))                                                                \
  CUCO_SIM_UNARY(T, T2, htrunc, h2trunc, truncf(a))                                                             \
  CUCO_SIM_UNARY(T, T2, htanh_approx, h2tanh_approx, tanhf(a))                                                  \
  inline bool __hisnan(T a) { return a != a; }                                                                  \
  CUCO_SIM_BINARY(T, T2, __hadd, a + b)                                                                         \
  CUCO_SIM_BINARY(T, T2, __hsub, a - b)                                                                         \
  CUCO_SIM_BINARY(T, T2, __hmul, a* b)                                                                          \
  CUCO_SIM_BINARY(T, T2, __hmax, fmaxf(a, b))                                                                   \
  CUCO_SIM_BINARY(T, T2, __hmin, fminf(a, b))                                                                   \
  CUCO_SIM_UNARY(T, T2, __hneg, __hneg2, -a)                                                                    \
  CUCO_SIM_UNARY(T, T2, __habs, __habs2, fabsf(a))                                                              \
  CUCO_SIM_UNARY(T, T2, hexp, h2exp, expf(a))                                                                   \
  CUCO_SIM_UNARY(T, T2, hexp2, h2exp2, exp2f(a))                                                                \
  CUCO_SIM_UNARY(T, T2, hlog, h2log, logf(a))                                                                   \
  CUCO_SIM_UNARY(T, T2, hrcp, h2rcp, 1 / float(a))                                                              \
  CUCO_SIM_UNARY(T, T2, hsqrt, h2sqrt, sqrtf(a))                                                                \
  CUCO_SIM_UNARY(T, T2, hrsqrt, h2rsqrt, rsqrtf(a))
CUCO_SIM_HALF(half, "f16", __half, __half2)
CUCO_SIM_HALF(bfloat16, "bf16", __nv_bfloat16, __nv_bfloat162)
#undef CUCO_SIM_HALF
#undef CUCO_SIM_UNARY
#undef CUCO_SIM_BINARY
#undef CUCO_SIM_VARIANT
#undef CUCO_SIM_COMPARE

enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3 = int(cuco_sim::Type::e4m3), __NV_E5M2 };
inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float a, __nv_saturation_t how, __nv_fp8_interpretation_t format) {
  const bool e4m3 = format == __NV_E4M3, overflows = e4m3 ? fabsf(a) > 464 : fabsf(a) >= 61440;
  if (how == __NV_NOSAT && overflows) return (a < 0) << 7 | (e4m3 ? 0x7F : 0x7C);
  return cuco_sim::narrow(cuco_sim::Type(format), a);
}
inline __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 a, __nv_saturation_t how,
                                                     __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(a.x, how, format) | __nv_cvt_float_to_fp8(a.y, how, format) << 8;
}
inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits, __nv_fp8_interpretation_t format) {
  return __half(cuco_sim::widen(cuco_sim::Type(format), bits));
}
inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t bits, __nv_fp8_interpretation_t format) {
  return {__nv_cvt_fp8_to_halfraw(bits, format).x, __nv_cvt_fp8_to_halfraw(bits >> 8, format).x};
}
#define CUCO_SIM_TO_FP8(name, T, T2)                                                             \
  inline __nv_fp8_storage_t __nv_cvt_##name##raw_to_fp8(T a, __nv_saturation_t how,              \
                                                        __nv_fp8_interpretation_t format) {      \
    return __nv_cvt_float_to_fp8(a, how, format);                                                \
  }                                                                                              \
  inline __nv_fp8x2_storage_t __nv_cvt_##name##raw2_to_fp8x2(T2 a, __nv_saturation_t how,        \
                                                             __nv_fp8_interpretation_t format) { \
    return __nv_cvt_float2_to_fp8x2({a.x, a.y}, how, format);                                    \
  }
CUCO_SIM_TO_FP8(half, __half, __half2)
CUCO_SIM_TO_FP8(bfloat16, __nv_bfloat16, __nv_bfloat162)
#undef CUCO_SIM_TO_FP8

#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_ONE_FP16 __ushort_as_half(0x3C00)
#define CUDART_INF_FP16 __ushort_as_half(0x7C00)
#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3F80)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7F80)
