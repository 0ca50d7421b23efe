// Barriers of blocks and warps, and the calls that a warp makes together.
#include "ptx.h"
#include "trace.h"

namespace sim {
namespace {

Warp& warp_of(const Actor& thread) { return thread.block->warps[thread.index / 32]; }

// Gives all of `group` what any of them knows. `whole` is the block or warp that they make up, if they do.
void unite(const std::vector<Actor*>& group, Clock clock, Key whole) {
  static std::vector<Known> entries;
  entries.clear();
  const Tick here = tick();
  bool fenced = false, all_gpu = true, all_system = true;
  const void* last = nullptr;
  for (const Actor* thread : group) {
    if (thread->clock.get() != last) {
      last = thread->clock.get();
      clock = join(clock, thread->clock);
    }
    fenced |= thread->fenced_gpu > thread->united && thread->last_write;
    all_gpu &= thread->fenced_gpu > thread->last_plain_write || !thread->last_plain_write;
    all_system &= thread->fenced_system > thread->last_plain_write || !thread->last_plain_write;
  }

  // When every thread has fenced its writes, one entry says so for all.
  const Tick gpu = fenced && all_gpu ? here : 0, system = fenced && all_system ? here : 0;
  if (whole && gpu) entries.push_back({whole, here, gpu, system});
  int lanes[32] = {};
  if (!whole)
    for (const Actor* thread : group) ++lanes[thread->index / 32];
  for (const Actor* thread : group) {
    const int warp = thread->index / 32;
    const bool whole_warp = whole || lanes[warp] < 0 || lanes[warp] == __builtin_popcount(warp_of(*thread).live);
    if (!whole && whole_warp && lanes[warp] > 0) {
      entries.push_back({thread->key & kWarp, here, gpu, system});
      lanes[warp] = -1;
    }
    const bool news =
        thread->fenced_gpu > thread->united && thread->last_write && (!gpu || (!system && thread->fenced_system));
    if (!whole_warp || news)
      entries.push_back(
          {thread->key, here, std::max(gpu, thread->fenced_gpu), std::max(system, thread->fenced_system)});
  }
  std::sort(entries.begin(), entries.end(), [](const Known& a, const Known& b) { return a.key < b.key; });
  clock = with(clock, entries.data(), entries.size());
  for (Actor* thread : group) {
    if (thread->clock != clock) thread->clock = clock;
    if (whole == thread->block->key) thread->united = here;
  }
}

void try_barrier(Block& block, Gathering& barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : block.live)) return;
  const bool whole = int(barrier.waiting.size()) == block.live;
  if (!whole)
    for (Actor* thread : barrier.waiting) fold(*thread);
  unite(barrier.waiting, std::move(barrier.clock), whole ? block.key : 0);
  if (whole) block.synced = now;
  int votes = 0;
  for (const Actor* thread : barrier.waiting) votes += thread->vote;
  for (Actor* thread : barrier.waiting) thread->vote = votes;
  if (&barrier == block.barriers)
    for (Warp& warp : block.warps) warp.barrier_line = 0;
  barrier.arrived = 0, barrier.clock = nullptr;
  release_group(barrier.waiting, 30 / machine.clock);
}

Gathering& arrive_at(int id, int threads) {
  if (!self->block) fail("crash", "host code calls a barrier of the device");
  if (id < 0 || id > 15 || threads % 32)
    fail("crash", "a named barrier needs an id below 16 and whole warps, not id %d and %d threads", id, threads);
  charge();
  Gathering& barrier = self->block->barriers[id];
  barrier.expected = threads, ++barrier.arrived;
  return barrier;
}

void wait_at(int id, int threads) {
  Gathering& barrier = arrive_at(id, threads);
  barrier.waiting.push_back(self);
  try_barrier(*self->block, barrier);
  suspend(threads ? "the other threads of a named barrier" : "the rest of its block at __syncthreads()");
}

struct WarpCall {
  void* argument;
  void (*last_one_does)(const std::vector<Actor*>&);
};

void try_warp(Warp& warp, Gathering& gathering) {
  if (gathering.waiting.empty() || int(gathering.waiting.size()) < __builtin_popcount(gathering.mask & warp.live))
    return;
  const Actor& first = *gathering.waiting[0];
  const auto action = static_cast<WarpCall*>(first.argument)->last_one_does;
  for (Actor* lane : gathering.waiting) {
    const WarpCall& call = *static_cast<WarpCall*>(lane->argument);
    if (call.last_one_does != action)
      fail("hang", "the lanes of a warp meet in different warp-wide calls; the other is at @%x@", first.site);
    lane->argument = call.argument;
  }
  const bool whole = !(warp.live & ~gathering.mask);
  unite(gathering.waiting, nullptr, whole ? first.key & kWarp : 0);
  if (whole) warp.synced = now;
  // What the last lane accesses for them all is in order with what each does before and after.
  if (action) action(gathering.waiting), confirm_races();
  if (action && whole) warp.synced = tick();
  release_group(gathering.waiting, 0);
}

