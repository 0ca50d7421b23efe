// `doctor` judges it once for each backend.
#include "product.cuh"

#include <cuco_ray/channel.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 16384);
using Channel = cuco_ray::Channel<Directive>;
using Values = cuco_ray::Buffer<__nv_bfloat16>;

__global__ void multiply_and_put(Channel channel, Product p, Values mine) {
  auto round = channel.begin();
  const int first = p.m * blockIdx.x / gridDim.x * p.n, end = p.m * (blockIdx.x + 1) / gridDim.x * p.n;
  for (int i = first + threadIdx.x; i < end; i += blockDim.x) mine[i] = p.at(i);
  round.put(ncclCoopCta(), channel.others(), mine + first, mine + first, end - first);
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Values c;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}

  void step(cuco_ray::Context& ctx) {
    const Product p(ctx);
    multiply_and_put<<<std::min(ctx.sms, 4), 128, 0, ctx.stream>>>(channel, p, c + ctx.rank * p.m * p.n);
  }
};
CUCO_KERNEL(Kernel)
