// collective_nccl.cu's collectives by collectives.cuh.
#include <cuco_ray/collectives.cuh>

#ifndef TUNING
#define TUNING
#endif

CUCO_DIRECTIVE(lsa, cta, after, peer, 65536);

struct Kernel {
  cuco_ray::Collectives<Directive> collectives;

  explicit Kernel(cuco_ray::Context& ctx) : collectives(ctx, {"x", "y"}, {TUNING}) {}

  void step(cuco_ray::Context& ctx) {
    constexpr auto type = cuco_ray::element<ncclBfloat16>;
    void *x = ctx.tensor("x").data, *y = ctx.tensor("y").data;
    const int64_t count = ctx.dim("count"), collective = ctx.dim("collective");
    if (collective == 0) collectives.all_reduce(x, y, count, type, ncclSum, ctx.stream);
    if (collective == 1) collectives.all_gather(x, y, count / ctx.ranks, type, ctx.stream);
    if (collective == 2) collectives.reduce_scatter(x, y, count / ctx.ranks, type, ncclSum, ctx.stream);
    if (collective == 3) collectives.all_to_all(x, y, count / ctx.ranks, type, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
