// Put, get, signal and wait between ranks, carried out as the directive says.
// Prefer it to raw NCCL calls: it counts on the device, so sizes may change between steps and a step may be a graph.
// All names of the parts are in `cuco_ray::`. Alias them as the examples do; `using namespace` would clash with that.
//
// Ranks talk in rounds, and all ranks run the same number of them, one at a time on each channel. A round may span
// several kernels: each calls open(), and every block of the last one calls close(), done_reading() or leave(), with no
// early return. Once a peer has opened the round, any of its tensors with a window may be read, inputs too, and its
// outputs and scratch may be written. Signals are only for data that is used within the kernel.
//
// A `group` is the threads that make a call together, with the same arguments: ncclCoopThread(), ncclCoopWarp(),
// ncclCoopCta(), or ncclCoopWarpSpan(first_warp, warps, id), which uses named barrier id + 1. Blocks are 1-D.
// Wherever a call takes Ranks, a single rank will do, and this rank may be among them.
// The directive's issuer and granularity shape only put(): plain stores to a peer may have any size and order.
//
// Costs with nothing to hide behind, between two ranks that share an H100: a launch 4 µs, the first await() 3 more,
// close() after stores 1, and a signal() with its wait() 1.5. Between four, each costs twice that.
//
// Example: y = this rank's x + twice the previous rank's x.
//   #include <cuco_ray/channel.cuh>
//
//   CUCO_DIRECTIVE(lsa, cta, fused, peer, 16384);
//   CUCO_KNOB(threads, 256, 128, 256, 512);
//   using Channel = cuco_ray::Channel<Directive>;
//   using Floats = cuco_ray::Buffer<float>;
//
//   __global__ void pass_on(Channel channel, const float* x, Floats outbox, Floats inbox, float* y, int64_t n) {
//     auto round = channel.begin();
//     const int next = (channel.rank + 1) % channel.ranks, previous = (channel.rank + channel.ranks - 1) % channel.ranks;
//     const int64_t begin = n * blockIdx.x / gridDim.x, end = n * (blockIdx.x + 1) / gridDim.x;
//     for (int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) outbox[i] = 2 * x[i];
//     round.put(ncclCoopCta(), next, inbox + begin, outbox + begin, end - begin);
//     round.signal(ncclCoopCta(), next, blockIdx.x);
//     round.wait(ncclCoopCta(), previous, blockIdx.x);
//     for (int64_t i = begin + threadIdx.x; i < end; i += blockDim.x) y[i] = x[i] + inbox[i];
//     round.close(ncclCoopCta(), previous);
//   }
//
//   struct Kernel {
//     Channel channel;
//     Floats outbox, inbox;
//
//     explicit Kernel(cuco_ray::Context& ctx)
//         : channel(ctx, ctx.sms), outbox(Floats::scratch(ctx, ctx.dim("n"))), inbox(Floats::scratch(ctx, ctx.dim("n"))) {}
//
//     void step(cuco_ray::Context& ctx) {
//       pass_on<<<ctx.sms, threads, 0, ctx.stream>>>(channel, ctx.tensor("x").as<float>(), outbox, inbox,
//                                                    ctx.tensor("y").as<float>(), ctx.dim("n"));
//     }
//   };
//   CUCO_KERNEL(Kernel)
#pragma once
#include <cuco_ray/channel_link.cuh>

