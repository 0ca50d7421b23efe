// The baseline's attention alone, for timing only.
#include "heads.cuh"

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    const auto at = [&](const char* name) { return ctx.tensor(name).as<bf16>(); };
    cuco_ray::attend<cuco_ray::AttentionMask::causal>(ctx, ctx.stream, ctx.dim("dim"),
                                                      Heads(ctx).over(at("q"), at("k"), at("v"), at("out")));
  }
};
CUCO_KERNEL(Kernel)
