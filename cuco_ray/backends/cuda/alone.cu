// Hosts one rank of baseline.cu in a Python process, with NCCL's calls left out, so that its compute can be timed.
#include <cuco_ray/kernel.cuh>

#include <map>
#include <string>

#define CUCO_SKIPPED(...) ((void)0, ncclSuccess)
#define ncclAllGather CUCO_SKIPPED
#define ncclAllReduce CUCO_SKIPPED
#define ncclAlltoAll CUCO_SKIPPED
#define ncclBcast CUCO_SKIPPED
#define ncclBroadcast CUCO_SKIPPED
#define ncclGather CUCO_SKIPPED
#define ncclGroupEnd CUCO_SKIPPED
#define ncclGroupStart CUCO_SKIPPED
#define ncclRecv CUCO_SKIPPED
#define ncclReduce CUCO_SKIPPED
#define ncclReduceScatter CUCO_SKIPPED
#define ncclScatter CUCO_SKIPPED
#define ncclSend CUCO_SKIPPED

#include "baseline.cu"

namespace cuco_alone {

// The process ends after the timing, so nothing is freed.
struct Context final : cuco_ray::Context {
  std::map<std::string, cuco_ray::Tensor> tensors;
  std::map<std::string, int64_t> values;  // of dimensions, and 1 or 0 for roles

  cuco_ray::Tensor tensor(const char* name) override { return tensors.at(name); }
  int64_t dim(const char* name) override { return values.at(name); }
  bool has_role(const char* role) override { return values.at(std::string("role ") + role); }

  cuco_ray::Tensor scratch(size_t bytes) override {
    void* data = nullptr;
    cudaMalloc(&data, bytes);
    cudaMemset(data, 0, bytes);
    return {data, bytes, nullptr};
  }

  cudaStream_t side_stream() override {
    cudaStream_t made;
    cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
    return made;
  }
};

Context context;
void* kernel;

}  // namespace cuco_alone

CUCO_EXPORT void alone_tensor(const char* name, void* data, size_t bytes) { cuco_alone::context.tensors[name] = {data, bytes, nullptr}; }
CUCO_EXPORT void alone_value(const char* name, int64_t value) { cuco_alone::context.values[name] = value; }

CUCO_EXPORT void alone_start(int rank, int ranks, int sms, cudaStream_t stream) {
  cuco_alone::Context& ctx = cuco_alone::context;
  ctx.rank = ctx.local_rank = rank, ctx.ranks = ctx.local_ranks = ranks, ctx.sms = sms, ctx.stream = stream;
  cuco_alone::kernel = cuco_create(ctx);
  cuco_prepare(cuco_alone::kernel, ctx);
}

CUCO_EXPORT void alone_step() { cuco_step(cuco_alone::kernel, cuco_alone::context); }
