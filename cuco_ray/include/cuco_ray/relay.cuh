// Collectives and the loops around them in one kernel, piece by piece, over LSA. The fusion rules emit it.
// The data is so many *units*, such as rows, and a block takes a *piece* of them through all the stages. It depends only
// on the peers' block with its number. What peers read lies in *cells*, which are reused and so stay in L2; tensors
// need no window. An array is [shares, units, width], where shares is 1, or `ranks` on the wide side of a collective.
//
// Example: y = twice every rank's x, gathered.
//   #include <cuco_ray/relay.cuh>
//
//   CUCO_DIRECTIVE(lsa, cta, fused, peer, 65536);
//   using namespace cuco_ray::loops;
//
//   struct Twice {
//     const float* x;
//     float* sent;
//     template <int Lanes> __device__ auto fetch(int i) const { return fetched<Lanes>(x + i); }
//     template <int Lanes> __device__ void at(int i, const Fetched<float, Lanes>& loaded) const {
//       Pack<float, Lanes> values;
//       for (int l = 0; l < Lanes; ++l) values[l] = 2 * loaded[l];
//       store(sent + i, values);
//     }
//   };
//
//   __global__ void gather(Relay<Directive> relay, Pass<Twice, 1> twice, Cells<float> sent, Whole<float> y) {
//     relay.run([&](auto& piece) {
//       piece.template each<1, 4>(twice, [&](Twice& loop, int share) { loop.sent = piece[sent].base(share); });
//       piece.meet();
//       piece.copy(piece[y], piece[sent].gathered());
//     });
//   }
//
//   struct Kernel {
//     Relay<Directive> relay;
//     Cells<float> sent;
//
//     explicit Kernel(cuco_ray::Context& ctx)
//         : relay(ctx, {.units = ctx.dim("n"), .bytes = 4, .grain = 64}), sent(relay.cells<float>(ctx, 1, 1, 2)) {}
//
//     void step(cuco_ray::Context& ctx) {
//       relay.cut(ctx.dim("n"));
//       relay.launch(gather, ctx, relay.pass(Twice(ctx.tensor("x").as<float>()), {ctx.dim("n")}), sent,
//                    relay.whole(ctx.tensor("y").as<float>(), 1, ctx.ranks));
//     }
//   };
//   CUCO_KERNEL(Kernel)
#pragma once
#include <cuco_ray/collectives_kernels.cuh>
#include <cuco_ray/relay_spans.cuh>

