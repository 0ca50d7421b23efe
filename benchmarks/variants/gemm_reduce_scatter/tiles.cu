#include "tiles.cuh"

struct Kernel {
  cuco_ray::Tensor partial;

  explicit Kernel(cuco_ray::Context& ctx) : partial(ctx.scratch(ctx.ranks * ctx.tensor("y").bytes)) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("tokens"), n = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    multiply(ctx, {ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), m, n, k, 1, ctx.ranks}, partial.as<bf16>());
  }
};
CUCO_KERNEL(Kernel)
