// Runs element-wise and row-wise work that is written as a functor, as the baselines of PyTorch steps have it.
//
//   struct Scale {                                            // a call does Lanes neighbours along the last axis
//     const bf16* x; bf16* y; int hidden;
//     template <int Lanes> __device__ void at(int row, int column) const {
//       auto values = load<Lanes>(x + row * hidden + column);
//       for (int l = 0; l < Lanes; ++l) values[l] = bf16(2 * float(values[l]));
//       store(y + row * hidden + column, values);
//     }
//   };
//   for_each<8, 1>(stream, Scale(x, y, hidden), {tokens, hidden}, {hidden});   // 8 lanes if that divides hidden, else 1
//
// A fused kernel may call `at` itself, for the elements or rows that it has at hand. A row-wise functor's `at` takes a
// Row first: the threads that share one row.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include <cuco_ray/context.cuh>

namespace cuco_ray::loops {

using bf16 = __nv_bfloat16;
using f16 = __half;
using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;

// Arithmetic as Python and PyTorch do it. A divisor of 0 comes from a load that was masked out.

template <class A, class B> __host__ __device__ inline auto floor_div(A a, B b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class A, class B> __host__ __device__ inline auto floor_mod(A a, B b) {
  if constexpr (std::is_floating_point_v<A>) {
    const A rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  } else {
    return a - floor_div(a, b) * b;
  }
}
template <class A, class B> __host__ __device__ inline auto trunc_div(A a, B b) { return b == 0 ? 0 : a / b; }
template <class A, class B> __host__ __device__ inline auto cdiv(A a, B b) { return -floor_div(-a, b); }
template <class A, class B> __host__ __device__ inline auto maximum(A a, B b) { return a > b || a != a ? a : b; }
template <class A, class B> __host__ __device__ inline auto minimum(A a, B b) { return a < b || a != a ? a : b; }

template <class To, class From> __device__ __forceinline__ To bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

struct Sum {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Prod {
  template <class T> __device__ T operator()(T a, T b) const { return a * b; }
};
struct Max {
  template <class T> __device__ T operator()(T a, T b) const { return maximum(a, b); }
#if __CUDA_ARCH__ >= 800 && !defined(CUCO_SIM)
  __device__ float operator()(float a, float b) const {  // one instruction for three
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};
struct Min {
  template <class T> __device__ T operator()(T a, T b) const { return minimum(a, b); }
};

// Neighbouring elements, which move as whole words. Their address is a multiple of their size, or of 16.
template <class T, int Lanes> struct Pack {
  T values[Lanes];
  __device__ T& operator[](int lane) { return values[lane]; }
  __device__ const T& operator[](int lane) const { return values[lane]; }
};

namespace detail {

template <size_t Bytes, size_t Most>
using Word = std::conditional_t<
    (Bytes >= 16 && Most >= 16), uint4,
    std::conditional_t<(Bytes >= 8), uint64_t,
                       std::conditional_t<(Bytes >= 4), uint32_t, std::conditional_t<(Bytes >= 2), uint16_t, uint8_t>>>>;

template <class P, size_t Most = 16> struct Words {
  using Type = Word<sizeof(P), Most>;
  static constexpr int count = sizeof(P) / sizeof(Type);
  Type words[count];
};

template <class Word> __device__ __forceinline__ void store_word(Word* to, Word word) { *to = word; }
#ifndef CUCO_SIM
// Left to itself, nvcc stores it in four parts where the address takes some working out.
__device__ __forceinline__ void store_word(uint4* to, uint4 word) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(__cvta_generic_to_global(to)), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
}
#endif

}  // namespace detail

template <int Lanes, class T> __device__ __forceinline__ Pack<T, Lanes> filled(T value) {
  Pack<T, Lanes> pack;
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) pack[lane] = value;
  return pack;
}

// A Pack as it was loaded. Its words are taken apart only where an element is used, so nothing waits for the load before.
template <class T, int Lanes> struct Fetched {
  detail::Words<Pack<T, Lanes>> loaded;
  __device__ __forceinline__ T operator[](int lane) const { return bits<Pack<T, Lanes>>(loaded)[lane]; }
};

// Both give zeros, unless `there`. Use `fetched` where several loads are to be in flight.
template <int Lanes, class T> __device__ __forceinline__ Fetched<T, Lanes> fetched(const T* from, bool there = true) {
  using Words = detail::Words<Pack<T, Lanes>>;
  Words loaded = {};
#pragma unroll
  for (int i = 0; i < Words::count; ++i)
    if (there) loaded.words[i] = reinterpret_cast<const typename Words::Type*>(from)[i];
  return {loaded};
}
template <int Lanes, class T> __device__ __forceinline__ Pack<T, Lanes> load(const T* from, bool there = true) {
  return bits<Pack<T, Lanes>>(fetched<Lanes>(from, there).loaded);
}

// To global memory.
template <class T, int Lanes> __device__ __forceinline__ void store(T* to, const Pack<T, Lanes>& pack) {
  using Words = detail::Words<Pack<T, Lanes>>;
  const Words stored = bits<Words>(pack);
#pragma unroll
  for (int i = 0; i < Words::count; ++i) detail::store_word(reinterpret_cast<typename Words::Type*>(to) + i, stored.words[i]);
}

// For an address that is data, and that several threads may therefore have. Any one of them wins, as in PyTorch.
template <class T, int Lanes> __device__ __forceinline__ void scatter(T* to, const Pack<T, Lanes>& pack) {
  using Words = detail::Words<Pack<T, Lanes>, 8>;
  const Words stored = bits<Words>(pack);
#pragma unroll
  for (int i = 0; i < Words::count; ++i) reinterpret_cast<volatile typename Words::Type*>(to)[i] = stored.words[i];
}

template <class T, int Lanes> __device__ __forceinline__ void accumulate(T* to, const Pack<T, Lanes>& pack) {
  if constexpr (Lanes == 2 && sizeof(T) == 2) {
    using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
    atomicAdd(reinterpret_cast<Pair*>(to), Pair{pack[0], pack[1]});
  } else {
    using Number = std::conditional_t<std::is_same_v<T, int64_t>, unsigned long long, T>;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) atomicAdd(reinterpret_cast<Number*>(to) + lane, Number(pack[lane]));
  }
}

template <class T> __device__ __forceinline__ void scatter(T* to, T value) { scatter(to, filled<1>(value)); }
template <class T> __device__ __forceinline__ void accumulate(T* to, T value) { accumulate(to, filled<1>(value)); }

// The threads that share a row: a power of two, and either part of a warp or a whole block.
struct Row {
  int thread, threads;
  bool exists = true;  // a warp that reaches past the last row still takes part in shuffles