namespace cuco_ray::loops {

using cuco_ray::detail::follow_stream;

struct RelayShape {
  int64_t units, bytes;  // the most units that a step has, and what a block touches for each
  int grain = 1;         // a piece is a multiple of so many units
  int64_t held = 0;      // the bytes of a unit in all Held arrays
};

// The same on every rank.
struct RelayTuning {
  int threads = 128;    // of a block: a power of two from 32. Many small blocks hide each other's waits
  int resident = 1024;  // threads on an SM
  int piece_kib = 128;  // what a block touches for a piece. Small ones wait more, and large ones do not stay in L2
  int shared_kib = 200;  // of an SM, for Held arrays
};

// A functor of loops.cuh with its extents. An element-wise one has `fetch` for its loads, whose result `at` takes last.
template <class Body, int Axes, bool ByShare = false> struct Pass {
  Body body;
  Divisor extents[Axes];
  uint32_t width, columns;  // `width` counts the indices of one unit
};

namespace detail {

// The indices of one call of a functor.
template <int Axes> struct Place {
  int of[Axes];

  __device__ __forceinline__ Place right(int columns) const {
    Place moved = *this;
    return moved.of[Axes - 1] += columns, moved;
  }
  template <class Action> __device__ __forceinline__ auto call(Action action) const {
    return [&]<int... Axis>(std::integer_sequence<int, Axis...>) { return action(of[Axis]...); }(std::make_integer_sequence<int, Axes>());
  }
};

}  // namespace detail

template <class D> class Piece;

// A member of the Kernel, passed to kernels by value. All ranks need the same ctx.sms.
template <class D> class Relay {
  static_assert(D::backend == Backend::lsa, "a Relay needs the lsa backend");

 public:
  // Collective.
  Relay(Context& ctx, RelayShape shape, RelayTuning tuning = {})
      : tuning_(tuning), grain_(shape.grain), blocks_(ctx.sms * std::max(tuning.resident / tuning.threads, 1)), link_(ctx, 2 * blocks_) {
    const int64_t bytes = std::max<int64_t>(shape.bytes, 1);
    const int64_t fitting = make_room(ctx, shape.held * grain_) * grain_;
    least_ = in_grains(16 * tuning.threads / bytes);
    most_ = in_grains(std::min((tuning.piece_kib * 1024 + bytes / 2) / bytes, std::max<int64_t>(cdiv(shape.units, blocks_), least_)));
    holds_ = fitting > 0;
    if (holds_) most_ = std::min<int64_t>(most_, fitting);
    blocks_ = std::clamp<int64_t>(cdiv(shape.units, std::min(least_, most_)), 1, blocks_);
  }

  // Collective. One set is enough if a meet() lies between the peers' last use of a piece's cells and the next piece's
  // first. Otherwise pieces take two sets in turn.
  template <class T> Cells<T> cells(Context& ctx, int64_t width, int shares, int sets) const {
    const int64_t size = cdiv(most_ * width, 128) * 128;
    return {Buffer<T>::scratch(ctx, size * shares * sets * blocks_), int(width), shares, sets, int(size)};
  }

  // In each step, ahead of the four below. Every block gets about as many pieces.
  void cut(int64_t units) {
    if (units >> 31) throw std::runtime_error("a Relay has too many units");
    const int64_t turns = std::max<int64_t>(cdiv(units, int64_t(blocks_) * most_), 1);
    shared_bytes_ = 0, units_ = units, each_ = std::min(most_, std::max(in_grains(cdiv(units, blocks_ * turns)), least_));
  }

  // An array in full. Peers can read it if it is given as a Buffer, after a meet().
  template <class T> Whole<T> whole(Buffer<T> memory, int64_t width, int shares) const { return {memory, int(width), shares}; }
  template <class T> Whole<T> whole(const T* data, int64_t width, int shares) const {
    Buffer<T> memory;
    memory.data = const_cast<T*>(data);
    return whole(memory, width, shares);
  }

  // An array of one share, whose pieces lie in shared memory if they fit, and else where they are. No peer may read it,
  // and nothing is written back. A functor may store single elements there, but no Pack.
  template <class T> Held<T> held(const T* data, int64_t width) {
    const int place = std::exchange(shared_bytes_, holds_ ? shared_bytes_ + cdiv(each_ * width * int64_t(sizeof(T)), 16) * 16 : 0);
    return {whole(data, width, 1), holds_ ? place : -1};
  }

  // The indices, in order, are [units, any width], or with ByShare [ranks, units, any width]. `columns` is a row's length.
  template <bool ByShare = false, class Body, int Axes>
  Pass<Body, Axes, ByShare> pass(Body body, const int64_t (&extents)[Axes], int64_t columns = 0) const {
    Pass<Body, Axes, ByShare> made{body};
    int64_t total = 1;
    for (int axis = 0; axis < Axes; ++axis) made.extents[axis] = Divisor(extents[axis]), total *= extents[axis];
    if (total >> 31) throw std::runtime_error("a loop has too many elements");
    made.width = units_ ? total / (ByShare ? link_.ranks : 1) / units_ : 0, made.columns = columns;
    return made;
  }

  // Starts kernel(*this, arguments...), unless there are no units.
  template <class... Parameters> void launch(void (*kernel)(Relay, Parameters...), Context& ctx, std::type_identity_t<Parameters>... arguments) const {
    ctx.before_waiting_kernel();
    if (units_) cuco_ray::detail::launch(kernel, std::min(cdiv(units_, each_), blocks_), tuning_.threads, shared_bytes_, true, ctx.stream, *this, arguments...);
  }

  // Calls work(Piece&) for each of the block's pieces. With `meet_first` the peers' earlier kernels have ended by then,
  // and with `meet_last` the peers have finished reading here when the kernel ends.
  template <class Work> __device__ __forceinline__ void run(Work work, bool meet_first = false, bool meet_last = false) const {
    follow_stream();
    Piece<D> piece(*this);
    if (meet_first) piece.meet();
    for (piece.number = blockIdx.x; int64_t(piece.number) * each_ < units_; piece.number += gridDim.x, piece.turn_ ^= 1) {
      piece.first = piece.number * each_, piece.units = min(each_, units_ - piece.first);
      work(piece);
      __syncthreads();
    }
    if (meet_last) piece.meet();
    if (threadIdx.x == 0) piece.tally(0) = piece.meetings_, piece.tally(1) = piece.turn_;
  }

 private:
  friend class Piece<D>;
  RelayTuning tuning_;
  int grain_, blocks_, least_, most_, units_ = 0, each_ = 1, shared_bytes_ = 0;
  bool holds_;
  cuco_ray::detail::Link<D> link_;

  // How many grains of that size a block can hold, if need be with fewer blocks. An SM keeps two, to hide their waits.
  int64_t make_room(const Context& ctx, int64_t grain_bytes) {
    constexpr int spare = 1024 + 256;  // for CUDA, and for reductions and alignment
    int device = 0, room = 0, blocks = blocks_ / ctx.sms;
    if (!grain_bytes || cudaGetDevice(&device) || cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)) return 0;
    room = std::min(room, tuning_.shared_kib * 1024);
    if (room / (grain_bytes + spare) < std::min(blocks, 2)) return 0;
    blocks = std::min<int64_t>(blocks, room / (grain_bytes + spare)), blocks_ = blocks * ctx.sms;
    return (room / blocks - spare) / grain_bytes;
  }

