// cuBLAS's batched product on strided views, for the baselines of PyTorch steps.
#pragma once
#include <cuco_ray/blas.cuh>
#include <cuco_ray/loops.cuh>

namespace cuco_ray::loops {

// The strides between matrices, rows and columns. One of the last two is 1.
template <class T> struct Strided {
  T* data;
  int64_t batch, row, column;
};
template <class T> Strided<T> strided(T* data, int64_t batch, int64_t row, int64_t column) { return {data, batch, row, column}; }

namespace detail {

template <class T, class U = std::remove_const_t<T>>
constexpr cudaDataType blas_type = std::is_same_v<U, bf16> ? CUDA_R_16BF : std::is_same_v<U, f16> ? CUDA_R_16F : sizeof(U) == 4 ? CUDA_R_32F : CUDA_R_64F;

struct Operand {
  cublasOperation_t op;
  int leading;

  // cuBLAS is column-major, so it sees a row-major matrix as its transpose. An axis of one element has any stride.
  template <class T> Operand(Strided<T> matrix, int64_t rows, int64_t columns) {
    const bool row_major = columns == 1 || (matrix.column == 1 && (rows == 1 || matrix.row >= columns));
    op = row_major ? CUBLAS_OP_N : CUBLAS_OP_T;
    leading = row_major ? (rows == 1 ? columns : matrix.row) : matrix.column;
  }
};

}  // namespace detail

// c[batches, m, n] = a[batches, m, k] * b[batches, k, n], with c dense. Sums have 32 bits, or 64 for doubles.
template <class A, class B, class C>
void multiply(const Blas& blas, Strided<A> a, Strided<B> b, C* c, int64_t batches, int64_t m, int64_t n, int64_t k) {
  if (!batches || !m || !n) return;
  const std::conditional_t<sizeof(C) == 8, double, float> one = 1, zero = 0;
  const detail::Operand left(a, m, k), right(b, k, n);
  const cublasComputeType_t compute = sizeof(C) == 8 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  constexpr cudaDataType in = detail::blas_type<A>, out = detail::blas_type<C>;
  const cublasStatus_t status =
      batches == 1 ? cublasGemmEx(blas.handle(), right.op, left.op, n, m, k, &one, b.data, in, right.leading, a.data, in,
                                  left.leading, &zero, c, out, n, compute, CUBLAS_GEMM_DEFAULT)
                   : cublasGemmStridedBatchedEx(blas.handle(), right.op, left.op, n, m, k, &one, b.data, in, right.leading,
                                                b.batch, a.data, in, left.leading, a.batch, &zero, c, out, n, m * n,
                                                batches, compute, CUBLAS_GEMM_DEFAULT);
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error("cuBLAS failed with status " + std::to_string(int(status)));
}

}  // namespace cuco_ray::loops
