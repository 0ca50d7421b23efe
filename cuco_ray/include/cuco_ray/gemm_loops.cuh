// Element-wise functors in a product's epilogue, and tiles that ranks swap as they finish them. The fusion rules emit it.
// Such a functor has fetch<Lanes>(row, col) for its loads, which gives a Loaded<Lanes>, and
// at<Lanes>(row, col, loaded, values), where `values` is a Pack of 16 bytes of the product.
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

  // For Tile::for_each. Shared memory answers slowly beside the tensor cores, so it is as large as the registers allow.
  static constexpr int batch = sizeof(typename Body::template Loaded<lanes>) <= 16 ? 11 : sizeof(typename Body::template Loaded<lanes>) <= 32 ? 6 : 4;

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
  tile.template for_each<OnTile<T, Body>::batch>([&](int row, int col) { return hooks.fetch(row, col + right); },
                            [&](int row, int col, Vector16<T> values, const auto& loaded) { hooks.use(row, col + right, values, loaded); });
}

// The same for a functor that changes `values`. The tile then holds what it has left there.
template <class T, class Body> __device__ __forceinline__ void rewrite(const GemmTileOf<T>& tile, const Body& body, int right = 0) {
  const OnTile<T, Body> hooks{body};
  tile.template for_each<OnTile<T, Body>::batch>([&](int row, int col) { return hooks.fetch(row, col + right); },
                            [&](int row, int col, Vector16<T> values, const auto& loaded) { tile.set(row, col, hooks.use(row, col + right, values, loaded)); });
}

