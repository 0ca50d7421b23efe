// says: ^race: 
// Wrong: flags with no fences. Its one line of PTX has nothing to do with that.
#include <cuco_ray/kernel.cuh>

__device__ void meet(ncclWindow_t flags, int phase, int rank, int ranks, unsigned step) {
  const int slot = (phase * gridDim.x + blockIdx.x) * ranks;
  __syncthreads();
  if (threadIdx.x < ranks) {
    static_cast<volatile unsigned*>(ncclGetLsaPointer(flags, 0, threadIdx.x))[slot + rank] = step;
    while (static_cast<volatile unsigned*>(ncclGetLocalPointer(flags, 0))[slot + threadIdx.x] < step) {}
  }
  __syncthreads();
}

__global__ void scale_push(const float* x, ncclWindow_t y, ncclWindow_t flags, int64_t n, int rank, int ranks, unsigned step) {
  unsigned lane; asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  meet(flags, 0, rank, ranks, step);
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    for (int peer = 0; peer < ranks; ++peer)
      static_cast<float*>(ncclGetLsaPointer(y, 0, peer))[rank * n + i] = 2 * x[i] + 1;
  meet(flags, 1, rank, ranks, step);
}

struct Kernel {
  cuco_ray::Tensor flags;
  unsigned steps = 0;

  explicit Kernel(cuco_ray::Context& ctx) : flags(ctx.scratch(2 * ctx.sms * ctx.ranks * sizeof(unsigned))) {}

  void step(cuco_ray::Context& ctx) {
    scale_push<<<ctx.sms, 256, 0, ctx.stream>>>(ctx.tensor("x").as<float>(), ctx.tensor("y").window, flags.window,
                                                ctx.dim("n"), ctx.rank, ctx.ranks, ++steps);
  }
};
CUCO_KERNEL(Kernel)
