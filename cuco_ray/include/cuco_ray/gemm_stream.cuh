// A product that some ranks make and others receive, into any memory, over LSA. The fusion rules emit it.
// The sender leaves its tiles in an outbox and announces each finished row of them. A receiver copies those rows while
// the next are multiplied. Sends and receives are counted apart, so a rank may do either or both, in any order.
//
//   using Stream = cuco_ray::GemmStream<Gemm, Directive>;       // a member: stream(ctx, m, n)
//   stream.send(gemm, target, [](const Gemm::Tile&) {});        // all of the sender's kernel
//   stream.receive(ctx, sender, y, m, n);                       // in the receiver's step()
#pragma once
#include <cuco_ray/channel.cuh>
#include <cuco_ray/gemm.cuh>

namespace cuco_ray {

namespace detail {

template <class Stream, class T> __global__ void __launch_bounds__(512) take_rows(Stream stream, int sender, T* to, int m, int n) {
  stream.take(sender, to, m, n);
}

}  // namespace detail

// A member of the Kernel, passed to kernels by value. A rank keeps its targets, and its sender, from step to step.
template <class Gemm, class D> class GemmStream {
  static_assert(D::backend == Backend::lsa, "a GemmStream needs the lsa backend");
  using T = typename Gemm::Out;
  using Tile = typename Gemm::Tile;

 public:
  // Collective. m and n are the most that the product has.
  GemmStream(Context& ctx, int64_t m, int64_t n)
      : link_(ctx, 1 + detail::ceil_div<int64_t>(m, Gemm::tile_m)), outbox_(Buffer<T>::scratch(ctx, m * n)),
        counters_(Buffer<unsigned>::scratch(ctx, m).data) {}

  // In place of gemm.run, from every thread. first(tile) sees each tile before it leaves.
  template <class First> __device__ __forceinline__ void send(const Gemm& gemm, Ranks targets, First first) const {
    const uint64_t number = link_.counter(sends) + 1;
    gemm.run([&](const Tile& tile) {
      first(tile);
      link_.poll(tile, targets, "the end of the receive before", taken, number - 1);
      tile.store(outbox_.data, gemm.n());
      if (!tile.completes_rows(counters_)) return;
      link_.share(tile, targets, [&](int peer) { link_.raise(peer, slot_of(tile.row), number, cuda::memory_order_release); });
    });
    if (is_last(sending)) link_.counter(sends) = number;
  }

  // `to` is [m, n].
  void receive(Context& ctx, int sender, T* to, int64_t m, int64_t n) const {
    detail::take_rows<<<2 * ctx.sms, 512, 0, ctx.stream>>>(*this, sender, to, int(m), int(n));
  }

  // All of receive()'s kernel. Blocks take stretches of the finished rows in turn.
  __device__ __forceinline__ void take(int sender, T* to, int m, int n) const {
    constexpr int stretch = 32768 / sizeof(T);
    const uint64_t number = link_.counter(receives) + 1;
    const int each = detail::ceil_div<int64_t>(int64_t(Gemm::tile_m) * n, stretch);
    for (int turn = blockIdx.x; turn < detail::ceil_div(m, Gemm::tile_m) * each; turn += gridDim.x) {
      const int row = turn / each * Gemm::tile_m;
      const int64_t begin = int64_t(row) * n + turn % each * stretch, end = int64_t(min(row + Gemm::tile_m, m)) * n;
      if (begin >= end) continue;
      link_.poll(ncclCoopCta(), sender, "a row of the product's tiles", slot_of(row), number);
      copy(ncclCoopCta(), to + begin, outbox_.on(sender) + begin, min(end - begin, int64_t(stretch)));
    }
    if (!is_last(receiving)) return;
    link_.counter(receives) = number;
    link_.raise(sender, taken, number, cuda::memory_order_release);
  }

 private:
  enum Counter { sends, receives, sending, receiving };
  static constexpr int taken = 0;  // the slot on which a receiver says that it has read the outbox
  detail::Link<D> link_;
  Buffer<T> outbox_;
  unsigned* counters_;

  __device__ __forceinline__ static int slot_of(int row) { return 1 + row / Gemm::tile_m; }

  // True for one thread of the last block to get here.
  __device__ __forceinline__ bool is_last(Counter blocks) const {
    __syncthreads();
    if (threadIdx.x) return false;
    detail::DeviceWord arrived(link_.counter(blocks));
    if (arrived.fetch_add(1, cuda::memory_order_acq_rel) + 1 < gridDim.x) return false;
    arrived.store(0, cuda::memory_order_relaxed);
    return true;
  }
};

}  // namespace cuco_ray
