// cuBLAS set up for a step: on the rank's stream, tuned for its SMs, and allocating nothing once built.
// A step that uses it calls ctx.before_waiting_kernel() on every rank before it launches a kernel that waits for peers.
#pragma once
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <stdexcept>
#include <string>

#include <cuco_ray/context.cuh>

namespace cuco_ray {

using bf16 = __nv_bfloat16;

// Construct it in the kernel's constructor, on every rank. It serves one stream: ctx.stream unless given another.
class Blas {
 public:
  explicit Blas(Context& ctx) : Blas(ctx, ctx.stream) {}

  Blas(Context& ctx, cudaStream_t stream) {
    const Tensor workspace = ctx.scratch(workspace_bytes);
    check(cublasCreate(&handle_), "cublasCreate");
    check(cublasSetStream(handle_, stream), "cublasSetStream");  // resets the workspace, so it goes first
    check(cublasSetWorkspace(handle_, workspace.data, workspace_bytes), "cublasSetWorkspace");
    check(cublasSetSmCountTarget(handle_, ctx.sms), "cublasSetSmCountTarget");
  }

  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas() { cublasDestroy(handle_); }

  // c[m, n] = a[m, k] * b[n, k]^T, all row-major, summed in float32: PyTorch's linear(a, b).
  void linear(const bf16* a, const bf16* b, bf16* c, int m, int n, int k) const {
    if (m == 0) return;
    const float one = 1, zero = 0;
    check(cublasGemmEx(handle_, CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &one, b, CUDA_R_16BF, k, a, CUDA_R_16BF, k, &zero, c,
                       CUDA_R_16BF, n, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "cublasGemmEx");
  }

  cublasHandle_t handle() const { return handle_; }

 private:
#ifdef CUCO_SIM
  static constexpr size_t workspace_bytes = 256;
#else
  static constexpr size_t workspace_bytes = 32 << 20;  // what NVIDIA recommends for Hopper
#endif

  static void check(cublasStatus_t status, const char* call) {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw std::runtime_error(std::string(call) + " failed with status " + std::to_string(int(status)));
  }

  cublasHandle_t handle_;
};

}  // namespace cuco_ray
