// The product starts on the rank's own tokens, while its spare warps put them to the peers, round the ring.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/gemm_gather.cuh>

CUCO_DIRECTIVE(gin, cta, fused, peer, 262144);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);  // 0: whichever suits the size
CUCO_KNOB(band, 8, /* of */ 2, 4, 8, 16);
CUCO_KNOB(pace, 0, /* of */ 0, 40, 70);  // percent of a tile's time over which its stores are spread

using cuco_ray::bf16;
using Gemm = cuco_ray::Gemm<128, cluster>;
using Gather = cuco_ray::GemmGather<Gemm, Directive>;

__global__ void __launch_bounds__(Gemm::threads, 1)
gather_and_multiply(const __grid_constant__ Gemm gemm, const __grid_constant__ Gather gather, const bf16* x, bf16* y) {
  gather.run(gemm, x, [&](const cuco_ray::GemmTile& tile) { tile.store(y, gemm.n()); });
}

struct Kernel {
  Gather gather;

  explicit Kernel(cuco_ray::Context& ctx) : gather(ctx, ctx.dim("tokens") / ctx.ranks, ctx.dim("hidden")) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t rows = ctx.dim("tokens") / ctx.ranks, n = ctx.dim("features") / ctx.ranks;
    const bf16* x = ctx.tensor("x").as<bf16>();
    const Gemm gemm(ctx, gather.problem(x, ctx.tensor("w").as<bf16>(), rows, n, ctx.dim("hidden")),
                    {.tile_n = tile_n, .band = band, .pace = pace, .split = true});
    gemm.launch(gather_and_multiply, ctx.stream, gather, x, ctx.tensor("y").as<bf16>());
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
