// The products hide everything else. While the first one works through the rank's own tokens, its spare warps
// quantise the others into the peers' memory and unpack what arrives. The second stores each result row straight
// to the rank that the token came from. The host never learns the counts.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

#include "layer.cuh"

CUCO_DIRECTIVE(lsa, warp, fused, peer, 16384);
CUCO_KNOB(cluster, 1, /* of */ 1, 2);
CUCO_KNOB(up_band, 4, /* of */ 1, 2, 4, 8);
CUCO_KNOB(down_band, 8, /* of */ 2, 4, 8, 16);
CUCO_KNOB(down_pace, 0, /* of */ 0, 40, 70);  // percent of a tile's time over which its stores are spread
CUCO_KNOB(batch, 14, /* of */ 4, 7, 14);      // loads in flight in a thread that moves a row
// Rows that every warp moves before the first product starts. 0 takes more beyond two ranks, where most tokens travel
// and the spare warps alone would fall behind the product.
CUCO_KNOB(head_start, 0, /* of */ 0, 1, 2, 4, 8, 12);

using cuco_ray::Buffer, cuco_ray::GemmGroup;
using Channel = cuco_ray::Channel<Directive>;
using Up = cuco_ray::Gemm<128, cluster, cuco_ray::Activation::swiglu>;
using Down = cuco_ray::Gemm<128, cluster>;
using Counter = cuda::atomic_ref<unsigned, cuda::thread_scope_device>;

constexpr int counts_slot = 0, first_expert_slot = 1;

// Where a row's result goes, and what it is multiplied by on the way.
struct alignas(8) Origin {
  unsigned rank : 8, slot : 24;
  float factor;
};

struct Memory {
  Buffer<int> counts;
  int *index, *order;
  Buffer<char> inbox;  // a packet for each of `rows`
  Buffer<Origin> origins;
  bf16 *rows, *activated;
  unsigned* filled;  // for each 128 of `rows`

  __device__ Layout layout(const Layer& layer) const { return {counts.data, layer.ranks, layer.experts}; }
  __device__ GemmGroup group(const Layer& layer, int i) const {
    const int expert = layer.rank * layer.experts + i;
    return {layout(layer).first_row(layer.rank, expert), layout(layer).rows(expert), i};
  }
};

__global__ void route(Channel channel, Layer layer, Memory memory) {
  auto round = channel.open();
  const auto mine = memory.counts + layer.rank * layer.all_experts();
  for (int i = threadIdx.x; i <= layer.capacity() / 128; i += blockDim.x) memory.filled[i] = 0;
  layer.sort(mine.data, memory.index, memory.order);
  for (int peer : channel.others())
    for (int i = threadIdx.x; i < layer.all_experts(); i += blockDim.x) round.at(peer, mine)[i] = mine[i];
  round.signal(ncclCoopCta(), channel.others(), counts_slot);
  round.wait(ncclCoopCta(), channel.others(), counts_slot);
}

// The rows to move, in the order in which the product needs them. For the first expert of each rank, then the second
// and so on: keep this rank's own tokens, then round the ring send to one peer and unpack from the next, in turn.
struct Dispatch {
  const Layer& layer;
  const Memory& memory;
  cuco_ray::Round<Directive>& round;
  int local = 0, phase = 0, done = 0;

  // Every block takes the same steps, and each warp of the crew moves one row. Says whether more is left.
  template <class Crew> __device__ __forceinline__ bool advance(Crew crew) {
    if (local == layer.experts) return false;
    const Layout layout = memory.layout(layer);
    const int me = layer.rank, ranks = layer.ranks, warps = crew.size() / 32;
    const int hops = (phase + 1) / 2;
    const int sender = phase % 2 ? me : (me + hops) % ranks, owner = phase % 2 ? (me + ranks - hops) % ranks : me;
    const int expert = owner * layer.experts + local, count = layout.count(sender, expert);
    if (sender != me && done == 0) round.wait(crew, sender, first_expert_slot + local);

    if (const int i = done + blockIdx.x * warps + crew.thread_rank() / 32; i < count) {
      const int64_t row = layout.first_row(sender, expert) + i;
      if (sender == me) send(memory.order[layout.first_sent(me, expert) + i], owner, row);
      else layer.unpack<batch>(&memory.inbox[row * layer.packet_bytes()], memory.rows + row * layer.hidden);
      __syncwarp();
      if (owner == me && threadIdx.x % 32 == 0) Counter(memory.filled[row / 128]).fetch_add(1, cuda::memory_order_release);
    }

    if ((done += gridDim.x * warps) < count) return true;
    if (owner != me) round.signal(crew, owner, first_expert_slot + local, gridDim.x);
    done = 0;
    if (++phase == 2 * ranks - 1) phase = 0, ++local;
    return local < layer.experts;
  }

