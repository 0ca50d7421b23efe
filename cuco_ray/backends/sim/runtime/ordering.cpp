// Fences, and the volatile and atomic accesses through which actors learn what others have done.
#include "trace.h"

namespace sim {
namespace {

constexpr size_t kHistory = 64, kPolls = 16;

// A location that has been written or polled with strong accesses.
struct Flag {
  Clock clock;
  Key writer = 0;
  double arrival = 0;
  struct {
    Tick tick = 0;
    int bytes;
    char before[16];
  } store;  // the latest, by a thread
  std::vector<std::pair<Actor*, uint64_t>> watchers;  // with the ticket of their time-out
  std::vector<std::pair<uint64_t, Clock>> history;    // of a GIN signal: its latest values, with what each one tells
};
std::unordered_map<const void*, Flag> flags;

uint64_t bits_at(const void* at, int bytes) {
  uint64_t bits = 0;
  memcpy(&bits, at, std::min(bytes, 8));
  return bits;
}

bool releases(cuda::memory_order order) { return order >= cuda::memory_order_release; }
bool acquires(cuda::memory_order order) {
  return order != cuda::memory_order_relaxed && order != cuda::memory_order_release;
}

void hear(const Flag& flag, const Clock& clock) {
  self->clock = join(self->clock, same(kBlock, flag.writer, self->key) ? clock : changed(clock, Change::hear, 0));
  self->time = std::max(self->time, flag.arrival);
}

void observe(const void* at) {
  if (const auto found = flags.find(at); found != flags.end()) hear(found->second, found->second.clock);
  TRACE(heard(at));
}

// An update continues what earlier writers have published; a store replaces it.
Flag& publish(const void* at, const Clock& clock, bool update, bool changes, int bytes = 8) {
  Flag& flag = flags[at];
  work += 200;
  if (!update) flag.history.clear();
  const Clock earlier = !update                                ? nullptr
                        : same(kBlock, flag.writer, self->key) ? flag.clock
                                                               : changed(flag.clock, Change::hear, 0);
  flag.clock = join(earlier, clock);
  flag.writer = self->key;
  const Allocation* memory = allocation_at(at);
  flag.arrival = self->block && memory && memory->rank != self->rank->index ? self->block->drained : self->time;
  if (!changes) return flag;
  TRACE(published(at, bytes, flag.arrival));
  progress();
  for (const auto& [watcher, ticket] : flag.watchers)
    if (watcher->ticket == ticket) wake(watcher, flag.arrival);
  flag.watchers.clear();
  return flag;
}

// Lets earlier actors run first. A thread that goes round a loop and finds all as it was sleeps until something that it
// polls is written, or for longer and longer.
void before_poll(const void* at, int bytes) {
  std::vector<Poll>& polls = self->polls;
  work += 200;
  end_stale_load();
  const auto has_changed = [](const Poll& poll) { return bits_at(poll.at, poll.bytes) != poll.value; };
  const auto poll = std::find_if(polls.begin(), polls.end(), [&](const Poll& other) { return other.at == at; });
  if (poll == polls.end()) {
    if (polls.size() == kPolls) polls.erase(polls.begin());
    yield();
    TRACE(polls());
    const bool exists = allocation_at(at) || size_t(static_cast<const char*>(at) - self->rank->library) < library_bytes;
    if (exists) polls.push_back({at, bits_at(at, bytes), self->trail, 0, bytes, 0});
    return;
  }
  TRACE(polls());
  const uint64_t stride = self->trail - std::exchange(poll->trail, self->trail);
  poll->repeats = stride == std::exchange(poll->stride, stride) ? poll->repeats + 1 : 0;
  if (!poll->repeats || std::erase_if(polls, has_changed)) return yield();

  charge();
  wake(self, self->time + std::min(machine.memory_latency * pow(2, poll->repeats), 1e4 + delay));
  for (const Poll& watched : polls) {
    auto& watchers = flags[watched.at].watchers;
    if (watchers.size() == watchers.capacity())
      std::erase_if(watchers, [](const auto& watcher) { return watcher.first->ticket != watcher.second; });
    watchers.emplace_back(self, self->ticket);
  }
  suspend(nullptr);
  self->ticket = 0;
}

bool is_shared_state(const volatile void* at) {
  const char* address = static_cast<const char*>(const_cast<const void*>(at));
  return self->on_host ? is_device_memory(address) : size_t(address - self->stack) >= self->stack_bytes;
}

int strong(cuda::thread_scope scope) { return scope >= cuda::thread_scope_block ? kStrong | kBlockScope : kStrong; }

void may_pause(const void* at) {
  const Allocation* memory = allocation_at(at);
  if (!memory || memory->space != Space::shared) pause_point(at);
}

// A flag has told this thread of a store that no fence released. On a GPU, the store may still be on its way.
const Flag* overtaken_store(const void* at, int bytes) {
  if (!self->block || !self->step || self->step->paused < 0) return nullptr;
  const auto found = flags.find(at);
  if (found == flags.end()) return nullptr;
  const Flag& flag = found->second;
  const Tick stored = flag.store.tick;
  if (!stored || flag.store.bytes != bytes || same(kBlock, flag.writer, self->key)) return nullptr;
  const Known known = look_up(self->clock, flag.writer);
  const bool overtaken = known.ran > stored && known.released_to(self->rank->index) <= stored;
  return overtaken && unread_write(at, bytes) == stored ? &flag : nullptr;
}

void strong_read(const void* at, int bytes, cuda::thread_scope scope = cuda::thread_scope_system, bool alone = true) {
  may_pause(at);
  before_poll(at, bytes);
  const Flag* stale = alone ? overtaken_store(at, bytes) : nullptr;
  if (!stale) observe(at);
  access_aligned(at, bytes, strong(scope));
  if (!stale) return;
  hidden_write.at = const_cast<void*>(at), hidden_write.bytes = bytes;
  memcpy(hidden_write.value, at, bytes);
  memcpy(hidden_write.at, stale->store.before, bytes);
}

void strong_write(const void* at, int bytes, cuda::thread_scope scope = cuda::thread_scope_system) {
  may_pause(at);
  yield();
  access_aligned(at, bytes, strong(scope) | kWrite);
  const Tick stored = now;
  auto& store = publish(at, knowledge(), false, true, bytes).store;
  if (!self->block || !allocation_at(at)) return;
  store.tick = stored, store.bytes = bytes;
  memcpy(store.before, at, bytes);
}

// `result` gives the new value, or nothing to leave the location alone.
template <class Result> uint64_t read_and_write(volatile void* place, int bytes, bool integer, cuda::memory_order order,
                                                cuda::thread_scope scope, Result result) {
  void* at = const_cast<void*>(place);
  const bool shared = is_shared_state(at);
  if (!shared) access(at, bytes, kStrong | kWrite);  // for ageing
  if (const Allocation* memory = allocation_at(at); !machine.peer_atomics && memory && memory->rank != self->rank->index)
    fail("contract", "this hardware has no atomics on a peer's memory. Store a flag or a value instead");
  if (shared) release(order, scope);
  // Nobody synchronises through sums of floats, and there may be very many of them.
  if (shared && integer) strong_read(at, bytes, scope, false);
  if (shared && !integer) {
    yield();
    access_aligned(at, bytes, strong(scope) | kWrite);
    TRACE(added_float(at, bytes));
    progress();
  }
  const uint64_t old = bits_at(at, bytes);
  uint64_t value;
  const bool writes = result(old, value);
  if (shared && integer) acquire(order, scope);
  if (shared && integer && writes) {
    access(at, bytes, strong(scope) | kWrite);
    publish(at, knowledge(), true, value != old);
  }
  if (writes) memcpy(at, &value, bytes);
  return old;
}

}  // namespace

// Within a block, execution order is enough, so fences of block scope have nothing to add.
void release(cuda::memory_order order, cuda::thread_scope scope) {
  if (!releases(order) || scope > cuda::thread_scope_device || !self->block) return;
  const bool system = scope == cuda::thread_scope_system;
  fold(*self);
  self->clock = changed(self->clock, system ? Change::release_system : Change::release_gpu, self->key);
  self->fenced_gpu = tick();
  if (system) self->fenced_system = now;
  TRACE(fenced(system));
  const double drained = self->block->drained > self->time ? self->block->drained + machine.lsa_latency : 0;
  spent.not_before = std::max({spent.not_before, drained, self->time + machine.memory_latency});
}

void acquire(cuda::memory_order order, cuda::thread_scope scope) {
  if (!acquires(order) || scope > cuda::thread_scope_device) return;
  const Change change = scope == cuda::thread_scope_system ? Change::acquire_system : Change::acquire_gpu;
  self->clock = changed(self->clock, change, self->key);
}

// Barriers leave a tick in the block or warp. This puts it in the thread's clock, before that travels.
void fold(Actor& thread) {
  if (!thread.block) return;
  Warp& warp = thread.block->warps[thread.index / 32];
  const Tick latest = std::max(thread.block->synced, warp.synced);
  if (thread.folded >= latest) return;
  if (warp.folded != latest || warp.before_fold != thread.clock) {
    const Known entries[] = {{thread.block->key, thread.block->synced}, {thread.key & kWarp, warp.synced}};
    warp.folded = latest;
    warp.before_fold = thread.clock;
    warp.after_fold = with(thread.clock, entries, 2);
  }
  thread.clock = warp.after_fold, thread.folded = latest;
}

// All that comes before this point of the running actor.
Clock knowledge() {
  fold(*self);
  const Tick here = tick();
  return with(self->clock, self->block ? Known{self->key, here, self->fenced_gpu, self->fenced_system}
                                       : Known::complete(self->key, here));
}

// A copy by an engine. One word arrives whole, so it may serve as a flag.
void transfer(void* to, const void* from, size_t bytes) {
  const bool word = (bytes == 4 || bytes == 8) && size_t(to) % bytes == 0;
  access(from, bytes, kUncached);
  access(to, bytes, word ? kStrong | kWrite : kWrite);
  memmove(to, from, bytes);
  if (word) publish(to, knowledge(), false, true);
}

void signal(void* at, uint64_t increment, const Clock& clock) {
  access(at, 8, kStrong | kWrite);
  Flag& flag = publish(at, clock, true, increment != 0);
  if (flag.history.empty()) flag.history.emplace_back(*static_cast<uint64_t*>(at), nullptr);
  if (flag.history.size() == kHistory) flag.history.erase(flag.history.begin());
  flag.history.emplace_back(*static_cast<uint64_t*>(at) += increment, flag.clock);
}

void add_atomically(void* at, int bytes, uint64_t value, cuda::memory_order order) {
  read_and_write(at, bytes, true, order, cuda::thread_scope_system, [&](uint64_t old, uint64_t& sum) {
    sum = old + value;
    return true;
  });
}

void forget_flags() { flags.clear(); }

}  // namespace sim

