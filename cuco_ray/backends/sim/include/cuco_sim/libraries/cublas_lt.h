// cuBLASLt's matmul, with its scales and its epilogues for inference.
#pragma once

enum cublasLtOrder_t { CUBLASLT_ORDER_COL, CUBLASLT_ORDER_ROW };
enum cublasLtEpilogue_t {
  CUBLASLT_EPILOGUE_DEFAULT = 1,
  CUBLASLT_EPILOGUE_RELU = 2,
  CUBLASLT_EPILOGUE_BIAS = 4,
  CUBLASLT_EPILOGUE_RELU_BIAS = 6,
  CUBLASLT_EPILOGUE_GELU = 32,
  CUBLASLT_EPILOGUE_GELU_BIAS = 36,
  // These are for training, and do not run here.
  CUBLASLT_EPILOGUE_RELU_AUX = 130,
  CUBLASLT_EPILOGUE_RELU_AUX_BIAS = 134,
  CUBLASLT_EPILOGUE_DRELU = 136,
  CUBLASLT_EPILOGUE_GELU_AUX = 160,
  CUBLASLT_EPILOGUE_GELU_AUX_BIAS = 164,
  CUBLASLT_EPILOGUE_DGELU = 192,
  CUBLASLT_EPILOGUE_BGRADA = 256,
  CUBLASLT_EPILOGUE_BGRADB = 512
};
enum cublasLtPointerMode_t { CUBLASLT_POINTER_MODE_HOST, CUBLASLT_POINTER_MODE_DEVICE };
enum cublasLtMatmulMatrixScale_t {
  CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F,
  CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F = 3
};
enum cublasLtMatmulDescAttributes_t {
  CUBLASLT_MATMUL_DESC_COMPUTE_TYPE,
  CUBLASLT_MATMUL_DESC_SCALE_TYPE,
  CUBLASLT_MATMUL_DESC_POINTER_MODE,
  CUBLASLT_MATMUL_DESC_TRANSA,
  CUBLASLT_MATMUL_DESC_TRANSB,
  CUBLASLT_MATMUL_DESC_EPILOGUE,
  CUBLASLT_MATMUL_DESC_BIAS_POINTER,
  CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
  CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
  CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
  CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
  CUBLASLT_MATMUL_DESC_FAST_ACCUM,
  CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
  CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
  CUBLASLT_MATMUL_DESC_D_SCALE_POINTER,
  CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
  CUBLASLT_MATMUL_DESC_B_SCALE_MODE
};
enum cublasLtMatrixLayoutAttribute_t {
  CUBLASLT_MATRIX_LAYOUT_TYPE,
  CUBLASLT_MATRIX_LAYOUT_ORDER,
  CUBLASLT_MATRIX_LAYOUT_ROWS,
  CUBLASLT_MATRIX_LAYOUT_COLS,
  CUBLASLT_MATRIX_LAYOUT_LD,
  CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
  CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
};
enum cublasLtMatmulPreferenceAttributes_t {
  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES
};

namespace cuco_sim {

// A descriptor is its attributes' values, by their numbers.
template <class Attribute> struct Attributes {
  int64_t values[20];

  static cublasStatus_t create(Attributes** made, Attributes first = {}) {
    return *made = new Attributes(first), CUBLAS_STATUS_SUCCESS;
  }
  cublasStatus_t destroy() { return delete this, CUBLAS_STATUS_SUCCESS; }
  cublasStatus_t set(Attribute which, const void* value, size_t bytes) {
    if (bytes > sizeof *values) return CUBLAS_STATUS_INVALID_VALUE;
    values[which] = 0;
    return memcpy(values + which, value, bytes), CUBLAS_STATUS_SUCCESS;
  }
  template <class T = int64_t> T get(Attribute which) const { return (T)values[which]; }
};

}  // namespace cuco_sim

using cublasLtHandle_t = struct cublasLtContext*;
using cublasLtMatmulDesc_t = cuco_sim::Attributes<cublasLtMatmulDescAttributes_t>*;
using cublasLtMatrixLayout_t = cuco_sim::Attributes<cublasLtMatrixLayoutAttribute_t>*;
using cublasLtMatmulPreference_t = cuco_sim::Attributes<cublasLtMatmulPreferenceAttributes_t>*;
struct cublasLtMatmulAlgo_t {
  uint64_t data[8];
};
struct cublasLtMatmulHeuristicResult_t {
  cublasLtMatmulAlgo_t algo;
  size_t workspaceSize;
  cublasStatus_t state;
  float wavesCount;
};

