// Model-written, from a prompt of the search, and unedited.
// A block holds its slice in registers and stores it to every rank.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/memory.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, world, 16384);
CUCO_KNOB(threads, 512, 256, 512);
CUCO_KNOB(held, 22, 4, 8, 11, 22);  // vectors in a thread's registers; 22 x 512 covers a block's timed slice
CUCO_KNOB(stream_loads, 1, 0, 1);
CUCO_KNOB(stream_stores, 0, 0, 1);

using Channel = cuco_ray::Channel<Directive>;
using Floats = cuco_ray::Buffer<float>;
using Vec = cuco_ray::Vector16<float>;
using cuco_ray::CachePolicy;

// Aligned says that every row of y starts on 16 bytes.
template <bool Aligned>
__global__ void __launch_bounds__(threads, 1)
scale_and_push(const __grid_constant__ Channel channel, const float* x, Floats y, int n) {
  auto round = channel.begin();
  constexpr CachePolicy load_policy = stream_loads ? CachePolicy::streaming : CachePolicy::normal;
  constexpr CachePolicy store_policy = stream_stores ? CachePolicy::streaming : CachePolicy::normal;
  const int tid = threadIdx.x, block = blockIdx.x, blocks = gridDim.x;
  const int vectors = n / 4, lines = (vectors + 7) / 8;
  const int first = lines * block / blocks * 8;
  const int last = min(vectors, lines * (block + 1) / blocks * 8);
  const int64_t my_row = int64_t(channel.rank) * n;

  for (int base = first; base < last; base += threads * held) {
    const int mine = base + tid;
    Vec values[held] = {};
#pragma unroll
    for (int j = 0; j < held; ++j)
      if (mine + j * threads < last)
        values[j] = cuco_ray::load_vector(reinterpret_cast<const Vec*>(x) + mine + j * threads, load_policy);
#pragma unroll
    for (int j = 0; j < held; ++j) {
      const Vec in = values[j];
      values[j] = Vec::of([&](int i) { return fmaf(2.0f, in[i], 1.0f); });
    }
#pragma unroll 1
    for (int hop = 0; hop < channel.ranks; ++hop) {
      if (hop == 1) round.await(ncclCoopCta(), channel.others());
      float* to = (hop == 0 ? y.data : y.on((channel.rank + hop) % channel.ranks)) + my_row + 4 * int64_t(mine);
#pragma unroll
      for (int j = 0; j < held; ++j) {
        if (mine + j * threads < last) {
          float* place = to + 4 * j * threads;
          if constexpr (Aligned) {
            cuco_ray::store_vector(reinterpret_cast<Vec*>(place), values[j], store_policy);
          } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) place[i] = values[j][i];
          }
        }
      }
    }
  }

  if constexpr (!Aligned) {
    round.await(ncclCoopCta(), channel.others());
    const int i = 4 * vectors + tid;
    if (block == 0 && i < n) {
      const float value = fmaf(2.0f, x[i], 1.0f);
      y.data[my_row + i] = value;
      for (int peer : channel.others()) y.on(peer)[my_row + i] = value;
    }
  }
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Floats y;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), y(ctx, "y") {}

  void step(cuco_ray::Context& ctx) {
    const int n = int(ctx.dim("n"));
    const float* x = ctx.tensor("x").as<float>();
    if (n % 4 == 0)
      scale_and_push<true><<<ctx.sms, threads, 0, ctx.stream>>>(channel, x, y, n);
    else
      scale_and_push<false><<<ctx.sms, threads, 0, ctx.stream>>>(channel, x, y, n);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
