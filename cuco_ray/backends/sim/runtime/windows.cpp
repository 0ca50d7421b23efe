// NCCL's windows, teams, device communicators and multimem addresses.
#include "ptx.h"

namespace sim {
namespace {

char* address_in(ncclWindow_t window, size_t offset, int64_t rank) {
  // Forming a pointer is harmless, so a bad one fails only when it is used.
  if (!window) return nullptr;
  return rank < 0 || rank >= int64_t(ranks.size()) ? arena + 16 : arena + rank * kRankBytes + window->offset + offset;
}

ncclResult_t refuse(const char* reason) {
  fail("crash", "ncclDevCommCreate fails with ncclInvalidArgument: %s", reason);
}

template <class T> void check_initialised(const T& given, const char* call, const char* initialiser) {
  if (given.magic != NCCL_API_MAGIC || given.size != sizeof(T))
    fail("crash", "%s fails with ncclInvalidUsage: initialise its argument with %s, and not with zeros", call,
         initialiser);
}

// Calls `visit` with the address in each member of the team.
template <class Visit> int each_member(const void* multimem, Visit visit) {
  const size_t offset = static_cast<const char*>(multimem) - arena - max_ranks * kRankBytes;
  if (offset >= kRankBytes) fail("crash", "a multimem instruction is given an address that is not a multimem pointer");
  for (int i = 0; i < machine.team_size; ++i) visit(i, arena + (self->rank->team_first() + i) * kRankBytes + offset);
  return machine.team_size;
}

// The switch copies or adds, so the link carries one value in place of one for each peer.
template <class Visit> int multicast(const void* multimem, size_t bytes, Visit visit) {
  Server& link = self->rank->lsa_link;
  const double drained = self->block->drained, not_before = spent.not_before, remote_loads = spent.remote_loads;
  double free_at[max_ranks];
  for (const Rank& rank : ranks) free_at[rank.index] = rank.lsa_link.free_at;
  each_member(multimem, visit);
  for (Rank& rank : ranks) rank.lsa_link.free_at = free_at[rank.index];
  const double sent = link.serve(self->time, bytes / machine.lsa_bandwidth);
  if (spent.remote_loads > remote_loads) {
    spent.remote_loads = remote_loads + 1;
    spent.not_before = std::max(not_before, sent);
  } else
    self->block->drained = std::max(drained, sent + machine.lsa_latency);
  return machine.team_size;
}

}  // namespace

void each_multimem(const void* address, size_t bytes, const std::function<void(char*)>& visit) {
  const auto each = [&](int, char* at) { visit(at); };
  bytes ? multicast(address, bytes, each) : each_member(address, each);
}

ncclWindow_t window_of(const void* data, size_t bytes) {
  return new ncclWindow_vidmem{size_t(static_cast<const char*>(data) - arena) % kRankBytes, bytes};
}

Allocation* allocate_together(const char* call, size_t bytes, std::string name) {
  static size_t asked[max_ranks];
  constructor_only(call);
  count_allocation(call, bytes);
  asked[self->rank->index] = bytes;
  Allocation* memory = allocate(*self->rank, Space::symmetric, bytes, std::move(name));
  meet_hosts(call, [&] {
    for (const Rank& rank : ranks)
      if (asked[rank.index] != bytes)
        fail("contract", "it asks %s for %zu bytes, and rank %d for %zu. All ranks must ask alike", call, bytes,
             rank.index, asked[rank.index]);
  });
  return memory;
}

}  // namespace sim

int cuco_sim::world_rank() { return self->rank->index; }
char* cuco_sim::local_pointer(ncclWindow_t window, size_t offset) {
  return address_in(window, offset, self->rank->index);
}
char* cuco_sim::peer_pointer(ncclWindow_t window, size_t offset, int rank) { return address_in(window, offset, rank); }
char* cuco_sim::window_pointer(ncclWindow_t window, size_t offset, int lsa_rank) {
  return address_in(window, offset, int64_t(self->rank->team_first()) + lsa_rank);
}
char* cuco_sim::multimem_pointer(ncclWindow_t window, size_t offset, ncclMultimemHandle handle) {
  return window && handle.mcBasePtr ? static_cast<char*>(handle.mcBasePtr) + window->offset + offset : nullptr;
}

int cuco_sim::multimem_read(const void* at, void* each, size_t bytes) {
  ENTER();
  return multicast(at, bytes, [&](int member, char* address) {
    access_aligned(address, bytes, kUncached);
    memcpy(static_cast<char*>(each) + member * bytes, address, bytes);
  });
}

