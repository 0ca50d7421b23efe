// A matrix product summed over the ranks: ReduceScatter or AllReduce inside its epilogue.
// Each rank owns some of the rows. It multiplies its peers' rows first, and sends each tile to the owner's inbox. Its
// own come last, when the peers' tiles have arrived, and are added to them in float32, in a fixed order. Any backend.
//
//   using Sum = cuco_ray::GemmSum<Gemm, Directive>;             // a member: sum(ctx, m, n)
//   Gemm(ctx, {.a = x, .b = w, .m = m, .n = n, .k = k, .shares = ctx.ranks}).launch(kernel, ctx.stream, sum, y);
//   sum.reduce_scatter(gemm, y);                                // all of the kernel
#pragma once
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

namespace cuco_ray {

// The same on every rank.
struct GemmSumTuning {
  // all_reduce goes round the owners so many times, so that on a slow link its results do not all leave at the end.
  int laps = 1;
  // On lsa, so many peers in turn add their tiles to one part of the inbox, which spares the owner's epilogue. Each
  // addition rounds, as a ring's hops do, and needs NVLink's atomics. 3 is a good value.
  int chain = 1;
};

// A member of the Kernel, passed to kernels by value. It has a channel of its own. All ranks need the same ctx.sms
// and GemmTuning, so that they cut the same tiles. GemmTuning::split may be set.
template <class Gemm, class D> class GemmSum {
  using T = typename Gemm::Out;
  using Values = Vector16<T>;
  static constexpr bool uses_gin = Channel<D>::uses_gin;

 public:
  // Collective. m and n are the most that the product has.
  GemmSum(Context& ctx, int64_t m, int64_t n, GemmSumTuning tuning = {})
      : laps_(std::max(tuning.laps, 1)), chain_(uses_gin ? 1 : std::max(tuning.chain, 1)),
        parts_(detail::ceil_div(ctx.ranks - 1, chain_)), rows_(laps_ * rows_each(m, ctx.ranks * laps_, 2 * Gemm::tile_m)),
        channel_(ctx, uses_gin ? rows_ / Gemm::tile_m : ctx.ranks * Gemm::max_tiles(rows_, n)),
        inbox_(Buffer<T>::scratch(ctx, parts_ * int64_t(rows_) * n)) {
    for (int turn = 0; turn < ctx.ranks - 1; ++turn)
      if (ends_chain(turn)) senders_ = senders_ | (ctx.rank + ctx.ranks - 1 - turn) % ctx.ranks;
    if constexpr (uses_gin) outbox_ = Buffer<T>::scratch(ctx, m * n), counters_ = Buffer<unsigned>::scratch(ctx, m).data;
  }

  __host__ __device__ int ranks() const { return channel_.ranks; }

  // Each of these stands in place of gemm.run, is called by every thread, and is a whole round. `after` is as for
  // Gemm::with, but is given the sum over the ranks, on the rank that owns the row. `before` is given this rank's own.
  // first(tile) sees each of this rank's tiles before it is sent or added.

  // Rank r gets the r-th share of the rows in `y`, [m / ranks, n] in any memory. Build the Gemm with .shares = ranks.
  template <class After = detail::Unchanged, class Before = detail::Unchanged, class First = detail::Nothing>
  __device__ __forceinline__ void reduce_scatter(const Gemm& gemm, T* y, After after = {}, Before before = {}, First first = {}) const {
    const int64_t n = gemm.n();
    reduce_scatter_to(gemm, detail::Nothing(), [&](int row, int col, Values sum, char) { Values::at(y + row * n + col) = sum; }, after, before, first);
  }

  // The same, but the sums go to two hooks, as with Tile::for_each<Batch>. Rows count from the start of the share.
  template <class Fetch, class Use, class After = detail::Unchanged, class Before = detail::Unchanged, class First = detail::Nothing>
  __device__ __forceinline__ void reduce_scatter_to(const Gemm& gemm, Fetch fetch, Use use, After after = {}, Before before = {}, First first = {}) const {
    auto round = channel_.begin();
    const int share = gemm.m() / channel_.ranks, top = channel_.rank * share;
    run(gemm, round, share, 1, after, before, first, [&](int row, int col) { return fetch(row - top, col); },
        [&](int row, int col, Values sum, const auto& fetched) { use(row - top, col, sum, fetched); }, detail::Nothing());
    round.leave(ncclCoopCta());
  }

  // Half of an all-reduce, on lsa, for any m: rank r gets the r-th group of owned_rows() rows of its `y`, [m, n]. When the
  // kernel has ended, all ranks have theirs. Peers may read them until they start the next round.
  __host__ __device__ int owned_rows(const Gemm& gemm) const { return rows_each(gemm.m(), channel_.ranks, gemm.cluster() * Gemm::tile_m); }
  template <class After = detail::Unchanged, class Before = detail::Unchanged, class First = detail::Nothing>
  __device__ __forceinline__ void reduce_to_owners(const Gemm& gemm, Buffer<T> y, After after = {}, Before before = {}, First first = {}) const {
    auto round = channel_.begin();
    const int64_t n = gemm.n();
    run(gemm, round, owned_rows(gemm), 1, after, before, first, detail::Nothing(),
        [&](int row, int col, Values sum, char) { Values::at(y.data + row * n + col) = sum; }, detail::Nothing());
    round.close(ncclCoopCta());
  }

  // Every rank gets all of `y`, [m, n], with the same bits. m may be anything.
  template <class After = detail::Unchanged, class Before = detail::Unchanged, class First = detail::Nothing>
  __device__ __forceinline__ void all_reduce(const Gemm& gemm, Buffer<T> y, After after = {}, Before before = {}, First first = {}) const {
    auto round = channel_.begin();
    const int64_t n = gemm.n();
    const auto keep = [&](int row, int col, Values sum, char) {
      const Buffer<T> to = y + (row * n + col);
      if constexpr (uses_gin) return void(Values::at(to.data) = sum);
#pragma unroll 1
      for (int peer = 0; peer < channel_.ranks; ++peer) store_vector(&Values::at(to.on(peer)), sum, CachePolicy::streaming);
    };
    const auto pass_on = [&](const typename Gemm::Tile& tile) {
      if constexpr (uses_gin)
        if (tile.completes_rows(counters_)) round.put(tile, channel_.others(), y + tile.row * n, y + tile.row * n, tile.rows * n);
    };
    run(gemm, round, rows_each(gemm.m(), channel_.ranks * laps_, gemm.cluster() * Gemm::tile_m), laps_, after, before, first,
        detail::Nothing(), keep, pass_on);
    round.close(ncclCoopCta());
  }

 private:
  int laps_, chain_, parts_, rows_;  // parts of the inbox, and the most rows that a rank owns
  Channel<D> channel_;
  Buffer<T> inbox_, outbox_;
  unsigned* counters_ = nullptr;
  Ranks senders_;  // the last to write each part

  __host__ __device__ bool ends_chain(int turn) const { return turn % chain_ == chain_ - 1 || turn == channel_.ranks - 2; }

  __host__ __device__ static int rows_each(int64_t m, int groups, int multiple) {
    return int(detail::ceil_div<int64_t>(m, groups * multiple)) * multiple;
  }

  // In each lap, rank r owns the r-th group of `rows` rows.
  template <class After, class Before, class First, class Fetch, class Keep, class Kept>
  __device__ __forceinline__ void run(const Gemm& gemm, Round<D>& round, int rows, int laps, After& after, Before& before,
                                      First& first, Fetch fetch, Keep keep, Kept kept) const {
    const int rank = channel_.rank, ranks = channel_.ranks;
    const int64_t n = gemm.n(), part = int64_t(laps) * rows * n;
    const auto on = [&](int hops) { return rank + hops - (rank + hops < ranks ? 0 : ranks); };  // cheaper than %
    const auto lap_of = [&](int group) { return laps == 1 ? 0 : group / ranks; };
    const auto first_row = [&](int group) { return (lap_of(group) * ranks + on(group - lap_of(group) * ranks + 1)) * rows; };
    const auto group_at = [&](int group) { return GemmGroup{first_row(group), max(min(rows, gemm.m() - first_row(group)), 0)}; };
    gemm.with(before).run(laps * ranks, group_at, [](const GemmPlace&) {}, [&](const typename Gemm::Tile& tile) {
      // The owner's tile is multiplied first by the rank before it, then by the one before that, and last by itself.
      const int lap = lap_of(tile.group), turn = tile.group - lap * ranks, owner = on(turn + 1);
      const int shift = lap * rows - first_row(tile.group);  // from a row of the product to its row in the inbox
      const auto slot_for = [&](int turn) {
        return uses_gin ? (tile.row + shift) / Gemm::tile_m : (lap * ranks + turn) * Gemm::max_tiles(rows, n) + tile.index;
      };
      first(tile);
      if (owner == rank) {
        round.wait(tile, senders_, slot_for(turn));
        const T* parts = inbox_.data + shift * n;
        if (parts_ == 1) add<1, 11>(tile, parts, part, n, after, fetch, keep);
        else if (parts_ <= 3) add<3, 6>(tile, parts, part, n, after, fetch, keep);
        else add<7, 3>(tile, parts, part, n, after, fetch, keep);
        return void(kept(tile));
      }
      const Buffer<T> landing = inbox_ + (turn / chain_ * part + shift * n);
      if constexpr (uses_gin) {  // a network wants long messages, so whole rows travel together
        tile.store(outbox_.data, n);
        if (!tile.completes_rows(counters_)) return;
        round.put(tile, owner, landing + tile.row * n, outbox_ + tile.row * n, tile.rows * n);
      } else if (turn % chain_ == 0) {
        round.await(tile, owner);
        tile.store(landing.on(owner), n);
      } else {
        round.wait(tile, on(1), slot_for(turn));
        tile.add(landing.on(owner), n);
      }
      if (ends_chain(turn)) round.signal(tile, owner, slot_for(ranks - 1));
      else round.signal(tile, on(ranks - 1), slot_for(turn + 1));
    });
  }

  // The loads from the first Peers parts overlap, for Batch rows at a time, or fewer if `more` needs registers too.
  template <int Peers, int Batch, class After, class More, class Keep>
  __device__ __forceinline__ void add(const typename Gemm::Tile& tile, const T* parts, int64_t part, int64_t n, After& after, More& more,
                                      Keep& keep) const {
    struct Fetched {
      Values of[Peers];
      decltype(more(0, 0)) extra;
    };
    constexpr int batch = std::max<int>(Batch * (Peers + 1) / (Peers + 1 + (sizeof(Fetched::extra) + 12) / 16), 1);
    const int peers = parts_;
    const auto sent = [&](int peer, int row, int col) { return load_vector(&Values::at(parts + peer * part + row * n + col), CachePolicy::streaming); };
    const auto fetch = [&](int row, int col) {
      Fetched fetched{};
#pragma unroll
      for (int i = 0; i < Peers; ++i)
        if (i < peers) fetched.of[i] = sent(i, row, col);
      fetched.extra = more(row, col);
      return fetched;
    };
    tile.template for_each<batch>(fetch, [&](int row, int col, Values mine, const Fetched& fetched) {
      if constexpr (Peers == 1 && sizeof(T) == 2 && std::is_same_v<After, detail::Unchanged>)
        return void(keep(row, col, mine + fetched.of[0], fetched.extra));
      float totals[Values::size] = {};
      const auto add_in = [&](Values values) {
#pragma unroll
        for (int j = 0; j < Values::size; ++j) totals[j] += values[j];
      };
      add_in(mine);
#pragma unroll
      for (int i = 0; i < Peers; ++i) add_in(fetched.of[i]);
      if constexpr (Peers == 7)
#pragma unroll 1
        for (int i = Peers; i < peers; ++i) add_in(sent(i, row, col));
      keep(row, col, Values::of([&](int j) { return after(row, col + j, totals[j]); }), fetched.extra);
    });
  }
};

}  // namespace cuco_ray
