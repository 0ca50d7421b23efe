// Every rank multiplies a by b transposed, and all ranks gather the products.
#include <cuco_ray/kernel.cuh>
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<128, 0>;
using cuco_ray::bf16, cuco_ray::Buffer;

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

struct LocalContext final : cuco_ray::Context {
  cuco_ray::Context& parent;

  explicit LocalContext(cuco_ray::Context& ctx) : cuco_ray::Context(ctx), parent(ctx) { sms = std::max(sms / local_ranks, 1); }
  cuco_ray::Tensor tensor(const char* name) override { return parent.tensor(name); }
  int64_t dim(const char* name) override { return parent.dim(name); }
  bool has_role(const char* role) override { return parent.has_role(role); }
  cuco_ray::Tensor scratch(size_t bytes) override { return parent.scratch(bytes); }
  cudaStream_t side_stream() override { return parent.side_stream(); }
};

struct Kernel {
  Channel channel;
  Buffer<bf16> c;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), c(ctx, "c") {}

  void step(cuco_ray::Context& ctx) {
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const bf16 *a = ctx.tensor("a").as<bf16>(), *b = ctx.tensor("b").as<bf16>();
    const LocalContext local(ctx);
    const Gemm gemm(local, {a, b, m, n, k}, {.band = 8, .pace = 70, .split = true});
    gemm.launch(multiply, ctx.stream, channel, c + ctx.rank * m * n);
  }
};
CUCO_KERNEL(Kernel)
