// Carries out asynchronous operations. Also cp.async.
#include "async.h"
#include "trace.h"

namespace sim {
namespace {

constexpr char kCopyCure[] =
    "An asynchronous copy lasts from its issue to the wait that covers it. Use its target, or reuse its source, only "
    "after that wait and, in other threads, a barrier after it; and put a barrier between earlier uses and its issue.";
constexpr Engine kCachedCopy{"cp.async", kCopyCure, kRead}, kUncachedCopy{"cp.async", kCopyCure, kUncached};

// `accesses` are checked as the operation's own, in the block of `place`, and remembered as the owner's.
template <class Accesses> void as_engine(const Async& operation, Key place, Key owner, Accesses accesses) {
  static Actor engine;
  confirm_races();
  note_engine(operation.site);
  engine.rank = self->rank, engine.step = self->step, engine.time = self->time;
  engine.key = (place & kBlock) | kAsyncWarp | 255;
  engine.clock = operation.clock, engine.floor = operation.floor, engine.site = operation.site;
  engine.engine = operation.engine.name, engine.cure = operation.engine.cure;
  const Spent before = spent;
  Actor* const thread = std::exchange(self, &engine);
  tick();
  trace::echo = operation.echo;
  accesses();
  trace::echo = false;
  confirm_races();
  owners.back() = owner;
  self = thread, spent = before, ++spent.accesses;
  tick();
  work += 100 + 60 * (operation.from.size() + operation.to.size());
}

void read_sources(Async& operation, Key owner) {
  if (std::exchange(operation.has_read, true)) return;
  as_engine(operation, operation.issuer, owner, [&] {
    for (const auto [data, bytes] : operation.from) {
      if (data) access(data, bytes, operation.engine.reads);
      if (operation.to.empty()) continue;
      data ? operation.data.append(data, bytes) : operation.data.append(bytes, operation.fill);
    }
  });
  // Swizzling swaps pieces of 16 bytes, so it is its own inverse.
  for (uint32_t at = 0; operation.swizzle && at < operation.data.size(); at += 16)
    if (const uint32_t other = swizzled(operation.swizzled_at + at, operation.swizzle) - operation.swizzled_at;
        other > at)
      std::swap_ranges(&operation.data[at], &operation.data[at + 16], &operation.data[other]);
}

void reduce_into(char* to, const char* from, size_t bytes, const Form& form, const Kind& kind) {
  for (size_t at = 0, size = kind.bytes(); at < bytes; at += size) {
    uint64_t old = 0, operand = 0;
    memcpy(&old, to + at, size), memcpy(&operand, from + at, size);
    const uint64_t result = calculate(form, kind, old, operand);
    memcpy(to + at, &result, size);
  }
  work += 10 * bytes;
}

void write_targets(const Async& operation, Key owner) {
  as_engine(operation, operation.target, owner, [&] {
    const char* next = operation.data.data();
    for (const auto [data, bytes] : operation.to) {
      const char* source = std::exchange(next, next + bytes);
      if (!data) continue;
      access(data, bytes, operation.reduction ? kStrong | kWrite : kWrite);
      if (operation.reduction)
        reduce_into(data, source, bytes, *operation.reduction, *operation.kind);
      else
        memcpy(data, source, bytes);
    }
  });
}

void start_copy(const Engine& engine, char* to, const void* from, size_t bytes, size_t zeros) {
  const auto copy = std::make_shared<Async>(Async{engine});
  copy->from = {{static_cast<char*>(const_cast<void*>(from)), bytes - zeros}, {nullptr, zeros}};
  copy->to = {{to, bytes}};
  schedule_copy(*copy);
  made(self->async).copies.add(copy);
}

}  // namespace

bool is_shared(const void* address) {
  const Allocation* memory = allocation_at(address);
  return memory && memory->space == Space::shared;
}

const char* first_data(const std::vector<Range>& ranges) {
  for (const Range& range : ranges)
    if (range.data) return range.data;
  return nullptr;
}

void schedule_copy(Async& copy) {
  size_t bytes = 0;
  for (const Range& range : copy.from) {
    const bool reachable = is_device_memory(range.data) || size_t(range.data - self->rank->library) < library_bytes;
    if (range.data && !reachable) access(range.data, range.bytes, kRead);  // which reports it
    bytes += range.data ? range.bytes : 0;
  }
  const char* first_target = first_data(copy.to);
  if (first_target && !is_device_memory(first_target)) access(first_target, 1, kRead);
  const Allocation *source = allocation_at(first_data(copy.from)), *target = allocation_at(first_target);
  const int own = self->rank->index;
  charge();
  if (target && target->rank != own) {
    copy.done = self->rank->lsa_link.serve(self->time, bytes / machine.lsa_bandwidth) + machine.lsa_latency;
    self->block->drained = std::max(self->block->drained, copy.done);
    TRACE(moved(target->rank, true, bytes, copy.done));
  } else if (source && source->rank != own) {
    copy.done = ranks[source->rank].lsa_link.serve(self->time, bytes / machine.lsa_bandwidth) + 2 * machine.lsa_latency;
    TRACE(moved(source->rank, false, bytes, copy.done));
    self->traced.fetching = true;
  } else {
    copy.done = self->block->sm->memory.serve(self->time, bytes / machine.memory_bandwidth) + machine.memory_latency;
  }
  ++spent.accesses;
  self->trail += size_t(first_target);
}

void carry_out(Async& operation, Key owner) {
  if (operation.landed.key) return;
  read_sources(operation, owner);
  if (!operation.to.empty()) write_targets(operation, owner);
  if (const char* target = first_data(operation.to); target && !is_shared(target)) {
    note_bulk_store(operation.site);
    self->last_write = self->last_plain_write = now;
    tick();
    progress();
  }
  operation.landed = {owner, now};
  operation.data = {};
}

void Batches::wait(size_t batches_left, bool only_reads) {
  charge();
  const auto end = std::find_if(open.begin(), open.end(), [&](const AsyncPtr& operation) {
    return operation->batch + batches_left >= committed;
  });
  for (auto next = open.begin(); next != end; ++next) {
    Async& operation = **next;
    if (only_reads) {
      read_sources(operation, self->key);
      continue;
    }
    if (operation.landed.key) self->clock = with(self->clock, operation.landed);
    carry_out(operation, self->key);
    self->time = std::max(self->time, operation.done);
  }
  if (!only_reads) open.erase(open.begin(), end);
}

void end_thread_async() {
  if (!self->async) return;
  for (const AsyncPtr& copy : self->async->copies.open)
    if (copy.use_count() == 1) carry_out(*copy, self->key);  // the others complete on an mbarrier
  for (const AsyncPtr& copy : self->async->bulk_copies.open) made(self->block->async).abandoned.add(copy);
  self->async = nullptr;
}

void end_block_async() {
  BlockAsync* state = self->block->async.get();
  if (!state) return;
  check_mbarriers_at_end();
  for (const Batches& products : state->products)
    if (!products.open.empty()) {
      self->site = products.open[0]->site;
      fail("race",
           "a wgmma is never waited for: its sums are ready only after wgmma.commit_group and wgmma.wait_group");
    }
  ++state->abandoned.committed;
  state->abandoned.wait(0);
}

}  // namespace sim

