// What a channel works on: sets of ranks, symmetric buffers, and a copy that is fast at any alignment.
#pragma once
#include <cuco_ray/kernel.cuh>
#include <cuco_ray/memory.cuh>

#include <stdexcept>
#include <string>
#include <type_traits>

namespace cuco_ray {

namespace detail {

struct RankIterator {
  uint64_t left;
  __device__ int operator*() const { return __ffsll(static_cast<long long>(left)) - 1; }
  __device__ void operator++() { left &= left - 1; }
  __device__ bool operator!=(RankIterator other) const { return left != other.left; }
};

}  // namespace detail

// A set of ranks. A rank converts to the set of itself, `a | b` joins sets, and `for (int peer : set)` visits one.
struct Ranks {
  static constexpr int limit = 64;
  uint64_t bits = 0;

  Ranks() = default;
  __host__ __device__ Ranks(int rank) : bits(uint64_t{1} << rank) {}
  __host__ __device__ static Ranks range(int first, int count) {
    return count > 0 ? of(~uint64_t{0} >> (limit - count) << first) : Ranks();
  }
  __host__ __device__ bool has(int rank) const { return bits >> rank & 1; }
  __host__ __device__ bool empty() const { return bits == 0; }
  __host__ __device__ friend Ranks operator|(Ranks a, Ranks b) { return of(a.bits | b.bits); }
  __host__ __device__ friend Ranks operator&(Ranks a, Ranks b) { return of(a.bits & b.bits); }
  __host__ __device__ Ranks without(Ranks other) const { return of(bits & ~other.bits); }


  __device__ detail::RankIterator begin() const { return {bits}; }
  __device__ detail::RankIterator end() const { return {0}; }

 private:
  __host__ __device__ static Ranks of(uint64_t bits) {
    Ranks set;
    set.bits = bits;
    return set;
  }
};

namespace detail {

inline void require(ncclResult_t result, const char* call) {
  if (result != ncclSuccess) throw std::runtime_error(std::string(call) + " failed: " + ncclGetErrorString(result));
}

}  // namespace detail

// An array that every rank has: scratch, or a tensor with a window. Make it in the constructor, and pass it by value.
// `buffer + n` and `buffer[n]` count elements, as with a pointer.
template <class T> struct Buffer {
  T* data = nullptr;  // this rank's copy
  ncclWindow_t window = nullptr;
  size_t offset = 0;      // of `data` in the window, in bytes

  Buffer() = default;
  Buffer(Context& ctx, const char* tensor) : Buffer(ctx, ctx.tensor(tensor)) {}
  Buffer(Context& ctx, Tensor tensor) : data(tensor.as<T>()), window(tensor.window) {
    if (!window) throw std::runtime_error("a Buffer needs a symmetric tensor; stage an ordinary one in ctx.scratch");
    void* mapped[2] = {};
    for (int i = 0; i < 2; ++i)
      detail::require(ncclGetLsaDevicePointer(window, 0, i % ctx.local_ranks, &mapped[i]), "ncclGetLsaDevicePointer");
    stride = reinterpret_cast<uintptr_t>(mapped[1]) - reinterpret_cast<uintptr_t>(mapped[0]);
    rank0 = reinterpret_cast<uintptr_t>(mapped[0]) - (ctx.rank - ctx.local_rank) * stride;
  }
  // `count` zeroed elements. Collective, like ctx.scratch.
  static Buffer scratch(Context& ctx, size_t count) { return {ctx, ctx.scratch((count ? count : 1) * sizeof(T))}; }

  // The copy of `peer`, which must be in this LSA team. It does not wait until the peer is ready: Round::at does.
  __host__ __device__ T* on(int peer) const {
    const uintptr_t address = rank0 + peer * stride + offset;
#if defined(__CUDA_ARCH__)
    return static_cast<T*>(__cvta_global_to_generic(address));  // so that accesses are global, not generic
#else
    return reinterpret_cast<T*>(address);
#endif
  }
  __host__ __device__ T& operator[](int64_t i) const { return data[i]; }
  __host__ __device__ Buffer operator+(int64_t count) const {
    Buffer moved = *this;
    moved.data += count, moved.offset += count * sizeof(T);
    return moved;
  }
  template <class U> __host__ __device__ Buffer<U> as() const {
    Buffer<U> cast;
    cast.data = reinterpret_cast<U*>(data), cast.window = window;
    cast.offset = offset, cast.rank0 = rank0, cast.stride = stride;
    return cast;
  }

 private:
  template <class> friend struct Buffer;
  uintptr_t rank0 = 0;   // where rank 0's copy would be mapped, were it in this LSA team
  uintptr_t stride = 0;  // from one rank's mapping to the next
};

namespace detail {

// Thread `lane` of `lanes` copies its share of the words, with several loads in flight, to target(peer) of each peer.
template <class Word, class Target>
__device__ __forceinline__ void copy_words(int lane, int lanes, Ranks peers, Target target, const char* from,
                                           size_t begin, size_t end) {
  constexpr int depth = 4;
  const size_t step = lanes * sizeof(Word);
#pragma unroll 1
  for (size_t at = begin + lane * sizeof(Word); at < end; at += depth * step) {
    Word words[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i)
      if (at + i * step < end) words[i] = *reinterpret_cast<const Word*>(from + at + i * step);
    for (int peer : peers) {
      char* to = target(peer);
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (at + i * step < end) *reinterpret_cast<Word*>(to + at + i * step) = words[i];
    }
  }
}

// Copies bytes [begin, end) in the widest words that source and targets can both be aligned to.
// Every target must have the alignment of `like`.
template <class Target>
__device__ __forceinline__ void copy_bytes(int lane, int lanes, Ranks peers, Target target, const void* like,
                                           const char* from, size_t begin, size_t end) {
  const auto address = reinterpret_cast<uintptr_t>(from);
  const unsigned skew = (address ^ reinterpret_cast<uintptr_t>(like)) % 16;
  const size_t width = skew == 0 ? 16 : skew % 4 == 0 ? 4 : skew % 2 == 0 ? 2 : 1;
  const size_t aligned = begin + (-(address + begin) & (width - 1));
  const size_t first = aligned < end ? aligned : end, last = end - ((end - first) & (width - 1));

  // The ragged ends go to the last lanes, which have the fewest words.
  const size_t head = first - begin;
#pragma unroll 1
  for (size_t i = lanes - 1 - lane; i < head + end - last; i += lanes) {
    const size_t at = i < head ? begin + i : last + i - head;
    const char byte = from[at];
    for (int peer : peers) target(peer)[at] = byte;
  }
  if (width == 16) copy_words<uint4>(lane, lanes, peers, target, from, first, last);
  else if (width == 4) copy_words<uint32_t>(lane, lanes, peers, target, from, first, last);
  else if (width == 2) copy_words<uint16_t>(lane, lanes, peers, target, from, first, last);
  else copy_words<char>(lane, lanes, peers, target, from, first, last);
}

}  // namespace detail

// The threads of `group` copy `count` elements within this rank. It does not synchronise them.
template <class Group, class T> __device__ __forceinline__ void copy(Group group, T* to, const T* from, size_t count) {
  detail::copy_bytes(group.thread_rank(), group.size(), Ranks(0), [=](int) { return reinterpret_cast<char*>(to); }, to,
                     reinterpret_cast<const char*>(from), 0, count * sizeof(T));
}

}  // namespace cuco_ray
