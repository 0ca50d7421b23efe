// cuBLAS's and cuBLASLt's products, and the work of other libraries.
#include <cuco_sim/cublas_api.h>

#include "matrices.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
};

namespace sim {
namespace {

using cuco_sim::Gemm;
using cuco_sim::GemmOperand;
using cuco_sim::Matrix;
using cuco_sim::Type;

Type type_from(cudaDataType type) {
  switch (type) {
    case CUDA_R_64F: return Type::f64;
    case CUDA_R_16F: return Type::f16;
    case CUDA_R_16BF: return Type::bf16;
    case CUDA_R_8F_E4M3: return Type::e4m3;
    case CUDA_R_8F_E5M2: return Type::e5m2;
    case CUDA_R_8I: return Type::i8;
    case CUDA_R_8U: return Type::u8;
    case CUDA_R_32I: return Type::i32;
    default: return Type::f32;
  }
}

// A library spreads the arithmetic and the least possible traffic evenly over the rank's SMs.
void charge_library(double bytes) {
  const double start = self->time, flops = spent.tensor_flops / machine.sms;
  double end = start;
  for (Sm& sm : self->rank->sms)
    end = std::max({end, sm.tensor_cores.serve(start, flops / machine.tensor_flops),
                    sm.memory.serve(start, bytes / machine.sms / machine.memory_bandwidth)});
  pause((end - start + 2 * machine.memory_latency) * slowdown());
}

double read_number(Type type, const void* first, size_t index = 0) {
  const char* at = static_cast<const char*>(first) + index * size_of(type);
  access(at, size_of(type), kUncached);
  return load_number(type, at);
}

Matrix batch_of(const GemmOperand& operand, int batch, bool listed) {
  const Type type = type_from(operand.type);
  const char* const* list = static_cast<const char* const*>(operand.data);
  if (listed) access(list + batch, sizeof *list, kUncached);
  return {listed ? list[batch] : static_cast<const char*>(operand.data) + batch * operand.batch_stride * size_of(type),
          type, operand.by_rows ? operand.leading : 1, operand.by_rows ? 1 : operand.leading};
}

double activated(const Gemm& gemm, double x) {
  if (gemm.gelu) return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
  return gemm.relu && x < 0 ? 0 : x;
}

void run_batch(const Gemm& gemm, int batch, double alpha, double beta) {
  const int m = gemm.d.rows, n = gemm.d.cols, k = gemm.a.cols;
  const auto matrix = [&](const GemmOperand& operand) { return batch_of(operand, batch, gemm.listed); };
  const Matrix c = matrix(gemm.c), d = matrix(gemm.d);
  const bool scaled = gemm.scales[0].data || gemm.scales[1].data || gemm.scales[2].data;
  if (!scaled && !gemm.bias && !gemm.relu && !gemm.gelu && (!beta || c.data == d.data))
    return multiply(m, n, k, matrix(gemm.a), matrix(gemm.b), d, alpha, beta);

  std::vector<double> sums(size_t(m) * n);
  multiply(m, n, k, matrix(gemm.a), matrix(gemm.b), {sums.data(), Type::f64, n, 1}, alpha, 0);
  const auto scale = [&](int which, int index) {
    const auto [data, vector] = gemm.scales[which];
    return data ? read_number(Type::f32, data, vector ? index : 0) : 1;
  };
  std::vector<double> of_columns(n);
  for (int col = 0; col < n; ++col) of_columns[col] = scale(1, col);
  if (beta) access_matrix(c, m, n, kUncached);
  access_matrix(d, m, n, kWrite);
  for (int row = 0; row < m; ++row) {
    const double of_row = scale(0, row), of_result = scale(2, 0);
    const double bias = gemm.bias ? read_number(type_from(gemm.bias_type), gemm.bias, row) : 0;
    for (int col = 0; col < n; ++col) {
      const double old = beta ? beta * load_number(c.type, element(c, size_of(c.type), row, col)) : 0;
      store_number(d.type, element(d, size_of(d.type), row, col),
                   of_result * activated(gemm, of_row * of_columns[col] * sums[size_t(row) * n + col] + old + bias));
    }
  }
  work += 20 * sums.size();
}

void check_sizes(const Gemm& gemm) {
  const auto fits = [](const GemmOperand& x) {
    return std::min(x.rows, x.cols) >= 0 && x.leading >= (x.by_rows ? x.cols : x.rows);
  };
  const auto &a = gemm.a, &b = gemm.b, &d = gemm.d;
  if (!fits(a) || !fits(b) || !fits(d) || a.cols != b.rows || a.rows != d.rows || b.cols != d.cols)
    fail("crash",
         "cuBLAS refuses to multiply %ld by %ld and %ld by %ld into %ld by %ld, with lda %ld, ldb %ld and ldc %ld. Its "
         "matrices are column-major",
         a.rows, a.cols, b.rows, b.cols, d.rows, d.cols, a.leading, b.leading, d.leading);
}

cudaDataType scalars_of(cublasComputeType_t compute) {
  return compute == CUBLAS_COMPUTE_16F   ? CUDA_R_16F
         : compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F
         : compute == CUBLAS_COMPUTE_32I ? CUDA_R_32I
                                         : CUDA_R_32F;
}

}  // namespace
}  // namespace sim