  int in_grains(int64_t units) const { return std::max<int64_t>(cdiv(units, grain_), 1) * grain_; }
};

// The whole block makes each call. Only meet() and hold() synchronise it.
template <class D> class Piece {
  template <int Axes> using Place = detail::Place<Axes>;

 public:
  const int rank, ranks;
  int number = 0, first = 0, units = 0;

  template <class T> __device__ __forceinline__ Span<T> operator[](const Whole<T>& array) const {
    const int64_t share = int64_t(relay_.units_) * array.width, origin = int64_t(first) * array.width;
    return {array.memory + origin, share, share, origin, units * array.width, array.shares, rank, ranks, rank};
  }
  template <class T> __device__ __forceinline__ Span<T> operator[](const Cells<T>& cells) const {
    const int64_t set = blockIdx.x * cells.sets + (turn_ & (cells.sets - 1));
    return {cells.memory + set * cells.shares * cells.size, cells.size, int64_t(relay_.units_) * cells.width,
            int64_t(first) * cells.width, units * cells.width, cells.shares, rank, ranks, rank};
  }

  template <class T> __device__ __forceinline__ Span<T> operator[](const Held<T>& array) const {
    extern __shared__ uint4 relay_memory[];
    Span<T> span = (*this)[array.whole];
    if (array.place >= 0) span.memory.data = reinterpret_cast<T*>(relay_memory + array.place / 16);
    return span;
  }

  // Brings the piece's part of these arrays into shared memory, and synchronises the block.
  template <class... T> __device__ __forceinline__ void hold(const Held<T>&... arrays) const {
    (start_holding(arrays), ...);
    finish_stage<0>(ncclCoopCta());
  }

  // Returns when the peers' blocks have come this far. Each then sees what the others have written.
  __device__ __forceinline__ void meet() {
    const auto& link = relay_.link_;
    const Ranks others = Ranks::range(0, ranks).without(rank);
    ++meetings_;
    __syncthreads();
    link.share(ncclCoopCta(), others, [&](int peer) { link.raise(peer, 2 * blockIdx.x, meetings_, cuda::memory_order_release); });
    link.poll(ncclCoopCta(), others, "the same piece of a relay", 2 * blockIdx.x, meetings_);
  }

  // Runs an element-wise functor, with the loads of Batch calls in flight. bind(Body&, share) may redirect its pointers.
  // Along suits a last axis that is a multiple of 32 * Lanes * Batch: a batch then shares the work on the other indices.
  template <int Lanes, int Batch, bool Along = false, class Body, int Axes, bool ByShare, class Bind = Unbound>
  __device__ __forceinline__ void each(const Pass<Body, Axes, ByShare>& pass, Bind bind = {}) const {
    for_shares<ByShare>(ranks, [&](int share, Crew crew) {
      Body body = pass.body;
      bind(body, share);
      const int count = units * pass.width / Lanes;
      const auto fetch = [&](const Place<Axes>& place) { return place.call([&](auto... index) { return body.template fetch<Lanes>(index...); }); };
      const auto use = [&](const Place<Axes>& place, const auto& loaded) { place.call([&](auto... index) { body.template at<Lanes>(index..., loaded); }); };
      if constexpr (!Along || Lanes == 1) {
        for_batches<Batch>(crew, count, [&](int i) { return fetch(place_of(pass, share, i * Lanes)); },
                           [&](int i, const auto& loaded) { use(place_of(pass, share, i * Lanes), loaded); });
      } else {
#pragma unroll 1
        for (int i = crew.thread / 32 * 32 * Batch + crew.thread % 32; i < count; i += crew.threads * Batch) {
          Place<Axes> place = place_of(pass, share, i * Lanes);
          if (i + 32 * (Batch - 1) < count && place.right(32 * Lanes * (Batch - 1)).of[Axes - 1] < int(pass.extents[Axes - 1].value)) {
            decltype(fetch(place)) loaded[Batch];
#pragma unroll
            for (int turn = 0; turn < Batch; ++turn) loaded[turn] = fetch(place.right(32 * Lanes * turn));
#pragma unroll
            for (int turn = 0; turn < Batch; ++turn) use(place.right(32 * Lanes * turn), loaded[turn]);
            continue;
          }
#pragma unroll 1
          for (int j = i; j < min(i + 32 * Batch, count); j += 32) place = place_of(pass, share, j * Lanes), use(place, fetch(place));
        }
      }
    });
  }

  // Runs a row-wise functor. Part of a warp takes a row, or the whole block if the rows are long or few.
  // One that reads a row Again gets more threads, so that their registers may hold it.
  template <int Lanes, bool Again = false, class Body, int Axes, bool ByShare, class Bind = Unbound>
  __device__ __forceinline__ void each_row(const Pass<Body, Axes, ByShare>& pass, Bind bind = {}) const {
    const int each = units * pass.width, count = (ByShare ? ranks : 1) * each;
    int shift = 0;
    while (shift < 5 && (2 * Lanes << shift) < pass.columns) ++shift;
    const unsigned turns = pass.columns / (Lanes * blockDim.x);  // of the whole block along one row
    if (turns >= 4 || (turns >= 2 && (Again || 64 * count <= blockDim.x)) || (count == 1 && pass.columns > 64 * Lanes)) shift = __ffs(blockDim.x) - 1;
#pragma unroll 1
    for (int top = 0; top < count; top += blockDim.x >> shift) {
      const int i = top + (threadIdx.x >> shift);
      const Row row = {int(threadIdx.x) & ((1 << shift) - 1), 1 << shift, i < count};
      const int turn = ByShare && row.exists ? i / each : 0, share = ByShare ? share_at(turn, ranks) : 0;
      Body body = pass.body;
      bind(body, share);
      place_of(pass, share, row.exists ? i - turn * each : 0).call([&](auto... index) { body.template at<Lanes>(row, index...); });
    }
  }

  // Copies every share of `to` from that of `from`. A side that streams leaves L2 first.
  template <bool ToStreams = false, bool FromStreams = false, class T>
  __device__ __forceinline__ void copy(const Span<T>& to, const Span<T>& from) const {
    constexpr auto policy = [](bool streams) { return streams ? CachePolicy::streaming : CachePolicy::normal; };
    for_shares<true>(to.shares, [&](int share, Crew crew) {
      T* target = to.at(share);
      const T* source = from.at(share);
      const bool aligned = (reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source)) % 16 == 0;
      const int vectors = aligned ? to.count * sizeof(T) / 16 : 0;
      for_batches<4>(crew, vectors, [&](int i) { return load_vector(reinterpret_cast<const uint4*>(source) + i, policy(FromStreams)); },
                     [&](int i, uint4 bits) { store_vector(reinterpret_cast<uint4*>(target) + i, bits, policy(ToStreams)); });
#pragma unroll 1
      for (int i = vectors * (16 / sizeof(T)) + crew.thread; i < to.count; i += crew.threads) target[i] = source[i];
    });
  }

  // ReduceScatter: `to` gets this rank's share of every rank's `from`, reduced in order of rank.
  template <class T> __device__ __forceinline__ void reduce_scatter(const Span<T>& to, const Span<T>& from, ncclRedOp_t op) const {
    cuco_ray::detail::reduce_bytes<T>(op, ranks, [&](int peer) { return bytes(from.on(peer).at(rank)); }, rank,
                                      [&](int) { return bytes(to.at(0)); }, 0, to.count * sizeof(T));
  }

  // AllReduce: each rank reduces a part for all. Every rank's `to`, which may be `from`, is whole after the next meet().
  template <class T> __device__ __forceinline__ void all_reduce(const Span<T>& to, const Span<T>& from, ncclRedOp_t op) const {
    const cuco_ray::detail::Part part(to.count * sizeof(T), rank, ranks);
    cuco_ray::detail::reduce_bytes<T>(op, ranks, [&](int peer) { return bytes(from.on(peer).at(0)); }, Ranks::range(0, ranks),
                                      [&](int peer) { return bytes(to.on(peer).at(0)); }, part.begin, part.end);
  }

 private:
  friend class Relay<D>;
  const Relay<D>& relay_;
  uint64_t meetings_;  // of this block, since the Relay was made
  unsigned turn_;      // which set of cells is next

  __device__ __forceinline__ explicit Piece(const Relay<D>& relay)
      : rank(relay.link_.rank), ranks(relay.link_.ranks), relay_(relay), meetings_(tally(0)), turn_(tally(1)) {}

  __device__ __forceinline__ uint64_t& tally(int which) const { return relay_.link_.tally(2 * blockIdx.x + which, rank); }
  __device__ __forceinline__ static char* bytes(void* data) { return static_cast<char*>(data); }

  template <class T> __device__ __forceinline__ void start_holding(const Held<T>& array) const {
    if (array.place < 0) return;
    const Span<T> from = (*this)[array.whole];
    T* to = (*this)[array].at(0);
    const int vectors = reinterpret_cast<uintptr_t>(from.at(0)) % 16 ? 0 : from.count * sizeof(T) / 16;
    start_stage(ncclCoopCta(), reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from.at(0)), vectors);
