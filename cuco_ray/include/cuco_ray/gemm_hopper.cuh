// gemm.cuh's tile loop for Hopper. A block's warps have three jobs, joined by barriers in shared memory:
//
//   1 loading thread --TMA--> stages --wgmma--> 2 warpgroups --> the staged tile --> 3 warps run the epilogue
//
// So a tile travels to the peers while the next is multiplied. A warpgroup holds 64 rows: with 128-row tiles the two
// cooperate, and with 64-row tiles they take turns, one multiplying while the other stages its result.
#pragma once
#include <algorithm>

#include <cuco_ray/gemm_tiles.cuh>

namespace cuco_ray::detail {

template <int TileM, int Cluster, Activation Act> class HopperLoop {
 public:
  static constexpr int threads = 384, cluster = Cluster;
  static constexpr int shared_bytes = 225 << 10;  // leaves 2 KiB for the kernel's own
  Tiling tiling;

  HopperLoop(const GemmProblem& p, const GemmTuning& tuning, int blocks)
      : width_(tuning.tile_n ? widest(tuning.tile_n) : best_width(p, blocks)),
        stages_(std::min(stages_that_fit(width_), tuning.stages ? std::max(tuning.stages, 2) : max_stages)),
        row_clocks_(int(ceil_div<int64_t>(p.k, slice) * slice_clocks(width_) / TileM * tuning.pace / 100)) {
    tiling = {int(p.m), int(p.n), int(p.k), TileM, width_ / halves, tuning.band};
    a_ = ptx::tensor_map(p.a, std::max<int64_t>(p.m, 1), p.k, TileM, slice);
    b_ = ptx::tensor_map(p.b, p.matrices * halves * p.n, p.k, width_ / 2, slice);
  }

  template <class Walk, class Ready, class Epilogue, class Background>
  __device__ __forceinline__ void run(Walk walk, Ready& ready, Epilogue& epilogue, Background& background) const {
    extern __shared__ char gemm_memory[];
    const Shared shared(gemm_memory, stages_ * stage_bytes(width_));
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that whole warps branch together
    open(shared);
    if (warp < 8) {
      with_width(Widths(), [&]<int Width>() { multiply<Width>(shared, walk, warp); });
    } else if (warp < 11) {
      drain(shared, walk, epilogue, background);
    } else if (threadIdx.x == 11 * 32) {
      load(shared, walk, ready);
    }
    // Nothing is left to hide the last epilogue behind, so every thread helps.
    __syncthreads();
    const GemmPlace last = *shared.last;
    if (last.rows > 0) epilogue(tile_at(shared, last, GemmCrew(threadIdx.x, threads), 0));
    if (threadIdx.x < Shared::barriers) ptx::mbarrier_invalidate(shared.barrier(threadIdx.x));
    __syncthreads();
  }

 private:
  template <int...> struct List {};
  using Widths = List<32, 64, 96, 128, 144, 160, 176, 192, 208, 224, 240, 256>;
  static constexpr int slice = 64;         // of k in a stage: one 128-byte swizzled row
  static constexpr int atom_bytes = 1024;  // eight such rows, the unit of swizzling and of alignment
  static constexpr int max_stages = 8, crew_threads = 96;
  static constexpr int halves = Act == Activation::swiglu ? 2 : 1;  // rows of b for a column of the result
  static constexpr int teams = 128 / TileM, team_warps = TileM / 16;  // a team multiplies one tile

  __host__ __device__ static constexpr int stage_bytes(int width) { return (TileM + width) * slice * sizeof(bf16); }

  static int widest(int limit) {
    limit = std::clamp(limit, 32, 256);
    return limit - limit % (limit < 128 ? 32 : 16);
  }

  static int stages_that_fit(int width) {
    const int room = shared_bytes - 2 * atom_bytes - TileM * tile_pitch(width / halves) * int(sizeof(bf16));
    return std::min(room / stage_bytes(width), max_stages);
  }

  static int slice_clocks(int width) { return TileM * width * slice / 2048; }  // at the tensor cores' full rate

  // The time is the number of waves times a tile's. A slice is bound by the tensor cores, by the rate of loads or by
  // their latency, and narrow tiles cost more power. The constants are clocks, fitted on an H200.
  static int best_width(const GemmProblem& p, int blocks) {
    const auto cost = [&](int width) {
      const int64_t tiles = ceil_div<int64_t>(p.m, Cluster * TileM) * ceil_div<int64_t>(halves * p.n, width);
      const int math = slice_clocks(width);
      const int clocks = std::max({math, stage_bytes(width) / 64, (1900 + math) / stages_that_fit(width)}) + 32;
      return ceil_div<int64_t>(tiles, blocks / Cluster) * (ceil_div<int64_t>(p.k, slice) * clocks + 1100);
    };
    int best = 256;
    for (int width = 256; width > 32;)
      if (width = widest(width - 1); cost(width) < cost(best)) best = width;
    return best;
  }

  template <int... Width, class Body> __device__ __forceinline__ void with_width(List<Width...>, Body body) const {
    (void)((width_ == Width && (body.template operator()<Width>(), true)) || ...);
  }

  // An atom for the barriers and the last tile's place, then the stages, then the staged tile.
  struct Shared {
    static constexpr int barriers = 2 * max_stages + 5;
    uint32_t base;
    GemmPlace* last;
    bf16* tile;

    __device__ __forceinline__ Shared(char* memory, int all_stages) {
      memory += -ptx::shared_address(memory) % atom_bytes;
      base = ptx::shared_address(memory);
      last = reinterpret_cast<GemmPlace*>(memory + 8 * barriers);
      tile = reinterpret_cast<bf16*>(memory + atom_bytes + all_stages);
    }
    __device__ uint32_t stages() const { return base + atom_bytes; }
    __device__ uint32_t barrier(int i) const { return base + 8 * i; }
    __device__ uint32_t full(int stage) const { return barrier(stage); }
    __device__ uint32_t empty(int stage) const { return barrier(max_stages + stage); }
    __device__ uint32_t may_multiply(int team) const { return barrier(2 * max_stages + team); }
    __device__ uint32_t may_stage(int team) const { return barrier(2 * max_stages + 2 + team); }
    __device__ uint32_t staged() const { return barrier(2 * max_stages + 4); }
  };

  // A position in the ring of stages.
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

  __device__ __forceinline__ int slices() const { return ceil_div(tiling.k, slice); }

  __device__ __forceinline__ GemmTile tile_at(const Shared& shared, GemmPlace place, GemmCrew crew, int row_clocks) const {
    return {place, crew, shared.tile, tile_pitch(tiling.cols), tiling.n, row_clocks};
  }

  __device__ __forceinline__ void open(const Shared& shared) const {
    if (threadIdx.x == 32) ptx::tma_prefetch(a_), ptx::tma_prefetch(b_);
    if (threadIdx.x < Shared::barriers) {
      const uint32_t barrier = shared.barrier(threadIdx.x);
      ptx::mbarrier_init(barrier, barrier < shared.empty(0)          ? 1
                                  : barrier < shared.may_multiply(0) ? Cluster * team_warps
                                  : barrier < shared.may_stage(0)    ? team_warps
                                  : barrier < shared.staged()        ? crew_threads
                                                                     : 32 * team_warps);
      ptx::mbarrier_init_fence();
    }
    __syncthreads();
    if constexpr (Cluster > 1) ptx::cluster_sync();
  }

  // Each block loads its own rows of a. The rows of b come in two halves, which a cluster's blocks load for each other.
  template <class Walk, class Ready> __device__ __forceinline__ void load(const Shared& shared, Walk walk, Ready& ready) const {
    const int half_bytes = width_ / 2 * slice * sizeof(bf16), half_rows = halves == 2 ? tiling.n : width_ / 2;
    ptx::fence_proxy_async_shared();  // an earlier run may have staged a tile here
    Cursor at{stages_};
    bool backwards = false;  // every other tile starts at the end of k, which the one before has left in L2
    for (GemmPlace place; walk.next(place); backwards = !backwards) {
      if (place.rows > 0) ready(place);
      ptx::fence_proxy_async_global();  // the rows may have come by ordinary stores
      const int b_row = place.matrix * halves * tiling.n + place.col;
      for (int i = 0; i < slices(); ++i, at.advance()) {
        const int k = (backwards ? slices() - 1 - i : i) * slice;
        const uint32_t full = shared.full(at.stage), a = shared.stages() + at.stage * stage_bytes(width_);
        const uint32_t b = a + stage_bytes(0);
        ptx::mbarrier_wait(shared.empty(at.stage), at.parity ^ 1);
        ptx::mbarrier_expect(full, stage_bytes(width_));
        ptx::tma_load(a, a_, full, k, place.row);
        if constexpr (Cluster == 1) {
          ptx::tma_load(b, b_, full, k, b_row);
          ptx::tma_load(b + half_bytes, b_, full, k, b_row + half_rows);
        } else {
          const int half = blockIdx.x % 2;
          ptx::tma_multicast(b + half * half_bytes, b_, full, k, b_row + half * half_rows, 0b11);
        }
      }
    }
    // The other block's warps arrive on these barriers, which must outlive that.
    if constexpr (Cluster > 1)
      for (int i = 0; i < stages_; ++i, at.advance()) ptx::mbarrier_wait(shared.empty(at.stage), at.parity ^ 1);
  }

  template <int Width, class Walk> __device__ __forceinline__ void multiply(const Shared& shared, Walk walk, int warp) const {
    const int team = warp / team_warps, lane = threadIdx.x % 32, first_row = warp % team_warps * 16;
    const auto descriptor = [&](int row) { return ptx::wgmma_descriptor(shared.stages() + row * 128, 16, atom_bytes, 128); };
    const uint64_t a = descriptor(first_row / 64 * 64), b = descriptor(TileM);
    const auto release = [&](int stage) {
      if (lane >= Cluster) return;
      if constexpr (Cluster == 1) ptx::mbarrier_arrive(shared.empty(stage));
      else ptx::mbarrier_arrive_in(shared.empty(stage), lane);
    };
    Cursor at{stages_};
    int parity = team == 0;  // the first team starts without waiting
    float sums[Width / 2] = {};  // left undefined, every width's sums would count as live throughout a caller's loop
    GemmPlace place;
    for (int tile = 0; walk.next(place); ++tile) {
      if (tile % teams != team) {
        at.skip(slices());
        continue;
      }
      if constexpr (teams > 1) ptx::mbarrier_wait(shared.may_multiply(team), parity);
      int previous = 0;
#pragma unroll 1
      for (int i = 0; i < slices(); ++i, at.advance()) {
        const int offset = at.stage * (stage_bytes(Width) / 16);  // descriptors count in 16 bytes
        ptx::mbarrier_wait(shared.full(at.stage), at.parity);
        // One instruction keeps the tensor cores busy while the stage before is handed back, as early as can be.
        ptx::wgmma_fence();
        ptx::wgmma(sums, a + offset, b + offset, i > 0);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (i > 0) release(previous);
        ptx::wgmma_fence();
#pragma unroll
        for (int j = 1; j < slice / 16; ++j) ptx::wgmma(sums, a + offset + 2 * j, b + offset + 2 * j, true);
        ptx::wgmma_commit();
        previous = at.stage;
      }
      if (teams > 1 && lane == 0) ptx::mbarrier_arrive(shared.may_multiply(team ^ 1));
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      release(previous);

      ptx::mbarrier_wait(shared.may_stage(team), parity);
      stage<Width / halves>(sums, ptx::shared_address(shared.tile), first_row + lane % 16, lane / 16);
      ptx::mbarrier_arrive(shared.staged());
      parity ^= 1;
    }
  }

  // sums[4 j] to sums[4 j + 3] are two pairs in columns 8 j to 8 j + 7, the second eight rows below the first.
  template <int Cols, int Count>
  __device__ __forceinline__ static void stage(const float (&sums)[Count], uint32_t tile, int row, int piece) {
    const auto value = [&](int i) {
      if constexpr (Act == Activation::swiglu) return swiglu(sums[i], sums[i + Count / 2]);
      else return sums[i];
    };
    const auto pair = [&](int i) { return ptx::pack_bf16(value(i), value(i + 1)); };
    const uint32_t to = tile + (row * tile_pitch(Cols) + piece * 8) * sizeof(bf16);
#pragma unroll
    for (int i = 0; i + 8 <= Cols / 2; i += 8) ptx::stmatrix(to + 4 * i, pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
    if constexpr (Cols % 16) ptx::stmatrix(to + 2 * (Cols - 8), pair(Cols / 2 - 4), pair(Cols / 2 - 2));
  }

  // Runs the epilogue of every tile but the last, and background work while no tile waits.
  template <class Walk, class Epilogue, class Background>
  __device__ __forceinline__ void drain(const Shared& shared, Walk walk, Epilogue& epilogue, Background& background) const {
    const GemmCrew crew(threadIdx.x - 256, crew_threads);
    bool busy = background(crew);
    GemmPlace place{}, following;
    const bool any = walk.next(place);
    for (int tile = 0; any && walk.next(following); ++tile, place = following) {
      while (busy && !crew.any(ptx::mbarrier_test(shared.staged(), tile % 2))) busy = background(crew);
      ptx::mbarrier_wait(shared.staged(), tile % 2);
      if (place.rows > 0) epilogue(tile_at(shared, place, crew, row_clocks_));
      ptx::mbarrier_arrive(shared.may_stage((tile + 1) % teams));
    }
    while (busy) busy = background(crew);
    if (crew.leader()) *shared.last = place;
  }

  CUtensorMap a_, b_;
  int width_, stages_;  // the width counts rows of b
  int row_clocks_;
};

}  // namespace cuco_ray::detail
