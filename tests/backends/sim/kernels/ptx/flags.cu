// cp.async into a double buffer, and barriers between ranks made of PTX's flags and fences.
#include "ptx.cuh"

__device__ void meet(Step s, unsigned count) {
  __syncthreads();
  if (threadIdx.x < s.ranks) {
    PTX("fence.acq_rel.sys");  // race: no release of system scope
    PTX("red.relaxed.sys.global.add.u32 [%0], 1", "l"(s.on<unsigned>(threadIdx.x, s.flags) + blockIdx.x * 8 + s.rank));
    for (unsigned seen = 0; seen < count;)
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(s.flags.as<unsigned>() + blockIdx.x * 8 + threadIdx.x));
  }
  __syncthreads();
}

__global__ void push(Step s) {
  __shared__ __align__(16) float tiles[2][256];
  const auto load = [&](int first, int stage) {
    const int i = first + 4 * threadIdx.x;
    PTX("cp.async.cg.shared.global [%0], [%1], 16, %2", "r"(shared(&tiles[stage][4 * threadIdx.x])),
        "l"(s.x.as<float>() + (i < s.n ? i : 0)), "r"(i < s.n ? 16 : 0));
    PTX("cp.async.commit_group");
  };
  load(blockIdx.x * 256, 0);
  meet(s, 2 * s.number - 1);
  for (int first = blockIdx.x * 256, stage = 0; first < s.n; first += gridDim.x * 256, stage ^= 1) {
    load(first + gridDim.x * 256, stage ^ 1);
    PTX("cp.async.wait_group 1");  // race: lasts from its issue to the wait
    __syncthreads();
    for (int i = threadIdx.x; i < 256 && first + i < s.n; i += 64) s.push(first + i, 2 * tiles[stage][i] + 1);
    __syncthreads();  // race: cp.async
  }
  meet(s, 2 * s.number);
}
CUCO_KERNEL(Launches<push>)
