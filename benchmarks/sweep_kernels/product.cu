// c = a times b by gemm.cuh, with no transfer. IN, LAYOUT and OUT give the format. SCALES is 1 by tensor, 2 by row.
#include <cuco_ray/gemm.cuh>
#include <cuco_ray/kernel.cuh>

using namespace cuco_ray;
using Product = GemmOf<IN, GemmLayout::LAYOUT, OUT>;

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
                       {.split = true});
    gemm.launch(multiply, ctx.stream, ctx.tensor("c").as<OUT>(), GemmScales{ctx.tensor("a_scales").as<float>(), ctx.tensor("b_scales").as<float>()});
  }
};
CUCO_KERNEL(Kernel)
