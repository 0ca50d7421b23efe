// Element-wise functors in a product's epilogue, and tiles that ranks swap as they finish them. The fusion rules emit it.
// Such a functor has fetch<Lanes>(row, col) for its loads, and at<Lanes>(row, col, what fetch returned, values), where
// `values` is a Pack of 16 bytes of the product.
#pragma once
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>
#include <cuco_ray/relay_spans.cuh>

namespace cuco_ray::loops {

// A functor as the hooks of Tile::for_each<Batch>. `first` are indices ahead of the row and the column.
template <class T, class Body> struct OnTile {
  using Values = Vector16<T>;
  static constexpr int lanes = Values::size;
  const Body& body;

  template <class... First> __device__ __forceinline__ auto fetch(int row, int col, First... first) const {
    return body.template fetch<lanes>(first..., row, col);
  }
  template <class Loaded, class... First>
  __device__ __forceinline__ Values use(int row, int col, Values values, const Loaded& loaded, First... first) const {
    auto pack = bits<Pack<T, lanes>>(values);
    body.template at<lanes>(first..., row, col, loaded, pack);
    return bits<Values>(pack);
  }
};

// Gives the functor the tile, as if it lay `right` columns further on.
template <class T, class Body> __device__ __forceinline__ void apply(const GemmTileOf<T>& tile, const Body& body, int right = 0) {
  const OnTile<T, Body> hooks{body};
  tile.template for_each<4>([&](int row, int col) { return hooks.fetch(row, col + right); },
                            [&](int row, int col, Vector16<T> values, const auto& loaded) { hooks.use(row, col + right, values, loaded); });
}

// The same for a functor that changes `values`. The tile then holds what it has left there.
template <class T, class Body> __device__ __forceinline__ void rewrite(const GemmTileOf<T>& tile, const Body& body) {
  const OnTile<T, Body> hooks{body};
  tile.template for_each<4>([&](int row, int col) { return hooks.fetch(row, col); },
                            [&](int row, int col, Vector16<T> values, const auto& loaded) { tile.set(row, col, hooks.use(row, col, values, loaded)); });
}

// A product and then a collective that only moves it, into any memory, over LSA. A rank leaves each tile in its outbox,
// and takes the peers' tiles of the same turn from theirs, while its next is multiplied. All ranks need the same
// ctx.sms and GemmTuning, without `split`. A member of the Kernel, passed to kernels by value.
template <class Gemm, class D> class GemmSwap {
  static_assert(D::backend == Backend::lsa, "a GemmSwap needs the lsa backend");
  using T = typename Gemm::Out;
  using Tile = typename Gemm::Tile;
  using Values = Vector16<T>;

 public:
  // Collective. m and n are the most that the product has.
  GemmSwap(Context& ctx, int64_t m, int64_t n) : channel_(ctx, Gemm::max_tiles(m, n)), outbox_(Buffer<T>::scratch(ctx, m * n)) {}

  // Each of these stands in place of gemm.run, and is a whole round. first(tile) sees this rank's tiles before they
  // leave. The functor's indices are the sender's share, the row within it, and the column.

  template <class First, class Body> __device__ __forceinline__ void all_gather(const Gemm& gemm, First first, const Body& body) const {
    auto round = channel_.begin();
    gemm.run([&](const Tile& tile) {
      first(tile);
      offer(round, gemm, tile, channel_.others());
      keep(tile, body, channel_.rank, 0);
      round.wait(tile, channel_.others(), tile.index);
#pragma unroll 1
      for (int hops = 1; hops < channel_.ranks; ++hops) {
        const int sender = (channel_.rank + hops) % channel_.ranks;
        take(tile, body, outbox_.on(sender), gemm.n(), sender, 0);
      }
    });
    round.leave(ncclCoopCta());
  }

  // Rank r gets the r-th share of every rank's rows. Build the Gemm with .shares = ranks.
  template <class First, class Body> __device__ __forceinline__ void all_to_all(const Gemm& gemm, First first, const Body& body) const {
    auto round = channel_.begin();
    const int rank = channel_.rank, ranks = channel_.ranks, rows = gemm.share(0).rows;
    gemm.run(ranks, [&](int group) { return gemm.share(rank + 1 + group); }, [](const GemmPlace&) {}, [&](const Tile& tile) {
      const int target = (rank + 1 + tile.group) % ranks, sender = (rank + ranks - 1 - tile.group) % ranks;
      first(tile);
      if (target == rank) return keep(tile, body, rank, rank * rows);
      offer(round, gemm, tile, target);
      round.wait(tile, sender, tile.index);
      take(tile, body, outbox_.on(sender) + int64_t(rank) * rows * gemm.n(), gemm.n(), sender, target * rows);
    });
    round.leave(ncclCoopCta());
  }

  // Every rank sends to one and receives from one, whose share is 0.
  template <class First, class Body>
  __device__ __forceinline__ void pass_on(const Gemm& gemm, int target, int sender, First first, const Body& body) const {
    auto round = channel_.begin();
    gemm.run([&](const Tile& tile) {
      first(tile);
      if (target == channel_.rank) return keep(tile, body, 0, 0);
      offer(round, gemm, tile, target);
      round.wait(tile, sender, tile.index);
      take(tile, body, outbox_.on(sender), gemm.n(), 0, 0);
    });
    round.leave(ncclCoopCta());
  }

 private:
  Channel<D> channel_;
  Buffer<T> outbox_;

  // Peers that have opened this round have finished reading the one before.
  __device__ __forceinline__ void offer(Round<D>& round, const Gemm& gemm, const Tile& tile, Ranks peers) const {
    round.await(tile, peers);
    tile.store(outbox_.data, gemm.n());
    round.signal(tile, peers, tile.index);
  }

  // In both, the share's rows count from `top`.
  template <class Body> __device__ __forceinline__ static void keep(const Tile& tile, const Body& body, int share, int top) {
    const OnTile<T, Body> hooks{body};
    tile.template for_each<4>([&](int row, int col) { return hooks.fetch(row - top, col, share); },
                              [&](int row, int col, Values values, const auto& loaded) { hooks.use(row - top, col, values, loaded, share); });
  }

  template <class Body> __device__ __forceinline__ static void take(const Tile& tile, const Body& body, const T* from, int64_t n, int share, int top) {
    const OnTile<T, Body> hooks{body};
    struct Taken {
      Values values;
      decltype(hooks.fetch(0, 0, 0)) loaded;
    };
    constexpr int batch = std::clamp<int>(14 / (1 + sizeof(Taken::loaded) / 16), 1, 12);
    tile.template for_each<batch>(
        [&](int row, int col) { return Taken{Values::at(from + (row - top) * n + col), hooks.fetch(row - top, col, share)}; },
        [&](int row, int col, Values, const Taken& taken) { hooks.use(row - top, col, taken.values, taken.loaded, share); });
  }
};

}  // namespace cuco_ray::loops
