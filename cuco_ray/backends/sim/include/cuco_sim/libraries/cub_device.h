// CUB's common device-wide algorithms. Each is one operation of its stream, as a cuBLAS call is.
#pragma once
#include <numeric>

#include "cub.h"

namespace cub {
namespace detail {

template <class Iterator> using Element = std::remove_cvref_t<decltype(*std::declval<Iterator>())>;

// With no storage, a call only says how much it needs.
template <class Work>
CUCO_SIM_INLINE cudaError_t run(void* storage, size_t& bytes, double traffic, cudaStream_t stream, Work work) {
  constexpr size_t needed = 256;
  if (!storage) return bytes = needed, cudaSuccess;
  if (bytes < needed) return cudaErrorInvalidValue;
  const auto all = [=] {
    memset(storage, ++*static_cast<char*>(storage), needed);  // so that two streams cannot share it
    work();
  };
  using All = std::remove_const_t<decltype(all)>;
  cuco_sim::enqueue_work(
      "a call of CUB", stream, traffic, new All(all), [](void* self) { (*static_cast<All*>(self))(); },
      [](void* self) { delete static_cast<All*>(self); });
  return cudaSuccess;
}

// Radix sorts order keys by these bits.
template <class Key> uint64_t radix(Key key, int first_bit, int end_bit) {
  const uint64_t sign = uint64_t{1} << (8 * sizeof(Key) - 1);
  uint64_t bits = cuco_sim::to_bits(key);
  if constexpr (!std::is_integral_v<Key>)
    bits = bits > sign ? ~bits : bits | sign;
  else if constexpr (std::is_signed_v<Key>)
    bits ^= sign;
  return end_bit > first_bit ? bits << (64 - end_bit) >> (64 - end_bit + first_bit) : 0;
}

}  // namespace detail

#define CUCO_SIM_STORAGE void *storage, size_t &bytes
#define CUCO_SIM_STREAM cudaStream_t stream = nullptr

struct DeviceReduce {
  static CUCO_SIM_INLINE cudaError_t Reduce(CUCO_SIM_STORAGE, auto in, auto out, int64_t count, auto op, auto start,
                                            CUCO_SIM_STREAM) {
    return detail::run(storage, bytes, count * sizeof *in, stream, [=] {
      std::remove_cvref_t<decltype(op(start, decltype(start)(*in)))> total = start;
      for (int64_t i = 0; i < count; ++i) total = op(total, decltype(total)(in[i]));
      *out = total;
    });
  }
  template <class Out>
  static CUCO_SIM_INLINE cudaError_t Sum(CUCO_SIM_STORAGE, auto in, Out out, int64_t count, CUCO_SIM_STREAM) {
    return Reduce(storage, bytes, in, out, count, std::plus<>(), detail::Element<Out>(0), stream);
  }
  template <class In>
  static CUCO_SIM_INLINE cudaError_t Max(CUCO_SIM_STORAGE, In in, auto out, int64_t count, CUCO_SIM_STREAM) {
    return Reduce(storage, bytes, in, out, count, cuda::maximum<>(), std::numeric_limits<detail::Element<In>>::lowest(),
                  stream);
  }
  template <class In>
  static CUCO_SIM_INLINE cudaError_t Min(CUCO_SIM_STORAGE, In in, auto out, int64_t count, CUCO_SIM_STREAM) {
    return Reduce(storage, bytes, in, out, count, cuda::minimum<>(), std::numeric_limits<detail::Element<In>>::max(),
                  stream);
  }
};

struct DeviceSegmentedReduce {
  template <class Out> static CUCO_SIM_INLINE cudaError_t Sum(CUCO_SIM_STORAGE, auto in, Out out, int64_t segments,
                                                              auto begins, auto ends, CUCO_SIM_STREAM) {
    return detail::run(storage, bytes, segments * sizeof *out, stream, [=] {
      for (int64_t i = 0; i < segments; ++i)
        out[i] = std::accumulate(in + begins[i], in + ends[i], detail::Element<Out>(0));
    });
  }
};

struct DeviceScan {
  static CUCO_SIM_INLINE cudaError_t ExclusiveScan(CUCO_SIM_STORAGE, auto in, auto out, auto op, auto start,
                                                   int64_t count, CUCO_SIM_STREAM) {
    return detail::run(storage, bytes, 2 * count * sizeof *in, stream,
                       [=] { std::exclusive_scan(in, in + count, out, start, op); });
  }
  static CUCO_SIM_INLINE cudaError_t InclusiveScan(CUCO_SIM_STORAGE, auto in, auto out, auto op, int64_t count,
                                                   CUCO_SIM_STREAM) {
    return detail::run(storage, bytes, 2 * count * sizeof *in, stream,
                       [=] { std::inclusive_scan(in, in + count, out, op); });
  }
  template <class In>
  static CUCO_SIM_INLINE cudaError_t ExclusiveSum(CUCO_SIM_STORAGE, In in, auto out, int64_t count, CUCO_SIM_STREAM) {
    return ExclusiveScan(storage, bytes, in, out, std::plus<>(), detail::Element<In>(0), count, stream);
  }
  static CUCO_SIM_INLINE cudaError_t InclusiveSum(CUCO_SIM_STORAGE, auto in, auto out, int64_t count, CUCO_SIM_STREAM) {
    return InclusiveScan(storage, bytes, in, out, std::plus<>(), count, stream);
  }
};

struct DeviceSelect {
  static CUCO_SIM_INLINE cudaError_t Flagged(CUCO_SIM_STORAGE, auto in, auto flags, auto out, auto chosen,
                                             int64_t count, CUCO_SIM_STREAM) {
    return detail::run(storage, bytes, 2 * count * sizeof *in, stream, [=] {
      int64_t kept = 0;
      for (int64_t i = 0; i < count; ++i)
        if (flags[i]) out[kept++] = in[i];
      *chosen = kept;
    });
  }
  static CUCO_SIM_INLINE cudaError_t If(CUCO_SIM_STORAGE, auto in, auto out, auto chosen, int64_t count, auto test,
                                        CUCO_SIM_STREAM) {
    return detail::run(storage, bytes, 2 * count * sizeof *in, stream,
                       [=] { *chosen = std::copy_if(in, in + count, out, test) - out; });
  }
};

struct DeviceHistogram {
  template <class Level> static CUCO_SIM_INLINE cudaError_t HistogramEven(CUCO_SIM_STORAGE, auto in, auto* bins,
                                                                          int levels, Level low, Level high,
                                                                          int64_t count, CUCO_SIM_STREAM) {
    return detail::run(storage, bytes, count * sizeof *in, stream, [=] {
      std::fill_n(bins, levels - 1, 0);
      for (int64_t i = 0; i < count; ++i)
        if (in[i] >= low && in[i] < high) ++bins[int(double(in[i] - low) * (levels - 1) / (high - low))];
    });
  }
};

struct DeviceRadixSort {
#define CUCO_SIM_SORTS(suffix, descending)                                                                             \
  template <class Key, class Value> static CUCO_SIM_INLINE cudaError_t SortPairs##suffix(                              \
      CUCO_SIM_STORAGE, const Key* keys, Key* sorted, const Value* values, Value* moved, int64_t count,                \
      int first_bit = 0, int end_bit = 8 * sizeof(Key), CUCO_SIM_STREAM) {                                             \
    return detail::run(storage, bytes, count * sizeof(Key) * (end_bit - first_bit + 7) / 2, stream,                    \
                       [=] { sort(keys, sorted, values, moved, count, first_bit, end_bit, descending); });             \
  }                                                                                                                    \
  template <class Key> static CUCO_SIM_INLINE cudaError_t SortKeys##suffix(                                            \
      CUCO_SIM_STORAGE, const Key* keys, Key* sorted, int64_t count, int first_bit = 0, int end_bit = 8 * sizeof(Key), \
      CUCO_SIM_STREAM) {                                                                                               \
    return SortPairs##suffix(storage, bytes, keys, sorted, keys, sorted, count, first_bit, end_bit, stream);           \
  }
  CUCO_SIM_SORTS(, false)
  CUCO_SIM_SORTS(Descending, true)
#undef CUCO_SIM_SORTS

 private:
  template <class Key, class Value> static void sort(const Key* keys, Key* sorted, const Value* values, Value* moved,
                                                     int64_t count, int first_bit, int end_bit, bool descending) {
    std::vector<std::pair<uint64_t, int64_t>> order(count);
    for (int64_t i = 0; i < count; ++i)
      order[i] = {detail::radix(keys[i], first_bit, end_bit) ^ -uint64_t(descending), i};
    std::sort(order.begin(), order.end());
    for (int64_t i = 0; i < count; ++i) sorted[i] = keys[order[i].second], moved[i] = values[order[i].second];
  }
};

#undef CUCO_SIM_STREAM
#undef CUCO_SIM_STORAGE

}  // namespace cub
