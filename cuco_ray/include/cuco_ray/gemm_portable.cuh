// gemm.cuh's tile loop for Ampere and later: cp.async and mma.sync, in 96 KiB of shared memory. Eight warps, two down
// and four across, do everything. The staged tile reuses the stages, and its stores drain behind the next tile's loads.
#pragma once
#include <cuco_ray/gemm_tiles.cuh>

namespace cuco_ray::detail {

template <int TileM, Activation Act> class PortableLoop {
 public:
  static constexpr int threads = 256, cluster = 1, shared_bytes = 96 << 10;
  Tiling tiling;

  PortableLoop(const GemmProblem& p, const GemmTuning& tuning, int blocks) : a_(p.a), b_(p.b) {
    const auto cost = [&](int width) {
      return ceil_div<int64_t>(ceil_div<int64_t>(p.m, TileM) * ceil_div<int64_t>(halves * p.n, width), blocks) * (width + 32);
    };
    const bool wide = tuning.tile_n ? tuning.tile_n >= 256 : cost(256) <= cost(128);
    tiling = {int(p.m), int(p.n), int(p.k), TileM, (wide ? 256 : 128) / halves, tuning.band};
  }

  template <class Walk, class Ready, class Epilogue, class Background>
  __device__ __forceinline__ void run(Walk walk, Ready& ready, Epilogue& epilogue, Background& background) const {
    extern __shared__ Bf16x8 gemm_pieces[];
    bf16* tile = reinterpret_cast<bf16*>(gemm_pieces);
    const GemmCrew crew(threadIdx.x, threads);
    while (background(crew)) {}
    for (GemmPlace place; walk.next(place);) {
      if (crew.leader()) ready(place);
      __syncthreads();
      if (tiling.cols * halves == 256) multiply<256>(place, tile);
      else multiply<128>(place, tile);
      __syncthreads();
      epilogue(GemmTile(place, crew, tile, tile_pitch(tiling.cols), tiling.n));
    }
    __syncthreads();
  }

 private:
  static constexpr int slice = 32, stages = 4, row_bytes = slice * sizeof(bf16);
  static constexpr int halves = Act == Activation::swiglu ? 2 : 1;

  // A stage has the rows of a, then those of b. Swizzling their four pieces keeps eight rows on different banks.
  __device__ __forceinline__ static int offset(int row, int piece) { return row * row_bytes + (piece ^ (row / 2 % 4)) * 16; }

  template <int Width> __device__ __forceinline__ void multiply(const GemmPlace& place, bf16* tile) const {
    constexpr int down = TileM / 32, across = Width / 32, stage_bytes = (TileM + Width) * row_bytes;
    constexpr int pass_rows = threads / 4, passes = (TileM + Width) / pass_rows;
    const uint32_t base = ptx::shared_address(tile);
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 % 2 * (TileM / 2), left = threadIdx.x / 64 * (Width / 4);

    // Rows beyond an edge repeat the last one, and nobody reads their results. Gate and up rows alternate in eights.
    const int my_row = threadIdx.x / 4, my_piece = threadIdx.x % 4;
    const bf16* sources[passes];
#pragma unroll
    for (int i = 0; i < passes; ++i) {
      const int row = i * pass_rows + my_row, of_b = row - TileM;
      const int col = place.col + min(of_b / (8 * halves) * 8 + of_b % 8, place.cols - 1);
      sources[i] = i < TileM / pass_rows ? a_ + int64_t(place.row + min(row, place.rows - 1)) * tiling.k
                                         : b_ + (int64_t(place.matrix * halves + of_b / 8 % halves) * tiling.n + col) * tiling.k;
    }
    const auto load = [&](int index) {
      const int k = index * slice + my_piece * 8;
      const uint32_t to = base + index % stages * stage_bytes + offset(my_row, my_piece);
#pragma unroll
      for (int i = 0; i < passes; ++i)
        ptx::cp_async(to + i * pass_rows * row_bytes, sources[i] + (k < tiling.k ? k : 0), k < tiling.k);
      ptx::cp_async_commit();
    };

    // Fragments for 16 of k are read while those before them are multiplied.
    float sums[down][across][4] = {};
    uint32_t a[2][down][4], b[2][across / 2][4];
    const auto read = [&](int index, int half) {
      const uint32_t stage = base + index % stages * stage_bytes;
      const uint32_t from_a = stage + offset(top + lane % 16, 2 * half + lane / 16);
      const uint32_t from_b = stage + offset(TileM + left + lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < down; ++i) ptx::ldmatrix(a[half][i], from_a + 16 * i * row_bytes);
#pragma unroll
      for (int j = 0; j < across / 2; ++j) ptx::ldmatrix(b[half][j], from_b + 16 * j * row_bytes);
    };
    const auto accumulate = [&](int half) {
#pragma unroll
      for (int i = 0; i < down; ++i)
#pragma unroll
        for (int j = 0; j < across; ++j) ptx::mma(sums[i][j], a[half][i], b[half][j / 2][j % 2 * 2], b[half][j / 2][j % 2 * 2 + 1]);
    };

    for (int index = 0; index < stages - 1; ++index) load(index);
    ptx::cp_async_wait<stages - 2>();
    __syncthreads();
    read(0, 0);
#pragma unroll 1
    for (int index = 0; index * slice < tiling.k; ++index) {
      read(index, 1);
      load(index + stages - 1);
      accumulate(0);
      ptx::cp_async_wait<stages - 2>();
      __syncthreads();
      read(index + 1, 0);
      accumulate(1);
    }
    ptx::cp_async_wait<0>();
    __syncthreads();

#pragma unroll
    for (int i = 0; i < down; ++i)
#pragma unroll
      for (int j = 0; j < across; j += halves)
#pragma unroll
        for (int e = 0; e < 4; e += 2) {
          const auto value = [&](int at) { return halves == 2 ? swiglu(sums[i][j][at], sums[i][j + halves - 1][at]) : sums[i][j][at]; };
          const int row = top + 16 * i + 4 * e + lane / 4, col = (left + 8 * j) / halves + lane % 4 * 2;
          *reinterpret_cast<uint32_t*>(tile + row * tile_pitch(Width / halves) + col) = ptx::pack_bf16(value(e), value(e + 1));
        }
  }

  const bf16 *a_, *b_;
};

}  // namespace cuco_ray::detail
