// NCCL's host collectives, and its send and receive.
#include "trace.h"

namespace sim {
namespace {

using cuco_sim::Type;

enum class Pattern {
  all_gather,
  all_to_all,
  all_reduce,
  reduce_scatter,
  reduce,
  broadcast,
  gather,
  scatter,
  send,
  receive
};

struct Request {
  const char* name;
  Pattern kind;
  const void* from;
  void* to;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer;  // or the root
  cudaStream_t stream;
  Site site;
};

// The calls of all ranks that belong together.
struct Meeting {
  int arrived = 0;
  Request calls[max_ranks] = {};
  std::string sent[max_ranks];
  Clock clock;
};

struct Communicator {
  int depth = 0;
  std::vector<Request> group;
  CUevent_st last_launch, fork;
  uint64_t collectives = 0, sends[max_ranks] = {}, receives[max_ranks] = {};
} communicators[max_ranks];
std::map<std::tuple<int, int, uint64_t>, std::weak_ptr<Meeting>>
    meetings;  // by sender and receiver (or -1), and number

Type element_type(ncclDataType_t type) {
  constexpr Type types[] = {Type::i8,  Type::u8,  Type::i32, Type::u32,  Type::i64,  Type::u64,
                            Type::f16, Type::f32, Type::f64, Type::bf16, Type::e4m3, Type::e5m2};
  return types[type];
}

size_t bytes_of(const Request& call) { return call.count * size_of(element_type(call.type)); }
bool is_pairwise(const Request& call) { return call.kind == Pattern::send || call.kind == Pattern::receive; }

size_t bytes_sent(const Request& call, int rank) {
  const bool root = rank == call.peer;
  if (call.kind == Pattern::receive || (!root && (call.kind == Pattern::broadcast || call.kind == Pattern::scatter)))
    return 0;
  const bool for_each_rank =
      call.kind == Pattern::all_to_all || call.kind == Pattern::reduce_scatter || call.kind == Pattern::scatter;
  return bytes_of(call) * (for_each_rank ? ranks.size() : 1);
}

template <class T> T combine(ncclRedOp_t op, T a, T b) {
  return op == ncclProd ? a * b : op == ncclMax ? std::max(a, b) : op == ncclMin ? std::min(a, b) : a + b;
}

// Floats are added in full precision and rounded once.
std::string reduced(const Meeting& meeting, const Request& call, size_t offset) {
  const Type type = element_type(call.type);
  const size_t size = size_of(type), count = ranks.size();
  std::string result(bytes_of(call), 0);
  const auto reduce_as = [&]<class T>(T (*load)(Type, const void*), void (*store)(Type, void*, T)) {
    for (size_t at = 0; at < result.size(); at += size) {
      T total = load(type, &meeting.sent[0][offset + at]);
      for (size_t rank = 1; rank < count; ++rank)
        total = combine(call.op, total, load(type, &meeting.sent[rank][offset + at]));
      store(type, &result[at], call.op == ncclAvg ? total / T(count) : total);
    }
  };
  if (type < Type::i8)
    reduce_as(load_number, store_number);
  else
    reduce_as(load_integer, store_integer);
  work += 5 * call.count * count;
  return result;
}

std::string received(const Meeting& meeting, const Request& call, int rank) {
  const size_t bytes = bytes_of(call);
  std::string all;
  switch (call.kind) {
    case Pattern::send: return all;
    case Pattern::receive:
    case Pattern::broadcast: return meeting.sent[call.peer];
    case Pattern::scatter: return meeting.sent[call.peer].substr(rank * bytes, bytes);
    case Pattern::reduce_scatter: return reduced(meeting, call, rank * bytes);
    case Pattern::all_reduce: return reduced(meeting, call, 0);
    case Pattern::reduce: return rank == call.peer ? reduced(meeting, call, 0) : all;
    case Pattern::gather:
      if (rank != call.peer) return all;
      [[fallthrough]];
    case Pattern::all_gather:
    case Pattern::all_to_all:
      for (const Rank& sender : ranks)
        all += meeting.sent[sender.index].substr(call.kind == Pattern::all_to_all ? rank * bytes : 0, bytes);
  }
  return all;
}

// Rings for collectives, with the hops and volumes of NCCL's own cost model.
double finishing_time(const Request& call) {
  Rank& rank = *self->rank;
  const double count = ranks.size(), nodes = count / machine.team_size;
  const bool far = is_pairwise(call) ? ranks[call.peer].team_first() != rank.team_first() : nodes > 1;
  const double passes = call.kind == Pattern::all_reduce ? 2 : 1, hops = is_pairwise(call) ? 1 : passes * (count - 1);
  const bool whole = is_pairwise(call) || call.kind == Pattern::broadcast || call.kind == Pattern::reduce;
  const double bytes = bytes_of(call) * (whole ? 1 : call.kind == Pattern::all_reduce ? hops / count : hops);
  // Between nodes, each rank's NIC carries its share of the rings.
  const double bandwidth =
      !far ? machine.lsa_bandwidth : machine.gin_bandwidth * (is_pairwise(call) ? 1 : machine.team_size);
  const double sent = call.kind == Pattern::receive
                          ? self->time + bytes / bandwidth
                          : (far ? rank.gin_link : rank.lsa_link).serve(self->time, bytes / bandwidth);
  return sent + hops * machine.lsa_latency +
         (far ? (is_pairwise(call) ? 1 : passes * (nodes - 1)) * machine.gin_latency : 0);
}

// For the profile: as if each part went straight to the rank that needs it. A sum goes to its owner and back.
size_t bytes_between(const Request& call, int from, int to) {
  const size_t bytes = bytes_of(call), size = size_of(element_type(call.type)), count = ranks.size();
  const auto share = [&](int rank) { return size * (call.count * (rank + 1) / count - call.count * rank / count); };
  switch (call.kind) {
    case Pattern::receive: return 0;
    case Pattern::all_reduce: return share(to) + share(from);
    case Pattern::send:
    case Pattern::reduce:
    case Pattern::gather: return to == call.peer ? bytes : 0;
    case Pattern::broadcast:
    case Pattern::scatter: return from == call.peer ? bytes : 0;
    default: return bytes;
  }
}

void trace_group(const std::vector<Request>& calls, double arrived, double end) {
  const int rank = self->rank->index;
  trace::waited(-1, arrived, calls[0].name);
  for (const Request& call : calls)
    for (int peer = 0; peer < machine.ranks; ++peer)
      if (const size_t bytes = peer == rank ? 0 : bytes_between(call, rank, peer))
        trace::carried(rank, peer, bytes), trace::sent(peer, true, bytes, self->time, end);
}

std::shared_ptr<Meeting> arrive(const Request& call) {
  const int rank = self->rank->index;
  Communicator& comm = communicators[rank];
  const auto key = call.kind == Pattern::send      ? std::tuple(rank, call.peer, comm.sends[call.peer]++)
                   : call.kind == Pattern::receive ? std::tuple(call.peer, rank, comm.receives[call.peer]++)
                                                   : std::tuple(-1, -1, comm.collectives++);
  std::shared_ptr<Meeting> meeting = meetings[key].lock();
  if (!meeting) meetings[key] = meeting = std::make_shared<Meeting>();
  self->site = call.site;
  for (const Request& other : meeting->calls) {
    const bool alike = is_pairwise(call) || (other.kind == call.kind && other.peer == call.peer && other.op == call.op);
    if (other.name && (!alike || bytes_of(other) != bytes_of(call)))
      fail("hang", "its %s of %zu bytes meets rank %td's %s of %zu bytes, at @%x@", call.name, bytes_of(call),
           &other - meeting->calls, other.name, bytes_of(other), other.site);
  }
  meeting->calls[rank] = call;
  if (const size_t bytes = bytes_sent(call, rank)) {
    access(call.from, bytes, kUncached);
    meeting->sent[rank].assign(static_cast<const char*>(call.from), bytes);
  }
  meeting->clock = join(meeting->clock, knowledge());
  if (++meeting->arrived == (is_pairwise(call) ? 2 : machine.ranks)) meetings.erase(key);
  return meeting;
}

void run_group(const std::vector<Request>& calls) {
  pause(machine.launch_gap * slowdown());
  std::vector<std::shared_ptr<Meeting>> joined;
  for (const Request& call : calls) joined.push_back(arrive(call));
  notify();
  const double arrived = self->time;
  double end = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    const Request& call = calls[i];
    self->site = call.site;
    const std::string whom = is_pairwise(call) ? format("rank %d to match its %s", call.peer, call.name)
                                               : format("every rank to call %s", call.name);
    wait_until(whom.c_str(), [&] { return joined[i]->arrived == (is_pairwise(call) ? 2 : machine.ranks); });
    self->clock = join(self->clock, joined[i]->clock);
    end = std::max(end, finishing_time(call));
  }
  if (trace::on()) trace_group(calls, arrived, std::max(end, self->time) + machine.collective_latency);
  pause((std::max(0.0, end - self->time) + machine.collective_latency) * slowdown());
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::string data = received(*joined[i], calls[i], self->rank->index);
    self->site = calls[i].site;
    if (!data.empty()) {
      access(calls[i].to, data.size(), kWrite);
      memcpy(calls[i].to, data.data(), data.size());
    }
  }
}

