#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
using Flag = cuda::atomic_ref<unsigned, cuda::thread_scope_system>;

constexpr int threads = 1024, depth = 4;

// flags is [blocks, ranks]. A block meets the blocks with its number.
__device__ __forceinline__ void meet(ncclWindow_t flags, int rank, int ranks, unsigned epoch) {
  __syncthreads();
  if (const int peer = threadIdx.x; peer < ranks && peer != rank) {
    unsigned* theirs = static_cast<unsigned*>(ncclGetLsaPointer(flags, 0, peer)) + blockIdx.x * ranks;
    unsigned* ours = static_cast<unsigned*>(ncclGetLocalPointer(flags, 0)) + blockIdx.x * ranks;
    Flag(theirs[rank]).store(epoch, cuda::memory_order_release);
    while (int(Flag(ours[peer]).load(cuda::memory_order_acquire) - epoch) < 0) __nanosleep(100000);
  }
  __syncthreads();
}

template <int Ranks>
__global__ void __launch_bounds__(threads, 1)
route(const int* __restrict__ ids, ncclWindow_t routed, ncclWindow_t flags, int rank, int64_t n, unsigned epoch) {
  meet(flags, rank, Ranks, epoch + 1);
  const int64_t stride = gridDim.x * threads;
  for (int64_t first = blockIdx.x * threads + threadIdx.x; first < n; first += depth * stride) {
    int values[Ranks][depth];
#pragma unroll
    for (int hop = 0; hop < Ranks; ++hop)
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (first + i * stride < n) values[hop][i] = ids[(rank + hop) % Ranks * n + first + i * stride];
#pragma unroll
    for (int hop = 0; hop < Ranks; ++hop) {
      const int peer = (rank + hop) % Ranks;
      int* to = static_cast<int*>(ncclGetLsaPointer(routed, 0, peer)) + rank * n;
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (first + i * stride < n) to[first + i * stride] = values[hop][i] + 1000 * peer;
    }
  }
  meet(flags, rank, Ranks, epoch + 2);
}

struct Kernel {
  cuco_ray::Tensor flags;
  unsigned epoch = 0;

  explicit Kernel(cuco_ray::Context& ctx) : flags(ctx.scratch(ctx.sms * ctx.ranks * sizeof(unsigned))) {}

  void step(cuco_ray::Context& ctx) {
    const int* ids = ctx.tensor("ids").as<int>();
    const ncclWindow_t routed = ctx.tensor("routed").window;
    if (ctx.ranks == 2) route<2><<<ctx.sms, threads, 0, ctx.stream>>>(ids, routed, flags.window, ctx.rank, ctx.dim("n"), epoch);
    else route<4><<<ctx.sms, threads, 0, ctx.stream>>>(ids, routed, flags.window, ctx.rank, ctx.dim("n"), epoch);
    epoch += 2;
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