namespace cuco_ray {

template <class D> class Round;
template <class T> class Mailbox;
template <class D> class Collectives;

namespace detail {

template <class Channel> __global__ void open_round(Channel channel) { channel.open(); }
template <class Channel> __global__ void close_round(Channel channel, Ranks senders) {
  channel.open().close(ncclCoopCta(), senders);
}

}  // namespace detail

// A member of the Kernel, built in its constructor and passed to kernels by value.
template <class D> class Channel {
 public:
  static constexpr bool uses_gin = detail::Link<D>::uses_gin;
  int rank, ranks;

  // Collective. `slots` is how many different signals one rank may send to another in a round.
  explicit Channel(Context& ctx, int slots = 0) : rank(ctx.rank), ranks(ctx.ranks), link_(ctx, slots) {}

  __host__ __device__ Ranks all() const { return Ranks::range(0, ranks); }
  __host__ __device__ Ranks others() const { return all().without(rank); }
  // The ranks that this backend reaches with loads and stores. It always includes this rank.
  __host__ __device__ Ranks direct() const { return link_.direct(); }

  // Call at the top of a kernel, from every thread. From the first open() of a round, peers may write this rank's
  // buffers and read what earlier kernels left in them. It does not wait, so the handshake hides behind other work.
  __device__ __forceinline__ Round<D> open() const { return Round<D>(*this, false); }
  // open() for the first kernel of a round, once. The peers hear of it a trip to memory sooner.
  __device__ __forceinline__ Round<D> begin() const { return Round<D>(*this, true); }

  // The same as tiny kernels, around a library call. After cuBLAS, call ctx.before_waiting_kernel() ahead of close().
  void open(cudaStream_t stream) const { detail::open_round<<<1, 32, 0, stream>>>(*this); }
  void close(cudaStream_t stream) const { close(stream, all()); }
  void close(cudaStream_t stream, Ranks senders) const { detail::close_round<<<1, 32, 0, stream>>>(*this, senders); }

 private:
  friend class Round<D>;
  friend class Collectives<D>;
  detail::Link<D> link_;
};

// One thread's view of the current round. It lives in registers: pass it by reference to inlined functions.
template <class D> class Round {
 public:
  const Channel<D>& channel;
  const detail::RoundNumber number;  // converts to uint64_t, and is 1 in the channel's first round

  // Copies `count` elements to each peer's `to`, once that peer is ready. The group is synchronised first, so `from`
  // may be what it has just written. Issuers take chunks of D::granularity bytes in turn. The data is known to have
  // arrived only after a signal or close(); `from` must stay unchanged until flush() or close().
  template <class Group, class T>
  __device__ __forceinline__ void put(Group group, Ranks peers, Buffer<T> to, Buffer<T> from, size_t count) {
    await(group, peers);
    link().transfer(group, peers, to.template as<char>(), from.template as<char>(), count * sizeof(T));
  }
  // LSA alone can also send from memory with no window: shared memory, or an ordinary tensor.
  template <class Group, class T>
  __device__ __forceinline__ void put(Group group, Ranks peers, Buffer<T> to, const T* from, size_t count) {
    static_assert(!Channel<D>::uses_gin, "GIN sends only from a Buffer: write the data to Buffer::scratch first");
    Buffer<T> source;
    source.data = const_cast<T*>(from);
    put(group, peers, to, source, count);
  }

  // Pulls `count` elements of a direct peer's `from` into any memory, once that peer has opened. Peers' inputs may be
  // read. The group is synchronised afterwards, so it sees all of `to`. End such a round with close() or done_reading().
  template <class Group, class T> __device__ __forceinline__ void get(Group group, int peer, T* to, Buffer<T> from, size_t count) {
    await(group, peer);
    copy(group, to, peer == channel.rank ? from.data : from.on(peer), count);
    group.sync();
  }

  // The peer's copy of `buffer`, once the peer is ready, for plain loads and stores. The peer must be in
  // channel.direct(). Signals and close() cover these stores as they cover puts.
  template <class T> __device__ __forceinline__ T* at(int peer, Buffer<T> buffer) {
    if (!ready_.has(peer)) await(ncclCoopThread(), peer);
    return peer == channel.rank ? buffer.data : buffer.on(peer);
  }

  // Waits until the peers, and whoever else the sync scope involves, have opened this round. put() and at() do so
  // themselves; call it before using Buffer::on. After the first time it only synchronises the group.
  template <class Group> __device__ __forceinline__ void await(Group group, Ranks peers) {
    peers = involved(peers);
    link().poll(group, peers.without(ready_), "open() of the round", ready_slot, number);
    ready_ = ready_ | peers;
  }

  // Raises `slot` at each peer, after all that the group has put or stored there. At most once per peer, slot and
  // round, unless `parts` groups of this rank share the work: then each calls it, and the last raises the slot.
  // Wait for TMA stores to complete (cp.async.bulk.wait_group, not .read) before signalling.
  template <class Group> __device__ __forceinline__ void signal(Group group, Ranks peers, int slot, int parts = 1) {
    raise(group, peers, slot, parts, cuda::memory_order_release);
  }

  // signal() with no fence. It says only that the group has finished reading those direct peers' memory, and has used
  // the values, so that they may overwrite it after their wait().
  template <class Group> __device__ __forceinline__ void acknowledge(Group group, Ranks peers, int slot, int parts = 1) {
    raise(group, peers, slot, parts, cuda::memory_order_relaxed);
  }

  // Returns when each sender has raised `slot` in this round; the group then sees their data. Any number may wait.
  template <class Group> __device__ __forceinline__ void wait(Group group, Ranks senders, int slot) {
    check(slot);
    link().poll(group, senders, "signal() on the slot", slot, number);
  }

  // Returns when the sources of the group's puts may be overwritten.
  template <class Group> __device__ __forceinline__ void flush(Group group) { link().flush(group); }

  // Ends the round. One group of every block calls it, after the block's last use of the round. It is no barrier
  // within the kernel: once the KERNEL has ended, this rank's puts have left and those of `senders` have arrived.
  // `senders` are the ranks that write or read this rank's memory; the sync scope may add others.
  template <class Group> __device__ __forceinline__ void close(Group group) { close(group, channel.all()); }
  template <class Group> __device__ __forceinline__ void close(Group group, Ranks senders) {
    end(group, senders, cuda::memory_order_release);
  }

  // close() with no fence, for a rank that has only read its peers' memory, or has signalled all that it stored there.
  // A block calls it once it has used the values. When the kernel has ended, `readers` have finished reading here.
  template <class Group> __device__ __forceinline__ void done_reading(Group group) { done_reading(group, channel.all()); }
  template <class Group> __device__ __forceinline__ void done_reading(Group group, Ranks readers) {
    end(group, readers, Channel<D>::uses_gin ? cuda::memory_order_release : cuda::memory_order_relaxed);
  }

  // Ends the round like close(), but with no fence and no word to the peers; all ranks must choose alike. It is enough
  // when this rank has waited for all that it receives and no peer reads its memory. On LSA it may come at any point
  // after the block's open(), where its cost hides behind other work.
  template <class Group> __device__ __forceinline__ void leave(Group group) {
    flush(group);
    if (group.thread_rank() != group.size() - 1) return;  // the first threads are busy with the peers
    detail::DeviceWord left(link().counter(leavers));
    if (left.fetch_add(1, cuda::memory_order_relaxed) + 1 < blocks()) return;
    left.store(0, cuda::memory_order_relaxed);
    link().counter(rounds) = number;
  }

 private:
  friend class Channel<D>;
  template <class> friend class Mailbox;
  enum Slot { ready_slot = -2, done_slot = -1 };
  enum Counter { rounds, closed_rounds, leavers };
  Ranks ready_;         // known to have opened this round
  Ranks nearly_ready_;  // known to have opened the one before

  __device__ __forceinline__ Round(const Channel<D>& owner, bool first)
      : channel(owner), number(&owner.link_.counter(rounds)), ready_(owner.rank), nearly_ready_(owner.rank) {
    // No fence: this publishes only what earlier kernels did.
    if (block() != 0) return;
    const auto tell = [&](auto action) { link().share(ncclCoopCta(), channel.others(), action); };
    if (first && !Channel<D>::uses_gin && link().peer_atomics)  // adding need not wait for the number
      tell([&](int peer) { detail::add_relaxed(link().flag_at(peer, ready_slot), 1); });
    else tell([&](int peer) { link().raise(peer, ready_slot, number, cuda::memory_order_relaxed); });
  }

  template <class Group> __device__ __forceinline__ void raise(Group group, Ranks peers, int slot, int parts, cuda::memory_order order) {
    check(slot);
    group.sync();
    link().share(group, peers, [&](int peer) {
      if (parts > 1) {
        detail::DeviceWord arrived(link().tally(slot, peer));
        if (arrived.fetch_add(1, order == cuda::memory_order_relaxed ? order : cuda::memory_order_acq_rel) + 1 < uint64_t(parts)) return;
        arrived.store(0, cuda::memory_order_relaxed);
      }
      link().raise(peer, slot, number, order);
    });
  }

  template <class Group> __device__ __forceinline__ void end(Group group, Ranks senders, cuda::memory_order order) {
    // Whatever the grid, its blocks add up to `whole`. The last block starts last, so its waiting starves no other.
    constexpr uint64_t whole = uint64_t{1} << 24;
    const bool last = block() == blocks() - 1;
    const uint64_t closed = last ? link().counter(closed_rounds) : 0;
    group.sync();
    link().share(group, channel.direct(),
                 [&](int peer) { link().add(peer, done_slot, last ? whole - (blocks() - 1) : 1, whole, order); });
    if (!last) return;
    const uint64_t closes = closed + 1;  // only now, so that the load overlaps the fence
    if constexpr (Channel<D>::uses_gin) {
      link().poll(group, channel.rank, "close() from every block", done_slot, closes * whole);
      link().share(group, channel.all().without(channel.direct()),
                   [&](int peer) { link().raise(peer, done_slot, closes * whole, cuda::memory_order_release); });
      flush(group);
    }
    link().poll(group, involved(senders) | channel.rank, "close() from every block", done_slot, closes * whole);
    if (group.thread_rank() == 0) link().counter(rounds) = number, link().counter(closed_rounds) = closes;
  }

  __device__ static unsigned block() { return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  __device__ static unsigned blocks() { return gridDim.x * gridDim.y * gridDim.z; }
  __device__ __forceinline__ const detail::Link<D>& link() const { return channel.link_; }

  __device__ __forceinline__ Ranks involved(Ranks peers) const {
    if (D::sync_scope == SyncScope::world) return channel.all();
    return D::sync_scope == SyncScope::team ? peers | link().team : peers;
  }

  __device__ __forceinline__ void check(int slot) const {
    if (unsigned(slot) >= unsigned(link().slots))
      give_up(link().dog, "a slot beyond Channel(ctx, slots)", -1, slot, link().slots, slot);
  }
};

}  // namespace cuco_ray
