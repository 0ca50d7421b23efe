// Model-written, from a prompt of the search, and unedited.
// A warp for each row, whose sum goes through a Mailbox.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cuco_ray/channel_mailbox.cuh>
#include <cuco_ray/memory.cuh>

CUCO_DIRECTIVE(lsa, thread, fused, peer, 16);
CUCO_KNOB(threads, 1024, 512, 704, 928, 1024);
CUCO_KNOB(stream_loads, 1, 0, 1);
CUCO_KNOB(prefetch_next, 0, 0, 1);

using Channel = cuco_ray::Channel<Directive>;
using Mailbox = cuco_ray::Mailbox<float>;
using Vec = cuco_ray::Vector16<float>;

// Wide says that rows start on 16 bytes and have at most 1024 columns.
template <bool Wide>
__global__ void __launch_bounds__(threads, 1)
matvec_sum(const __grid_constant__ Channel channel, const __grid_constant__ Mailbox box, const float* __restrict__ w,
           const float* __restrict__ x, float* y, int rows, int cols) {
  constexpr int warps = threads / 32;
  constexpr auto policy = stream_loads ? cuco_ray::CachePolicy::streaming : cuco_ray::CachePolicy::normal;
  const int tid = threadIdx.x, lane = tid % 32, warp = tid / 32;
  const int first = rows * int(blockIdx.x) / int(gridDim.x), last = rows * int(blockIdx.x + 1) / int(gridDim.x);

  // Memory is busy while the round opens.
  if (Wide && lane == 0 && first + warp < last) {
    if (warp == 0) cuco_ray::prefetch_l2(x, 4 * cols);
    cuco_ray::prefetch_l2(w + int64_t(first + warp) * cols, 4 * cols);
  }
  auto round = channel.begin();
  round.leave(ncclCoopCta());

  for (int row = first + warp; row < last; row += warps) {
    const float* from = w + int64_t(row) * cols;
    float sum = 0;
    if constexpr (Wide) {
      const int vectors = cols / 4;
      Vec weights[8] = {};
#pragma unroll
      for (int j = 0; j < 8; ++j)
        if (lane + 32 * j < vectors)
          weights[j] = cuco_ray::load_vector(reinterpret_cast<const Vec*>(from) + lane + 32 * j, policy);
      if (prefetch_next && lane == 0 && row + warps < last) cuco_ray::prefetch_l2(from + int64_t(warps) * cols, 4 * cols);
      float other = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (lane + 32 * j < vectors) {
          const float4 v = reinterpret_cast<const float4*>(x)[lane + 32 * j];
          sum = fmaf(weights[j][0], v.x, sum);
          other = fmaf(weights[j][1], v.y, other);
          sum = fmaf(weights[j][2], v.z, sum);
          other = fmaf(weights[j][3], v.w, other);
        }
      }
      sum += other;
    } else {
#pragma unroll 4
      for (int col = lane; col < cols; col += 32) sum = fmaf(from[col], x[col], sum);
    }
#pragma unroll
    for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, offset);
    // Every lane has the same bits. This rank's own part waits in y.
    if (lane == channel.rank)
      y[row] = sum;
    else if (lane < channel.ranks)
      box.send(round, lane, row, sum);
  }
  __syncthreads();

  const int items = (last - first) * channel.ranks, sender = lane % channel.ranks;
  for (int base = 32 * warp; base < items; base += threads) {
    const bool there = base + lane < items;
    const int row = first + (base + lane) / channel.ranks;
    float value = 0;
    if (there) value = sender == channel.rank ? y[row] : box.receive(round, sender, row);
    for (int offset = 1; offset < channel.ranks; offset *= 2) value += __shfl_xor_sync(0xffffffffu, value, offset);
    if (there && sender == channel.rank) y[row] = value;
  }
}

struct Kernel {
  Channel channel;
  Mailbox box;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), box(ctx, ctx.dim("rows")) {}

  void step(cuco_ray::Context& ctx) {
    const float* w = ctx.tensor("w").as<const float>();
    const float* x = ctx.tensor("x").as<const float>();
    float* y = ctx.tensor("y").as<float>();
    const int rows = int(ctx.dim("rows")), cols = int(ctx.dim("cols"));
    const bool aligned = (reinterpret_cast<uintptr_t>(w) | reinterpret_cast<uintptr_t>(x)) % 16 == 0;
    if (aligned && cols % 4 == 0 && cols <= 1024)
      matvec_sum<true><<<ctx.sms, threads, 0, ctx.stream>>>(channel, box, w, x, y, rows, cols);
    else
      matvec_sum<false><<<ctx.sms, threads, 0, ctx.stream>>>(channel, box, w, x, y, rows, cols);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
