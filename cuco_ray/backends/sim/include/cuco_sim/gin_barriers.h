// NCCL's device API: the GIN barrier, and the barrier that combines it with the LSA one.
#pragma once
#include <optional>

#include "gin.h"

enum ncclGinFenceLevel : uint32_t { None = 0, Put = 1, Get = 2, Relaxed = None };
constexpr ncclGinFenceLevel operator|(ncclGinFenceLevel a, ncclGinFenceLevel b) {
  return ncclGinFenceLevel(uint32_t(a) | uint32_t(b));
}

struct ncclGinAllContexts {
  const ncclDevComm& comm;
  constexpr ncclGinAllContexts(const ncclDevComm& comm) : comm(comm) {}
};

namespace cuco_sim {

// The contexts whose puts a barrier settles.
struct Contexts {
  const ncclDevComm& comm;
  int first, count;
  Contexts(ncclGin gin) : comm(gin.comm), first(gin.contextId), count(1) {}
  Contexts(ncclGinAllContexts all) : comm(all.comm), first(0), count(all.comm.ginContextCount) {}
};

}  // namespace cuco_sim

template <class Coop> struct ncclGinBarrierSession {
  ncclGinBarrierSession(Coop coop, cuco_sim::Contexts contexts, ncclTeam team, ncclGinBarrierHandle handle,
                        uint32_t index)
      : coop_(coop), contexts_(contexts), team_(team), handle_(handle), index_(index) {}
  ncclGinBarrierSession(Coop coop, cuco_sim::Contexts on, ncclTeamTagRail, uint32_t index)
      : ncclGinBarrierSession(coop, on, ncclTeamRail(on.comm), on.comm.railGinBarrier, index) {}
  ncclGinBarrierSession(Coop coop, cuco_sim::Contexts on, ncclTeamTagWorld, uint32_t index)
      : ncclGinBarrierSession(coop, on, ncclTeamWorld(on.comm), on.comm.worldGinBarrier, index) {}
  ncclGinBarrierSession(const ncclGinBarrierSession&) = delete;

  void sync(Coop, cuda::memory_order order, ncclGinFenceLevel level = Put | Get) {
    cuco_sim::check_index("GIN barrier", index_, handle_.nBarriers,
                          "worldGinBarrierCount, railGinBarrierCount or barrierCount");
    if (team_.nRanks > handle_.members)
      cuco_sim::reject("out of bounds",
                       "a GIN barrier of %d ranks is given a handle that was made for a team of %d. For all ranks, set "
                       "worldGinBarrierCount and construct the session with ncclTeamTagWorld()",
                       team_.nRanks, handle_.members);
    const ncclGinSignal_t signals = handle_.signal0 + index_ * team_.nRanks;
    const bool release = cuco_sim::release_part(order) != cuda::memory_order_relaxed;
    coop_.sync();
    each_peer(level, [&](ncclGin gin, int peer) {
      gin.signal(team_, peer, ncclGin_StrongSignalInc{signals + team_.rank}, ncclCoopThread(), ncclGin_None(),
                 release ? cuda::thread_scope_thread : cuda::thread_scope_system);
    });
    each_peer(level, [&](ncclGin gin, int peer) {
      uint64_t* shadow = gin.getSignalShadowPtr(signals + peer);
      const uint64_t epoch = ++*shadow;
      cuco_sim::waiting_for("arrival at GIN barrier", ncclTeamRankToWorld(gin.comm, team_, peer), index_, epoch);
      cuco_sim::wait_at_least(shadow - gin.comm.ginSignalCount, epoch, 64, cuco_sim::acquire_part(order));
      cuco_sim::waiting_for(nullptr);
    });
    if (level & Get)
      for (int i = 0; i < contexts_.count; ++i)
        ncclGin(contexts_.comm, contexts_.first + i).flush(coop_, cuco_sim::acquire_part(order));
    coop_.sync();
  }
  ncclResult_t sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel level, uint64_t) {
    sync(coop, order, level);
    return ncclSuccess;
  }

 private:
  // A rank signals itself only to settle its own puts.
  template <class Action> void each_peer(ncclGinFenceLevel level, Action action) {
    for (int i = coop_.thread_rank(); i < contexts_.count * team_.nRanks; i += coop_.size())
      if (i % team_.nRanks != team_.rank || level & Put)
        action(ncclGin(contexts_.comm, contexts_.first + i / team_.nRanks), i % team_.nRanks);
  }

  Coop coop_;
  cuco_sim::Contexts contexts_;
  ncclTeam team_;
  ncclGinBarrierHandle handle_;
  uint32_t index_;
};

