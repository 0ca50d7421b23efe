// The step as you run it today: compute, then NCCL from the host. Every speed-up is relative to this file.
#include <cuco_ray/kernel.cuh>

__global__ void relu(const float* x, float* out, int64_t n) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) out[i] = fmaxf(x[i], 0);
}

struct Kernel {
  // Once on each rank, untimed. Ask for ctx.scratch(bytes) and ctx.side_stream() here.
  explicit Kernel(cuco_ray::Context&) {}

  // Enqueues one step on ctx.stream. It allocates nothing and leaves its inputs as they are.
  void step(cuco_ray::Context& ctx) {
    const int64_t n = ctx.dim("n");
    float* y = ctx.tensor("y").as<float>();
    float* mine = y + ctx.rank * n;
    relu<<<ctx.sms, 256, 0, ctx.stream>>>(ctx.tensor("x").as<float>(), mine, n);
    ncclAllGather(mine, y, n, ncclFloat, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
