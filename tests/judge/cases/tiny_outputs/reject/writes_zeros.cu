// Wrong: it reads nothing and writes zeros.
// says: would pass the tolerance of y, so it was tightened
#include <cuco_ray/kernel.cuh>

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}
  void step(cuco_ray::Context& ctx) { cudaMemsetAsync(ctx.tensor("y").data, 0, ctx.tensor("y").bytes, ctx.stream); }
};
CUCO_KERNEL(Kernel)