// A group is one launch on its first stream, and NCCL keeps the launches of one communicator in order.
void launch_group() {
  Communicator& comm = communicators[self->rank->index];
  if (comm.depth || comm.group.empty()) return;
  const std::vector<Request> calls = std::exchange(comm.group, {});
  const cudaStream_t first = calls[0].stream;
  const auto make_wait = [&](cudaStream_t waiter, cudaStream_t on) {
    record_event(&comm.fork, on, 0);
    wait_for_event(waiter, &comm.fork, calls[0].name, 0);
  };
  for (const Request& call : calls)
    if (call.stream != first) make_wait(first, call.stream);
  wait_for_event(first, &comm.last_launch, calls[0].name, 0);
  submit(first, calls[0].name, machine.host_launch, [calls] { run_group(calls); });
  record_event(&comm.last_launch, first, 0);
  for (const Request& call : calls)
    if (call.stream != first) make_wait(call.stream, first);
}

ncclResult_t enqueue(Request call) {
  if (call.peer < 0 || call.peer >= machine.ranks) fail("crash", "%s fails: there is no rank %d", call.name, call.peer);
  call.site = self->site;
  if (call.count || is_pairwise(call)) communicators[self->rank->index].group.push_back(call);
  launch_group();
  return ncclSuccess;
}

}  // namespace
}  // namespace sim

