// Wrong: each rank starts its sum at itself, so from 3 ranks on their bits differ. NCCL's never do.
#include <cuco_ray/kernel.cuh>

__global__ void add(const float* all, float* y, int n, int rank, int ranks) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    float sum = 0;
    for (int r = 0; r < ranks; ++r) sum += all[(r + rank) % ranks * n + i];
    y[i] = sum;
  }
}

struct Kernel {
  cuco_ray::Tensor all;
  explicit Kernel(cuco_ray::Context& ctx) : all(ctx.scratch(ctx.ranks * ctx.dim("n") * sizeof(float))) {}

  void step(cuco_ray::Context& ctx) {
    ncclAllGather(ctx.tensor("x").data, all.data, ctx.dim("n"), ncclFloat, ctx.comm, ctx.stream);
    add<<<1, 32, 0, ctx.stream>>>(all.as<float>(), ctx.tensor("y").as<float>(), ctx.dim("n"), ctx.rank, ctx.ranks);
  }
};
CUCO_KERNEL(Kernel)
