// Model-written, from a prompt of the search, and unedited.
// Each word carries its own flag in a spare bit.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cstdint>
#include <stdexcept>
#include <cuco_ray/channel.cuh>
#include <cuco_ray/channel_mailbox.cuh>
#include <cuco_ray/memory.cuh>

CUCO_DIRECTIVE(lsa, thread, fused, peer, 16);
CUCO_KNOB(threads, 448, 384, 448, 512, 896);
CUCO_KNOB(batch, 6, 2, 3, 6, 7);
CUCO_KNOB(gates, 2, 0, 1, 2);  // how many of the two waits watch single words before they load everything
CUCO_KNOB(warm_own, 1, 0, 1);
using Channel = cuco_ray::Channel<Directive>;
using Words = cuco_ray::Buffer<uint32_t>;
using Box = cuco_ray::Mailbox<float>;

// Clear in every float of [-1, 1]. A staged word has it while it waits for its owner, and never between steps.
// Each word is its own flag and has two writers that take turns, so relaxed accesses are enough.
constexpr uint32_t offered = 0x40000000u;

__device__ __forceinline__ uint4 peek_vector(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}
__device__ __forceinline__ uint32_t peek_word(const uint4* from) {
  uint32_t v;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(v) : "l"(from) : "memory");
  return v;
}
__device__ __forceinline__ void post_vector(uint4* to, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ __forceinline__ float clip1(float v) { return fminf(fmaxf(v, -1.0f), 1.0f); }
__device__ __forceinline__ float clip_bits(uint32_t v) { return clip1(__uint_as_float(v)); }
__device__ __forceinline__ uint32_t mark(uint32_t v) { return __float_as_uint(clip_bits(v)) | offered; }
__device__ __forceinline__ float unmark(uint32_t v) { return __uint_as_float(v & ~offered); }

// `shard` and `span` count vectors: those of one owner, and those of one block within a shard.
template <int R>
__global__ void __launch_bounds__(threads, 1)
clip_and_average(const __grid_constant__ Channel channel, Box box, Words stage, cuco_ray::Watchdog dog, float* gradient,
                 int n, int shard, int span) {
  constexpr int P = R - 1;
  static_assert(P * batch <= 32, "a lane watches each piece of a batch");
  auto round = channel.begin();
  const int rank = channel.rank, vectors = n / 4, tid = threadIdx.x, lane = tid % 32;
  const int first = int(blockIdx.x) * span, last = min(first + span, shard);
  const int own = rank * shard, own_last = min(last, vectors - own);
  uint4* data = reinterpret_cast<uint4*>(gradient);
  uint4* local = reinterpret_cast<uint4*>(stage.data);

  // The last n % 4 elements go through the mailbox, from the warp with the least to do.
  const int odd = threads - 1 - tid;
  const bool has_odd = blockIdx.x == gridDim.x - 1 && odd < n % 4;
  float odd_value = 0;
  if (has_odd) odd_value = gradient[4 * vectors + odd];

  // Offer the other ranks' shards, in this rank's own memory.
  for (int j = first + tid; j < last; j += threads * batch) {
    uint4 v[batch][P];
#pragma unroll
    for (int u = 0; u < batch; ++u) {
#pragma unroll
      for (int k = 0; k < P; ++k) {
        const int start = (rank + 1 + k) % R * shard;
        v[u][k] = make_uint4(0, 0, 0, 0);
        if (j + u * threads < min(last, vectors - start)) v[u][k] = data[start + j + u * threads];
      }
    }
#pragma unroll
    for (int u = 0; u < batch; ++u) {
#pragma unroll
      for (int k = 0; k < P; ++k) {
        const int start = (rank + 1 + k) % R * shard;
        const uint4 w = v[u][k];
        if (j + u * threads < min(last, vectors - start))
          post_vector(local + start + j + u * threads, make_uint4(mark(w.x), mark(w.y), mark(w.z), mark(w.w)));
      }
    }
  }
  if (warm_own && tid == 32 && own_last > first) cuco_ray::prefetch_l2(data + own + first, 16 * min(own_last - first, 4096));
  if (has_odd) {
    odd_value = clip1(odd_value);
    box.send(round, channel.others(), odd, odd_value);
  }
  uint4* theirs[P];
#pragma unroll
  for (int k = 0; k < P; ++k) theirs[k] = reinterpret_cast<uint4*>(stage.on((rank + 1 + k) % R)) + own;
  round.leave(ncclCoopCta());
  round.await(ncclCoopCta(), channel.others());

  // Average this rank's shard, and answer each offer in its place.
  for (int base = first + tid - lane; base < own_last; base += threads * batch) {
    const int j = base + lane;
    uint4 mine[batch], v[batch][P];
#pragma unroll
    for (int u = 0; u < batch; ++u) {
      mine[u] = make_uint4(0, 0, 0, 0);
      if (j + u * threads < own_last) mine[u] = data[own + j + u * threads];
    }
    if (gates >= 1) {
      const int peer = (rank + 1 + lane % P) % R, i = base + lane / P * threads;
      if (lane < P * batch && i < own_last) {
        const uint4* watched = reinterpret_cast<const uint4*>(stage.on(peer)) + own + i;
        cuco_ray::spin_until(dog, "first offer", peer, 0, 1, [&]() -> uint64_t { return (peek_word(watched) & offered) != 0; });
      }
      __syncwarp();
    }
    cuco_ray::spin_until(dog, "offers", -1, 1, 1, [&]() -> uint64_t {
#pragma unroll
      for (int u = 0; u < batch; ++u) {
#pragma unroll
        for (int k = 0; k < P; ++k) {
          v[u][k] = make_uint4(offered, offered, offered, offered);
          if (j + u * threads < own_last) v[u][k] = peek_vector(theirs[k] + j + u * threads);
        }
      }
      uint32_t every = offered;
#pragma unroll
      for (int u = 0; u < batch; ++u) {
#pragma unroll
        for (int k = 0; k < P; ++k) every &= v[u][k].x & v[u][k].y & v[u][k].z & v[u][k].w;
      }
      return every != 0;
    });
#pragma unroll
    for (int u = 0; u < batch; ++u) {
      float a = clip_bits(mine[u].x), b = clip_bits(mine[u].y), c = clip_bits(mine[u].z), d = clip_bits(mine[u].w);
#pragma unroll
      for (int k = 0; k < P; ++k) {
        a += unmark(v[u][k].x);
        b += unmark(v[u][k].y);
        c += unmark(v[u][k].z);
        d += unmark(v[u][k].w);
      }
      constexpr float scale = 1.0f / R;
      mine[u] = make_uint4(__float_as_uint(a * scale), __float_as_uint(b * scale), __float_as_uint(c * scale),
                           __float_as_uint(d * scale));
      if (j + u * threads < own_last) {
#pragma unroll
        for (int k = 0; k < P; ++k) post_vector(theirs[k] + j + u * threads, mine[u]);
      }
    }
#pragma unroll
    for (int u = 0; u < batch; ++u)
      if (j + u * threads < own_last) data[own + j + u * threads] = mine[u];
  }

  if (has_odd) {
    float sum = 0;
#pragma unroll 1
    for (int p = 0; p < R; ++p) sum += p == rank ? odd_value : box.receive(round, p, odd);
    gradient[4 * vectors + odd] = sum * (1.0f / R);
  }

  // Collect the answers. An answer also shows that its owner has finished reading that word.
  for (int base = first + tid - lane; base < last; base += threads * batch) {
    const int j = base + lane;
    if (gates >= 2) {
      const int peer = (rank + 1 + lane % P) % R, i = base + lane / P * threads;
      // This lane did not write the word, so it must follow the lane that did.
      __syncwarp();
      if (lane < P * batch && i < min(last, vectors - peer * shard)) {
        const uint4* watched = local + peer * shard + i;
        cuco_ray::spin_until(dog, "first answer", peer, 2, 1, [&]() -> uint64_t { return (peek_word(watched) & offered) == 0; });
      }
      __syncwarp();
    }
    uint4 v[batch][P];
    cuco_ray::spin_until(dog, "answers", -1, 3, 1, [&]() -> uint64_t {
#pragma unroll
      for (int u = 0; u < batch; ++u) {
#pragma unroll
        for (int k = 0; k < P; ++k) {
          const int start = (rank + 1 + k) % R * shard;
          v[u][k] = make_uint4(0, 0, 0, 0);
          if (j + u * threads < min(last, vectors - start)) v[u][k] = peek_vector(local + start + j + u * threads);
        }
      }
      uint32_t some = 0;
#pragma unroll
      for (int u = 0; u < batch; ++u) {
#pragma unroll
        for (int k = 0; k < P; ++k) some |= v[u][k].x | v[u][k].y | v[u][k].z | v[u][k].w;
      }
      return (some & offered) == 0;
    });
#pragma unroll
    for (int u = 0; u < batch; ++u) {
#pragma unroll
      for (int k = 0; k < P; ++k) {
        const int start = (rank + 1 + k) % R * shard;
        if (j + u * threads < min(last, vectors - start)) data[start + j + u * threads] = v[u][k];
      }
    }
  }
}

struct Kernel {
  Channel channel;
  Box box;
  Words stage;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), box(ctx, 4), stage(Words::scratch(ctx, ctx.dim("n") + 4)) {
    if (ctx.ranks != 2 && ctx.ranks != 4) throw std::runtime_error("this kernel takes 2 or 4 ranks");
  }

  // One of `parts` equal parts of `count` vectors, in whole 128-byte lines.
  static int part_of(int count, int parts) { return ((count + parts - 1) / parts + 7) / 8 * 8; }

  void step(cuco_ray::Context& ctx) {
    float* gradient = ctx.tensor("gradient").as<float>();
    const int n = int(ctx.dim("n")), shard = part_of(n / 4, ctx.ranks), span = part_of(shard, ctx.sms);
    if (ctx.ranks == 4) {
      clip_and_average<4><<<ctx.sms, threads, 0, ctx.stream>>>(channel, box, stage, ctx.watchdog, gradient, n, shard, span);
    } else {
      clip_and_average<2><<<ctx.sms, threads, 0, ctx.stream>>>(channel, box, stage, ctx.watchdog, gradient, n, shard, span);
    }
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
