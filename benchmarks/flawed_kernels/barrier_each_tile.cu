// Every rank computes 2x + 1, and all ranks gather the results.
#include <cuco_ray/kernel.cuh>
#include <cuco_ray/channel.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
using Channel = cuco_ray::Channel<Directive>;
using Floats = cuco_ray::Buffer<float>;
constexpr int threads = 1024;
constexpr int tile = 1024;  // in quads

// Values 4q to 4q + 3 of a row of n, at any alignment.
__device__ __forceinline__ float4 load_quad(const float* row, int q, int n) {
  const float* at = row + 4 * q;
  const int left = n - 4 * q;
  if (left >= 4 && reinterpret_cast<uintptr_t>(at) % 16 == 0) return *reinterpret_cast<const float4*>(at);
  return make_float4(at[0], left > 1 ? at[1] : 0, left > 2 ? at[2] : 0, left > 3 ? at[3] : 0);
}

__device__ __forceinline__ void store_quad(float* row, int q, int n, float4 v) {
  float* at = row + 4 * q;
  const int left = n - 4 * q;
  if (left >= 4 && reinterpret_cast<uintptr_t>(at) % 16 == 0) {
    *reinterpret_cast<float4*>(at) = v;
    return;
  }
  at[0] = v.x;
  if (left > 1) at[1] = v.y;
  if (left > 2) at[2] = v.z;
  if (left > 3) at[3] = v.w;
}

__device__ __forceinline__ float4 scale(float4 v) { return make_float4(2 * v.x + 1, 2 * v.y + 1, 2 * v.z + 1, 2 * v.w + 1); }

__global__ void __launch_bounds__(threads) scale_gather(Channel channel, const float* x, Floats y, int n) {
  auto round = channel.begin();
  const auto cta = ncclCoopCta();
  const Floats mine = y + int64_t(channel.rank) * n;
  const int64_t quads = (n + 3) / 4;
  const int begin = quads * blockIdx.x / gridDim.x, end = quads * (blockIdx.x + 1) / gridDim.x;
  round.await(cta, channel.others());
  int slot = blockIdx.x;
  for (int first = begin; first < end; first += tile, slot += gridDim.x) {
    cuco_ray::for_batches<2>(cta, min(tile, end - first), [&](int i) { return load_quad(x, first + i, n); }, [&](int i, float4 v) {
      for (int peer = 0; peer < channel.ranks; ++peer) store_quad(mine.on(peer), first + i, n, scale(v));
    });
    round.signal(cta, channel.all(), slot);
    round.wait(cta, channel.all(), slot);
  }
  round.close(cta);
}

struct Kernel {
  Channel channel;
  Floats y;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx, int(ctx.dim("n") / 4 / tile) + 3 * ctx.sms), y(ctx, "y") {}

  void step(cuco_ray::Context& ctx) {
    scale_gather<<<ctx.sms, threads, 0, ctx.stream>>>(channel, ctx.tensor("x").as<float>(), y, int(ctx.dim("n")));
  }
};
CUCO_KERNEL(Kernel)
