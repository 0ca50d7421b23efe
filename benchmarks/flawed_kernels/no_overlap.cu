#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, after, peer, 65536);

using cuco_ray::bf16, cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<128, 0>;

__global__ void __launch_bounds__(Gemm::threads, 1) multiply(const __grid_constant__ Gemm gemm, bf16* mine) {
  gemm.run([&](const cuco_ray::GemmTile& tile) { tile.store(mine, gemm.n()); });
}

__global__ void __launch_bounds__(1024, 1) gather(Channel channel, Buffer<uint4> mine, int64_t words) {
  auto round = channel.begin();
  const int64_t each = (words + 8 * gridDim.x - 1) / (8 * gridDim.x) * 8;
  const int64_t begin = min(blockIdx.x * each, words);
  round.put(ncclCoopCta(), channel.others(), mine + begin, mine + begin, min(each, words - begin));
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Buffer<bf16> c;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const Buffer<bf16> mine = c + ctx.rank * m * n;
    const Gemm gemm(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k}, {.split = true});
    gemm.launch(multiply, ctx.stream, mine.data);
    gather<<<ctx.sms, 1024, 0, ctx.stream>>>(channel, mine.as<uint4>(), m * n / 8);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
