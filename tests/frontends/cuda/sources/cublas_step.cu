#include <cublas_v2.h>
#include <nccl.h>

void step(cublasHandle_t blas, const float* a, const float* b, float* __restrict__ c, int64_t m, int myRank,
          ncclComm_t comm, cudaStream_t stream) {
  const float one = 1, zero = 0;
  float* mine = c + myRank * m * m;
  cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, m, m, m, &one, b, m, a, m, &zero, mine, m);
  ncclAllGather(mine, c, m * m, ncclFloat, comm, stream);
}
