// NCCL's element types and reductions, for the collectives' kernels.
#pragma once
#include <cuco_ray/channel_memory.cuh>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace cuco_ray {

// An NCCL type known at compile time, as in `element<ncclFloat>`, so that only its kernels are built.
template <ncclDataType_t Type> struct Element {
  constexpr operator ncclDataType_t() const { return Type; }
};
template <ncclDataType_t Type> constexpr Element<Type> element{};

// In place of a hook that a collective does not need.
struct NoHook {};

namespace detail {

// Calls action(T()) with the C++ type of `type`.
template <ncclDataType_t Type, class Action> auto with_type(Element<Type>, Action action) {
  if constexpr (Type == ncclInt8) return action(int8_t());
  else if constexpr (Type == ncclUint8) return action(uint8_t());
  else if constexpr (Type == ncclInt32) return action(int32_t());
  else if constexpr (Type == ncclUint32) return action(uint32_t());
  else if constexpr (Type == ncclInt64) return action(int64_t());
  else if constexpr (Type == ncclUint64) return action(uint64_t());
  else if constexpr (Type == ncclFloat16) return action(__half());
  else if constexpr (Type == ncclFloat32) return action(float());
  else if constexpr (Type == ncclFloat64) return action(double());
  else if constexpr (Type == ncclBfloat16) return action(__nv_bfloat16());
  else if constexpr (Type == ncclFloat8e4m3) return action(__nv_fp8_e4m3());
  else return action(__nv_fp8_e5m2());
}

template <int Next = 0, class Action> auto with_type(ncclDataType_t type, Action action) {
  if constexpr (Next < ncclFloat8e5m2) {
    if (type != Next) return with_type<Next + 1>(type, action);
  }
  if (type != Next) throw std::runtime_error("not an ncclDataType_t: " + std::to_string(int(type)));
  return with_type(element<ncclDataType_t(Next)>, action);
}

inline size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

template <class T, int N> struct alignas(N * sizeof(T)) Pack {
  T at[N];
};

// A running reduction of N elements. Narrow floats are summed in float and rounded once. Ranks are added in order,
// so the result has the same bits on every rank and in every run.
template <class T, int N> class Total {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  Wide values_[N];

 public:
  __device__ __forceinline__ void add(ncclRedOp_t op, int rank, Pack<T, N> pack) {
    const auto fold = [&](auto combine) {
#pragma unroll
      for (int i = 0; i < N; ++i) values_[i] = combine(values_[i], static_cast<Wide>(pack.at[i]));
    };
    if (rank == 0) fold([](Wide&, Wide b) { return b; });
    else if (op == ncclSum || op == ncclAvg) fold([](Wide a, Wide b) { return a + b; });
    else if (op == ncclProd) fold([](Wide a, Wide b) { return a * b; });
    else if (op == ncclMax) fold([](Wide a, Wide b) { return b > a || a != a ? b : a; });  // like fmax, it skips NaN
    else fold([](Wide a, Wide b) { return b < a || a != a ? b : a; });
  }

  __device__ __forceinline__ Pack<T, N> result(ncclRedOp_t op, int ranks) {
    if (op == ncclAvg && std::is_floating_point_v<Wide> && (ranks & (ranks - 1)) == 0) {  // the same bits, far sooner
      const Wide part = Wide(1) / static_cast<Wide>(ranks);
#pragma unroll
      for (int i = 0; i < N; ++i) values_[i] *= part;
    } else if (op == ncclAvg) {
#pragma unroll
      for (int i = 0; i < N; ++i) values_[i] /= static_cast<Wide>(ranks);
    }
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = static_cast<T>(values_[i]);
    return pack;
  }
};

// One load or store of a whole pack. Left to itself, the compiler would move narrow elements one by one.
template <size_t Bytes>
using WordOf = std::conditional_t<Bytes == 16, uint4, std::conditional_t<Bytes == 8, uint64_t,
               std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

template <class To, class From> __device__ __forceinline__ To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// This rank's `send` or `recv`, 16 bytes at a time at any alignment. `left` bytes exist from `at` on.
template <class T, class Hook> struct End {
  char* data;
  Hook hook;
  CachePolicy cache = CachePolicy::normal;

  __device__ __forceinline__ bool whole(size_t at, size_t left) const { return left >= 16 && uintptr_t(data + at) % 16 == 0; }

  __device__ __forceinline__ uint4 hooked(size_t at, uint4 bits) const {
    if constexpr (std::is_same_v<Hook, NoHook>) return bits;
    else return bits_as<uint4>(Vector16<T>(hook(int64_t(at / sizeof(T)), bits_as<Vector16<T>>(bits))));
  }

  // The hook is left to the caller, so that it does not stand between loads.
  __device__ __forceinline__ uint4 fetch(size_t at, size_t left) const {
    if (whole(at, left)) return load_vector(reinterpret_cast<const uint4*>(data + at), cache);
    uint64_t low = 0, high = 0;
#pragma unroll 1
    for (int i = left < 16 ? left : 16; i-- > 0;) high = high << 8 | low >> 56, low = low << 8 | uint8_t(data[at + i]);
    return {uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)};
  }

