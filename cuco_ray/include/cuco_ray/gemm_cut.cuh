// How the Hopper loop of gemm.cuh cuts a product into tiles, and its shared memory into stages. Widths count rows of b.
#pragma once
#include <algorithm>

#include <cuco_ray/gemm_tiles.cuh>

namespace cuco_ray::detail {

template <int...> struct WidthList {};

template <int TileM, Activation Act, class Format> struct HopperCut {
  using In = typename Format::In;
  using Out = typename Format::Out;
  using Problem = GemmProblemOf<In>;

  static constexpr int shared_bytes = 225 << 10;                          // leaves 2 KiB for the kernel's own
  static constexpr int row_bytes = 128, slice = row_bytes / sizeof(In);  // a stage has one swizzled row's worth of k
  static constexpr int atom_bytes = 1024;  // eight swizzled rows, the unit of swizzling and of alignment
  // An operand whose rows run along k is loaded in panels of `slice` rows and 64 columns.
  static constexpr int panel = 64, panel_bytes = panel * row_bytes;
  static constexpr int halves = Act == Activation::swiglu ? 2 : 1;  // rows of b for a column of the result
  static constexpr int max_stages = 8;
  static constexpr int passes = sizeof(Out) / 2;  // a tile of floats is staged, and goes to the epilogue, in two halves
  static constexpr int narrowest = Format::b_by_k ? panel : 32, widest = 256;
  using Widths = std::conditional_t<Format::b_by_k, WidthList<64, 128, 192, 256>,
                                    WidthList<32, 64, 96, 128, 144, 160, 176, 192, 208, 224, 240, 256>>;

  int width, piece;  // of whole tiles, and of the last wave's pieces
  int whole_turns;
  int64_t clocks;

  __host__ __device__ static constexpr int stage_bytes(int width) { return (TileM + width) * row_bytes; }
  static int slice_clocks(int width) { return TileM * width / 32; }  // at the tensor cores' full rate

  int stage_room() const {
    return (shared_bytes - 2 * atom_bytes - TileM * tile_pitch(width / halves / passes) * int(sizeof(Out))) / atom_bytes * atom_bytes;
  }
  int stages_that_fit(int of_width) const { return std::min(stage_room() / stage_bytes(of_width), max_stages); }

  // The stages hide a trip to L2, but not one to a memory that is busy with stores. Prefetches cost the copy engine
  // what loads do, so they pay only where it has time to spare.
  bool prefetches(const Problem& p, int cluster) const {
    return load_clocks(width, p, cluster) < slice_clocks(width) * 15 / 16 && (cluster > 1 || !Format::b_by_k);
  }

  // Pairs spare loads, but start later, and waste a block on each share with an odd number of tile rows.
  static int best_cluster(const Problem& p, int sms) {
    const int64_t down = ceil_div<int64_t>(p.m / p.shares, TileM);
    if (sms % 2) return 1;
    return (straddles(p) ? down % 2 == 0 || down > 8 : down % 2 == 0 && p.k >= 4096) ? 2 : 1;
  }

  static HopperCut best(const Problem& p, const GemmTuning& tuning, int cluster, int sms) {
    const auto at = [&](int width) { return of_width(width, p, tuning.split, cluster, std::max(sms / cluster, 1)); };
    HopperCut best = at(at_most(tuning.tile_n ? tuning.tile_n : widest));
    for (int width = widest; !tuning.tile_n && width > narrowest;)
      if (const HopperCut cut = at(width = at_most(width - 1)); cut.clocks < best.clocks) best = cut;
    return best;
  }

 private:
  static int at_most(int limit) {
    limit = std::clamp(limit, narrowest, widest);
    return limit - limit % (Format::b_by_k ? panel : limit < 128 ? 32 : 16);
  }

  // Rows in memory that straddle cache lines take two requests each.
  static bool straddles(const Problem& p) { return ((Format::a_by_k ? p.m : p.k) | (Format::b_by_k ? p.n : p.k)) * sizeof(In) % 128; }

  // An SM takes in about 56 bytes a clock, in units of 64.
  static int load_clocks(int width, const Problem& p, int cluster) { return (TileM + width) * (!straddles(p) ? 23 : cluster > 1 ? 26 : 31) / 10; }

  // A slice is bound by the tensor cores, by the rate of loads or by their latency. The constants are fitted on an H200.
  int64_t wave_clocks(int of_width, const Problem& p, int cluster) const {
    const int math = slice_clocks(of_width), latency = ((straddles(p) ? 2300 : 2000) + math) / stages_that_fit(of_width);
    return ceil_div<int64_t>(p.k, slice) * (std::max({math, load_clocks(of_width, p, cluster), latency}) + 16) + 1000;
  }

  static HopperCut of_width(int width, const Problem& p, bool split, int cluster, int clusters) {
    const int64_t share = ceil_div<int64_t>(p.m / p.shares, cluster * TileM) * ceil_div<int64_t>(halves * p.n, width);
    const int64_t turns = p.shares * share, left = turns % clusters;
    HopperCut cut{width, width, INT_MAX, 0};
    const int64_t wave = cut.wave_clocks(width, p, cluster), whole = turns / clusters * wave;
    cut.clocks = whole + (left ? wave : 0);
    if (!split || left == 0 || left > share || turns < clusters || turns > INT_MAX) return cut;
    for (int piece = width; piece > narrowest && left * ceil_div(width, piece = at_most(piece - 1)) <= clusters;)
      if (const int64_t clocks = whole + cut.wave_clocks(piece, p, cluster) + 2000; clocks < cut.clocks)  // the rings change over
        cut = {width, piece, int(turns - left), clocks};
    return cut;
  }
};

}  // namespace cuco_ray::detail