template <class Coop> struct ncclBarrierSession {
  ncclBarrierSession(Coop coop, ncclTeam inner, ncclTeam outer, ncclGin gin, ncclLsaBarrierHandle inner_handle,
                     ncclGinBarrierHandle outer_handle, uint32_t index, bool multimem = false,
                     ncclMultimemHandle multicast = {}) {
    lsa_.emplace(coop, gin.comm, inner, inner_handle, index, multimem, multicast);
    rail_.emplace(coop, gin, outer, outer_handle, index);
  }
  ncclBarrierSession(Coop coop, ncclTeamTagWorld, ncclGin gin, uint32_t index, bool multimem = false)
      : ncclBarrierSession(coop, ncclTeamLsa(gin.comm), ncclTeamRail(gin.comm), gin, gin.comm.hybridLsaBarrier,
                           gin.comm.hybridRailGinBarrier, index, multimem, gin.comm.lsaMultimem) {
    if (gin.comm.ginContextStride == 1)
      world_.emplace(coop, gin, ncclTeamWorld(gin.comm), gin.comm.hybridDenseGinBarrier, index);
  }
  ncclBarrierSession(Coop coop, ncclTeamTagLsa, const ncclDevComm& comm, uint32_t index, bool multimem = false) {
    lsa_.emplace(coop, comm, ncclTeamLsa(comm), comm.hybridLsaBarrier, index, multimem, comm.lsaMultimem);
  }
  ncclBarrierSession(Coop coop, ncclTeamTagRail, ncclGin gin, uint32_t index) {
    rail_.emplace(coop, gin, ncclTeamRail(gin.comm), gin.comm.hybridRailGinBarrier, index);
  }

  ncclLsaBarrierSession<Coop>& lsaBarrier() { return *lsa_; }
  ncclGinBarrierSession<Coop>& ginBarrier() { return *rail_; }

  void sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel level = Put | Get) {
    if (world_ && level & Put) return world_->sync(coop, order, level);
    if (lsa_) lsa_->sync(coop, order);
    if (rail_) rail_->sync(coop, order, level);
  }
  ncclResult_t sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel level, uint64_t) {
    sync(coop, order, level);
    return ncclSuccess;
  }

 private:
  std::optional<ncclLsaBarrierSession<Coop>> lsa_;
  std::optional<ncclGinBarrierSession<Coop>> rail_, world_;
};

template <class Coop, class Tag> void ncclGinBarrier(Coop coop, cuco_sim::Contexts contexts, Tag team, uint32_t index,
                                                     cuda::memory_order order = cuda::memory_order_acq_rel,
                                                     ncclGinFenceLevel level = Put | Get) {
  ncclGinBarrierSession<Coop>(coop, contexts, team, index).sync(coop, order, level);
}
template <class Coop>
void ncclGinBarrier(Coop coop, cuco_sim::Contexts contexts, ncclTeam team, ncclGinBarrierHandle handle, uint32_t index,
                    cuda::memory_order order = cuda::memory_order_acq_rel, ncclGinFenceLevel level = Put | Get) {
  ncclGinBarrierSession<Coop>(coop, contexts, team, handle, index).sync(coop, order, level);
}
template <class Coop, class Tag> void ncclBarrier(Coop coop, Tag team, ncclGin gin, uint32_t index,
                                                  cuda::memory_order order = cuda::memory_order_acq_rel,
                                                  ncclGinFenceLevel level = Put | Get, bool = false) {
  ncclBarrierSession<Coop>(coop, team, gin, index).sync(coop, order, level);
}
