#include "product.cuh"

#include <cuco_ray/gemm.cuh>

using Gemm = cuco_ray::Gemm<>;

__global__ void __launch_bounds__(Gemm::threads, 1) multiply(const __grid_constant__ Gemm gemm, __nv_bfloat16* mine) {
  gemm.run([&](const cuco_ray::GemmTile& tile) { tile.store(mine, gemm.n()); });
}

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    const Product p(ctx);
    Gemm(ctx, {p.a, p.b, p.m, p.n, p.k}).launch(multiply, ctx.stream, p.mine);
    p.gather(ctx);
  }
};
CUCO_KERNEL(Kernel)
