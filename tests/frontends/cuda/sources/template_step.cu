#include <nccl.h>

namespace app {

template <class T> __global__ void square(const T* x, T* out, int n) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) out[i] = x[i] * x[i];
}

template <class T>
void exchange(const T* x, T* staged, T* out, int n, int nRanks, ncclComm_t& comm, cudaStream_t stream = 0) {
  square<<<(n * nRanks + 255) / 256, 256, 0, stream>>>(x, staged, n * nRanks);
  ncclGroupStart();
  for (int peer = 0; peer < nRanks; peer++) {
    ncclSend(staged + peer * n, n, ncclFloat, peer, comm, stream);
    ncclRecv(out + peer * n, n, ncclFloat, peer, comm, stream);
  }
  ncclGroupEnd();
}

}  // namespace app
