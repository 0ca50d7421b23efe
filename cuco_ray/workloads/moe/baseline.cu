// The ranks exchange their counts, so NCCL carries exactly the tokens that must travel, and cuBLAS runs the experts.
// The host reads the counts while the GPU quantises, and tokens with a local expert are never copied.
#include <cuco_ray/blas.cuh>
#include <cuco_ray/kernel.cuh>

#include "layer.cuh"

constexpr int warps = 8;  // of a block, with a row each

__global__ void sort(Layer layer, int* counts, int* index, int* order) { layer.sort(counts, index, order); }

__global__ void tell_host(const int* counts, int* host_counts, int size) {
  for (int i = threadIdx.x; i < size; i += blockDim.x) host_counts[i] = counts[i];
}

__global__ void pack(Layer layer, Layout layout, const int* order, const int* index, char* outbox, bf16* rows) {
  const int place = blockIdx.x * warps + threadIdx.x / 32;
  if (place >= layer.slots()) return;
  const int slot = order[place], expert = layer.routing[slot];
  if (layout.owner(expert) != layer.rank) return layer.pack<7>(slot, outbox + place * layer.packet_bytes());
  layer.keep<7>(slot, rows + int64_t(layout.first_row(layer.rank, expert) + index[slot]) * layer.hidden);
}

__global__ void unpack(Layer layer, const char* inbox, bf16* rows, int first, int end) {
  const int64_t row = first + blockIdx.x * warps + threadIdx.x / 32;
  if (row < end) layer.unpack<7>(inbox + row * layer.packet_bytes(), rows + row * layer.hidden);
}

__global__ void swiglu(const bf16* gate_up, bf16* activated, int inner) {
  const bf16* row = gate_up + int64_t(blockIdx.x) * 2 * inner;
  for (int col = 8 * threadIdx.x; col < inner; col += 8 * blockDim.x) {
    const Piece gate = Piece::at(row + col), up = Piece::at(row + inner + col);
    Piece::at(activated + int64_t(blockIdx.x) * inner + col) =
        Piece::of([&](int i) { return __fdividef(gate[i], 1 + __expf(-gate[i])) * up[i]; });
  }
}

__global__ void combine(Layer layer, Layout layout, const int* index, const bf16* results, const bf16* returned, bf16* y) {
  layer.combine(blockIdx.x, y, [&](int slot) {
    const int expert = layer.routing[slot];
    return layout.owner(expert) == layer.rank
               ? results + int64_t(layout.first_row(layer.rank, expert) + index[slot]) * layer.hidden
               : returned + int64_t(layout.first_sent(layer.rank, expert) + index[slot]) * layer.hidden;
  });
}

struct Kernel {
  cuco_ray::Blas blas;
  int *counts, *host_counts, *index, *order;
  char *outbox, *inbox;
  bf16 *rows, *gate_up, *activated, *results, *returned;
  Layout layout, device_layout;
  cudaEvent_t counted;

  explicit Kernel(cuco_ray::Context& ctx) : blas(ctx) {
    const Layer layer(ctx);
    counts = ctx.scratch(ctx.ranks * layer.all_experts() * sizeof(int)).as<int>();
    index = ctx.scratch(layer.slots() * sizeof(int)).as<int>();
    order = ctx.scratch(layer.slots() * sizeof(int)).as<int>();
    outbox = ctx.scratch(layer.slots() * layer.packet_bytes()).as<char>();
    inbox = ctx.scratch(layer.capacity() * layer.packet_bytes()).as<char>();
    rows = ctx.scratch(layer.capacity() * layer.hidden * sizeof(bf16)).as<bf16>();
    gate_up = ctx.scratch(layer.capacity() * 2 * layer.inner * sizeof(bf16)).as<bf16>();
    activated = ctx.scratch(layer.capacity() * layer.inner * sizeof(bf16)).as<bf16>();
    results = ctx.scratch(layer.capacity() * layer.hidden * sizeof(bf16)).as<bf16>();
    returned = ctx.scratch(sizeof(bf16) * layer.slots() * layer.hidden).as<bf16>();
    cudaMallocHost(&host_counts, ctx.ranks * layer.all_experts() * sizeof(int));
    layout = {host_counts, ctx.ranks, layer.experts}, device_layout = {counts, ctx.ranks, layer.experts};
    cudaEventCreateWithFlags(&counted, cudaEventDisableTiming);
  }

  ~Kernel() {
    cudaEventDestroy(counted);
    cudaFreeHost(host_counts);
  }

