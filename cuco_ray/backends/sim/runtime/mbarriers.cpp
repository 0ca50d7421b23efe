// Barriers in shared memory that count arrivals and bytes. Their state is kept beside the block.
#include <set>

#include "async.h"
#include "trace.h"

namespace sim {
namespace {

constexpr int64_t kMostCount = (1 << 20) - 1;

Mbarrier& barrier_at(const Shared& place) {
  access(place.data, 8, kStrong);  // which must be in order with its init and inval
  work += 150;
  auto& barriers = made(place.block->async).barriers;
  const auto found = barriers.find(place.data);
  if (found == barriers.end())
    fail("race", "it uses %s as an mbarrier, but no mbarrier.init comes before. Put a barrier after the init",
         describe(place.data).c_str());
  found->second.remote |= place.block != self->block;
  return found->second;
}

// The lanes of a warp wake together.
void wake_waiters(Mbarrier& barrier) {
  double delays[32];
  unsigned drawn = 0;
  for (const auto& [waiter, ticket] : barrier.waiters) {
    if (waiter->ticket != ticket) continue;
    const int warp = waiter->index / 32;
    if (!(std::exchange(drawn, drawn | 1u << warp) >> warp & 1)) delays[warp] = random_delay() / 16;
    waiter->vote = true;
    TRACE(follow(*waiter));
    wake(waiter, std::max(barrier.completed_at, modelled_time) + delays[warp]);
  }
  barrier.waiters.clear();
}

bool try_phase(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return false;
  ++barrier.phase, barrier.pending = barrier.expected;
  barrier.completed = barrier.gathered.clock(), barrier.completed_at = barrier.last_arrival;
  progress();
  wake_waiters(barrier);
  return true;
}

// Copies land once they are all that the phase lacks.
void land_copies(Mbarrier& barrier) {
  while (barrier.pending <= barrier.late_arrivals && !barrier.in_flight.empty()) {
    const Mbarrier::Completion next = std::move(barrier.in_flight.front());
    barrier.in_flight.pop_front();
    for (const AsyncPtr& copy : next.operations) {
      if (copy->landed.key) barrier.gathered.add(copy->landed);
      carry_out(*copy, barrier.key);
      barrier.last_arrival = std::max(barrier.last_arrival, copy->done);
    }
    barrier.gathered.add(Known{barrier.key, tick()});
    barrier.bytes -= next.bytes, barrier.pending -= next.arrivals, barrier.late_arrivals -= next.arrivals;
    if (try_phase(barrier)) return;
  }
}

void changed_state(Mbarrier& barrier) {
  const auto waits = [](const auto& waiter) { return waiter.first->ticket == waiter.second; };
  if (!try_phase(barrier) && std::any_of(barrier.waiters.begin(), barrier.waiters.end(), waits)) land_copies(barrier);
}

void expect(Mbarrier& barrier, int64_t bytes) {
  if (std::abs(barrier.bytes += bytes) > kMostCount) fail("crash", "an mbarrier's phase expects 2^20 bytes or more");
}

// It sleeps until the phase ends, or for longer each time that it has done nothing else since the last try.
bool sleep_on(Mbarrier& barrier, const char* at, double least, int misses) {
  static std::set<std::string> texts;  // a report may need one after the barrier has changed
  const char* awaited = "an mbarrier";
  if (misses > 3)
    awaited = texts
                  .insert(format("phase %lu of the mbarrier at %s, which lacks %ld of %ld arrivals and %ld bytes",
                                 barrier.phase, describe(at).c_str(), barrier.pending, barrier.expected, barrier.bytes))
                  .first->c_str();
  if (barrier.waiters.size() == barrier.waiters.capacity())
    std::erase_if(barrier.waiters, [](const auto& waiter) { return waiter.first->ticket != waiter.second; });
  charge();
  wake(self, self->time + std::min(least * pow(4, std::min(misses, 20)), 1e4 + delay));
  barrier.waiters.emplace_back(self, self->ticket);
  self->vote = false;
  suspend(awaited);
  self->ticket = 0;
  return self->vote;
}

}  // namespace

void complete_on(const Shared& place, AsyncPtr copy) {
  Mbarrier& barrier = barrier_at(place);
  if (place.block != self->block) barrier.gathered.add(Known{self->key, tick()});  // for its inval
  const int64_t bytes = copy->to[0].bytes;
  barrier.in_flight.push_back({{std::move(copy)}, bytes, 0});
  changed_state(barrier);
}

void check_mbarriers_at_end() {
  for (const auto& [at, barrier] : self->block->async->barriers)
    for (const Mbarrier::Completion& left : barrier.in_flight)
      if (left.bytes) {
        self->site = left.operations[0]->site;
        fail("race",
             "a bulk load is in flight when its block ends, and would write another block's shared memory. "
             "Wait for every load that is issued, on a phase that expects all its bytes");
      }
}

}  // namespace sim

