// says: a launch fails: it has 0 blocks
// Wrong: n = 0 launches a grid of no blocks.
#include <cuco_ray/kernel.cuh>

__device__ const float* of(ncclWindow_t w, int peer) { return static_cast<const float*>(ncclGetLsaPointer(w, 0, peer)); }

__global__ void reduce(ncclDevComm comm, ncclWindow_t x, float* y, int64_t n) {
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    float sum = 0;
    for (int r = 0; r < comm.nRanks; ++r) sum += of(x, r)[i];
    y[i] = sum;
  }
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

struct Kernel {
  ncclDevComm comm;
  explicit Kernel(cuco_ray::Context& ctx) {
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.lsaBarrierCount = ctx.sms;
    ncclDevCommCreate(ctx.comm, &needs, &comm);
  }
  void step(cuco_ray::Context& ctx) {
    reduce<<<std::min<int64_t>(ctx.sms, (ctx.dim("n") + 63) / 64), 64, 0, ctx.stream>>>(comm, ctx.tensor("x").window, ctx.tensor("y").as<float>(), ctx.dim("n"));
  }
};
CUCO_KERNEL(Kernel)
