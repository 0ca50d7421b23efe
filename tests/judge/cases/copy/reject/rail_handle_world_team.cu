// says: worldGinBarrierCount
#include <cuco_ray/kernel.cuh>
__global__ void swap(ncclDevComm dev, ncclWindow_t x, ncclWindow_t y, size_t bytes) {
  ncclGin net(dev, 0);
  const uint64_t before = net.readSignal(0);
  // The fault: the rail's handle has room for the rail team only, but is given the world team.
  ncclGinBarrierSession<ncclCoopCta> gate(ncclCoopCta(), net, ncclTeamWorld(dev), dev.railGinBarrier, 0);
  gate.sync(ncclCoopCta(), cuda::memory_order_acq_rel, ncclGinFenceLevel::None);
  net.put(ncclTeamWorld(dev), 1 - dev.rank, y, 0, x, 0, bytes, ncclGin_SignalInc{0});
  net.waitSignal(ncclCoopCta(), 0, before + 1);
  net.flush(ncclCoopCta());
}
struct Kernel {
  ncclDevComm dev;
  explicit Kernel(cuco_ray::Context& ctx) {
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.railGinBarrierCount = 1;
    needs.ginSignalCount = 1;  // no value here helps
    ncclDevCommCreate(ctx.comm, &needs, &dev);
  }
  void step(cuco_ray::Context& ctx) {
    swap<<<1, 1, 0, ctx.stream>>>(dev, ctx.tensor("x").window, ctx.tensor("y").window, ctx.tensor("x").bytes);
  }
};
CUCO_KERNEL(Kernel)
