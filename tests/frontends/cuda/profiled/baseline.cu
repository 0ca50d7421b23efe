#include <cuco_ray/kernel.cuh>
#include <nvtx3/nvToolsExt.h>
#include "extras.cuh"
struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}
  void step(cuco_ray::Context& ctx) {
    nvtxRangePushA("swap");
    ncclGroupStart();
    ncclSend(ctx.tensor("x").data, ctx.dim("n"), ncclFloat, 1 - ctx.rank, ctx.comm, ctx.stream);
    ncclRecv(ctx.tensor("y").data, ctx.dim("n"), ncclFloat, 1 - ctx.rank, ctx.comm, ctx.stream);
    ncclGroupEnd();
    nvtxRangePop();
  }
};
CUCO_KERNEL(Kernel)