void cuco_sim::multimem_write(void* at, const void* value, size_t bytes) {
  ENTER();
  multicast(at, bytes, [&](int, char* address) {
    access_aligned(address, bytes, kWrite);
    memcpy(address, value, bytes);
  });
}

void cuco_sim::multimem_increase(void* at, int bytes, uint64_t value, cuda::memory_order order) {
  ENTER();
  each_member(at, [&](int member, char* address) {
    add_atomically(address, bytes, value, member ? cuda::memory_order_relaxed : order);
  });
}

ncclResult_t ncclDevCommCreate(ncclComm_t, const ncclDevCommRequirements* needs, ncclDevComm* made) {
  ENTER();
  constructor_only("ncclDevCommCreate");
  check_initialised(*needs, "ncclDevCommCreate", "NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER");
  const int count = ranks.size(), team = machine.team_size, rank = self->rank->index;
  const ncclGinConnectionType_t connection =
      needs->ginForceEnable ? NCCL_GIN_CONNECTION_FULL : needs->ginConnectionType;
  const bool rail = connection == NCCL_GIN_CONNECTION_RAIL;
  ncclDevComm comm{rank, count, rank % team, team};
  comm.ginSignalCount = needs->ginSignalCount, comm.ginCounterCount = needs->ginCounterCount;

  size_t bytes = 0;
  const auto buffer = [&](size_t size) {
    return ncclDevResourceHandle(std::exchange(bytes, (bytes + size + 127) / 128 * 128));
  };
  const auto take = [](int& total, int more) { return uint32_t(std::exchange(total, total + more)); };
  const auto lsa_barriers = [&](int n) { return ncclLsaBarrierHandle{buffer(n * (team + 1) * sizeof(uint32_t)), n}; };
  const auto gin_barriers = [&](int n, int members) {
    return ncclGinBarrierHandle{take(comm.ginSignalCount, n * members), n, members};
  };
  comm.lsaBarrier = lsa_barriers(needs->lsaBarrierCount);
  comm.hybridLsaBarrier = lsa_barriers(needs->barrierCount);
  comm.railGinBarrier = gin_barriers(needs->railGinBarrierCount, count / team);
  comm.worldGinBarrier = gin_barriers(needs->worldGinBarrierCount, count);
  comm.hybridRailGinBarrier = gin_barriers(needs->barrierCount, count / team);
  comm.hybridDenseGinBarrier = gin_barriers(needs->barrierCount, count);
  for (const ncclDevResourceRequirements* more = needs->resourceRequirementsList; more; more = more->next) {
    if (more->outBufferHandle) *more->outBufferHandle = buffer(more->bufferSize);
    const uint32_t signal = take(comm.ginSignalCount, more->ginSignalCount),
                   counter = take(comm.ginCounterCount, more->ginCounterCount);
    if (more->outGinSignalStart) *more->outGinSignalStart = signal;
    if (more->outGinCounterStart) *more->outGinCounterStart = counter;
  }

  if ((comm.ginSignalCount || comm.ginCounterCount) && !connection)
    return refuse("GIN signals, counters and barriers (barrierCount too) need a ginConnectionType");
  if (connection && !machine.gin) return refuse("there is no GIN transport here");
  if (rail && needs->worldGinBarrierCount) return refuse("a world barrier needs NCCL_GIN_CONNECTION_FULL");
  if (needs->lsaMultimem && !machine.multimem) return refuse("there is no multimem here; ask ctx.multimem first");

  if (needs->lsaMultimem) comm.lsaMultimem = {arena + max_ranks * kRankBytes};
  comm.resourceWindow = window_of(
      allocate_together("ncclDevCommCreate", bytes, "NCCL's barriers (one index serves one block at a time)")->data,
      bytes);
  if (connection) {
    static int contexts[max_ranks];
    comm.ginContextCount = std::max(needs->ginContextCount, 1);
    comm.ginContextStride = rail ? team : 1;
    comm.firstContext = take(contexts[rank], comm.ginContextCount);
    bytes = comm.ginContextCount * (2 * comm.ginSignalCount + comm.ginCounterCount) * sizeof(uint64_t);
    comm.ginWindow =
        window_of(allocate_together("ncclDevCommCreate", bytes, "GIN's signals and their shadows")->data, bytes);
  }
  *made = comm;
  return ncclSuccess;
}

