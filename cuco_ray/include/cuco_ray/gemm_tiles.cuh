// What the tile loops of gemm.cuh share: the problem, the order of its tiles, and what an epilogue is given.
#pragma once
#include <cstdint>
#include <cuda_bf16.h>
#ifndef CUCO_SIM
#include <cuco_ray/gemm_ptx.cuh>
#endif

#include <cuda/atomic>

namespace cuco_ray {

using bf16 = __nv_bfloat16;

// With swiglu, each matrix of b has 2n rows, the gate's and then the up projection's, and a tile holds silu(gate) * up.
enum class Activation { none, swiglu };

// a[m, k] times b[n, k] transposed. Both are dense and row-major; n and k are multiples of 8.
struct GemmProblem {
  const bf16* a;
  const bf16* b;
  int64_t m, n, k;
  int64_t matrices = 1;  // b is [matrices, n, k], and each group of rows names its own
};

// Every value is valid. These change the speed, and the result only through the order of its sums.
struct GemmTuning {
  int tile_n = 0;  // at most this many rows of b a tile, 32 to 256; 0 picks the width that fills the last wave best
  int stages = 0;  // at most this many slices of k in flight; 0 takes all that fit
  int band = 8;    // so many rows of tiles advance together, sharing b in L2; 1 finishes whole rows soonest
  int pace = 0;    // spreads each pass over a tile across this percentage of a tile's time, so that loads get through
};

// Rows of a that meet one matrix of b.
struct GemmGroup {
  int first_row, rows, matrix = 0;
};

// Eight adjacent values: one 16-byte load or store.
struct alignas(16) Bf16x8 {
  uint32_t pairs[4];

  __device__ __forceinline__ static Bf16x8& at(bf16* first) { return *reinterpret_cast<Bf16x8*>(first); }
  __device__ __forceinline__ static const Bf16x8& at(const bf16* first) { return *reinterpret_cast<const Bf16x8*>(first); }

  __device__ __forceinline__ float operator[](int i) const {
    return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
  }

  // Rounds value(0) to value(7).
  template <class Value> __device__ __forceinline__ static Bf16x8 of(Value value) {
    Bf16x8 result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#ifdef CUCO_SIM
      const auto bits = [](float x) { return __float_as_uint(__bfloat162float(__float2bfloat16(x))); };
      result.pairs[i] = bits(value(2 * i)) >> 16 | bits(value(2 * i + 1));
#else
      result.pairs[i] = ptx::pack_bf16(value(2 * i), value(2 * i + 1));
#endif
    }
    return result;
  }

  // Atomic for each value, among all GPUs, and relaxed.
  __device__ __forceinline__ void add_to(bf16* first) const {
#if __CUDA_ARCH__ >= 900 && !defined(CUCO_SIM)
    ptx::add_bf16x8(first, pairs);
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cuda::atomic_ref<uint32_t, cuda::thread_scope_system> word(at(first).pairs[i]);
      Bf16x8 seen = {};
      const auto sum = [&](int j) { return seen[j] + (*this)[j]; };
      seen.pairs[i] = word.load(cuda::memory_order_relaxed);
      while (!word.compare_exchange_weak(seen.pairs[i], of(sum).pairs[i], cuda::memory_order_relaxed)) {}
    }
#endif
  }
};

// The threads that run a hook together. It serves as a group for channel.cuh, and uses named barrier 15.
class GemmCrew {
 public:
  __device__ __forceinline__ GemmCrew(int thread, int threads) : thread_(thread), threads_(threads) {}
  __device__ __forceinline__ int thread_rank() const { return thread_; }
  __device__ __forceinline__ int size() const { return threads_; }
  __device__ __forceinline__ bool leader() const { return thread_ == 0; }
#ifdef CUCO_SIM
  __device__ void sync() const { __syncthreads(); }
  __device__ bool any(bool vote) const { return __syncthreads_or(vote); }
#else
  __device__ __forceinline__ void sync() const { ptx::barrier_sync(15, threads_); }
  __device__ __forceinline__ bool any(bool vote) const { return ptx::barrier_any(15, threads_, vote); }
#endif

 private:
  int thread_, threads_;
};

// Where a tile lies. `row` counts from the start of a, and `rows` and `cols` stop at the edges.
struct GemmPlace {
  int group, matrix, row, col, rows, cols;
  int index;  // within the group, below Gemm::max_tiles; the same for the same place in a group of the same size
};

// A finished tile in shared memory, and the crew that is to put it somewhere.
class GemmTile : public GemmPlace, public GemmCrew {
 public:
  __device__ __forceinline__ GemmTile(GemmPlace place, GemmCrew crew, const bf16* values, int pitch, int n, int row_clocks = 0)
      : GemmPlace(place), GemmCrew(crew), values_(values), pitch_(pitch), n_(n), row_clocks_(row_clocks) {}