#pragma unroll 1
    for (int i = vectors * (16 / sizeof(T)) + threadIdx.x; i < from.count; i += blockDim.x) to[i] = from.at(0)[i];
  }

  // Each rank starts with its own share, so that they do not all turn to one peer.
  __device__ __forceinline__ int share_at(int turn, int shares) const {
    return shares == 1 ? 0 : rank + turn < shares ? rank + turn : rank + turn - shares;
  }

  struct Crew {
    int thread, threads;
    __device__ int thread_rank() const { return thread; }
    __device__ int size() const { return threads; }
  };

  // Calls action(share, Crew). Groups of warps take the shares side by side, so that even a small piece fills their batches.
  template <bool ByShare, class Action> __device__ __forceinline__ void for_shares(int shares, Action action) const {
    if constexpr (ByShare) {
      const int crews = min(shares & -shares, int(blockDim.x / 32)), shift = __ffs(blockDim.x) - __ffs(crews);
#pragma unroll 1
      for (int turn = threadIdx.x >> shift; turn < shares; turn += crews)
        action(share_at(turn, shares), Crew{int(threadIdx.x) & ((1 << shift) - 1), 1 << shift});
    } else {
      action(0, Crew{int(threadIdx.x), int(blockDim.x)});
    }
  }

  // The i-th of the piece's part of that share.
  template <class Body, int Axes, bool ByShare>
  __device__ __forceinline__ Place<Axes> place_of(const Pass<Body, Axes, ByShare>& pass, int share, uint32_t i) const {
    Place<Axes> place = {int((share * relay_.units_ + first) * pass.width + i)};
#pragma unroll
    for (int axis = Axes - 1; axis > 0; --axis) {
      const uint32_t outer = pass.extents[axis].into(place.of[0]);
      place.of[axis] = place.of[0] - outer * pass.extents[axis].value, place.of[0] = outer;
    }
    return place;
  }
};

}  // namespace cuco_ray::loops
