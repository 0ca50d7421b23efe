// Two hooks of a product share a word, as n % 4 chooses. That is right only if they run in turn, which they do not.
#include <cuco_ray/gemm.cuh>

#include "common.cuh"

using Gemm = cuco_ray::Gemm<>;
enum Shared { nothing, ready_and_background, ready_and_epilogue, background_and_epilogue };

__global__ void __launch_bounds__(Gemm::threads, 1) product(const __grid_constant__ Gemm gemm, Step s) {
  const Shared shared = Shared(s.n % 4);
  unsigned *word = s.flags.as<unsigned>() + blockIdx.x, *copy = s.scratch.as<unsigned>() + blockIdx.x;
  gemm.run(
      1, [&](int) { return cuco_ray::GemmGroup{0, gemm.m()}; },
      [&](const cuco_ray::GemmPlace&) {
        if (shared == ready_and_background || shared == ready_and_epilogue) ++*word;  // in ready
      },
      [&](const cuco_ray::GemmTile& tile) {
        if (shared >= ready_and_epilogue && tile.leader()) *copy = *word;  // in the epilogue
      },
      [&](const cuco_ray::GemmCrew& crew) {
        if (shared % 2 && crew.thread_rank() == crew.size() - 1) ++*word;  // in the background
        return false;
      });
}

struct Kernel : Launches<scale_push> {
  static constexpr int tiles = 3, width = 8;  // of each block
  cuco_ray::bf16* zeros;

  explicit Kernel(Context& ctx) : Launches(ctx), zeros(ctx.scratch(tiles * ctx.sms * 128 * width * 2).as<cuco_ray::bf16>()) {}
  void step(Context& ctx) {
    Gemm(ctx, {zeros, zeros, tiles * ctx.sms * 128, width, width}).launch(product, ctx.stream, s);
    Launches::step(ctx);
  }
};
CUCO_KERNEL(Kernel)
