// Cooperative groups.
#pragma once
#include "atomics.h"

namespace cooperative_groups {

struct thread_block {
  static void sync() { __barrier_sync(0); }  // which lanes may reach at different places
  static unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
  static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
  static unsigned num_threads() { return size(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 group_dim() { return blockDim; }
  static dim3 dim_threads() { return blockDim; }
};

struct grid_group {
  static bool is_valid() { return true; }
  static unsigned long long block_rank() { return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  static unsigned long long num_blocks() { return gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static unsigned long long size() { return num_blocks() * thread_block::size(); }
  static unsigned long long num_threads() { return size(); }
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
  static void sync() {
    __syncthreads();
    if (thread_block::thread_rank() == 0) {
      cuda::atomic_ref<unsigned, cuda::thread_scope_device> arrivals(*cuco_sim::grid_counter());
      const unsigned phase = arrivals.fetch_add(1) / num_blocks();
      cuco_sim::waiting_for("every block to reach grid.sync()", -1, -1);
      while (arrivals.load() / num_blocks() == phase) {}
      cuco_sim::waiting_for(nullptr);
    }
    __syncthreads();
  }
};

struct cluster_group {
  struct arrival_token {};
  static arrival_token barrier_arrive() { return __cluster_barrier_arrive(), arrival_token(); }
  static void barrier_wait(arrival_token = {}) { __cluster_barrier_wait(); }
  static void sync() { barrier_wait(barrier_arrive()); }
  static unsigned block_rank() { return __clusterRelativeBlockRank(); }
  static unsigned num_blocks() { return __clusterSizeInBlocks(); }
  static unsigned thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static unsigned size() { return num_blocks() * thread_block::size(); }
  static unsigned num_threads() { return size(); }
  static dim3 dim_blocks() { return __clusterDim(); }
  static dim3 block_index() {
    return {blockIdx.x % dim_blocks().x, blockIdx.y % dim_blocks().y, blockIdx.z % dim_blocks().z};
  }
  template <class T> static T* map_shared_rank(T* pointer, int rank) {
    return static_cast<T*>(__cluster_map_shared_rank(const_cast<std::remove_cv_t<T>*>(pointer), rank));
  }
};

// Any set of a warp's lanes.
struct coalesced_group {
  unsigned mask;

  void sync() const { __syncwarp(mask); }
  unsigned thread_rank() const { return __popc(mask & ((1u << cuco_sim::lane()) - 1)); }
  unsigned size() const { return __popc(mask); }
  unsigned num_threads() const { return size(); }
  int any(int vote) const { return __any_sync(mask, vote); }
  int all(int vote) const { return __all_sync(mask, vote); }
  unsigned ballot(int vote) const {
    return cuco_sim::fold(mask, vote, 0u, [&](unsigned all, int lane, int other) {
      return all | unsigned(other != 0) << __popc(mask & ((1u << lane) - 1));
    });
  }
  template <class T> T shfl(T value, unsigned source) const {
    unsigned left = mask;
    for (source %= size(); source; --source) left &= left - 1;
    return cuco_sim::shuffle(mask, value, __ffs(left) - 1);
  }
  template <class T> T shfl_down(T value, unsigned delta) const { return shfl_or_own(value, thread_rank() + delta); }
  template <class T> T shfl_up(T value, unsigned delta) const { return shfl_or_own(value, thread_rank() - delta); }
  template <class T> T shfl_xor(T value, unsigned bits) const { return shfl_or_own(value, thread_rank() ^ bits); }

 private:
  template <class T> T shfl_or_own(T value, unsigned source) const {
    return shfl(value, source < size() ? source : thread_rank());
  }
};

template <unsigned Size, class Parent = void> struct thread_block_tile : coalesced_group {
  static_assert(Size <= 32, "cuco_sim_has_no_tiles_wider_than_a_warp");
  thread_block_tile() : coalesced_group{~0u >> (32 - Size) << (cuco_sim::lane() & -Size)} {}
  static constexpr unsigned size() { return Size; }
  static constexpr unsigned num_threads() { return Size; }
  static unsigned meta_group_rank() { return thread_block::thread_rank() / Size; }
  static unsigned meta_group_size() { return (thread_block::size() + Size - 1) / Size; }
};

inline thread_block this_thread_block() { return {}; }
inline cluster_group this_cluster() { return {}; }
inline grid_group this_grid() { return {}; }
inline thread_block_tile<1> this_thread() { return {}; }
inline coalesced_group coalesced_threads() { return {__activemask()}; }
template <unsigned Size, class Group> thread_block_tile<Size> tiled_partition(const Group&) { return {}; }
template <class Group, class Call, class... Args> void invoke_one(const Group& group, Call call, Args&&... args) {
  if (group.thread_rank() == 0) call(args...);
}
template <class Group> void sync(const Group& group) { group.sync(); }

template <class T> struct plus {
  T operator()(T a, T b) const { return a + b; }
};
template <class T> struct less {
  T operator()(T a, T b) const { return b < a ? b : a; }
};
template <class T> struct greater {
  T operator()(T a, T b) const { return a < b ? b : a; }
};
template <class T> struct bit_and {
  T operator()(T a, T b) const { return a & b; }
};
template <class T> struct bit_or {
  T operator()(T a, T b) const { return a | b; }
};

template <class T, class Combine> T reduce(const coalesced_group& group, T value, Combine combine) {
  const int first = __ffs(group.mask) - 1;
  return cuco_sim::fold(group.mask, value, value,
                        [&](T all, int lane, T other) { return lane == first ? other : combine(all, other); });
}

template <class T, class Combine = plus<T>>
T inclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  const int first = __ffs(group.mask) - 1, own = cuco_sim::lane();
  return cuco_sim::fold(group.mask, value, value, [&](T all, int lane, T other) {
    return lane == first ? other : lane <= own ? combine(all, other) : all;
  });
}
template <class T, class Combine = plus<T>>
T exclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  const T before = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? before : T();
}

}  // namespace cooperative_groups
