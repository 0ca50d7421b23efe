// Uses every hook of gemm.cuh, and runs two products in one kernel.
#include <cuco_ray/gemm.cuh>
#include <cuco_ray/kernel.cuh>

CUCO_KNOB(tile_m, 128, /* of */ 64, 128);
CUCO_KNOB(tile_n, 0, /* of */ 0, 32, 144, 256);
CUCO_KNOB(cluster, 2, /* of */ 1, 2);
CUCO_KNOB(stages, 0, /* of */ 0, 2);
CUCO_KNOB(band, 4, /* of */ 1, 3, 4);
CUCO_KNOB(portable, 0, /* of */ 0, 1);

using namespace cuco_ray;
constexpr GemmPath path = portable ? GemmPath::portable : GemmPath::best;
using Plain = Gemm<tile_m, cluster, Activation::none, path>;
using Gated = Gemm<tile_m, cluster, Activation::swiglu, path>;

__global__ void __launch_bounds__(Plain::threads, 1)
products(const __grid_constant__ Plain first, const __grid_constant__ Gated second, const int* starts, bf16* plain,
         bf16* gated, bf16* last_column, unsigned* counters) {
  const auto group_at = [&](int g) { return GemmGroup{starts[g], starts[g + 1] - starts[g], g}; };
  const auto ready = [](const GemmPlace&) {};
  first.run(3, group_at, ready, [&](const GemmTile& tile) {
    tile.store(plain, first.n());
    if (!tile.completes_rows(counters)) return;
    for (int row = tile.row + tile.thread_rank(); row < tile.row + tile.rows; row += tile.size())
      last_column[row] = plain[(row + 1) * first.n() - 1];
  });
  int slices = 0;
  second.run(3, group_at, ready, [&](const GemmTile& tile) { tile.store(gated, second.n()); },
             [&](const GemmCrew& crew) { return crew.any(++slices < 5); });
}

struct Kernel {
  Tensor counters;

  explicit Kernel(Context& ctx) : counters(ctx.scratch(ctx.dim("m") * sizeof(unsigned))) {}

  void step(Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const auto tensor = [&](const char* name) { return ctx.tensor(name).as<bf16>(); };
    const GemmTuning tuning{.tile_n = tile_n, .stages = stages, .band = band, .split = true};
    const Plain first(ctx, {tensor("a"), tensor("b"), m, 2 * n, k, 3}, tuning);
    const Gated second(ctx, {tensor("a"), tensor("b"), m, n, k, 3}, tuning);
    first.launch(products, ctx.stream, second, ctx.tensor("starts").as<int>(), tensor("plain"), tensor("gated"),
                 tensor("last_column"), counters.as<unsigned>());
  }
};
CUCO_KERNEL(Kernel)
