// NCCL's collectives, Send and Recv as kernels. The fast path lowers host calls to them.
// They take NCCL's arguments, less the communicator. Make `Collectives<Directive> collectives(ctx, {"x", "y"})` the
// Kernel's first member. Any device memory will do, in place or not. The tensors named in the constructor, and
// collectives.scratch(), are reached directly; a collective must then get the same offset into them on every rank.
// The rest is staged. Each call starts after its producer has ended, so it overlaps nothing but its hooks. To go
// faster, use a channel inside the producer.
#pragma once
#include <cuco_ray/collectives_messages.cuh>
#include <cuco_ray/collectives_staged.cuh>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <vector>

namespace cuco_ray {

// The same on every rank.
struct Tuning {
  int threads = 512;           // of a block: a multiple of 32, at most 512
  int bytes_per_thread = 32;   // a transfer gets more blocks, up to one per SM, until a thread has this little to do
  int mailbox_kib = 128;       // on LSA, up to this much per peer travels with its own flags (channel_mailbox.cuh)
  bool early_launch = true;    // start while the kernel before drains, on Hopper and later
  int staging_kib = 32 << 10;  // of the inbox, at most; more than fits is sent in pieces
  bool direct = true;          // false stages everything, for offsets that differ between ranks
  int piece_kib = 32;          // on LSA, what a block stages at a time for each rank
  int one_shot_kib = 1024;     // up to this much from all ranks, each rank sums all of a staged all-reduce
  int streaming_mib = 8;       // staged data of at least this size leaves L2 first
  int bulk_kib = 1024;         // from this much per peer, Hopper's copy engine moves what needs no staging
  bool multimem = false;       // where NCCL offers it, the NVLink switch sums and gathers, in an order of its own
};

template <class D> class Collectives {
  using Route = detail::Route;
  using Form = detail::Form;
  static constexpr bool uses_gin = Channel<D>::uses_gin;

 public:
  // Collective. Tensors without a window may be named too: they help to size the staging.
  Collectives(Context& ctx, std::initializer_list<const char*> tensors, Tuning tuning = {})
      : ctx_(ctx), tuning_(tuning), rank_(ctx.rank), ranks_(ctx.ranks), blocks_(ctx.sms),
        lanes_(std::max(1, 2 * ctx.sms / std::min(ctx.ranks, detail::max_wave_peers))),
        channel_(ctx, blocks_ + 2 * lanes_ + 2 * blocks_) {
    if (tuning.threads < 32 || tuning.threads > detail::max_threads || tuning.threads % 32 || tuning.bytes_per_thread < 1)
      throw std::runtime_error("Tuning: threads must be a multiple of 32 up to 512, and bytes_per_thread positive");
    size_t largest = 0;
    for (const char* name : tensors) largest = std::max(largest, adopt(ctx, ctx.tensor(name)).bytes);
    const size_t cap = size_t(tuning.staging_kib) * 1024 / ranks_, unit = 128 * lanes_;
    staging_.cell = (std::min(largest ? largest : cap, cap) / unit + 1) * unit;
    staging_.inbox = Buffer<char>::scratch(ctx, (uses_gin ? 2 : 1) * ranks_ * staging_.cell);
    if (uses_gin) staging_.outbox = staging_.inbox + ranks_ * staging_.cell;
    if (!uses_gin && tuning.mailbox_kib > 0) {
      mailbox_bytes_ = std::min(size_t(tuning.mailbox_kib) * 1024, staging_.cell);
      mailbox_ = Mailbox<uint4>(ctx, mailbox_bytes_ / 16);
    }
    if (!uses_gin) {
      const size_t piece = std::min({size_t(std::max(tuning.piece_kib, 1)) * 1024, cap / blocks_ + 1, largest ? largest : cap});
      cells_.size = (piece + 127) / 128 * 8, cells_.first_slot = blocks_ + 2 * lanes_;
      cells_.memory = Buffer<uint4>::scratch(ctx, size_t(2 * blocks_) * 2 * ranks_ * cells_.size);
    }
    if (!uses_gin && tuning.multimem && ctx.multimem) multimem_.emplace(ctx);
    cudaEventCreateWithFlags(&last_call_, cudaEventDisableTiming);
  }
  Collectives(const Collectives&) = delete;
  ~Collectives() { cudaEventDestroy(last_call_); }

  // ctx.scratch, for memory that the collectives should reach directly.
  Tensor scratch(Context& ctx, size_t bytes) { return adopt(ctx, ctx.scratch(bytes)); }

  // Calls must not overlap. A step that makes them on several streams begins with this, and they are then chained.
  void chain_streams() { chained_ = true, last_stream_ = nullptr; }

  // These four take two hooks for element-wise work, on lsa, with `type` as element<...> of bf16, fp16 or float.
  // A hook is a struct with `__device__ Vector16<T> operator()(int64_t index, Vector16<T> values) const`, or NoHook.
  // `in` maps what is read from send + index; it may run more than once. `out` maps what is written to recv + index,
  // once. With a hook, `count` is a whole number of vectors.
  // A reduction's `type` is an ncclDataType_t, or element<...>, which compiles much faster.

  template <class Type, class In = NoHook, class Out = NoHook>
  ncclResult_t all_gather(const void* send, void* recv, size_t count, Type type, cudaStream_t stream, In in = {}, Out out = {}) {
    const size_t bytes = count * detail::size_of(type);
    return exchange<Form::all_gather>({find(send), find(recv), bytes, 0, bytes, all(), all()}, type, stream, in, out);
  }

  template <class Type, class In = NoHook, class Out = NoHook>
  ncclResult_t all_to_all(const void* send, void* recv, size_t count, Type type, cudaStream_t stream, In in = {}, Out out = {}) {
    const size_t bytes = count * detail::size_of(type);
    return exchange<Form::all_to_all>({find(send), find(recv), bytes, bytes, bytes, all(), all()}, type, stream, in, out);
  }

  template <class Type, class In = NoHook, class Out = NoHook>
  ncclResult_t reduce_scatter(const void* send, void* recv, size_t count, Type type, ncclRedOp_t op, cudaStream_t stream,
                              In in = {}, Out out = {}) {
    const size_t bytes = count * detail::size_of(type);
    const Route route{find(send), local(recv), bytes, bytes, 0, all(), all(), op};
    if constexpr (!hooked<In, Out>)
      if (uses_gin || (route.send.window && bytes > mailbox_bytes_)) return combine(route, type, stream);
    return with_reduction(op, type, [&]<class T>(T) { return stage<Form::reduce_scatter, T>(route, stream, in, out); });
  }

  template <class Type, class In = NoHook, class Out = NoHook>
  ncclResult_t all_reduce(const void* send, void* recv, size_t count, Type type, ncclRedOp_t op, cudaStream_t stream,
                          In in = {}, Out out = {}) {
    const size_t bytes = count * detail::size_of(type);
    const Route route{find(send), find(recv), bytes, 0, 0, all(), all(), op};
    if constexpr (uses_gin && !hooked<In, Out>) {
      return all_reduce_by_gin(route, type, stream);
    } else {
      if (!hooked<In, Out> && bytes > mailbox_bytes_ && route.send.window && route.recv.window) {
        const size_t share = (bytes / ranks_ / 128 + 1) * 128, begin = std::min(bytes, rank_ * share);
        return pull({route.send + begin, route.recv + begin, std::min(share, bytes - begin), 0, 0, all(), all(), op}, type,
                    (bytes | route.send.offset | route.recv.offset) % 16 == 0, stream);
      }
      // One shot saves a trip, and between two ranks it moves no more bytes than two.
      return with_reduction(op, type, [&]<class T>(T) {
        if (ranks_ <= 2 || bytes <= std::max(mailbox_bytes_, size_t(tuning_.one_shot_kib) * 1024 / ranks_)) return stage<Form::all_reduce_once, T>(route, stream, in, out);
        return stage<Form::all_reduce_twice, T>(route, stream, in, out);
      });
    }
  }

  ncclResult_t broadcast(const void* send, void* recv, size_t count, ncclDataType_t type, int root, cudaStream_t stream) {
    return move({find(send), find(recv), count * detail::size_of(type), 0, 0, all_if(root), root}, stream);
  }
  ncclResult_t broadcast(void* data, size_t count, ncclDataType_t type, int root, cudaStream_t stream) {
    return broadcast(data, data, count, type, root, stream);
  }

  // In these two, only the root knows its own `recv`, so that side is staged.
  ncclResult_t gather(const void* send, void* recv, size_t count, ncclDataType_t type, int root, cudaStream_t stream) {
    const size_t bytes = count * detail::size_of(type);
    return move({find(send), local(recv), bytes, 0, bytes, root, all_if(root)}, stream);
  }
  ncclResult_t scatter(const void* send, void* recv, size_t count, ncclDataType_t type, int root, cudaStream_t stream) {
    const size_t bytes = count * detail::size_of(type);
    return move({find(send), local(recv), bytes, bytes, 0, all_if(root), root}, stream);
  }

  template <class Type>
  ncclResult_t reduce(const void* send, void* recv, size_t count, Type type, ncclRedOp_t op, int root, cudaStream_t stream) {
    return combine({find(send), local(recv), count * detail::size_of(type), 0, 0, root, all_if(root), op}, type, stream);
  }

  ncclResult_t send(const void* data, size_t count, ncclDataType_t type, int peer, cudaStream_t stream) {
    return enqueue(const_cast<void*>(data), count * detail::size_of(type), peer, true, stream);
  }
  ncclResult_t recv(void* data, size_t count, ncclDataType_t type, int peer, cudaStream_t stream) {
    return enqueue(data, count * detail::size_of(type), peer, false, stream);
  }

  // The sends and receives of a group progress together. Its collectives start at once, in order.
  ncclResult_t group_start() { return ++depth_, ncclSuccess; }
  ncclResult_t group_end() {
    if (depth_ == 0) throw std::runtime_error("group_end() without group_start()");
    return --depth_ ? ncclSuccess : carry();
  }

 private:
  template <class In, class Out> static constexpr bool hooked = !std::is_same_v<In, NoHook> || !std::is_same_v<Out, NoHook>;
  Context& ctx_;
  Tuning tuning_;
  int rank_, ranks_, blocks_, lanes_;
  Channel<D> channel_;
  detail::Staging staging_ = {};
  detail::Cells cells_ = {};
  Mailbox<uint4> mailbox_;
  size_t mailbox_bytes_ = 0;
  std::optional<Multimem> multimem_;
  detail::Windows windows_;
  std::vector<size_t> window_bytes_;
  std::vector<detail::Message> messages_;
  std::vector<cudaStream_t> message_streams_;
  int depth_ = 0;
  bool chained_ = false;
  cudaStream_t last_stream_ = nullptr;
  cudaEvent_t last_call_ = nullptr;

  Ranks all() const { return channel_.all(); }
  Ranks all_if(int root) const { return rank_ == checked(root) ? all() : Ranks(); }
  int checked(int peer) const {
    if (peer < 0 || peer >= ranks_) throw std::runtime_error("there is no rank " + std::to_string(peer));
    return peer;
  }

  Tensor adopt(Context& ctx, Tensor tensor) {
    const bool fits = window_bytes_.size() < detail::max_windows && tensor.bytes >> detail::Place::offset_bits == 0;
    if (tuning_.direct && tensor.window && fits) {
      windows_.buffers[window_bytes_.size()] = Buffer<char>(ctx, tensor);
      window_bytes_.push_back(tensor.bytes);
    }
    return tensor;
  }

  detail::Place place_of(const void* data) const {
    for (size_t i = 0; i < window_bytes_.size(); ++i) {
      const size_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(windows_.buffers[i].data);
      if (offset < window_bytes_[i]) return detail::Place::of(i, offset);
    }
    return {};
  }

  Buffer<char> find(const void* data) const {
    const detail::Place place = place_of(data);
    return place.code ? place.in(windows_) : local(data);
  }

  static Buffer<char> local(const void* data) {
    Buffer<char> buffer;
    buffer.data = static_cast<char*>(const_cast<void*>(data));
    return buffer;
  }

  // On GIN a block posts whole chunks; on LSA its threads do the copying.
  int blocks_for(size_t bytes, int per_sm = 1) const {
    const size_t each = D::backend == Backend::gin ? D::granularity : size_t(tuning_.threads) * tuning_.bytes_per_thread;
    return std::clamp<size_t>((bytes + each - 1) / each, 1, per_sm * blocks_);
  }

  // For kernels that every rank launches.
  template <class... Args> ncclResult_t launch_together(const Args&... args) {
    ctx_.before_waiting_kernel();
    return launch(args...);
  }
  template <class Kernel, class... Args>
  ncclResult_t launch(Kernel kernel, int blocks, int threads, cudaStream_t stream, const Args&... args) {
    follow_last_call(stream);
    detail::launch(kernel, blocks, threads, 0, tuning_.early_launch && !chained_, stream, args...);
    mark_last_call(stream);
    return ncclSuccess;
  }
  void follow_last_call(cudaStream_t stream) {
    if (last_stream_ && last_stream_ != stream) cudaStreamWaitEvent(stream, last_call_, 0);
  }
  void mark_last_call(cudaStream_t stream) {
    if (chained_) cudaEventRecord(last_call_, last_stream_ = stream);
  }

  template <Form F, class Type, class In, class Out> ncclResult_t exchange(Route route, Type type, cudaStream_t stream, In in, Out out) {
    if constexpr (hooked<In, Out>) {
      return detail::with_type(type, [&]<class T>(T) { return stage<F, T>(route, stream, in, out); });
    } else {
      if constexpr (!uses_gin) {
        if (!route.recv.window) return stage<F, char>(route, stream, in, out);
        const bool in_vectors = route.bytes > mailbox_bytes_ && (route.bytes | route.recv.offset) % 16 == 0;
        if (F == Form::all_gather && in_vectors && multimem_) {
          route.recv = route.recv + rank_ * route.bytes;
          return by_switch<char, false, true>(route, stream);
        }
        if (in_vectors && detail::hopper_or_later && route.bytes >> 10 >= size_t(tuning_.bulk_kib)) {
          const int lanes = route.send_stride ? ranks_ : 1, blocks = std::max(2 * blocks_ / lanes, 1) * lanes;
          return launch_together(detail::move_in_bulk<D>, blocks, detail::bulk_threads, stream, channel_, route);
        }
      }
      return move(route, stream);
    }
  }

  template <class T, bool Sum, bool ToAll> ncclResult_t by_switch(const Route& route, cudaStream_t stream) {
    return launch_together(detail::by_switch<D, T, Sum, ToAll>, blocks_for(route.bytes), tuning_.threads, stream, channel_, *multimem_, route);
  }

  // Each rank reduces a share and hands it round. All reduce the rest, which is everything if that is little.
  template <class Type> ncclResult_t all_reduce_by_gin(Route route, Type type, cudaStream_t stream) {
    const size_t share = route.bytes > 4096 ? route.bytes / ranks_ / 16 * 16 : 0, shared = ranks_ * share;
    const Buffer<char> mine = route.recv + rank_ * share;
    combine({route.send, mine, share, share, 0, all(), all(), route.op}, type, stream);
    move({mine, route.recv, share, 0, share, all(), all()}, stream);
    return combine({route.send + shared, route.recv + shared, route.bytes - shared, 0, 0, all(), all(), route.op}, type, stream);
  }

  template <Form F, class T, class In, class Out> ncclResult_t stage(const Route& route, cudaStream_t stream, In in, Out out) {
    static_assert(!uses_gin || !hooked<In, Out>, "hooks need the lsa backend");
    if constexpr (uses_gin) {
      return ncclInternalError;
    } else {
      if (hooked<In, Out> && route.bytes % 16) throw std::runtime_error("with a hook, a collective's count is a multiple of 16 bytes");
      if (route.bytes == 0) return ncclSuccess;
      constexpr bool reduces = F != Form::all_gather && F != Form::all_to_all;
      if (route.bytes <= mailbox_bytes_) return post<T, reduces>(route, stream, in, out);
      const size_t share = F == Form::all_reduce_twice ? (route.bytes / ranks_ / 128 + 1) * 128 : route.bytes;
      const size_t vectors = (share + 15) / 16, least = size_t(tuning_.threads) * tuning_.bytes_per_thread / 16 / ranks_ + 1;
      // Forms that stage only this rank's own data have the next sender's cell too.
      const size_t most = cells_.size * (F == Form::all_gather || F == Form::all_reduce_once ? std::min(ranks_, 2) : 1);
      const size_t blocks = std::clamp<size_t>(vectors / least, 1, 2 * blocks_), turns = (vectors - 1) / (blocks * most) + 1;
      const int piece = ((vectors - 1) / (blocks * turns) / 8 + 1) * 8;
      const CachePolicy cache = route.bytes >> 20 >= size_t(tuning_.streaming_mib) ? CachePolicy::streaming : CachePolicy::normal;
      return launch_together(detail::pipe<D, T, F, In, Out>, std::min(blocks, (vectors - 1) / piece + 1), tuning_.threads, stream,
                             channel_.link_, cells_, detail::End<T, In>{route.send.data, in, cache},
                             detail::End<T, Out>{route.recv.data, out, cache}, share, route.bytes, piece, route.op);
    }
  }

  template <class T, bool Reduce, class In = NoHook, class Out = NoHook>
  ncclResult_t post(const Route& route, cudaStream_t stream, In in = {}, Out out = {}) {
    const int threads = std::min(tuning_.threads, 128);
    const int blocks = std::min<size_t>((route.bytes - 1) / 16 / threads + 1, 4 * blocks_);
    return launch_together(detail::post<D, T, Reduce, In, Out>, blocks, threads, stream, channel_, route, mailbox_,
                           detail::End<T, In>{route.send.data, in}, detail::End<T, Out>{route.recv.data, out});
  }

  // Sends the route by mailbox if it fits, and else in pieces of at most `limit` bytes.
  template <class T, bool Reduce, class Kernel> ncclResult_t push(Kernel kernel, Route route, size_t limit, cudaStream_t stream) {
    if constexpr (!uses_gin)
      if (route.bytes && route.bytes <= mailbox_bytes_) return post<T, Reduce>(route, stream);
    for (size_t left = route.bytes; left; left -= route.bytes) {
      route.bytes = std::min(left, limit);
      launch_together(kernel, blocks_for(route.bytes), tuning_.threads, stream, channel_, route, staging_);
      route.send = route.send + route.bytes, route.recv = route.recv + route.bytes;
    }
    return ncclSuccess;
  }

  // Every rank must cut alike, and on GIN none knows whether another's `send` needs the outbox.
  ncclResult_t move(Route route, cudaStream_t stream) {
    return push<char, false>(detail::move<D>, route, route.recv.window && !uses_gin ? route.bytes : staging_.cell, stream);
  }

  template <class Type> ncclResult_t combine(Route route, Type type, cudaStream_t stream) {
    if (!uses_gin && route.bytes > mailbox_bytes_ && route.send.window) {
      const bool in_vectors = (route.bytes | route.send.offset) % 16 == 0;
      route.send = route.send + rank_ * route.send_stride;
      if (route.from.empty()) route.bytes = 0;
      route.to = rank_;
      return pull(route, type, in_vectors, stream);
    }
    return with_reduction(route.op, type, [&]<class T>(T) {
      return push<T, true>(detail::reduce_pushed<D, T>, route, staging_.cell, stream);
    });
  }

  // `in_vectors` is whether every rank has whole, aligned vectors.
  template <class Type> ncclResult_t pull(Route route, Type type, bool in_vectors, cudaStream_t stream) {
    if constexpr (uses_gin) return ncclInternalError;
    else
      return with_reduction(route.op, type, [&]<class T>(T) {
        if constexpr (Multimem::sums<T>)
          if (in_vectors && multimem_ && route.op == ncclSum)
            return route.to.without(rank_).empty() ? by_switch<T, true, false>(route, stream) : by_switch<T, true, true>(route, stream);
        const int blocks = blocks_for(route.bytes * ranks_, 2);
        return launch_together(detail::reduce_pulled<D, T>, blocks, tuning_.threads, stream, channel_, route);
      });
  }

  template <class Type, class Action> static ncclResult_t with_reduction(ncclRedOp_t op, Type type, Action action) {
    if (op > ncclAvg) throw std::runtime_error("only ncclSum, ncclProd, ncclMax, ncclMin and ncclAvg are built in");
    return detail::with_type(type, action);
  }

  ncclResult_t enqueue(void* data, size_t bytes, int peer, bool outgoing, cudaStream_t stream) {
    if (bytes == 0) return ncclSuccess;
    messages_.push_back({static_cast<char*>(data), bytes, place_of(data), checked(peer), outgoing});
    if (std::ranges::find(message_streams_, stream) == message_streams_.end()) message_streams_.push_back(stream);
    return depth_ ? ncclSuccess : carry();
  }

  // Both ends put a message in the same wave: by its turn among those of its pair, then by their distance on the ring.
  ncclResult_t carry() {
    ctx_.before_waiting_kernel();  // once, since ranks differ in their number of waves
    if (messages_.empty()) return ncclSuccess;
    if (message_streams_.size() > 1 && !chained_) throw std::runtime_error("a group on several streams needs chain_streams()");
    for (cudaStream_t stream : message_streams_) follow_last_call(stream), mark_last_call(stream);
    while (!messages_.empty())
      for (int nearest = 0; nearest < ranks_; nearest += detail::max_wave_peers) carry_wave(nearest);
    for (cudaStream_t stream : message_streams_) follow_last_call(stream);
    message_streams_.clear();
    return ncclSuccess;
  }

  // Blocks start in order of distance, so messages find their partners even if not all blocks fit on the SMs.
  void carry_wave(int nearest) {
    detail::Wave wave = {{}, lanes_, blocks_};
    int count = 0;
    for (int distance = nearest; distance < std::min(nearest + detail::max_wave_peers, ranks_); ++distance) {
      for (const bool outgoing : {false, true}) {
        const int peer = (rank_ + (outgoing ? distance : ranks_ - distance)) % ranks_;
        const auto next = std::ranges::find_if(
            messages_, [&](const detail::Message& message) { return message.peer == peer && message.outgoing == outgoing; });
        if (next == messages_.end()) continue;
        wave.messages[count++] = *next;
        messages_.erase(next);
      }
    }
    if (count)
      launch(detail::carry<D>, count * lanes_, detail::message_threads, message_streams_.back(), channel_.link_, wave,
             staging_, windows_);
  }
};

}  // namespace cuco_ray