struct Exchange {
  uint64_t value, *lanes;
  unsigned present;
};

void exchange(const std::vector<Actor*>& group) {
  uint64_t values[32];
  unsigned present = 0;
  for (const Actor* lane : group) {
    values[lane->index % 32] = static_cast<Exchange*>(lane->argument)->value;
    present |= 1u << lane->index % 32;
  }
  for (const Actor* lane : group) {
    Exchange& theirs = *static_cast<Exchange*>(lane->argument);
    memcpy(theirs.lanes, values, sizeof values);
    theirs.present = present;
  }
}

}  // namespace

// Wakes the group together, or with jitter a warp at a time.
void release_group(std::vector<Actor*>& group, double latency) {
  double time = self->time;
  for (const Actor* thread : group) time = std::max(time, thread->time);
  TRACE(gathered(group));
  const bool jitter = self->step && self->step->jitter && group.size() > 32;
  if (jitter) std::sort(group.begin(), group.end(), [](const Actor* a, const Actor* b) { return a->index < b->index; });
  for (size_t i = 0, first = 0; i < group.size(); ++i) {
    const bool ends = i + 1 == group.size() || (jitter && group[i + 1]->index / 32 != group[i]->index / 32);
    group[i]->next = ends ? nullptr : group[i + 1];
    if (ends) wake(group[std::exchange(first, i + 1)], time + latency + (jitter ? random_delay() / 16 : 0));
  }
  group.clear();
}

void gather_warp(unsigned mask, void* argument, void (*last_one_does)(const std::vector<Actor*>&)) {
  if (!self->block) fail("crash", "host code calls a function of a warp");
  mask |= 1u << self->index % 32;
  work += 100;
  charge();
  Warp& warp = warp_of(*self);
  Gathering* gathering = nullptr;
  for (Gathering& open : warp.gatherings)
    if (open.waiting.empty() ? !gathering : open.mask == mask) gathering = &open;
  if (!gathering) gathering = &warp.gatherings.emplace_back();
  WarpCall call{argument, last_one_does};
  self->argument = &call;
  gathering->mask = mask;
  gathering->waiting.push_back(self);
  try_warp(warp, *gathering);
  suspend("the other lanes of its mask");
}

// Barriers do not wait for threads that have ended.
void leave_barriers() {
  Block& block = *self->block;
  Warp& warp = warp_of(*self);
  --block.live;
  warp.live &= ~(1u << self->index % 32);
  for (Gathering& gathering : warp.gatherings) try_warp(warp, gathering);
  for (Gathering& barrier : block.barriers) try_barrier(block, barrier);
}

int vote_at_barrier(int id, int threads, int vote) {
  self->vote = vote;
  wait_at(id, threads);
  return self->vote;
}

}  // namespace sim

int cuco_sim::lane() { return sim::self->index % 32; }

// Lines tell barriers apart, and not addresses: the compiler may copy a call.
int cuco_sim::sync_block(int vote, int line) {
  ENTER();
  if (const int other = line && self->block ? std::exchange(warp_of(*self).barrier_line, line) : 0;
      other && other != line) {
    const auto& waiting = self->block->barriers[0].waiting;
    const auto lane = std::find_if(waiting.rbegin(), waiting.rend(),
                                   [](Actor* thread) { return same(kWarp, thread->key, self->key); });
    fail("hang",
         "the lanes of a warp reach different block barriers; another lane waits at @%x@. All must reach the same one, "
         "so a loop around it needs the same number of turns in every thread",
         (*lane)->site);
  }
  return vote_at_barrier(0, 0, vote);
}

void cuco_sim::barrier_sync(int id, int threads) {
  ENTER();
  sim::wait_at(id, threads);
}

void cuco_sim::barrier_arrive(int id, int threads) {
  ENTER();
  gather_warp(~0u, nullptr, nullptr);
  Gathering& barrier = arrive_at(id, threads);
  fold(*self);
  barrier.clock = join(barrier.clock, self->clock);
  try_barrier(*self->block, barrier);
}

unsigned cuco_sim::warp_gather(unsigned mask, uint64_t value, uint64_t* lanes) {
  sim::Exchange mine{value, lanes, 0};
  ENTER();
  sim::gather_warp(mask, &mine, lanes ? sim::exchange : nullptr);
  return mine.present;
}

// The lanes that reach this line within a short while count as converged.
unsigned cuco_sim::active_lanes() {
  ENTER();
  yield();
  Warp& warp = warp_of(*self);
  const unsigned own = 1u << self->index % 32;
  if (warp.converging && warp.converging_at != self->site) return own;
  const bool first = !warp.converging;
  warp.converging |= own, warp.converging_at = self->site;
  if (!first) {
    warp.converged.push_back(self);
    suspend("the other lanes of its warp");
    return self->vote;
  }
  pause(2 * machine.memory_latency * slowdown());
  const unsigned lanes = std::exchange(warp.converging, 0);
  for (Actor* lane : warp.converged) lane->vote = lanes;
  release_group(warp.converged, 0);
  return lanes;
}
