// gemm.cuh's tile loop for Hopper. A block's warps have three jobs, joined by barriers in shared memory:
//
//   1 loading thread --TMA--> stages --wgmma--> 2 warpgroups --> the staged tile --> 3 warps run the epilogue
//
// So a tile travels to the peers while the next is multiplied. A warpgroup holds 64 rows: with 128-row tiles the two
// cooperate, and with 64-row tiles they take turns, one multiplying while the other stages its result.
#pragma once
#include <algorithm>

#include <cuco_ray/gemm_tiles.cuh>
#include <cuco_ray/gemm_wgmma.cuh>

namespace cuco_ray::detail {

template <int TileM, int Cluster, Activation Act, class Format> class HopperLoop {
  using In = typename Format::In;
  using Out = typename Format::Out;
  using Problem = GemmProblemOf<In>;

 public:
  static constexpr int threads = 384;
  static constexpr int shared_bytes = 225 << 10;  // leaves 2 KiB for the kernel's own
  Tiling tiling;

  HopperLoop(const Problem& p, const GemmTuning& tuning, int sms) : cluster_(Cluster ? Cluster : best_cluster(p, sms)) {
    const Cut cut = best_cut(p, tuning, std::max(sms / cluster_, 1));
    tiling = tiling_of(p, tuning, TileM, cut.width / halves);
    if (cut.piece < cut.width) tiling.whole_turns = cut.whole_turns, tiling.piece_cols = cut.piece / halves;
    row_clocks_ = passes > 1 ? 0 : int(ceil_div<int64_t>(p.k, slice) * slice_clocks(cut.width) / TileM * tuning.pace / 100);
    for (int i = 0; i < 1 + (cut.piece < cut.width); ++i) {
      const int width = i ? cut.piece : cut.width;
      rings_[i].width = width;
      rings_[i].stages = std::min(stages_that_fit(width, cut.width), tuning.stages ? std::max(tuning.stages, 2) : max_stages);
      rings_[i].b = Format::b_by_k ? ptx::tensor_map(p.b, p.k, p.n, slice / cluster_, panel, p.matrices)
                                   : ptx::tensor_map(p.b, p.matrices * halves * p.n, p.k, width / 2, slice);
    }
    stage_room_ = stage_room(cut.width);
    const auto map_of_a = [&](const In* data, int64_t rows) {
      return Format::a_by_k ? ptx::tensor_map(data, p.k, std::max<int64_t>(rows, 8), slice, panel)
                            : ptx::tensor_map(data, std::max<int64_t>(rows, 1), p.k, TileM, slice);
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
      Progress<Walk> progress(walk, warp / team_warps);
#pragma unroll 1
      while (progress.more)
        with_width(Widths(), rings_[progress.walk.in_pieces()].width, [&]<int Width>() { multiply<Width>(shared, progress, finish, warp); });
    } else if (warp < 11) {
      drain(shared, walk, epilogue, background);
    } else if (threadIdx.x == 11 * 32) {
      load(shared, walk, ready);
    }
    // Nothing is left to hide the last epilogue behind, so every thread helps.
    __syncthreads();
    const Staged last = *shared.last;
    if (last.place.rows > 0) epilogue(tile_at(shared, last, GemmCrew(threadIdx.x, threads), 0));
    if (threadIdx.x < Shared::barriers) ptx::mbarrier_invalidate(shared.barrier(threadIdx.x));
    __syncthreads();
  }

 private:
  template <int...> struct List {};
  using Widths = std::conditional_t<Format::b_by_k, List<64, 128, 192, 256>,
                                    List<32, 64, 96, 128, 144, 160, 176, 192, 208, 224, 240, 256>>;
  static constexpr int row_bytes = 128, slice = row_bytes / sizeof(In);  // a stage has one swizzled row's worth of k
  // An operand whose rows run along k is loaded in panels of `slice` rows and 64 columns.
  static constexpr int panel = 64, panel_bytes = panel * row_bytes;
  static constexpr int atom_bytes = 1024;  // eight swizzled rows, the unit of swizzling and of alignment
  static constexpr int narrowest = Format::b_by_k ? panel : 32;
  static constexpr int max_stages = 8, crew_threads = 96;
  static constexpr int halves = Act == Activation::swiglu ? 2 : 1;  // rows of b for a column of the result
  static constexpr int passes = sizeof(Out) / 2;
  static constexpr int teams = 128 / TileM, team_warps = TileM / 16;  // a team multiplies one tile

  __host__ __device__ static constexpr int stage_bytes(int width) { return (TileM + width) * row_bytes; }

  static int widest(int limit) {
    limit = std::clamp(limit, narrowest, 256);
    return limit - limit % (Format::b_by_k ? panel : limit < 128 ? 32 : 16);
  }

  static int stage_room(int width) {
    const int room = shared_bytes - 2 * atom_bytes - TileM * tile_pitch(width / halves / passes) * int(sizeof(Out));
    return room / atom_bytes * atom_bytes;
  }
  static int stages_that_fit(int width, int widest) { return std::min(stage_room(widest) / stage_bytes(width), max_stages); }

  static int slice_clocks(int width) { return TileM * width / 32; }  // at the tensor cores' full rate

  // Rows in memory that straddle cache lines double the load on L2.
  static bool straddles(const Problem& p) {
    return ((Format::a_by_k ? p.m : p.k) | (Format::b_by_k ? p.n : p.k)) * sizeof(In) % 128;
  }

  // Pairs spare L2, but waste a block on each share with an odd number of tile rows.
  static int best_cluster(const Problem& p, int sms) {
    const int64_t down = ceil_div<int64_t>(p.m / p.shares, TileM);
    return straddles(p) && sms % 2 == 0 && (down % 2 == 0 || down > 8) ? 2 : 1;
  }

  // Widths, in rows of b, of the tiles and of the last wave's pieces.
  struct Cut {
    int width, piece, whole_turns;
    int64_t clocks;
  };

  // The time is the number of waves times a tile's. A slice is bound by the tensor cores, by the rate of loads or by
  // their latency. The constants are clocks, fitted on an H200.
  Cut best_cut(const Problem& p, const GemmTuning& tuning, int clusters) const {
    const auto wave_clocks = [&](int width, int widest) {
      const int math = slice_clocks(width), latency = straddles(p) ? 2300 : 2000;
      const int clocks = std::max({math, stage_bytes(width) / 64, (latency + math) / stages_that_fit(width, widest)}) + 32;
      return ceil_div<int64_t>(p.k, slice) * clocks + 2800;
    };
    const auto cut_at = [&](int width) {
      const int64_t share = ceil_div<int64_t>(p.m / p.shares, cluster_ * TileM) * ceil_div<int64_t>(halves * p.n, width);
      const int64_t turns = p.shares * share, left = turns % clusters, whole = turns / clusters * wave_clocks(width, width);
      Cut cut{width, width, 0, whole + (left ? wave_clocks(width, width) : 0)};
      if (!tuning.split || left == 0 || left > share || turns < clusters || turns > INT_MAX) return cut;
      for (int piece = width; piece > narrowest && left * ceil_div(width, piece = widest(piece - 1)) <= clusters;)
        if (const int64_t clocks = whole + wave_clocks(piece, width) + 1000; clocks < cut.clocks)
          cut = {width, piece, int(turns - left), clocks};
      return cut;
    };
    Cut best = cut_at(widest(tuning.tile_n ? tuning.tile_n : 256));
    for (int width = 256; !tuning.tile_n && width > narrowest;)
      if (const Cut cut = cut_at(width = widest(width - 1)); cut.clocks < best.clocks) best = cut;
    return best;
  }

  template <int... Width, class Body> __device__ __forceinline__ static void with_width(List<Width...>, int width, Body body) {
    (void)((width == Width && (body.template operator()<Width>(), true)) || ...);
  }

  struct Staged {
    GemmPlace place;
    int cols;  // before the edge cut it
  };

  // An atom for the barriers and the last tile's place, then the stages, then the staged tile.
  struct Shared {
    static constexpr int all_stages = 2 * max_stages, barriers = 2 * all_stages + 5;
    uint32_t base;
    Staged* last;
    Out* tile;

    __device__ __forceinline__ Shared(char* memory, int stage_room) {
      memory += -ptx::shared_address(memory) % atom_bytes;
      base = ptx::shared_address(memory);
      last = reinterpret_cast<Staged*>(memory + 8 * barriers);
      tile = reinterpret_cast<Out*>(memory + atom_bytes + stage_room);
    }
    __device__ uint32_t stages() const { return base + atom_bytes; }
    __device__ uint32_t barrier(int i) const { return base + 8 * i; }
    __device__ uint32_t full(bool pieces, int stage) const { return barrier(2 * stage + pieces); }
    __device__ uint32_t empty(bool pieces, int stage) const { return barrier(all_stages + 2 * stage + pieces); }
    __device__ uint32_t may_multiply(int team) const { return barrier(2 * all_stages + team); }
    __device__ uint32_t may_stage(int team) const { return barrier(2 * all_stages + 2 + team); }
    __device__ uint32_t staged() const { return barrier(2 * all_stages + 4); }
  };

  // The stages of whole tiles, or of pieces. The second ring takes over the first's memory, for more and smaller stages.
  struct Ring {
    CUtensorMap b;
    int width, stages;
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
  template <class Walk> struct Progress {
    Walk walk;
    GemmPlace place{};
    bool more;
    int tile = 0, turn, staging;  // the last two are parities; the first team starts without waiting

    __device__ __forceinline__ Progress(Walk start, int team) : walk(start), more(walk.next(place)), turn(team == 0), staging(turn) {}
  };

  __device__ __forceinline__ int slices() const { return ceil_div(tiling.k, slice); }

  __device__ __forceinline__ GemmTileOf<Out> tile_at(const Shared& shared, Staged staged, GemmCrew crew, int row_clocks) const {
    return {staged.place, crew, shared.tile, tile_pitch(staged.cols), tiling.n, row_clocks};
  }

  __device__ __forceinline__ void open(const Shared& shared) const {
    if (threadIdx.x == 64) ptx::tma_prefetch(rings_[0].b);
    if (threadIdx.x == 96 && !has_source_) ptx::tma_prefetch(a_);
    if (threadIdx.x < Shared::barriers) {
      const uint32_t barrier = shared.barrier(threadIdx.x);
      ptx::mbarrier_init(barrier, barrier < shared.empty(0, 0)       ? 1
                                  : barrier < shared.may_multiply(0) ? cluster() * team_warps
                                  : barrier < shared.may_stage(0)    ? team_warps
                                  : barrier < shared.staged()        ? crew_threads
                                                                     : 32 * team_warps);
      ptx::mbarrier_init_fence();
    }
    __syncthreads();
    if (cluster() > 1) ptx::cluster_sync();
  }

  __device__ __forceinline__ void load_a(uint32_t to, uint32_t full, const CUtensorMap& map, int row, int k) const {
    if constexpr (Format::a_by_k) {
      for (int i = 0; i < TileM / panel; ++i) ptx::tma_load(to + i * panel_bytes, map, full, row + i * panel, k);
    } else {
      ptx::tma_load(to, map, full, k, row);
    }
  }

  // In two halves, which a cluster's blocks load for each other.
  __device__ __forceinline__ void load_b(uint32_t to, uint32_t full, const Ring& ring, const GemmPlace& place, int k) const {
    const int half = blockIdx.x % 2;
    if constexpr (Format::b_by_k) {
      for (int col = place.col; col < place.col + ring.width; col += panel, to += panel_bytes) {
        if (cluster() == 1) ptx::tma_load(to, ring.b, full, col, k, place.matrix);
        else ptx::tma_multicast(to + half * panel_bytes / 2, ring.b, full, col, k + half * slice / 2, place.matrix, 0b11);
      }
    } else {
      const int half_bytes = ring.width / 2 * row_bytes, half_rows = halves == 2 ? tiling.n : ring.width / 2;
      const int row = place.matrix * halves * tiling.n + place.col;
      if (cluster() == 1) ptx::tma_load(to, ring.b, full, k, row), ptx::tma_load(to + half_bytes, ring.b, full, k, row + half_rows);
      else ptx::tma_multicast(to + half * half_bytes, ring.b, full, k, row + half * half_rows, 0b11);
    }
  }

  template <class Walk, class Ready> __device__ __forceinline__ void load(const Shared& shared, Walk walk, Ready& ready) const {
    ptx::fence_proxy_async_shared();  // an earlier run may have staged a tile here
    Cursor at{rings_[0].stages};
    bool pieces = false;
    const auto empty_ring = [&] {
      for (int i = 0; i < at.stages; ++i, at.advance()) ptx::mbarrier_wait(shared.empty(pieces, at.stage), at.parity ^ 1);
    };
    bool backwards = false;  // every other tile starts at the end of k, which the one before has left in L2
    for (GemmPlace place; walk.next(place); backwards = !backwards) {
      if (place.rows > 0) ready(place);
      if (walk.in_pieces() != pieces) ptx::tma_prefetch(rings_[1].b), empty_ring(), pieces = true, at = {rings_[1].stages};
      const Ring& ring = rings_[pieces];
      const int bytes = stage_bytes(ring.width);
      ptx::fence_proxy_async_global();  // the rows may have come by ordinary stores
      // A place with no rows loads zeros, from beyond the end of the matrix that its partner reads.
      const int row = place.rows > 0 ? place.row : place.row - TileM;
      const int share = has_source_ ? row / tiling.share_rows : 0;
      const unsigned index = share - first_source_;
      const bool sourced = index < Problem::max_sources && has_source_ >> index & 1;
      const CUtensorMap& map = sourced ? sources_[index] : a_;
      const int first = place.rows <= 0 ? tiling.m : sourced ? row - share * tiling.share_rows : row;
      for (int i = 0; i < slices(); ++i, at.advance()) {
        const int k = (backwards ? slices() - 1 - i : i) * slice;
        const uint32_t full = shared.full(pieces, at.stage), a = shared.stages() + at.stage * bytes;
        ptx::mbarrier_wait(shared.empty(pieces, at.stage), at.parity ^ 1);
        ptx::mbarrier_expect(full, bytes);
        load_a(a, full, map, first, k);
        load_b(a + stage_bytes(0), full, ring, place, k);
      }
    }
    // The other block's warps arrive on these barriers, which must outlive that.
    if (cluster() > 1) empty_ring();
  }

  // Takes the whole tiles, or the pieces.
  template <int Width, class Walk, class Finish>
  __device__ __forceinline__ void multiply(const Shared& shared, Progress<Walk>& progress, const Finish& finish, int warp) const {
    const bool pieces = progress.walk.in_pieces();
    const int team = warp / team_warps, lane = threadIdx.x % 32, first_row = warp % team_warps * 16;
    const auto descriptor = [&](int row, bool by_k) {
      return ptx::wgmma_descriptor(shared.stages() + row * row_bytes, by_k ? panel_bytes : 16, atom_bytes, row_bytes);
    };
    const uint64_t a = descriptor(first_row / 64 * 64, Format::a_by_k), b = descriptor(TileM, Format::b_by_k);
    const auto release = [&](int stage) {
      if (lane >= cluster()) return;
      if (cluster() == 1) ptx::mbarrier_arrive(shared.empty(pieces, stage));
      else ptx::mbarrier_arrive_in(shared.empty(pieces, stage), lane);
    };
    Cursor at{rings_[pieces].stages};
    float sums[Width / 2] = {};  // left undefined, every width's sums would count as live throughout a caller's loop
    // Descriptors count in 16 bytes, and a stage takes four instructions.
    const auto product = [&](int stage, int quarter, bool accumulate) {
      const auto offset = [&](bool by_k) { return stage * (stage_bytes(Width) / 16) + quarter * (by_k ? row_bytes : 2); };
      ptx::wgmma<In, Format::a_by_k, Format::b_by_k>(sums, a + offset(Format::a_by_k), b + offset(Format::b_by_k), accumulate);
    };
    while (progress.more && progress.walk.in_pieces() == pieces) {
      if (progress.tile++ % teams != team) {
        at.skip(slices());
        progress.more = progress.walk.next(progress.place);
        continue;
      }
      if constexpr (teams > 1) ptx::mbarrier_wait(shared.may_multiply(team), progress.turn), progress.turn ^= 1;
      int previous = 0;
#pragma unroll 1
      for (int i = 0; i < slices(); ++i, at.advance()) {
        ptx::mbarrier_wait(shared.full(pieces, at.stage), at.parity);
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
      }
      if (teams > 1 && lane == 0) ptx::mbarrier_arrive(shared.may_multiply(team ^ 1));
      const GemmPlace place = progress.place;
      progress.more = progress.walk.next(progress.place);  // while the tensor cores finish
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      release(previous);

      if (place.rows > 0) conclude<Width / halves>(sums, finish, place, first_row + lane / 4, lane % 4 * 2);
#pragma unroll
      for (int pass = 0; pass < passes; ++pass, progress.staging ^= 1) {
        ptx::mbarrier_wait(shared.may_stage(team), progress.staging);
        stage<Width / halves / passes>(sums + pass * Width / 2 / passes, ptx::shared_address(shared.tile), first_row, lane);
        ptx::mbarrier_arrive(shared.staged());
      }
    }
  }

  // sums[4 j] to sums[4 j + 3] are two pairs in columns 8 j to 8 j + 7, the second eight rows below the first.
  // Beyond an edge, the hook is given the last row or the last columns.
  template <int Cols, int Count, class Finish>
  __device__ __forceinline__ static void conclude(float (&sums)[Count], const Finish& finish, const GemmPlace& place, int row, int col) {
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
  template <class Walk, class Epilogue, class Background>
  __device__ __forceinline__ void drain(const Shared& shared, Walk walk, Epilogue& epilogue, Background& background) const {
    const GemmCrew crew(threadIdx.x - 256, crew_threads);
    bool busy = background(crew);
    GemmPlace following{};
    Staged staged{};
    bool more = walk.next(following);
    for (int count = 0; more; ++count) {
      const int pass = count % passes;
      staged = {pass_of<passes>(following, pass, walk.cols() / passes), walk.cols() / passes};
      if (pass == passes - 1 && !(more = walk.next(following))) break;
      while (busy && !crew.any(ptx::mbarrier_test(shared.staged(), count % 2))) busy = background(crew);
      ptx::mbarrier_wait(shared.staged(), count % 2);
      if (staged.place.rows > 0) epilogue(tile_at(shared, staged, crew, row_clocks_));
      ptx::mbarrier_arrive(shared.may_stage((count + 1) / passes % teams));
    }
    while (busy) busy = background(crew);
    if (crew.leader()) *shared.last = staged;
  }

  CUtensorMap a_, sources_[Problem::max_sources];
  Ring rings_[2];
  int first_source_, has_source_ = 0;  // a bit for each source
  int cluster_, stage_room_, row_clocks_;
};

}  // namespace cuco_ray::detail
