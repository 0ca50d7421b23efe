// Model-written, from a prompt of the search, and unedited.
// Two signals for each block, and no closing exchange.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <stdexcept>
#include <cuco_ray/channel.cuh>
#include <cuco_ray/memory.cuh>

CUCO_DIRECTIVE(lsa, thread, fused, peer, 16);
CUCO_KNOB(threads, 896, 448, 512, 896, 1024);
CUCO_KNOB(batch, 3, 1, 2, 3, 6);
CUCO_KNOB(warm_own, 1, 0, 1);
using Channel = cuco_ray::Channel<Directive>;
using Floats = cuco_ray::Buffer<float>;

__device__ __forceinline__ float clip1(float v) { return fminf(fmaxf(v, -1.0f), 1.0f); }
__device__ __forceinline__ float4 clip4(float4 v) { return make_float4(clip1(v.x), clip1(v.y), clip1(v.z), clip1(v.w)); }

// Copies [first, last) of every other rank's shard, with all loads of a batch in flight together.
template <int R, bool Clip>
__device__ __forceinline__ void move_others(float4* to, const float4* from, int rank, int shard, int vectors, int first,
                                            int last) {
  for (int j = first + int(threadIdx.x); j < last; j += threads * batch) {
    float4 v[R - 1][batch];
#pragma unroll
    for (int k = 0; k < R - 1; ++k) {
      const int start = (rank + 1 + k) % R * shard, end = min(last, vectors - start);
#pragma unroll
      for (int u = 0; u < batch; ++u) {
        v[k][u] = make_float4(0, 0, 0, 0);
        if (j + u * threads < end) v[k][u] = from[start + j + u * threads];
      }
    }
#pragma unroll
    for (int k = 0; k < R - 1; ++k) {
      const int start = (rank + 1 + k) % R * shard, end = min(last, vectors - start);
#pragma unroll
      for (int u = 0; u < batch; ++u)
        if (j + u * threads < end) to[start + j + u * threads] = Clip ? clip4(v[k][u]) : v[k][u];
    }
  }
}

// `shard` and `span` count vectors: those of one owner, and those of one block within a shard.
template <int R>
__global__ void __launch_bounds__(threads, 1)
clip_and_average(const __grid_constant__ Channel channel, Floats stage, float* gradient, int n, int shard, int span) {
  auto round = channel.begin();
  const int rank = channel.rank, vectors = n / 4, tid = threadIdx.x, block = blockIdx.x;
  const int first = block * span, last = min(first + span, shard);
  const int own = rank * shard, own_last = min(last, vectors - own);
  float4* data = reinterpret_cast<float4*>(gradient);
  float4* local = reinterpret_cast<float4*>(stage.data);

  // Every rank sums the last n % 4 elements for itself.
  const int odd = 4 * vectors + tid;
  const bool has_odd = blockIdx.x == gridDim.x - 1 && odd < n;
  float odd_value = 0;
  if (has_odd) odd_value = gradient[odd];

  move_others<R, true>(local, data, rank, shard, vectors, first, last);
  if (has_odd) stage.data[odd] = clip1(odd_value);
  if (warm_own && tid == 32 && own_last > first) cuco_ray::prefetch_l2(data + own + first, 16 * min(own_last - first, 4096));
  round.signal(ncclCoopCta(), channel.others(), 2 * block);

  float4* theirs[R - 1];
#pragma unroll
  for (int k = 0; k < R - 1; ++k) theirs[k] = reinterpret_cast<float4*>(stage.on((rank + 1 + k) % R)) + own;
  round.wait(ncclCoopCta(), channel.others(), 2 * block);  // a peer that has signalled has opened the round

  for (int j = first + tid; j < own_last; j += threads * batch) {
    float4 v[batch][R];
#pragma unroll
    for (int u = 0; u < batch; ++u) {
      const int i = j + u * threads;
#pragma unroll
      for (int k = 0; k < R; ++k) v[u][k] = make_float4(0, 0, 0, 0);
      if (i < own_last) {
        v[u][R - 1] = data[own + i];
#pragma unroll
        for (int k = 0; k < R - 1; ++k) v[u][k] = theirs[k][i];
      }
    }
#pragma unroll
    for (int u = 0; u < batch; ++u) {
      const int i = j + u * threads;
      float4 s = clip4(v[u][R - 1]);
#pragma unroll
      for (int k = 0; k < R - 1; ++k) s = make_float4(s.x + v[u][k].x, s.y + v[u][k].y, s.z + v[u][k].z, s.w + v[u][k].w);
      constexpr float scale = 1.0f / R;
      s = make_float4(s.x * scale, s.y * scale, s.z * scale, s.w * scale);
      if (i < own_last) {
#pragma unroll
        for (int k = 0; k < R - 1; ++k) theirs[k][i] = s;
        data[own + i] = s;
      }
    }
  }
  if (has_odd) {
    float sum = 0;
#pragma unroll
    for (int p = 0; p < R; ++p) sum += (p == rank ? stage.data : stage.on(p))[odd];
    gradient[odd] = sum * (1.0f / R);
  }

  // The second signal says both that the averages are there and that the sender has finished reading here.
  round.signal(ncclCoopCta(), channel.others(), 2 * block + 1);
  round.leave(ncclCoopCta());
  round.wait(ncclCoopCta(), channel.others(), 2 * block + 1);
  move_others<R, false>(data, local, rank, shard, vectors, first, last);
}

struct Kernel {
  Channel channel;
  Floats stage;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx, 2 * ctx.sms), stage(Floats::scratch(ctx, ctx.dim("n") + 4)) {
    if (ctx.ranks != 2 && ctx.ranks != 4) throw std::runtime_error("this kernel takes 2 or 4 ranks");
  }

  // One of `parts` equal parts of `count` vectors, in whole 128-byte lines.
  static int part_of(int count, int parts) { return ((count + parts - 1) / parts + 7) / 8 * 8; }

  void step(cuco_ray::Context& ctx) {
    float* gradient = ctx.tensor("gradient").as<float>();
    const int n = int(ctx.dim("n")), shard = part_of(n / 4, ctx.ranks), span = part_of(shard, ctx.sms);
    if (ctx.ranks == 4) {
      clip_and_average<4><<<ctx.sms, threads, 0, ctx.stream>>>(channel, stage, gradient, n, shard, span);
    } else {
      clip_and_average<2><<<ctx.sms, threads, 0, ctx.stream>>>(channel, stage, gradient, n, shard, span);
    }
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
