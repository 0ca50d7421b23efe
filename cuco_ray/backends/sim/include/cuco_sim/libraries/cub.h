// CUB's common primitives for warps and blocks. Every algorithm is one, and results stand only where CUB promises them.
#pragma once
#include <functional>

#define CUB_VERSION 300001
#define CubDebug(call) (call)
#define CubDebugExit(call) (call)
#define CUB_MIN(a, b) ((b) < (a) ? (b) : (a))
#define CUB_MAX(a, b) ((b) > (a) ? (b) : (a))

namespace cuda {
template <class = void> struct maximum {
  template <class T> T operator()(const T& a, const T& b) const { return a < b ? b : a; }
};
template <class = void> struct minimum {
  template <class T> T operator()(const T& a, const T& b) const { return b < a ? b : a; }
};
}  // namespace cuda

namespace cub {

enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT,
  BLOCK_LOAD_STRIPED,
  BLOCK_LOAD_VECTORIZE,
  BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT,
  BLOCK_STORE_STRIPED,
  BLOCK_STORE_VECTORIZE,
  BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE
};

template <class K, class V> struct KeyValuePair {
  using Key = K;
  using Value = V;
  K key;
  V value;
};
struct ArgMax {
  template <class Pair> Pair operator()(const Pair& a, const Pair& b) const {
    return b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};
struct ArgMin {
  template <class Pair> Pair operator()(const Pair& a, const Pair& b) const {
    return b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};

namespace detail {

inline int thread() { return cooperative_groups::thread_block::thread_rank(); }

template <class T> T from_lane(unsigned mask, T value, int source) {
  for (size_t at = 0; at < sizeof(T); at += 8) {
    uint64_t word = 0;
    __builtin_memcpy(&word, reinterpret_cast<char*>(&value) + at, min(sizeof(T) - at, 8));
    word = cuco_sim::shuffle(mask, word, source);
    __builtin_memcpy(reinterpret_cast<char*>(&value) + at, &word, min(sizeof(T) - at, 8));
  }
  return value;
}

// A warp, or one of its equal parts.
template <int Width> struct Lanes {
  static constexpr bool parts = !(Width & (Width - 1));
  const int first = parts ? cuco_sim::lane() & -Width : 0, own = cuco_sim::lane() - first;
  const unsigned mask = ~0u >> (32 - Width) << first;

  template <class T> T from(T value, int lane) const {
    return from_lane(mask, value, first + std::clamp(lane, 0, Width - 1));
  }
  template <class T, class Op> T reduce(T value, Op op, int valid) const {
    for (int step = 1; step < Width; step *= 2)
      if (const T other = from(value, own + step); own + step < min(valid, Width)) value = op(value, other);
    return value;
  }
  template <class T, class Op> T scan(T value, Op op) const {
    for (int step = 1; step < Width; step *= 2)
      if (const T other = from(value, own - step); own >= step) value = op(other, value);
    return value;
  }
};

// Room in shared memory that has no constructor.
template <class T, int Count> struct Slots {
  alignas(T) char bytes[Count * sizeof(T)];
  T& operator[](int i) { return reinterpret_cast<T*>(bytes)[i]; }
};

template <class Storage> Storage& private_storage() {
  __shared__ Storage storage;
  return storage;
}

// The scans of a warp or block. Self::scan gives the inclusive and the exclusive result, and the total.
template <class Self, class T> struct Scans {
  template <class Op> void InclusiveScan(T in, T& out, Op op, T& total) {
    T before;
    static_cast<Self*>(this)->scan(in, op, out, before, total);
  }
  template <class Op> void InclusiveScan(T in, T& out, Op op) {
    T total;
    InclusiveScan(in, out, op, total);
  }
  template <class Op> void ExclusiveScan(T in, T& out, T start, Op op, T& total) {
    T through, before;
    out = static_cast<Self*>(this)->scan(in, op, through, before, total) ? op(start, before) : start;
  }
  template <class Op> void ExclusiveScan(T in, T& out, T start, Op op) {
    T total;
    ExclusiveScan(in, out, start, op, total);
  }
  template <int Items, class Op> void ExclusiveScan(T (&in)[Items], T (&out)[Items], T start, Op op, T& total) {
    T own = in[0];
    for (int i = 1; i < Items; ++i) own = op(own, in[i]);
    ExclusiveScan(own, own, start, op, total);
    for (int i = 0; i < Items; ++i) out[i] = std::exchange(own, op(own, in[i]));
  }
  template <int Items, class Op> void ExclusiveScan(T (&in)[Items], T (&out)[Items], T start, Op op) {
    T total;
    ExclusiveScan(in, out, start, op, total);
  }

  template <class In, class... Total> void ExclusiveSum(In&& in, auto& out, Total&... total)
    requires(std::is_same_v<Total, T> && ...)
  {
    ExclusiveScan(in, out, T(), std::plus<T>(), total...);
  }
  template <class... Total> void InclusiveSum(T in, T& out, Total&... total)
    requires(std::is_same_v<Total, T> && ...)
  {
    InclusiveScan(in, out, std::plus<T>(), total...);
  }
  template <int Items, class... Total> void InclusiveSum(T (&in)[Items], T (&out)[Items], Total&... total) {
    T before[Items];
    ExclusiveSum(in, before, total...);
    for (int i = 0; i < Items; ++i) out[i] = before[i] + in[i];
  }
};

}  // namespace detail

template <class T, int Width = 32> struct WarpReduce {
  struct TempStorage {};
  explicit WarpReduce(TempStorage&) {}
  template <class Op> T Reduce(T value, Op op, int valid = Width) {
    return detail::Lanes<Width>().reduce(value, op, valid);
  }
  T Sum(T value, int valid = Width) { return Reduce(value, std::plus<T>(), valid); }
  T Max(T value) { return Reduce(value, cuda::maximum<>()); }
  T Min(T value) { return Reduce(value, cuda::minimum<>()); }
};

template <class T, int Width = 32> struct WarpScan : detail::Scans<WarpScan<T, Width>, T> {
  struct TempStorage {};
  explicit WarpScan(TempStorage&) {}
  T Broadcast(T value, int lane) { return detail::Lanes<Width>().from(value, lane); }

  template <class Op> bool scan(T in, Op op, T& through, T& before, T& total) {
    const detail::Lanes<Width> lanes;
    through = lanes.scan(in, op), before = lanes.from(through, lanes.own - 1), total = lanes.from(through, Width - 1);
    return lanes.own;
  }
};

// As in CUB, the storage may be used again only after a __syncthreads().
template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1> class BlockReduce {
  static constexpr int threads = X * Y * Z;

 public:
  using TempStorage = detail::Slots<T, (threads + 31) / 32>;
  explicit BlockReduce(TempStorage& storage = detail::private_storage<TempStorage>()) : storage_(storage) {}

  template <class Op> T Reduce(T value, Op op, int valid = threads) {
    const int thread = detail::thread();
    valid = min(valid, threads);
    value = detail::Lanes<32>().reduce(value, op, valid - thread / 32 * 32);
    if (thread % 32 == 0) storage_[thread / 32] = value;
    __syncthreads();
    for (int warp = 1; !thread && 32 * warp < valid; ++warp) value = op(value, storage_[warp]);
    return value;
  }
  template <int Items, class Op> T Reduce(T (&items)[Items], Op op) {
    T own = items[0];
    for (int i = 1; i < Items; ++i) own = op(own, items[i]);
    return Reduce(own, op);
  }
  T Sum(T value, int valid = threads) { return Reduce(value, std::plus<T>(), valid); }
  template <int Items> T Sum(T (&items)[Items]) { return Reduce(items, std::plus<T>()); }

 private:
  TempStorage& storage_;
};

template <class T, int X, BlockScanAlgorithm Algorithm = BLOCK_SCAN_RAKING, int Y = 1, int Z = 1> class BlockScan
    : public detail::Scans<BlockScan<T, X, Algorithm, Y, Z>, T> {
  static constexpr int threads = X * Y * Z, warps = (threads + 31) / 32;

 public:
  using TempStorage = detail::Slots<T, warps>;
  explicit BlockScan(TempStorage& storage = detail::private_storage<TempStorage>()) : storage_(storage) {}

  template <class Op> bool scan(T in, Op op, T& through, T& before, T& total) {
    const detail::Lanes<32> lanes;
    const int thread = detail::thread();
    through = lanes.scan(in, op), before = lanes.from(through, lanes.own - 1);
    if (lanes.own == 31 || thread == threads - 1) storage_[thread / 32] = through;
    __syncthreads();
    total = storage_[0];
    for (int warp = 1; warp < warps; ++warp) {
      if (warp == thread / 32) through = op(total, through), before = lanes.own ? op(total, before) : total;
      total = op(total, storage_[warp]);
    }
    return thread;
  }

 private:
  TempStorage& storage_;
};

template <class T, int X, int Items, BlockLoadAlgorithm Algorithm = BLOCK_LOAD_DIRECT, int Y = 1, int Z = 1>
struct BlockLoad {
  struct TempStorage {};
  BlockLoad() = default;
  explicit BlockLoad(TempStorage&) {}
  void Load(auto from, T (&items)[Items], int valid = INT_MAX) {
    for (int i = 0; i < Items; ++i) {
      const int at = Algorithm == BLOCK_LOAD_STRIPED ? i * X * Y * Z + detail::thread() : detail::thread() * Items + i;
      if (at < valid) items[i] = from[at];
    }
    if (Algorithm >= BLOCK_LOAD_TRANSPOSE) __syncwarp();
  }
  void Load(auto from, T (&items)[Items], int valid, auto beyond) {
    std::fill_n(items, Items, T(beyond));
    Load(from, items, valid);
  }
};

template <class T, int X, int Items, BlockStoreAlgorithm Algorithm = BLOCK_STORE_DIRECT, int Y = 1, int Z = 1>
struct BlockStore {
  struct TempStorage {};
  BlockStore() = default;
  explicit BlockStore(TempStorage&) {}
  void Store(auto to, T (&items)[Items], int valid = INT_MAX) {
    for (int i = 0; i < Items; ++i) {
      const int at = Algorithm == BLOCK_STORE_STRIPED ? i * X * Y * Z + detail::thread() : detail::thread() * Items + i;
      if (at < valid) to[at] = items[i];
    }
  }
};

}  // namespace cub
