// says: misaligned
// Wrong: row 1 of y starts 8 bytes past a 16-byte boundary, and is written as float4.
#include <cuco_ray/kernel.cuh>

__device__ const float* of(ncclWindow_t w, int peer) { return static_cast<const float*>(ncclGetLsaPointer(w, 0, peer)); }

__global__ void reduce(ncclDevComm comm, ncclWindow_t x, float* y, int64_t n) {
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n / 4; i += gridDim.x * blockDim.x)
    for (int r = 0; r < comm.nRanks; ++r) reinterpret_cast<float4*>(y + r * n)[i] = reinterpret_cast<const float4*>(of(x, r))[i];
  if (blockIdx.x == 0 && threadIdx.x < n % 4)
    for (int r = 0; r < comm.nRanks; ++r) y[r * n + n - 1 - threadIdx.x] = of(x, r)[n - 1 - threadIdx.x];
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
    reduce<<<ctx.sms, 64, 0, ctx.stream>>>(comm, ctx.tensor("x").window, ctx.tensor("y").as<float>(), ctx.dim("n"));
  }
};
CUCO_KERNEL(Kernel)
