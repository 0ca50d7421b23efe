#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <stdexcept>

constexpr int threads = 1024;

template <int Ranks> __global__ void __launch_bounds__(threads, 1) square_and_sum(ncclDevComm comm, ncclWindow_t x, float* y, int64_t n) {
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  const float* rows[Ranks];
#pragma unroll
  for (int peer = 0; peer < Ranks; ++peer) rows[peer] = static_cast<const float*>(ncclGetLsaPointer(x, 0, peer)) + comm.rank * n;
  for (int64_t first = 0; first < n; first += gridDim.x * threads) {
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    if (const int64_t i = first + blockIdx.x * threads + threadIdx.x; i < n) {
      float sum = 0;
#pragma unroll
      for (int peer = 0; peer < Ranks; ++peer) {
        const float value = rows[peer][i];
        sum += value * value;
      }
      y[i] = sum;
    }
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  }
}

struct Kernel {
  ncclDevComm comm;

  explicit Kernel(cuco_ray::Context& ctx) {
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.lsaBarrierCount = ctx.sms;
    if (ncclDevCommCreate(ctx.comm, &needs, &comm) != ncclSuccess) throw std::runtime_error("ncclDevCommCreate failed");
  }

  void step(cuco_ray::Context& ctx) {
    const ncclWindow_t x = ctx.tensor("x").window;
    float* y = ctx.tensor("y").as<float>();
    if (ctx.ranks == 2) square_and_sum<2><<<ctx.sms, threads, 0, ctx.stream>>>(comm, x, y, ctx.dim("n"));
    else square_and_sum<4><<<ctx.sms, threads, 0, ctx.stream>>>(comm, x, y, ctx.dim("n"));
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
