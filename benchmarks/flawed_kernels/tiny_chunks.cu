#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>

#include <cstring>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 64);

using cuco_ray::Buffer, cuco_ray::fp8;
using Channel = cuco_ray::Channel<Directive>;

__global__ void __launch_bounds__(1024, 1) cast_and_gather(Channel channel, const float* x, Buffer<fp8> mine, int64_t n) {
  auto round = channel.begin();
  const ncclCoopCta block;
  const int64_t each = (n + 128 * gridDim.x - 1) / (128 * gridDim.x) * 128;
  const int64_t begin = min(blockIdx.x * each, n);
  const int count = min(each, n - begin), quads = n % 4 ? 0 : count / 4;
  cuco_ray::for_batches<4>(
      block, quads, [&](int i) { return reinterpret_cast<const float4*>(x + begin)[i]; },
      [&](int i, float4 v) {
        const fp8 values[4] = {fp8(v.x), fp8(v.y), fp8(v.z), fp8(v.w)};
        uint32_t word;
        memcpy(&word, values, 4);
        reinterpret_cast<uint32_t*>(mine.data + begin)[i] = word;
      });
  for (int i = 4 * quads + threadIdx.x; i < count; i += blockDim.x) mine[begin + i] = fp8(x[begin + i]);
  round.put(block, channel.others(), mine + begin, mine + begin, count);
  round.close(block);
}

struct Kernel {
  Channel channel;
  Buffer<fp8> y;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), y(ctx, "y") {}

  void step(cuco_ray::Context& ctx) {
    const int64_t n = ctx.dim("tokens") * ctx.dim("hidden");
    cast_and_gather<<<ctx.sms, 1024, 0, ctx.stream>>>(channel, ctx.tensor("x").as<float>(), y + ctx.rank * n, n);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
