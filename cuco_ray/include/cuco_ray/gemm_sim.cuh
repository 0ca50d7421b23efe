// gemm.cuh's tile loop for the simulator: the same tiles and hooks, with no PTX.
#pragma once
#include <cuco_ray/gemm_tiles.cuh>

namespace cuco_ray::detail {

template <int TileM, Activation Act, class Format> class SimulatedLoop {
  using In = typename Format::In;
  using Out = typename Format::Out;

 public:
  static constexpr int threads = 32, shared_bytes = 0;
  Tiling tiling;

  // Narrow tiles give the simulator's small shapes several to a row, and several to a block.
  SimulatedLoop(const GemmProblemOf<In>& p, const GemmTuning& tuning, int) : tiling(tiling_of(p, tuning, TileM, width)), operands_{p} {
    if (tuning.split) tiling.whole_turns = 1, tiling.piece_cols = width / 2;
  }

  __host__ __device__ int cluster() const { return 1; }

  template <class Walk, class Ready, class Finish, class Epilogue, class Background>
  __device__ void run(Walk walk, Ready& ready, const Finish& finish, Epilogue& epilogue, Background& background) const {
    __shared__ Vector16<Out> pieces[TileM * width / Vector16<Out>::size];
    Out* tile = reinterpret_cast<Out*>(pieces);
    const GemmCrew crew(threadIdx.x, threads);
    while (background(crew)) {}
    for (GemmPlace place; walk.next(place);) {
      __syncthreads();
      if (crew.leader()) {
        ready(place);
        multiply(place, finish, tile);
      }
      __syncthreads();
      epilogue(GemmTileOf<Out>(place, crew, tile, width, tiling.n));
    }
    __syncthreads();
  }

 private:
  static constexpr int width = 32, halves = Act == Activation::swiglu ? 2 : 1;

  template <class Finish> __device__ void multiply(const GemmPlace& place, const Finish& finish, Out* tile) const {
    const auto product = [&](int half, auto* into) {
      using cuco_sim::matrix;
      const Operand<In> a = operands_.a(tiling, place.row), b = operands_.b(tiling, place.matrix, half, place.col);
      cuco_sim::mma(place.rows, place.cols, tiling.k, Format::a_by_k ? matrix(a.first, 1, a.stride) : matrix(a.first, a.stride, 1),
                    Format::b_by_k ? matrix(b.first, b.stride, 1) : matrix(b.first, 1, b.stride), matrix(into, width, 1), false);
    };
    if constexpr (Act == Activation::none && std::is_same_v<Finish, Unchanged>) {
      product(0, tile);
    } else {
      __shared__ float sums[halves][TileM * width];
      for (int half = 0; half < halves; ++half) product(half, +sums[half]);
      for (int r = 0; r < place.rows; ++r)
        for (int c = 0, i = r * width; c < place.cols; ++c, ++i)
          tile[i] = Out(finish(place.row + r, place.col + c, halves == 2 ? swiglu(sums[0][i], sums[halves - 1][i]) : sums[0][i]));
    }
  }

  Operands<Format, halves> operands_;
};

}  // namespace cuco_ray::detail
