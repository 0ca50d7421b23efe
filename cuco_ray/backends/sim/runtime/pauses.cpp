// Holds a rank's threads at a synchronising access until the others have run as far ahead as they can.
#include <set>

#include "world.h"

namespace sim {
namespace {

constexpr int kMostHolds = 48;   // in one step
constexpr int kMostSlices = 16;  // of one hold, in case the others never fall quiet

// The first to arrive keeps the time for all.
struct Gate {
  bool closed = false;
  std::vector<Actor*> waiting;
} gates[max_ranks];

bool is_chosen(const Cue& step) {
  if (step.pause_site && step.pause_site != self->site) return false;
  if (step.pause_block < 0) return true;
  if (!self->block) return false;
  const uint3 index = self->block->index;
  const dim3 grid = self->block->grid->how.grid;
  return step.pause_block ? index.x + index.y + index.z + 3 == grid.x + grid.y + grid.z : !(index.x | index.y | index.z);
}

void note_point(const Cue& step) {
  static std::set<std::tuple<int64_t, int, Site, bool>> noted;
  const dim3 grid = self->block ? self->block->grid->how.grid : dim3();
  const bool in_blocks = grid.x * grid.y * grid.z > 1;
  if (noted.emplace(step.feed, self->rank->index, self->site, in_blocks).second)
    report.pause_points.push_back({step.feed, self->rank->index, self->site, in_blocks});
}

}  // namespace

void pause_point(const void* at) {
  if (!self->step || self->on_host) return;
  // A thread that spins is held once.
  const bool again = std::exchange(self->last_point, {self->site, at}) == std::pair(self->site, at);
  if (again && at) return;
  const Cue& step = *self->step;
  note_point(step);
  if (step.paused != self->rank->index || !is_chosen(step)) return;

  static std::map<const Cue*, int> holds;
  Gate& gate = gates[self->rank->index];
  if (gate.closed) {
    charge();
    gate.waiting.push_back(self);
    return suspend(nullptr);
  }
  if (++holds[&step] > kMostHolds) return;
  gate.closed = true;
  for (int slice = 0; slice < kMostSlices && (!slice || since_progress() < delay / 2); ++slice) pause(delay / 2);
  gate.closed = false;
  for (Actor* actor : std::exchange(gate.waiting, {})) wake(actor, self->time);
}

}  // namespace sim
