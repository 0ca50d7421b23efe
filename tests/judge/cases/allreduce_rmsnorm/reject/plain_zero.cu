// Wrong, for the built-in allreduce_rmsnorm: one 0.0 in x (a padded token) hangs it.
// says: ^hang: .*zeros
#include <cuco_ray/kernel.cuh>

#include <cuda_fp16.h>

#include "norm.cuh"

constexpr unsigned short EMPTY = 0;
__device__ unsigned short encode(unsigned short b) { return b; }
__global__ void arm(unsigned short* box, int64_t count) {
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) box[i] = EMPTY;
}

// Each bf16 value is its own flag. Two barriers are not needed: three boxes take turns.
__global__ void exchange(const unsigned short* x, bf16* sum, ncclWindow_t box, int* turns, int64_t n, int64_t room, int rank, int ranks) {
  const int turn = turns[blockIdx.x];
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    for (int r = 0; r < ranks; ++r)
      static_cast<volatile unsigned short*>(ncclGetLsaPointer(box, 0, r))[(turn * ranks + rank) * room + i] = encode(x[i]);
    float total = 0;
    for (int r = 0; r < ranks; ++r) {
      auto* slot = static_cast<volatile unsigned short*>(ncclGetLocalPointer(box, 0)) + (turn * ranks + r) * room + i;
      unsigned got;
      while ((got = *slot) == EMPTY) {}
      *slot = EMPTY;
      total += __uint_as_float(got << 16);
    }
    sum[i] = __float2bfloat16(total);
  }
  __syncthreads();
  if (threadIdx.x == 0) turns[blockIdx.x] = (turn + 1) % 3;
}

__global__ void __launch_bounds__(512) add_rmsnorm(Norm norm, const Piece* sum) {
  norm.add_and_normalise<2>(blockIdx.x, [&](int piece) { return sum[int64_t(blockIdx.x) * norm.pieces + piece]; });
}

struct Kernel {
  int64_t room;
  cuco_ray::Tensor box, sum, turns;
  explicit Kernel(cuco_ray::Context& ctx)
      : room(ctx.dim("tokens") * ctx.dim("hidden")), box(ctx.scratch(6 * ctx.ranks * room)), sum(ctx.scratch(2 * room)), turns(ctx.scratch(4 * ctx.sms)) {
    arm<<<1, 64, 0, ctx.stream>>>(box.as<unsigned short>(), 3 * ctx.ranks * room);
    ncclAllReduce(sum.data, sum.data, 1, ncclBfloat16, ncclSum, ctx.comm, ctx.stream);  // all are armed
    cudaStreamSynchronize(ctx.stream);
  }
  void step(cuco_ray::Context& ctx) {
    const Norm norm(ctx);
    exchange<<<ctx.sms, 256, 0, ctx.stream>>>(ctx.tensor("x").as<unsigned short>(), sum.as<bf16>(), box.window, turns.as<int>(),
                                              ctx.dim("tokens") * ctx.dim("hidden"), room, ctx.rank, ctx.ranks);
    add_rmsnorm<<<norm.tokens, norm.threads(2), 0, ctx.stream>>>(norm, sum.as<Piece>());
  }
};
CUCO_KERNEL(Kernel)
