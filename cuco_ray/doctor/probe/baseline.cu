#include "product.cuh"

__global__ void multiply(Product p) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.m * p.n; i += gridDim.x * blockDim.x) p.mine[i] = p.at(i);
}

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    const Product p(ctx);
    multiply<<<ctx.sms, 128, 0, ctx.stream>>>(p);
    p.gather(ctx);
  }
};
CUCO_KERNEL(Kernel)
