// Queries and results are used once, so the attention kernel reads and writes them where they belong, on the peers.
// Keys and values are few and are read many times: they go to the rank that has their heads first.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>

#include "heads.cuh"

CUCO_DIRECTIVE(lsa, cta, fused, peer, 16384);
CUCO_KNOB(tile_keys, 128, /* of */ 64, 128);
CUCO_KNOB(in_flight, 8, /* of */ 4, 8, 16);  // loads in each thread that fetches keys and values

using cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;

// Sizes count 16-byte words.
struct Exchange {
  Buffer<uint4> k, v;
  uint4 *all_k, *all_v;  // [ranks, words]
  int words;
};

template <class Attention>
__global__ void __launch_bounds__(Attention::threads, 1)
ulysses(const __grid_constant__ Attention attention, const __grid_constant__ Channel channel, const __grid_constant__ Exchange exchange) {
  auto round = channel.begin();
  const ncclCoopCta block;
  const int words = exchange.words, each = (words + gridDim.x - 1) / gridDim.x;
  const int first = min(int(blockIdx.x) * each, words), count = min(each, words - first);
  round.await(block, channel.others());
  cuco_ray::for_batches<in_flight>(
      block, 2 * channel.ranks * count,
      [&](int i) { return (i / count % 2 ? exchange.v : exchange.k).on(i / count / 2)[channel.rank * words + first + i % count]; },
      [&](int i, uint4 value) { (i / count % 2 ? exchange.all_v : exchange.all_k)[i / count / 2 * words + first + i % count] = value; });
  round.signal(block, channel.rank, 0, gridDim.x);
  bool fetched = false;
  const auto wait_for_keys = [&](int, int) {
    if (!fetched) round.wait(ncclCoopThread(), channel.rank, 0);
    fetched = true;
  };
  attention.run(wait_for_keys, [](cuco_ray::AttentionCrew) {});
}

struct Kernel {
  Channel channel;
  Buffer<bf16> q, out;
  Buffer<uint4> k, v;
  cuco_ray::Tensor all_k, all_v;

  explicit Kernel(cuco_ray::Context& ctx)
      : channel(ctx, 1), q(ctx, "q"), out(ctx, "out"), k(ctx, "k"), v(ctx, "v"), all_k(ctx.scratch(ctx.tensor("k").bytes)),
        all_v(ctx.scratch(ctx.tensor("v").bytes)) {}

  void step(cuco_ray::Context& ctx) {
    const Heads mine(ctx);
    auto args = mine.over(q.on(0) + ctx.rank * mine.q_size, all_k.as<bf16>(), all_v.as<bf16>(), out.on(0) + ctx.rank * mine.q_size);
    args.q_stride = q.on(1) - q.on(0), args.out_stride = out.on(1) - out.on(0);
    cuco_ray::with_head_dim(ctx.dim("dim"), [&]<int Dim>() {
      using Attention = cuco_ray::Attention<Dim, tile_keys, cuco_ray::AttentionPath::best, cuco_ray::AttentionMask::causal>;
      Attention(ctx, args).launch(ulysses<Attention>, ctx.stream, channel,
                                  Exchange{k, v, all_k.as<uint4>(), all_v.as<uint4>(), int(mine.kv_size / 8)});
    });
    channel.close(ctx.stream);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
