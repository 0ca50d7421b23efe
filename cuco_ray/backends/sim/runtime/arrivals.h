// What the threads that have arrived at a barrier know.
#pragma once
#include "world.h"

namespace sim {

// Hundreds arrive in a phase, mostly with one clock. Their own entries are merged in once, and not one by one.
class Arrivals {
 public:
  void add_running_thread() {
    fold(*self);
    add(self->clock);
    add({self->key, tick(), self->fenced_gpu, self->fenced_system});
  }
  void add(const Clock& clock) { clock_ = join(clock_, clock); }
  void add(const Known& entry) { entries_.push_back(entry); }

  const Clock& clock() {
    std::sort(entries_.begin(), entries_.end(), [](const Known& a, const Known& b) { return a.key < b.key; });
    size_t kept = 0;
    for (const Known& entry : entries_)
      if (kept && entries_[kept - 1].key == entry.key)
        entries_[kept - 1].raise(entry);
      else
        entries_[kept++] = entry;
    clock_ = with(clock_, entries_.data(), kept);
    entries_.clear();
    return clock_;
  }

 private:
  Clock clock_;
  std::vector<Known> entries_;
};

}  // namespace sim
