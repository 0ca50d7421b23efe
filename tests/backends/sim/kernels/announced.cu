// Right: data and flags are all volatile, so none of them can race. Two boxes take turns.
#include "common.cuh"

__global__ void exchange(Step s, cuco_ray::Tensor box) {
  const int turn = s.number % 2, peer = threadIdx.x, slot = blockIdx.x * s.ranks;
  FOR_EACH(i, s.n)
    for (int to = 0; to < s.ranks; ++to) s.on<volatile float>(to, box)[(turn * s.ranks + s.rank) * s.n + i] = s.value(i);
  __syncthreads();
  if (peer < s.ranks) {
    __threadfence_system();
    s.on<volatile unsigned>(peer, s.flags)[slot + s.rank] = s.number;
    while (int(s.flags.as<volatile unsigned>()[slot + peer] - s.number) < 0) {}
  }
  __syncthreads();
  FOR_EACH(i, s.n)
    for (int from = 0; from < s.ranks; ++from) s.row(from)[i] = box.as<volatile float>()[(turn * s.ranks + from) * s.n + i];
}

struct Kernel {
  Step s;
  cuco_ray::Tensor box;

  explicit Kernel(Context& ctx) : s(ctx), box(ctx.scratch(2 * s.y.bytes)) {}
  void step(Context& ctx) {
    ++s.number;
    exchange<<<ctx.sms, 32, 0, ctx.stream>>>(s, box);
  }
};
CUCO_KERNEL(Kernel)
