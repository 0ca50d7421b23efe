// GEMM + AllGather as its seed does it, built up in stages: 0 the product alone, 1 with the handshakes, 2 with every
// store but to rows that stay in L2, 3 all of it.
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
using namespace cuco_ray;
using Product = Gemm<128, 0>;

__global__ void __launch_bounds__(Product::threads, 1)
gather(const __grid_constant__ Product gemm, const __grid_constant__ Channel<Directive> channel, Buffer<bf16> mine, int stage) {
  auto round = channel.begin();
  const int64_t n = gemm.n();
  gemm.run([&](const GemmTile& tile) {
    if (stage > 0) round.await(tile, channel.others());
    if (stage < 2) return tile.store(mine.data, n);
    const int rows = stage == 2 ? 127 : -1;
    tile.scatter(channel.ranks, [&](int row, int peer) { return mine.on(peer) + (row & rows) * n; }, CachePolicy::streaming);
  });
  if (stage > 0) round.close(ncclCoopCta());
  else round.leave(ncclCoopCta());
}

struct Kernel {
  Channel<Directive> channel;
  Buffer<bf16> c;

  explicit Kernel(Context& ctx) : channel(ctx), c(ctx, "c") {}

  void step(Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    Product(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k}, {.pace = 70, .split = true})
        .launch(gather, ctx.stream, channel, c + ctx.rank * m * n, int(ctx.dim("stage")));
  }
};
CUCO_KERNEL(Kernel)
