// libcu++'s wrappers of mbarriers and bulk copies: cuda::ptx, and cuda::barrier in shared memory.
#pragma once

namespace cuda::ptx {

template <int Value> using n32_t = ::std::integral_constant<int, Value>;
enum Order {
  sem_relaxed = relaxed,
  sem_acquire = acquire,
  sem_release = release,
  sem_acq_rel = acq_rel,
  sem_sc = seq_cst
};
enum Scope { scope_cta, scope_cluster, scope_gpu, scope_sys };
inline constexpr struct space_global_t {
} space_global;
inline constexpr struct space_shared_t {
} space_shared;
inline constexpr struct space_cluster_t {
} space_cluster;

// Generic pointers serve as addresses in every space here.
#define CUCO_SIM_RUN(call, opcode, ...) \
  uint64_t values[] = {__VA_ARGS__};    \
  cuco_sim::ptx::call({opcode, values, int(::std::size(values))})

inline void mbarrier_init(uint64_t* barrier, uint32_t count) {
  CUCO_SIM_RUN(mbarrier_init, "mbarrier.init", size_t(barrier), count);
}
inline void mbarrier_inval(uint64_t* barrier) { CUCO_SIM_RUN(mbarrier_invalidate, "mbarrier.inval", size_t(barrier)); }
inline uint64_t mbarrier_arrive(Order, Scope scope, auto, uint64_t* barrier, uint32_t count = 1) {
  CUCO_SIM_RUN(mbarrier_arrive, scope ? "mbarrier.arrive.cluster.shared::cluster" : "mbarrier.arrive", 0,
               size_t(barrier), count);
  return values[0];
}
inline uint64_t mbarrier_arrive(uint64_t* barrier, uint32_t count = 1) {
  return mbarrier_arrive(sem_release, scope_cta, space_shared, barrier, count);
}
inline uint64_t mbarrier_arrive_expect_tx(Order, Scope scope, auto, uint64_t* barrier, uint32_t bytes) {
  CUCO_SIM_RUN(mbarrier_arrive,
               scope ? "mbarrier.arrive.expect_tx.cluster.shared::cluster" : "mbarrier.arrive.expect_tx", 0,
               size_t(barrier), bytes);
  return values[0];
}
inline void mbarrier_expect_tx(Order, Scope, auto, uint64_t* barrier, uint32_t bytes) {
  CUCO_SIM_RUN(mbarrier_expect, "mbarrier.expect_tx.shared::cluster", size_t(barrier), bytes);
}
#define CUCO_SIM_WAIT(name, kind)                                                                                   \
  inline bool mbarrier_##name(Order, Scope scope, uint64_t* barrier, uint64_t phase, uint32_t = 0) {                \
    CUCO_SIM_RUN(mbarrier_wait, scope ? "mbarrier." kind ".cluster" : "mbarrier." kind, 0, size_t(barrier), phase); \
    return values[0];                                                                                               \
  }                                                                                                                 \
  inline bool mbarrier_##name(uint64_t* barrier, uint64_t phase, uint32_t = 0) {                                    \
    return mbarrier_##name(sem_acquire, scope_cta, barrier, phase);                                                 \
  }
CUCO_SIM_WAIT(try_wait, "try_wait")
CUCO_SIM_WAIT(try_wait_parity, "try_wait")
CUCO_SIM_WAIT(test_wait, "test_wait")
CUCO_SIM_WAIT(test_wait_parity, "test_wait")
#undef CUCO_SIM_WAIT

inline void cp_async_bulk(auto, space_global_t, void* to, const void* from, uint32_t bytes, uint64_t* barrier) {
  CUCO_SIM_RUN(bulk_copy, "cp.async.bulk.shared::cluster.global", size_t(to), size_t(from), bytes, size_t(barrier));
}
inline void cp_async_bulk(space_global_t, space_shared_t, void* to, const void* from, uint32_t bytes) {
  CUCO_SIM_RUN(bulk_copy, "cp.async.bulk.global.shared::cta", size_t(to), size_t(from), bytes);
}
template <int Count> void cp_async_bulk_tensor(auto, space_global_t, void* to, const void* map,
                                               const int32_t (&corner)[Count], uint64_t* barrier) {
  constexpr const char* opcodes[] = {"cp.async.bulk.tensor.1d.shared", "cp.async.bulk.tensor.2d.shared",
                                     "cp.async.bulk.tensor.3d.shared", "cp.async.bulk.tensor.4d.shared",
                                     "cp.async.bulk.tensor.5d.shared"};
  uint64_t values[Count + 3] = {size_t(to), size_t(map)};
  *::std::copy_n(corner, Count, values + 2) = size_t(barrier);
  cuco_sim::ptx::tensor_copy({opcodes[Count - 1], values, Count + 3});
}
template <int Count> void cp_async_bulk_tensor(space_global_t, space_shared_t, const void* map,
                                               const int32_t (&corner)[Count], const void* from) {
  constexpr const char* opcodes[] = {"cp.async.bulk.tensor.1d.global", "cp.async.bulk.tensor.2d.global",
                                     "cp.async.bulk.tensor.3d.global", "cp.async.bulk.tensor.4d.global",
                                     "cp.async.bulk.tensor.5d.global"};
  uint64_t values[Count + 2] = {size_t(map)};
  *::std::copy_n(corner, Count, values + 1) = size_t(from);
  cuco_sim::ptx::tensor_copy({opcodes[Count - 1], values, Count + 2});
}
#undef CUCO_SIM_RUN

