#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);

using cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;
using Floats = cuco_ray::Vector16<float>;

__global__ void __launch_bounds__(1024, 1) scale_and_gather(Channel channel, const float* x, Buffer<float> mine, int64_t n) {
  auto round = channel.begin();
  const ncclCoopCta block;
  const int64_t each = (n + 32 * gridDim.x - 1) / (32 * gridDim.x) * 32;
  const int64_t begin = min(blockIdx.x * each, n);
  const int count = min(each, n - begin), vectors = n % 4 ? 0 : count / 4;
  round.await(block, channel.others());
  cuco_ray::for_batches<4>(
      block, vectors, [&](int i) { return Floats::at(x + begin + 4 * i); },
      [&](int i, Floats values) {
        const Floats scaled = Floats::of([&](int j) { return 2 * values[j] + 1; });
        for (int rank : channel.all()) Floats::at(mine.on(rank) + begin + 4 * i) = scaled;
      });
  for (int i = 4 * vectors + threadIdx.x; i < count; i += blockDim.x)
    for (int rank : channel.all()) mine.on(rank)[begin + i] = 2 * x[begin + i] + 1;
  round.put(block, channel.others(), mine + begin, mine + begin, count);
  round.close(block);
}

struct Kernel {
  Channel channel;
  Buffer<float> y;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), y(ctx, "y") {}

  void step(cuco_ray::Context& ctx) {
    const int64_t n = ctx.dim("n");
    scale_and_gather<<<ctx.sms, 1024, 0, ctx.stream>>>(channel, ctx.tensor("x").as<float>(), y + ctx.rank * n, n);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
