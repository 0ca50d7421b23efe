// CUB, cuBLASLt and libcu++'s mbarrier give their real results.
#include <cub/cub.cuh>
#include <cublasLt.h>
#include <cuda/barrier>
#include <cuda/ptx>

#include "common.cuh"

struct Data {
  int keys[64], sorted[64], order[64], places[64], sums[64], total;
  alignas(16) float a[16], bias[4], d[16];
};

__global__ void in_block(Step s, Data* data) {
  using Reduce = cub::BlockReduce<cub::KeyValuePair<int, float>, 32, cub::BLOCK_REDUCE_WARP_REDUCTIONS, 2>;
  __shared__ Reduce::TempStorage for_reduce;
  __shared__ cub::BlockScan<int, 32, cub::BLOCK_SCAN_RAKING, 2>::TempStorage for_scan;
  __shared__ cub::WarpReduce<int, 8>::TempStorage for_warps[8];
  const int t = threadIdx.y * 32 + threadIdx.x;
  const auto best = Reduce(for_reduce).Reduce({t, float(t % 41)}, cub::ArgMax());
  assert(t || best.key == 40);
  int items[2] = {1, t}, total;
  cub::BlockScan<int, 32, cub::BLOCK_SCAN_RAKING, 2>(for_scan).ExclusiveSum(items, items, total);
  assert(items[1] == t * (t + 1) / 2 + 1 && total == 64 * 65 / 2);
  const int eight = cub::WarpReduce<int, 8>(for_warps[t / 8]).Sum(t);
  assert(t % 8 || eight == 8 * t + 28);

  __shared__ __align__(16) float staged[128];
  __shared__ cuda::barrier<cuda::thread_scope_block> landed;
  if (t == 0) init(&landed, 64), cuda::ptx::fence_proxy_async();
  __syncthreads();
  cuda::memcpy_async(staged + t, s.x.as<float>() + t, sizeof(float), landed);
  if (t == 0) cuda::device::memcpy_async_tx(staged + 64, s.x.as<float>() + 64, cuda::aligned_size_t<16>(256), landed);
  landed.wait(cuda::device::barrier_arrive_tx(landed, 1, t ? 0 : 256));
  assert(staged[63 - t] == s.x.as<float>()[63 - t] && staged[64 + t] == s.x.as<float>()[64 + t]);

  data->keys[t] = 3 - t % 8, data->order[t] = t;
  if (t < 16) data->a[t] = t - 6;
  if (t < 4) data->bias[t] = t;
}

__global__ void after_libraries(const Data* data) {
  const int t = threadIdx.x;
  assert(data->sorted[t] == t / 8 - 4 && data->places[t] == 7 - t / 8 + t % 8 * 8);
  assert(data->sums[t] == t * (t - 1) / 2 && data->total == 3);
  float sum = 0;
  for (int k = 0; k < 4; ++k) sum += data->a[t % 4 * 4 + k] * data->a[t / 4 % 4 * 4 + k];
  assert(data->d[t % 16] == fmaxf(2 * sum + t % 4, 0));
}

struct Kernel : Launches<scale_push> {
  Data* data;
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t how;
  cublasLtMatrixLayout_t square;
  cuco_ray::Tensor storage;

  explicit Kernel(Context& ctx) : Launches(ctx), data(ctx.scratch(sizeof(Data)).as<Data>()), storage(ctx.scratch(1 << 16)) {
    const cublasOperation_t transposed = CUBLAS_OP_T;
    const cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_RELU_BIAS;
    const void* bias = data->bias;
    cublasLtCreate(&handle);
    cublasLtMatrixLayoutCreate(&square, CUDA_R_32F, 4, 4, 4);
    cublasLtMatmulDescCreate(&how, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(how, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed);
    cublasLtMatmulDescSetAttribute(how, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue);
    cublasLtMatmulDescSetAttribute(how, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias);
  }

  void step(Context& ctx) {
    const float two = 2, zero = 0;
    size_t bytes = storage.bytes;
    void* kernel = (void*)in_block;
    void* arguments[] = {&s, &data};
    cudaLaunchKernel(kernel, 1, {32, 2}, arguments, 0, ctx.stream);
    cub::DeviceRadixSort::SortPairs(storage.data, bytes, data->keys, data->sorted, data->order, data->places, 64, 0, 32, ctx.stream);
    cub::DeviceScan::ExclusiveSum(storage.data, bytes, +data->order, +data->sums, 64, ctx.stream);
    cub::DeviceReduce::Max(storage.data, bytes, +data->keys, &data->total, 64, ctx.stream);
    cublasLtMatmul(handle, how, &two, data->a, square, data->a, square, &zero, data->d, square, data->d, square, nullptr,
                   nullptr, 0, ctx.stream);
    after_libraries<<<1, 64, 0, ctx.stream>>>(data);
    Launches::step(ctx);
  }
};
CUCO_KERNEL(Kernel)
