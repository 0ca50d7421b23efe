#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/gemm_sum.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 176, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 0, /* of */ 0, 1, 2);  // 0: whichever suits the size
CUCO_KNOB(band, 8, /* of */ 2, 4, 8, 16);
CUCO_KNOB(chain, 3, /* of */ 1, 2, 3);  // peers that add to one part of the inbox; beyond 1 it needs NVLink's atomics

using cuco_ray::bf16;
using Gemm = cuco_ray::Gemm<128, cluster>;
using Sum = cuco_ray::GemmSum<Gemm, Directive>;

__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_scatter(const __grid_constant__ Gemm gemm, const __grid_constant__ Sum sum, bf16* y) {
  sum.reduce_scatter(gemm, y);
}

__global__ void __launch_bounds__(1024, 1) track_amax(const cuco_ray::Bf16x8* x, int64_t pieces, unsigned* amax) {
  float most = 0;
  for (int64_t i = threadIdx.x; i < pieces; i += blockDim.x) {
    const cuco_ray::Bf16x8 values = x[i];
#pragma unroll
    for (int j = 0; j < 8; ++j) most = fmaxf(most, fabsf(values[j]));
  }
  for (int distance = 16; distance > 0; distance /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, distance));
  if (threadIdx.x % 32 == 0) atomicMax(amax, __float_as_uint(most));
}

struct Kernel {
  Sum sum;
  cuco_ray::Tensor amax;

  explicit Kernel(cuco_ray::Context& ctx)
      : sum(ctx, ctx.dim("tokens"), ctx.dim("hidden"), {.chain = chain}), amax(ctx.scratch(sizeof(unsigned))) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t tokens = ctx.dim("tokens"), hidden = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    const Gemm gemm(ctx, {.a = ctx.tensor("x").as<bf16>(), .b = ctx.tensor("w").as<bf16>(), .m = tokens, .n = hidden, .k = k,
                          .shares = ctx.ranks},
                    {.tile_n = tile_n, .band = band, .split = true});
    if (ctx.rank == 0)
      track_amax<<<1, 1024, 0, ctx.stream>>>(ctx.tensor("x").as<cuco_ray::Bf16x8>(), tokens * k / 8, amax.as<unsigned>());
    gemm.launch(multiply_and_scatter, ctx.stream, sum, ctx.tensor("y").as<bf16>());
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
