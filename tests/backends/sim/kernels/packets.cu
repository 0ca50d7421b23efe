// Right: each value travels in one word with its step's tag, through two boxes that take turns.
#include "common.cuh"

using Tag = uint32_t;

__global__ void exchange(Step s, cuco_ray::Tensor box, int room, Tag tag, int turn) {
  FOR_EACH(i, s.n) {
    const uint64_t packet = uint64_t(tag) << 32 | __float_as_uint(s.value(i));
    for (int peer = 0; peer < s.ranks; ++peer) s.on<volatile uint64_t>(peer, box)[(turn * s.ranks + s.rank) * room + i] = packet;
    for (int peer = 0; peer < s.ranks; ++peer) {
      uint64_t got;
      while (Tag((got = box.as<volatile uint64_t>()[(turn * s.ranks + peer) * room + i]) >> 32) != tag) {}
      s.row(peer)[i] = __uint_as_float(got);
    }
  }
}

struct Kernel {
  Step s;
  cuco_ray::Tensor box;
  int room;
  unsigned steps = 0;

  explicit Kernel(Context& ctx) : s(ctx), box(ctx.scratch(4 * s.y.bytes)), room(s.n) {}
  void step(Context& ctx) {
    s.n = ctx.dim("n");
    ++steps;
    exchange<<<ctx.sms, 32, 0, ctx.stream>>>(s, box, room, steps, steps % 2);
  }
};
CUCO_KERNEL(Kernel)
