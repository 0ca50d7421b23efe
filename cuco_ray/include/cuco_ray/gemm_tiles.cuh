// What the tile loops of gemm.cuh share: the problem, the order of its tiles, and what an epilogue is given.
#pragma once
#include <climits>

#include <cuco_ray/gemm_ptx.cuh>
#include <cuco_ray/memory.cuh>

namespace cuco_ray {

// With swiglu, each matrix of b has 2n rows, the gate's and then the up projection's, and a tile holds silu(gate) * up.
enum class Activation { none, swiglu };

// nt: a[m, k] times b[n, k] transposed, a linear layer. nn: a[m, k] times b[k, n], its input's gradient.
// tn: a[k, m] transposed times b[k, n], its weight's gradient.
enum class GemmLayout { nt, nn, tn };

// Operands are bf16, fp16 or fp8 (nt only). Sums are float. Tiles are bf16, fp16 or float.
template <class Operand = bf16, GemmLayout Layout = GemmLayout::nt, class Result = bf16> struct GemmFormat {
  using In = Operand;
  using Out = Result;
  static constexpr bool a_by_k = Layout == GemmLayout::tn, b_by_k = Layout != GemmLayout::nt;  // whose rows run along k
};

// Both matrices are dense and row-major, and start on 16 bytes. n is a multiple of 8, and so is the length of every
// row in memory (of 16 for fp8). Sizes are otherwise free.
template <class In> struct GemmProblemOf {
  static constexpr int max_sources = 8;
  const In* a;
  const In* b;
  int64_t m, n, k;
  // b is so many matrices, one after the other, and each group of rows names its own. In the nt layout an edge
  // tile also loads rows of the next ones, so `ready` must wait for those too.
  int64_t matrices = 1;
  int shares = 1;        // the m rows are so many equal shares, usually one for each rank; no tile spans two
  int first_source = 0;
  const In* sources[max_sources] = {};  // where share first_source + i is, as a matrix of its own, if it is not in a
};
using GemmProblem = GemmProblemOf<bf16>;

// Every number is valid. These change the speed, and the result only through the order of its sums.
struct GemmTuning {
  int tile_n = 0;  // at most this many columns a tile, 32 to 256; 0 picks the width that fills the last wave best
  int stages = 0;  // at most this many slices of k in flight; 0 takes all that fit
  int band = 8;    // so many rows of tiles advance together, sharing b in L2; 1 finishes whole rows soonest
  // Spreads each pass over a tile across this percentage of a tile's time, so that loads get through. With one pass
  // try 0 and 70, and with several 0.
  int pace = 0;
  // Cuts the last group's last tiles into narrower ones where that fills the last wave, which gains some percent.
  // The pieces of a tile share its index, so do not set it if that group's epilogue signals on tile.index.
  bool split = false;
};

// Rows of a that meet one matrix of b.
struct GemmGroup {
  int first_row, rows, matrix = 0;
};

// The threads that run a hook together. It serves as a group for channel.cuh, and uses named barrier 15.
class GemmCrew {
 public:
  __device__ __forceinline__ GemmCrew(int thread, int threads) : thread_(thread), threads_(threads) {}
  __device__ __forceinline__ int thread_rank() const { return thread_; }
  __device__ __forceinline__ int size() const { return threads_; }
  __device__ __forceinline__ bool leader() const { return thread_ == 0; }
  __device__ __forceinline__ void sync() const { ptx::barrier_sync(15, threads_); }
  // Synchronises too.
  __device__ __forceinline__ bool any(bool vote) const { return ptx::barrier_any(15, threads_, vote); }

