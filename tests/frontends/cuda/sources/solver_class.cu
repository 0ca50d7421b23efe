// The habits of C++: a base class, smart pointers, and fields that are const or references.
#include <mpi.h>
#include <nccl.h>

#include <memory>

struct Weights {
  float gain, offsets[2];
};
__constant__ Weights weights;

__global__ void relax(float* u, float dt, int n) {
  if (int i = blockIdx.x * 64 + threadIdx.x; i < n) u[i] += dt * (weights.gain * u[i] + weights.offsets[i % 2]);
}

struct Options {
  int n = 4096;
  float dt = 0.5f;
};

struct Link {
  explicit Link(MPI_Comm mpi) : mpi(mpi) {
    int rank, size;
    ncclUniqueId id;
    MPI_Comm_rank(mpi, &rank);
    MPI_Comm_size(mpi, &size);
    ncclCommInitRank(&comm, size, id, rank);
    cudaStreamCreate(&stream);
  }
  MPI_Comm mpi;
  ncclComm_t comm;
  cudaStream_t stream;
};

class Base {
 public:
  explicit Base(int n) : n_(n), link_(std::make_unique<Link>(MPI_COMM_WORLD)) {}
  virtual void step() = 0;

 protected:
  const int n_;
  std::unique_ptr<Link> link_;
};

class Solver : public Base {
 public:
  explicit Solver(const Options& options) : Base(options.n), options_(options) { cudaMalloc(&u_, n_ * sizeof(float)); }
  void step() override {
    relax<<<(n_ + 63) / 64, 64, 0, link_->stream>>>(u_, options_.dt, n_);
    ncclAllReduce(u_, u_, n_, ncclFloat, ncclSum, link_->comm, link_->stream);
  }

 private:
  const Options& options_;
  float* u_;
};

int main() {
  Options options;
  options.dt = 1;
  std::unique_ptr<Base> solver = std::make_unique<Solver>(options);
  options.dt = 0.25f;
  Weights chosen = {2, {3, 4}};
  cudaMemcpyToSymbol(weights, &chosen, sizeof chosen);
  for (int turn = 0; turn < 100; ++turn) solver->step();
}
