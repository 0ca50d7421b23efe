// Where a functor's elements lie when they are spread over the ranks, for relay.cuh and gemm_loops.cuh.
#pragma once
#include <cuco_ray/channel_memory.cuh>
#include <cuco_ray/loops_quick.cuh>

namespace cuco_ray::loops {

// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  uint32_t value = 1, factor = 1, shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t by) : value(std::clamp<int64_t>(by, 1, INT32_MAX)) {
    while (uint64_t{1} << shift < value) ++shift;
    factor = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }
  __device__ __forceinline__ uint32_t into(uint32_t number) const { return (__umulhi(number, factor) + number) >> shift; }
  __device__ __forceinline__ friend int operator/(int number, const Divisor& by) { return by.into(number); }
  __device__ __forceinline__ friend int operator%(int number, const Divisor& by) { return number - by.into(number) * by.value; }
};

// Stands in for a functor's pointer. Share s of the indices lies on rank s, moved back by s * step.
template <class T> struct Striped {
  Buffer<T> memory;
  Divisor share;
  int64_t step = 0;

  __device__ __forceinline__ T* operator+(int64_t index) const {
    const int holder = share.into(index);
    return memory.on(holder) + (index - holder * step);
  }
  __device__ __forceinline__ T& operator[](int64_t index) const { return *(*this + index); }
};

// Stands in for a functor's pointer to data that is used once. That leaves L2 first, so that cells and rows stay.
template <class T> struct Streaming {
  T* data;

  __host__ __device__ Streaming(T* data) : data(data) {}
  __device__ __forceinline__ Streaming operator+(int64_t index) const { return Streaming(data + index); }
  __device__ __forceinline__ T& operator[](int64_t index) const { return data[index]; }
};
template <bool Streams, class T> using StreamingIf = std::conditional_t<Streams, Streaming<T>, T*>;

template <int Lanes, class T> __device__ __forceinline__ auto fetched(Streaming<T> from, bool there = true) {
  Fetched<std::remove_const_t<T>, Lanes> found = {};
  using Words = decltype(found.loaded);
#pragma unroll
  for (int i = 0; i < Words::count; ++i)
    if (there) found.loaded.words[i] = __ldcs(reinterpret_cast<const typename Words::Type*>(from.data) + i);
  return found;
}

template <class T, int Lanes> __device__ __forceinline__ void store(Streaming<T> to, const Pack<T, Lanes>& pack) {
  using Words = detail::Words<Pack<T, Lanes>>;
  const Words stored = bits<Words>(pack);
#pragma unroll
  for (int i = 0; i < Words::count; ++i) __stcs(reinterpret_cast<typename Words::Type*>(to.data) + i, stored.words[i]);
}

// An array of [shares, units, width] in full, and room for each block's piece of one.
template <class T> struct Whole {
  Buffer<T> memory;
  int width, shares;
};
template <class T> struct Cells {
  Buffer<T> memory;
  int width, shares, sets, size;
};

// A Whole with room for a piece in shared memory, from byte `place` on, unless that is negative.
template <class T> struct Held {
  Whole<T> whole;
  int place;
};

// A piece's part of any of these: `count` elements of each share.
template <class T> struct Span {
  static constexpr int same = -1;  // as the share that is asked for
  Buffer<T> memory;
  int64_t apart, share_size, origin;
  int count, shares, rank, ranks;
  int holder, held = same;

  // The same on a peer.
  __device__ __forceinline__ Span on(int peer) const { return {memory, apart, share_size, origin, count, shares, rank, ranks, peer}; }
  // What a collective delivers. Share s is rank s's only share, or else the one that rank s has for this rank.
  __device__ __forceinline__ Span gathered() const { return {memory, apart, share_size, origin, count, ranks, rank, ranks, same, 0}; }
  __device__ __forceinline__ Span exchanged() const { return {memory, apart, share_size, origin, count, ranks, rank, ranks, same, rank}; }

  __device__ __forceinline__ T* at(int share) const {
    const int peer = holder == same ? share : holder;
    return (peer == rank ? memory.data : memory.on(peer)) + (held == same ? share : held) * apart;
  }
  // For a functor: with the indices of the array in full, this pointer leads to the piece's part of that share.
  __device__ __forceinline__ T* base(int share) const { return at(share) - (share * share_size + origin); }
};

// For a functor whose pointers stay as they are.
struct Unbound {
  template <class Body> __device__ __forceinline__ void operator()(Body&, int) const {}
};

// Whether `lanes` divides all of `sizes`.
inline bool divides(int lanes, std::initializer_list<int64_t> sizes) {
  return std::all_of(sizes.begin(), sizes.end(), [&](int64_t size) { return size % lanes == 0; });
}

}  // namespace cuco_ray::loops
