// Every rank squares its values, and rank r sums row r over the ranks.
#include <algorithm>

#include <cuco_ray/kernel.cuh>
#include <cuco_ray/channel.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
using Channel = cuco_ray::Channel<Directive>;
using Floats = cuco_ray::Buffer<float>;
constexpr int threads = 1024;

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

__device__ __forceinline__ float4 square(float4 v) { return make_float4(v.x * v.x, v.y * v.y, v.z * v.z, v.w * v.w); }

__global__ void __launch_bounds__(threads)
square_scatter(Channel channel, const float* x, cuco_ray::Buffer<float4> inbox, float* y, int n) {
  auto round = channel.begin();
  const auto cta = ncclCoopCta();
  const int rank = channel.rank, ranks = channel.ranks;
  const int64_t quads = (n + 3) / 4;
  const int begin = quads * blockIdx.x / gridDim.x, end = quads * (blockIdx.x + 1) / gridDim.x;
  round.await(cta, channel.others());
  for (int hop = 1; hop < ranks; ++hop) {
    const int owner = (rank + hop) % ranks;
    const float* row = x + int64_t(owner) * n;
    float4* to = inbox.on(owner) + rank * quads + begin;
    cuco_ray::for_batches<4>(cta, end - begin, [&](int i) { return load_quad(row, begin + i, n); },
                             [&](int i, float4 v) { to[i] = square(v); });
  }
  round.signal(cta, channel.others(), blockIdx.x);
  round.wait(cta, channel.others(), blockIdx.x);
  const auto total = [&](int i) {
    float4 sum = square(load_quad(x + int64_t(rank) * n, begin + i, n));
    for (int hop = 1; hop < ranks; ++hop) {
      const int sender = (rank + hop) % ranks;
      const float4 v = inbox[sender * quads + begin + i];
      sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
    }
    return sum;
  };
  cuco_ray::for_batches<3>(cta, end - begin, total, [&](int i, float4 v) { store_quad(y, begin + i, n, v); });
  round.leave(cta);
}

struct Kernel {
  Channel channel;
  cuco_ray::Buffer<float4> inbox;

  explicit Kernel(cuco_ray::Context& ctx)
      : channel(ctx, ctx.sms), inbox(cuco_ray::Buffer<float4>::scratch(ctx, ctx.ranks * ((ctx.dim("n") + 3) / 4))) {}

  void step(cuco_ray::Context& ctx) {
    const int n = int(ctx.dim("n"));
    const int blocks = std::min(ctx.sms, n / (threads * 256) + 1);
    square_scatter<<<blocks, threads, 0, ctx.stream>>>(channel, ctx.tensor("x").as<float>(), inbox, ctx.tensor("y").as<float>(), n);
  }
};
CUCO_KERNEL(Kernel)