ncclResult_t ncclDevCommDestroy(ncclComm_t, const ncclDevComm*) {
  ENTER();
  constructor_only("ncclDevCommDestroy");
  return ncclSuccess;
}

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam team, int count, ncclLsaBarrierHandle* handle,
                                             ncclDevResourceRequirements* needs) {
  *needs = {nullptr, count * (team.nRanks + 1) * sizeof(uint32_t), alignof(uint32_t), &handle->bufHandle};
  handle->nBarriers = count;
  return ncclSuccess;
}

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t, ncclTeam team, int count, ncclGinBarrierHandle* handle,
                                             ncclDevResourceRequirements* needs) {
  *needs = {.ginSignalCount = count * team.nRanks, .outGinSignalStart = &handle->signal0};
  handle->nBarriers = count, handle->members = team.nRanks;
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** pointer, size_t bytes) {
  ENTER();
  *pointer = allocate_together("ncclMemAlloc", bytes, format("the memory from ncclMemAlloc (@%x@)", self->site))->data;
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void*) {
  ENTER();
  constructor_only("ncclMemFree");
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t, void* buffer, size_t bytes, ncclWindow_t* window, int) {
  ENTER();
  constructor_only("ncclCommWindowRegister");
  const Allocation* memory = allocation_at(buffer);
  if (!memory || memory->space != Space::symmetric)
    fail("crash", "ncclCommWindowRegister needs memory from ncclMemAlloc");
  if (size_t(buffer) % NCCL_WIN_REQUIRED_ALIGNMENT)
    fail("crash", "ncclCommWindowRegister needs an address that is a multiple of %d", NCCL_WIN_REQUIRED_ALIGNMENT);
  *window = window_of(buffer, bytes);
  return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t) {
  ENTER();
  constructor_only("ncclCommWindowDeregister");
  return ncclSuccess;
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsa_rank, cuco_sim::Out<void*> pointer) {
  if (!window || lsa_rank < 0 || lsa_rank >= machine.team_size) return ncclInvalidArgument;
  *pointer = cuco_sim::window_pointer(window, offset, lsa_rank);
  return ncclSuccess;
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, cuco_sim::Out<void*> pointer) {
  if (!window || peer < 0 || peer >= machine.ranks) return ncclInvalidArgument;
  *pointer = ranks[peer].team_first() == self->rank->team_first() ? address_in(window, offset, peer) : nullptr;
  return ncclSuccess;
}

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, cuco_sim::Out<void*> pointer) {
  *pointer = cuco_sim::multimem_pointer(window, offset, {machine.multimem ? arena + max_ranks * kRankBytes : nullptr});
  return window ? ncclSuccess : ncclInvalidArgument;
}

ncclTeam ncclTeamWorld(ncclComm_t) { return {int(ranks.size()), self->rank->index, 1}; }
ncclTeam ncclTeamLsa(ncclComm_t) { return {int(machine.team_size), self->rank->index - self->rank->team_first(), 1}; }
ncclTeam ncclTeamRail(ncclComm_t) {
  const int team = machine.team_size;
  return {int(ranks.size()) / team, self->rank->index / team, team};
}
int ncclTeamRankToWorld(ncclComm_t, ncclTeam team, int rank) {
  return self->rank->index + (rank - team.rank) * team.stride;
}
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam team, int rank) {
  return ncclTeamRankToWorld(comm, team, rank) - self->rank->team_first();
}

ncclResult_t ncclCommQueryProperties(ncclComm_t, ncclCommProperties* properties) {
  ENTER();
  check_initialised(*properties, "ncclCommQueryProperties", "NCCL_COMM_PROPERTIES_INITIALIZER");
  const ncclGinType_t gin = machine.gin ? NCCL_GIN_TYPE_PROXY : NCCL_GIN_TYPE_NONE;
  *properties = {sizeof *properties,
                 NCCL_API_MAGIC,
                 NCCL_VERSION_CODE,
                 self->rank->index,
                 int(ranks.size()),
                 0,
                 0,
                 true,
                 machine.multimem != 0,
                 gin,
                 int(machine.ranks / machine.team_size),
                 false,
                 gin,
                 machine.gin ? NCCL_GIN_CONNECTION_FULL : NCCL_GIN_CONNECTION_NONE};
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t, int* count) {
  *count = ranks.size();
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(ncclComm_t, int* rank) {
  *rank = self->rank->index;
  return ncclSuccess;
}
ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t result) { return result ? "invalid argument" : "no error"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
