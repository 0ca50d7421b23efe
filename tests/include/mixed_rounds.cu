// For scale_allgather. One channel has a round with two mailboxes and signals, to the rank itself too, and then a round of stores.
#include <cuco_ray/channel_mailbox.cuh>

CUCO_DIRECTIVE(lsa, thread, fused, peer, 16);
using Channel = cuco_ray::Channel<Directive>;
using Box = cuco_ray::Mailbox<float>;
using Floats = cuco_ray::Buffer<float>;
constexpr int part = 64;

__global__ void first_three_parts(Channel channel, Box one, Box two, const float* x, Floats inbox, float* y, int64_t n) {
  auto round = channel.begin();
  const int i = threadIdx.x;
  const auto value = [&](int at) { return 2 * x[at] + 1; };
  Box::await(round, ncclCoopCta(), channel.all());
  one.send(round, channel.all(), i, value(i));
  two.send(round, channel.others(), i, value(part + i));
  for (int peer : channel.all()) round.at(peer, inbox)[channel.rank * part + i] = value(2 * part + i);
  round.signal(ncclCoopCta(), channel.all(), 0);
  round.wait(ncclCoopCta(), channel.all(), 0);
  for (int peer : channel.all()) {
    y[peer * n + i] = one.receive(round, peer, i);
    y[peer * n + 2 * part + i] = inbox[peer * part + i];
  }
  two.receive_each(round, channel.all(), i, value(part + i), [&](int peer, float sent) { y[peer * n + part + i] = sent; });
  round.leave(ncclCoopCta());
}

__global__ void the_rest(Channel channel, const float* x, Floats y, int64_t n) {
  auto round = channel.begin();
  for (int64_t i = 3 * part + blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    for (int peer : channel.all()) round.at(peer, y)[channel.rank * n + i] = 2 * x[i] + 1;
  round.close(ncclCoopCta());
}

struct Kernel {
  Channel channel;
  Box one, two;
  Floats inbox, y;

  explicit Kernel(cuco_ray::Context& ctx)
      : channel(ctx, 1), one(ctx, part), two(ctx, part), inbox(Floats::scratch(ctx, ctx.ranks * part)), y(ctx, "y") {
    if (ctx.dim("n") < 3 * part) throw std::runtime_error("n is too small");
  }

  void step(cuco_ray::Context& ctx) {
    const float* x = ctx.tensor("x").as<float>();
    first_three_parts<<<1, part, 0, ctx.stream>>>(channel, one, two, x, inbox, y.data, ctx.dim("n"));
    the_rest<<<ctx.sms, 128, 0, ctx.stream>>>(channel, x, y, ctx.dim("n"));
  }
};
CUCO_KERNEL(Kernel)
