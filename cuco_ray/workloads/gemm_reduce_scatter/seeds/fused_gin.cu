// A rank multiplies its peers' rows first, and the block that finishes a row of tiles puts it to the owner's inbox.
// Its own rows come last: by then the peers' rows have arrived, and the epilogue adds them in.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/gemm_sum.cuh>

CUCO_DIRECTIVE(gin, warp, fused, peer, 262144);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);  // 0: whichever suits the size
CUCO_KNOB(band, 4, /* of */ 1, 2, 4, 8);

using cuco_ray::bf16;
using Gemm = cuco_ray::Gemm<128, cluster>;
using Sum = cuco_ray::GemmSum<Gemm, Directive>;

__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_scatter(const __grid_constant__ Gemm gemm, const __grid_constant__ Sum sum, bf16* y) {
  sum.reduce_scatter(gemm, y);
}

struct Kernel {
  Sum sum;

  explicit Kernel(cuco_ray::Context& ctx) : sum(ctx, ctx.dim("tokens"), ctx.dim("hidden")) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t tokens = ctx.dim("tokens"), hidden = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    const Gemm gemm(ctx, {.a = ctx.tensor("x").as<bf16>(), .b = ctx.tensor("w").as<bf16>(), .m = tokens, .n = hidden, .k = k,
                          .shares = ctx.ranks},
                    {.tile_n = tile_n, .band = band, .split = true});
    gemm.launch(multiply_and_scatter, ctx.stream, sum, ctx.tensor("y").as<bf16>());
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
