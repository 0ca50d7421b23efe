// A training loop as tutorials write it: default stream, a clock, a look at the loss now and then.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mpi.h>
#include <nccl.h>
#include <vector>

#define N (1 << 20)
#define CHECK(call) do { if ((call) != 0) { printf("%s failed\n", #call); MPI_Abort(MPI_COMM_WORLD, 1); } } while (0)

__constant__ float c_momentum;

__global__ void fill(float* x, int n, float v) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) x[i] = v;
}
__global__ void gradient(float* x, float* w, float* g, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) g[i] = w[i] - x[i];
}
__global__ void descend(float* w, float* velocity, float* g, int n, float rate) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    velocity[i] = c_momentum * velocity[i] + g[i];
    w[i] -= rate * velocity[i];
  }
}

int main(int argc, char** argv) {
  int me, np;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &me);
  MPI_Comm_size(MPI_COMM_WORLD, &np);
  ncclUniqueId id;
  if (me == 0) ncclGetUniqueId(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t comm;
  CHECK(ncclCommInitRank(&comm, np, id, me));

  float *x, *w, *velocity, *local, *summed;
  for (float** each : {&x, &w, &velocity, &local, &summed}) CHECK(cudaMalloc(each, N * sizeof(float)));
  std::vector<float> batch(N), seen(N);
  const float momentum = 0.9f, rate = 0.01f;
  cudaMemcpyToSymbol(c_momentum, &momentum, sizeof momentum);
  fill<<<4, 64>>>(w, N, 1);
  CHECK(ncclBroadcast(w, w, N, ncclFloat, 0, comm, 0));

  for (int epoch = 0; epoch < 3; ++epoch) {
    auto began = std::chrono::steady_clock::now();
    for (int it = 0; it < 1000; ++it) {
      CHECK(cudaMemcpy(x, batch.data(), N * sizeof(float), cudaMemcpyHostToDevice));
      gradient<<<4, 64>>>(x, w, local, N);
      CHECK(cudaDeviceSynchronize());
      CHECK(MPI_Barrier(MPI_COMM_WORLD));
      CHECK(ncclAllReduce(local, summed, N, ncclFloat, ncclSum, comm, 0));
      if (me == 0 && it % 100 == 0) printf("step %d\n", it);
      descend<<<4, 64>>>(w, velocity, summed, N, rate / np);
    }
    CHECK(cudaMemcpy(seen.data(), w, N * sizeof(float), cudaMemcpyDeviceToHost));
    printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  MPI_Finalize();
}