ncclResult_t ncclGroupStart() {
  ++communicators[self->rank->index].depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  ENTER();
  if (!communicators[self->rank->index].depth--) fail("crash", "ncclGroupEnd fails: no group is open");
  launch_group();
  return ncclSuccess;
}

#define COLLECTIVE(name, kind, op, root, ...)                                                              \
  ncclResult_t name(const void* from, void* to, size_t count, ncclDataType_t type, __VA_ARGS__ ncclComm_t, \
                    cudaStream_t stream) {                                                                 \
    return ENTER(), enqueue({#name, Pattern::kind, from, to, count, type, op, root, stream});              \
  }
COLLECTIVE(ncclAllGather, all_gather, ncclSum, 0)
COLLECTIVE(ncclAlltoAll, all_to_all, ncclSum, 0)
COLLECTIVE(ncclAllReduce, all_reduce, op, 0, ncclRedOp_t op, )
COLLECTIVE(ncclReduceScatter, reduce_scatter, op, 0, ncclRedOp_t op, )
COLLECTIVE(ncclReduce, reduce, op, root, ncclRedOp_t op, int root, )
COLLECTIVE(ncclBroadcast, broadcast, ncclSum, root, int root, )
COLLECTIVE(ncclGather, gather, ncclSum, root, int root, )
COLLECTIVE(ncclScatter, scatter, ncclSum, root, int root, )
#undef COLLECTIVE

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t, cudaStream_t stream) {
  ENTER();
  return enqueue({"ncclBcast", Pattern::broadcast, buffer, buffer, count, type, ncclSum, root, stream});
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t, cudaStream_t stream) {
  ENTER();
  return enqueue({"ncclSend", Pattern::send, from, nullptr, count, type, ncclSum, peer, stream});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t, cudaStream_t stream) {
  return ENTER(), enqueue({"ncclRecv", Pattern::receive, nullptr, to, count, type, ncclSum, peer, stream});
}