void cuco_sim::ptx::mbarrier_init(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const Shared place = find_shared(call.values[0], false);
  const int64_t count = uint32_t(call.values[1]);
  if (count < 1 || count > kMostCount)
    fail("crash", "mbarrier.init is given a count of %ld; it takes 1 to 2^20 - 1", count);
  check_alignment(form, place.data, 8);
  access(place.data, 8, kWrite);
  memcpy(place.data, &count, 8);
  made(self->block->async).barriers[place.data] = {self->block->key | kAsyncWarp | (place.offset / 8 % 254 + 1), count,
                                                   count};
}

void cuco_sim::ptx::mbarrier_invalidate(Call call) {
  ENTER();
  form_of(call);
  const Shared place = find_shared(call.values[0], false);
  for (const Mbarrier::Completion& left : barrier_at(place).in_flight)
    if (left.bytes)
      fail("race", "it invalidates an mbarrier on which a bulk load, at @%x@, is in flight", left.operations[0]->site);
  access(place.data, 8, kWrite);
  memset(place.data, 0xFF, 8);
  self->block->async->barriers.erase(place.data);
}

void cuco_sim::ptx::mbarrier_expect(Call call) {
  ENTER();
  const Form& form = form_of(call);
  Mbarrier& barrier = barrier_at(find_shared(call.values[0], form.in_cluster));
  const int64_t bytes = uint32_t(call.values[1]);
  expect(barrier, form.has("complete_tx") ? -bytes : bytes);
  changed_state(barrier);
}

// state, [mbarrier], and a count of arrivals or of bytes
void cuco_sim::ptx::mbarrier_arrive(Call call) {
  ENTER();
  const Form& form = form_of(call);
  const Shared place = find_shared(call.values[1], form.in_cluster);
  Mbarrier& barrier = barrier_at(place);
  if (barrier.pending == barrier.late_arrivals) land_copies(barrier);  // nobody has asked about the last phase
  const bool with_bytes = form.has("expect_tx");
  const int64_t operand = call.count > 2 ? uint32_t(call.values[2]) : 1, count = with_bytes ? 1 : operand;
  if (count > barrier.pending)
    fail("race",
         "it arrives on the mbarrier at %s, whose phase has all its %ld arrivals and lacks %ld bytes. Check the "
         "count of mbarrier.init, and wait for a phase before arriving on the next",
         describe(place.data).c_str(), barrier.expected, barrier.bytes);
  if (form.has("cluster") && !form.has("relaxed")) release(cuda::memory_order_release, cuda::thread_scope_device);
  charge();
  if (place.block == self->block)
    barrier.gathered.add_running_thread();
  else
    barrier.gathered.add(changed(knowledge(), Change::hear, 0));
  barrier.last_arrival = std::max(barrier.last_arrival, self->time);
  call.values[0] = barrier.phase;
  if (with_bytes) expect(barrier, operand);
  if (form.has("arrive_drop")) barrier.expected -= count;
  barrier.pending -= count;
  changed_state(barrier);
}

void cuco_sim::ptx::arrive_after_copies(Call call) {
  ENTER();
  const Form& form = form_of(call);
  Mbarrier& barrier = barrier_at(find_shared(call.values[0], false));
  std::vector<AsyncPtr>& copies = made(self->async).copies.open;
  // A thread that never waits for its groups would keep its landed copies for ever.
  const auto flying =
      std::find_if(copies.begin(), copies.end(), [](const AsyncPtr& copy) { return !copy->landed.key; });
  if (flying - copies.begin() > 256) copies.erase(copies.begin(), flying - 256);
  barrier.gathered.add_running_thread();
  barrier.pending += !form.has("noinc"), ++barrier.late_arrivals;
  barrier.in_flight.push_back({copies, 0, 1});
  changed_state(barrier);
}

// done, [mbarrier], and the phase's parity or the state from an arrival in it
void cuco_sim::ptx::mbarrier_wait(Call call) {
  ENTER();
  const Form& form = form_of(call);
  ThreadAsync& thread = made(self->async);
  if (thread.trail != self->trail) thread.misses = 0;
  const Shared place = find_shared(call.values[1], false);
  Mbarrier* barrier = &barrier_at(place);
  const auto over = [&] { return (barrier->phase ^ call.values[2]) & 1; };
  // try_wait may give up at any time, so it needs a loop around it.
  if (self->step && self->step->jitter && form.has("try_wait") && !over() && (thread.timed_out ^= true)) {
    call.values[0] = false;
    return;
  }
  if (!over()) land_copies(*barrier);
  bool done = over();
  if (!done) {
    done = sleep_on(*barrier, place.data, form.has("try_wait") ? 16 : 0.02, thread.misses++);
    barrier = &barrier_at(place);
  }
  if (done) {
    self->clock = join(self->clock, barrier->completed);
    self->time = std::max(self->time, barrier->completed_at);
    // No cache stands before shared memory, so a wait of any scope sees what the cluster has released.
    if (barrier->remote || form.has("cluster")) acquire(cuda::memory_order_acquire, cuda::thread_scope_device);
    thread.misses = 0, thread.timed_out = false;
  }
  thread.trail = self->trail;
  call.values[0] = done;
}
