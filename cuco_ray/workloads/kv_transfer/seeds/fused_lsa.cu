// Each tile of keys and values goes from shared memory straight into the decode rank's kv, and is never staged.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
CUCO_KNOB(tile_m, 128, /* of */ 64, 128);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 1, /* of */ 1, 2);
CUCO_KNOB(band, 8, /* of */ 2, 4, 6, 8, 16);
CUCO_KNOB(pace, 70, /* of */ 0, 40, 70);  // percent of a tile's time over which its stores are spread

using cuco_ray::bf16, cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<tile_m, cluster>;
constexpr int prefill = 0, decode = 1;

__global__ void __launch_bounds__(Gemm::threads, 1)
project_and_send(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, Buffer<bf16> kv) {
  auto round = channel.begin();
  gemm.run([&](const cuco_ray::GemmTile& tile) {
    round.await(tile, decode);
    tile.store(kv.on(decode), gemm.n());
  });
  round.close(ncclCoopCta(), cuco_ray::Ranks());  // nobody sends to the prefill rank
}

struct Kernel {
  Channel channel;
  Buffer<bf16> kv;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), kv(ctx, "kv") {}

  void step(cuco_ray::Context& ctx) {
    if (ctx.has_role("decode")) return channel.close(ctx.stream, prefill);
    const int64_t tokens = ctx.dim("tokens"), n = 2 * ctx.dim("width"), hidden = ctx.dim("hidden");
    const Gemm gemm(ctx, {ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), tokens, n, hidden},
                    {.tile_n = tile_n, .band = band, .pace = pace, .split = true});
    gemm.launch(project_and_send, ctx.stream, channel, kv);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