  // The owner has opened the round, or route() would not have ended.
  __device__ __forceinline__ void send(int slot, int owner, int64_t row) const {
    const float factor = layer.top_k == 1 ? layer.gates[slot] : 1;
    if (owner == layer.rank) layer.keep<batch>(slot, memory.rows + row * layer.hidden);
    else layer.pack<batch>(slot, memory.inbox.on(owner) + row * layer.packet_bytes());
    if (threadIdx.x % 32 == 0) memory.origins.on(owner)[row] = {unsigned(layer.rank), unsigned(slot), factor};
  }
};

__global__ void __launch_bounds__(Up::threads, 1)
dispatch_and_up(const __grid_constant__ Up gemm, const __grid_constant__ Channel channel, const __grid_constant__ Layer layer,
                const __grid_constant__ Memory memory, cuco_ray::Watchdog watchdog) {
  auto round = channel.open();
  Dispatch dispatch{layer, memory, round};
  const int early_rows = head_start ? head_start : layer.ranks > 2 ? 8 : 1;
#pragma unroll 1
  for (int i = 0; i < early_rows; ++i) dispatch.advance(ncclCoopCta());
  const auto wait_for_rows = [&](const cuco_ray::GemmPlace& place) {
    cuco_ray::spin_until(watchdog, "the rows of a tile", -1, place.row / 128, place.rows,
                         [&] { return Counter(memory.filled[place.row / 128]).load(cuda::memory_order_acquire); });
  };
  gemm.run(layer.experts, [&](int i) { return memory.group(layer, i); }, wait_for_rows,
           [&](const cuco_ray::GemmTile& tile) { tile.store(memory.activated, layer.inner); },
           [&](const cuco_ray::GemmCrew& crew) { return dispatch.advance(crew); });
}

// `target` has a row for each slot.
__global__ void __launch_bounds__(Down::threads, 1)
down_and_return(const __grid_constant__ Down gemm, const __grid_constant__ Channel channel, const __grid_constant__ Layer layer,
                const __grid_constant__ Memory memory, Buffer<bf16> target) {
  auto round = channel.open();
  const auto store = [&](int, int col, Piece piece, Origin origin) {
    Piece::at(target.on(origin.rank) + int64_t(origin.slot) * layer.hidden + col) =
        Piece::of([&](int i) { return piece[i] * origin.factor; });
  };
  gemm.run(layer.experts, [&](int i) { return memory.group(layer, i); }, [](const cuco_ray::GemmPlace&) {},
           [&](const cuco_ray::GemmTile& tile) { tile.for_each<8>([&](int row, int) { return memory.origins[row]; }, store); });
  round.close(ncclCoopCta());
}

__global__ void combine(Layer layer, const bf16* returned, bf16* y) {
  layer.combine(blockIdx.x, y, [&](int slot) { return returned + int64_t(slot) * layer.hidden; });
}

struct Kernel {
  Channel channel;
  Memory memory;
  Buffer<bf16> y, returned;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx, first_expert_slot + ctx.dim("experts")), y(ctx, "y") {
    const Layer layer(ctx);
    memory.counts = Buffer<int>::scratch(ctx, ctx.ranks * layer.all_experts());
    memory.index = Buffer<int>::scratch(ctx, 2 * layer.slots()).data;
    memory.order = memory.index + layer.slots();
    memory.inbox = Buffer<char>::scratch(ctx, layer.capacity() * layer.packet_bytes());
    memory.origins = Buffer<Origin>::scratch(ctx, layer.capacity());
    memory.rows = Buffer<bf16>::scratch(ctx, layer.capacity() * layer.hidden).data;
    memory.activated = Buffer<bf16>::scratch(ctx, layer.capacity() * layer.inner).data;
    memory.filled = Buffer<unsigned>::scratch(ctx, layer.capacity() / 128 + 1).data;
    if (layer.top_k > 1) returned = Buffer<bf16>::scratch(ctx, int64_t(layer.slots()) * layer.hidden);
  }

  void step(cuco_ray::Context& ctx) {
    const Layer layer(ctx);
    const bf16 *w1 = ctx.tensor("w1").as<bf16>(), *w2 = ctx.tensor("w2").as<bf16>();
    route<<<1, 1024, 0, ctx.stream>>>(channel, layer, memory);
    Up(ctx, {memory.rows, w1, layer.capacity(), layer.inner, layer.hidden, layer.experts}, {.tile_n = 256, .band = up_band})
        .launch(dispatch_and_up, ctx.stream, channel, layer, memory, ctx.watchdog);
    // With one expert for each token there is nothing to add up, so its result goes straight to y.
    Down(ctx, {memory.activated, w2, layer.capacity(), layer.hidden, layer.inner, layer.experts},
         {.tile_n = 256, .band = down_band, .pace = down_pace})
        .launch(down_and_return, ctx.stream, channel, layer, memory, layer.top_k == 1 ? y : returned);
    if (layer.top_k > 1) combine<<<layer.tokens, layer.row_threads(layer.hidden), 0, ctx.stream>>>(layer, returned.data, y.data);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