  void step(cuco_ray::Context& ctx) {
    const Layer layer(ctx);
    count(ctx, layer);
    quantise(ctx, layer);
    cudaEventSynchronize(counted);
    dispatch(ctx, layer, ctx.stream);
    for (int i = 0; i < layer.experts; ++i) {
      const int expert = ctx.rank * layer.experts + i;
      dequantise(ctx, layer, expert);
      run_expert(ctx, layer, expert, 0, layout.rows(expert));
    }
    send_back(ctx, layer, ctx.stream);
    add_up(ctx, layer);
  }

  void count(cuco_ray::Context& ctx, const Layer& layer) {
    const int all = layer.all_experts();
    sort<<<1, 1024, 0, ctx.stream>>>(layer, counts + ctx.rank * all, index, order);
    ncclAllGather(counts + ctx.rank * all, counts, all, ncclInt32, ctx.comm, ctx.stream);
    tell_host<<<1, 128, 0, ctx.stream>>>(counts, host_counts, ctx.ranks * all);
    cudaEventRecord(counted, ctx.stream);
  }

  void quantise(cuco_ray::Context& ctx, const Layer& layer) {
    pack<<<(layer.slots() + warps - 1) / warps, 32 * warps, 0, ctx.stream>>>(layer, device_layout, order, index, outbox, rows);
  }

  void dispatch(cuco_ray::Context& ctx, const Layer& layer, cudaStream_t stream) {
    const int64_t packet = layer.packet_bytes();
    ncclGroupStart();
    for (int sender = 0; sender < ctx.ranks; ++sender)
      for (int expert = 0; expert < layer.all_experts(); ++expert)
        carry(ctx, sender, outbox + layout.first_sent(sender, expert) * packet, layout.owner(expert),
              inbox + layout.first_row(sender, expert) * packet, layout.count(sender, expert) * packet, stream);
    ncclGroupEnd();
  }

  void dequantise(cuco_ray::Context& ctx, const Layer& layer, int expert) {
    const int end = layout.first_row(ctx.rank, expert) + layout.rows(expert);
    const int arrived = layout.rows(expert) - layout.count(ctx.rank, expert);
    if (arrived) unpack<<<(arrived + warps - 1) / warps, 32 * warps, 0, ctx.stream>>>(layer, inbox, rows, end - arrived, end);
  }

  // On the expert's rows from `begin` up to `end`, and on to a whole tile: at some other counts cuBLAS is a third slower.
  void run_expert(cuco_ray::Context& ctx, const Layer& layer, int expert, int begin, int end) {
    if (begin == end) return;
    const int padded = (end - begin + Layer::row_alignment - 1) / Layer::row_alignment * Layer::row_alignment;
    const int64_t hidden = layer.hidden, inner = layer.inner, first = (layout.first_row(ctx.rank, expert) + begin) * hidden;
    const bf16* w1 = ctx.tensor("w1").as<bf16>() + expert % layer.experts * 2 * inner * hidden;
    const bf16* w2 = ctx.tensor("w2").as<bf16>() + expert % layer.experts * hidden * inner;
    blas.linear(rows + first, w1, gate_up, padded, 2 * inner, hidden);
    swiglu<<<end - begin, layer.row_threads(inner), 0, ctx.stream>>>(gate_up, activated, inner);
    blas.linear(activated, w2, results + first, padded, hidden, inner);
  }

  void send_back(cuco_ray::Context& ctx, const Layer& layer, cudaStream_t stream) {
    const int64_t hidden = layer.hidden;
    ncclGroupStart();
    for (int sender = 0; sender < ctx.ranks; ++sender)
      for (int expert = 0; expert < layer.all_experts(); ++expert)
        carry(ctx, layout.owner(expert), results + layout.first_row(sender, expert) * hidden, sender,
              returned + layout.first_sent(sender, expert) * hidden, layout.count(sender, expert) * hidden * sizeof(bf16), stream);
    ncclGroupEnd();
  }

  // Between two ranks a broadcast moves the same bytes as a send, and NCCL gives it more SMs.
  void carry(cuco_ray::Context& ctx, int from, void* source, int to, void* target, size_t bytes, cudaStream_t stream) {
    if (from == to || bytes == 0) return;
    if (ctx.ranks == 2) ncclBroadcast(source, ctx.rank == from ? source : target, bytes, ncclInt8, from, ctx.comm, stream);
    else if (ctx.rank == from) ncclSend(source, bytes, ncclInt8, to, ctx.comm, stream);
    else if (ctx.rank == to) ncclRecv(target, bytes, ncclInt8, from, ctx.comm, stream);
  }

  void add_up(cuco_ray::Context& ctx, const Layer& layer) {
    bf16* y = ctx.tensor("y").as<bf16>();
    combine<<<layer.tokens, layer.row_threads(layer.hidden), 0, ctx.stream>>>(layer, device_layout, index, results, returned, y);
  }
};
CUCO_KERNEL(Kernel)
