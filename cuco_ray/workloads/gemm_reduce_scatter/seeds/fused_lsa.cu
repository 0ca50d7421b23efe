// A rank multiplies its peers' rows first, and stores each tile into the owner's inbox. Its own rows come last: by then
// the peers' tiles have arrived, and the epilogue adds them in.
#include <cuco_ray/kernel.cuh>
// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
CUCO_KNOB(tile_m, 128, /* of */ 64, 128);
CUCO_KNOB(tile_n, 0, /* of */ 0, 128, 160, 192, 208, 256);  // 0: whichever fills the last wave best
CUCO_KNOB(cluster, 1, /* of */ 1, 2);
CUCO_KNOB(band, 8, /* of */ 2, 4, 6, 8, 16);
CUCO_KNOB(batch, 11, /* of */ 4, 6, 8, 11);  // rows whose loads a thread keeps in flight; at most 6 beyond two ranks

using cuco_ray::bf16, cuco_ray::Buffer, cuco_ray::Bf16x8;
using Channel = cuco_ray::Channel<Directive>;
using Gemm = cuco_ray::Gemm<tile_m, cluster>;

constexpr int max_ranks = 4;

// Adds what the peers sent to the tile, in float32. The i-th share of the inbox comes from the i-th rank before this one.
template <int Peers, int Batch>
__device__ __forceinline__ void sum(const cuco_ray::GemmTile& tile, const bf16* inbox, bf16* y, int peers, int first_row,
                                    int64_t share, int64_t n) {
  struct Parts { Bf16x8 of[Peers]; };
  const auto fetch = [&](int row, int col) {
    Parts parts{};
#pragma unroll
    for (int i = 0; i < Peers; ++i)
      if (i < peers) parts.of[i] = Bf16x8::at(inbox + (i * share + row - first_row) * n + col);
    return parts;
  };
  tile.for_each<Batch>(fetch, [&](int row, int col, Bf16x8 mine, const Parts& parts) {
    Bf16x8::at(y + (row - first_row) * n + col) = Bf16x8::of([&](int j) {
      float total = mine[j];
#pragma unroll
      for (int i = 0; i < Peers; ++i) total += parts.of[i][j];
      return total;
    });
  });
}

__global__ void __launch_bounds__(Gemm::threads, 1)
multiply_and_scatter(const __grid_constant__ Gemm gemm, const __grid_constant__ Channel channel, Buffer<bf16> inbox,
                     bf16* y, int share) {
  auto round = channel.open();
  const int64_t n = gemm.n();
  const auto owner_of = [&](int group) { return (channel.rank + 1 + group) % channel.ranks; };
  const auto rows_of = [&](int group) { return cuco_ray::GemmGroup{owner_of(group) * share, share}; };
  gemm.run(channel.ranks, rows_of, [](const cuco_ray::GemmPlace&) {}, [&](const cuco_ray::GemmTile& tile) {
    const int owner = owner_of(tile.group);
    if (owner == channel.rank) {
      round.wait(tile, channel.others(), tile.index);
      if (channel.ranks == 2) sum<1, batch>(tile, inbox.data, y, 1, owner * share, share, n);
      else sum<max_ranks - 1, (batch < 6 ? batch : 6)>(tile, inbox.data, y, channel.ranks - 1, owner * share, share, n);
    } else {
      round.await(tile, owner);
      tile.store(inbox.on(owner) + (tile.group - owner) * share * n, n);
      round.signal(tile, owner, tile.index);
    }
  });
  round.leave(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Buffer<bf16> inbox;

  explicit Kernel(cuco_ray::Context& ctx)
      : channel(ctx, Gemm::max_tiles(ctx.dim("tokens") / ctx.ranks, ctx.dim("hidden"))),
        inbox(Buffer<bf16>::scratch(ctx, (ctx.ranks - 1) * (ctx.dim("tokens") / ctx.ranks) * ctx.dim("hidden"))) {
    if (ctx.ranks > max_ranks) throw std::runtime_error("raise max_ranks to the number of ranks");
  }

  void step(cuco_ray::Context& ctx) {
    const int64_t tokens = ctx.dim("tokens"), hidden = ctx.dim("hidden"), k = ctx.dim("inner") / ctx.ranks;
    const Gemm gemm(ctx, {ctx.tensor("x").as<bf16>(), ctx.tensor("w").as<bf16>(), tokens, hidden, k},
                    {.tile_n = tile_n, .band = band});
    gemm.launch(multiply_and_scatter, ctx.stream, channel, inbox, ctx.tensor("y").as<bf16>(), int(tokens / ctx.ranks));
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