// A product and then a collective that only moves it, into any memory, over LSA. A rank leaves each tile in its outbox,
// and takes the peers' earlier tiles from theirs while its next is multiplied. The whole block takes what is left at
// the end. All ranks need the same ctx.sms and GemmTuning, without `split`. A member of the Kernel, passed by value.
template <class Gemm, class D> class GemmSwap {
  static_assert(D::backend == Backend::lsa, "a GemmSwap needs the lsa backend");
  using T = typename Gemm::Out;
  using Tile = typename Gemm::Tile;
  using Values = Vector16<T>;

 public:
  // Collective. m and n are the most that the product has. An epilogue takes at most `takes` of the peers' tiles: each
  // costs it about as long as 800 of k cost the tensor cores, and the whole block a third of that.
  GemmSwap(Context& ctx, int64_t m, int64_t n, int takes = 1)
      : channel_(ctx, Gemm::max_tiles(m, n)), outbox_(Buffer<T>::scratch(ctx, m * n)), takes_(takes) {}

  // Each of these stands in place of gemm.run, and is a whole round. first(tile) sees this rank's tiles before they
  // leave. The functor's indices are the sender's share, the row within it, and the column.

  template <class First, class Body> __device__ __forceinline__ void all_gather(const Gemm& gemm, First first, const Body& body) const {
    const auto route = [&](int) { return Route{channel_.all(), channel_.others(), 0, 0, true}; };
    run(gemm, 1, [&](int) { return GemmGroup{0, gemm.m()}; }, channel_.ranks - 1, route, first, body);
  }

  // Rank r gets the r-th share of every rank's rows. Build the Gemm with .shares = ranks.
  template <class First, class Body> __device__ __forceinline__ void all_to_all(const Gemm& gemm, First first, const Body& body) const {
    const int rank = channel_.rank, ranks = channel_.ranks, rows = gemm.share(0).rows;
    const auto route = [&](int group) {
      const int target = (rank + 1 + group) % ranks;
      return Route{target, (rank + ranks - 1 - group) % ranks, target * rows, rank * rows, true};
    };
    run(gemm, ranks, [&](int group) { return gemm.share(rank + 1 + group); }, 1, route, first, body);
  }

  // Rank r gets the r-th share of the columns, which are the tiles whose `matrix` is r. Build the Gemm, in the nt
  // layout, with .n as that share and .matrices = ranks.
  template <class First, class Body> __device__ __forceinline__ void columns_to_all(const Gemm& gemm, First first, const Body& body) const {
    const int rank = channel_.rank, ranks = channel_.ranks;
    const auto target = [&](int group) { return (rank + 1 + group) % ranks; };
    const auto route = [&](int group) { return Route{target(group), (rank + ranks - 1 - group) % ranks, 0, rank * gemm.m(), true}; };
    run(gemm, ranks, [&](int group) { return GemmGroup{0, gemm.m(), target(group)}; }, 1, route, first, body);
  }

  // Every rank sends to one and receives from one, whose share is 0.
  template <class First, class Body>
  __device__ __forceinline__ void pass_on(const Gemm& gemm, int target, int sender, First first, const Body& body) const {
    run(gemm, 1, [&](int) { return GemmGroup{0, gemm.m()}; }, 1, [&](int) { return Route{target, sender, 0, 0, false}; }, first, body);
  }

 private:
  Channel<D> channel_;
  Buffer<T> outbox_;
  int takes_;

  // Of a group of rows, which starts at row `top`. What the senders have for this rank starts at `their_top`.
  struct Route {
    Ranks targets, senders;
    int top, their_top;
    bool by_share;
  };

  // The block's tiles whose like it has yet to take from the peers. `taken` counts a tile once for each sender.
  struct Backlog {
    static constexpr int size = 32;
    GemmPlace places[size];
    int offered, taken;
  };

  template <class GroupAt, class RouteOf, class First, class Body>
  __device__ __forceinline__ void run(const Gemm& gemm, int groups, GroupAt group_at, int senders, RouteOf route_of, First& first, const Body& body) const {
    __shared__ Backlog backlog;
    if (threadIdx.x == 0) backlog.offered = backlog.taken = 0;
    auto round = channel_.begin();
    const int rank = channel_.rank;
    const int64_t n = gemm.n();
    const auto take_until = [&](const GemmCrew& crew, int end) {
#pragma unroll 1
      for (int i = backlog.taken; i < end; ++i) {
        const GemmPlace place = backlog.places[i / senders % Backlog::size];
        const Route route = route_of(place.group);
        const int sender = senders > 1 ? (rank + 1 + i % senders) % channel_.ranks : *route.senders.begin();
        if (i % senders == 0) round.wait(crew, route.senders, place.index);
        take(crew, place, body, outbox_.on(sender) + route.their_top * n, n, route.by_share ? sender : 0, route.top);
      }
    };
    gemm.run(groups, group_at, [](const GemmPlace&) {}, [&](const Tile& tile) {
      const Route route = route_of(tile.group);
      const Ranks peers = route.targets.without(rank);
      first(tile);
      round.await(tile, channel_.others());  // they have then finished reading the round before
      if (route.targets.has(rank)) keep(tile, body, peers.empty() ? nullptr : outbox_.data, n, route.by_share ? rank : 0, route.top);
      else tile.store(outbox_.data + tile.matrix * n * gemm.m(), n);
      round.signal(tile, peers, tile.index);

      const int offered = backlog.offered;
      const int taken = min(max(backlog.taken + takes_, (offered + 1 - Backlog::size) * senders), offered * senders);
      take_until(tile, taken);
      tile.sync();
      if (tile.leader()) backlog.places[offered % Backlog::size] = tile, backlog.offered += !peers.empty(), backlog.taken = taken;
    });
    __syncthreads();
    take_until(GemmCrew(threadIdx.x, blockDim.x), backlog.offered * senders);
    round.leave(ncclCoopCta());
  }

  // In both, the share's rows count from `top`. The tile also goes to `outbox`, if there is one.
  template <class Body> __device__ __forceinline__ static void keep(const Tile& tile, const Body& body, T* outbox, int64_t n, int share, int top) {
    const OnTile<T, Body> hooks{body};
    tile.template for_each<OnTile<T, Body>::batch>([&](int row, int col) { return hooks.fetch(row - top, col, share); }, [&](int row, int col, Values values, const auto& loaded) {
      if (outbox) Values::at(outbox + row * n + col) = values;
      hooks.use(row - top, col, values, loaded, share);
    });
  }

  template <class Body>
  __device__ __forceinline__ static void take(const GemmCrew& crew, const GemmPlace& place, const Body& body, const T* from, int64_t n, int share, int top) {
    const OnTile<T, Body> hooks{body};
    using Loaded = decltype(hooks.fetch(0, 0, 0));
    constexpr int batch = OnTile<T, Body>::batch;
    const unsigned across = place.cols / Values::size, down = crew.size() / across, first = crew.thread_rank() / across;
    const int col = place.col + (crew.thread_rank() - first * across) * Values::size, end = place.row - top + place.rows;
#pragma unroll 1
    for (int row = first < down ? place.row - top + first : end; row < end; row += batch * down) {
      Values values[batch] = {};
      Loaded loaded[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i)
        if (const int at = row + i * down; at < end) values[i] = Values::at(from + at * n + col), loaded[i] = hooks.fetch(at, col, share);
#pragma unroll
      for (int i = 0; i < batch; ++i)
        if (const int at = row + i * down; at < end) hooks.use(at, col, values[i], loaded[i], share);
    }
  }
};

}  // namespace cuco_ray::loops
