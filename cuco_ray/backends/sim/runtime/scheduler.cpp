// Runs actors in order of modelled time, charges them for what they do, and notices when nothing moves.
#include <queue>
#include <sys/mman.h>

#include "trace.h"

namespace sim {
namespace {

constexpr double kStallTime = 1e6;         // modelled microseconds without progress,
constexpr uint64_t kStallTurns = 300'000;  // and turns of actors in that time, make a hang
constexpr uint64_t kTurnBlocks = 20'000;   // basic blocks before a thread must let others run
constexpr uint64_t kBarrenTurns = 5'000;   // such turns in a row with no access to device memory make a hang
constexpr size_t kMaxActors = 2'500'000;  // all that 8 GPUs hold
constexpr size_t kMaxStacks = 300'000;    // a thread needs one only if it has to wait
constexpr double kSlowdown = 12;
// Guesses at how host instructions map to a GPU's.
constexpr double kInstructionsPerBlock = 4, kInstructionsPerAccess = 2, kCyclesPerInstruction = 2;
constexpr uint64_t kLoadsInFlight = 8;

struct Wakeup {
  double time;
  uint64_t ticket;
  Actor* batch;
  bool operator<(const Wakeup& other) const { return time != other.time ? time > other.time : ticket > other.ticket; }
};

std::priority_queue<Wakeup> events;
Fiber scheduler;
Actor* rest_of_batch;
uint64_t tickets, turns_since_progress, barren_turns;
double progress_time;
std::vector<Actor*> spare_actors;
std::map<size_t, std::vector<char*>> spare_stacks;
std::vector<std::pair<Actor*, const std::function<bool()>*>> sleepers;

char* take_stack(size_t bytes) {
  std::vector<char*>& spare = spare_stacks[bytes];
  if (spare.empty()) {
    static size_t made;
    if ((made += 256) > kMaxStacks + 256 * max_ranks)
      fail("budget", "more than %zu threads wait at once. Simulate fewer SMs or ranks", kMaxStacks);
    work += 256 * 4000;  // for the page faults
    // An odd spacing spreads the stacks' tops over the cache's sets.
    const size_t count = bytes > (1 << 20) ? 1 : 256, spacing = bytes + 4096 + 320;
    void* memory =
        mmap(nullptr, count * spacing, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) fail("setup", "there is no address space left for threads' stacks. Raise ulimit -v");
    madvise(memory, count * spacing, MADV_NOHUGEPAGE);
    for (size_t i = 0; i < count; ++i) spare.push_back(static_cast<char*>(memory) + i * spacing);
  }
  char* stack = spare.back();
  spare.pop_back();
  return stack;
}

// Thousands of stacks do not fit the cache, so the next actors' memory is fetched while this one runs.
// Unless it is inlined, g++ finds that it has no effect and drops the call.
__attribute__((always_inline)) inline void prefetch(const Actor* next) {
  if (!next) return;
  for (int line = 0; line < 8; ++line) __builtin_prefetch(next->fiber.hot() + 64 * line);
  for (size_t at = 0; next->next && at < sizeof(Actor); at += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(next->next) + at);
}

// Makes the next actor the running one. False if nothing is left to run, or nothing moves.
bool advance() {
  while (!rest_of_batch) {
    if (events.empty()) return false;
    const Wakeup event = events.top();
    const bool valid = event.batch->ticket == event.ticket;
    if (valid) modelled_time = std::max(modelled_time, event.time);
    if (valid && turns_since_progress >= kStallTurns && since_progress() > kStallTime + 50 * delay) return false;
    events.pop();
    if (valid) rest_of_batch = event.batch;
  }
  Actor& actor = *std::exchange(rest_of_batch, rest_of_batch->next);
  actor.next = nullptr;
  prefetch(rest_of_batch ?: events.empty() ? nullptr : events.top().batch);
  if (!actor.stack) {
    actor.stack = take_stack(actor.stack_bytes);
    actor.fiber.prepare(actor.stack, actor.stack_bytes, actor.entry);
  }
  self = &actor;
  actor.time = std::max(actor.time, modelled_time);
  actor.blocked_at = nullptr;
  if (const Block* block = actor.block) {
    threadIdx = actor.thread_index, blockIdx = block->index;
    blockDim = block->grid->how.block, gridDim = block->grid->how.grid;
  }
  tick();
  barren_turns = 0, work += 100;
  return true;
}

// A thread needs its own latencies, and its share of its SM's throughput.
double end_of_work(Sm& sm, double instructions, double start, double slow) {
  const auto round_trips = [](uint64_t loads) { return (loads + kLoadsInFlight - 1) / kLoadsInFlight; };
  const double latency = instructions * kCyclesPerInstruction / machine.clock +
                         round_trips(spent.loads) * machine.memory_latency +
                         round_trips(spent.remote_loads) * 2 * machine.lsa_latency;
  double end = std::max({start + slow * latency, spent.not_before,
                         sm.cores.serve(start, slow * instructions / (machine.lanes * machine.clock))});
  if (spent.memory_bytes | spent.cached_bytes)
    end = std::max(end, sm.memory.serve(start, slow * (spent.memory_bytes / machine.memory_bandwidth +
                                                       spent.cached_bytes / machine.cache_bandwidth)));
  return spent.tensor_flops
             ? std::max(end, sm.tensor_cores.serve(start, slow * spent.tensor_flops / machine.tensor_flops))
             : end;
}

void end_turn() {
  if (!spent.accesses && ++barren_turns > kBarrenTurns)
    fail("hang", "a loop never ends, and reads no device memory. A flag must be read with volatile or atomic loads");
  if (!spent.accesses || self->on_host) return charge();
  yield();
}

}  // namespace

Tick tick() {
  owners.push_back(self->key);
  return ++now;
}

Actor* spawn(Rank& rank, Key key, void (*entry)(), size_t stack_bytes) {
  if (spare_actors.empty()) {
    if (actors.size() == kMaxActors) fail("budget", "more than %zu threads are resident", kMaxActors);
    spare_actors.push_back(&actors.emplace_back());
  }
  Actor* actor = spare_actors.back();
  spare_actors.pop_back();
  std::vector<Poll> polls = std::move(actor->polls);  // keeps its memory
  *actor = Actor{};
  polls.clear();
  actor->polls = std::move(polls);
  actor->rank = &rank, actor->key = key, actor->entry = entry, actor->stack_bytes = stack_bytes, actor->alive = true;
  return actor;
}

double slowdown() { return self->step && self->step->slow == self->rank->index ? kSlowdown : 1; }

void charge() {
  end_stale_load();
  confirm_races();
  work += 3 * spent.basic_blocks + (mode.scouting ? 5 : 20) * spent.accesses;
  if (work > mode.work_limit)
    fail("budget", "the run needs more work than sim.seconds allows. Raise that, or make the `sim` shape smaller");
  const double start = self->time;
  const double instructions = spent.basic_blocks * kInstructionsPerBlock + spent.accesses * kInstructionsPerAccess;
  if (self->block) self->time = end_of_work(*self->block->sm, instructions, start, slowdown());
  TRACE(charged(start, instructions));
  spent = {};
}

void wake(Actor* batch, double time) {
  batch->ticket = ++tickets;  // cancels any earlier event
  events.push({time, batch->ticket, batch});
}

// The next actor has mostly stopped in the same call, so with no scheduler between them the CPU predicts its returns.
void suspend(const char* blocked_at) {
  self->blocked_at = blocked_at;
  if (blocked_at && self->block) cover(self->site, kSharedSiteRan);
  Actor& last = *self;
  ++turns_since_progress;
  Fiber& next = last.alive && advance() ? self->fiber : scheduler;
  if (&next != &last.fiber) switch_fiber(&last.fiber, &next);
}

void pause(double microseconds) {
  charge();
  self->time += microseconds;
  TRACE(paused());
  if (!rest_of_batch && !events.empty() && events.top().time > self->time && turns_since_progress < kStallTurns) {
    modelled_time = self->time, ++turns_since_progress;  // it would be next anyway
    return;
  }
  wake(self, self->time);
  suspend(nullptr);
}

void yield() { pause(0); }

void retire() {
  self->alive = false, self->clock = nullptr, self->ticket = 0;
  progress();
  suspend(nullptr);
  __builtin_unreachable();
}

void wait_until(const char* what, const std::function<bool()>& ready) {
  while (!ready()) {
    charge();
    sleepers.emplace_back(self, &ready);
    suspend(what);
  }
}

void notify() {
  std::erase_if(sleepers, [](const auto& sleeper) {
    if (!(*sleeper.second)()) return false;
    TRACE(follow(*sleeper.first));
    wake(sleeper.first, std::max(self->time, sleeper.first->time));
    return true;
  });
}

void progress() { turns_since_progress = 0, progress_time = modelled_time; }
double since_progress() { return modelled_time - progress_time; }

double random_delay() {
  if (!self->step || !self->step->jitter) return 0;
  static uint64_t state = uint64_t(machine.seed);
  state = state * 6364136223846793005 + 1442695040888963407;
  return delay * pow((state >> 11) * 0x1p-53, 6);  // mostly short
}

void meet_hosts(const char* what, const std::function<void()>& last_one_does) {
  static uint64_t arrivals;
  static const char* first_call;
  const uint64_t count = ranks.size(), meeting = arrivals / count;
  yield();
  if (arrivals % count == 0) first_call = what;
  if (strcmp(first_call, what))
    fail("contract", "this rank is at %s while another is at %s. All ranks make collective calls in the same order",
         what, first_call);
  if ((arrivals + 1) % count == 0) last_one_does();
  ++arrivals;
  notify();
  wait_until(what, [&] { return arrivals / count > meeting; });
}

void run_actors() {
  while (advance()) {
    switch_fiber(&scheduler, &self->fiber);
    if (self->alive) break;
    spare_stacks[self->stack_bytes].push_back(self->stack);
    spare_actors.push_back(self);
  }
  for (const Rank& rank : ranks)
    if (rank.host->alive) report_hang();
}

}  // namespace sim

extern "C" void __sanitizer_cov_trace_pc() {
  cover(static_cast<char*>(__builtin_return_address(0)) - 1 - self->rank->library, kBlockRan);
  const bool overflows = __builtin_frame_address(0) < self->stack;
  if (++spent.basic_blocks < kTurnBlocks && !overflows) return;
  ENTER();
  if (overflows) fail("unsupported", "more than %zu KiB of local variables", self->stack_bytes >> 10);
  sim::end_turn();
}

void cuco_sim::sleep(double microseconds) {
  ENTER();
  sim::pause(microseconds);
  if (mode.tracing && self->block && !self->polls.empty()) trace::backs_off(microseconds);
  TRACE(slept());
}

// In a loop that does nothing but wait for a time, each reading takes longer than the last, so that it needs few.
uint64_t cuco_sim::nanoseconds() {
  ENTER();
  if (std::exchange(self->trail_at_clock, self->trail) != self->trail) self->clock_reads = 0;
  pause(std::min(0.01 * pow(1.1, self->clock_reads++), 1e4));
  TRACE(slept());
  return self->time * 1000;
}
