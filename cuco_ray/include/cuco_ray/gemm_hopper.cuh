// gemm.cuh's tile loop for Hopper. A block's warps have three jobs, joined by barriers in shared memory:
//
//   1 loading thread --TMA--> stages --wgmma--> 2 warpgroups --> the staged tile --> 3 warps run the epilogue
//
// So a tile travels to the peers while the next is multiplied. A warpgroup holds 64 rows: with 128-row tiles the two
// cooperate, and with 64-row tiles they take turns, one multiplying while the other stages its result.
#pragma once
#include <cuco_ray/gemm_cut.cuh>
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
  using In = typename Format::In;
  using Out = typename Format::Out;
  using Problem = GemmProblemOf<In>;

 public:
  static constexpr int threads = 384, shared_bytes = Cut::shared_bytes;
  Tiling tiling;

  HopperLoop(const Problem& p, const GemmTuning& tuning, int sms) : cluster_(Cluster ? Cluster : Cut::best_cluster(p, sms)) {
    const Cut cut = Cut::best(p, tuning, cluster_, sms);
    tiling = tiling_of(p, tuning, TileM, cut.width / halves);
    tiling.whole_turns = cut.whole_turns, tiling.piece_cols = cut.piece / halves;
    stage_room_ = cut.stage_room();
    row_clocks_ = passes > 1 ? 0 : int(ceil_div<int64_t>(p.k, slice) * Cut::slice_clocks(cut.width) / TileM * tuning.pace / 100);
    for (int i = 0; i < 1 + (cut.piece < cut.width); ++i) {
      const int width = widths_[i] = i ? cut.piece : cut.width;
      stages_[i] = std::min(cut.stages_that_fit(width), tuning.stages ? std::max(tuning.stages, 2) : max_stages);
      b_[i] = Format::b_by_k ? ptx::tensor_map(p.b, p.k, p.n, slice / cluster_, panel, p.matrices)
                             : ptx::tensor_map(p.b, p.matrices * halves * p.n, p.k, width / 2, slice);
    }
    // Matrix i of the second map is the TileM rows before row i. So a load can stop at any row, and reads none of
    // the next group's, which may still be arriving.
    const auto map_of_a = [&](const In* data, int64_t rows) {
      if (Format::a_by_k) return ptx::tensor_map(data, p.k, std::max<int64_t>(rows, 8), slice, panel);
      const auto before = reinterpret_cast<const In*>(uintptr_t(data) - TileM * p.k * sizeof(In));
      return ptx::tensor_map(before, TileM, p.k, TileM, slice, rows + 1, 1);
    };
    if (p.a) a_ = map_of_a(p.a, p.m);
    for (int i = 0; i < Problem::max_sources; ++i)
      if (p.sources[i]) sources_[i] = map_of_a(p.sources[i], tiling.share_rows), has_source_ |= 1 << i;
    first_source_ = p.first_source;
  }

  __host__ __device__ int cluster() const { return Cluster ? Cluster : cluster_; }

  template <class Walk, class Ready, class Finish, class Epilogue, class Background>
  __device__ __forceinline__ void run(Walk walk, Ready& ready, const Finish& finish, Epilogue& epilogue, Background& background) const {
    extern __shared__ char gemm_memory[];
    const Shared shared(gemm_memory, stage_room_);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that whole warps branch together
    open(shared);
    if (warp < 8) {
      Progress progress{0, warp < team_warps, warp < team_warps};
#pragma unroll 1
      for (Kind kind; (kind = shared.order(progress.tile).kind) != none;)
        with_width(typename Cut::Widths(), widths_[kind], [&]<int Width>() { multiply<Width>(shared, kind, progress, finish, warp); });
    } else if (warp < 11) {
      drain(shared, epilogue, background);
    } else if (threadIdx.x == loader) {
      load(shared, walk, ready);
    }
    // Nothing is left to hide the last epilogue behind, so every thread helps.
    __syncthreads();
    const Order last = shared.orders[queue];
    if (last.place.rows > 0) epilogue(tile_at(shared, last, GemmCrew(threadIdx.x, threads), 0));
    if (threadIdx.x < Shared::barriers) ptx::mbarrier_invalidate(shared.barrier(threadIdx.x));
    __syncthreads();
  }

 private:
  static constexpr int row_bytes = Cut::row_bytes, slice = Cut::slice, panel = Cut::panel, panel_bytes = Cut::panel_bytes;
  static constexpr int atom_bytes = Cut::atom_bytes, halves = Cut::halves, passes = Cut::passes, max_stages = Cut::max_stages;
  static constexpr int crew_threads = 96, loader = 11 * 32;
  static constexpr int teams = 128 / TileM, team_warps = TileM / 16;  // a team multiplies one tile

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

  // What the multiplying warps carry from one width to the next.
  struct Progress {
    unsigned tile;
    int turn, staging;  // parities; the first team starts without waiting
  };

  __device__ __forceinline__ int slices() const { return unsigned(tiling.k + slice - 1) / slice; }

  __device__ __forceinline__ GemmTileOf<Out> tile_at(const Shared& shared, const Order& order, GemmCrew crew, int row_clocks) const {
    return {order.place, crew, shared.tile, tile_pitch(pass_cols(order.kind)), tiling.n, row_clocks};
  }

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

  __device__ __forceinline__ void open(const Shared& shared) const {
    if (threadIdx.x == 64) ptx::tma_prefetch(b_[whole]);
    if (threadIdx.x == 96 && tiling.m && (has_source_ & 1 || !has_source_)) ptx::tma_prefetch(has_source_ ? sources_[0] : a_);
    if (threadIdx.x < Shared::barriers) {
      const uint32_t barrier = shared.barrier(threadIdx.x);
      ptx::mbarrier_init(barrier, barrier < shared.empty(whole, 0)   ? 1
                                  : barrier < shared.may_multiply(0) ? cluster() * team_warps
                                  : barrier < shared.may_stage(0)    ? team_warps
                                  : barrier < shared.staged()        ? crew_threads
                                                                     : 32 * team_warps);
      ptx::mbarrier_init_fence();
    }
    __syncthreads();
    if (cluster() > 1) ptx::cluster_sync();
  }

  __device__ __forceinline__ void load_a(uint32_t to, uint32_t full, const CUtensorMap& map, int row, int rows, int k) const {
    if constexpr (Format::a_by_k) {
      for (int i = 0; i < TileM / panel; ++i) ptx::tma_load(to + i * panel_bytes, map, full, row + i * panel, k);
    } else {
      ptx::tma_load(to, map, full, k, TileM - rows, row + rows);
    }
  }

  // In two halves, which a cluster's blocks load for each other.
  __device__ __forceinline__ void load_b(uint32_t to, uint32_t full, Kind kind, const GemmPlace& place, int k) const {
    const int half = blockIdx.x % 2;
    if constexpr (Format::b_by_k) {
      for (int col = place.col; col < place.col + widths_[kind]; col += panel, to += panel_bytes) {
        if (cluster() == 1) ptx::tma_load(to, b_[kind], full, col, k, place.matrix);
        else ptx::tma_multicast(to + half * panel_bytes / 2, b_[kind], full, col, k + half * slice / 2, place.matrix, 0b11);
      }
    } else {
      const int half_bytes = widths_[kind] / 2 * row_bytes, half_rows = halves == 2 ? tiling.n : widths_[kind] / 2;
      const int row = place.matrix * halves * tiling.n + place.col;
      if (cluster() == 1) ptx::tma_load(to, b_[kind], full, k, row), ptx::tma_load(to + half_bytes, b_[kind], full, k, row + half_rows);
      else ptx::tma_multicast(to + half * half_bytes, b_[kind], full, k, row + half * half_rows, 0b11);
    }
  }

  template <class Walk, class Ready> __device__ __forceinline__ void load(const Shared& shared, Walk walk, Ready& ready) const {
    ptx::fence_proxy_async_shared();  // an earlier run may have staged a tile here
    Kind ring = whole;
    Cursor at{stages_[ring]};
    const auto empty_ring = [&] {
#pragma unroll 1
      for (int i = 0; i < at.stages; ++i, at.advance()) ptx::mbarrier_wait(shared.empty(ring, at.stage), at.parity ^ 1);
    };
    for (unsigned tile = 0;; ++tile) {
      GemmPlace place{};
      const Kind kind = !walk.next(place) ? none : walk.in_pieces() ? piece : whole;
      shared.orders[tile % queue] = {place, kind};
      ptx::mbarrier_arrive(shared.ordered(tile));
      if (kind == none) break;
      if (place.rows > 0) ready(place);
      if (kind != ring) ptx::tma_prefetch(b_[kind]), empty_ring(), ring = kind, at = {stages_[kind]};
      ptx::fence_proxy_async_global();  // the rows may have come by ordinary stores
      // A place with no rows loads zeros, from beyond the end of the matrix that its partner reads.
      const int row = place.rows > 0 ? place.row : place.row - TileM;
      const int share = has_source_ ? row / tiling.share_rows : 0;
      const unsigned index = share - first_source_;
      const bool sourced = index < Problem::max_sources && has_source_ >> index & 1;
      const CUtensorMap& map = sourced ? sources_[index] : a_;
      const int first = place.rows <= 0 ? tiling.m : sourced ? row - share * tiling.share_rows : row;
      const int bytes = Cut::stage_bytes(widths_[kind]);
#pragma unroll 1
      for (int i = 0; i < slices(); ++i, at.advance()) {
        // Every other tile starts at the end of k, which the one before has left in L2.
        const int k = (tile % 2 ? slices() - 1 - i : i) * slice;
        const uint32_t full = shared.full(kind, at.stage), a = shared.stages() + at.stage * bytes;
        ptx::mbarrier_wait(shared.empty(kind, at.stage), at.parity ^ 1);
        ptx::mbarrier_expect(full, bytes);
        load_a(a, full, map, first, max(place.rows, 0), k);
        load_b(a + Cut::stage_bytes(0), full, kind, place, k);
      }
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
    kind = Kind(__shfl_sync(~0u, int(kind), 0));
    const auto release = [&](int stage) {
      if (lane >= cluster()) return;
      if (cluster() == 1) ptx::mbarrier_arrive(shared.empty(kind, stage));
      else ptx::mbarrier_arrive_in(shared.empty(kind, stage), lane);
    };
    Cursor at{stages_[kind]};
    float sums[Width / 2] = {};  // left undefined, every width's sums would count as live throughout a caller's loop
    // Descriptors count in 16 bytes, and a stage takes four instructions.
    const auto product = [&](int stage, int quarter, bool accumulate) {
      const auto offset = [&](bool by_k) { return unsigned(stage * (Cut::stage_bytes(Width) / 16) + quarter * (by_k ? row_bytes : 2)); };
      ptx::wgmma<In, Format::a_by_k, Format::b_by_k>(sums, a + offset(Format::a_by_k), b + offset(Format::b_by_k), accumulate);
    };
    for (bool more = true; more; ++progress.tile) {
      const GemmPlace& place = shared.orders[progress.tile % queue].place;
      const auto look_ahead = [&] { more = __all_sync(~0u, shared.order(progress.tile + 1).kind == kind); };
      if (progress.tile % teams != team) {
        at.skip(slices()), look_ahead();
        continue;
      }
      if constexpr (teams > 1) ptx::mbarrier_wait(shared.may_multiply(team), progress.turn), progress.turn ^= 1;
      int previous = 0;
#pragma unroll 1
      for (int i = 0; i < slices(); ++i, at.advance()) {
        ptx::mbarrier_wait(shared.full(kind, at.stage), at.parity);
        // One instruction keeps the tensor cores busy while the stage before is handed back, as early as can be.
        ptx::wgmma_fence();
        product(at.stage, 0, i > 0);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (i > 0) release(previous);
        ptx::wgmma_fence();
#pragma unroll
        for (int j = 1; j < 4; ++j) product(at.stage, j, true);
        ptx::wgmma_commit();
        previous = at.stage;
        if (i == 0) warm_up(finish, place);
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

  // Brings what the hook reads into L1 while the tensor cores have work.
  template <class Finish> __device__ __forceinline__ static void warm_up(const Finish& finish, const GemmPlace& place) {
    if (std::is_same_v<Finish, Unchanged> || place.rows <= 0) return;
    const int thread = threadIdx.x % (2 * TileM);
    float result[] = {finish(place.row + min(thread / 2, place.rows - 1), place.col + min(thread * teams, place.cols - 1), 1)};
    ptx::pin(result);
  }

  // sums[4 j] to sums[4 j + 3] are two pairs in columns 8 j to 8 j + 7, the second eight rows below the first.
  // Beyond an edge, the hook is given the last row or the last columns.
  template <int Cols, int Count, class Finish>
  __device__ __forceinline__ static void conclude(float (&sums)[Count], const Finish& finish, GemmPlace place, int row, int col) {
    const int rows[] = {place.row + min(row, place.rows - 1), place.row + min(row + 8, place.rows - 1)};
#pragma unroll
    for (int i = 0; i < Cols / 2; ++i) {
      if constexpr (Act == Activation::swiglu) sums[i] = swiglu(sums[i], sums[i + Count / 2]);
      sums[i] = finish(rows[i / 2 % 2], place.col + min(i / 4 * 8, place.cols - 8) + col + i % 2, sums[i]);
    }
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

  // Runs the epilogue of every tile but the last, and background work while no tile waits.
  template <class Epilogue, class Background>
  __device__ __forceinline__ void drain(const Shared& shared, Epilogue& epilogue, Background& background) const {
    const GemmCrew crew(threadIdx.x - 256, crew_threads);
    bool busy = background(crew);
    Order last{};
#pragma unroll 1
    for (unsigned count = 0; shared.order(count / passes).kind != none; ++count) {
      while (busy && !crew.any(ptx::mbarrier_test(shared.staged(), count % 2))) busy = background(crew);
      ptx::mbarrier_wait(shared.staged(), count % 2);
      const Order order = pass_of(shared.order(count / passes), count % passes);
      if (shared.order((count + 1) / passes).kind == none) last = order;
      else if (order.place.rows > 0) epilogue(tile_at(shared, order, crew, row_clocks_));
      ptx::mbarrier_arrive(shared.may_stage((count + 1) / passes % teams));
    }
    while (busy) busy = background(crew);
    if (crew.leader()) shared.orders[queue] = last;
  }

  int cluster_, stage_room_, row_clocks_;
  int widths_[2], stages_[2];          // by Kind
  int first_source_, has_source_ = 0;  // a bit for each source
  CUtensorMap a_, b_[2], sources_[Problem::max_sources];
};

}  // namespace cuco_ray::detail
