// The two ways in which attention.cuh loads and multiplies a tile of keys: Hopper's TMA and wgmma, and the portable
// cp.async and mma.sync. Both give a warp 16 rows and lay out registers and shared memory alike.
#pragma once
#include <cuco_ray/gemm_wgmma.cuh>

namespace cuco_ray::ptx {

CUCO_PTX float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
// Arrives once this thread's cp_async copies have landed.
CUCO_PTX void cp_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// d[64, N] (+)= a[64, 16] * b with a in registers. In shared memory b is [N, 16], or [16, N] if Transposed.
#define CUCO_WGMMA_FROM_REGISTERS(N, OPERANDS, ACCUMULATE, TRANSPOSED)                                             \
  template <bool Transposed> CUCO_PTX void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) { \
    asm volatile("{.reg .pred p; setp.ne.u32 p, " ACCUMULATE ", 0;"                                                \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" CUCO_NAMES_##N "}, " OPERANDS        \
                 ", p, 1, 1, " TRANSPOSED ";}"                                                                     \
                 : CUCO_SUMS_##N                                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(uint32_t(accumulate)), "n"(int(Transposed))); \
  }
CUCO_WGMMA_FROM_REGISTERS(32, "{%16, %17, %18, %19}, %20", "%21", "%22")
CUCO_WGMMA_FROM_REGISTERS(64, "{%32, %33, %34, %35}, %36", "%37", "%38")
CUCO_WGMMA_FROM_REGISTERS(128, "{%64, %65, %66, %67}, %68", "%69", "%70")

}  // namespace cuco_ray::ptx

namespace cuco_ray::detail {

// K or V of `Keys` keys in shared memory: panels of at most 64 columns, each swizzled as TMA does it.
template <int Dim, int Keys> struct KeyTile {
  static constexpr int panel_cols = Dim < 64 ? Dim : 64, row_bytes = 2 * panel_cols;
  static constexpr int panel_bytes = Keys * row_bytes, bytes = 2 * Keys * Dim;

  __device__ static constexpr uint32_t offset(int key, int col) {
    return col / panel_cols * panel_bytes + key * row_bytes + col % panel_cols * 2;
  }
  __device__ static constexpr uint32_t swizzled(int key, int col) {
    const uint32_t plain = offset(key, col);
    return plain ^ (plain >> 7) % (row_bytes / 16) << 4;
  }
};

template <int Dim, int Keys> struct HopperEngine {
  using Tile = KeyTile<Dim, Keys>;
  using Source = CUtensorMap;
  static constexpr int loaders = 1;

  static Source source(const __nv_bfloat16* data, int matrices, int keys) {
    return ptx::tensor_map(data, keys, Dim, Keys, Tile::panel_cols, matrices);
  }

  CUCO_PTX static void wait(uint32_t barrier, int parity) { ptx::mbarrier_wait(barrier, parity); }
  CUCO_PTX static void acquire() { ptx::fence_proxy_async_global(); }

  CUCO_PTX static void load(uint32_t to, uint32_t full, const Source& k, const Source& v, int matrix, int key) {
    ptx::mbarrier_expect(full, 2 * Tile::bytes);
#pragma unroll
    for (int col = 0; col < Dim; col += Tile::panel_cols) {
      ptx::tma_load(to + Tile::offset(0, col), k, full, col, key, matrix);
      ptx::tma_load(to + Tile::bytes + Tile::offset(0, col), v, full, col, key, matrix);
    }
  }

  CUCO_PTX static void start_scores(float (&s)[Keys / 2], const uint32_t (&q)[Dim / 16][4], uint32_t k) {
    const uint64_t first = ptx::wgmma_descriptor(k, 16, 8 * Tile::row_bytes, Tile::row_bytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Dim / 16; ++i) ptx::wgmma<false>(s, q[i], first + Tile::offset(0, 16 * i) / 16, i > 0);
    ptx::wgmma_commit();
  }

  CUCO_PTX static void start_values(float (&o)[Dim / 2], const uint32_t (&p)[Keys / 16][4], uint32_t v) {
    const uint64_t first = ptx::wgmma_descriptor(v, Tile::panel_bytes, 8 * Tile::row_bytes, Tile::row_bytes);
    ptx::pin(o);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Keys / 16; ++i) ptx::wgmma<true>(o, p[i], first + Tile::offset(16 * i, 0) / 16, true);
    ptx::wgmma_commit();
  }

  // Waits for the product in `sums`, while `Later` products that were started after it may go on.
  template <int Later, int Count> CUCO_PTX static void finish(float (&sums)[Count]) {
    ptx::wgmma_wait<Later>();
    ptx::pin(sums);
  }
};

template <int Dim, int Keys> struct PortableEngine {
  using Tile = KeyTile<Dim, Keys>;
  struct Source {
    const __nv_bfloat16* data;
    int keys;
  };
  static constexpr int loaders = 32;

  static Source source(const __nv_bfloat16* data, int, int keys) { return {data, keys}; }

  CUCO_PTX static void wait(uint32_t barrier, int parity) {
    while (!ptx::mbarrier_test(barrier, parity)) {}
    __syncwarp();
  }
  CUCO_PTX static void acquire() { __syncwarp(); }

  CUCO_PTX static void load(uint32_t to, uint32_t full, const Source& k, const Source& v, int matrix, int key) {
    constexpr int lanes_per_row = Dim / 8;
    const int col = threadIdx.x % lanes_per_row * 8;
#pragma unroll 4
    for (int row = threadIdx.x / lanes_per_row; row < Keys; row += loaders / lanes_per_row) {
      const bool valid = key + row < k.keys;
      const int64_t at = (int64_t(matrix) * k.keys + (valid ? key + row : 0)) * Dim + col;
      ptx::cp_async(to + Tile::swizzled(row, col), k.data + at, valid);
      ptx::cp_async(to + Tile::bytes + Tile::swizzled(row, col), v.data + at, valid);
    }
    ptx::cp_async_arrive(full);
  }

  CUCO_PTX static void start_scores(float (&s)[Keys / 2], const uint32_t (&q)[Dim / 16][4], uint32_t k) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (float& score : s) score = 0;
#pragma unroll
    for (int i = 0; i < Dim / 16; ++i) {
      const uint32_t rows = k + Tile::swizzled(lane % 8 + lane / 16 * 8, 16 * i + lane / 8 % 2 * 8);
#pragma unroll
      for (int j = 0; j < Keys / 16; ++j) {
        uint32_t b[4];
        ptx::ldmatrix(b, rows + Tile::offset(16 * j, 0));
        multiply(s + 8 * j, q[i], b);
      }
    }
  }

  CUCO_PTX static void start_values(float (&o)[Dim / 2], const uint32_t (&p)[Keys / 16][4], uint32_t v) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < Keys / 16; ++i)
#pragma unroll
      for (int j = 0; j < Dim / 16; ++j) {
        uint32_t b[4];
        ptx::ldmatrix_trans(b, v + Tile::swizzled(lane % 16, 16 * j + lane / 16 * 8) + Tile::offset(16 * i, 0));
        multiply(o + 8 * j, p[i], b);
      }
  }

  template <int Later, int Count> CUCO_PTX static void finish(float (&)[Count]) { __syncwarp(); }

 private:
  CUCO_PTX static void multiply(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma<bf16>(*reinterpret_cast<float(*)[4]>(sums), a, b[0], b[1]);
    ptx::mma<bf16>(*reinterpret_cast<float(*)[4]>(sums + 4), a, b[2], b[3]);
  }
};

}  // namespace cuco_ray::detail
