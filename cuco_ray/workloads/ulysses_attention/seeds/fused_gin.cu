// The heads go in two or more stages. A small kernel hands all inputs to the network, and each stage's attention
// kernel waits only for its own. Its results then travel during the next stage.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <numeric>

#include <cuco_ray/channel.cuh>

#include "heads.cuh"

CUCO_DIRECTIVE(gin, warp, pipelined, peer, 262144);
CUCO_KNOB(tile_keys, 128, /* of */ 64, 128);
CUCO_KNOB(most_stages, 2, /* of */ 1, 2, 4);

using cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;

// A tensor of the step, [peer, stage, size], and this rank's heads of it, [stage, peer, size].
struct Pair {
  Buffer<bf16> theirs, mine;
  int64_t size;

  Pair(cuco_ray::Context& ctx, const char* name, int stages)
      : theirs(ctx, name), mine(ctx, ctx.scratch(ctx.tensor(name).bytes)), size(ctx.tensor(name).bytes / sizeof(bf16) / ctx.ranks / stages) {}
  __host__ __device__ Buffer<bf16> whole(int peer, int stage, int stages) const { return theirs + (peer * stages + stage) * size; }
  __host__ __device__ Buffer<bf16> staged(int stage, int peer, int ranks) const { return mine + (stage * ranks + peer) * size; }
};

// In both, a CTA for each peer.
__global__ void send_inputs(Channel channel, Pair q, Pair k, Pair v, int stages) {
  auto round = channel.open();
  const int peer = blockIdx.x;
  for (int stage = 0; stage < stages; ++stage) {
    const auto send = [&](const Pair& pair) {
      round.put(ncclCoopCta(), peer, pair.staged(stage, channel.rank, channel.ranks), pair.whole(peer, stage, stages), pair.size);
    };
    send(q), send(k), send(v);
    round.signal(ncclCoopCta(), peer, stage);
  }
}

__global__ void send_results(Channel channel, Pair out, int stage, int stages) {
  auto round = channel.open();
  round.put(ncclCoopCta(), blockIdx.x, out.whole(channel.rank, stage, stages), out.staged(stage, blockIdx.x, channel.ranks), out.size);
  if (stage == stages - 1) round.close(ncclCoopCta());
}

template <class Attention>
__global__ void __launch_bounds__(Attention::threads, 1)
attend_stage(const __grid_constant__ Attention attention, const __grid_constant__ Channel channel, int stage) {
  channel.open().wait(ncclCoopCta(), channel.all(), stage);
  attention.run([](int, int) {}, [](cuco_ray::AttentionCrew) {});
}

struct Kernel {
  int stages;
  Channel channel;
  Pair q, k, v, out;

  explicit Kernel(cuco_ray::Context& ctx)
      : stages(std::gcd(Heads(ctx).kv_heads, most_stages)), channel(ctx, stages), q(ctx, "q", stages), k(ctx, "k", stages),
        v(ctx, "v", stages), out(ctx, "out", stages) {}

  void step(cuco_ray::Context& ctx) {
    Heads part(ctx);
    part.heads /= stages, part.kv_heads /= stages;
    send_inputs<<<ctx.ranks, 512, 0, ctx.stream>>>(channel, q, k, v, stages);
    for (int stage = 0; stage < stages; ++stage) {
      const auto at = [&](const Pair& pair) { return pair.staged(stage, 0, ctx.ranks).data; };
      cuco_ray::with_head_dim(ctx.dim("dim"), [&]<int Dim>() {
        using Attention = cuco_ray::Attention<Dim, tile_keys, cuco_ray::AttentionPath::best, cuco_ray::AttentionMask::causal>;
        Attention(ctx, part.over(at(q), at(k), at(v), at(out))).launch(attend_stage<Attention>, ctx.stream, channel, stage);
      });
      send_results<<<ctx.ranks, 512, 0, ctx.stream>>>(channel, out, stage, stages);
    }
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
