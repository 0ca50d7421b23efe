#include "world.h"

namespace sim {
namespace {

constexpr size_t kMaxLanes = 32, kMaxWarps = 64;  // entries of these kinds in one clock

uint64_t clocks_made;

// Many threads do the same thing to the same clocks, one after another.
struct Remembered {
  Clock a, b, result;
  Key change = 0;
};

Remembered& remembered(const Clock& a, uint64_t other) {
  static Remembered recent[512];
  return recent[(a->serial * 1000003 + other) * 0x9E3779B97F4A7C15 >> 55];
}

bool is_ancestor(Key upper, Key lower) {
  return (lower & (upper & ~kWarp ? kLane : upper & ~kBlock ? kWarp : upper & ~kStream ? kBlock : kStream)) == upper;
}

// When thousands of threads each signal on their own, an entry for each would make every flag cost a long merge.
// Crediting a warp or block with what one of its members did can hide a race, but never invents one.
void coarsen(std::vector<Known>& entries, Key level, size_t limit) {
  if (size_t(std::count_if(entries.begin(), entries.end(), [&](const Known& entry) { return entry.key & ~level; })) <=
      limit)
    return;
  size_t kept = 0;
  for (Known entry : entries) {
    // The warps of the running block may have roles that race with each other.
    if (level != kBlock || !same(kBlock, entry.key, self->key)) entry.key &= level;
    if (kept && entries[kept - 1].key == entry.key)
      entries[kept - 1].raise(entry);
    else
      entries[kept++] = entry;
  }
  entries.resize(kept);
}

// Drops what an ancestor's entry already says. Returns `a` or `b` itself where the result equals it.
Clock pruned(std::vector<Known>& entries, const Clock& a, const Clock& b) {
  Known above[4];
  size_t depth = 0, kept = 0;
  for (const Known& entry : entries) {
    while (depth && !is_ancestor(above[depth - 1].key, entry.key)) --depth;
    if (depth && above[depth - 1].covers(entry)) continue;
    above[depth] = entry;
    if (depth) above[depth].raise(above[depth - 1]);
    ++depth, entries[kept++] = entry;
  }
  work += 50 + 10 * entries.size();
  entries.resize(kept);
  if (kept > kMaxLanes) {
    coarsen(entries, kWarp, kMaxLanes);
    coarsen(entries, kBlock, kMaxWarps);
  }
  if (a && *a == entries) return a;
  if (b && *b == entries) return b;
  return std::make_shared<const Entries>(Entries{entries, ++clocks_made});
}

std::vector<Known>& merged(const Clock& clock, const Known* next, const Known* end) {
  static std::vector<Known> entries;
  entries.clear();
  if (clock)
    for (const Known& entry : *clock) {
      while (next != end && next->key < entry.key) entries.push_back(*next++);
      entries.push_back(entry);
      if (next != end && next->key == entry.key) entries.back().raise(*next++);
    }
  entries.insert(entries.end(), next, end);
  return entries;
}

}  // namespace

Clock with(const Clock& clock, const Known* sorted, size_t count) {
  return count ? pruned(merged(clock, sorted, sorted + count), clock, nullptr) : clock;
}

Clock join(const Clock& a, const Clock& b) {
  if (!a || !b || a == b) return a ? a : b;
  Remembered& known = remembered(a, b->serial);
  if (known.a != a || known.b != b) known = {a, b, pruned(merged(a, b->data(), b->data() + b->size()), a, b)};
  return known.result;
}

Clock changed(const Clock& clock, Change change, Key holder) {
  if (!clock) return clock;
  const Key which = (change == Change::hear ? 0 : holder & kBlock) + int(change) + 1;
  Remembered& known = remembered(clock, which);
  if (known.a == clock && known.change == which) return known.result;

  std::vector<Known>& entries = merged(clock, nullptr, nullptr);
  for (Known& entry : entries) {
    const bool own_block = same(kBlock, entry.key, holder);
    if (own_block && (change == Change::release_gpu || change == Change::release_system)) entry.gpu = entry.ran;
    const Tick released = entry.released_to(rank_of(holder));
    if (change == Change::release_system) entry.system = released;
    const bool foreign = rank_of(entry.key) != rank_of(holder);
    if (change == Change::acquire_system && foreign) entry.imported = released;
    if (change == Change::acquire_system || change == Change::acquire_gpu)
      entry.seen = foreign ? std::min(entry.imported, released) : released;
    if (change == Change::hear) entry.seen = entry.settled;
    if (change == Change::settle) entry.system = entry.seen = entry.settled = entry.imported = released;
  }
  known = {clock, nullptr, pruned(entries, clock, nullptr), which};
  return known.result;
}

Known look_up(const Clock& clock, Key agent) {
  Known found{agent};
  if (!clock) return found;
  // An access meets the same few agents in cell after cell.
  static std::pair<uint64_t, Known> recent[64];
  auto& [serial, known] = recent[agent * 0x9E3779B97F4A7C15 >> 58];
  if (serial == clock->serial && known.key == agent) return known;
  auto next = clock->begin();
  for (const Key level : {kStream, kBlock, kWarp, kLane}) {
    next = std::lower_bound(next, clock->end(), agent & level,
                            [](const Known& entry, Key key) { return entry.key < key; });
    if (next == clock->end() || !same(level, next->key, agent)) break;
    if (next->key == (agent & level)) found.raise(*next);
  }
  serial = clock->serial;
  return known = found;
}

}  // namespace sim
