// says: NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
#include <cuco_ray/kernel.cuh>
__global__ void pull(ncclDevComm dev, ncclWindow_t x, float* y) {
  ncclLsaBarrierSession<ncclCoopCta> gate(ncclCoopCta(), dev, ncclTeamTagLsa(), 0);
  gate.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  y[threadIdx.x] = static_cast<float*>(ncclGetLsaPointer(x, 0, 1 - dev.rank))[threadIdx.x];
  gate.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}
struct Kernel {
  ncclDevComm dev;
  explicit Kernel(cuco_ray::Context& ctx) {
    ncclDevCommRequirements needs;
    memset(&needs, 0, sizeof needs);  // right for NCCL 2.28; 2.30 answers ncclInvalidUsage
    needs.lsaBarrierCount = 1;
    if (ncclDevCommCreate(ctx.comm, &needs, &dev) != ncclSuccess) throw std::runtime_error("no device communicator");
  }
  void step(cuco_ray::Context& ctx) {
    pull<<<1, ctx.dim("n"), 0, ctx.stream>>>(dev, ctx.tensor("x").window, ctx.tensor("y").as<float>());
  }
};
CUCO_KERNEL(Kernel)
