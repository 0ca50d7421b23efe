// The baseline's transfer alone, for timing only.
#include <cuco_ray/kernel.cuh>

struct Kernel {
  cuco_ray::Tensor gathered;

  explicit Kernel(cuco_ray::Context& ctx) : gathered(ctx.scratch(ctx.ranks * ctx.tensor("x").bytes)) {}

  void step(cuco_ray::Context& ctx) {
    ncclAllGather(ctx.tensor("x").data, gathered.data, ctx.tensor("x").bytes / 2, ncclBfloat16, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
