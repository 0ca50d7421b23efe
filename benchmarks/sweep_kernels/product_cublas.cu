// product.cu's product by cuBLASLt, with the algorithm that its heuristic ranks at `choice` for this rank's SMs.
#include <algorithm>
#include <cublasLt.h>
#include <stdexcept>

#include <cuco_ray/kernel.cuh>

struct Kernel {
  cublasLtHandle_t handle;
  cuco_ray::Tensor workspace;

  explicit Kernel(cuco_ray::Context& ctx) : workspace(ctx.scratch(32 << 20)) { cublasLtCreate(&handle); }

  void step(cuco_ray::Context& ctx) {
    constexpr cudaDataType types[] = {CUDA_R_16BF, CUDA_R_16F, CUDA_R_8F_E4M3, CUDA_R_32F};
    const cudaDataType in = types[ctx.dim("operands")], out = types[ctx.dim("result")];
    const int64_t m = ctx.dim("m"), n = ctx.dim("n"), k = ctx.dim("k");
    const bool a_by_k = ctx.dim("layout") == 2, b_by_k = ctx.dim("layout") != 0;

    // Column-major, so b comes first.
    cublasLtMatmulDesc_t product;
    cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
      cublasLtMatmulDescSetAttribute(product, name, &value, sizeof value);
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, b_by_k ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, a_by_k ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, ctx.sms);
    if (in == CUDA_R_8F_E4M3) {
      set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, ctx.tensor("b_scales").data);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, ctx.tensor("a_scales").data);
      if (ctx.dim("scales") == 2)
        for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
          set(mode, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    }
    cublasLtMatrixLayout_t a, b, c;
    cublasLtMatrixLayoutCreate(&b, in, b_by_k ? n : k, b_by_k ? k : n, b_by_k ? n : k);
    cublasLtMatrixLayoutCreate(&a, in, a_by_k ? m : k, a_by_k ? k : m, a_by_k ? m : k);
    cublasLtMatrixLayoutCreate(&c, out, n, m, n);
    cublasLtMatmulPreference_t wishes;
    cublasLtMatmulPreferenceCreate(&wishes);
    cublasLtMatmulPreferenceSetAttribute(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace.bytes, sizeof(size_t));
    cublasLtMatmulHeuristicResult_t ranked[8];
    int count = 0;
    cublasLtMatmulAlgoGetHeuristic(handle, product, b, a, c, c, wishes, ctx.dim("choice") + 1, ranked, &count);
    const float one = 1, zero = 0;
    void* result = ctx.tensor("c").data;
    if (!count || cublasLtMatmul(handle, product, &one, ctx.tensor("b").data, b, ctx.tensor("a").data, a, &zero, result, c, result, c,
                                 &ranked[count - 1].algo, workspace.data, workspace.bytes, ctx.stream))
      throw std::runtime_error("cuBLASLt has no such product");
    for (const cublasLtMatrixLayout_t layout : {a, b, c}) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulPreferenceDestroy(wishes);
    cublasLtMatmulDescDestroy(product);
  }
};
CUCO_KERNEL(Kernel)
