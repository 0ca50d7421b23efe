#include "tiles.cuh"

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("tokens"), n = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    multiply(ctx, {ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), m, n, k}, ctx.tensor("y").as<bf16>());
  }
};
CUCO_KERNEL(Kernel)
