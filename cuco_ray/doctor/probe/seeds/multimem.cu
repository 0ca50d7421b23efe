// Each rank stages its product among zeros. The switch sums the stages, and hands every rank the result.
#include "product.cuh"

#include <cuco_ray/channel.cuh>
#include <cuco_ray/multimem.cuh>

CUCO_DIRECTIVE(lsa, thread, after, peer, 16384);
using Channel = cuco_ray::Channel<Directive>;
using Values = cuco_ray::Buffer<__nv_bfloat16>;

__global__ void multiply(Product p, Values staged) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.m * p.n; i += gridDim.x * blockDim.x) staged[i] = p.at(i);
}

__global__ void sum_and_store(Channel channel, cuco_ray::Multimem multimem, Values staged, Values mine, int count) {
  auto round = channel.begin();
  round.await(ncclCoopCta(), channel.all());
  for (int i = 8 * threadIdx.x; i < count; i += 8 * blockDim.x) multimem.store(mine + i, multimem.sum(staged + i));
  round.close(ncclCoopCta());
}

struct Kernel {
  cuco_ray::Multimem multimem;
  Channel channel;
  Values c, stage;

  explicit Kernel(cuco_ray::Context& ctx)
      : multimem(ctx), channel(ctx), c(ctx, "c"), stage(ctx, ctx.scratch(ctx.tensor("c").bytes)) {}

  void step(cuco_ray::Context& ctx) {
    const Product p(ctx);
    const int count = p.m * p.n, first = ctx.rank * count;
    multiply<<<ctx.sms, 128, 0, ctx.stream>>>(p, stage + first);
    sum_and_store<<<1, 128, 0, ctx.stream>>>(channel, multimem, stage + first, c + first, count);
  }
};
CUCO_KERNEL(Kernel)
