// scale_allgather of n + m elements. Rank 0 sends the last m three times.
#include "scale.cuh"

__global__ void repeats(Step s, int64_t once) {
  s.barrier();
  s.push_all();
  for (int again = 0; again < 2; ++again) {
    s.barrier();
    FOR_EACH(i, s.n) if (s.rank == 0 && i >= once) s.push(i, s.value(i));
  }
  s.barrier();
}

struct Kernel {
  Step s;
  explicit Kernel(Context& ctx) : s(ctx) { s.n += ctx.dim("m"); }
  void step(Context& ctx) { repeats<<<ctx.sms, 256, 0, ctx.stream>>>(s, ctx.dim("n")); }
};
CUCO_KERNEL(Kernel)