void cuco_sim::enqueue_gemm(cudaStream_t stream, const Gemm& gemm) {
  ENTER();
  check_sizes(gemm);
  const Type scalars = type_from(gemm.scalars);
  const bool on_device = is_device_memory(gemm.alpha);
  const double alpha = on_device ? 0 : load_number(scalars, gemm.alpha),
               beta = on_device ? 0 : load_number(scalars, gemm.beta);
  sim::submit(stream, "a cuBLAS GEMM", 2 * machine.host_launch, [=] {
    pause(machine.launch_gap);
    for (int batch = 0; batch < gemm.batches && !mode.scouting; ++batch)
      run_batch(gemm, batch, on_device ? read_number(scalars, gemm.alpha) : alpha,
                on_device ? read_number(scalars, gemm.beta) : beta);
    const auto bytes = [](const GemmOperand& x) { return double(x.rows) * x.cols * size_of(type_from(x.type)); };
    charge_library(gemm.batches * (bytes(gemm.a) + bytes(gemm.b) + bytes(gemm.d)));
  });
}

void cuco_sim::enqueue_work(const char* what, cudaStream_t stream, double bytes, void* closure, void (*run)(void*),
                            void (*drop)(void*)) {
  ENTER();
  sim::submit(stream, what, machine.host_launch, [=, kept = std::shared_ptr<void>(closure, drop)] {
    pause(machine.launch_gap);
    run(kept.get());
    charge_library(bytes);
  });
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  ENTER();
  constructor_only("cublasCreate");
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasGetStream(cublasHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                                          long long stride_a, const void* b, cudaDataType b_type, int ldb,
                                          long long stride_b, const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batches, cublasComputeType_t compute,
                                          cublasGemmAlgo_t) {
  ENTER();
  const GemmOperand result{c, c_type, m, n, ldc, false, stride_c};
  cuco_sim::enqueue_gemm(handle->stream, {{a, a_type, m, k, lda, op_a != 0, stride_a},
                                          {b, b_type, k, n, ldb, op_b != 0, stride_b},
                                          result,
                                          result,
                                          batches,
                                          scalars_of(compute),
                                          alpha,
                                          beta});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n,
                                   int k, const void* alpha, const void* const* a, cudaDataType a_type, int lda,
                                   const void* const* b, cudaDataType b_type, int ldb, const void* beta, void* const* c,
                                   cudaDataType c_type, int ldc, int batches, cublasComputeType_t compute,
                                   cublasGemmAlgo_t) {
  ENTER();
  const GemmOperand result{c, c_type, m, n, ldc};
  cuco_sim::enqueue_gemm(handle->stream, {{a, a_type, m, k, lda, op_a != 0},
                                          {b, b_type, k, n, ldb, op_b != 0},
                                          result,
                                          result,
                                          batches,
                                          scalars_of(compute),
                                          alpha,
                                          beta,
                                          true});
  return CUBLAS_STATUS_SUCCESS;
}
