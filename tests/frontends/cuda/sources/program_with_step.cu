#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <mpi.h>
#include <nccl.h>

#define CHECK(call) do { if ((call) != 0) { printf("failed: %s\n", #call); exit(1); } } while (0)
#define WIDTH 256

__global__ void fill(float* x, int n) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) x[i] = i;
}

__global__ void scale_rows(const float* x, const float* gain, float* out, int tokens, int width, float factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < tokens * width) out[i] = factor * gain[i % width] * x[i];
}

static void scatter_sums(const float* from, float* to, size_t count, ncclComm_t comm, cudaStream_t stream) {
  CHECK(ncclReduceScatter(from, to, count, ncclFloat, ncclSum, comm, stream));
}

void layer(const float* x, const float* gain, float* partial, float* y, int tokens, int width, float factor,
           int world_size, ncclComm_t comm, cudaStream_t stream) {
  const size_t total = (size_t)tokens * width;
  scale_rows<<<(total + 255) / 256, 256, 0, stream>>>(x, gain, partial, tokens, width, factor);
  scatter_sums(partial, y, total / world_size, comm, stream);
}

static ncclComm_t connect(int rank, int size) {
  ncclUniqueId id;
  ncclComm_t comm;
  if (rank == 0) ncclGetUniqueId(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclCommInitRank(&comm, size, id, rank);
  return comm;
}

int main(int argc, char** argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  ncclComm_t comm = connect(rank, size);
  const int rows = 1 << 11;
  const size_t bytes = rows * WIDTH * sizeof(float);
  float *d_x, *d_gain, *d_partial, *d_y;
  cudaMalloc((void**)&d_x, bytes);
  cudaMalloc(&d_gain, WIDTH * sizeof(float));
  cudaMalloc(&d_partial, bytes);
  cudaMalloc(&d_y, bytes / size);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  fill<<<rows, WIDTH, 0, stream>>>(d_x, rows * WIDTH);
  for (int i = 0; i < 10; ++i) layer(d_x, d_gain, d_partial, d_y, rows, WIDTH, 0.5f, size, comm, stream);
  MPI_Finalize();
}
