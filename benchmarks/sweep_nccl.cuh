// The NCCL calls that kernels get under sweep.cu, which defines OK and `ranks` first.
#pragma once
#include <dlfcn.h>

#include "../cuco_ray/backends/cuda/runner/probes.cu"

// While `dry`, NCCL's calls do nothing.
thread_local bool dry;

// On a shared GPU NCCL gives a send two SMs. While `on`, the judge's direct sends take their place.
struct DirectSends {
  static inline Inbox* inboxes;  // by receiver, then sender
  bool on;
  int rank, open_groups;
  Lane lane;
  Transfers transfers;

  void add(bool sending, const void* data, size_t bytes, int peer) {
    OK(transfers.count == kMaxTransfers);
    transfers.at[transfers.count++] = {inboxes + (sending ? peer * ranks + rank : rank * ranks + peer), (char*)data, bytes, peer, sending};
  }
  ncclResult_t launch(cudaStream_t stream) {
    lane.stream = stream;
    if (!open_groups && transfers.count) transfer(lane, transfers), transfers.count = 0;
    return ncclSuccess;
  }
  // A root of -1 stands for every rank.
  ncclResult_t shares(const void* from, void* to, size_t bytes, int sender, int receiver, cudaStream_t stream) {
    for (int turn = 0; turn < ranks; ++turn) {
      const int peer = (rank + turn) % ranks;
      if ((sender < 0 || sender == rank) && (receiver < 0 || receiver == peer)) add(true, (const char*)from + (receiver < 0) * peer * bytes, bytes, peer);
      if ((sender < 0 || sender == peer) && (receiver < 0 || receiver == rank)) add(false, (char*)to + (sender < 0) * peer * bytes, bytes, peer);
    }
    return launch(stream);
  }
};
thread_local DirectSends direct;
constexpr size_t item_bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))
#define STAND_IN(name, parameters, diverted, instead, ...)                                   \
  extern "C" ncclResult_t name parameters {                                                  \
    static const auto real = REAL(name);                                                     \
    return dry ? ncclSuccess : diverted ? instead : real(__VA_ARGS__);                       \
  }
#define UNLESS_DRY(name, parameters, ...) STAND_IN(name, parameters, false, ncclSuccess, __VA_ARGS__)
#define SENDS(name, parameters, instead, ...) STAND_IN(name, parameters, direct.on, instead, __VA_ARGS__)
#define MOVING (const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream)
#define ROOTED (const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream)
#define REDUCING (const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
UNLESS_DRY(ncclAllGather, MOVING, from, to, count, type, comm, stream)
UNLESS_DRY(ncclAllReduce, REDUCING, from, to, count, type, op, comm, stream)
UNLESS_DRY(ncclReduceScatter, REDUCING, from, to, count, type, op, comm, stream)
UNLESS_DRY(ncclBroadcast, ROOTED, from, to, count, type, root, comm, stream)
SENDS(ncclAlltoAll, MOVING, direct.shares(from, to, count * item_bytes[type], -1, -1, stream), from, to, count, type, comm, stream)
SENDS(ncclGather, ROOTED, direct.shares(from, to, count * item_bytes[type], -1, root, stream), from, to, count, type, root, comm, stream)
SENDS(ncclScatter, ROOTED, direct.shares(from, to, count * item_bytes[type], root, -1, stream), from, to, count, type, root, comm, stream)
SENDS(ncclSend, (const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream),
      (direct.add(true, from, count * item_bytes[type], peer), direct.launch(stream)), from, count, type, peer, comm, stream)
SENDS(ncclRecv, (void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream),
      (direct.add(false, to, count * item_bytes[type], peer), direct.launch(stream)), to, count, type, peer, comm, stream)

extern "C" ncclResult_t ncclGroupStart() {
  static const auto real = REAL(ncclGroupStart);
  return ++direct.open_groups, real();
}
extern "C" ncclResult_t ncclGroupEnd() {
  static const auto real = REAL(ncclGroupEnd);
  return --direct.open_groups, direct.launch(direct.lane.stream), real();
}
