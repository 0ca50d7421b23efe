// Spin-waits that time out and say what they waited for.
#pragma once
#include <cuco_ray/context.cuh>

namespace cuco_ray {

#ifndef CUCO_SIM
__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// No printf here: a call anywhere in a kernel makes ptxas serialise its wgmma instructions.
__device__ __forceinline__ void give_up(Watchdog dog, const char* what, int peer, int counter, uint64_t expected,
                                        uint64_t seen) {
  volatile Stall* stall = dog.stall;
  if (!stall->raised) {
    stall->peer = peer, stall->counter = counter, stall->block = blockIdx.x;
    stall->expected = expected, stall->seen = seen;
#pragma unroll 1
    for (int i = 0; i < int(sizeof stall->what) - 1 && what[i]; ++i) stall->what[i] = what[i];
    __threadfence_system();
    stall->raised = 1;
    __threadfence_system();
  }
  // A trap ends every rank on this GPU, so let the others time out and report too.
  for (const uint64_t start = nanoseconds(); nanoseconds() - start < 20'000'000;) {}
  __trap();
}
#else
using cuco_sim::nanoseconds;

inline void give_up(Watchdog, const char* what, int peer, int counter, uint64_t expected, uint64_t seen) {
  cuco_sim::reject("hang", "it gives up on %s %d (peer %d): %lu expected, %lu seen", what, counter, peer, expected, seen);
}
#endif

// One thread spins until load(), a uint64_t, is at least `expected`. For flags of your own: load() should acquire.
// `dog` is ctx.watchdog, passed by value. `what`, `peer` (or -1) and `counter` name the wait if it times out.
template <class Load>
__device__ __forceinline__ void spin_until(Watchdog dog, const char* what, int peer, int counter, uint64_t expected,
                                           Load load) {
#ifdef CUCO_SIM
  cuco_sim::waiting_for(what, peer, counter, expected);
  while (load() < expected) {}
  cuco_sim::waiting_for(nullptr);
#else
  uint64_t start = 0;
  for (unsigned spins = 1;; ++spins) {
    const uint64_t seen = load();
    if (seen >= expected) return;
    if (spins % 1024) continue;
    if (!start) start = nanoseconds();
    if (nanoseconds() - start > dog.limit_ns) give_up(dog, what, peer, counter, expected, seen);
  }
#endif
}

}  // namespace cuco_ray
