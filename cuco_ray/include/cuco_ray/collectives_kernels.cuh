// The kernels behind the collectives. Each is one round of a channel, and block b signals on slot b.
#pragma once
#include <cuco_ray/channel_mailbox.cuh>
#include <cuco_ray/collectives_math.cuh>

namespace cuco_ray::detail {

constexpr int max_threads = 512;
using Letter = uint64_t;  // what a thread sends through the mailbox

// Who sends what to whom. A buffer with no window is local memory, reached through staging.
struct Route {
  Buffer<char> send, recv;
  size_t bytes;                     // from one rank to one other
  size_t send_stride, recv_stride;  // rank p gets send + p * send_stride; rank s's lands at recv + s * recv_stride
  Ranks to, from;
  ncclRedOp_t op = ncclSum;
};

// Two symmetric areas with a cell for each rank.
struct Staging {
  Buffer<char> inbox, outbox;
  size_t cell;
};

// A kernel that was launched early waits here for the one before it.
__device__ __forceinline__ void follow_stream() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class... Args>
ncclResult_t launch(void (*kernel)(Args...), int blocks, int threads, [[maybe_unused]] bool early, cudaStream_t stream,
                    std::type_identity_t<Args>... args) {
#ifdef CUCO_SIM
  kernel<<<blocks, threads, 0, stream>>>(args...);
  return ncclSuccess;
#else
  constexpr int architectures[] = {__CUDA_ARCH_LIST__};
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), 0, stream, &overlap, early && architectures[0] >= 900};
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, args...);
  if (error != cudaSuccess) throw std::runtime_error(std::string("a collective's launch: ") + cudaGetErrorString(error));
  return ncclSuccess;
#endif
}

// Part `index` of `parts` of some bytes. The cuts fall on the cache lines of `address`.
struct Part {
  size_t begin, end;

  __device__ Part(size_t bytes, int index, int parts, const void* address = nullptr) {
    const size_t skew = reinterpret_cast<uintptr_t>(address) % 128;
    const size_t share = ((bytes + 127) / parts / 128 + 1) * 128;
    const auto cut = [&](size_t i) { return i == 0 ? 0 : i * share - skew < bytes ? i * share - skew : bytes; };
    begin = cut(index), end = cut(index + 1);
  }
  __device__ size_t size() const { return end - begin; }
};

// Puts the block's part of the route at `landing` on each of `to`, and waits for the same part from every sender.
template <class D>
__device__ __forceinline__ void exchange(Round<D>& round, const Route& route, const Staging& staging, Ranks to,
                                         Buffer<char> landing, Part part) {
  ncclCoopCta block;
  const int rank = round.channel.rank, ranks = round.channel.ranks;
  const bool alike = route.send_stride == 0;  // then one load feeds every peer
  round.await(block, to);
#pragma unroll 1
  for (int turn = 0; turn < (alike ? 1 : ranks); ++turn) {
    const int peer = (rank + 1 + turn) % ranks;
    const Ranks peers = alike ? to : to & peer;
    if (peers.empty()) continue;
    Buffer<char> source = route.send + (peer * route.send_stride + part.begin);
    if (Channel<D>::uses_gin && !source.window) {
      const Buffer<char> staged = staging.outbox + (peer * staging.cell + part.begin);
      copy(block, staged.data, source.data, part.size());
      source = staged;
    }
    round.put(block, peers, landing + part.begin, source, part.size());
  }
  round.signal(block, to.without(rank), blockIdx.x);
  round.wait(block, route.from.without(rank), blockIdx.x);
}

// AllGather, AlltoAll, Broadcast, Gather and Scatter.
template <class D> __global__ void __launch_bounds__(max_threads) move(Channel<D> channel, Route route, Staging staging) {
  follow_stream();
  auto round = channel.open();
  const int rank = channel.rank;
  const bool staged = !route.recv.window;
  const Buffer<char> landing = staged ? staging.inbox + rank * staging.cell : route.recv + rank * route.recv_stride;
  const Part part(route.bytes, blockIdx.x, gridDim.x, landing.data);
  if (!channel.uses_gin) round.leave(ncclCoopCta());  // it hides behind the handshake
  exchange(round, route, staging, staged ? route.to.without(rank) : route.to, landing, part);
  for (int sender : staged ? route.from : Ranks()) {
    char* to = route.recv.data + sender * route.recv_stride;
    const char* from = sender == rank ? route.send.data + rank * route.send_stride : &staging.inbox[sender * staging.cell];
    if (to != from) copy(ncclCoopCta(), to + part.begin, from + part.begin, part.size());
  }
  if (channel.uses_gin) round.leave(ncclCoopCta());
}

