// Every rank multiplies a by b transposed, and all ranks gather the products.
#include <cuco_ray/kernel.cuh>
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, after, peer, 65536);
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<128, 0>;
using cuco_ray::bf16, cuco_ray::Buffer;

__global__ void __launch_bounds__(Gemm::threads, 1) multiply(const __grid_constant__ Gemm gemm, bf16* mine) {
  gemm.run([&](const cuco_ray::GemmTile& tile) { tile.store(mine, gemm.n()); });
}

__global__ void __launch_bounds__(512) gather(Channel channel, Buffer<bf16> c, int64_t count) {
  auto round = channel.begin();
  const int64_t begin = count / 8 * blockIdx.x / gridDim.x * 8, end = count / 8 * (blockIdx.x + 1) / gridDim.x * 8;
  for (int hop = 1; hop < channel.ranks; ++hop) {
    const int peer = (channel.rank + hop) % channel.ranks;
    const auto part = c + (peer * count + begin);
    round.get(ncclCoopCta(), peer, part.data, part, end - begin);
  }
  round.done_reading(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Buffer<bf16> c;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const bf16 *a = ctx.tensor("a").as<bf16>(), *b = ctx.tensor("b").as<bf16>();
    const Gemm gemm(ctx, {a, b, m, n, k}, {.band = 8, .split = true});
    gemm.launch(multiply, ctx.stream, c.data + ctx.rank * m * n);
    gather<<<ctx.sms, 512, 0, ctx.stream>>>(channel, c, m * n);
  }
};
CUCO_KERNEL(Kernel)