void cuco_sim::fence(cuda::memory_order order, cuda::thread_scope scope) {
  ENTER();
  cover(self->site, kSharedSiteRan);
  self->traced.fences += scope <= cuda::thread_scope_device && self->last_plain_write >= std::max<Tick>(self->fenced_gpu, 1);
  acquire(order, scope);
  release(order, scope);
}

uint64_t cuco_sim::atomic_load(const volatile void* place, int bytes, cuda::memory_order order,
                               cuda::thread_scope scope) {
  const void* at = const_cast<const void*>(place);
  if (is_shared_state(at)) {
    ENTER();
    strong_read(at, bytes, scope);
    acquire(order, scope);
  }
  return bits_at(at, bytes);
}

void cuco_sim::atomic_store(volatile void* place, int bytes, uint64_t value, cuda::memory_order order,
                            cuda::thread_scope scope) {
  void* at = const_cast<void*>(place);
  if (is_shared_state(at)) {
    ENTER();
    release(order, scope);
    strong_write(at, bytes, scope);
  }
  memcpy(at, &value, bytes);
}

uint64_t cuco_sim::atomic_swap_if(volatile void* at, int bytes, uint64_t expected, uint64_t value,
                                  cuda::memory_order order, cuda::thread_scope scope) {
  ENTER();
  return read_and_write(at, bytes, true, order, scope, [&](uint64_t old, uint64_t& result) {
    result = value;
    return old == expected;
  });
}

