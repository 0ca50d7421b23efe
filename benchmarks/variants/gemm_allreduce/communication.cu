// The baseline's transfer alone, for timing only.
#include <cuco_ray/kernel.cuh>

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    const cuco_ray::Tensor y = ctx.tensor("y");
    ncclAllReduce(y.data, y.data, y.bytes / 2, ncclBfloat16, ncclSum, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
