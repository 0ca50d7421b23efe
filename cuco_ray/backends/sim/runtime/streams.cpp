// Streams and events, and the contract's rules about them.
#include <set>

#include "trace.h"

namespace sim {
namespace {

using Mark = CUevent_st::Mark;
constexpr size_t kMaxQueued = 200'000;
std::multiset<int> unfinished_launches;  // when scouting

void run_stream() {
  Stream& stream = running_stream();
  for (;; stream.queue.pop_front()) {
    while (stream.queue.empty()) {
      stream.idle = true, self->site = 0;
      suspend(nullptr);
    }
    const Operation& operation = stream.queue.front();
    self->key = stream.next_key();
    self->floor = tick();
    self->site = operation.site, self->step = operation.step;
    stream.history.push_back({stream.serial, operation.what, operation.step});
    // Transfers of one queue stay in order, but none passes on what the sender of another knew.
    self->clock = stream.network ? operation.clock : join(self->clock, operation.clock);
    const Clock before = self->clock;
    stream.early_clock = join(stream.early_clock, operation.clock);
    stream.ran_kernel = false;
    if (!stream.network && operation.site > kTakesOutput) pause_point();
    TRACE(begin_operation(operation.what));
    operation.run();
    charge();
    TRACE(end_operation());
    if (!stream.network) self->clock = with(self->clock, Known::complete(stream.key(), tick()));
    stream.early_clock = stream.ran_kernel ? before : self->clock,
    stream.early_floor = stream.ran_kernel ? self->floor : now;
    ++stream.completed;
    progress();
    notify();
  }
}

void catch_up(Progress& progress, const Progress& other) {
  for (const auto& [stream, count] : other) progress[stream] = std::max(progress[stream], count);
}

Stream& resolve(cudaStream_t handle, const char* what) {
  Rank& rank = *self->rank;
  if (size_t(handle) <= size_t(cudaStreamPerThread)) {
    if (rank.phase == Phase::step)
      fail("contract", "it puts %s on the default stream. Use ctx.stream or one from ctx.side_stream()", what);
    return *rank.fallback;
  }
  if (std::find(rank.streams.begin(), rank.streams.end(), handle) == rank.streams.end())
    fail("crash", "%s is given an invalid stream", what);
  return *handle;
}

// A step under capture is recorded as the calls that would enqueue it. Replaying them costs the host nothing.
void call_or_capture(double host_time, std::function<void()> call) {
  if (!self->on_host) fail("unsupported", "a call of CUDA's host API from the device");
  if (!self->rank->capture) {
    pause(host_time);
    return call();
  }
  self->rank->capture->push_back([site = self->site, call] {
    self->site = site;
    call();
  });
}

void refuse_under_capture(const char* call) {
  if (self->rank->capture) fail("contract", "it calls %s, but this workload captures its step in a CUDA graph", call);
}

void record(CUevent_st& event, Stream& stream) {
  catch_up(stream.follows, self->rank->waited_for);
  const auto mark = event.mark = std::make_shared<Mark>(Mark{.follows = stream.follows});
  push(stream, {"an event", [mark] { mark->done = true, mark->time = self->time, mark->clock = self->clock; }});
}

void wait_for(Stream& stream, const std::shared_ptr<Mark>& mark) {
  if (!mark) return;
  catch_up(stream.follows, mark->follows);
  push(stream, {"cudaStreamWaitEvent", [mark] {
                  wait_until("an event", [&] { return mark->done; });
                  self->clock = join(self->clock, mark->clock);
                }});
}

cudaError_t host_waits(const char* call, const std::shared_ptr<Mark>& mark) {
  refuse_under_capture(call);
  if (!mark) return cudaSuccess;
  wait_until(call, [&] { return mark->done; });
  self->clock = join(self->clock, mark->clock);
  catch_up(self->rank->waited_for, mark->follows);
  pause(machine.host_launch);
  return cudaSuccess;
}

cudaError_t host_asks(const char* call, const std::function<bool()>& done) {
  refuse_under_capture(call);
  pause(std::min(machine.host_call + since_progress() / 8, 1e4));
  return done() ? cudaSuccess : cudaErrorNotReady;
}

// Copies and library calls cannot be cut short, and at a full-size shape they would take all the time.
std::function<void()> scouted(const char* what, const std::function<void()>& run) {
  if (strcmp(what, "a kernel") || self->rank->launches++ < mode.skipped_launches) return [] {};
  return [run, entry = unfinished_launches.insert(self->rank->launches - 1)] {
    run();
    unfinished_launches.erase(entry);
  };
}

}  // namespace

int first_unfinished_launch() { return unfinished_launches.empty() ? -1 : *unfinished_launches.begin(); }

Stream* make_stream(Rank& rank, std::string name) {
  if (rank.streams.size() == 0xFFF) fail("budget", "it needs more than 4095 streams and GIN queues");
  const Key key = Key(rank.index) << 60 | Key(rank.streams.size() + 1) << 48;
  return rank.streams.emplace_back(new Stream{spawn(rank, key, run_stream, 256 << 10), std::move(name)});
}

void push(Stream& stream, Operation operation) {
  operation.site = self->site, operation.step = self->step;
  if (self->on_host) operation.clock = knowledge();
  if (stream.queue.size() == kMaxQueued) fail("budget", "more than %zu operations are queued", kMaxQueued);
  work += 1000;
  stream.queue.push_back(std::move(operation));
  ++stream.issued;
  if (!std::exchange(stream.idle, false)) return;
  TRACE(follow(*stream.actor));
  wake(stream.actor, self->time);
}

void submit(cudaStream_t handle, const char* what, double host_time, std::function<void()> run) {
  Stream& stream = resolve(handle, what);
  call_or_capture(host_time, [&stream, what, run] {
    Rank& rank = *self->rank;
    catch_up(stream.follows, rank.waited_for);
    if (rank.phase == Phase::step && stream.follows[rank.main] < rank.step_begins)
      fail("contract",
           "it puts %s on %s, which does not wait for ctx.stream, so it could run before the step's inputs are "
           "ready. Record an event on ctx.stream and make the side stream wait for it",
           what, stream.name.c_str());
    ++stream.follows[&stream];
    cover(self->site, kSharedSiteRan);
    push(stream, {what, mode.scouting ? scouted(what, run) : run});
    stream.last_site = self->site;
  });
}

void record_event(cudaEvent_t event, cudaStream_t handle, double host_time) {
  Stream& stream = resolve(handle, "cudaEventRecord");
  call_or_capture(host_time, [event, &stream] { record(*event, stream); });
}

void wait_for_event(cudaStream_t handle, cudaEvent_t event, const char* what, double host_time) {
  Stream& stream = resolve(handle, what);
  call_or_capture(host_time, [event, &stream] { wait_for(stream, event->mark); });
}

void synchronize(Stream& stream) {
  CUevent_st event;
  record(event, stream);
  host_waits("its stream", event.mark);
}

void check_joined() {
  Rank& rank = *self->rank;
  catch_up(rank.main->follows, rank.waited_for);
  for (Stream* stream : rank.streams) {
    if (rank.main->follows[stream] >= stream->follows[stream]) continue;
    self->site = stream->last_site;
    fail("contract",
         "it leaves work on %s that ctx.stream does not wait for. Record an event after that work, and make "
         "ctx.stream wait for it",
         stream->name.c_str());
  }
}

void constructor_only(const char* call) {
  if (self->rank->phase == Phase::step)
    fail("contract",
         "a step calls %s. A step never allocates or frees, stays off the default stream, and waits only for its own "
         "streams",
         call);
}

cudaStream_t side_stream() {
  constexpr int limit = 8;
  Rank& rank = *self->rank;
  if (++rank.side_streams > limit)
    fail("contract", "it makes more than %d streams. Make them once, in the constructor", limit);
  return make_stream(rank, format("side stream %d", rank.side_streams));
}

}  // namespace sim

