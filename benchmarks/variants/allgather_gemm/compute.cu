// The baseline's product alone, for timing only.
#include <cuco_ray/blas.cuh>
#include <cuco_ray/kernel.cuh>

using cuco_ray::bf16;

struct Kernel {
  cuco_ray::Blas blas;
  cuco_ray::Tensor gathered;

  explicit Kernel(cuco_ray::Context& ctx) : blas(ctx), gathered(ctx.scratch(ctx.ranks * ctx.tensor("x").bytes)) {}

  // Zeros would be multiplied faster.
  void prepare(cuco_ray::Context& ctx) {
    ncclAllGather(ctx.tensor("x").data, gathered.data, ctx.tensor("x").bytes / 2, ncclBfloat16, ctx.comm, ctx.stream);
  }

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("tokens"), n = ctx.dim("features") / ctx.ranks, k = ctx.dim("hidden");
    blas.linear(gathered.as<bf16>(), ctx.tensor("w").as<bf16>(), ctx.tensor("y").as<bf16>(), m, n, k);
  }
};
CUCO_KERNEL(Kernel)
