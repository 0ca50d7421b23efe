// gemm.cuh's tile loop for Hopper. A block's warps have three jobs, joined by barriers in shared memory:
//
//   1 loading thread --TMA--> stages --wgmma--> 2 warpgroups --> the staged tile --> 3 warps run the epilogue
//
// So a tile travels to the peers while the next is multiplied. A warpgroup holds 64 rows: with 128-row tiles the two
// cooperate, and with 64-row tiles they take turns, one multiplying while the other stages its result.
#pragma once
#include <cuco_ray/gemm_operands.cuh>
#include <cuco_ray/gemm_wgmma.cuh>

// For what every width of tile repeats. The simulator inlines all else, and would take twice as long to compile.
#ifdef CUCO_SIM
#define CUCO_LARGE __device__ __attribute__((noinline, flatten))
#else
#define CUCO_LARGE __device__ __forceinline__
#endif

namespace cuco_ray::detail {

template <int TileM, int Cluster, Activation Act, class Format> class HopperLoop {
  using Cut = HopperCut<TileM, Act, Format>;
  using Operands = HopperOperands<TileM, Act, Format>;
  using Feed = typename Operands::Feed;
  using In = typename Format::In;
  using Out = typename Format::Out;
  using Problem = GemmProblemOf<In>;

 public:
  static constexpr int threads = 384, shared_bytes = Cut::shared_bytes;
  Tiling tiling;

  HopperLoop(const Problem& p, const GemmTuning& tuning, int sms)
      : HopperLoop(p, tuning, sms, Cluster ? Cluster : Cut::best_cluster(p, sms)) {}

  __host__ __device__ int cluster() const { return Cluster ? Cluster : cluster_; }

  template <class Walk, class Ready, class Finish, class Epilogue, class Background>
  __device__ __forceinline__ void run(Walk walk, Ready& ready, const Finish& finish, Epilogue& epilogue, Background& background) const {
    extern __shared__ char gemm_memory[];
    const Shared shared(gemm_memory, stage_room_);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that whole warps branch together
    open(shared, warp);
    if (warp < 8) {
      Progress progress{0, warp < team_warps, warp < team_warps};
#pragma unroll 1
      for (Kind kind; (kind = Kind(__shfl_sync(~0u, int(shared.order(progress.tile).kind), 0))) != none;)
        with_width(typename Cut::Widths(), widths_[kind], [&]<int Width>() { multiply<Width>(shared, kind, progress, finish, warp); });
    } else if (warp == 11) {
      if (ptx::elect()) load(shared, walk, ready);
      __syncwarp();
    }
    drain(shared, warp >= 8 && warp < 11, epilogue, background);
    if (threadIdx.x < Shared::barriers) ptx::mbarrier_invalidate(shared.barrier(threadIdx.x));
    __syncthreads();
  }

 private:
  static constexpr int row_bytes = Cut::row_bytes, slice = Cut::slice, panel_bytes = Cut::panel_bytes;
  static constexpr int atom_bytes = Cut::atom_bytes, halves = Cut::halves, passes = Cut::passes, max_stages = Cut::max_stages;
  static constexpr int crew_threads = 96;
  static constexpr int teams = 128 / TileM, team_warps = TileM / 16;  // a team multiplies one tile

  HopperLoop(const Problem& p, const GemmTuning& tuning, int sms, int cluster)
      : HopperLoop(p, tuning, std::max(sms / cluster, 1), cluster, Cut::best(p, tuning, cluster, sms)) {}

  HopperLoop(const Problem& p, const GemmTuning& tuning, int clusters, int cluster, const Cut& cut)
      : tiling(tiling_of(p, tuning, TileM, cut.width / halves)), cluster_(cluster), stage_room_(cut.stage_room()),
        slices_(ceil_div<int64_t>(p.k, slice)), ahead_(cut.prefetches(p, cluster) ? std::min(4, slices_ / 2) : 0),
        ends_short_((p.k - 1) % slice < slice / 4), operands_(p, cut, cluster) {
    tiling.band = ceil_div(tiling.band, cluster);
    tiling.whole_turns = cut.whole_turns, tiling.piece_cols = cut.piece / halves, tiling.pieces = ceil_div(cut.width, cut.piece);
    for (const Kind kind : {whole, piece}) {
      const int width = widths_[kind] = kind == piece ? cut.piece : cut.width;
      stages_[kind] = std::min(cut.stages_that_fit(width), tuning.stages ? std::max(tuning.stages, 2) : max_stages);
      row_clocks_[kind] = passes > 1 ? 0 : int(int64_t(slices_) * Cut::slice_clocks(width) / TileM * tuning.pace / 100);
    }
    const int down = std::clamp<int64_t>(ceil_div<int64_t>(tiling.share_rows, cluster * TileM), 1, std::min(tiling.band, clusters));
    a_turns_ = {UINT_MAX / clusters, UINT_MAX / std::clamp(clusters / down, 1, tiling.across)};
    b_turns_ = {UINT_MAX / down, UINT_MAX / down};
  }

  // Whole tiles and pieces each have a ring of stages. The second takes over the first's memory, for more, smaller stages.
  enum Kind { whole, piece, none };

  // Only the loader walks the tiles, since that takes the tensor cores' warps a microsecond each time. It queues an
  // order for each, and one to end. The stages keep it fewer than `queue` tiles ahead of the epilogue.
  static constexpr int queue = 16;
  struct Order {
    GemmPlace place;
    Kind kind;
  };

  template <int... Width, class Body> __device__ __forceinline__ static void with_width(WidthList<Width...>, int width, Body body) {
    (void)((width == Width && (body.template operator()<Width>(), true)) || ...);
  }

  // An atom for the barriers, the queue and the last tile's order; then the stages; then the staged tile.
  struct Shared {
    static constexpr int all_stages = 2 * max_stages, barriers = 2 * all_stages + 5 + queue;
    static_assert(8 * barriers + (queue + 1) * sizeof(Order) <= atom_bytes);
    uint32_t base;
    Order* orders;
    Out* tile;

    __device__ __forceinline__ Shared(char* memory, int stage_room) {
      memory += -ptx::shared_address(memory) % atom_bytes;
      base = ptx::shared_address(memory);
      orders = reinterpret_cast<Order*>(memory + 8 * barriers);
      tile = reinterpret_cast<Out*>(memory + atom_bytes + stage_room);
    }
    __device__ uint32_t stages() const { return base + atom_bytes; }
    __device__ uint32_t barrier(int i) const { return base + 8 * i; }
    __device__ uint32_t ordered(unsigned tile) const { return barrier(tile % queue); }
    __device__ uint32_t full(Kind kind, int stage) const { return barrier(queue + kind * max_stages + stage); }
    __device__ uint32_t empty(Kind kind, int stage) const { return full(kind, stage) + 8 * all_stages; }
    __device__ uint32_t may_multiply(int team) const { return barrier(queue + 2 * all_stages + team); }
    __device__ uint32_t may_stage(int team) const { return may_multiply(2 + team); }
    __device__ uint32_t staged() const { return may_multiply(4); }

    __device__ __forceinline__ const Order& order(unsigned tile) const {
      ptx::mbarrier_wait(ordered(tile), tile / queue % 2);
      return orders[tile % queue];
    }
  };

  // A position in a ring.
  struct Cursor {
    int stages, stage = 0, parity = 0;
    __device__ __forceinline__ void advance() {
      if (++stage == stages) stage = 0, parity ^= 1;
    }
    __device__ __forceinline__ void skip(int count) {
      parity ^= (stage + count) / stages & 1;
      stage = (stage + count) % stages;
    }
  };

  // Blocks that read the same slices take turns to prefetch them: whenever a counter that starts here wraps round.
  struct Turns {
    unsigned per_cluster, per_slice;
  };

  // What the multiplying warps carry from one width to the next.
  struct Progress {
    unsigned tile;
    int turn, staging;  // parities; the first team starts without waiting
  };

  __device__ __forceinline__ int pass_cols(Kind kind) const { return (kind == piece ? tiling.piece_cols : tiling.cols) / passes; }

  __device__ __forceinline__ Order pass_of(Order order, int pass) const {
    if constexpr (passes > 1) {
      const int cols = pass_cols(order.kind);
      GemmPlace& place = order.place;
      place.col += pass * cols, place.index = place.index * passes + pass;
      place.cols = min(cols, place.cols - pass * cols);
      if (place.cols <= 0) place.rows = 0;
    }
    return order;
  }

  __device__ __forceinline__ void open(const Shared& shared, int warp) const {
    if (ptx::elect()) {  // a warp's lanes would only take turns
      if (warp < max_stages) {
        for (int i = 0; i < queue; i += max_stages) ptx::mbarrier_init(shared.ordered(warp + i), 1);
        for (const Kind kind : {whole, piece})
          ptx::mbarrier_init(shared.full(kind, warp), 1), ptx::mbarrier_init(shared.empty(kind, warp), cluster() * team_warps);
      } else if (warp < max_stages + 2) {
        ptx::mbarrier_init(shared.may_multiply(warp - max_stages), team_warps);
        ptx::mbarrier_init(shared.may_stage(warp - max_stages), crew_threads);
      } else if (warp == max_stages + 2) {
        ptx::mbarrier_init(shared.staged(), 32 * team_warps);
      } else {
        operands_.prefetch_maps(tiling);
      }
      ptx::mbarrier_init_fence();
    }
    __syncthreads();
    if (cluster() > 1) ptx::cluster_sync();
  }

  // It prefetches `ahead_` slices ahead of its loads, and so finds the next tile that much early.
  template <class Walk, class Ready> __device__ __forceinline__ void load(const Shared& shared, Walk walk, Ready& ready) const {
    ptx::fence_proxy_async_shared();  // an earlier run may have staged a tile here
    Kind ring = whole, kind;
    Cursor at{stages_[ring]};
    Feed now{}, next;
    unsigned a_turn = (blockIdx.x >> (cluster() - 1)) * a_turns_.per_cluster, b_turn = (blockIdx.x >> (cluster() - 1)) * b_turns_.per_cluster;
    const auto wraps = [](unsigned& turn, Turns turns) { return (turn += turns.per_slice) <= turns.per_slice; };
    const auto boxes_of_b = [&](const Feed& feed, auto alone, auto paired) {
      if (cluster() == 1) Operands::template boxes_of_b<1>(feed, tiling.n, alone);
      else Operands::template boxes_of_b<2>(feed, tiling.n, paired);
    };
    const auto load_slices = [&](int count) {
      const int bytes = Cut::stage_bytes(now.width);
      const bool prefetches = ahead_ && ring == whole && kind != none;
#pragma unroll 1
      for (; count > 0; --count, at.advance(), now.k += now.step, next.k += next.step) {
        const uint32_t full = shared.full(ring, at.stage), a = shared.stages() + at.stage * bytes, b = a + Cut::stage_bytes(0);
        ptx::mbarrier_wait(shared.empty(ring, at.stage), at.parity ^ 1);
        ptx::mbarrier_expect(full, bytes);
        Operands::boxes_of_a(now, [&](int offset, auto... corner) { ptx::tma_load(a + offset, *now.a, full, corner...); });
        boxes_of_b(now, [&](int offset, auto... corner) { ptx::tma_load(b + offset, *now.b, full, corner...); },
                   [&](int offset, auto... corner) { ptx::tma_multicast(b + offset, *now.b, full, corner..., 0b11); });
        if (!prefetches) continue;
        if (wraps(a_turn, a_turns_) && !operands_.may_be_far())
          Operands::boxes_of_a(next, [&](int, auto... corner) { ptx::tma_prefetch(*next.a, corner...); });
        const auto prefetch_b = [&](int, auto... corner) { ptx::tma_prefetch(*next.b, corner...); };
        if (wraps(b_turn, b_turns_)) boxes_of_b(next, prefetch_b, prefetch_b);
      }
    };
    const auto empty_ring = [&] {
#pragma unroll 1
      for (int i = 0; i < at.stages; ++i, at.advance()) ptx::mbarrier_wait(shared.empty(ring, at.stage), at.parity ^ 1);
    };
    for (unsigned tile = 0;; ++tile) {
      GemmPlace place{};
      kind = !walk.next(place) ? none : walk.in_pieces() ? piece : whole;
      shared.orders[tile % queue] = {place, kind};
      ptx::mbarrier_arrive(shared.ordered(tile));
      // Every other tile starts at the end of k, which the one before has left in L2.
      const int first_k = tile % 2 ? (slices_ - 1) * slice : 0;
      next = operands_.feed(tiling, place, kind == piece, first_k, tile % 2 ? -slice : slice);
      if (tile > 0) load_slices(ahead_);
      if (kind == none) break;
      if (place.rows > 0) ready(place);
      if (kind != ring) {
        if (tile > 0) empty_ring();
        ring = kind, at = {stages_[kind]};
      }
      ptx::fence_proxy_async_global();  // the rows may have come by ordinary stores
      now = next, now.k = first_k, next.k = first_k + ahead_ * next.step;
      load_slices(slices_ - ahead_);
    }
    // The other block's warps arrive on these barriers, which must outlive that.
    if (cluster() > 1) empty_ring();
  }

  // Takes the whole tiles, or the pieces.
  template <int Width, class Finish>
  CUCO_LARGE void multiply(const Shared& shared, Kind kind, Progress& progress, const Finish& finish, int warp) const {
    const int team = teams > 1 ? warp / team_warps : 0, lane = threadIdx.x % 32, first_row = warp % team_warps * 16;
    const auto descriptor = [&](int row, bool by_k) {
      return ptx::wgmma_descriptor(shared.stages() + row * row_bytes, by_k ? panel_bytes : 16, atom_bytes, row_bytes);
    };
    const uint64_t a = descriptor(first_row / 64 * 64, Format::a_by_k), b = descriptor(TileM, Format::b_by_k);
    const auto release = [&](int stage) {
      if (lane >= cluster()) return;
      if (cluster() == 1) ptx::mbarrier_arrive(shared.empty(kind, stage));
      else ptx::mbarrier_arrive_in(shared.empty(kind, stage), lane);
    };
    Cursor at{stages_[kind]};
    float sums[Width / 2] = {};  // left undefined, every width's sums would count as live throughout a caller's loop
    // Descriptors count in 16 bytes, in their low word, and a stage takes four instructions.
    const auto products = [&](int first, int end, bool accumulate) {
      const auto moved = [&](uint64_t start, int by) { return start >> 32 << 32 | (unsigned(start) + at.stage * (Cut::stage_bytes(Width) / 16) + by); };
      ptx::wgmma_fence();
#pragma unroll
      for (int i = first; i < end; ++i)
        ptx::wgmma<In, Format::a_by_k, Format::b_by_k>(sums, moved(a, i * (Format::a_by_k ? row_bytes : 2)),
                                                       moved(b, i * (Format::b_by_k ? row_bytes : 2)), accumulate || i > first);
      ptx::wgmma_commit();
    };
    for (bool more = true; more; ++progress.tile) {
      const GemmPlace& place = shared.orders[progress.tile % queue].place;
      const auto look_ahead = [&] { more = __all_sync(~0u, shared.order(progress.tile + 1).kind == kind); };
      if (progress.tile % teams != team) {
        at.skip(slices_), look_ahead();
        continue;
      }
      if constexpr (teams > 1) ptx::mbarrier_wait(shared.may_multiply(team), progress.turn), progress.turn ^= 1;
      const int short_slice = !ends_short_ ? -1 : progress.tile % 2 ? 0 : slices_ - 1;
      int previous = 0;
#pragma unroll 1
      for (int i = 0; i < slices_; ++i, at.advance()) {
        // A stage is handed back as early as can be. Meanwhile the other warpgroup keeps the tensor cores busy, or
        // else one instruction does.
        if (teams == 1 && i > 0) ptx::wgmma_wait<0>(), release(previous);
        ptx::mbarrier_wait(shared.full(kind, at.stage), at.parity);
        if constexpr (teams > 1) {
          products(0, 1, i > 0);
          ptx::wgmma_wait<1>();
          if (i > 0) release(previous);
          products(1, 4, true);
        } else if (i == short_slice) {
          products(0, 1, i > 0);
        } else {
          products(0, 4, i > 0);
        }
        previous = at.stage;
        if (i == max(slices_ - 3, 0) && first_row < 64) warm_up(finish, place);
      }
      if (teams > 1 && lane == 0) ptx::mbarrier_arrive(shared.may_multiply(team ^ 1));
      look_ahead();
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      release(previous);
      if (std::is_same_v<Finish, Unchanged> || place.rows > 0) conclude<Width / halves>(sums, finish, place, first_row + lane / 4, lane % 4 * 2);
#pragma unroll
      for (int pass = 0; pass < passes; ++pass, progress.staging ^= 1) {
        ptx::mbarrier_wait(shared.may_stage(team), progress.staging);
        stage<Width / halves / passes>(sums + pass * Width / 2 / passes, ptx::shared_address(shared.tile), first_row, lane);
        ptx::mbarrier_arrive(shared.staged());
      }
    }
  }

  // Brings what the hook reads into L1 while the tensor cores have work, and late, or the epilogue's stores would evict it.
  template <class Finish> __device__ __forceinline__ static void warm_up(const Finish& finish, const GemmPlace& place) {
    if (std::is_same_v<Finish, Unchanged> || place.rows <= 0) return;
    const int thread = threadIdx.x % 128;
    const float result = finish(place.row + min(thread, place.rows - 1), place.col + min(2 * thread, place.cols - 1), 1);
    if (__float_as_uint(result) == ~0u) __threadfence_block();  // with no use, ptxas would drop the loads
  }

  // sums[4 j] to sums[4 j + 3] are two pairs in columns 8 j to 8 j + 7, the second eight rows below the first.
  // Beyond an edge, the hook is given the last row or the last columns.
  template <int Cols, int Count, class Finish>
  __device__ __forceinline__ static void conclude(float (&sums)[Count], const Finish& finish, GemmPlace place, int row, int col) {
    const int rows[] = {place.row + min(row, place.rows - 1), place.row + min(row + 8, place.rows - 1)};
    const auto apply = [&](auto column) {
#pragma unroll
      for (int i = 0; i < Cols / 2; ++i) {
        if constexpr (Act == Activation::swiglu) sums[i] = swiglu(sums[i], sums[i + Count / 2]);
        sums[i] = finish(rows[i / 2 % 2], place.col + col + column(i / 4 * 8) + i % 2, sums[i]);
      }
    };
    // Wide tiles have no registers to spare for an address for each load.
    if (Cols > 192 && !std::is_same_v<Finish, Unchanged> && place.cols == Cols) apply([](int first) { return first; });
    else apply([&](int first) { return min(first, place.cols - 8); });
  }

  template <int Cols> __device__ __forceinline__ static void stage(const float* sums, uint32_t tile, int first_row, int lane) {
    constexpr int pitch = tile_pitch(Cols) * sizeof(Out);
    if constexpr (std::is_same_v<Out, float>) {
      const uint32_t to = tile + (first_row + lane / 4) * pitch + lane % 4 * 8;
#pragma unroll
      for (int i = 0; i < Cols / 2; i += 2) ptx::store_shared(to + i / 2 % 2 * 8 * pitch + i / 4 * 32, sums[i], sums[i + 1]);
    } else {
      const auto pair = [&](int i) { return pack_pair<Out>(sums[i], sums[i + 1]); };
      const uint32_t to = tile + (first_row + lane % 16) * pitch + lane / 16 * 16;
#pragma unroll
      for (int i = 0; i + 8 <= Cols / 2; i += 8) ptx::stmatrix(to + 4 * i, pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
      if constexpr (Cols % 16) ptx::stmatrix(to + 2 * (Cols - 8), pair(Cols / 2 - 4), pair(Cols / 2 - 2));
    }
  }

  // The crew runs the epilogues, and background work while no tile waits. Nothing is left to hide the last behind, so
  // every thread joins it, at the same call: a second copy of its code would have to be fetched from memory first.
  template <class Epilogue, class Background>
  __device__ __forceinline__ void drain(const Shared& shared, bool in_crew, Epilogue& epilogue, Background& background) const {
    const GemmCrew crew((threadIdx.x + 128) % threads, crew_threads);
    bool busy = true;
#pragma unroll 1
    for (unsigned count = 0;; ++count) {
      const auto kind_after = [&] { return shared.order((count + 1) / passes).kind; };
      Order order{};
      Kind next = none;
      if (in_crew) {
        if constexpr (!std::is_same_v<Background, Idle>)
          while (busy && !crew.any(ptx::mbarrier_test(shared.staged(), count % 2) && kind_after() != none)) busy = background(crew);
        if (shared.order(count / passes).kind != none) {
          ptx::mbarrier_wait(shared.staged(), count % 2);
          order = pass_of(shared.order(count / passes), count % passes), next = kind_after();
        }
        if (next == none && crew.leader()) shared.orders[queue] = order;
      }
      const bool last = __all_sync(~0u, next == none);
      if (last) __syncthreads(), order = shared.orders[queue];
      if (order.place.rows > 0) {
        const GemmCrew all(crew.thread_rank(), last ? threads : crew_threads);
        epilogue(GemmTileOf<Out>(order.place, all, shared.tile, tile_pitch(pass_cols(order.kind)), tiling.n, last ? 0 : row_clocks_[next]));
      }
      if (last) return;
      ptx::mbarrier_arrive(shared.may_stage((count + 1) / passes % teams));
    }
  }

  int cluster_, stage_room_;
  int slices_, ahead_;
  bool ends_short_;  // one instruction covers the last slice
  int widths_[2], stages_[2], row_clocks_[2];  // by Kind
  Turns a_turns_, b_turns_;
  Operands operands_;
};

}  // namespace cuco_ray::detail
