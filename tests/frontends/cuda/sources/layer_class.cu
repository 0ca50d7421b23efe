// A tensor-parallel layer as a class, whose group is split off the world.
#include <cublas_v2.h>
#include <mpi.h>
#include <nccl.h>
#include <stdexcept>

namespace model {

struct Config {
  int tokens = 2048, hidden = 1024;
  float scale = 0.5f;
};

template <int THREADS> __global__ void __launch_bounds__(THREADS) add_scaled(const float4* y, float4* residual, int vectors, float scale) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= vectors) return;
  float4 a = y[i], b = residual[i];
  residual[i] = make_float4(b.x + scale * a.x, b.y + scale * a.y, b.z + scale * a.z, b.w + scale * a.w);
}

class RowParallel {
 public:
  RowParallel(const Config& config, ncclComm_t comm, int tp) : config_(config), comm_(comm), slice_(config.hidden / tp) {
    if (config.hidden % tp) throw std::runtime_error("hidden must divide");
    cudaStreamCreate(&stream_);
    cublasCreate(&blas_);
    cublasSetStream(blas_, stream_);
    cudaMalloc(&weight_, sizeof(float) * config.hidden * slice_);
    ncclMemAlloc((void**)&y_, sizeof(float) * config.tokens * config.hidden);
    ncclCommWindowRegister(comm, y_, sizeof(float) * config.tokens * config.hidden, &window_, NCCL_WIN_COLL_SYMMETRIC);
  }
  ~RowParallel() { MPI_Barrier(MPI_COMM_WORLD), cudaFree(weight_); }
  void load(const float* host) { cudaMemcpy(weight_, host, sizeof(float) * config_.hidden * slice_, cudaMemcpyHostToDevice); }
  const float* result() const { return y_; }
  void forward(const float* x, float* residual);

 private:
  Config config_;
  ncclComm_t comm_;
  int slice_;
  cudaStream_t stream_;
  cublasHandle_t blas_;
  ncclWindow_t window_;
  float *weight_, *y_;
};

void RowParallel::forward(const float* x, float* residual) {
  const float one = 1, zero = 0;
  const int count = config_.tokens * config_.hidden;
  cublasSgemm(blas_, CUBLAS_OP_T, CUBLAS_OP_N, config_.hidden, config_.tokens, slice_, &one, weight_, slice_, x, slice_, &zero, y_, config_.hidden);
  ncclAllReduce(y_, y_, count, ncclFloat, ncclSum, comm_, stream_);
  add_scaled<128><<<(count / 4 + 127) / 128, 128, 0, stream_>>>((const float4*)y_, (float4*)residual, count / 4, config_.scale);
}

}  // namespace model

int main(int argc, char** argv) {
  int rank, world;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world);
  const int tp_size = 4;
  ncclUniqueId id;
  ncclComm_t comm;
  ncclCommInitRank(&comm, tp_size, id, rank % tp_size);
  model::Config config;
  model::RowParallel layer(config, comm, tp_size);
  float *x, *residual, *host = new float[config.hidden * config.hidden];
  layer.load(host);
  cudaMalloc(&x, sizeof(float) * config.tokens * config.hidden / tp_size);
  cudaMalloc(&residual, sizeof(float) * config.tokens * config.hidden);
  for (int i = 0; i < 5; ++i) layer.forward(x, residual);
  cudaMemcpy(host, layer.result(), 16, cudaMemcpyDeviceToHost);
}
