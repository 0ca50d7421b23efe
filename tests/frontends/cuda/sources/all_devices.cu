// One process drives every GPU.
#include <nccl.h>

#include <vector>

struct Gpu {
  int id;
  float *x, *all;
  cudaStream_t stream;
};

__global__ void scale(const float* x, float* y, float k, int n) {
  if (int i = blockIdx.x * 64 + threadIdx.x; i < n) y[i] = k * x[i];
}

int main() {
  int count, n = 4096;
  cudaGetDeviceCount(&count);
  ncclComm_t* comms = (ncclComm_t*)malloc(count * sizeof(ncclComm_t));
  ncclCommInitAll(comms, count, nullptr);
  std::vector<Gpu> gpus(count);
  for (int i = 0; i < count; ++i) {
    cudaSetDevice(gpus[i].id = i);
    cudaStreamCreate(&gpus[i].stream);
    cudaMalloc(&gpus[i].x, n * sizeof(float));
    cudaMalloc(&gpus[i].all, count * n * sizeof(float));
  }
  for (int turn = 0; turn < 100; ++turn) {
    float k = 2;
    for (Gpu& g : gpus) {
      cudaSetDevice(g.id);
      scale<<<(n + 63) / 64, 64, 0, g.stream>>>(g.x, g.all + g.id * n, k, n);
    }
    ncclGroupStart();
    for (int i = 0; i < count; ++i) ncclAllGather(gpus[i].all + i * n, gpus[i].all, n, ncclFloat, comms[i], gpus[i].stream);
    ncclGroupEnd();
  }
}
