#include "machine.h"

#include <nccl_device.h>

namespace exported {
namespace {

using std::to_string;

constexpr int kEfaGin = 5;  // the kernels are built without this transport. NCCL_GIN_TYPE=2 chooses the proxy

int attribute(cudaDeviceAttr which, int device) {
  int value;
  CHECK(cudaDeviceGetAttribute, &value, which, device);
  return value;
}

}  // namespace

void check(cudaError_t code, const char* call) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed for it
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(code));
}

void check(ncclResult_t code, const char* call) {
  if (code != ncclSuccess)
    throw std::runtime_error(std::string(call) + " failed: " + ncclGetErrorString(code) + ". " + ncclGetLastError(nullptr));
}

Machine::Machine(ncclComm_t comm) : comm(comm) {
  int version, current;
  CHECK(ncclGetVersion, &version);
  if (version < NCCL_VERSION_CODE)
    throw std::runtime_error("this process has NCCL " + to_string(version) + ", and the library was built with " +
                             to_string(NCCL_VERSION_CODE) + ". Load that libnccl.so.2");
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  CHECK(ncclCommQueryProperties, comm, &properties);
  rank = properties.rank, ranks = properties.nRanks, device = properties.cudaDev;
  CHECK(cudaGetDevice, &current);
  if (current != device) throw std::invalid_argument("make device " + to_string(device) + ", the communicator's, current");
  sms = attribute(cudaDevAttrMultiProcessorCount, device);
  capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) + attribute(cudaDevAttrComputeCapabilityMinor, device);
  gin = properties.ginType != NCCL_GIN_TYPE_NONE && int(properties.ginType) != kEfaGin;
  multimem = properties.multimemSupport;
  const ncclTeam team = properties.deviceApiSupport ? ncclTeamLsa(comm) : ncclTeam{.nRanks = 1, .rank = 0, .stride = 1};
  local_rank = team.rank, local_ranks = team.nRanks;
}

std::string Machine::difference() const {
  if (capability != verified_capability) return "on sm_" + to_string(capability);
  if (local_ranks != (verified_team_size ? verified_team_size : ranks))
    return "where LSA reaches " + to_string(local_ranks) + " of " + to_string(ranks) + " ranks";
  return "";
}

void Machine::allocate(Buffer& buffer) const {
  const size_t bytes = max<size_t>(buffer.bytes, 1);
  buffer.data = nullptr, buffer.window = nullptr;
  try {
    all_or_none([&] {
      CHECK(ncclMemAlloc, &buffer.data, bytes);
      // Zeroed first, since peers may write to it as soon as it is registered.
      CHECK(cudaMemsetAsync, buffer.data, 0, bytes, cudaStreamPerThread);
    });
    CHECK(ncclCommWindowRegister, comm, buffer.data, bytes, &buffer.window, NCCL_WIN_COLL_SYMMETRIC);
  } catch (...) {
    release(buffer);
    throw;
  }
}

void Machine::release(Buffer& buffer) const {
  if (buffer.window) CHECK(ncclCommWindowDeregister, comm, buffer.window);
  if (buffer.data) CHECK(ncclMemFree, buffer.data);
  buffer.data = nullptr, buffer.window = nullptr;
}

Buffer Machine::borrow(size_t bytes, bool symmetric, Cleanup& cleanup) const {
  Buffer buffer{.bytes = bytes};
  if (symmetric) {
    allocate(buffer);
    cleanup.push_back([comm = comm, buffer] {
      if (buffer.window) ncclCommWindowDeregister(comm, buffer.window);
      ncclMemFree(buffer.data);
    });
  } else {
    all_or_none([&] {
      CHECK(cudaMalloc, &buffer.data, bytes);
      cleanup.push_back([buffer] { cudaFree(buffer.data); });
    });
  }
  return buffer;
}

Sizes Machine::largest_of_all(Sizes values) const {
  const size_t bytes = values.size() * sizeof values[0];
  void* memory;
  Cleanup cleanup;
  CHECK(cudaMalloc, &memory, bytes);
  cleanup.push_back([&] { cudaFree(memory); });
  CHECK(cudaMemcpyAsync, memory, values.data(), bytes, cudaMemcpyHostToDevice, cudaStreamPerThread);
  CHECK(ncclAllReduce, memory, memory, values.size(), ncclInt64, ncclMax, comm, cudaStreamPerThread);
  CHECK(cudaStreamSynchronize, cudaStreamPerThread);
  CHECK(cudaMemcpyAsync, values.data(), memory, bytes, cudaMemcpyDeviceToHost, cudaStreamPerThread);
  CHECK(cudaStreamSynchronize, cudaStreamPerThread);
  return values;
}

void Machine::all_or_none(const std::function<void()>& work) const {
  try {
    work();
  } catch (const std::exception&) {
    largest_of_all({rank});
    throw;
  }
  if (const int64_t failed = largest_of_all({-1})[0]; failed >= 0)
    throw std::runtime_error("it failed on rank " + to_string(failed) + ", whose error has the reason");
}

thread_local Cleanup* constructing;

// The linker sends both calls here.
extern "C" {
ncclResult_t __real_ncclDevCommCreate(ncclComm_t, const ncclDevCommRequirements*, ncclDevComm*);
ncclResult_t __real_ncclDevCommDestroy(ncclComm_t, const ncclDevComm*);

ncclResult_t __wrap_ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements* needs, ncclDevComm* made) {
  check(__real_ncclDevCommCreate(comm, needs, made), "ncclDevCommCreate");
  constructing->push_back([comm, copy = *made] { __real_ncclDevCommDestroy(comm, &copy); });
  return ncclSuccess;
}

ncclResult_t __wrap_ncclDevCommDestroy(ncclComm_t, const ncclDevComm*) { return ncclSuccess; }
}

}  // namespace exported
