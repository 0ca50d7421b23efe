// The lowest latency for small messages over LSA.
// Values travel with their own flags, so there is no fence, no signal and no wait for the peer to enter the step. Each
// 8 bytes of a value, or fewer, travel as 16; beyond some hundred KiB a put is faster. Values arrive in any order, and
// each alone: it says nothing of other stores. A rank may send to itself, and several threads may receive one value.
// The round needs no close(): call leave(), as early as you like, and go on sending and receiving. One warp of each
// block may call it for the others, once a barrier shows that all of them have called begin().
// A round may use several mailboxes, and signals too. Other rounds of the channel may use none.
//
// Example: y = the previous rank's x.
//   #include <cuco_ray/channel_mailbox.cuh>
//
//   CUCO_DIRECTIVE(lsa, thread, fused, peer, 16);
//   using Channel = cuco_ray::Channel<Directive>;
//
//   __global__ void pass_on(Channel channel, cuco_ray::Mailbox<float> box, const float* x, float* y, int n) {
//     auto round = channel.begin();
//     round.leave(ncclCoopCta());
//     const int first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
//     for (int i = first; i < n; i += step) box.send(round, (channel.rank + 1) % channel.ranks, i, x[i]);
//     for (int i = first; i < n; i += step) y[i] = box.receive(round, (channel.rank + channel.ranks - 1) % channel.ranks, i);
//   }
//
//   struct Kernel {
//     Channel channel;
//     cuco_ray::Mailbox<float> box;
//
//     explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), box(ctx, ctx.dim("n")) {}
//
//     void step(cuco_ray::Context& ctx) {
//       pass_on<<<ctx.sms, 128, 0, ctx.stream>>>(channel, box, ctx.tensor("x").as<float>(), ctx.tensor("y").as<float>(), ctx.dim("n"));
//     }
//   };
//   CUCO_KERNEL(Kernel)
#pragma once
#include <cuco_ray/channel.cuh>