uint64_t cuco_sim::atomic_update(volatile void* at, int bytes, Update update, uint64_t operand, bool integer,
                                 cuda::memory_order order, cuda::thread_scope scope) {
  ENTER();
  return read_and_write(at, bytes, integer, order, scope, [&](uint64_t old, uint64_t& result) {
    result = update(old, operand);
    return true;
  });
}

void cuco_sim::uncached_load(void* to, const void* from, size_t bytes) {
  ENTER();
  access_aligned(from, bytes, kUncached);
  memcpy(to, from, bytes);
}

// It learns only what the increments up to `least` tell: later ones need not have arrived.
void cuco_sim::wait_at_least(const uint64_t* at, uint64_t least, int bits, cuda::memory_order order) {
  ENTER();
  const uint64_t mask = ~uint64_t{0} >> (64 - bits);
  const auto reached = [&](uint64_t value) { return ((value - least) & mask) <= mask >> 1; };
  pause_point(at);
  do {
    before_poll(at, 8);
    access(at, 8, kStrong);
  } while (!reached(*at));
  const Flag& flag = flags[at];
  const auto first =
      std::find_if(flag.history.begin(), flag.history.end(), [&](const auto& past) { return reached(past.first); });
  hear(flag, first == flag.history.end() ? flag.clock : first->second);
  TRACE(heard(at));
  acquire(order, cuda::thread_scope_system);
}

