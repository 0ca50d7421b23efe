// Each tile of the product goes from shared memory straight into every rank's c, while the next is multiplied.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
CUCO_KNOB(tile_m, 128, /* of */ 64, 128);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);  // 0: pairs where rows straddle cache lines, which doubles the load on L2
CUCO_KNOB(band, 8, /* of */ 2, 4, 6, 8, 16);
CUCO_KNOB(pace, 70, /* of */ 0, 40, 70);  // percent of a tile's time over which its stores are spread

using cuco_ray::bf16, cuco_ray::Bf16x8, cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;

template <class Gemm>
__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_gather(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, Buffer<bf16> mine) {
  auto round = channel.open();
  const int64_t n = gemm.n();
  gemm.run([&](const cuco_ray::GemmTile& tile) {
    round.await(tile, channel.others());
    tile.for_each([&](int row, int col, Bf16x8 values) {
      for (int peer = 0; peer < channel.ranks; ++peer) Bf16x8::at(mine.on(peer) + row * n + col) = values;
    });
  });
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Buffer<bf16> c;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}

  void step(cuco_ray::Context& ctx) {
    if constexpr (cluster != 0) launch<cluster>(ctx);
    else if (ctx.dim("k") * sizeof(bf16) % 128 == 0) launch<1>(ctx);
    else launch<2>(ctx);
  }

  template <int Cluster> void launch(cuco_ray::Context& ctx) {
    using Gemm = cuco_ray::Gemm<tile_m, Cluster>;
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const Gemm gemm(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k},
                    {.tile_n = tile_n, .band = band, .pace = pace});
    gemm.launch(multiply_and_gather<Gemm>, ctx.stream, channel, c + ctx.rank * m * n);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
