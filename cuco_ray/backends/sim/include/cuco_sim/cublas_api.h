// cuBLAS's GEMM calls.
#pragma once
#include "numbers.h"

using cublasHandle_t = struct cublasContext*;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE = 7, CUBLAS_STATUS_NOT_SUPPORTED = 15 };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT = -1, CUBLAS_GEMM_DFALT = -1, CUBLAS_GEMM_DEFAULT_TENSOR_OP = 99 };
enum cublasMath_t {
  CUBLAS_DEFAULT_MATH,
  CUBLAS_TENSOR_OP_MATH,
  CUBLAS_PEDANTIC_MATH,
  CUBLAS_TF32_TENSOR_OP_MATH,
  CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
};
enum cublasComputeType_t {
  CUBLAS_COMPUTE_16F = 64,
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_32F_PEDANTIC,
  CUBLAS_COMPUTE_64F,
  CUBLAS_COMPUTE_32I = 72,
  CUBLAS_COMPUTE_32F_FAST_16F = 74,
  CUBLAS_COMPUTE_32F_FAST_16BF,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77
};

enum cublasPointerMode_t { CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE };
enum cublasAtomicsMode_t { CUBLAS_ATOMICS_NOT_ALLOWED, CUBLAS_ATOMICS_ALLOWED };

namespace cuco_sim {

struct GemmOperand {
  const void* data;
  cudaDataType type;
  int64_t rows, cols, leading;  // as it enters the product
  bool by_rows;
  int64_t batch_stride;
};

// d = scale_d activation(alpha scale_a scale_b a b + beta c + bias), for each batch
struct Gemm {
  GemmOperand a, b, c, d;
  int batches;
  cudaDataType scalars;  // the type of alpha and beta, which may lie in device memory
  const void *alpha, *beta;
  bool listed = false;  // each operand's data is a device array with a pointer for each batch
  struct {
    const float* data;
    bool vector;  // one for each row of a, or column of b
  } scales[3] = {};
  const void* bias = nullptr;  // one for each row
  cudaDataType bias_type = CUDA_R_32F;
  bool relu = false, gelu = false;
};
void enqueue_gemm(cudaStream_t, const Gemm&);

}  // namespace cuco_sim

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t*);
cublasStatus_t cublasDestroy(cublasHandle_t);
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t);
cublasStatus_t cublasGetStream(cublasHandle_t, cudaStream_t*);
inline cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetSmCountTarget(cublasHandle_t, int) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetPointerMode(cublasHandle_t, cublasPointerMode_t) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasSetAtomicsMode(cublasHandle_t, cublasAtomicsMode_t) { return CUBLAS_STATUS_SUCCESS; }
inline const char* cublasGetStatusName(cublasStatus_t status) {
  return status ? "CUBLAS_STATUS_FAILED" : "CUBLAS_STATUS_SUCCESS";
}
inline const char* cublasGetStatusString(cublasStatus_t status) { return status ? "cuBLAS failed" : "success"; }

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType, int lda, long long stride_a,
                                          const void* b, cudaDataType, int ldb, long long stride_b, const void* beta,
                                          void* c, cudaDataType, int ldc, long long stride_c, int batches,
                                          cublasComputeType_t, cublasGemmAlgo_t);
cublasStatus_t cublasGemmBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k,
                                   const void* alpha, const void* const* a, cudaDataType, int lda, const void* const* b,
                                   cudaDataType, int ldb, const void* beta, void* const* c, cudaDataType, int ldc,
                                   int batches, cublasComputeType_t, cublasGemmAlgo_t);
}

CUCO_SIM_INLINE cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                                            int m, int n, int k, const void* alpha, const void* a, cudaDataType a_type,
                                            int lda, const void* b, cudaDataType b_type, int ldb, const void* beta,
                                            void* c, cudaDataType c_type, int ldc, cublasComputeType_t compute,
                                            cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta, c,
                                    c_type, ldc, 0, 1, compute, algorithm);
}

#define CUCO_SIM_GEMM(name, T, type, compute)                                                                         \
  CUCO_SIM_INLINE cublasStatus_t name##StridedBatched(                                                                \
      cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const T* alpha,     \
      const T* a, int lda, long long stride_a, const T* b, int ldb, long long stride_b, const T* beta, T* c, int ldc, \
      long long stride_c, int batches) {                                                                              \
    return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, type, lda, stride_a, b, type, ldb,       \
                                      stride_b, beta, c, type, ldc, stride_c, batches, compute, CUBLAS_GEMM_DEFAULT); \
  }                                                                                                                   \
  CUCO_SIM_INLINE cublasStatus_t name(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,   \
                                      int n, int k, const T* alpha, const T* a, int lda, const T* b, int ldb,         \
                                      const T* beta, T* c, int ldc) {                                                 \
    return name##StridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);        \
  }
CUCO_SIM_GEMM(cublasHgemm, __half, CUDA_R_16F, CUBLAS_COMPUTE_16F)
CUCO_SIM_GEMM(cublasSgemm, float, CUDA_R_32F, CUBLAS_COMPUTE_32F)
CUCO_SIM_GEMM(cublasDgemm, double, CUDA_R_64F, CUBLAS_COMPUTE_64F)
#undef CUCO_SIM_GEMM

// The vectors are matrices of one row.
CUCO_SIM_INLINE cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t op, int m, int n,
                                           const float* alpha, const float* a, int lda, const float* x, int x_step,
                                           const float* beta, float* y, int y_step) {
  return cublasSgemm(handle, CUBLAS_OP_N, op ? CUBLAS_OP_N : CUBLAS_OP_T, 1, op ? n : m, op ? m : n, alpha, x, x_step,
                     a, lda, beta, y, y_step);
}

// Older programs give a data type as the type of the sums.
CUCO_SIM_INLINE cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                                            int m, int n, int k, const void* alpha, const void* a, cudaDataType a_type,
                                            int lda, const void* b, cudaDataType b_type, int ldb, const void* beta,
                                            void* c, cudaDataType c_type, int ldc, cudaDataType sums,
                                            cublasGemmAlgo_t algorithm) {
  const cublasComputeType_t compute = sums == CUDA_R_16F   ? CUBLAS_COMPUTE_16F
                                      : sums == CUDA_R_64F ? CUBLAS_COMPUTE_64F
                                      : sums == CUDA_R_32I ? CUBLAS_COMPUTE_32I
                                                           : CUBLAS_COMPUTE_32F;
  return cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute,
                      algorithm);
}
