// The communicator and its GPUs: what they offer, their symmetric memory, and agreement among the ranks.
#pragma once
#include <functional>

#include "workload.h"

namespace exported {

using Buffer = API(buffer);
using Buffers = std::vector<Buffer>;  // in the order of tensor_kinds

void check(cudaError_t code, const char* call);
void check(ncclResult_t code, const char* call);
#define CHECK(function, ...) check(function(__VA_ARGS__), #function)

// Undoes a set-up in reverse, also after a constructor that threw.
struct Cleanup : std::vector<std::function<void()>> {
  Cleanup() = default;
  Cleanup(const Cleanup&) = delete;
  ~Cleanup() {
    for (; !empty(); pop_back()) back()();
  }
};

// A kernel may leave its device communicators to its host. They go to this, which is set around its constructor.
extern thread_local Cleanup* constructing;

// Every method throws std::exception, with the reason.
struct Machine {
  explicit Machine(ncclComm_t comm);

  // In what way this is not the machine that the kernel was verified for, or nothing.
  std::string difference() const;

  // The rest are collective.
  void allocate(Buffer& buffer) const;
  void release(Buffer& buffer) const;
  // Device memory that lasts until `cleanup` ends.
  Buffer borrow(size_t bytes, bool symmetric, Cleanup& cleanup) const;
  // Each value's largest over the ranks. It waits for them, so it is a barrier too.
  Sizes largest_of_all(Sizes values) const;
  // Runs `work`, which is not collective. If it throws on one rank, this throws on all.
  void all_or_none(const std::function<void()>& work) const;

  ncclComm_t comm;
  int rank, ranks, device, sms, capability, local_rank, local_ranks;
  bool gin, multimem;
};

}  // namespace exported
