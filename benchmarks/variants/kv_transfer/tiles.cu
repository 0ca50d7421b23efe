#include "tiles.cuh"

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    if (!ctx.has_role("prefill")) return;
    const int64_t m = ctx.dim("tokens"), n = 2 * ctx.dim("width"), k = ctx.dim("hidden");
    multiply(ctx, {ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), m, n, k}, ctx.tensor("kv").as<bf16>());
  }
};
CUCO_KERNEL(Kernel)
