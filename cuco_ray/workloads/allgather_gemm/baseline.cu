// NCCL gathers the tokens into a symmetric buffer, and cuBLAS multiplies them.
#include <cuco_ray/blas.cuh>
#include <cuco_ray/kernel.cuh>

using cuco_ray::bf16;

struct Kernel {
  cuco_ray::Blas blas;
  cuco_ray::Tensor gathered;

  explicit Kernel(cuco_ray::Context& ctx)
      : blas(ctx), gathered(ctx.scratch(ctx.dim("tokens") * ctx.dim("hidden") * sizeof(bf16))) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t tokens = ctx.dim("tokens"), hidden = ctx.dim("hidden"), n = ctx.dim("features") / ctx.ranks;
    bf16* all = gathered.as<bf16>();
    ncclAllGather(ctx.tensor("x").data, all, tokens / ctx.ranks * hidden, ncclBfloat16, ctx.comm, ctx.stream);
    blas.linear(all, ctx.tensor("w").as<bf16>(), ctx.tensor("y").as<bf16>(), tokens, n, hidden);
  }
};
CUCO_KERNEL(Kernel)
