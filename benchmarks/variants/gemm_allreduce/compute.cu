// The baseline's product alone, for timing only.
#include <cuco_ray/blas.cuh>
#include <cuco_ray/kernel.cuh>

using cuco_ray::bf16;

struct Kernel {
  cuco_ray::Blas blas;

  explicit Kernel(cuco_ray::Context& ctx) : blas(ctx) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("tokens"), n = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    blas.linear(ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), ctx.tensor("y").as<bf16>(), m, n, k);
  }
};
CUCO_KERNEL(Kernel)
