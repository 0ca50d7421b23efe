// The PTX behind memory.cuh. Shared memory is named by 32-bit addresses, from shared_address().
#pragma once
#include <cuco_ray/vector.cuh>

#define CUCO_PTX __device__ __forceinline__

namespace cuco_ray::ptx {

CUCO_PTX uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

CUCO_PTX void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Hopper: memory barriers. A wait for parity 1 passes on a fresh barrier.

CUCO_PTX void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
CUCO_PTX void mbarrier_invalidate(uint32_t barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
CUCO_PTX void mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
CUCO_PTX void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
CUCO_PTX void mbarrier_arrive_in(uint32_t barrier, int block_of_cluster) {
  asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
               ::"r"(barrier), "r"(block_of_cluster) : "memory");
}
// Arrives, and makes the phase wait for `bytes` more from the copy engine.
CUCO_PTX void mbarrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
CUCO_PTX bool mbarrier_test(uint32_t barrier, int parity) {
  uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  return done;
}
// No time-out: these order a block's own warps, which stall only behind a wait for a peer, and that one reports.
CUCO_PTX void mbarrier_wait(uint32_t barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Hopper's copy engine (TMA), in multiples of 16 bytes.

// Order ordinary accesses before the copy engine's and the tensor cores'. Naming no memory would add a device-wide
// fence, which waits for all of the SM's stores.
CUCO_PTX void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
CUCO_PTX void fence_proxy_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

CUCO_PTX void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)), "r"(bytes));
}
CUCO_PTX void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier) : "memory");
}
CUCO_PTX void bulk_store(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(__cvta_generic_to_global(to)), "r"(from), "r"(bytes) : "memory");
}
CUCO_PTX void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int Pending> CUCO_PTX void bulk_wait() { asm volatile("cp.async.bulk.wait_group %0;" ::"n"(Pending) : "memory"); }
// Until their sources may be overwritten.
template <int Pending> CUCO_PTX void bulk_wait_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory"); }

}  // namespace cuco_ray::ptx
