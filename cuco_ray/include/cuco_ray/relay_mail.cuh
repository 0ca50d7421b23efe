// A small collective within a piece of relay.cuh, through the mailbox: one trip, and no fence or meet().
//
//   const Mail<float> mail(ctx, shape, width);                  // a member
//   auto round = open_mail(channel);                            // at the top of the kernel
//   mail.post(round, piece, piece[sums], channel.all());        // in each piece
//   mail.reduce(round, piece, piece[totals], piece[sums], ncclSum);
#pragma once
#include <cuco_ray/channel_mailbox.cuh>
#include <cuco_ray/relay.cuh>

namespace cuco_ray::loops {

// A whole round of the channel, for all of a kernel's mail.
template <class D> __device__ __forceinline__ Round<D> open_mail(const Channel<D>& channel) {
  follow_stream();
  auto round = channel.begin();
  round.leave(ncclCoopCta());
  return round;
}

// Serves one collective of a kernel. A thread posts and collects the same elements, so `to` may be `from`.
template <class T> class Mail {
  static constexpr int size = 8 / sizeof(T);
  using Letter = cuco_ray::detail::Pack<T, size>;

 public:
  // Collective. A piece's last letter may be part empty.
  Mail(Context& ctx, RelayShape shape, int64_t width) : box_(ctx, shape.units * width / size + shape.units / shape.grain + 2) {}

  // Each of `peers` gets its own share of `from`, or the only one.
  template <class D> __device__ __forceinline__ void post(Round<D>& round, const Piece<D>& piece, const Span<T>& from, Ranks peers) const {
    box_.await(round, ncclCoopCta(), peers);
    for (int i = threadIdx.x * size; i < from.count; i += blockDim.x * size) {
      if (from.shares == 1) box_.send(round, peers.without(piece.rank), index(piece, from, i), read(from, 0, i));
      else
        for (int peer : peers.without(piece.rank)) box_.send(round, peer, index(piece, from, i), read(from, peer, i));
    }
  }

  // What each of `senders` has posted goes to its share of `to`, or to the only one.
  template <class D>
  __device__ __forceinline__ void collect(Round<D>& round, const Piece<D>& piece, const Span<T>& to, const Span<T>& from, Ranks senders) const {
    for (int i = threadIdx.x * size; i < from.count; i += blockDim.x * size)
      receive(round, piece, from, senders, i, [&](int sender, uint64_t word) { write(to, to.shares == 1 ? 0 : sender, i, word); });
  }

  // `to` gets what all ranks have posted, reduced in order of rank.
  template <class D>
  __device__ __forceinline__ void reduce(Round<D>& round, const Piece<D>& piece, const Span<T>& to, const Span<T>& from, ncclRedOp_t op) const {
    for (int i = threadIdx.x * size; i < from.count; i += blockDim.x * size) {
      cuco_ray::detail::Total<T, size> total{};
      receive(round, piece, from, Ranks::range(0, piece.ranks), i, [&](int sender, uint64_t word) { total.add(op, sender, bits<Letter>(word)); });
      write(to, 0, i, bits<uint64_t>(total.result(op, piece.ranks)));
    }
  }

 private:
  Mailbox<uint64_t> box_;

  template <class D> __device__ __forceinline__ static size_t index(const Piece<D>& piece, const Span<T>& span, int i) {
    return size_t(span.origin + i) / size + piece.number;
  }

  template <class D, class Use>
  __device__ __forceinline__ void receive(Round<D>& round, const Piece<D>& piece, const Span<T>& from, Ranks senders, int i, Use use) const {
    box_.receive_each(round, senders, index(piece, from, i), read(from, from.shares == 1 ? 0 : piece.rank, i), use);
  }

  __device__ __forceinline__ static uint64_t read(const Span<T>& span, int share, int i) {
    const T* first = span.at(share) + i;
    if (i + size <= span.count && reinterpret_cast<uintptr_t>(first) % 8 == 0) return *reinterpret_cast<const uint64_t*>(first);
    Letter letter = {};
#pragma unroll
    for (int j = 0; j < size; ++j)
      if (i + j < span.count) letter.at[j] = first[j];
    return bits<uint64_t>(letter);
  }

  __device__ __forceinline__ static void write(const Span<T>& span, int share, int i, uint64_t word) {
    T* first = span.at(share) + i;
    if (i + size <= span.count && reinterpret_cast<uintptr_t>(first) % 8 == 0) return void(*reinterpret_cast<uint64_t*>(first) = word);
    const Letter letter = bits<Letter>(word);
#pragma unroll
    for (int j = 0; j < size; ++j)
      if (i + j < span.count) first[j] = letter.at[j];
  }
};

}  // namespace cuco_ray::loops
