// One collective of `count` bfloat16 a rank by host NCCL: 0 all-reduce, 1 all-gather, 2 reduce-scatter, 3 all-to-all.
#include <cuco_ray/kernel.cuh>

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    void *x = ctx.tensor("x").data, *y = ctx.tensor("y").data;
    const int64_t count = ctx.dim("count"), collective = ctx.dim("collective");
    if (collective == 0) ncclAllReduce(x, y, count, ncclBfloat16, ncclSum, ctx.comm, ctx.stream);
    if (collective == 1) ncclAllGather(x, y, count / ctx.ranks, ncclBfloat16, ctx.comm, ctx.stream);
    if (collective == 2) ncclReduceScatter(x, y, count / ctx.ranks, ncclBfloat16, ncclSum, ctx.comm, ctx.stream);
    if (collective == 3) ncclAlltoAll(x, y, count / ctx.ranks, ncclBfloat16, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
