// cuBLAS writes this rank's product to y, and NCCL sums it in place.
#include <cuco_ray/blas.cuh>
#include <cuco_ray/kernel.cuh>

using cuco_ray::bf16;

struct Kernel {
  cuco_ray::Blas blas;

  explicit Kernel(cuco_ray::Context& ctx) : blas(ctx) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t tokens = ctx.dim("tokens"), hidden = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    bf16* y = ctx.tensor("y").as<bf16>();
    blas.linear(ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), y, tokens, hidden, k);
    ncclAllReduce(y, y, tokens * hidden, ncclBfloat16, ncclSum, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
