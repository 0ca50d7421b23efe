#include <cuco_ray/gemm.cuh>
#include <cuco_ray/kernel.cuh>

CUCO_KNOB(tile_m, 128, /* of */ 64, 128);
CUCO_KNOB(tile_n, 0, /* of */ 0, 32, 208, 256);
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);
CUCO_KNOB(portable, 0, /* of */ 0, 1);

using namespace cuco_ray;
constexpr GemmPath path = portable ? GemmPath::portable : GemmPath::best;
using Scaled = GemmOf<fp8, GemmLayout::nt, bf16, tile_m, cluster, path>;
using Biased = GemmOf<fp16, GemmLayout::nn, fp16, tile_m, cluster, path>;
using Summed = GemmOf<bf16, GemmLayout::tn, float, tile_m, cluster, path>;

__global__ void __launch_bounds__(Scaled::threads, 1) scale(const __grid_constant__ Scaled gemm, GemmScales scales, bf16* c) {
  gemm.with(scales).run([&](const Scaled::Tile& tile) { tile.store(c, gemm.n(), CachePolicy::streaming); });
}

// The second copy is upside down.
__global__ void __launch_bounds__(Biased::threads, 1) add_bias(const __grid_constant__ Biased gemm, const float* bias, fp16* c) {
  gemm.with([&](int, int col, float sum) { return fmaxf(sum + bias[col], 0); }).run([&](const Biased::Tile& tile) {
    tile.scatter(2, [&](int row, int copy) { return c + int64_t(copy ? 2 * gemm.m() - 1 - row : row) * gemm.n(); });
  });
}

__global__ void __launch_bounds__(Summed::threads, 1) accumulate(const __grid_constant__ Summed gemm, float* c) {
  gemm.run([&](const Summed::Tile& tile) { tile.add(c, gemm.n()); });
}

struct Kernel {
  explicit Kernel(Context&) {}

  void step(Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const GemmTuning tuning{.tile_n = tile_n, .band = 3, .pace = 40, .split = true};
    const float* b_scales = ctx.tensor("b_scales").as<float>();
    Scaled(ctx, {ctx.tensor("a8").as<fp8>(), ctx.tensor("b8").as<fp8>(), m, n, k}, tuning)
        .launch(scale, ctx.stream, GemmScales{ctx.tensor("a_scales").as<float>(), b_scales, 1, 1}, ctx.tensor("scaled").as<bf16>());
    const fp16* halves = ctx.tensor("a16").as<fp16>();
    Biased(ctx, {.b = ctx.tensor("b16").as<fp16>(), .m = m, .n = n, .k = k, .shares = 2, .sources = {halves + m / 2 * k, halves}}, tuning)
        .launch(add_bias, ctx.stream, b_scales, ctx.tensor("biased").as<fp16>());
    Summed(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k - 3}, tuning)
        .launch(accumulate, ctx.stream, ctx.tensor("total").as<float>());
  }
};
CUCO_KERNEL(Kernel)