  __device__ __forceinline__ void write(size_t at, size_t left, uint4 bits) const {
    bits = hooked(at, bits);
    if (whole(at, left)) return store_vector(reinterpret_cast<uint4*>(data + at), bits, cache);
    uint64_t low = uint64_t(bits.y) << 32 | bits.x, high = uint64_t(bits.w) << 32 | bits.z;
#pragma unroll 1
    for (size_t i = 0; i < 16 && i < left; ++i) data[at + i] = char(low), low = low >> 8 | high << 56, high >>= 8;
  }
};

// The block reduces bytes [begin, end) of source(rank) over all ranks, N elements a thread, into target(peer).
template <class T, int N, class Source, class Target>
__device__ __forceinline__ void reduce_packs(ncclRedOp_t op, int ranks, Source source, Ranks peers, Target target,
                                             size_t begin, size_t end) {
  using Word = WordOf<N * sizeof(T)>;
  constexpr int depth = 4;  // loads in flight
#pragma unroll 1
  for (size_t at = begin + threadIdx.x * sizeof(Word); at < end; at += blockDim.x * sizeof(Word)) {
    Total<T, N> total{};
#pragma unroll 1
    for (int first = 0; first < ranks; first += depth) {
      Word words[depth];
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (first + i < ranks) words[i] = *reinterpret_cast<const Word*>(source(first + i) + at);
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (first + i < ranks) total.add(op, first + i, bits_as<Pack<T, N>>(words[i]));
    }
    const Pack<T, N> result = total.result(op, ranks);
    for (int peer : peers) {
      char* to = target(peer) + at;
      if (reinterpret_cast<uintptr_t>(to) % sizeof(Word) == 0) {
        *reinterpret_cast<Word*>(to) = bits_as<Word>(result);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) reinterpret_cast<T*>(to)[i] = result.at[i];
      }
    }
  }
}

// The same at any alignment that all the sources share.
template <class T, class Source, class Target>
__device__ __forceinline__ void reduce_bytes(ncclRedOp_t op, int ranks, Source source, Ranks peers, Target target,
                                             size_t begin, size_t end) {
  const size_t aligned = begin + -reinterpret_cast<uintptr_t>(source(0) + begin) % 16;
  const size_t first = aligned < end ? aligned : end, last = end - (end - first) % 16;
  reduce_packs<T, 16 / sizeof(T)>(op, ranks, source, peers, target, first, last);
#pragma unroll 1
  for (int tail = 0; tail < 2; ++tail)
    reduce_packs<T, 1>(op, ranks, source, peers, target, tail ? last : begin, tail ? end : first);
}

}  // namespace detail
}  // namespace cuco_ray
