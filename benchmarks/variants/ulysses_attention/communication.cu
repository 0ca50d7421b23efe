// The baseline's transfers alone, for timing only.
#include <cuco_ray/kernel.cuh>

#include "heads.cuh"

struct Kernel {
  cuco_ray::Tensor q, k, v, out;

  explicit Kernel(cuco_ray::Context& ctx)
      : q(ctx.scratch(ctx.tensor("q").bytes)), k(ctx.scratch(ctx.tensor("k").bytes)), v(ctx.scratch(ctx.tensor("v").bytes)),
        out(ctx.scratch(ctx.tensor("out").bytes)) {}

  void step(cuco_ray::Context& ctx) {
    const Heads mine(ctx);
    ncclGroupStart();
    ncclAlltoAll(ctx.tensor("q").data, q.data, mine.q_size, ncclBfloat16, ctx.comm, ctx.stream);
    ncclAlltoAll(ctx.tensor("k").data, k.data, mine.kv_size, ncclBfloat16, ctx.comm, ctx.stream);
    ncclAlltoAll(ctx.tensor("v").data, v.data, mine.kv_size, ncclBfloat16, ctx.comm, ctx.stream);
    ncclGroupEnd();
    ncclAlltoAll(out.data, ctx.tensor("out").data, mine.q_size, ncclBfloat16, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
