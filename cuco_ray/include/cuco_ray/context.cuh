// What a kernel is given. Plain C++, so that hosts of kernels need no device compiler to implement it.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cuda_runtime.h>
#include <nccl.h>

namespace cuco_ray {

struct Tensor {
  void* data;
  size_t bytes;         // at the current step's dimensions
  ncclWindow_t window;  // symmetric, offset 0 is `data`; null for an ordinary tensor, and across nodes without GIN
  template <class T> __host__ __device__ T* as() const { return static_cast<T*>(data); }
};

// Where a wait that timed out leaves its report: pinned host memory, which outlives the trap.
struct Stall {
  int raised, peer, counter, block;
  uint64_t expected, seen;
  char what[48];
};

// Pass it to kernels by value and wait with spin_until (watchdog.cuh).
struct Watchdog {
  Stall* stall;
  uint64_t limit_ns;
};

struct Context {
  int rank, ranks, sms;         // sms is this rank's share of the GPU
  int local_rank, local_ranks;  // within the ranks that LSA can reach
  bool gin, multimem;           // whether NCCL offers them here
  bool peer_atomics = true;     // whether a peer's memory takes atomics; over PCIe it may not
  ncclComm_t comm;
  cudaStream_t stream;
  Watchdog watchdog;

  virtual Tensor tensor(const char* name) = 0;
  // The current step's value. In the constructor, a dimension with a range has its largest.
  virtual int64_t dim(const char* name) = 0;
  virtual bool has_role(const char* role) = 0;
  // Zeroed and symmetric. Collective, so for the constructor only, with the same size on every rank.
  virtual Tensor scratch(size_t bytes) = 0;
  // A new stream on this rank's SMs.
  virtual cudaStream_t side_stream() = 0;
  // A step that uses cuBLAS calls this on every rank before it launches a kernel that waits for peers. Where ranks
  // share a process, that kernel would otherwise block a module that a peer's cuBLAS has yet to load.
  virtual void before_waiting_kernel() {}

 protected:
  ~Context() = default;
};

}  // namespace cuco_ray
