// The collectives over LSA for memory that peers cannot reach, and for hooks. Only a rank itself touches its `send` and
// `recv`. Small data goes by mailbox. The rest goes piece by piece through cells that are small enough to stay in L2.
#pragma once
#include <cuco_ray/collectives_kernels.cuh>

namespace cuco_ray::detail {

// The reduction of term(0) to term(ranks - 1), with the loads of four at a time in flight.
template <class T, class Term> __device__ __forceinline__ uint4 reduced(ncclRedOp_t op, int ranks, Term term) {
  constexpr int depth = 4, count = 16 / sizeof(T);
  Total<T, count> total{};
#pragma unroll 1
  for (int first = 0; first < ranks; first += depth) {
    uint4 terms[depth] = {};
#pragma unroll
    for (int i = 0; i < depth; ++i)
      if (first + i < ranks) terms[i] = term(first + i);
#pragma unroll
    for (int i = 0; i < depth; ++i)
      if (first + i < ranks) total.add(op, first + i, bits_as<Pack<T, count>>(terms[i]));
  }
  return bits_as<uint4>(total.result(op, ranks));
}

// Any small collective, in one trip. With Reduce, T is the type to reduce.
template <class D, class T, bool Reduce, class In, class Out>
__global__ void __launch_bounds__(max_threads) post(Channel<D> channel, Route route, Mailbox<uint4> mailbox, End<T, In> in, End<T, Out> out) {
  follow_stream();
  auto round = channel.begin();
  const size_t first = (blockIdx.x * blockDim.x + threadIdx.x) * 16, step = gridDim.x * blockDim.x * 16;
  const int rank = channel.rank;
  const auto mine = [&](int peer, size_t at) {
    return in.hooked(peer * route.send_stride + at, in.fetch(peer * route.send_stride + at, route.bytes - at));
  };
  for (int peer : route.send_stride ? route.to : Ranks(rank))
    if (first < route.bytes && !route.to.empty()) prefetch_l2(in.data + peer * route.send_stride + first);
  Mailbox<uint4>::await(round, ncclCoopCta(), route.to);
  for (size_t at = first; at < route.bytes && !route.to.empty(); at += step) {
    if (route.send_stride == 0) mailbox.send(round, route.to.without(rank), at / 16, mine(rank, at));
    else
      for (int peer : route.to.without(rank)) mailbox.send(round, peer, at / 16, mine(peer, at));
  }
  round.leave(ncclCoopCta());

  for (size_t at = first; at < route.bytes && !route.from.empty(); at += step) {
    Total<T, 16 / sizeof(T)> total{};
    mailbox.receive_each(round, route.from, at / 16, route.from.has(rank) ? mine(rank, at) : uint4(), [&](int sender, uint4 letter) {
      if constexpr (Reduce) total.add(route.op, sender, bits_as<Pack<T, 16 / sizeof(T)>>(letter));
      else out.write(sender * route.recv_stride + at, route.bytes - at, letter);
    });
    if constexpr (Reduce) out.write(at, route.bytes - at, bits_as<uint4>(total.result(route.op, channel.ranks)));
  }
}

// Block b works only with the peers' block b, through two sets of cells that it uses in turn. A peer that has filled
// one set has finished reading the other, also across calls, so there is no handshake at the start or the end.
struct Cells {
  Buffer<uint4> memory;  // [block, set, sender, size]
  int size, first_slot;
};

enum class Form { all_gather, all_to_all, reduce_scatter, all_reduce_once, all_reduce_twice };

template <class D, class T, class In, class Out> class Pipe {
 public:
  __device__ __forceinline__ Pipe(const Link<D>& link, const Cells& cells, const End<T, In>& in, const End<T, Out>& out)
      : link_(link), cells_(cells), in_(in), out_(out), slot_(cells.first_slot + blockIdx.x), turn_(link.tally(slot_, link.rank)) {}

  // A piece is `count` vectors from byte `at` of each rank's share. Shares are `share` bytes apart, and end at `end`.
  template <Form F> __device__ __forceinline__ void carry(size_t at, int count, size_t share, size_t end, ncclRedOp_t op) {
    const int me = link_.rank, ranks = link_.ranks;
    const auto place = [&](int owner, int i) { return owner * share + at + 16 * size_t(i); };
    // Only the shares of a two-shot all-reduce can be cut short by the end.
    const auto left = [&](int owner, int i) {
      const size_t first = F == Form::all_reduce_twice ? place(owner, i) : place(0, i);
      return first < end ? end - first : 0;
    };
    const auto read = [&](int owner, int i) { return in_.fetch(place(owner, i), left(owner, i)); };
    const auto hooked = [&](int owner, int i, uint4 bits) { return left(owner, i) ? in_.hooked(place(owner, i), bits) : bits; };
    const auto write = [&](int owner, int i, uint4 bits) {
      if (left(owner, i)) out_.write(place(owner, i), left(owner, i), bits);
    };
    // fetch(peer, i) and use(peer, i, bits) for the first `peers` ranks after this one.
    const auto for_peers = [&](int peers, auto fetch, auto use) {
      const auto split = [&](int j, auto action) {
        const int hops = unsigned(j) / unsigned(count), peer = me + 1 + hops;
        return action(peer < ranks ? peer : peer - ranks, j - hops * count);
      };
      for_batches<6>(ncclCoopCta(), peers * count, [&](int j) { return split(j, fetch); },
                     [&](int j, uint4 bits) { split(j, [&](int peer, int i) { use(peer, i, bits); }); });
    };

    ++turn_;
    if constexpr (F == Form::all_gather || F == Form::all_reduce_once) {
      for_batches<4>(ncclCoopCta(), count, [&](int i) { return read(0, i); }, [&](int i, uint4 bits) {
        cell(me, 0)[i] = bits = hooked(0, i, bits);
        if (F == Form::all_gather) write(me, i, bits);
      });
    } else {
      for_peers(F == Form::all_to_all ? ranks : ranks - 1, read, [&](int peer, int i, uint4 bits) {
        if (F == Form::all_to_all && peer == me) write(me, i, hooked(me, i, bits));
        else cell(peer, me)[i] = hooked(peer, i, bits);
      });
      if constexpr (F != Form::all_to_all)
        for (int i = 8 * threadIdx.x; i < count && left(me, i); i += 8 * blockDim.x) prefetch_l2(in_.data + place(me, i));
    }
    meet();
    if constexpr (F != Form::all_gather && F != Form::all_to_all) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const auto term = [&](int sender) {
          return F == Form::all_reduce_once ? cell(sender, 0)[i] : sender == me ? hooked(me, i, read(me, i)) : cell(me, sender)[i];
        };
        const uint4 total = reduced<T>(op, ranks, term);
        if (F == Form::all_reduce_twice) cell(me, 0, 1)[i] = total;
        write(F == Form::all_reduce_twice ? me : 0, i, total);
      }
      if constexpr (F != Form::all_reduce_twice) return;
      ++turn_;
      meet();
    }
    for_peers(ranks - 1, [&](int peer, int i) { return (F == Form::all_to_all ? cell(me, peer) : cell(peer, 0))[i]; }, write);
  }

  __device__ __forceinline__ void finish() const {
    if (threadIdx.x == 0) link_.tally(slot_, link_.rank) = turn_;
  }

 private:
  const Link<D>& link_;
  const Cells& cells_;
  const End<T, In>& in_;
  const End<T, Out>& out_;
  const int slot_;
  uint64_t turn_;

  __device__ __forceinline__ uint4* cell(int holder, int sender, int ahead = 0) const {
    const int set = 2 * blockIdx.x + (int(turn_) + ahead & 1);
    return cells_.memory.on(holder) + (set * link_.ranks + sender) * cells_.size;
  }

  __device__ __forceinline__ void meet() const {
    const Ranks others = Ranks::range(0, link_.ranks).without(link_.rank);
    __syncthreads();
    link_.share(ncclCoopCta(), others, [&](int peer) { link_.raise(peer, slot_, turn_, cuda::memory_order_release); });
    link_.poll(ncclCoopCta(), others, "the same piece of a collective", slot_, turn_);
  }
};

// Blocks take pieces of `piece` vectors in turn. `end` is the size of a share, or of all of a two-shot all-reduce.
template <class D, class T, Form F, class In, class Out>
__global__ void __launch_bounds__(max_threads, 2)
    pipe(const __grid_constant__ Link<D> link, const __grid_constant__ Cells cells, const __grid_constant__ End<T, In> in,
         const __grid_constant__ End<T, Out> out, size_t share, size_t end, int piece, ncclRedOp_t op) {
  follow_stream();
  Pipe<D, T, In, Out> lane(link, cells, in, out);
  for (size_t at = size_t(blockIdx.x) * piece * 16; at < share; at += size_t(gridDim.x) * piece * 16) {
    const size_t left = (share - at + 15) / 16;
    lane.template carry<F>(at, left < size_t(piece) ? int(left) : piece, share, end, op);
  }
  lane.finish();
}

}  // namespace cuco_ray::detail
