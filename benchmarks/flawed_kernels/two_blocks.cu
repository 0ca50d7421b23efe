#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cuco_ray/channel_mailbox.cuh>

#include "norm.cuh"

CUCO_DIRECTIVE(lsa, thread, fused, peer, 16384);
CUCO_KNOB(mail_tokens, 16, /* of */ 0, 4, 16, 32, 64, 128);      // up to so many, x is mailed to every peer
CUCO_KNOB(read_tokens, 64, /* of */ 0, 32, 64, 128, 256, 1024);  // up to so many, each rank reads all of every x
CUCO_KNOB(each, 2, /* of */ 1, 2, 4);                            // pieces of a row for each thread

using cuco_ray::Buffer;
using Channel = cuco_ray::Channel<Directive>;
using Mailbox = cuco_ray::Mailbox<Piece>;

constexpr int threads_per_sm = each < 4 ? 1024 : 512;  // what the registers allow

// One trip: the values carry their own flags, so nobody waits for a peer to enter the step or to leave it.
template <int Ranks>
__global__ void __launch_bounds__(1024, 1) mail(Channel channel, Mailbox box, const Piece* x, Norm norm) {
  const auto own = [&](int row) { return x[row * norm.pieces + min(int(threadIdx.x), norm.pieces - 1)]; };
  Piece mine = own(blockIdx.x);
  auto round = channel.begin();
  for (int row = blockIdx.x; row < norm.tokens; row += gridDim.x) {
    if (row != blockIdx.x) mine = own(row);
    norm.add_and_normalise<1>(row, [&](int piece) {
      const int index = row * norm.pieces + piece;
      box.send(round, channel.others(), index, mine);
      Piece theirs[Ranks];
#pragma unroll
      for (int rank = 0; rank < Ranks; ++rank)
        if (rank != channel.rank) theirs[rank] = box.receive(round, rank, index);
      return sum_over_ranks<Ranks>([&](int rank) { return rank == channel.rank ? mine : theirs[rank]; });
    });
  }
  round.leave(ncclCoopCta());
}

// Each rank sums everything, straight from the peers' x. With two ranks that is also the fewest bytes.
template <int Ranks>
__global__ void __launch_bounds__(1024 / each, threads_per_sm * each / 1024) read_all(Channel channel, Buffer<Piece> x, Norm norm) {
  auto round = channel.begin();
  round.await(ncclCoopCta(), channel.others());
  for (int row = blockIdx.x; row < norm.tokens; row += gridDim.x)
    norm.add_and_normalise<each>(row, [&](int piece) {
      return sum_over_ranks<Ranks>([&](int rank) { return x.on(rank)[int64_t(row) * norm.pieces + piece]; });
    });
  round.done_reading(ncclCoopCta());
}

// Each rank sums its share of the columns, and reads the other shares from the ranks that summed them. A block
// depends only on the blocks with its number.
template <int Ranks>
__global__ void __launch_bounds__(1024 / each, threads_per_sm * each / 1024)
share_out(Channel channel, Buffer<Piece> x, Buffer<Piece> sums, Norm norm) {
  auto round = channel.begin();
  const int share = norm.pieces / Ranks, rows = (norm.tokens - blockIdx.x + gridDim.x - 1) / gridDim.x;
  round.await(ncclCoopCta(), channel.others());
  for (int i = threadIdx.x; i < rows * share; i += blockDim.x) {
    const int64_t row = blockIdx.x + i / share * gridDim.x, at = row * norm.pieces + channel.rank * share + i % share;
    sums[row * share + i % share] = sum_over_ranks<Ranks>([&](int rank) { return x.on(rank)[at]; });
  }
  round.signal(ncclCoopCta(), channel.others(), blockIdx.x);
  round.wait(ncclCoopCta(), channel.others(), blockIdx.x);
  for (int i = rows - 1; i >= 0; --i) {  // the latest sums are the likeliest to be in L2
    const int row = blockIdx.x + i * gridDim.x;
    norm.add_and_normalise<each>(row, [&](int piece) { return sums.on(piece / share)[int64_t(row) * share + piece % share]; });
  }
  round.leave(ncclCoopCta());
}

struct Kernel {
  int blocks;  // all resident at once
  Channel channel;
  Mailbox box;
  Buffer<Piece> x, sums;

  explicit Kernel(cuco_ray::Context& ctx)
      : blocks(std::clamp(threads_per_sm / Norm(ctx).threads(each), 1, 2)), channel(ctx, blocks),
        box(ctx, mail_tokens * Norm(ctx).pieces), x(ctx, "x"), sums(ctx, ctx.scratch(ctx.tensor("x").bytes / ctx.ranks)) {}

  void step(cuco_ray::Context& ctx) {
    const Norm norm(ctx);
    const int grid = std::min(norm.tokens, blocks), threads = norm.threads(each);
    with_ranks(ctx.ranks, [&]<int Ranks>() {
      if (norm.tokens <= mail_tokens)
        mail<Ranks><<<std::min(norm.tokens, ctx.sms), norm.threads(1), 0, ctx.stream>>>(channel, box, x.data, norm);
      else if (Ranks == 2 || norm.tokens <= read_tokens)
        read_all<Ranks><<<grid, threads, 0, ctx.stream>>>(channel, x, norm);
      else
        share_out<Ranks><<<grid, threads, 0, ctx.stream>>>(channel, x, sums, norm);
    });
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