inline void cp_async_bulk_commit_group() { asm("cp.async.bulk.commit_group;"); }
inline void cp_async_bulk_wait_group(int left) { asm("cp.async.bulk.wait_group %0;" ::"n"(left)); }
inline void cp_async_bulk_wait_group_read(int left) { asm("cp.async.bulk.wait_group.read %0;" ::"n"(left)); }
inline void fence_proxy_async() { asm("fence.proxy.async;"); }
inline void fence_proxy_async(space_global_t) { asm("fence.proxy.async.global;"); }
inline void fence_proxy_async(auto) { asm("fence.proxy.async.shared::cta;"); }
inline void fence(Order order, Scope scope) {
  cuco_sim::fence(memory_order(order), scope == scope_sys ? thread_scope_system
                                       : scope            ? thread_scope_device
                                                          : thread_scope_block);
}
inline void fence_mbarrier_init(Order order, Scope scope) { fence(order, scope); }
#define CUCO_SIM_REGISTER(name) \
  inline auto get_sreg_##name() { return cuco_sim::ptx::special_register(#name); }
CUCO_SIM_REGISTER(laneid)
CUCO_SIM_REGISTER(smid)
CUCO_SIM_REGISTER(globaltimer)
CUCO_SIM_REGISTER(cluster_ctarank)
#undef CUCO_SIM_REGISTER

}  // namespace cuda::ptx

namespace cuda {

template <> struct barrier<thread_scope_block> {
  using arrival_token = uint64_t;
  uint64_t word;

  friend void init(barrier* self, ptrdiff_t expected) { ptx::mbarrier_init(&self->word, expected); }
  arrival_token arrive(ptrdiff_t count = 1) { return ptx::mbarrier_arrive(&word, count); }
  void wait(arrival_token phase) {
    while (!ptx::mbarrier_try_wait(&word, phase)) {}
  }
  void wait_parity(bool parity) { wait(parity); }
  void arrive_and_wait() { wait(arrive()); }
  void arrive_and_drop() { asm("mbarrier.arrive_drop.b64 _, [%0];" ::"l"(&word)); }
};
using BlockBarrier = barrier<thread_scope_block>;

inline void memcpy_async(void* to, const void* from, size_t bytes, BlockBarrier& landed) {
  cuco_sim::copy_later(to, from, bytes, 0);
  asm("cp.async.mbarrier.arrive.b64 [%0];" ::"l"(&landed));
}
void memcpy_async(const auto& group, void* to, const void* from, size_t bytes, BlockBarrier& landed) {
  cuco_sim::copy_share_later(group, to, from, bytes);
  asm("cp.async.mbarrier.arrive.b64 [%0];" ::"l"(&landed));
}

namespace device {

inline uint64_t* barrier_native_handle(BlockBarrier& barrier) { return &barrier.word; }
inline void barrier_expect_tx(BlockBarrier& barrier, ptrdiff_t bytes) {
  ptx::mbarrier_expect_tx(ptx::sem_relaxed, ptx::scope_cta, ptx::space_shared, &barrier.word, bytes);
}
inline uint64_t barrier_arrive_tx(BlockBarrier& barrier, ptrdiff_t arrivals, ptrdiff_t bytes) {
  return barrier_expect_tx(barrier, bytes), barrier.arrive(arrivals);
}
inline void memcpy_async_tx(void* to, const void* from, size_t bytes, BlockBarrier& landed) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, &landed.word);
}

namespace experimental {

using ptx::cp_async_bulk_commit_group;
template <int Left> void cp_async_bulk_wait_group_read() { ptx::cp_async_bulk_wait_group_read(Left); }
inline void fence_proxy_async_shared_cta() { ptx::fence_proxy_async(ptx::space_shared); }
inline void cp_async_bulk_global_to_shared(void* to, const void* from, uint32_t bytes, BlockBarrier& landed) {
  memcpy_async_tx(to, from, bytes, landed);
}
inline void cp_async_bulk_shared_to_global(void* to, const void* from, uint32_t bytes) {
  ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, to, from, bytes);
}
inline void cp_async_bulk_tensor_2d_global_to_shared(void* to, const CUtensorMap* map, int x, int y,
                                                     BlockBarrier& landed) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, map, {x, y}, &landed.word);
}
inline void cp_async_bulk_tensor_2d_shared_to_global(const CUtensorMap* map, int x, int y, const void* from) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, map, {x, y}, from);
}

}  // namespace experimental
}  // namespace device
}  // namespace cuda