 private:
  int thread_, threads_;
};

// Where a tile lies. `row` and `col` count from the start of the whole result, and `rows` and `cols` stop at the edges.
struct GemmPlace {
  int group, matrix, row, col, rows, cols;
  int index;  // within the group, below Gemm::max_tiles; the same for the same place in a group of the same size
};

// A finished tile in shared memory, and the crew that is to put it somewhere. Matrices may be here or on a peer. They
// are row-major, are given by their element [0, 0], and have rows on 16-byte boundaries.
template <class T> class GemmTileOf : public GemmPlace, public GemmCrew {
 public:
  using Values = Vector16<T>;

  __device__ __forceinline__ GemmTileOf(GemmPlace place, GemmCrew crew, const T* values, int pitch, int n, int row_clocks = 0)
      : GemmPlace(place), GemmCrew(crew), values_(values), pitch_(pitch), n_(n), row_clocks_(row_clocks) {}

  // use(row, col, Values) for every 16 bytes, shared among the crew so that stores coalesce. `row` and `col` count
  // from the start of the whole result.
  template <class Use> __device__ __forceinline__ void for_each(Use use) const {
    for_each<4>([](int, int) { return 0; }, [&](int r, int c, Values value, int) { use(r, c, value); });
  }

  // For epilogues that read memory: a thread calls fetch(row, col) Batch times, so that the loads overlap, and then
  // use(row, col, Values, what fetch returned).
  template <int Batch, class Fetch, class Use> __device__ __forceinline__ void for_each(Fetch fetch, Use use) const {
    const Places mine = my_places();
    const unsigned start = now();
#pragma unroll 1
    for (int r = mine.top; r < rows; r += Batch * mine.down) {
      keep_pace(start, (r - mine.top) * row_clocks_);
      decltype(fetch(0, 0)) fetched[Batch] = {};  // left undefined, they would hold registers throughout the kernel
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (i * mine.down < rows - r) fetched[i] = fetch(row + r + i * mine.down, col + mine.col);
      Rows<Batch>(*this, mine, r).each([&](int i, int at, Values value) { use(at, col + mine.col, value, fetched[i]); });
    }
  }

  // Changes the tile, from for_each's `use`. Every pass gives a thread the same places, so it needs no sync().
  __device__ __forceinline__ void set(int r, int c, Values value) const {
    Values::at(const_cast<T*>(values_) + (r - row) * pitch_ + (c - col)) = value;
  }

  // Writes the tile to its place in a matrix.
  __device__ __forceinline__ void store(T* matrix, int64_t stride, CachePolicy cache = CachePolicy::normal) const {
    write(matrix, stride, [&](T* to, Values value) { store_vector(&Values::at(to), value, cache); });
  }

  // Adds it there with Vector16::add_to. On Hopper nothing waits for the values that it is added to.
  __device__ __forceinline__ void add(T* matrix, int64_t stride) const {
    write(matrix, stride, [](T* to, Values value) { value.add_to(to); });
  }

  // Writes each row to `copies` places: row_at(row, i) is the T* of its column 0 in place i.
  template <class RowAt> __device__ __forceinline__ void scatter(int copies, RowAt row_at, CachePolicy cache = CachePolicy::normal) const {
    constexpr int batch = 8;
    const Places mine = my_places();
    const unsigned start = now(), clocks = row_clocks_ ? unsigned(batch * mine.down * row_clocks_) / max(copies, 1) : 0;
    unsigned due = 0;
#pragma unroll 1
    for (int r = mine.top; r < rows; r += batch * mine.down) {
      const Rows<batch> read(*this, mine, r);
#pragma unroll 1
      for (int copy = 0; copy < copies; ++copy, due += clocks) {
        keep_pace(start, due);
        read.each([&](int, int at, Values value) { store_vector(&Values::at(row_at(at, copy) + (col + mine.col)), value, cache); });
      }
    }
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
  __device__ __forceinline__ static unsigned now() { return unsigned(clock()); }
  __device__ __forceinline__ void keep_pace(unsigned start, unsigned due) const {
    while (row_clocks_ && now() - start < due) __nanosleep(40);
  }

  // This thread has column `col` of every `down`-th row from `top`.
  struct Places {
    int top, down, col;
  };
  __device__ __forceinline__ Places my_places() const {
    const unsigned across = unsigned(cols) / Values::size, down = size() / across, top = thread_rank() / across;
    return {top < down ? int(top) : rows, int(down), int(thread_rank() - top * across) * Values::size};
  }

  // A thread's values in Batch of its rows, from row `r` of the tile on. Beyond the edge it reads its last again.
  template <int Batch> struct Rows {
    int first, down, left;
    Values values[Batch];

    __device__ __forceinline__ Rows(const GemmTileOf& tile, Places mine, int r) : first(tile.row + r), down(mine.down), left(tile.rows - r) {
      const T* from = tile.values_ + r * tile.pitch_ + mine.col;
#pragma unroll
      for (int i = 0; i < Batch; from += ++i * down < left ? down * tile.pitch_ : 0) values[i] = Values::at(from);
    }
    template <class Use> __device__ __forceinline__ void each(Use use) const {
#pragma unroll
      for (int i = 0; i < Batch; ++i)
        if (i * down < left) use(i, first + i * down, values[i]);
    }
  };

  // Beside the tensor cores a warp runs an instruction in about eight clocks, so pointers are stepped, not computed.
  template <class Put> __device__ __forceinline__ void write(T* matrix, int64_t stride, Put put) const {
    constexpr int batch = 7;
    const Places mine = my_places();
    const T* from = values_ + mine.top * pitch_ + mine.col;
    T* to = matrix + (row + mine.top) * stride + col + mine.col;
    const unsigned start = now();
    int r = mine.top;
    const auto move = [&]<int Count>() {
#pragma unroll 1
      for (; r + (Count - 1) * mine.down < rows; r += Count * mine.down) {
        if (Count > 1) keep_pace(start, (r - mine.top) * row_clocks_);
        Values values[Count];
#pragma unroll
        for (int i = 0; i < Count; ++i, from += mine.down * pitch_) values[i] = Values::at(from);
#pragma unroll
        for (int i = 0; i < Count; ++i, to += mine.down * stride) put(to, values[i]);
      }
    };
    move.template operator()<batch>(), move.template operator()<1>();
  }

  const T* values_;
  int pitch_, n_, row_clocks_;
};
using GemmTile = GemmTileOf<bf16>;

// A hook for Gemm::with that scales fp8 sums. A step of 0 takes one scale for the whole matrix, and 1 one for each row
// of a, or each column of the result.
struct GemmScales {
  const float *a, *b;
  int a_step = 0, b_step = 0;
  __device__ __forceinline__ float operator()(int row, int col, float sum) const { return sum * a[row * a_step] * b[col * b_step]; }
};

namespace detail {

template <class T> __host__ __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

// Rows an odd number of eight values apart keep those that a warp stages together on different banks.
__host__ __device__ constexpr int tile_pitch(int cols) { return (cols / 8 | 1) * 8; }

__device__ __forceinline__ float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

struct Idle {
  __device__ __forceinline__ bool operator()(const GemmCrew&) const { return false; }
};

struct Unchanged {
  __device__ __forceinline__ float operator()(int, int, float sum) const { return sum; }
};

// In place of a hook on the tile, or of one that fetches.
struct Nothing {
  template <class... Any> __device__ __forceinline__ char operator()(const Any&...) const { return 0; }
};

struct Tiling {
  int m, n, k;
  int row_bits, cols, across;  // a tile of the result has 2^row_bits rows, and so many lie side by side
  int band, shares, share_rows;
  int whole_turns = INT_MAX, piece_cols = cols, pieces = 1;  // after so many turns, the last group's tiles come in pieces
};

template <class In> Tiling tiling_of(const GemmProblemOf<In>& p, const GemmTuning& tuning, int rows, int cols) {
  return {int(p.m), int(p.n), int(p.k), rows == 64 ? 6 : 7, cols, int(ceil_div<int64_t>(p.n, cols)), tuning.band, p.shares, int(p.m / p.shares)};
}

// One block's tiles. Clusters take them in turn, group after group; a cluster's blocks take tiles above one another.
template <class GroupAt> class TileWalk {
 public:
  __device__ __forceinline__ TileWalk(const Tiling& tiling, int cluster, int groups, GroupAt& group_at)
      : tiling_(tiling), paired_(cluster - 1), groups_(groups), group_at_(group_at), turn_(blockIdx.x >> paired_) {}

  // A block that only keeps its cluster company gets a place with no rows.
  __device__ __forceinline__ bool next(GemmPlace& place) {
    const int across = tiling_.across;
#pragma unroll 1
    while (turn_ >= down_ * across && index_ + 1 < groups_) {
      turn_ -= down_ * across, whole_turns_ -= down_ * across;
      group_ = group_at_(++index_);
      down_ = ((group_.rows - 1) >> (tiling_.row_bits + paired_)) + 1;
    }
    do {
      const int whole = max(whole_turns_, 0);
      int tile = turn_, skipped = 0;
      if ((in_pieces_ = index_ + 1 == groups_ && turn_ >= whole)) {
        const unsigned piece = turn_ - whole;
        tile = whole + piece / tiling_.pieces, skipped = piece % tiling_.pieces * tiling_.piece_cols;
      }
      if (tile >= down_ * across) return false;
      const int top = unsigned(tile) / (tiling_.band * across) * tiling_.band;
      const unsigned within = tile - top * across, height = min(tiling_.band, down_ - top);
      const int y = ((top + within % height) << paired_) + (blockIdx.x & paired_), x = within / height;
      const int row = y << tiling_.row_bits, col = x * tiling_.cols + skipped;
      place = {index_, group_.matrix, group_.first_row + row, col, min(1 << tiling_.row_bits, group_.rows - row),
               min(min(in_pieces_ ? tiling_.piece_cols : tiling_.cols, tiling_.cols - skipped), tiling_.n - col), y * across + x};
      turn_ += gridDim.x >> paired_;
    } while (place.cols <= 0);
    return true;
  }

  // Of the last place. After one piece there are only pieces.
  __device__ __forceinline__ bool in_pieces() const { return in_pieces_; }

 private:
  const Tiling& tiling_;
  int paired_, groups_;
  GroupAt& group_at_;
  int turn_, whole_turns_ = tiling_.whole_turns, down_ = 0, index_ = -1;
  bool in_pieces_ = false;
  GemmGroup group_{0, 0};
};

}  // namespace detail
}  // namespace cuco_ray
