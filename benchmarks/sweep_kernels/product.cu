// c = a times b by gemm.cuh, with no transfer. IN, LAYOUT and OUT give the format.
#include <cuco_ray/gemm.cuh>
#include <cuco_ray/kernel.cuh>

#ifndef TILE_M
#define TILE_M 128
#endif
#ifndef CLUSTER
#define CLUSTER 0
#endif
#ifndef PATH
#define PATH best
#endif

using namespace cuco_ray;
using Product = GemmOf<IN, GemmLayout::LAYOUT, OUT, TILE_M, CLUSTER, GemmPath::PATH>;

__global__ void __launch_bounds__(Product::threads, 1) multiply(const __grid_constant__ Product gemm, OUT* c, GemmScales scales) {
  const auto store = [&](const Product::Tile& tile) { tile.store(c, gemm.n()); };
#if SCALES == 0
  gemm.run(store);
#elif SCALES == 1
  gemm.with([scale = scales(0, 0, 1)](int, int, float sum) { return sum * scale; }).run(store);
#else
  gemm.with(GemmScales{scales.a, scales.b, 1, 1}).run(store);
#endif
}

struct Kernel {
  explicit Kernel(Context&) {}

  void step(Context& ctx) {
    const Product gemm(ctx, {ctx.tensor("a").as<IN>(), ctx.tensor("b").as<IN>(), ctx.dim("m"), ctx.dim("n"), ctx.dim("k")},
                       {.tile_n = int(ctx.dim("tile_n")), .band = ctx.dim("band") ? int(ctx.dim("band")) : 8, .pace = int(ctx.dim("pace")), .split = !ctx.dim("whole")});
    gemm.launch(multiply, ctx.stream, ctx.tensor("c").as<OUT>(), GemmScales{ctx.tensor("a_scales").as<float>(), ctx.tensor("b_scales").as<float>()});
  }
};
CUCO_KERNEL(Kernel)
