// Send and Recv. Only the two ranks concerned take part, so messages are counted per pair and not in rounds.
// The receiver says where it wants the data: straight in a symmetric buffer, or piece by piece in its inbox.
#pragma once
#include <cuco_ray/collectives_kernels.cuh>

namespace cuco_ray::detail {

constexpr int max_windows = 32;
constexpr int max_wave_peers = 8;
constexpr int message_threads = 256;

// The symmetric buffers, in the same order on every rank.
struct Windows {
  Buffer<char> buffers[max_windows];
};

// A byte of a symmetric buffer, in words that mean the same on every rank. 0 is any other memory.
struct Place {
  static constexpr int offset_bits = 38, bits = 44;
  uint64_t code = 0;

  static Place of(int window, size_t offset) { return {uint64_t(window + 1) << offset_bits | offset}; }
  __host__ __device__ Buffer<char> in(const Windows& windows) const {
    return windows.buffers[(code >> offset_bits) - 1] + code % (uint64_t{1} << offset_bits);
  }
};

struct Message {
  char* data;
  size_t bytes;
  Place place;
  int peer;
  bool outgoing;
};

// Messages that travel at once, at most one each way per peer. Each has `lanes` blocks of its own, so none holds up
// another. A lane has two slots: the receiver invites on one, and the sender reports on the other.
struct Wave {
  Message messages[2 * max_wave_peers];
  int lanes, first_slot;
};

template <class D> struct Lane {
  const Link<D>& link;
  const Message& message;
  const Part part;
  const int invite_slot, report_slot;
  const size_t cell, offset, piece;  // this lane has `piece` bytes at `offset` of each staging cell

  // An invitation is a piece's number above a Place. A receiver is never more than one ahead, so the number may wrap.
  __device__ static uint64_t invitation(uint64_t number, Place place) { return number << Place::bits | place.code; }

  __device__ __forceinline__ size_t next(size_t at) const { return part.end - at < piece ? part.end : at + piece; }

  __device__ __forceinline__ void receive(const Staging& staging) const {
    ncclCoopCta block;
    uint64_t number = link.tally(invite_slot, message.peer);
    for (size_t at = part.begin, end; at < part.end; at = end) {
      end = message.place.code ? part.end : next(at);
      ++number;
      if (threadIdx.x == 0)
        link.raise(message.peer, invite_slot, invitation(number, message.place), cuda::memory_order_relaxed);
      link.poll(block, message.peer, "the matching send()", report_slot, number);
      if (!message.place.code) copy(block, message.data + at, &staging.inbox[message.peer * cell + offset], end - at);
      block.sync();
    }
    if (threadIdx.x == 0) link.tally(invite_slot, message.peer) = number;
  }

  __device__ __forceinline__ void send(const Staging& staging, const Windows& windows) const {
    ncclCoopCta block;
    uint64_t number = link.tally(report_slot, message.peer);
    for (size_t at = part.begin, end; at < part.end; at = end) {
      const Place place = invited(++number);
      end = place.code ? part.end : next(at);
      const Buffer<char> to = place.code ? place.in(windows) + at : staging.inbox + (link.rank * cell + offset);
      put(to, at, end, staging, windows);
      block.sync();
      if (threadIdx.x == 0) link.raise(message.peer, report_slot, number, cuda::memory_order_release);
    }
    link.flush(block);
    if (threadIdx.x == 0) link.tally(report_slot, message.peer) = number;
  }

  __device__ __forceinline__ Place invited(uint64_t number) const {
    __shared__ uint64_t code;
    if (threadIdx.x == 0)
      spin_until(link.dog, "the matching recv()", message.peer, invite_slot, 1, [&]() -> uint64_t {
        code = link.read(message.peer, invite_slot) ^ invitation(number, Place());
        return code >> Place::bits == 0;
      });
    __syncthreads();
    return {code};
  }

  // GIN sends only from a window, so other memory goes through the outbox.
  __device__ __forceinline__ void put(Buffer<char> to, size_t begin, size_t end, const Staging& staging,
                                      const Windows& windows) const {
    ncclCoopCta block;
    const bool staged = !message.place.code && !link.direct().has(message.peer);
    for (size_t at = begin, stop; at < end; at = stop) {
      stop = staged ? next(at) : end;
      Buffer<char> from;
      from.data = message.data + at;
      if (message.place.code) from = message.place.in(windows) + at;
      if (staged) {
        link.flush(block);
        const Buffer<char> outbox = staging.outbox + (message.peer * cell + offset);
        copy(block, outbox.data, from.data, stop - at);
        block.sync();
        from = outbox;
      }
      link.transfer(block, message.peer, to + (at - begin), from, stop - at);
    }
  }
};

// A message keeps as many lanes busy as it has chunks for. Both ends work that out from its size.
template <class D>
__global__ void __launch_bounds__(message_threads, 4)
    carry(const __grid_constant__ Link<D> link, const __grid_constant__ Wave wave, const __grid_constant__ Staging staging,
          const __grid_constant__ Windows windows) {
  follow_stream();
  const Message& message = wave.messages[blockIdx.x / wave.lanes];
  const int index = blockIdx.x % wave.lanes, slot = wave.first_slot + 2 * index;
  const size_t chunks = (message.bytes - 1) / (Link<D>::uses_gin ? D::granularity : 16 * message_threads) + 1;
  const int busy = chunks < size_t(wave.lanes) ? int(chunks) : wave.lanes;
  if (index >= busy) return;
  const size_t piece = staging.cell / wave.lanes / 128 * 128;
  const Lane<D> lane{link, message, Part(message.bytes, index, busy), slot, slot + 1, staging.cell, index * piece, piece};
  if (lane.part.size() == 0) return;
  if (message.outgoing) lane.send(staging, windows);
  else lane.receive(staging);
}

}  // namespace cuco_ray::detail
