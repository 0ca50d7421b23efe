// SigLIP's loss: normalise, all-gather the texts, cosines by cuBLAS, loss and gradient in one pass, all-reduce.
#include <cuco_ray/kernel.cuh>

#include <cublas_v2.h>
#include <cuda_bf16.h>

#include <stdexcept>

using bf16 = __nv_bfloat16;
struct alignas(16) Pack { bf16 v[8]; };
constexpr int kThreads = 256, kWarps = kThreads / 32;

__device__ float warp_sum(float x) {
  for (int offset = 16; offset; offset /= 2) x += __shfl_xor_sync(0xffffffff, x, offset);
  return x;
}

// A warp for each row, images first and then texts. The row's second read hits L1.
__global__ void normalize(const Pack* __restrict__ image, const Pack* __restrict__ text, Pack* __restrict__ unit_image,
                          Pack* __restrict__ unit_text, float* loss, int batch, int packs) {
  const int row = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row == 0 && lane == 0) *loss = 0;
  if (row >= 2 * batch) return;
  const size_t start = size_t(row % batch) * packs;
  const Pack* in = (row < batch ? image : text) + start;
  Pack* out = (row < batch ? unit_image : unit_text) + start;
  float squares = 0;
  for (int i = lane; i < packs; i += 32) {
    const Pack p = in[i];
#pragma unroll
    for (int j = 0; j < 8; ++j) squares += __bfloat162float(p.v[j]) * __bfloat162float(p.v[j]);
  }
  const float inverse = 1.f / fmaxf(sqrtf(warp_sum(squares)), 1e-12f);
  for (int i = lane; i < packs; i += 32) {
    Pack p = in[i];
#pragma unroll
    for (int j = 0; j < 8; ++j) p.v[j] = __float2bfloat16(__bfloat162float(p.v[j]) * inverse);
    out[i] = p;
  }
}

// A block for each image: turns its cosines into gradients in place, and adds its share of the loss.
__global__ void sigmoid_loss(Pack* logits, const float* scale, const float* bias, float* loss, int packs, int first) {
  __shared__ float partial[kWarps];
  Pack* row = logits + size_t(blockIdx.x) * packs;
  const int match = first + blockIdx.x;
  const float t = *scale, b = *bias;
  float sum = 0;
  for (int i = threadIdx.x; i < packs; i += kThreads) {
    Pack p = row[i];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float sign = i * 8 + j == match ? -1.f : 1.f;
      const float e = __expf(sign * fmaf(t, __bfloat162float(p.v[j]), b));
      sum += e < 0.01f ? e * (1.f - 0.5f * e) : __logf(1.f + e);
      p.v[j] = __float2bfloat16(sign * __fdividef(e, 1.f + e));
    }
    row[i] = p;
  }
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < 32) {
    sum = warp_sum(threadIdx.x < kWarps ? partial[threadIdx.x] : 0.f);
    if (threadIdx.x == 0) atomicAdd(loss, sum / (8.f * packs));
  }
}

struct Kernel {
  cublasHandle_t blas;
  bf16 *unit_image, *unit_texts;

  explicit Kernel(cuco_ray::Context& ctx) {
    if (ctx.dim("batch") % 8 || ctx.dim("dim") % 8) throw std::runtime_error("batch and dim must be multiples of 8");
    const size_t bytes = ctx.dim("batch") * ctx.dim("dim") * sizeof(bf16);
    cudaMalloc(&unit_image, bytes);
    cudaMalloc(&unit_texts, ctx.ranks * bytes);
    cublasCreate(&blas);
    cublasSetStream(blas, ctx.stream);
  }

  ~Kernel() {
    cublasDestroy(blas);
    cudaFree(unit_image);
    cudaFree(unit_texts);
  }

  void step(cuco_ray::Context& ctx) {
    const int batch = ctx.dim("batch"), dim = ctx.dim("dim"), total = ctx.ranks * batch;
    bf16* dlogits = ctx.tensor("dlogits").as<bf16>();
    float* loss = ctx.tensor("loss").as<float>();
    bf16* mine = unit_texts + size_t(ctx.rank) * batch * dim;

    normalize<<<(2 * batch + kWarps - 1) / kWarps, kThreads, 0, ctx.stream>>>(
        reinterpret_cast<const Pack*>(ctx.tensor("image").as<const bf16>()),
        reinterpret_cast<const Pack*>(ctx.tensor("text").as<const bf16>()), reinterpret_cast<Pack*>(unit_image),
        reinterpret_cast<Pack*>(mine), loss, batch, dim / 8);
    ncclAllGather(mine, unit_texts, size_t(batch) * dim, ncclBfloat16, ctx.comm, ctx.stream);
    const float one = 1, zero = 0;
    cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, total, batch, dim, &one, unit_texts, CUDA_R_16BF, dim, unit_image,
                 CUDA_R_16BF, dim, &zero, dlogits, CUDA_R_16BF, total, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    sigmoid_loss<<<batch, kThreads, 0, ctx.stream>>>(
        reinterpret_cast<Pack*>(dlogits), ctx.tensor("scale").as<const float>(), ctx.tensor("bias").as<const float>(),
        loss, total / 8, ctx.rank * batch);
    ncclAllReduce(loss, loss, 1, ncclFloat, ncclSum, ctx.comm, ctx.stream);
  }
};
CUCO_KERNEL(Kernel)