  // use(row, col, Bf16x8) for every eight columns, shared among the crew so that stores coalesce.
  template <class Use> __device__ __forceinline__ void for_each(Use use) const {
    for_each<4>([](int, int) { return 0; }, [&](int r, int c, Bf16x8 value, int) { use(r, c, value); });
  }

  // For epilogues that read memory: a thread calls fetch(row, col) Batch times, so that the loads overlap, and then
  // use(row, col, Bf16x8, what fetch returned).
  template <int Batch, class Fetch, class Use> __device__ __forceinline__ void for_each(Fetch fetch, Use use) const {
    const int across = cols / 8, down = size() / across;
    const int top = thread_rank() / across, c = thread_rank() % across * 8;
    if (top >= down) return;
    const unsigned start = now();
#pragma unroll 1
    for (int r = top; r < rows; r += Batch * down) {
      keep_pace(start, r - top);
      decltype(fetch(0, 0)) fetched[Batch] = {};  // left undefined, they would hold registers throughout the kernel
      Bf16x8 values[Batch] = {};
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (r + i * down < rows) fetched[i] = fetch(row + r + i * down, col + c);
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (r + i * down < rows) values[i] = Bf16x8::at(values_ + (r + i * down) * pitch_ + c);
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (r + i * down < rows) use(row + r + i * down, col + c, values[i], fetched[i]);
    }
  }

  // Writes the tile to its place in a row-major matrix, here or on a peer. `stride` is a multiple of 8.
  __device__ __forceinline__ void store(bf16* matrix, int64_t stride) const {
    for_each([&](int r, int c, Bf16x8 value) { Bf16x8::at(matrix + r * stride + c) = value; });
  }

  // The same, but adds it there with Bf16x8::add_to. On Hopper nothing waits for the values that it is added to.
  __device__ __forceinline__ void add(bf16* matrix, int64_t stride) const {
    for_each([&](int r, int c, Bf16x8 value) { value.add_to(matrix + r * stride + c); });
  }

  // True for the last tile of these rows to get here, whose crew then sees what the others' have written.
  // `counters` has a zero for every row of a, and is left so.
  __device__ __forceinline__ bool completes_rows(unsigned* counters) const {
    sync();
    bool last = false;
    if (leader()) {
      cuda::atomic_ref<unsigned, cuda::thread_scope_device> done(counters[row]);
      last = done.fetch_add(cols, cuda::memory_order_acq_rel) + cols == unsigned(n_);
      if (last) done.store(0, cuda::memory_order_relaxed);
    }
    return any(last);
  }

 private:
#ifdef CUCO_SIM
  __device__ static unsigned now() { return 0; }
  __device__ void keep_pace(unsigned, int) const {}
#else
  __device__ __forceinline__ static unsigned now() { return unsigned(clock()); }
  __device__ __forceinline__ void keep_pace(unsigned start, int rows_done) const {
    while (row_clocks_ && now() - start < unsigned(rows_done * row_clocks_)) __nanosleep(40);
  }
#endif

  const bf16* values_;
  int pitch_, n_, row_clocks_;
};

namespace detail {

template <class T> __host__ __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

// Rows an odd number of 16-byte pieces apart keep eight of them on different banks.
__host__ __device__ constexpr int tile_pitch(int cols) { return (cols / 8 | 1) * 8; }

__device__ __forceinline__ float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

struct Tiling {
  int m, n, k;
  int rows, cols;  // of a tile of the result
  int band;
};

// One block's tiles. Clusters take them in turn, group after group; a cluster's blocks take tiles above one another.
template <int Cluster, class GroupAt> class TileWalk {
 public:
  __device__ __forceinline__ TileWalk(const Tiling& tiling, int groups, GroupAt& group_at)
      : tiling_(tiling), groups_(groups), group_at_(group_at), across_(ceil_div(tiling.n, tiling.cols)),
        turn_(blockIdx.x / Cluster) {}

  // A block that only keeps its cluster company gets a place with no rows.
  __device__ __forceinline__ bool next(GemmPlace& place) {
    while (turn_ >= down_ * across_) {
      if (index_ + 1 >= groups_) return false;
      turn_ -= down_ * across_;
      group_ = group_at_(++index_);
      down_ = ceil_div(group_.rows, Cluster * tiling_.rows);
    }
    const int top = turn_ / (tiling_.band * across_) * tiling_.band, within = turn_ - top * across_;
    const int height = min(tiling_.band, down_ - top);
    const int y = (top + within % height) * Cluster + int(blockIdx.x % Cluster), x = within / height;
    const int row = y * tiling_.rows, col = x * tiling_.cols;
    place = {index_, group_.matrix, group_.first_row + row, col,
             min(tiling_.rows, group_.rows - row), min(tiling_.cols, tiling_.n - col), y * across_ + x};
    turn_ += gridDim.x / Cluster;
    return true;
  }

 private:
  const Tiling& tiling_;
  int groups_;
  GroupAt& group_at_;
  int across_, turn_, down_ = 0, index_ = -1;
  GemmGroup group_{0, 0};
};

}  // namespace detail
}  // namespace cuco_ray
