// Hopper's warpgroup product for every width and type. The instruction names each accumulator, so every width extends
// the lists of the one before.
#pragma once
#include <cuco_ray/gemm_ptx.cuh>

namespace cuco_ray::ptx {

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

// d[64, N] (+)= a[64, K] * b[N, K]^T from shared memory, for float d[N / 2], where K is 32 bytes of T. An operand that
// is transposed lies there with K as its rows, which only 16-bit types allow.
#define CUCO_WGMMA_AS(N, SHAPE_AND_TYPES, A, B, ACCUMULATE, TRANSPOSES)                                       \
  asm volatile("{.reg .pred p; setp.ne.u32 p, " ACCUMULATE ", 0;"                                             \
               "wgmma.mma_async.sync.aligned.m64n" #N SHAPE_AND_TYPES " {" CUCO_NAMES_##N "}, " A ", " B      \
               ", p, 1, 1" TRANSPOSES ";}"                                                                    \
               : CUCO_SUMS_##N : "l"(a), "l"(b), "r"(uint32_t(accumulate)), "n"(int(TransposeA)), "n"(int(TransposeB)))
#define CUCO_WGMMA(N, A, B, ACCUMULATE, TRANSPOSES)                                                           \
  template <class T, bool TransposeA, bool TransposeB>                                                        \
  CUCO_PTX void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {                           \
    if constexpr (std::is_same_v<T, bf16>) CUCO_WGMMA_AS(N, "k16.f32.bf16.bf16", A, B, ACCUMULATE, TRANSPOSES); \
    else if constexpr (std::is_same_v<T, fp16>) CUCO_WGMMA_AS(N, "k16.f32.f16.f16", A, B, ACCUMULATE, TRANSPOSES); \
    else CUCO_WGMMA_AS(N, "k32.f32.e4m3.e4m3", A, B, ACCUMULATE, "");                                         \
  }
CUCO_WGMMA(32, "%16", "%17", "%18", ", %19, %20")
CUCO_WGMMA(64, "%32", "%33", "%34", ", %35, %36")
CUCO_WGMMA(96, "%48", "%49", "%50", ", %51, %52")
CUCO_WGMMA(128, "%64", "%65", "%66", ", %67, %68")
CUCO_WGMMA(144, "%72", "%73", "%74", ", %75, %76")
CUCO_WGMMA(160, "%80", "%81", "%82", ", %83, %84")
CUCO_WGMMA(176, "%88", "%89", "%90", ", %91, %92")
CUCO_WGMMA(192, "%96", "%97", "%98", ", %99, %100")
CUCO_WGMMA(208, "%104", "%105", "%106", ", %107, %108")
CUCO_WGMMA(224, "%112", "%113", "%114", ", %115, %116")
CUCO_WGMMA(240, "%120", "%121", "%122", ", %123, %124")
CUCO_WGMMA(256, "%128", "%129", "%130", ", %131, %132")

}  // namespace cuco_ray::ptx