void cuco_sim::copy_later(void* to, const void* from, size_t bytes, size_t zeros) {
  ENTER();
  start_copy(kCachedCopy, static_cast<char*>(to), from, bytes, zeros);
}

void cuco_sim::commit_copies() { ++made(self->async).copies.committed; }

void cuco_sim::finish_copies(size_t batches_left) {
  ENTER();
  made(self->async).copies.wait(batches_left);
}

// [to], [from], bytes, and how many of them to read
void cuco_sim::ptx::copy(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const size_t bytes = call.values[2], read = call.count > 3 ? uint32_t(call.values[3]) : bytes;
  const bool uncached = form.has("cg");
  if (read > bytes || (bytes != 16 && (uncached || (bytes != 4 && bytes != 8))))
    fail("crash", "%s cannot copy %zu of %zu bytes: .ca copies 4, 8 or 16, and .cg 16", form.opcode, read, bytes);
  char* to = find_shared(call.values[0], false).data;
  const void* from = reinterpret_cast<const void*>(call.values[1]);
  check_alignment(form, to, bytes);
  if (read) check_alignment(form, from, bytes);
  start_copy(uncached ? kUncachedCopy : kCachedCopy, to, from, bytes, bytes - read);
}

void cuco_sim::ptx::commit(Call call) {
  ThreadAsync& thread = made(self->async);
  ++(form_of(call).has("bulk") ? thread.bulk_copies : thread.copies).committed;
}

// With no operand it is wait_all.
void cuco_sim::ptx::wait(Call call) {
  ENTER();
  const Form& form = form_of(call);
  ThreadAsync& thread = made(self->async);
  Batches& batches = form.has("bulk") ? thread.bulk_copies : thread.copies;
  batches.committed += !call.count;
  batches.wait(call.values[0], form.has("read"));
}
