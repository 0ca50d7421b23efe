// for_each for a functor that transposes: it stores along its last axis, and loads along another.
#pragma once
#include <cuco_ray/loops.cuh>

namespace cuco_ray::loops {
namespace detail {

constexpr int tile_rows = 32, tile_packs = 8;

// A warp takes 16 rows by 2 packs, so that both its loads and its stores fill whole sectors of 32 bytes.
template <int Across, int Lanes, class Body, int Axes>
__global__ void __launch_bounds__(tile_rows * tile_packs) each_across(Body body, Extents<Axes> tiles, int64_t rows, int64_t columns) {
  auto index = tiles.index(blockIdx.x, tile_packs * Lanes);
  index[Across] = index[Across] * tile_rows + threadIdx.x / (16 * tile_packs) * 16 + threadIdx.x % 16;
  index[Axes - 1] += threadIdx.x / 16 % tile_packs * Lanes;
  if (index[Across] < rows && index[Axes - 1] < columns) call<Lanes>(body, index, std::make_integer_sequence<int, Axes>());
}

}  // namespace detail

// for_each, where the loads are dense along the axis Across, which is not the last.
template <int Across, int... Lanes, class Body, int Axes>
void for_each_across(cudaStream_t stream, Body body, const int64_t (&extents)[Axes], std::initializer_list<int64_t> multiples = {}) {
  static_assert(Across < Axes - 1);
  detail::with_lanes<Lanes...>(multiples, [&]<int Chosen>() {
    int64_t counts[Axes];
    std::copy_n(extents, Axes, counts);
    counts[Across] = cdiv(extents[Across], detail::tile_rows), counts[Axes - 1] = cdiv(extents[Axes - 1], detail::tile_packs * Chosen);
    const detail::Extents<Axes> tiles(counts, 1);
    if (tiles.count)
      detail::each_across<Across, Chosen><<<tiles.count, detail::tile_rows * detail::tile_packs, 0, stream>>>(body, tiles, extents[Across], extents[Axes - 1]);
  });
}

}  // namespace cuco_ray::loops
