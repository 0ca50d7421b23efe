#include <cuco_ray/blas.cuh>
#include <cuco_ray/kernel.cuh>

using cuco_ray::bf16;

struct Kernel {
  cuco_ray::Blas blas;
  cuco_ray::Tensor made;

  explicit Kernel(cuco_ray::Context& ctx) : blas(ctx), made(ctx.scratch(ctx.tensor("x").bytes)) {}

  void step(cuco_ray::Context& ctx) {
    const int m = ctx.dim("tokens"), n = ctx.dim("hidden");
    if (ctx.rank + 1 < ctx.ranks) {
      blas.linear(ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), made.as<bf16>(), m, n, n);
      ncclSend(made.data, m * n, ncclBfloat16, ctx.rank + 1, ctx.comm, ctx.stream);
    }
    if (ctx.rank > 0) ncclRecv(ctx.tensor("y").data, m * n, ncclBfloat16, ctx.rank - 1, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
