// A product that reads its peers' tokens in place, once for each 256 of its columns.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);

using cuco_ray::bf16, cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<128, 1>;

__global__ void __launch_bounds__(Gemm::threads, 1)
gather_and_multiply(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, bf16* y) {
  auto round = channel.begin();
  const auto ready = [&](const cuco_ray::GemmPlace& place) {
    if (place.group > 0) round.await(ncclCoopThread(), (channel.rank + place.group) % channel.ranks);
  };
  gemm.run(channel.ranks, [&](int group) { return gemm.share(channel.rank + group); }, ready,
           [&](const cuco_ray::GemmTile& tile) { tile.store(y, gemm.n()); });
  round.done_reading(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Buffer<bf16> x;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), x(ctx, "x") {}

  void step(cuco_ray::Context& ctx) {
    cuco_ray::GemmProblemOf<bf16> problem{x.data, ctx.tensor("w").as<bf16>(), ctx.dim("tokens"), ctx.dim("features") / ctx.ranks,
                                          ctx.dim("hidden"), 1, ctx.ranks};
    for (int rank = 0; rank < ctx.ranks; ++rank) problem.sources[rank] = x.on(rank);
    Gemm(ctx, problem, {.tile_n = 256}).launch(gather_and_multiply, ctx.stream, channel, ctx.tensor("y").as<bf16>());
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
