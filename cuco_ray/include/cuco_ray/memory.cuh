// Vectors, batched loads, cache policies, prefetches and staged copies.
// They cover what is otherwise written in PTX. Memory-bound code wants 16 bytes an access and several loads in flight.
#pragma once
#include <cuda_pipeline.h>

#include <cuco_ray/memory_ptx.cuh>

namespace cuco_ray {

// `streaming` is for data that this GPU will not read again soon. It leaves L2 first, so that other data stays.
enum class CachePolicy { normal, streaming };

// One load or store of 16 aligned bytes of global memory, such as a uint4 or a Vector16.
template <class V> __device__ __forceinline__ V load_vector(const V* from, CachePolicy cache) {
  static_assert(sizeof(V) == 16);
  const uint4* at = reinterpret_cast<const uint4*>(from);
  const uint4 bits = cache == CachePolicy::streaming ? __ldcs(at) : *at;
  V value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <class V> __device__ __forceinline__ void store_vector(V* to, V value, CachePolicy cache) {
  static_assert(sizeof(V) == 16);
  uint4 bits;
  memcpy(&bits, &value, sizeof bits);
  if (cache == CachePolicy::streaming) __stcs(reinterpret_cast<uint4*>(to), bits);
  else *reinterpret_cast<uint4*>(to) = bits;
}

// The threads of `group` share out the indices below `count`. Each calls fetch(i) Batch times, so that its loads
// overlap, and then use(i, what fetch returned). It does not synchronise them.
template <int Batch, class Group, class Fetch, class Use>
__device__ __forceinline__ void for_batches(Group group, int count, Fetch fetch, Use use) {
  const int step = group.size();
#pragma unroll 1
  for (int first = group.thread_rank(); first < count; first += Batch * step) {
    decltype(fetch(0)) fetched[Batch] = {};
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      if (first + i * step < count) fetched[i] = fetch(first + i * step);
#pragma unroll
    for (int i = 0; i < Batch; ++i)
      if (first + i * step < count) use(first + i * step, fetched[i]);
  }
}

// Asks for the 128-byte line at `address` to be brought into L2. It neither waits nor orders anything.
__device__ __forceinline__ void prefetch_l2(const void* address) { ptx::prefetch(address); }

// The same for `bytes` from `first` on, by one thread. On Hopper it is one instruction. Both are multiples of 16.
__device__ __forceinline__ void prefetch_l2(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  ptx::bulk_prefetch(first, bytes);
#else
  for (int at = 0; at < bytes; at += 128) prefetch_l2(static_cast<const char*>(first) + at);
#endif
}

// The threads of `group` start to copy `count` values of 16 aligned bytes from global to shared memory, past the
// registers (cp.async). It is one stage.
template <class Group, class V> __device__ __forceinline__ void start_stage(Group group, V* shared, const V* from, int count) {
  static_assert(sizeof(V) == 16);
  for (int i = group.thread_rank(); i < count; i += group.size()) __pipeline_memcpy_async(shared + i, from + i, 16);
  __pipeline_commit();
}
// Returns when the group sees all of its stages but the last `Later`.
template <int Later, class Group> __device__ __forceinline__ void finish_stage(Group group) {
  __pipeline_wait_prior(Later);
  group.sync();
}

// Copies between places in global memory, peers' included, by Hopper's copy engine (TMA), so that one thread keeps
// Stages * Bytes in flight. Declare it __shared__. Before Hopper, the group loads and stores.
template <int Stages = 5, int Bytes = 8192> class alignas(128) BulkCopier {
 public:
  // Copies `bytes` to to(0) ... to(copies - 1). Sizes and addresses are multiples of 16. The group is synchronised
  // before and after, and the copies then count as its own stores.
  template <class Group, class To> __device__ __forceinline__ void copy(Group group, int copies, To to, const void* from, size_t bytes) {
    const auto target = [&](int i) { return reinterpret_cast<char*>(to(i)); };
    const char* source = static_cast<const char*>(from);
    group.sync();
#if __CUDA_ARCH__ >= 900
    if (group.thread_rank() == 0) drive(copies, target, source, bytes);
#else
    for (size_t at = 16 * group.thread_rank(); at < bytes; at += 16 * group.size()) {
      const uint4 value = *reinterpret_cast<const uint4*>(source + at);
      for (int i = 0; i < copies; ++i) *reinterpret_cast<uint4*>(target(i) + at) = value;
    }
#endif
    group.sync();
  }

 private:
  static_assert(Stages >= 2 && Bytes % 128 == 0);
  char stages_[Stages][Bytes];
  uint64_t full_[Stages];

  template <class Target> __device__ __forceinline__ void drive(int copies, Target target, const char* from, size_t bytes) {
    const unsigned pieces = (bytes + Bytes - 1) / Bytes;
    const auto stage = [&](unsigned piece) { return ptx::shared_address(stages_[piece % Stages]); };
    const auto full = [&](unsigned piece) { return ptx::shared_address(full_ + piece % Stages); };
    const auto size = [&](unsigned piece) { return piece + 1 < pieces ? Bytes : int(bytes - size_t(piece) * Bytes); };
    const auto load = [&](unsigned piece) {
      if (piece >= pieces) return;
      ptx::mbarrier_expect(full(piece), size(piece));
      ptx::bulk_load(stage(piece), from + size_t(piece) * Bytes, size(piece), full(piece));
    };
    for (int i = 0; i < Stages; ++i) ptx::mbarrier_init(full(i), 1);
    ptx::fence_proxy_async_shared(), ptx::fence_proxy_async_global();
    for (int piece = 0; piece < Stages - 1; ++piece) load(piece);
#pragma unroll 1
    for (unsigned piece = 0; piece < pieces; ++piece) {
      ptx::mbarrier_wait(full(piece), piece / Stages % 2);
      for (int i = 0; i < copies; ++i) ptx::bulk_store(target(i) + size_t(piece) * Bytes, stage(piece), size(piece));
      ptx::bulk_commit();
      ptx::bulk_wait_read<1>();
      load(piece + Stages - 1);
    }
    ptx::bulk_wait<0>();
    for (int i = 0; i < Stages; ++i) ptx::mbarrier_invalidate(full(i));
  }
};

}  // namespace cuco_ray
