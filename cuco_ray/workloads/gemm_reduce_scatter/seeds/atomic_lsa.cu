// Each tile is added straight into its owner's y by atomics, so the epilogue never waits for a load. Every addition
// rounds to bfloat16, as a ring's hops do. Beyond two ranks their order varies, and with it the last bits of y.
// Beyond four the roundings add up to too much, so there the owner sums an inbox.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <optional>

#include <cuco_ray/gemm_sum.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);  // 0: whichever suits the size
CUCO_KNOB(band, 8, /* of */ 4, 8, 16);
CUCO_KNOB(pace, 0, /* of */ 0, 40, 70);  // percent of a tile's time over which its stores are spread
CUCO_KNOB(zero_first, 0, /* of */ 0, 1);  // 1 pays for a memset of y, in place of a signal for each of the owner's tiles

using cuco_ray::bf16, cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<128, cluster>;
using Sum = cuco_ray::GemmSum<Gemm, Directive>;

// A rank's own rows come first, so they are in place long before its peers add theirs.
__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_add(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, Buffer<bf16> y, int share) {
  auto round = channel.begin();
  const int64_t n = gemm.n();
  const auto owner_of = [&](int group) { return (channel.rank + group) % channel.ranks; };
  const auto rows_of = [&](int group) { return gemm.share(owner_of(group)); };
  gemm.run(channel.ranks, rows_of, [](const cuco_ray::GemmPlace&) {}, [&](const cuco_ray::GemmTile& tile) {
    const int owner = owner_of(tile.group);
    bf16* const all_rows = y.on(owner) - owner * share * n;
    if (zero_first) {
      round.await(tile, channel.others());
      tile.add(all_rows, n);
    } else if (owner == channel.rank) {
      tile.store(all_rows, n);
      round.signal(tile, channel.others(), tile.index);
    } else {
      round.wait(tile, owner, tile.index);
      tile.add(all_rows, n);
    }
  });
  round.close(ncclCoopCta());
}

__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_sum(const __grid_constant__ Gemm gemm, const __grid_constant__ Sum sum, bf16* y) {
  sum.reduce_scatter(gemm, y);
}

struct Kernel {
  Channel channel;
  Buffer<bf16> y;
  std::optional<Sum> sum;

  explicit Kernel(cuco_ray::Context& ctx)
      : channel(ctx, Gemm::max_tiles(ctx.dim("tokens") / ctx.ranks, ctx.dim("hidden"))), y(ctx, "y") {
    if (ctx.ranks > 4) sum.emplace(ctx, ctx.dim("tokens"), ctx.dim("hidden"), cuco_ray::GemmSumTuning{.chain = 3});
  }

  void step(cuco_ray::Context& ctx) {
    const int64_t tokens = ctx.dim("tokens"), hidden = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    const Gemm gemm(ctx, {ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), tokens, hidden, k, 1, ctx.ranks},
                    {.tile_n = tile_n, .band = band, .pace = pace, .split = true});
    if (sum) return gemm.launch(multiply_and_sum, ctx.stream, *sum, y.data);
    if (zero_first) cudaMemsetAsync(y.data, 0, ctx.tensor("y").bytes, ctx.stream);
    gemm.launch(multiply_and_add, ctx.stream, channel, y, int(tokens / ctx.ranks));
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
