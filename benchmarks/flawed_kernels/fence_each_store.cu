#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
CUCO_KNOB(tile_m, 128, /* of */ 64, 128);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);  // 0: whichever suits the size
CUCO_KNOB(band, 8, /* of */ 2, 4, 6, 8, 16);

using cuco_ray::bf16, cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<tile_m, cluster>;

__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_gather(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, Buffer<bf16> mine) {
  auto round = channel.begin();
  const int64_t n = gemm.n();
  gemm.run([&](const cuco_ray::GemmTile& tile) {
    round.await(tile, channel.others());
    tile.for_each([&](int row, int col, cuco_ray::Bf16x8 values) {
      for (int peer : channel.all()) {
        cuco_ray::store_vector(&cuco_ray::Bf16x8::at(mine.on(peer) + row * n + col), values, cuco_ray::CachePolicy::streaming);
        __threadfence_system();
      }
    });
  });
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Buffer<bf16> c;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const Gemm gemm(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k},
                    {.tile_n = tile_n, .band = band, .split = true});
    gemm.launch(multiply_and_gather, ctx.stream, channel, c + ctx.rank * m * n);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