cudaError_t cudaStreamCreate(cuco_sim::Out<cudaStream_t> stream) {
  ENTER();
  *stream = side_stream();
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cuco_sim::Out<cudaStream_t> stream, unsigned) {
  ENTER();
  *stream = side_stream();
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cuco_sim::Out<cudaStream_t> stream, unsigned, int) {
  ENTER();
  *stream = side_stream();
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ENTER();
  refuse_under_capture("cudaStreamSynchronize");
  synchronize(resolve(stream, "cudaStreamSynchronize"));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ENTER();
  constructor_only("cudaDeviceSynchronize");
  for (size_t i = 0; i < self->rank->streams.size(); ++i)
    if (!self->rank->streams[i]->network) synchronize(*self->rank->streams[i]);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  ENTER();
  Stream& stream = resolve(handle, "cudaStreamQuery");
  if (host_asks("cudaStreamQuery", [&] { return stream.idle; })) return cudaErrorNotReady;
  synchronize(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = self->rank->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// Events are never freed: a captured step may outlive them.
cudaError_t cudaEventCreate(cuco_sim::Out<cudaEvent_t> event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cuco_sim::Out<cudaEvent_t> event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ENTER();
  record_event(event, stream, machine.host_call);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  ENTER();
  wait_for_event(stream, event, "cudaStreamWaitEvent", machine.host_call);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ENTER();
  return host_waits("cudaEventSynchronize", event->mark);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  ENTER();
  if (host_asks("cudaEventQuery", [&] { return !event->mark || event->mark->done; })) return cudaErrorNotReady;
  return host_waits("cudaEventQuery", event->mark);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->mark || !end->mark || !start->mark->done || !end->mark->done) return cudaErrorNotReady;
  *milliseconds = (end->mark->time - start->mark->time) / 1000;
  return cudaSuccess;
}
