// A kernel that does nothing but the first `stage` of these: leave, await the peers, store and close, signal and wait.
#include <cuco_ray/channel.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 16384);
using namespace cuco_ray;

__global__ void shake(Channel<Directive> channel, Buffer<float> y, int stage) {
  auto round = channel.begin();
  const ncclCoopCta block;
  if (stage > 0) round.await(block, channel.others());
  if (stage < 2) return round.leave(block);
  y.on((channel.rank + 1) % channel.ranks)[blockIdx.x * blockDim.x + threadIdx.x] = 1;
  if (stage > 2) round.signal(block, channel.others(), blockIdx.x), round.wait(block, channel.others(), blockIdx.x);
  round.close(block);
}

struct Kernel {
  Channel<Directive> channel;
  Buffer<float> y;

  explicit Kernel(Context& ctx) : channel(ctx, ctx.sms), y(Buffer<float>::scratch(ctx, 256 * ctx.sms)) {}

  void step(Context& ctx) { shake<<<ctx.sms, 256, 0, ctx.stream>>>(channel, y, ctx.dim("stage")); }
};
CUCO_KERNEL(Kernel)
