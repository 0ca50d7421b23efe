// The transport under a channel: flags and copies that reach a peer by LSA or GIN. Kernels use channel.cuh.
#pragma once
#include <cuco_ray/channel_memory.cuh>

#include <cuda/atomic>

namespace cuco_ray::detail {

using SystemWord = cuda::atomic_ref<uint64_t, cuda::thread_scope_system>;
using DeviceWord = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;

// Unlike fetch_add, it asks for no reply.
__device__ __forceinline__ void add_relaxed(uint64_t& word, uint64_t amount) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(&word)), "l"(amount) : "memory");
}

// One more than a counter. A kernel starts by loading it, and must not wait for that until it needs the number. So the 1
// is added late, and the address seems to differ among threads, or the value would go to a uniform register at once.
class RoundNumber {
 public:
  __device__ __forceinline__ explicit RoundNumber(const uint64_t* counter) : before_(counter[threadIdx.x >= blockDim.x]) {}
  __device__ __forceinline__ operator uint64_t() const { return before_ + 1; }

 private:
  uint64_t before_;
};

// Every rank has a flag for each slot and sender. Slots start at `first_slot`; the negative ones are the channel's.
template <class D> class Link {
 public:
  static constexpr bool uses_gin = D::backend != Backend::lsa;
  static constexpr int first_slot = -2, counters = 4;
  int rank, ranks, slots;
  bool peer_atomics;
  Ranks team;
  Watchdog dog;

  Link(Context& ctx, int slots)
      : rank(ctx.rank), ranks(ctx.ranks), slots(slots), peer_atomics(ctx.peer_atomics), dog(ctx.watchdog) {
    if (ranks > Ranks::limit) throw std::runtime_error("a Channel serves at most 64 ranks");
    if (slots < 0) throw std::runtime_error("a Channel cannot have a negative number of slots");
    if (!uses_gin && ctx.local_ranks < ranks) throw std::runtime_error("LSA does not reach every rank: use hybrid");
    if (uses_gin && !ctx.gin) throw std::runtime_error("NCCL has no GIN transport here: use lsa");
    team = Ranks::range(ctx.rank - ctx.local_rank, ctx.local_ranks);
    state_ = Buffer<uint64_t>::scratch(ctx, counters + tables * flag_count());
    if constexpr (uses_gin) {
      ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
      needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
      needs.ginContextCount = 1;  // a signal orders only the puts of its own context
      needs.ginSignalCount = flag_count();
      require(ncclDevCommCreate(ctx.comm, &needs, &comm_), "ncclDevCommCreate");
    }
  }

  __host__ __device__ Ranks direct() const { return D::backend == Backend::gin ? Ranks(rank) : team; }

  // Words that only this rank touches: a few for the whole link, and one beside each flag.
  __device__ uint64_t& counter(int index) const { return state_[index]; }
  __device__ uint64_t& tally(int slot, int peer) const { return state_[at(tallies, slot, peer)]; }

  // This rank's flag at a direct peer.
  __device__ __forceinline__ uint64_t& flag_at(int peer, int slot) const {
    return (peer == rank ? state_.data : state_.on(peer))[at(flags, slot, rank)];
  }

  __device__ __forceinline__ void raise(int peer, int slot, uint64_t value, cuda::memory_order order) const {
    if constexpr (uses_gin) {
      if (!direct().has(peer)) {
        // GIN can only add to a signal, so remember what it holds.
        const uint64_t held = DeviceWord(state_[at(sent, slot, peer)]).exchange(value, cuda::memory_order_relaxed);
        if (held != value)
          gin().signal(ncclTeamWorld(comm_), peer, ncclGin_StrongSignalAdd{signal(slot, rank), value - held});
        return;
      }
    }
    SystemWord(flag_at(peer, slot)).store(value, order);
  }

  // Adds to this rank's flag at a direct peer, who waits only for multiples of `whole`.
  __device__ __forceinline__ void add(int peer, int slot, uint64_t part, uint64_t whole, cuda::memory_order order) const {
    const bool relaxed = order == cuda::memory_order_relaxed;
    if (!peer_atomics) {
      const uint64_t sum = DeviceWord(tally(slot, peer)).fetch_add(part, relaxed ? order : cuda::memory_order_acq_rel) + part;
      if (sum % whole == 0) SystemWord(flag_at(peer, slot)).store(sum, order);
    } else if (relaxed) {
      add_relaxed(flag_at(peer, slot), part);
    } else {
      SystemWord(flag_at(peer, slot)).fetch_add(part, cuda::memory_order_release);
    }
  }

  __device__ __forceinline__ uint64_t read(int sender, int slot) const {
    if constexpr (uses_gin) {
      if (!direct().has(sender)) return gin().readSignal(signal(slot, sender));
    }
    return SystemWord(state_[at(flags, slot, sender)]).load(cuda::memory_order_acquire);
  }

  // A thread for each peer, so that their fences and round trips overlap.
  template <class Group, class Action>
  __device__ __forceinline__ void share(Group group, Ranks peers, Action action) const {
    if constexpr (std::is_same_v<Group, ncclCoopThread>) {
      for (int peer : peers & Ranks::range(0, ranks)) action(peer);
    } else {
#pragma unroll 1
      for (int peer = group.thread_rank(); peer < ranks; peer += group.size())
        if (peers.has(peer)) action(peer);
    }
  }

  template <class Group>
  __device__ __forceinline__ void poll(Group group, Ranks senders, const char* what, int slot, uint64_t least) const {
    share(group, senders, [&](int peer) { spin_until(dog, what, peer, slot, least, [&] { return read(peer, slot); }); });
    group.sync();
  }

  // The group's issuers take chunks in turn.
  template <class Group>
  __device__ __forceinline__ void transfer(Group group, Ranks peers, Buffer<char> to, Buffer<char> from,
                                           size_t bytes) const {
    constexpr size_t chunk = D::granularity;
    const int size = group.size();
    const int lanes = D::issuer == Issuer::thread ? 1 : D::issuer == Issuer::warp && size % 32 == 0 ? 32 : size;
    const int lane = group.thread_rank() % lanes, issuer = group.thread_rank() / lanes;
    const Ranks near = (peers & direct()).without(to.data == from.data ? Ranks(rank) : Ranks());
    const auto target = [&](int peer) { return peer == rank ? to.data : to.on(peer); };
#pragma unroll 1
    for (size_t begin = issuer * chunk; begin < bytes; begin += size / lanes * chunk) {
      const size_t end = bytes - begin < chunk ? bytes : begin + chunk;
      if constexpr (uses_gin) {
        if (lane == 0)
          for (int peer : peers.without(direct()))
            gin().put(ncclTeamWorld(comm_), peer, to.window, to.offset + begin, from.window, from.offset + begin,
                      end - begin);
      }
      if (!near.empty()) copy_bytes(lane, lanes, near, target, to.data, from.data, begin, end);
    }
  }

  // One context has one queue per peer, so this also drains the puts of other threads that came before.
  template <class Group> __device__ __forceinline__ void flush(Group group) const {
    group.sync();
    if constexpr (uses_gin) {
      if (group.thread_rank() == 0) gin().flush(ncclCoopThread());
      group.sync();
    }
  }

 private:
  enum Table { flags, sent, tallies, tables };
  struct NoComm {};
  Buffer<uint64_t> state_;
  std::conditional_t<uses_gin, ncclDevComm, NoComm> comm_;

  __host__ __device__ int flag_count() const { return (slots - first_slot) * ranks; }
  __device__ uint32_t signal(int slot, int peer) const { return (slot - first_slot) * ranks + peer; }
  __device__ int at(Table table, int slot, int peer) const { return counters + table * flag_count() + signal(slot, peer); }
  __device__ __forceinline__ auto gin() const { return ncclGin(comm_, 0); }
};

}  // namespace cuco_ray::detail
