#include "tiles.cuh"

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    multiply(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k}, ctx.tensor("c").as<bf16>() + ctx.rank * m * n);
  }
};
CUCO_KERNEL(Kernel)
