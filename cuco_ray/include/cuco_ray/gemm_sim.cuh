// gemm.cuh's tile loop for the simulator: the same tiles and hooks, with no PTX.
#pragma once
#include <cuco_ray/gemm_tiles.cuh>

namespace cuco_ray::detail {

template <int TileM, Activation Act> class SimulatedLoop {
 public:
  static constexpr int threads = 32, cluster = 1, shared_bytes = 0;
  Tiling tiling;

  // Narrow tiles give the simulator's small shapes several to a row, and several to a block.
  SimulatedLoop(const GemmProblem& p, const GemmTuning& tuning, int)
      : tiling{int(p.m), int(p.n), int(p.k), TileM, width, tuning.band}, a_(p.a), b_(p.b) {}

  template <class Walk, class Ready, class Epilogue, class Background>
  __device__ void run(Walk walk, Ready& ready, Epilogue& epilogue, Background& background) const {
    __shared__ Bf16x8 pieces[TileM * width / 8];
    bf16* tile = reinterpret_cast<bf16*>(pieces);
    const GemmCrew crew(threadIdx.x, threads);
    while (background(crew)) {}
    for (GemmPlace place; walk.next(place);) {
      __syncthreads();
      if (crew.leader()) {
        ready(place);
        multiply(place, tile);
      }
      __syncthreads();
      epilogue(GemmTile(place, crew, tile, width, tiling.n));
    }
    __syncthreads();
  }

 private:
  static constexpr int width = 32, halves = Act == Activation::swiglu ? 2 : 1;

  __device__ void multiply(const GemmPlace& place, bf16* tile) const {
    const auto product = [&](int half, auto* into) {
      const bf16* a = a_ + int64_t(place.row) * tiling.k;
      const bf16* b = b_ + (int64_t(place.matrix * halves + half) * tiling.n + place.col) * tiling.k;
      cuco_sim::mma(place.rows, place.cols, tiling.k, cuco_sim::matrix(a, tiling.k, 1), cuco_sim::matrix(b, 1, tiling.k),
                    cuco_sim::matrix(into, width, 1), false);
    };
    if constexpr (Act == Activation::none) {
      product(0, tile);
    } else {
      __shared__ float gate[TileM * width];
      __shared__ float up[TileM * width];
      product(0, +gate), product(1, +up);
      for (int r = 0; r < place.rows; ++r)
        for (int i = r * width; i < r * width + place.cols; ++i) tile[i] = __float2bfloat16(swiglu(gate[i], up[i]));
    }
  }

  const bf16 *a_, *b_;
};

}  // namespace cuco_ray::detail
