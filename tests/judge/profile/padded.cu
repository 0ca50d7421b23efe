// scale_allgather beside a tiled product, which sends at least a whole tile however few values there are.
#include <cuco_ray/gemm_ptx.cuh>

#include "scale.cuh"

__global__ void padded(Step s) {
  float sums[4] = {};
  const uint32_t zeros[4] = {};
  cuco_ray::ptx::mma<cuco_ray::bf16>(sums, zeros, 0, 0);
  s.barrier();
  for (int64_t sent = 0; sent < max(s.n, int64_t(1) << 18); sent += s.n) {
    s.push_all();
    __syncthreads();
  }
  s.barrier();
}

struct Kernel {
  Step s;
  explicit Kernel(Context& ctx) : s(ctx) {}
  void step(Context& ctx) { padded<<<ctx.sms, 256, 0, ctx.stream>>>(s); }
};
CUCO_KERNEL(Kernel)
