// GIN. Each context has a queue to each peer, which delivers in order, some time after the thread has moved on.
#include "trace.h"

namespace sim {
namespace {

constexpr double kMessageBytes = 64;                  // what a message costs beside its data
std::map<std::tuple<int, int, int>, Stream*> queues;  // by rank, context and peer

char* inside(cuco_sim::Place place, size_t bytes, int rank, const char* what) {
  if (!place.window) return nullptr;
  char* start = arena + rank * kRankBytes + place.window->offset;
  if (place.offset > place.window->bytes || bytes > place.window->bytes - place.offset)
    fail("out of bounds", "GIN's %s is %zu bytes at byte %zu of %s, which has %zu bytes", what, bytes, place.offset,
         allocation_at(start)->name.c_str(), place.window->bytes);
  return start + place.offset;
}

}  // namespace
}  // namespace sim

void cuco_sim::gin_post(const Transfer& post) {
  ENTER();
  Rank& rank = *self->rank;
  if (post.peer < 0 || post.peer >= machine.ranks)
    fail("out of bounds", "GIN addresses rank %d of %zu", post.peer, ranks.size());
  char* to = inside(post.to, post.bytes, post.get ? rank.index : post.peer, "target");
  char* from = inside(post.from, post.bytes, post.get ? post.peer : rank.index, "source");
  char *flag = inside(post.signal, 8, post.peer, "signal"), *counter = inside(post.counter, 8, rank.index, "counter");
  cover(self->site, kSharedSiteRan);
  pause_point();
  if (post.release) release(cuda::memory_order_release, cuda::thread_scope_system);
  pause(machine.memory_latency);
  TRACE(spend(trace::Kind::put));

  Stream*& queue = queues[{rank.index, post.context, post.peer}];
  if (!queue) {
    queue = make_stream(rank, format("the GIN queue to rank %d", post.peer));
    queue->network = true;
  }
  Server& link = (post.get ? ranks[post.peer] : rank).gin_link;
  const double sent = link.serve(self->time, (post.bytes + kMessageBytes) / machine.gin_bandwidth);
  const double arrival = sent + machine.gin_latency * (post.get ? 2 : 1) * slowdown() + random_delay();
  queue->last_arrival = std::max(queue->last_arrival, arrival);
  if (post.peer != rank.index && from && post.bytes) TRACE(sent(post.peer, !post.get, post.bytes, self->time, arrival));
  if (post.peer != rank.index && flag) TRACE(signals_to(post.peer));

  const auto deliver = [=] {
    pause(std::max(0.0, arrival - self->time));
    if (to && post.bytes) transfer(to, from ? static_cast<const void*>(from) : &post.value, post.bytes);
    const Tick done = tick();
    if (flag)
      sim::signal(flag, post.increment,
                  with(self->clock, Known::complete(post.strong ? queue->key() : self->key, done)));
    if (counter) sim::signal(counter, 1, with(nullptr, Known{self->key, done}));
    if (post.get) queue->landed = with(queue->landed, Known::complete(self->key, done));
  };
  push(*queue, {post.get     ? "a get"
                : post.bytes ? "a put"
                             : "a signal",
                deliver, 0, nullptr, changed(knowledge(), Change::hear, 0)});
  progress();
}

// Afterwards the sources of puts are free and the data of gets is here. It says nothing of the puts' targets.
void cuco_sim::gin_flush(int context, cuda::memory_order order) {
  ENTER();
  yield();
  const auto first = queues.lower_bound({self->rank->index, context, 0}),
             last = queues.lower_bound({self->rank->index, context + 1, 0});
  std::vector<Stream*> own;
  double done = 0;
  for (auto entry = first; entry != last; ++entry) {
    own.push_back(entry->second);
    done = std::max(done, entry->second->last_arrival);
  }
  const double since = self->time;
  if (done >= self->time) pause(done - self->time + machine.gin_latency);
  TRACE(spend(trace::Kind::put)), TRACE(waited(-1, since, "its puts to leave"));
  for (const Stream* queue : own) self->clock = with(join(self->clock, queue->landed), Known{queue->key(), tick()});
  acquire(order, cuda::thread_scope_system);
}
