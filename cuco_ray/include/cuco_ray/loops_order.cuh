// Running sums and stable sorting along dense rows, for the baselines of PyTorch steps.
#pragma once
#include <cuco_ray/loops.cuh>

namespace cuco_ray::loops {
namespace detail {

template <class T> using Working = std::conditional_t<std::is_arithmetic_v<T>, decltype(+std::declval<std::conditional_t<std::is_arithmetic_v<T>, T, int>>()), float>;

constexpr int scan_items = 4;  // of a thread, in each round

template <class T, class By> __device__ __forceinline__ T scan_warp(T value, By by) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = by(before, value);
  }
  return value;
}

template <class T, class By> __global__ void __launch_bounds__(1024) scan_rows(const T* in, T* out, int64_t length, By by) {
  using W = Working<T>;
  const W neutral = std::is_same_v<By, Prod>;
  __shared__ W warps[32];
  in += blockIdx.x * length, out += blockIdx.x * length;
  W carried = neutral;
  for (int64_t start = 0; start < length; start += blockDim.x * scan_items) {
    const int64_t first = start + threadIdx.x * scan_items;
    W own[scan_items];
#pragma unroll
    for (int i = 0; i < scan_items; ++i) own[i] = by(i ? own[i - 1] : neutral, first + i < length ? W(in[first + i]) : neutral);
    const W through = scan_warp(own[scan_items - 1], by), in_warp = __shfl_up_sync(~0u, through, 1);
    __syncthreads();  // the round before has been read
    if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = through;
    __syncthreads();
    const W totals = scan_warp(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : neutral, by);
    const W earlier_warps = __shfl_sync(~0u, totals, (threadIdx.x / 32 + 31) % 32);
    const W before = by(by(carried, threadIdx.x < 32 ? neutral : earlier_warps), threadIdx.x % 32 ? in_warp : neutral);
#pragma unroll
    for (int i = 0; i < scan_items; ++i)
      if (first + i < length) out[first + i] = T(by(before, own[i]));
    carried = by(carried, __shfl_sync(~0u, totals, 31));
  }
}

// NaN counts as the largest, as in PyTorch.
template <class W> __device__ __forceinline__ bool below(W a, W b) { return a < b || (b != b && a == a); }

// An element's place is the number of those that go before it. `share` threads count that together.
template <bool Descending, class T>
__global__ void __launch_bounds__(256) sort_rows(const T* in, T* values, int64_t* positions, int64_t elements, int length, int kept, int share) {
  using W = Working<T>;
  const int64_t mine = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / share, element = mine < elements ? mine : 0;
  const int64_t row = element / length;
  const int position = element % length;
  const W own = W(in[element]);
  int place = 0;
  for (int start = threadIdx.x % share; start < length && place < kept; start += 16 * share) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int other = start + i * share;
      if (other >= length) continue;
      const W theirs = W(in[row * length + other]);
      const W early = Descending ? own : theirs, late = Descending ? theirs : own;
      place += other < position ? !below(late, early) : below(early, late);
    }
  }
  for (int distance = share / 2; distance > 0; distance /= 2) place += __shfl_xor_sync(~0u, place, distance);
  if (mine < elements && threadIdx.x % share == 0 && place < kept)
    values[row * kept + place] = in[element], positions[row * kept + place] = position;
}

}  // namespace detail

// `by` is Sum() or Prod().
template <class T, class By> void scan(cudaStream_t stream, const T* in, T* out, int64_t rows, int64_t length, By by) {
  const int threads = detail::whole_warps(cdiv(length, detail::scan_items), 1024);
  if (rows && length) detail::scan_rows<<<rows, threads, 0, stream>>>(in, out, length, by);
}

// The first `kept` of each row, and where they were. A whole sort takes the square of a row's length.
template <bool Descending, class T>
void sort(cudaStream_t stream, const T* in, T* values, int64_t* positions, int64_t rows, int64_t length, int64_t kept) {
  const int share = length >= 1024 && rows * length < 1 << 17 ? 32 : 1, threads = detail::whole_warps(rows * length * share, 256);
  if (rows && length)
    detail::sort_rows<Descending><<<cdiv(rows * length * share, threads), threads, 0, stream>>>(in, values, positions, rows * length, length, kept, share);
}

}  // namespace cuco_ray::loops
