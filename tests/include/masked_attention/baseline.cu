// Each mask takes two launches. The first visits only the next rank's keys, which some queries do not see at all.
#include <cuco_ray/attention.cuh>

CUCO_KNOB(tile_keys, 128, /* of */ 64, 128);
CUCO_KNOB(portable, 0, /* of */ 0, 1);
using namespace cuco_ray;

template <class Attention>
__global__ void __launch_bounds__(Attention::threads, 1) plain(const __grid_constant__ Attention attention) {
  attention.run([](int, int) {}, [](AttentionCrew) {});
}

struct Kernel {
  Tensor all_k, all_v, log_sums;

  explicit Kernel(Context& ctx)
      : all_k(ctx.scratch(ctx.ranks * ctx.tensor("k").bytes)), all_v(ctx.scratch(ctx.ranks * ctx.tensor("v").bytes)),
        log_sums(ctx.scratch(ctx.dim("heads") * ctx.dim("length") * sizeof(float))) {}

  template <AttentionMask Mask> void attend_twice(Context& ctx, const char* out) {
    using Loop = Attention<64, tile_keys, portable ? AttentionPath::portable : AttentionPath::best, Mask>;
    const int length = ctx.dim("length");
    AttentionArgs args{.q = ctx.tensor("q").as<bf16>(), .k = all_k.as<bf16>(), .v = all_v.as<bf16>(),
                       .out = ctx.tensor(out).as<bf16>(), .heads = int(ctx.dim("heads")), .queries = length, .keys = length,
                       .blocks = ctx.ranks, .first = (ctx.rank + 1) % ctx.ranks, .visits = 1, .log_sums = log_sums.as<float>(),
                       .kv_heads = int(ctx.dim("kv_heads")), .scale = 0.2f, .query_block = ctx.rank};
    Loop(ctx, args).launch(plain<Loop>, ctx.stream);
    args.first = (ctx.rank + 2) % ctx.ranks, args.visits = ctx.ranks - 1, args.resume = true;
    Loop(ctx, args).launch(plain<Loop>, ctx.stream);
  }

  void step(Context& ctx) {
    ncclAllGather(ctx.tensor("k").data, all_k.data, ctx.tensor("k").bytes, ncclInt8, ctx.comm, ctx.stream);
    ncclAllGather(ctx.tensor("v").data, all_v.data, ctx.tensor("v").bytes, ncclInt8, ctx.comm, ctx.stream);
    attend_twice<AttentionMask::causal>(ctx, "causal");
    attend_twice<AttentionMask::zigzag>(ctx, "zigzag");
  }
};
CUCO_KERNEL(Kernel)
