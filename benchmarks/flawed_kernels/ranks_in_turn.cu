#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);

using cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;

__global__ void __launch_bounds__(1024, 1) clip_and_average(Channel channel, float* gradient, Buffer<float> sums, int64_t n) {
  auto round = channel.begin();
  const ncclCoopCta block;
  const int rank = channel.rank, last = channel.ranks - 1, slot = blockIdx.x;
  const int64_t each = (n + 32 * gridDim.x - 1) / (32 * gridDim.x) * 32;
  const int64_t begin = min(blockIdx.x * each, n);
  const int count = min(each, n - begin);
  float* mine = gradient + begin;
  const Buffer<float> part = sums + begin;
  const auto add = [&](int i) { return (rank ? part[i] : 0.0f) + fminf(fmaxf(mine[i], -1.0f), 1.0f); };

  round.await(block, channel.others());
  if (rank > 0) round.wait(block, rank - 1, slot);
  if (rank < last) {
    cuco_ray::for_batches<16>(block, count, add, [&](int i, float sum) { part.on(rank + 1)[i] = sum; });
    round.signal(block, rank + 1, slot);
    round.wait(block, last, slot);
    cuco_ray::copy(block, mine, part.data, count);
  } else {
    const float scale = 1.0f / channel.ranks;
    cuco_ray::for_batches<16>(block, count, add, [&](int i, float sum) {
      mine[i] = sum * scale;
      for (int peer : channel.others()) part.on(peer)[i] = sum * scale;
    });
    round.signal(block, channel.others(), slot);
  }
  round.leave(block);
}

struct Kernel {
  Channel channel;
  Buffer<float> sums;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx, ctx.sms), sums(Buffer<float>::scratch(ctx, ctx.dim("n"))) {}

  void step(cuco_ray::Context& ctx) {
    clip_and_average<<<ctx.sms, 1024, 0, ctx.stream>>>(channel, ctx.tensor("gradient").as<float>(), sums, ctx.dim("n"));
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
