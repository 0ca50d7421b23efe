// How the Hopper loop of gemm.cuh reads a tile's operands: their tensor maps, and the boxes that make up a stage.
#pragma once
#include <cuco_ray/gemm_cut.cuh>

namespace cuco_ray::detail {

template <int TileM, Activation Act, class Format> class HopperOperands {
  using Cut = HopperCut<TileM, Act, Format>;
  using In = typename Format::In;
  using Problem = GemmProblemOf<In>;
  static constexpr int slice = Cut::slice, panel = Cut::panel, halves = Cut::halves;

 public:
  // A tile's way along k.
  struct Feed {
    const CUtensorMap *a, *b;
    int row, rows, matrix, col, width;  // `row` counts in a's map
    int k, step;
  };

  HopperOperands(const Problem& p, const Cut& cut, int cluster)
      : has_a_(p.a && p.m), first_source_row_(p.first_source * (p.m / p.shares)) {
    // Matrix i of the second map is the TileM rows before row i. So a load can stop at any row, and reads none of
    // the next group's, which may still be arriving.
    const auto map_of_a = [&](const In* data, int64_t rows) {
      if (Format::a_by_k) return ptx::tensor_map(data, p.k, std::max<int64_t>(rows, 8), slice, panel, 1);
      const auto before = reinterpret_cast<const In*>(uintptr_t(data) - TileM * p.k * sizeof(In));
      return ptx::tensor_map(before, TileM, p.k, TileM, slice, rows + 1, 1);
    };
    if (p.a) a_ = map_of_a(p.a, p.m);
    for (int i = 0; i < Problem::max_sources; ++i)
      if (p.sources[i]) sources_[i] = map_of_a(p.sources[i], p.m / p.shares), has_source_ |= 1 << i;
    for (int i = 0; i < 1 + (cut.piece < cut.width); ++i)
      b_[i] = Format::b_by_k ? ptx::tensor_map(p.b, p.k, p.n, slice, panel, p.matrices)
                             : ptx::tensor_map(p.b, p.matrices * halves * p.n, p.k, (i ? cut.piece : cut.width) / std::max(cluster, halves), slice, 1);
  }

  // A map takes a trip to memory on its first use.
  __device__ __forceinline__ void prefetch_maps(const Tiling& tiling) const {
    ptx::tma_prefetch(b_[0]);
    if (has_source_ & 1) ptx::tma_prefetch(sources_[0]);
    if (has_a_) ptx::tma_prefetch(a_);
    if (tiling.pieces > 1) ptx::tma_prefetch(b_[1]);
  }

  __device__ __forceinline__ Feed feed(const Tiling& tiling, const GemmPlace& place, bool piece, int first_k, int step) const {
    const int width = (piece ? tiling.piece_cols : tiling.cols) * halves;
    Feed feed{&a_, b_ + piece, place.row, max(place.rows, 0), place.matrix, place.col, width, first_k, step};
    // A place with no rows loads zeros, from beyond the end of the matrix that its partner reads.
    int row = (feed.rows ? place.row : place.row - TileM) - first_source_row_;
#pragma unroll 1
    for (int i = 0; has_source_ >> i && row >= 0; ++i, row -= tiling.share_rows)
      if (row < tiling.share_rows && has_source_ >> i & 1) feed.a = sources_ + i, feed.row = row;
    if (!feed.rows) feed.row = tiling.m;
    return feed;
  }

  // Whether a may lie on peers, whose memory this GPU's L2 does not keep.
  __device__ __forceinline__ bool may_be_far() const { return has_source_ > 1; }

  // Both call box(offset in the operand's part of the stage, the box's three coordinates).
  template <class Box> __device__ __forceinline__ static void boxes_of_a(const Feed& feed, Box box) {
    if constexpr (Format::a_by_k) {
#pragma unroll
      for (int i = 0; i < TileM / panel; ++i) box(i * Cut::panel_bytes, feed.row + i * panel, feed.k, 0);
    } else {
      box(0, feed.k, TileM - feed.rows, feed.row + feed.rows);
    }
  }

  // A cluster's blocks take every other box, for both.
  template <int Cluster, class Box> __device__ __forceinline__ static void boxes_of_b(const Feed& feed, int n, Box box) {
#pragma unroll
    for (int first = 0; first < (Format::b_by_k ? Cut::widest / panel : halves); first += Cluster) {
      const int i = first + blockIdx.x % Cluster, half = feed.width >> 1;
      if constexpr (!Format::b_by_k) box(i * half * Cut::row_bytes, feed.k, feed.matrix * halves * n + feed.col + i * (halves == 2 ? n : half), 0);
      else if (i * panel < feed.width) box(i * Cut::panel_bytes, feed.col + i * panel, feed.k, feed.matrix);
    }
  }

 private:
  bool has_a_;
  int first_source_row_, has_source_ = 0;                 // a bit for each source
  CUtensorMap a_, b_[2], sources_[Problem::max_sources];  // b's are for whole tiles and for pieces
};

}  // namespace cuco_ray::detail
