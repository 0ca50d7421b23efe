// flash_attention in two launches, the second resuming the first, on any of attention.cuh's loops.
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
        log_sums(ctx.scratch(ctx.dim("heads") * ctx.dim("sequence") * sizeof(float))) {}

  void step(Context& ctx) {
    const int heads = ctx.dim("heads"), length = ctx.dim("sequence") / ctx.ranks;
    ncclAllGather(ctx.tensor("k").data, all_k.data, ctx.tensor("k").bytes, ncclInt8, ctx.comm, ctx.stream);
    ncclAllGather(ctx.tensor("v").data, all_v.data, ctx.tensor("v").bytes, ncclInt8, ctx.comm, ctx.stream);
    AttentionArgs args{.q = ctx.tensor("q").as<bf16>(), .k = all_k.as<bf16>(), .v = all_v.as<bf16>(),
                       .out = ctx.tensor("out").as<bf16>(), .heads = heads, .queries = length, .keys = length,
                       .blocks = ctx.ranks, .first = ctx.rank, .visits = 1, .log_sums = log_sums.as<float>()};
    with_head_dim(ctx.dim("dim"), [&]<int Dim>() {
      using Loop = Attention<Dim, tile_keys, portable ? AttentionPath::portable : AttentionPath::best>;
      Loop(ctx, args).launch(plain<Loop>, ctx.stream);
      args.first = (ctx.rank + 1) % ctx.ranks, args.visits = ctx.ranks - 1, args.resume = true;
      Loop(ctx, args).launch(plain<Loop>, ctx.stream);
    });
  }
};
CUCO_KERNEL(Kernel)
