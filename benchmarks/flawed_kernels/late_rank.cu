// Every rank multiplies a by b transposed, and all ranks gather the products.
#include <cuco_ray/kernel.cuh>
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<128, 0>;
using cuco_ray::bf16, cuco_ray::Buffer;

__global__ void amax(const bf16* values, int64_t count, unsigned* result) {
  float top = 0;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    top = fmaxf(top, fabsf(__bfloat162float(values[i])));
  for (int lanes = 16; lanes; lanes /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, lanes));
  if (threadIdx.x % 32 == 0) atomicMax(result, __float_as_uint(top));
}

__global__ void __launch_bounds__(Gemm::threads, 1)
multiply(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, Buffer<bf16> mine) {
  auto round = channel.begin();
  const int64_t n = gemm.n();
  gemm.run([&](const cuco_ray::GemmTile& tile) {
    round.await(tile, channel.others());
    tile.scatter(channel.ranks, [&](int row, int peer) { return mine.on(peer) + row * n; }, cuco_ray::CachePolicy::streaming);
  });
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Buffer<bf16> c;
  Buffer<unsigned> ranges;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c"), ranges(Buffer<unsigned>::scratch(ctx, 2)) {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const bf16 *a = ctx.tensor("a").as<bf16>(), *b = ctx.tensor("b").as<bf16>();
    if (ctx.rank == ctx.ranks - 1) {
      amax<<<ctx.sms, 512, 0, ctx.stream>>>(a, m * k, ranges.data);
      amax<<<ctx.sms, 512, 0, ctx.stream>>>(b, n * k, ranges.data + 1);
    }
    const Gemm gemm(ctx, {a, b, m, n, k}, {.band = 8, .pace = 70, .split = true});
    gemm.launch(multiply, ctx.stream, channel, c + ctx.rank * m * n);
  }
};
CUCO_KERNEL(Kernel)
