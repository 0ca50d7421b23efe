// AllGather into a matrix product: every rank's rows of a, in order of rank, times b.
// A rank starts on its own rows while its spare warps send them round the ring, so each byte travels once. Any backend.
//
//   using Gather = cuco_ray::GemmGather<Gemm, Directive>;       // a member: gather(ctx, rows, k)
//   Gemm(ctx, gather.problem(x, w, rows, n, k)).launch(kernel, ctx.stream, gather, x, y);      // in step()
//   gather.run(gemm, x, [&](const Gemm::Tile& tile) { tile.store(y, gemm.n()); });             // all of the kernel
#pragma once
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

namespace cuco_ray {

// What the ranks contribute. The last two need lsa.
enum class Gathered {
  rows,       // `mine` is [rows, k] of a
  exchanged,  // AlltoAll: `mine` has such rows for each rank
  weights,    // `mine` is [rows, k] of b, in the nt layout with no cluster. Rank r's give the tiles whose `matrix` is r
};

// A member of the Kernel, passed to kernels by value. It has a channel of its own. For the nt and nn layouts.
template <class Gemm, class D, Gathered What = Gathered::rows> class GemmGather {
  static_assert(What == Gathered::rows || D::backend == Backend::lsa, "only rows can be gathered over GIN");
  using In = typename Gemm::In;
  static constexpr bool weights = What == Gathered::weights;

 public:
  Buffer<In> all;  // [ranks * rows, k]; this rank's share is filled only for weights, or where GIN sends from it

  // Collective. `rows` is the most that a rank has.
  GemmGather(Context& ctx, int64_t rows, int64_t k) : GemmGather(ctx, Buffer<In>::scratch(ctx, ctx.ranks * rows * k)) {}
  GemmGather(Context& ctx, Buffer<In> all) : all(all), channel_(ctx, 1) {}

  // To build the Gemm from. `mine` is in any memory. With weights, `b` and `n` stand for a and m.
  GemmProblemOf<In> problem(const In* mine, const In* b, int64_t rows, int64_t n, int64_t k) const {
    if (weights) return {b, all.data, n, rows, k, channel_.ranks};
    if (What == Gathered::exchanged) mine += channel_.rank * rows * k;
    return {all.data, b, channel_.ranks * rows, n, k, 1, channel_.ranks, channel_.rank, {mine}};
  }

  // In place of gemm.with(finish).run(epilogue), from every thread. It is a whole round.
  template <class Epilogue, class Finish = detail::Unchanged>
  __device__ __forceinline__ void run(const Gemm& gemm, const In* mine, Epilogue epilogue, Finish finish = {}) const {
    auto round = channel_.begin();
    const int rank = channel_.rank, ranks = channel_.ranks;
    const int64_t share = int64_t(weights ? gemm.n() : gemm.share(0).rows) * gemm.k() * sizeof(In) / 16;
    const int64_t each = detail::ceil_div<int64_t>(share, 8 * gridDim.x) * 8;
    const int64_t begin = min(blockIdx.x * each, share), end = min(begin + each, share);
    const Buffer<uint4> to = all.template as<uint4>() + rank * share;

    const auto on = [&](int hops) { return rank + hops - (rank + hops < ranks ? 0 : ranks); };  // cheaper than %

    // Every block sends its part to the rank before this one first, which needs it first. Weights are read only from `all`.
    int hops = weights ? 0 : 1;
    int64_t at = begin;
    const auto send = [&](const GemmCrew& crew) {
      if (hops == ranks) return false;
      const int peer = on(ranks - hops);
      const bool direct = channel_.direct().has(peer);
      const uint4* from = reinterpret_cast<const uint4*>(mine) + (What == Gathered::exchanged ? peer * share : 0);
      const int count = min(end - at, int64_t(direct ? batch * crew.size() : D::granularity / 16));
      if (at == begin) round.await(crew, peer);
      if (direct || hops == 1) {
        uint4* target = (direct && hops ? to.on(peer) : to.data) + at;
        for_batches<batch>(crew, count, [&](int i) { return from[at + i]; }, [&](int i, uint4 value) {
          target[i] = value;
          if (channel_.uses_gin && direct && hops == 1) to[at + i] = value;
        });
      }
      if (!direct) round.put(crew, peer, to + at, to + at, count);
      if ((at += count) < end) return true;
      round.signal(crew, peer, 0, gridDim.x);
      at = begin;
      return ++hops < ranks;
    };
    int known = 0;  // the last group that has been waited for: a second look would hold up the loads
    const auto arrived = [&](const GemmPlace& place) {
      if constexpr (weights) {  // a tile at the edge also loads rows of the next matrices
        const int last = min(place.matrix + (place.cols < gemm.tile_n() ? (place.col + gemm.tile_n() - 1) / gemm.n() : 0), ranks - 1);
        round.wait(ncclCoopThread(), Ranks::range(place.matrix, last + 1 - place.matrix), 0);
      } else if (place.group > known) {
        round.wait(ncclCoopThread(), on(known = place.group), 0);
      }
    };
    const auto group_at = [&](int group) {
      const int rows = gemm.share(0).rows;
      return weights ? GemmGroup{0, gemm.m(), on(group)} : GemmGroup{on(group) * rows, rows};
    };
    gemm.with(finish).run(ranks, group_at, arrived, epilogue, send);
    round.leave(ncclCoopCta());
  }

 private:
  static constexpr int batch = 16;
  Channel<D> channel_;
};

}  // namespace cuco_ray
