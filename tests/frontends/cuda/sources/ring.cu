// A ring with two buffers, which overlaps on a second stream.
#include <nccl.h>
#include <utility>

struct Ring { int rank, world; ncclComm_t comm; cudaStream_t compute, transfer; cudaEvent_t ready, arrived; };

__global__ void accumulate(const double* block, double* total, int n) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) total[i] += block[i];
}

void ring_sum(double* block, double* spare, double* total, int n, const Ring* ring) {
  for (int hop = 0; hop < ring->world; ++hop) {
    cudaEventRecord(ring->ready, ring->compute);
    cudaStreamWaitEvent(ring->transfer, ring->ready);
    accumulate<<<(n + 63) / 64, 64, 0, ring->compute>>>(block, total, n);
    ncclGroupStart();
    ncclSend(block, n, ncclDouble, (ring->rank + 1) % ring->world, ring->comm, ring->transfer);
    ncclRecv(spare, n, ncclDouble, (ring->rank + ring->world - 1) % ring->world, ring->comm, ring->transfer);
    ncclGroupEnd();
    cudaEventRecord(ring->arrived, ring->transfer);
    cudaStreamWaitEvent(ring->compute, ring->arrived);
    std::swap(block, spare);
  }
}