inline cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return *handle = reinterpret_cast<cublasLtHandle_t>(handle), CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasLtDestroy(cublasLtHandle_t) { return CUBLAS_STATUS_SUCCESS; }
inline const char* cublasLtGetStatusString(cublasStatus_t status) { return cublasGetStatusString(status); }

inline cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                               cudaDataType scale) {
  return (*made)->create(made, {{compute, scale, 0, CUBLAS_OP_N, CUBLAS_OP_N, CUBLASLT_EPILOGUE_DEFAULT, 0, -1}});
}
inline cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type, int64_t rows,
                                                 int64_t cols, int64_t leading) {
  return (*made)->create(made, {{type, CUBLASLT_ORDER_COL, rows, cols, leading, 1}});
}
inline cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) { return (*made)->create(made); }

#define CUCO_SIM_DESCRIPTOR(name, Attribute)                                                                        \
  inline cublasStatus_t name##Destroy(name##_t descriptor) { return descriptor->destroy(); }                        \
  inline cublasStatus_t name##SetAttribute(name##_t descriptor, Attribute which, const void* value, size_t bytes) { \
    return descriptor->set(which, value, bytes);                                                                    \
  }
CUCO_SIM_DESCRIPTOR(cublasLtMatmulDesc, cublasLtMatmulDescAttributes_t)
CUCO_SIM_DESCRIPTOR(cublasLtMatrixLayout, cublasLtMatrixLayoutAttribute_t)
CUCO_SIM_DESCRIPTOR(cublasLtMatmulPreference, cublasLtMatmulPreferenceAttributes_t)
#undef CUCO_SIM_DESCRIPTOR

inline cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                                     cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                                     cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                                     cublasLtMatmulHeuristicResult_t* results, int* found) {
  *results = {}, *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

CUCO_SIM_INLINE cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t how, const void* alpha,
                                              const void* a, cublasLtMatrixLayout_t of_a, const void* b,
                                              cublasLtMatrixLayout_t of_b, const void* beta, const void* c,
                                              cublasLtMatrixLayout_t of_c, void* d, cublasLtMatrixLayout_t of_d,
                                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  const auto operand = [](const void* data, cublasLtMatrixLayout_t layout, bool transposed) {
    const int64_t rows = layout->get(CUBLASLT_MATRIX_LAYOUT_ROWS), cols = layout->get(CUBLASLT_MATRIX_LAYOUT_COLS);
    return cuco_sim::GemmOperand{data,
                                 layout->get<cudaDataType>(CUBLASLT_MATRIX_LAYOUT_TYPE),
                                 transposed ? cols : rows,
                                 transposed ? rows : cols,
                                 layout->get(CUBLASLT_MATRIX_LAYOUT_LD),
                                 transposed != layout->get<bool>(CUBLASLT_MATRIX_LAYOUT_ORDER),
                                 layout->get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)};
  };
  const int epilogue = how->get(CUBLASLT_MATMUL_DESC_EPILOGUE),
            bias_type = how->get(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
  if (epilogue >= 128)
    cuco_sim::unsupported("this epilogue of cuBLASLt. Use bias, ReLU or GELU, and a kernel for the rest");
  cuco_sim::Gemm gemm{operand(a, of_a, how->get(CUBLASLT_MATMUL_DESC_TRANSA)),
                      operand(b, of_b, how->get(CUBLASLT_MATMUL_DESC_TRANSB)),
                      operand(c, of_c, false),
                      operand(d, of_d, false),
                      of_d->get<int>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
                      how->get<cudaDataType>(CUBLASLT_MATMUL_DESC_SCALE_TYPE),
                      alpha,
                      beta};
  gemm.scales[0] = {how->get<float*>(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER),
                    how->get<bool>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE)};
  gemm.scales[1] = {how->get<float*>(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
                    how->get<bool>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE)};
  gemm.scales[2] = {how->get<float*>(CUBLASLT_MATMUL_DESC_D_SCALE_POINTER)};
  if (epilogue & CUBLASLT_EPILOGUE_BIAS) gemm.bias = how->get<void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  const bool from_fp8 = gemm.a.type >= CUDA_R_8F_E4M3 && gemm.d.type != CUDA_R_16F;
  gemm.bias_type = bias_type >= 0 ? cudaDataType(bias_type) : from_fp8 ? CUDA_R_16BF : gemm.d.type;
  gemm.relu = epilogue & CUBLASLT_EPILOGUE_RELU, gemm.gelu = epilogue & CUBLASLT_EPILOGUE_GELU;
  cuco_sim::enqueue_gemm(stream, gemm);
  return CUBLAS_STATUS_SUCCESS;
}
