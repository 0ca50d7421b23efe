#include <cuco_ray/channel.cuh>
#include <cuco_ray/multimem.cuh>

CUCO_DIRECTIVE(lsa, cta, after, peer, 65536);
using namespace cuco_ray;

template <class T> __global__ void all_reduce(Channel<Directive> channel, Multimem multimem, Buffer<T> x, Buffer<T> y, int n) {
  auto round = channel.open();
  round.await(ncclCoopCta(), channel.all());
  constexpr int width = 16 / sizeof(T);
  for (int i = (threadIdx.x * channel.ranks + channel.rank) * width; i < n; i += blockDim.x * channel.ranks * width)
    multimem.store(y + i, multimem.sum(x + i));
  round.close(ncclCoopCta());
}

template <class T> struct Pair {
  Buffer<T> x, y;
};

struct Kernel {
  Multimem multimem;
  Channel<Directive> channel;
  Pair<float> a;
  Pair<__half> b;
  Pair<__nv_bfloat16> c;

  explicit Kernel(Context& ctx)
      : multimem(ctx), channel(ctx), a{{ctx, "a"}, {ctx, "a_sum"}}, b{{ctx, "b"}, {ctx, "b_sum"}}, c{{ctx, "c"}, {ctx, "c_sum"}} {}

  template <class T> void sum(Context& ctx, Pair<T> pair) {
    all_reduce<T><<<1, 32, 0, ctx.stream>>>(channel, multimem, pair.x, pair.y, ctx.dim("n"));
  }
  void step(Context& ctx) { sum(ctx, a), sum(ctx, b), sum(ctx, c); }
};
CUCO_KERNEL(Kernel)