namespace cuco_ray {

// A member of the Kernel, passed to kernels by value. T is any whole number of 32-bit words.
template <class T> class Mailbox {
  static_assert(sizeof(T) % 4 == 0 && std::is_trivially_copyable_v<T>, "a Mailbox carries whole 32-bit words");
  static constexpr int words = sizeof(T) / 4;
  static constexpr int pairs = (words + 1) / 2;

  // Each half holds 32 bits of the value under the low 32 bits of the round's number, and is stored atomically.
  struct alignas(16) Pair {
    uint64_t half[2];
  };

  struct Letter {
    uint64_t halves[2 * pairs];

    __device__ __forceinline__ bool is_of(uint64_t round) const {
      bool whole = true;
#pragma unroll
      for (uint64_t half : halves) whole &= uint32_t(half >> 32) == uint32_t(round);
      return whole;
    }
    __device__ __forceinline__ T value() const {
      uint32_t bits[2 * pairs];
#pragma unroll
      for (int i = 0; i < 2 * pairs; ++i) bits[i] = uint32_t(halves[i]);
      T value;
      memcpy(&value, bits, sizeof value);
      return value;
    }
  };

 public:
  Mailbox() = default;
  // Collective. Each sender may use the indices below `capacity` at each peer.
  Mailbox(Context& ctx, size_t capacity)
      : capacity_(capacity), cells_(Buffer<Pair>::scratch(ctx, 2 * ctx.ranks * pairs * capacity)) {}

  // Optional, from all of a group: it makes the one wait of send() for all peers at once, which is sooner.
  template <class D, class Group> __device__ __forceinline__ static void await(Round<D>& round, Group group, Ranks peers) {
    peers = round.involved(peers).without(round.nearly_ready_);
    if (peers.empty()) return;
    round.link().poll(group, peers, "open() of the round before", Round<D>::ready_slot, round.number - 1);
    round.nearly_ready_ = round.nearly_ready_ | peers;
  }

  // From any thread on its own; each index at most once per peer and round. It waits only for a peer two rounds behind.
  template <class D> __device__ __forceinline__ void send(Round<D>& round, Ranks peers, size_t index, T value) const {
    static_assert(D::backend == Backend::lsa, "a Mailbox needs the lsa backend");
    // Rounds alternate between two sets of cells, so a peer need only have opened the round before this one.
    const Ranks unknown = round.involved(peers).without(round.nearly_ready_);
    for (int peer : unknown)
      spin_until(round.link().dog, "open() of the round before", peer, Round<D>::ready_slot, round.number - 1,
                 [&] { return round.link().read(peer, Round<D>::ready_slot); });
    round.nearly_ready_ = round.nearly_ready_ | unknown;

    uint32_t bits[2 * pairs] = {};
    memcpy(bits, &value, sizeof value);
    const uint64_t stamp = round.number << 32;
    const Buffer<Pair> cell = cell_of(round, round.channel.rank, index);
    for (int peer : peers) {
      Pair* to = peer == round.channel.rank ? cell.data : cell.on(peer);
#pragma unroll
      for (int i = 0; i < pairs; ++i) store(to + i * capacity_, {{stamp | bits[2 * i], stamp | bits[2 * i + 1]}});
    }
  }

  // Waits for that value, whose words are loaded together. Receive all that is sent, within the round.
  template <class D> __device__ __forceinline__ T receive(Round<D>& round, int sender, size_t index) const {
    Pair* from = cell_of(round, sender, index).data;
    Letter letter;
    spin_until(round.link().dog, "Mailbox::send() of the index", sender, int(index), 1, [&]() -> uint64_t { return (letter = read(from)).is_of(round.number); });
    return letter.value();
  }

  // The same from each of `senders`, with the loads of four in flight. It calls use(sender, value) in order of rank.
  // This rank sends itself nothing: if it is among them, its value is `own`.
  template <class D, class Use>
  __device__ __forceinline__ void receive_each(Round<D>& round, Ranks senders, size_t index, T own, Use use) const {
    constexpr int depth = 4;
    const int rank = round.channel.rank;
#pragma unroll 1
    for (int first = 0; first < round.channel.ranks; first += depth) {
      Letter letters[depth] = {};
      for (unsigned missing = senders.without(rank).bits >> first & ((1 << depth) - 1); missing;) {
        const int next = __ffs(missing) - 1;
        spin_until(round.link().dog, "Mailbox::send() of the index", first + next, int(index), 1, [&]() -> uint64_t {
#pragma unroll
          for (int i = 0; i < depth; ++i)
            if (missing >> i & 1) letters[i] = read(cell_of(round, first + i, index).data);
#pragma unroll
          for (int i = 0; i < depth; ++i)
            if (letters[i].is_of(round.number)) missing &= ~(1u << i);
          return !(missing >> next & 1);
        });
      }
#pragma unroll
      for (int i = 0; i < depth; ++i)
        if (senders.has(first + i)) use(first + i, first + i == rank ? own : letters[i].value());
    }
  }

 private:
  size_t capacity_ = 0;
  Buffer<Pair> cells_;  // [round % 2][sender][pair][index], so that neighbouring threads coalesce

  template <class D> __device__ __forceinline__ Buffer<Pair> cell_of(Round<D>& round, int sender, size_t index) const {
    return cells_ + ((round.number % 2 * round.channel.ranks + sender) * pairs * capacity_ + index);
  }

  __device__ __forceinline__ static void store(Pair* to, Pair pair) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(pair.half[0]), "l"(pair.half[1]) : "memory");
  }

  __device__ __forceinline__ Letter read(Pair* from) const {
    Letter letter;
#pragma unroll
    for (int i = 0; i < pairs; ++i)
      asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(letter.halves[2 * i]), "=l"(letter.halves[2 * i + 1]) : "l"(from + i * capacity_) : "memory");
    return letter;
  }
};

}  // namespace cuco_ray
