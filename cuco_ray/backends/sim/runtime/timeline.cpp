// What each stream runs, and when each block works, waits and moves data.
#include <bitset>

#include "trace.h"

namespace sim::trace {
namespace {

constexpr size_t kMostInLane = 256;   // further events of one kind in one block lengthen the last
constexpr uint64_t kWorkBlocks = 64;  // fewer basic blocks, with no plain access, only lead to the next poll
constexpr size_t kSector = 32;        // bytes that memory moves as one
constexpr double kGap = 0.05;         // work that is less far apart is one event

// What a block moves to or from one peer, until the next fence or signal.
struct Message {
  size_t event;
  std::bitset<1024> threads;
  double cut_at = INFINITY;
  Key cut_by = 0;
  std::pair<int, size_t> newest{-2, 0};  // the last thread to join in, and where it began
};

struct BlockTrace {
  int operation, index;
  uint64_t accesses = 0, moves = 0;
  int cuts = 0;
  uint32_t path = 0;  // of the thread that ends last
  double end = 0;
  std::map<std::pair<std::string_view, int>, std::vector<size_t>> lanes;  // events, by kind and peer
  std::map<std::pair<int, bool>, Message> messages;                       // by peer and direction
};

struct Running {
  int operation = -1;
  uint32_t serial = 0;
  Kind kind = Kind::host;
};

std::unordered_map<Key, BlockTrace> blocks;
std::unordered_map<Key, Running> streams;
std::vector<size_t> uncharged;  // the messages that the running thread has added to since it was last charged

BlockTrace& block_trace(Key agent = self->key) {
  static Key last;
  static BlockTrace* found;
  if (std::exchange(last, agent & kBlock) != (agent & kBlock)) {
    const Running& running = streams[agent & kStream];
    found = &blocks.try_emplace(last, running.operation, int(uint32_t(agent >> 16) - running.serial - 1)).first->second;
  }
  return *found;
}

Event event_here(const char* kind, int peer, double start, double end) {
  return {kind, self->rank->index, operation_of(self->key), block_of(self->key), peer, self->site, start - origin, end - origin};
}

// Returns the event's index. One that `joins` may be the last of its lane, made longer.
size_t add(const char* kind, int peer, double start, double end, bool joins) {
  std::vector<size_t>& lane = block_trace().lanes[{kind, peer}];
  if (!lane.empty()) {
    Event& last = report.events[lane.back()];
    const bool touches = start - origin <= last.end + kGap && end - origin >= last.start - kGap;
    if (lane.size() == kMostInLane || (joins && touches)) {
      last.start = std::min(last.start, start - origin), last.end = std::max(last.end, end - origin);
      last.count += !joins;
      return lane.back();
    }
  }
  report.events.push_back(event_here(kind, peer, start, end));
  report.events.back().count = 1;
  return lane.emplace_back(report.events.size() - 1);
}

// Threads that each fence their own part end one message between them.
void cut() {
  BlockTrace& block = block_trace();
  Actor::Traced& own = self->traced;
  if (std::exchange(own.moves_at_cut, block.moves) == block.moves || ++own.cuts <= block.cuts) return;
  block.cuts = own.cuts;
  for (auto& [way, message] : block.messages) message.cut_at = self->time, message.cut_by = self->key;
}

Task* task() {
  const int operation = operation_of(self->key);
  return operation < 0 ? nullptr : &report.tasks[operation];
}

}  // namespace

int operation_of(Key agent) {
  if (is_host(agent)) return -1;
  return agent & ~kBlock ? block_trace(agent).operation : streams[agent & kStream].operation;
}
int block_of(Key agent) { return agent & ~kBlock ? block_trace(agent).index : -1; }
uint64_t accesses_of_block() { return block_trace().accesses; }

void begin_operation(const char* what) {
  const Stream& stream = running_stream();
  const std::string_view name = what;
  Running& running = streams[stream.key()] = {-1, stream.serial, stream.network ? Kind::put : Kind::host};
  if (stream.network || self->site <= kTakesOutput || name == "an event" || name == "cudaStreamWaitEvent") return;
  running.kind = name == "a kernel"           ? Kind::launch
                 : name.starts_with("nccl")    ? Kind::collective
                 : name.starts_with("cudaMem") ? Kind::copy
                                               : Kind::library;
  running.operation = report.tasks.size();
  report.tasks.push_back({kKinds[int(running.kind)], what, self->rank->index, stream.name, self->site, self->time - origin});
  self->traced.until = std::max(self->traced.until, self->time);
}

void end_operation() {
  if (Task* own = task()) own->end = self->time - origin;
}

void name_kernel(Site entry) {
  if (task()) task()->entry = entry;
}

void begin_grid(const cuco_sim::Launch& how) {
  if (!task()) return;
  task()->start = self->time - origin;
  task()->blocks = int64_t(how.grid.x) * how.grid.y * how.grid.z, task()->threads = how.block.x * how.block.y * how.block.z;
  streams[self->key & kStream].kind = Kind::link;  // all that is left at its end
}

void end_thread() {
  BlockTrace& block = block_trace();
  if (self->time >= block.end) block.end = self->time, block.path = self->traced.path;
  if (Task* own = task()) {
    own->longest_loop = std::max<int64_t>(own->longest_loop, self->traced.accesses);
    own->fences = std::max<int64_t>(own->fences, self->traced.fences);
  }
}

void end_block() { adopt(*self, block_trace().path, block_trace().end); }

void charged(double start, double instructions) {
  Actor::Traced& own = self->traced;
  Task* const running = task();
  const std::vector<size_t> moving = std::exchange(uncharged, {});
  if (running) running->tensor_flops += spent.tensor_flops;
  if (!self->block || !running) return;
  const bool works = std::exchange(own.works, false) || spent.tensor_flops || spent.basic_blocks > kWorkBlocks;
  const bool fences = std::exchange(own.fencing, false);
  spend_until(own.fetching ? Kind::fetch : Kind::memory, start);  // it has waited for an asynchronous copy
  // A fence ends with the block's earlier stores, plus a round trip.
  const double fence = fences && spent.not_before >= self->time ? std::min(self->time - start, 2 * machine.lsa_latency) : 0;
  const bool drains = fence && self->block->drained > start;
  const double loading = spent.loads ? machine.memory_latency * ((spent.loads + 7) / 8) : 0;
  const double issuing = 2 * instructions / machine.clock;
  const bool computes = spent.tensor_flops || issuing > loading + spent.memory_bytes / machine.memory_bandwidth;
  const Kind kind = drains ? Kind::link : !works ? Kind::flag : spent.remote_loads ? Kind::fetch : computes ? Kind::compute : Kind::memory;
  spend_until(kind, self->time - fence);
  spend(Kind::fence);
  if (!works) return;
  running->instructions += instructions, own.polling_since = 0;
  const double end = drains ? std::min(self->time, start + loading + issuing) : self->time - fence;
  add("work", -1, start, end, true);
  // Accesses are dated at the start of the work that they are part of, but go on until its end.
  for (const size_t event : moving) report.events[event].end = std::max(report.events[event].end, end - origin);
}

void multiplies(double flops, double done) {
  if (!task()) return;
  task()->tensor_flops += flops;
  add("work", -1, self->time, done, true);
}

void paused() {
  if (!self->block) spend(self->on_host ? Kind::host : streams[self->key & kStream].kind);
}

void slept() {
  if (!self->block) return;
  // Between polls it is part of the wait.
  self->traced.sleeps = self->traced.polling_since;
  if (!self->traced.sleeps) add("sleep", -1, self->traced.until, self->time, true);
  spend(Kind::sleep);
}

void backs_off(double microseconds) {
  static std::map<Site, size_t> shortest;
  const auto [entry, fresh] = shortest.try_emplace(self->site, report.events.size());
  if (fresh) report.events.push_back({"backoff", self->rank->index, -1, -1, -1, self->site, 0, microseconds, 1});
  report.events[entry->second].end = std::min(report.events[entry->second].end, microseconds);
}

void fenced(bool system) {
  self->traced.fencing = true, self->traced.fenced_at = self->time;
  if (system) cut();
}

void signalled() { cut(); }

void waited(int peer, double since, const char* what) {
  if (self->time <= since) return;
  if (!self->block) return report.events.push_back(event_here("wait", peer, since, self->time));
  Event& event = report.events[add("wait", peer, since, self->time, true)];
  if (what) event.label = what;
}

void moved(int peer, bool outwards, size_t bytes, double end, size_t offset) {
  BlockTrace& block = block_trace();
  auto [entry, fresh] = block.messages.try_emplace({peer, outwards});
  Message& message = entry->second;
  if (fresh || self->time > message.cut_at || self->key == message.cut_by)
    message = {add(outwards ? "send" : "fetch", peer, self->time, end, false)};
  Event& event = report.events[message.event];
  event.start = std::min(event.start, self->time - origin), event.end = std::max(event.end, end - origin);
  event.bytes += bytes, ++event.accesses, ++block.moves;
  if (std::find(uncharged.begin(), uncharged.end(), message.event) == uncharged.end()) uncharged.push_back(message.event);
  if (message.threads[self->index]) return;
  message.threads[self->index] = true, event.threads = message.threads.count();
  const auto [thread, at] = std::exchange(message.newest, {self->index, offset});
  event.scattered += thread + 1 == self->index && bytes < kSector && offset >= at + kSector;
}

void sent(int peer, bool outwards, size_t bytes, double start, double end) {
  const char* kind = outwards ? "send" : "fetch";
  if (!self->block) report.events.push_back(event_here(kind, peer, start, end)), report.events.back().count = 1;
  report.events[self->block ? add(kind, peer, start, end, false) : report.events.size() - 1].bytes += bytes;
}

void touched(const Allocation& memory, size_t bytes, int how) {
  Task* const running = task();
  if (!running || (how & kStrong && bytes <= 8 && !memory.tensor)) return;
  self->traced.works = true;
  if (memory.space == Space::shared) return void(running->shares_memory = true);
  if (memory.rank == self->rank->index) running->memory_bytes += bytes;
  if (self->block) ++self->traced.accesses, ++block_trace().accesses;
}

}  // namespace sim::trace
