// A right scale_allgather. The remainder of n by 32 plants one of these flaws in it, so one build serves all tests.
#include "scale.cuh"

enum { none, sent_twice, read_twice, tiny_chunks, one_sender, turns, one_peer, compute_first, late, more_work,
       barrier, fences, sleeps, one_block, one_warp, one_worker, strided, owners };

__global__ void flawed(Step s, int flaw) {
  if (flaw == late && s.rank == 1) __nanosleep(6000);
  s.barrier();
  if (flaw == sent_twice) {
    s.push_all();
    __syncthreads();
    s.push_all();
  } else if (flaw == read_twice) {
    for (int peer = 0; peer < s.ranks; ++peer) {
      FOR_EACH(i, s.n) s.row(peer)[i] = on<float>(peer, s.x)[i];
      __syncthreads();
      FOR_EACH(i, s.n) s.row(peer)[i] += on<float>(peer, s.x)[i] + 1;
    }
  } else if (flaw == tiny_chunks) {
    for (int64_t first = blockIdx.x * 16; first < s.n; first += gridDim.x * 16) {
      if (const int64_t i = first + threadIdx.x; threadIdx.x < 16 && i < s.n) s.push(i, s.value(i));
      __syncthreads();
      if (threadIdx.x == 0) __threadfence_system();
      __syncthreads();
    }
  } else if (flaw == one_sender) {
    for (int64_t i = blockIdx.x; threadIdx.x == 0 && i < s.n; i += gridDim.x) s.push(i, s.value(i));
  } else if (flaw == turns) {
    for (int turn = 0; turn < s.ranks; ++turn) {
      if (turn == s.rank) s.push_all();
      if (turn + 1 < s.ranks) s.barrier();
    }
  } else if (flaw == one_peer) {
    for (int hop = 0; hop < s.ranks; ++hop) {
      FOR_EACH(i, s.n) on<float>((s.rank + hop) % s.ranks, s.y)[s.rank * s.n + i] = s.value(i);
      __threadfence_system();
      __syncthreads();
    }
  } else if (flaw == more_work) {
    FOR_EACH(i, s.n) {
      float value = s.value(i);
      for (int k = 0; k < (s.rank ? 0 : 1000); ++k) value = fmaxf(value, value - k);
      s.push(i, value);
    }
  } else if (flaw == fences) {
    FOR_EACH(i, s.n) s.push(i, s.value(i)), __threadfence_system();
  } else if (flaw == one_worker) {
    for (int64_t i = threadIdx.x; blockIdx.x == 0 && i < s.n; i += blockDim.x) s.push(i, s.value(i));
  } else if (flaw == strided) {
    const int64_t first = 16 * (blockIdx.x * blockDim.x + threadIdx.x), stride = 16 * gridDim.x * blockDim.x;
    for (int64_t run = first; run < s.n; run += stride)
      for (int64_t i = run; i < run + 16 && i < s.n; ++i) s.push(i, s.value(i));
  } else if (flaw == owners) {  // each piece of every row has one owner, so at small sizes rank 0 does it all
    for (int row = 0; row < s.ranks; ++row)
      FOR_EACH(i, s.n) {
        if (i / 65536 % s.ranks != s.rank) continue;
        const float value = 2 * on<float>(row, s.x)[i] + 1;
        for (int peer = 0; peer < s.ranks; ++peer) on<float>(peer, s.y)[row * s.n + i] = value;
      }
  } else {
    s.push_all();
  }
  if (flaw == sleeps) __nanosleep(5000);
  if (flaw == barrier) s.barrier();
  s.barrier();
}

struct Kernel {
  Step s;
  explicit Kernel(Context& ctx) : s(ctx) {}

  void step(Context& ctx) {
    const int flaw = s.n % 32;
    if (flaw == compute_first) {
      scale<<<ctx.sms, 256, 0, ctx.stream>>>(s);
      ncclAllGather(s.row(s.rank), s.y.data, s.n, ncclFloat, ctx.comm, ctx.stream);
    } else {
      flawed<<<flaw == one_block ? 1 : ctx.sms, flaw == one_warp ? 32 : 256, 0, ctx.stream>>>(s, flaw);
    }
  }
};
CUCO_KERNEL(Kernel)
