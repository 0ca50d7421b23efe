#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
// Each finished tile goes from the GEMM's epilogue straight to its place in every rank's c.
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, warp, fused, peer, 16384);
CUCO_KNOB(tile_width, 0, 0, 128, 160, 192, 208, 224, 256);
CUCO_KNOB(cluster_blocks, 1, 1, 2);
CUCO_KNOB(band_rows, 8, 1, 2, 4, 8, 16);
CUCO_KNOB(pace_percent, 70, 0, 30, 50, 70);
CUCO_KNOB(single_pass, 1, 0, 1);

using cuco_ray::bf16;
using Channel = cuco_ray::Channel<Directive>;
using TunedGemm = cuco_ray::Gemm<128, cluster_blocks>;
using PlainGemm = cuco_ray::Gemm<128, 1>;

// Pair: there are exactly two ranks.
template <class Gemm, bool Pair>
__global__ void __launch_bounds__(Gemm::threads, 1)
gather_product(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, cuco_ray::Buffer<bf16> c) {
  auto round = channel.open();
  gemm.run([&](const cuco_ray::GemmTile& tile) {
    const int64_t n = gemm.n();
    const int64_t offset = static_cast<int64_t>(channel.rank) * gemm.m() * n;
    bf16* mine = c.data + offset;
    if constexpr (Pair && single_pass != 0) {
      const int peer = channel.rank ^ 1;
      round.await(tile, peer);  // free after the first time
      bf16* theirs = c.on(peer) + offset;
      // A slice has at most 2^28 elements, so places within it fit in 32 bits.
      const unsigned stride = static_cast<unsigned>(n);
      tile.for_each([&](int row, int col, cuco_ray::Bf16x8 value) {
        const unsigned place = static_cast<unsigned>(row) * stride + static_cast<unsigned>(col);
        bf16* here = mine + place;
        bf16* there = theirs + place;
        // Global stores cannot alias the tile in shared memory.
        __builtin_assume(__isGlobal(here));
        __builtin_assume(__isGlobal(there));
        cuco_ray::Bf16x8::at(here) = value;
        cuco_ray::Bf16x8::at(there) = value;
      });
    } else {
      tile.store(mine, n);
      round.await(tile, channel.others());
      for (int peer : channel.others()) tile.store(c.on(peer) + offset, n);
    }
  });
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  cuco_ray::Buffer<bf16> c;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}

  template <class Gemm, bool Pair>
  void enqueue(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const bf16* a = ctx.tensor("a").as<bf16>();
    const bf16* b = ctx.tensor("b").as<bf16>();
    // The pace applies to each pass, so the passes share it.
    const int passes = (Pair && single_pass != 0) ? 1 : static_cast<int>(ctx.ranks);
    const int pace = pace_percent / passes;
    const Gemm gemm(ctx, {a, b, m, n, k}, {.tile_n = tile_width, .stages = 0, .band = band_rows, .pace = pace});
    gemm.launch(gather_product<Gemm, Pair>, ctx.stream, channel, c);
  }

  void step(cuco_ray::Context& ctx) {
    if (ctx.ranks == 2 && ctx.sms >= cluster_blocks) {
      enqueue<TunedGemm, true>(ctx);
    } else {
      enqueue<PlainGemm, false>(ctx);
    }
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
