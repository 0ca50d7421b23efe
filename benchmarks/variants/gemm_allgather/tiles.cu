// The seeds' tile loop with no peers and the default tuning, for timing only.
#include <cuco_ray/gemm.cuh>
#include <cuco_ray/kernel.cuh>

using cuco_ray::bf16;
using Gemm = cuco_ray::Gemm<>;

__global__ void __launch_bounds__(Gemm::threads, 1) product(const __grid_constant__ Gemm gemm, bf16* c) {
  gemm.run([&](const cuco_ray::GemmTile& tile) { tile.store(c, gemm.n()); });
}

struct Kernel {
  explicit Kernel(cuco_ray::Context&) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    bf16* mine = ctx.tensor("c").as<bf16>() + ctx.rank * m * n;
    Gemm(ctx, {ctx.tensor("a").as<bf16>(), ctx.tensor("b").as<bf16>(), m, n, k}).launch(product, ctx.stream, mine);
  }
};
CUCO_KERNEL(Kernel)
