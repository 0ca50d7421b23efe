#include <cuco_ray/blas.cuh>
#include <cuco_ray/kernel.cuh>
#include <cuda_fp16.h>

#define CHECK(call) \
  do { if (int(call)) throw std::runtime_error(#call); } while (0)

__global__ void relu(half* values, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] = half(fmaxf(float(values[i]), 0));
}

// c[rows, columns] = a[rows, depth] * b[depth, columns]
static cublasStatus_t matmul(cublasHandle_t handle, const half* a, const half* b, half* c, int rows, int columns, int depth) {
  const float alpha = 1.f, beta = 0.f;
  return cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, columns, rows, depth, &alpha, b, CUDA_R_16F, columns, a, CUDA_R_16F,
                      depth, &beta, c, CUDA_R_16F, columns, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

static void forward(cublasHandle_t handle, ncclComm_t comm, cudaStream_t stream, const half* x, const half* up, const half* down,
                    half* all, half* middle, half* y, int tokens, int hidden, int inner, int world) {
  const size_t share = size_t(tokens / world) * hidden;
  CHECK(ncclAllGather(x, all, share * sizeof(half), ncclChar, comm, stream));
  CHECK(matmul(handle, all, up, middle, tokens, inner, hidden));
  relu<<<1, 64, 0, stream>>>(middle, tokens * inner);
  CHECK(matmul(handle, middle, down, all, tokens, hidden, inner));
  CHECK(ncclReduceScatter(all, y, share, ncclHalf, ncclSum, comm, stream));
}

struct Kernel {
  cuco_ray::Blas blas;
  half *all, *middle;

  explicit Kernel(cuco_ray::Context& ctx) : blas(ctx) {
    all = ctx.scratch(2 * ctx.dim("tokens") * ctx.dim("hidden")).as<half>();
    cudaMalloc(&middle, 2 * ctx.dim("tokens") * ctx.dim("inner"));
  }

  void step(cuco_ray::Context& ctx) {
    forward(blas.handle(), ctx.comm, ctx.stream, ctx.tensor("x").as<half>(), static_cast<half*>(ctx.tensor("up").data),
            (half*)ctx.tensor("down").data, all, middle, ctx.tensor("y").as<half>(), ctx.dim("tokens"), ctx.dim("hidden"),
            ctx.dim("inner") / ctx.ranks, ctx.ranks);
  }
};
CUCO_KERNEL(Kernel)