#define VOLATILE_HOOKS(bytes)                                  \
  extern "C" void __tsan_volatile_read##bytes(void* at) {      \
    if (is_shared_state(at)) ENTER(), strong_read(at, bytes);  \
  }                                                            \
  extern "C" void __tsan_volatile_write##bytes(void* at) {     \
    if (is_shared_state(at)) ENTER(), strong_write(at, bytes); \
  }
VOLATILE_HOOKS(1);
VOLATILE_HOOKS(2);
VOLATILE_HOOKS(4);
VOLATILE_HOOKS(8);
VOLATILE_HOOKS(16);
#undef VOLATILE_HOOKS

// g++'s own atomics, which host code reaches through the standard library.
#define UPDATE_HOOK(bits, name, expression)                                                                         \
  extern "C" uint##bits##_t __tsan_atomic##bits##_##name(volatile void* at, uint##bits##_t b, int order) {          \
    ENTER();                                                                                                        \
    return read_and_write(at, bits / 8, true, cuda::memory_order(order), cuda::thread_scope_system,                 \
                          [&](uint64_t a, uint64_t& result) { return result = uint##bits##_t(expression), true; }); \
  }
#define ATOMIC_HOOKS(bits)                                                                             \
  extern "C" uint##bits##_t __tsan_atomic##bits##_load(const volatile void* at, int order) {           \
    return cuco_sim::atomic_load(at, bits / 8, cuda::memory_order(order), cuda::thread_scope_system);  \
  }                                                                                                    \
  extern "C" void __tsan_atomic##bits##_store(volatile void* at, uint##bits##_t value, int order) {    \
    cuco_sim::atomic_store(at, bits / 8, value, cuda::memory_order(order), cuda::thread_scope_system); \
  }                                                                                                    \
  UPDATE_HOOK(bits, exchange, b) UPDATE_HOOK(bits, fetch_add, a + b) UPDATE_HOOK(bits, fetch_sub, a - b)
ATOMIC_HOOKS(8);
ATOMIC_HOOKS(32);
ATOMIC_HOOKS(64);
#undef ATOMIC_HOOKS
#undef UPDATE_HOOK
