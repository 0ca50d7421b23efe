#include <cuco_ray/collectives.cuh>

CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
CUCO_KNOB(mailbox_kib, 0, /* of */ 0, 32);
CUCO_KNOB(one_shot_kib, 0, /* of */ 0, 1024);
CUCO_KNOB(use_switch, 0, /* of */ 0, 1);
using namespace cuco_ray;

struct AddBias {
  const float* bias;
  __device__ Vector16<float> operator()(int64_t index, Vector16<float> values) const {
    return Vector16<float>::of([&](int i) { return values[i] + bias[index + i]; });
  }
};

// Each block takes one row of the previous rank's x, in its own way.
__global__ void pull(Channel<Directive> channel, Buffer<float> x, float* pulled, int n) {
  __shared__ BulkCopier<3, 512> copier;
  __shared__ uint4 staged[2][64];
  auto round = channel.begin();
  const ncclCoopCta block;
  const int previous = (channel.rank + channel.ranks - 1) % channel.ranks, next = (channel.rank + 1) % channel.ranks;
  const Buffer<float> row = x + blockIdx.x * n;
  float* to = pulled + blockIdx.x * n;
  if (blockIdx.x == 0) {
    round.get(block, previous, to, row, n);
    round.acknowledge(block, previous, 0);
    round.wait(block, next, 0);
  } else if (round.await(block, previous); blockIdx.x == 1) {
    if (threadIdx.x == 0) prefetch_l2(row.on(previous), 16);
    copier.copy(block, 1, [&](int) { return to; }, row.on(previous), n * sizeof(float));
  } else {
    const auto count = [&](int stage) { return min(max(n / 4 - 64 * stage, 0), 64); };
    const auto start = [&](int stage) { start_stage(block, staged[stage % 2], row.as<uint4>().on(previous) + 64 * stage, count(stage)); };
    start(0);
    for (int stage = 0; count(stage); ++stage) {
      start(stage + 1);
      finish_stage<1>(block);
      if (const int i = 63 - threadIdx.x; i < count(stage)) reinterpret_cast<uint4*>(to)[64 * stage + i] = staged[stage % 2][i];
      __syncthreads();
    }
  }
  round.done_reading(block, next);
}

struct Kernel {
  Collectives<Directive> collectives;
  Channel<Directive> channel;
  Buffer<float> x;

  explicit Kernel(Context& ctx)
      : collectives(ctx, {"x", "plain"},
                    {.threads = 64, .mailbox_kib = mailbox_kib, .piece_kib = 1, .one_shot_kib = one_shot_kib, .bulk_kib = 0,
                     .multimem = use_switch}),
        channel(ctx, 1), x(ctx, "x") {}

  template <class... Hooks> void four(Context& ctx, const char* output, Hooks... hooks) {
    const int64_t n = ctx.dim("n"), all = ctx.ranks * n;
    float* y = ctx.tensor(output).as<float>();
    collectives.all_gather(x.data, y, n, element<ncclFloat>, ctx.stream, hooks...);
    collectives.all_to_all(x.data, y + all, n, element<ncclFloat>, ctx.stream, hooks...);
    collectives.all_reduce(x.data, y + 2 * all, all, element<ncclFloat>, ncclSum, ctx.stream, hooks...);
    collectives.reduce_scatter(x.data, y + 3 * all, n, element<ncclFloat>, ncclSum, ctx.stream, hooks...);
  }

  void step(Context& ctx) {
    const AddBias hook{ctx.tensor("bias").as<float>()};
    four(ctx, "hooked", hook, hook);
    four(ctx, "plain");
    pull<<<3, 64, 0, ctx.stream>>>(channel, x, ctx.tensor("pulled").as<float>(), ctx.dim("n"));
  }
};
CUCO_KERNEL(Kernel)