// A reduction over any backend and memory: senders fill the inboxes of the ranks that want the result.
template <class D, class T>
__global__ void __launch_bounds__(max_threads) reduce_pushed(Channel<D> channel, Route route, Staging staging) {
  follow_stream();
  auto round = channel.open();
  const Part part(route.bytes, blockIdx.x, gridDim.x);
  exchange(round, route, staging, route.to, staging.inbox + channel.rank * staging.cell, part);
  round.leave(ncclCoopCta());  // now `send` may be overwritten, as it is in place
  if (route.from.empty()) return;
  reduce_bytes<T>(route.op, channel.ranks, [&](int sender) { return &staging.inbox[sender * staging.cell]; },
                  channel.rank, [&](int) { return route.recv.data; }, part.begin, part.end);
}

// A reduction over LSA: this rank loads its bytes of every rank's `send` and stores the result on each of `to`.
template <class D, class T> __global__ void __launch_bounds__(max_threads) reduce_pulled(Channel<D> channel, Route route) {
  follow_stream();
  auto round = channel.open();
  const auto on = [&](Buffer<char> buffer, int peer) { return peer == channel.rank ? buffer.data : buffer.on(peer); };
  const Part part(route.bytes, blockIdx.x, gridDim.x, route.send.data);
  round.await(ncclCoopCta(), route.from);
  reduce_bytes<T>(route.op, channel.ranks, [&](int peer) { return on(route.send, peer); }, route.to,
                  [&](int peer) { return on(route.recv, peer); }, part.begin, part.end);
  round.close(ncclCoopCta());
}

// The first `bytes` of a letter, at any alignment.
__device__ __forceinline__ Letter read_letter(const char* from, size_t bytes) {
  if (bytes >= sizeof(Letter) && reinterpret_cast<uintptr_t>(from) % sizeof(Letter) == 0)
    return *reinterpret_cast<const Letter*>(from);
  Letter letter = 0;
#pragma unroll
  for (size_t i = 0; i < sizeof(Letter); ++i)
    if (i < bytes) letter |= Letter(uint8_t(from[i])) << 8 * i;
  return letter;
}

__device__ __forceinline__ void write_letter(char* to, size_t bytes, Letter letter) {
  if (bytes >= sizeof(Letter) && reinterpret_cast<uintptr_t>(to) % sizeof(Letter) == 0) {
    *reinterpret_cast<Letter*>(to) = letter;
    return;
  }
#pragma unroll
  for (size_t i = 0; i < sizeof(Letter); ++i)
    if (i < bytes) to[i] = char(letter >> 8 * i);
}

// Any small collective over LSA, between any memory. T is the type to reduce, or void to only move.
template <class D, class T>
__global__ void __launch_bounds__(max_threads) post(Channel<D> channel, Route route, Mailbox<Letter> mailbox) {
  follow_stream();
  auto round = channel.open();
  const size_t first = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(Letter);
  const size_t step = gridDim.x * blockDim.x * sizeof(Letter);
  const auto mine = [&](int peer, size_t at) {
    return read_letter(route.send.data + peer * route.send_stride + at, route.bytes - at);
  };
  for (size_t at = first; at < route.bytes; at += step)
    for (int peer : route.to.without(channel.rank)) mailbox.send(round, peer, at / sizeof(Letter), mine(peer, at));
  round.leave(ncclCoopCta());

  for (size_t at = first; at < route.bytes && !route.from.empty(); at += step) {
    const auto letter = [&](int sender) {
      return sender == channel.rank ? mine(sender, at) : mailbox.receive(round, sender, at / sizeof(Letter));
    };
    if constexpr (std::is_void_v<T>) {
      for (int sender : route.from)
        write_letter(route.recv.data + sender * route.recv_stride + at, route.bytes - at, letter(sender));
    } else {
      constexpr int count = sizeof(Letter) / sizeof(T);
      Total<T, count> total{};
      for (int sender : route.from) total.add(route.op, sender, bits_as<Pack<T, count>>(letter(sender)));
      write_letter(route.recv.data + at, route.bytes - at, bits_as<Letter>(total.result(route.op, channel.ranks)));
    }
  }
}

}  // namespace cuco_ray::detail
