// Each row of tiles is put to the rank that owns it, whose own epilogue adds it in and puts the sum to all.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/gemm_sum.cuh>

CUCO_DIRECTIVE(gin, warp, fused, peer, 262144);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);  // 0: whichever suits the size
CUCO_KNOB(band, 4, /* of */ 1, 2, 4, 8);
CUCO_KNOB(laps, 2, /* of */ 1, 2, 4);  // times that the product goes round the owners

using cuco_ray::bf16, cuco_ray::Buffer;
using Gemm = cuco_ray::Gemm<128, cluster>;
using Sum = cuco_ray::GemmSum<Gemm, Directive>;

__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_sum(const __grid_constant__ Gemm gemm, const __grid_constant__ Sum sum, Buffer<bf16> y) {
  sum.all_reduce(gemm, y);
}

struct Kernel {
  Sum sum;
  Buffer<bf16> y;

  explicit Kernel(cuco_ray::Context& ctx) : sum(ctx, ctx.dim("tokens"), ctx.dim("hidden"), {laps}), y(ctx, "y") {}

  void step(cuco_ray::Context& ctx) {
    const int64_t tokens = ctx.dim("tokens"), hidden = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    const Gemm gemm(ctx, {ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), tokens, hidden, k},
                    {.tile_n = tile_n, .band = band, .split = true});
    gemm.launch(multiply_and_sum, ctx.stream, sum, y);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
