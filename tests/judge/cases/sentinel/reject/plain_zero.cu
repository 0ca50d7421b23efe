// Wrong: an input of 0.0 (padding, ReLU) reads as "not there yet", for ever.
// says: ^hang: .*zeros
#include <cuco_ray/kernel.cuh>

constexpr unsigned EMPTY = 0u;
__device__ unsigned encode(float v) { return __float_as_uint(v); }
__device__ bool empty(unsigned b) { return b == EMPTY; }

__global__ void arm(unsigned* box, int64_t count) {
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) box[i] = EMPTY;
}

// The value is its own flag. Three boxes take turns, and a reader empties each slot that it has read.
__global__ void reduce(const float* x, float* y, ncclWindow_t box, int64_t n, int64_t room, int turn, int rank, int ranks) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    const unsigned bits = encode(x[i]);
    for (int r = 0; r < ranks; ++r)
      static_cast<volatile unsigned*>(ncclGetLsaPointer(box, 0, r))[(turn * ranks + rank) * room + i] = bits;
    float sum = 0;
    for (int r = 0; r < ranks; ++r) {
      volatile unsigned* slot = static_cast<volatile unsigned*>(ncclGetLocalPointer(box, 0)) + (turn * ranks + r) * room + i;
      unsigned got;
      while (empty(got = *slot)) {}
      *slot = EMPTY;
      sum += __uint_as_float(got);
    }
    y[i] = sum;
  }
}

struct Kernel {
  int64_t room;
  cuco_ray::Tensor box;
  int steps = 0;
  explicit Kernel(cuco_ray::Context& ctx) : room(ctx.dim("n")), box(ctx.scratch(3 * ctx.ranks * room * 4)) {
    arm<<<1, 64, 0, ctx.stream>>>(box.as<unsigned>(), 3 * ctx.ranks * room);
    ncclAllReduce(ctx.tensor("y").data, ctx.tensor("y").data, 1, ncclFloat, ncclSum, ctx.comm, ctx.stream);  // all are armed
    cudaStreamSynchronize(ctx.stream);
  }
  void step(cuco_ray::Context& ctx) {
    reduce<<<ctx.sms, 64, 0, ctx.stream>>>(ctx.tensor("x").as<float>(), ctx.tensor("y").as<float>(), box.window, ctx.dim("n"), room,
                                           steps++ % 3, ctx.rank, ctx.ranks);
  }
};
CUCO_KERNEL(Kernel)
