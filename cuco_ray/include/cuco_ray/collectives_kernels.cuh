// The kernels behind the collectives. Each is one round of a channel, and block b signals on slot b.
#pragma once
#include <algorithm>

#include <cuco_ray/channel_mailbox.cuh>
#include <cuco_ray/collectives_math.cuh>
#include <cuco_ray/multimem.cuh>

namespace cuco_ray::detail {

constexpr int max_threads = 512, bulk_threads = 128;

constexpr bool hopper_or_later = std::min({__CUDA_ARCH_LIST__}) >= 900;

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
ncclResult_t launch(void (*kernel)(Args...), int blocks, int threads, int shared_bytes, bool early, cudaStream_t stream,
                    std::type_identity_t<Args>... args) {
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), size_t(shared_bytes), stream, &overlap, early && hopper_or_later};
  if (shared_bytes > 32 << 10) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, args...);
  if (error != cudaSuccess) throw std::runtime_error(std::string("a collective's launch: ") + cudaGetErrorString(error));
  return ncclSuccess;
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
  auto round = channel.begin();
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

// AllGather and AlltoAll into a symmetric `recv` over LSA, by the copy engine. A whole number of vectors.
template <class D> __global__ void __launch_bounds__(bulk_threads) move_in_bulk(Channel<D> channel, Route route) {
  __shared__ BulkCopier<> copier;
  follow_stream();
  auto round = channel.begin();
  const ncclCoopCta block;
  const int rank = channel.rank, ranks = channel.ranks;
  const bool alike = route.send_stride == 0;  // then one load feeds every peer
  const int lanes = alike ? 1 : ranks, first = (rank + 1 + blockIdx.x % lanes) % ranks;
  const Part part(route.bytes, blockIdx.x / lanes, gridDim.x / lanes);
  const char* from = route.send.data + first * route.send_stride + part.begin;
  const Buffer<char> landing = route.recv + (rank * route.recv_stride + part.begin);
  const int copies = (alike ? ranks : 1) - (from == landing.data);  // this rank comes last
  const auto target = [&](int i) { return landing.on((first + i) % ranks); };
  round.await(block, channel.others());
  if (reinterpret_cast<uintptr_t>(from) % 16 == 0) copier.copy(block, copies, target, from, part.size());
  else
    for (int i = 0; i < copies; ++i) copy(block, target(i), from, part.size());
  round.close(block);
}

// The NVLink switch sums `send` over the ranks, or hands it to all ranks' `recv`, or both. A whole number of vectors.
template <class D, class T, bool Sum, bool ToAll>
__global__ void __launch_bounds__(max_threads) by_switch(Channel<D> channel, Multimem multimem, Route route) {
  follow_stream();
  auto round = channel.begin();
  const Part part(route.bytes, blockIdx.x, gridDim.x);
  const Buffer<char> send = route.send + part.begin, recv = route.recv + part.begin;
  const auto fetch = [&](int i) {
    if constexpr (Sum) return multimem.sum((send + 16 * int64_t(i)).template as<T>());
    else return End<char, NoHook>{send.data}.fetch(16 * size_t(i), 16);
  };
  round.await(ncclCoopCta(), channel.others());
  for_batches<4>(ncclCoopCta(), part.size() / 16, fetch, [&](int i, uint4 bits) {
    if constexpr (ToAll) multimem.store(recv + 16 * int64_t(i), bits);
    else End<char, NoHook>{recv.data}.write(16 * size_t(i), 16, bits);
  });
  round.close(ncclCoopCta());
}

// A reduction over any backend and memory: senders fill the inboxes of the ranks that want the result.
template <class D, class T>
__global__ void __launch_bounds__(max_threads) reduce_pushed(Channel<D> channel, Route route, Staging staging) {
  follow_stream();
  auto round = channel.begin();
  const Part part(route.bytes, blockIdx.x, gridDim.x);
  exchange(round, route, staging, route.to, staging.inbox + channel.rank * staging.cell, part);
  round.leave(ncclCoopCta());  // now `send` may be overwritten, as it is in place
  if (route.from.empty()) return;
  reduce_bytes<T>(route.op, channel.ranks, [&](int sender) { return &staging.inbox[sender * staging.cell]; },
                  channel.rank, [&](int) { return route.recv.data; }, part.begin, part.end);
}

// A reduction over LSA: this rank loads its bytes of every rank's `send` and stores the result on each of `to`.
template <class D, class T> __global__ void __launch_bounds__(max_threads, 2) reduce_pulled(Channel<D> channel, Route route) {
  follow_stream();
  auto round = channel.begin();
  const auto on = [&](Buffer<char> buffer, int peer) { return peer == channel.rank ? buffer.data : buffer.on(peer); };
  const Part part(route.bytes, blockIdx.x, gridDim.x, route.send.data);
  round.await(ncclCoopCta(), route.from);
  reduce_bytes<T>(route.op, channel.ranks, [&](int peer) { return on(route.send, peer); }, route.to,
                  [&](int peer) { return on(route.recv, peer); }, part.begin, part.end);
  if (route.to.without(channel.rank).empty()) round.done_reading(ncclCoopCta());
  else round.close(ncclCoopCta());
}

}  // namespace cuco_ray::detail
