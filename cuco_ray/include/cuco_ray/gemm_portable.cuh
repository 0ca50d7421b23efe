// gemm.cuh's tile loop for Ampere and later: cp.async and mma.sync, in 96 KiB of shared memory. Eight warps, two down
// and four across, do everything. The staged tile reuses the stages, and its stores drain behind the next tile's loads.
#pragma once
#include <cuco_ray/gemm_tiles.cuh>

namespace cuco_ray::detail {

// Part of a matrix in memory.
template <class In> struct Operand {
  const In* first;
  int64_t stride;
};

// Finds the rows of a, and the columns of the result in b.
template <class Format, int Halves> struct Operands {
  using In = typename Format::In;
  GemmProblemOf<In> problem;

  __device__ __forceinline__ Operand<In> a(const Tiling& tiling, int row) const {
    const unsigned index = row / tiling.share_rows - problem.first_source;
    const In* source = index < problem.max_sources ? problem.sources[index] : nullptr;
    const int64_t stride = !Format::a_by_k ? tiling.k : source ? tiling.share_rows : tiling.m;
    return {(source ? source : problem.a) + (source ? row % tiling.share_rows : row) * (Format::a_by_k ? 1 : stride), stride};
  }
  __device__ __forceinline__ Operand<In> b(const Tiling& tiling, int matrix, int half, int col) const {
    const In* first = problem.b + int64_t(matrix * Halves + half) * tiling.n * tiling.k;
    return Format::b_by_k ? Operand<In>{first + col, tiling.n} : Operand<In>{first + int64_t(col) * tiling.k, tiling.k};
  }
};

// 64 bytes of k for `Rows` rows of the result, or as many columns, in shared memory. Swizzling the 16-byte pieces keeps
// the eight that ldmatrix reads together on different banks.
template <class In, int Rows, bool ByK> struct PortablePanel {
  static constexpr int threads = 256, piece = 16 / sizeof(In), passes = Rows / 64, bytes = 64 * Rows;
  static constexpr int pieces = ByK ? Rows / 8 : 4;  // in a line: a row, or with ByK a value of k
  const In* sources[passes];
  int64_t k_stride;

  __device__ __forceinline__ static int offset(int line, int at) { return (line * pieces + (at ^ (ByK ? line % 8 : line / 2 % 4))) * 16; }
  __device__ __forceinline__ static int line(int pass) { return (pass * threads + threadIdx.x) / pieces; }

  // first(row) is the row's first value of k.
  template <class First> __device__ __forceinline__ PortablePanel(First first, int64_t stride) : k_stride(ByK ? stride : 1) {
#pragma unroll
    for (int i = 0; i < passes; ++i) sources[i] = first(ByK ? threadIdx.x % pieces * 8 : line(i));
  }

  __device__ __forceinline__ void load(uint32_t to, int first_k, int end) const {
#pragma unroll
    for (int i = 0; i < passes; ++i) {
      const int k = first_k + (ByK ? line(i) : threadIdx.x % pieces * piece);
      ptx::cp_async(to + offset(line(i), threadIdx.x % pieces), sources[i] + (k < end ? k : 0) * k_stride, k < end);
    }
  }

  // Four matrices of 8 rows and 16 bytes of k. This lane's starts at `row`, and at piece `at` of k.
  __device__ __forceinline__ static void read(uint32_t (&fragment)[4], uint32_t from, int row, int at) {
    if constexpr (ByK) ptx::ldmatrix_trans(fragment, from + offset(8 * at + threadIdx.x % 8, row / 8));
    else ptx::ldmatrix(fragment, from + offset(row + threadIdx.x % 8, at));
  }
};

template <int TileM, Activation Act, class Format> class PortableLoop {
  using In = typename Format::In;
  using Out = typename Format::Out;

 public:
  static constexpr int threads = 256, shared_bytes = 96 << 10;
  Tiling tiling;

  PortableLoop(const GemmProblemOf<In>& p, const GemmTuning& tuning, int blocks) : operands_{p} {
    const auto cost = [&](int width) {
      const int64_t down = p.shares * ceil_div<int64_t>(p.m / p.shares, TileM);
      return ceil_div<int64_t>(down * ceil_div<int64_t>(halves * p.n, width), blocks) * (width + 32);
    };
    const bool wide = may_be_wide && (tuning.tile_n ? tuning.tile_n >= 256 : cost(256) <= cost(128));
    tiling = tiling_of(p, tuning, TileM, (wide ? 256 : 128) / halves);
  }

  __host__ __device__ int cluster() const { return 1; }

  template <class Walk, class Ready, class Finish, class Epilogue, class Background>
  __device__ __forceinline__ void run(Walk walk, Ready& ready, const Finish& finish, Epilogue& epilogue, Background& background) const {
    extern __shared__ uint4 gemm_pieces[];
    Out* tile = reinterpret_cast<Out*>(gemm_pieces);
    const GemmCrew crew(threadIdx.x, threads);
    while (background(crew)) {}
    for (GemmPlace place; walk.next(place);) {
      if (crew.leader()) ready(place);
      __syncthreads();
      if (may_be_wide && tiling.cols * halves == 256) multiply<may_be_wide ? 256 : 128>(place, finish, tile);
      else multiply<128>(place, finish, tile);
      __syncthreads();
      epilogue(GemmTileOf<Out>(place, crew, tile, tile_pitch(tiling.cols), tiling.n));
    }
    __syncthreads();
  }

 private:
  static constexpr int slice = 64 / sizeof(In), stages = 4;
  static constexpr int halves = Act == Activation::swiglu ? 2 : 1;
  static constexpr bool may_be_wide = sizeof(Out) == 2;

  template <int Width, class Finish>
  __device__ __forceinline__ void multiply(const GemmPlace& place, const Finish& finish, Out* tile) const {
    using A = PortablePanel<In, TileM, Format::a_by_k>;
    using B = PortablePanel<In, Width, Format::b_by_k>;
    constexpr int down = TileM / 32, across = Width / 32, stage_bytes = A::bytes + B::bytes;
    const uint32_t base = ptx::shared_address(tile);
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 % 2 * (TileM / 2), left = threadIdx.x / 64 * (Width / 4);

    // Rows beyond an edge repeat the last ones, and nobody reads their results. Gate and up rows alternate in eights.
    const Operand<In> rows = operands_.a(tiling, place.row);
    const A from_a([&](int row) {
      return rows.first + (Format::a_by_k ? min(row, (place.rows - 1) / 8 * 8) : min(row, place.rows - 1) * rows.stride);
    }, rows.stride);
    const B from_b([&](int row) {
      const int col = min(row / (8 * halves) * 8, place.cols - 8) + row % 8;
      return operands_.b(tiling, place.matrix, row / 8 % halves, place.col + col).first;
    }, tiling.n);
    const auto load = [&](int index) {
      const uint32_t to = base + index % stages * stage_bytes;
      from_a.load(to, index * slice, tiling.k), from_b.load(to + A::bytes, index * slice, tiling.k);
      ptx::cp_async_commit();
    };

    // Fragments for half a slice are read while those before them are multiplied.
    float sums[down][across][4] = {};
    uint32_t a[2][down][4], b[2][across / 2][4];
    const auto read = [&](int index, int half) {
      const uint32_t stage = base + index % stages * stage_bytes;
#pragma unroll
      for (int i = 0; i < down; ++i) A::read(a[half][i], stage, top + 16 * i + lane / 8 % 2 * 8, 2 * half + lane / 16);
#pragma unroll
      for (int j = 0; j < across / 2; ++j) B::read(b[half][j], stage + A::bytes, left + 16 * j + lane / 16 * 8, 2 * half + lane / 8 % 2);
    };
    const auto accumulate = [&](int half) {
#pragma unroll
      for (int i = 0; i < down; ++i)
#pragma unroll
        for (int j = 0; j < across; ++j) ptx::mma<In>(sums[i][j], a[half][i], b[half][j / 2][j % 2 * 2], b[half][j / 2][j % 2 * 2 + 1]);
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
          const int row = top + 16 * i + 4 * e + lane / 4, col = (left + 8 * j) / halves + lane % 4 * 2;
          const auto value = [&](int at) {
            const float sum = halves == 2 ? swiglu(sums[i][j][e + at], sums[i][j + halves - 1][e + at]) : sums[i][j][e + at];
            return finish(place.row + min(row, place.rows - 1), place.col + min(col, place.cols - 2) + at, sum);
          };
          Out* to = tile + row * tile_pitch(Width / halves) + col;
          if constexpr (sizeof(Out) == 4) *reinterpret_cast<float2*>(to) = {value(0), value(1)};
          else *reinterpret_cast<uint32_t*>(to) = pack_pair<Out>(value(0), value(1));
        }
  }

  Operands<Format, halves> operands_;
};

}  // namespace cuco_ray::detail
