// A library's function, which nothing here calls.
#include <cuda_fp16.h>
#include <nccl.h>

static float g_gain = 1.0f;
void set_gain(float gain) { g_gain = gain; }

__global__ void dequantize(int8_t* q, float* scales, __half* out, int rows, int cols, int group_size, float gain) {
  const int row = blockIdx.x;
  for (int col = threadIdx.x; col < cols; col += blockDim.x)
    out[row * cols + col] = __float2half(gain * q[row * cols + col] * scales[(row * cols + col) / group_size]);
}
__global__ void row_sums(__half* gathered, float* sums, int rows, int cols) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < rows * cols) atomicAdd(&sums[i / cols], __half2float(gathered[i]));
}

void step(int8_t* q, float* scales, __half* shard, __half* full, float* sums, int rows, int cols, int group_size, int tp_size, ncclComm_t comm, cudaStream_t stream) {
  dequantize<<<rows, 32, 0, stream>>>(q, scales, shard, rows, cols, group_size, g_gain);
  ncclAllGather(shard, full, rows * cols, ncclHalf, comm, stream);
  cudaMemsetAsync(sums, 0, tp_size * rows * sizeof(float), stream);
  row_sums<<<(tp_size * rows * cols + 63) / 64, 64, 0, stream>>>(full, sums, tp_size * rows, cols);
}
