// The critical path. An actor that has had to wait takes over the path of whoever ended its wait.
#include "trace.h"

namespace sim::trace {
namespace {

constexpr size_t kMostSegments = 4'000'000;  // beyond them, time goes to whatever an actor did last

struct Segment {
  double start, end;
  uint32_t before;
  Site site;
  Key by;
  int operation;
  Kind kind;
};
std::deque<Segment> segments(1);

}  // namespace

void spend_until(Kind kind, double end) {
  Actor::Traced& own = self->traced;
  const double start = std::max(own.until, origin);
  if (end <= start) return;
  own.until = end;
  Segment& last = segments[own.path];
  const bool works = kind == Kind::compute || kind == Kind::memory || kind == Kind::fetch;
  if (own.path && ((works && last.kind == kind && last.by == self->key) || segments.size() == kMostSegments)) {
    last.end = std::max(last.end, end);
    return;
  }
  segments.push_back({start, end, own.path, self->site, self->key, operation_of(self->key), kind});
  own.path = segments.size() - 1;
}

void spend(Kind kind) { spend_until(kind, self->time); }

void adopt(Actor& actor, uint32_t path, double until) { actor.traced.path = path, actor.traced.until = until; }

void follow(Actor& sleeper) {
  if (self->time >= sleeper.time) adopt(sleeper, self->traced.path, self->traced.until);
}

void gathered(const std::vector<Actor*>& group) {
  const Actor* last = self;
  for (const Actor* thread : group)
    if (thread->time > last->time) last = thread;
  uint32_t path = last->traced.path;
  if (self->block && group.size() > 32 && segments.size() < kMostSegments) {
    segments.push_back({last->time, last->time, path, self->site, self->key, operation_of(self->key), Kind::barrier});
    path = segments.size() - 1;
  }
  const double until = last->traced.until;
  for (Actor* thread : group) adopt(*thread, path, until);
}

// One entry for each kind of time at each place.
void keep_path() {
  if (self->time - origin < report.microseconds) return;
  std::map<std::tuple<Kind, int, int, Site>, Event> sums;
  double cursor = self->time;
  for (uint32_t at = self->traced.path; at; at = segments[at].before) {
    const Segment& segment = segments[at];
    const int rank = rank_of(segment.by);
    const double start = std::min(segment.start, cursor);
    const Event first{kKinds[int(segment.kind)], rank, segment.operation, block_of(segment.by), -1, segment.site};
    Event& sum = sums.try_emplace({segment.kind, rank, segment.operation, segment.site}, first).first->second;
    sum.end += std::min(segment.end, cursor) - start, ++sum.count;
    cursor = start;
  }
  report.path.clear();
  for (const auto& [place, sum] : sums) report.path.push_back(sum);
}

}  // namespace sim::trace