  template <class Index> __device__ Index first(int lanes, Index columns) const { return exists ? thread * lanes : columns; }
  __device__ bool leads() const { return exists && thread == 0; }

  // Every thread gets the same result, in an order that is fixed.
  template <class T, class By> __device__ __forceinline__ T reduce(T value, By by) const {
    value = in_warp(value, by, threads < 32 ? threads : 32);
    if (threads <= 32) return value;
    __shared__ T warps[32];
    __syncthreads();  // the reduction before has been read
    if (thread % 32 == 0) warps[thread / 32] = value;
    __syncthreads();
    return in_warp(warps[thread % (threads / 32)], by, threads / 32);
  }

 private:
  template <class T, class By> __device__ __forceinline__ static T in_warp(T value, By by, int width) {
    for (int distance = width / 2; distance > 0; distance /= 2)
      value = by(value, T(__shfl_xor_sync(~0u, +value, distance)));
    return value;
  }
};

namespace detail {

template <int Axes> struct Extents {
  uint32_t of[Axes], count;

  Extents(const int64_t* extents, int lanes) {
    int64_t total = 1;
    for (int axis = 0; axis < Axes; ++axis) total *= of[axis] = extents[axis] / (axis == Axes - 1 ? lanes : 1);
    if (total >> 31) throw std::runtime_error("a loop has too many elements");
    count = total;
  }

  __device__ __forceinline__ Pack<int64_t, Axes> index(uint32_t flat, int lanes) const {
    Pack<int64_t, Axes> index;
#pragma unroll
    for (int axis = Axes - 1; axis > 0; --axis) index[axis] = flat % of[axis], flat /= of[axis];
    index[0] = flat;
    index[Axes - 1] *= lanes;
    return index;
  }
};

template <int Lanes, class Body, int Axes, int... Axis, class... First>
__device__ __forceinline__ void call(const Body& body, const Pack<int64_t, Axes>& index, std::integer_sequence<int, Axis...>,
                                     First... first) {
  body.template at<Lanes>(first..., index[Axis]...);
}

template <int Lanes, class Body, int Axes> __global__ void __launch_bounds__(256) each_element(Body body, Extents<Axes> extents) {
  const uint32_t flat = blockIdx.x * blockDim.x + threadIdx.x;
  if (flat < extents.count) call<Lanes>(body, extents.index(flat, Lanes), std::make_integer_sequence<int, Axes>());
}

template <int Lanes, class Body, int Axes>
__global__ void __launch_bounds__(512) each_row(Body body, Extents<Axes> rows, int threads) {
  const uint32_t flat = blockIdx.x * (blockDim.x / threads) + threadIdx.x / threads;
  const Row row = {int(threadIdx.x % threads), threads, flat < rows.count};
  call<Lanes>(body, rows.index(row.exists ? flat : 0, 1), std::make_integer_sequence<int, Axes>(), row);
}

inline int whole_warps(int64_t threads, int most) { return std::min<int64_t>(cdiv(threads, 32) * 32, most); }

// Calls action.operator()<L>() with the first L that divides all of `sizes`.
template <int Lanes, int... Others, class Action> void with_lanes(std::initializer_list<int64_t> sizes, Action action) {
  if (std::all_of(sizes.begin(), sizes.end(), [](int64_t size) { return size % Lanes == 0; }))
    action.template operator()<Lanes>();
  else if constexpr (sizeof...(Others) > 0)
    with_lanes<Others...>(sizes, action);
  else
    throw std::runtime_error("a loop has no form for these sizes. Add 1 to its lanes, as in for_each<8, 1>");
}

}  // namespace detail

// `multiples` has the sizes that the number of lanes must divide.
template <int... Lanes, class Body, int Axes>
void for_each(cudaStream_t stream, Body body, const int64_t (&extents)[Axes], std::initializer_list<int64_t> multiples = {}) {
  detail::with_lanes<Lanes...>(multiples, [&]<int Chosen>() {
    const detail::Extents<Axes> all(extents, Chosen);
    const int threads = detail::whole_warps(all.count, 256);
    if (all.count) detail::each_element<Chosen><<<cdiv(int64_t(all.count), threads), threads, 0, stream>>>(body, all);
  });
}

template <int... Lanes, class Body, int Axes>
void for_each_row(cudaStream_t stream, Body body, const int64_t (&rows)[Axes], int64_t columns,
                  std::initializer_list<int64_t> multiples = {}) {
  detail::with_lanes<Lanes...>(multiples, [&]<int Chosen>() {
    const detail::Extents<Axes> all(rows, 1);
    const int each = all.count >= 1024 ? 2 : 1;  // packs for a thread: few rows need all the threads that they can use
    int threads = 1;
    while (threads < 512 && int64_t(threads) * Chosen * each < columns) threads *= 2;
    const int block = threads > 32 ? threads : detail::whole_warps(int64_t(all.count) * threads, 128);
    if (all.count)
      detail::each_row<Chosen><<<cdiv(int64_t(all.count), block / threads), block, 0, stream>>>(body, all, threads);
  });
}

// Temporaries that no peer needs. Take them in the constructor.
class LocalMemory {
 public:
  LocalMemory() = default;
  LocalMemory(const LocalMemory&) = delete;
  ~LocalMemory() {
    for (void* data : taken_) cudaFree(data);
  }

  template <class T> T* take(int64_t count) {
    void* data = nullptr;
    if (cudaMalloc(&data, std::max<int64_t>(count, 1) * sizeof(T))) throw std::runtime_error("out of device memory");
    taken_.push_back(data);
    return static_cast<T*>(data);
  }

 private:
  std::vector<void*> taken_;
};

// Makes one stream wait for what another holds so far.
class Handover {
 public:
  Handover() { cudaEventCreateWithFlags(&event_, cudaEventDisableTiming); }
  Handover(const Handover&) = delete;
  ~Handover() { cudaEventDestroy(event_); }

  void operator()(cudaStream_t from, cudaStream_t to) const {
    cudaEventRecord(event_, from);
    cudaStreamWaitEvent(to, event_, 0);
  }

 private:
  cudaEvent_t event_;
};

}  // namespace cuco_ray::loops
