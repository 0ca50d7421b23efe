// Shadow memory: who last wrote and read each piece of device memory, and whether a new access is in order with them.
#include "world.h"

namespace sim {

struct Stamp {
  Tick tick;
  Site site : 28, strong : 1, block_scope : 1, uncached : 1;  // strong: volatile or atomic
  Site as_read : 1;                                           // a write that counts as a read: see confirm_races
  bool operator==(const Stamp&) const = default;
};

// Of the accesses that may be unordered among themselves, a cell keeps the latest and the one farthest from it.
// That can miss a race in one schedule, but never invents one.
struct Cell {
  Stamp write, far_write, read, far_read;
};

namespace {

constexpr Site kSplit = 0x0FFFFFFF;  // as a write's site: the two halves have cells of their own

// A write that conflicts. It is harmless if it turns out to store what was there, as when all threads set a flag.
struct Suspect {
  const char* data;
  uint32_t before;
  int bytes, how;
  Cell* cell;
  Stamp own, other;  // no other: it writes an input
  bool other_wrote;
};
std::vector<Suspect> suspects;

// The latest update of a cell. Its neighbours mostly have the same history, also in the next piece of a tile.
struct {
  Cell before, after;
  Stamp own;
  int how;
  const Allocation* memory;  // none if it cannot be repeated
} last;

inline Key owner(Stamp stamp) { return owners[stamp.tick - horizon]; }

// An atomic of block scope is not atomic to another rank.
inline bool out_of_scope(Stamp other, int how) {
  return (other.block_scope || how & kBlockScope) && rank_of(owner(other)) != self->rank->index;
}

const char* advice(Key other, Stamp stamp, bool other_wrote, int how) {
  if (stamp.strong && how & kStrong && out_of_scope(stamp, how))
    return "One is an atomic of block scope, which does not reach another rank: use cuda::thread_scope_system, or "
           "atomicAdd_system and its kin.";
  const Known known = look_up(self->clock, other);
  if (is_async(other) && !self->cure && same(kBlock, other, self->key))
    return "An asynchronous copy is done only for a thread that has waited on the mbarrier that it completes on.";
  const bool same_rank = rank_of(other) == self->rank->index;
  if (other_wrote && known.released_to(self->rank->index) > stamp.tick)
    return "The writer released its data, but the reader has no acquire after seeing the flag: load the flag with "
           "memory_order_acquire, or put __threadfence_system() after the wait. Between ranks it needs system scope.";
  if (known.ran > stamp.tick && !is_host(other) && stream_of(other).network)
    return "A flush or counter frees only a put's source. Its data has arrived once a signal that covers it is seen.";
  if (known.ran > stamp.tick)
    return same_rank ? "A flag orders them, but the writer has no release before it: add __threadfence(), or use "
                       "memory_order_release."
                     : "A flag orders them, but the writer has no release of system scope before it: add "
                       "__threadfence_system(), or use memory_order_release.";
  const bool polled = other_wrote ? stamp.strong && how == kUncached && self->block
                                  : how & kStrong && stamp.uncached && other & ~kBlock;
  if (polled)
    return "__ldcv and __ldcg bypass a cache, but are not atomic. Poll a flag with cuda::atomic_ref's "
           "load(memory_order_acquire), or through a volatile pointer; read data only after the wait for it.";
  if (self->cure) return self->cure;
  if (same(kBlock, other, self->key))
    return "Both are in one block: a __syncthreads() or __syncwarp() is missing between them.";
  if (self->block && self->block->grid->how.early && same(kStream, other, self->key) &&
      stamp.tick < self->block->grid->stream->actor->floor)
    return "This kernel is launched to overlap the one before it: call cudaGridDependencySynchronize() first.";
  if (same(kStream, other, self->key))
    return "They are in different blocks of one kernel, and no flag or barrier lies between them.";
  const bool judge = stamp.site <= kTakesOutput || self->site <= kTakesOutput;
  const Site action = stamp.site <= kTakesOutput ? stamp.site : self->site;
  const Key judge_key = stamp.site <= kTakesOutput ? other : self->key,
            kernel_key = judge_key == other ? self->key : other;
  const bool network = !is_host(kernel_key) && stream_of(kernel_key).network;
  if (!judge)
    return same_rank && !network ? "No event, flush or signal orders the two."
                                 : "No barrier, or signal with its wait, orders the two.";
  const Cue *judged = step_of(judge_key), *running = step_of(kernel_key);
  if (judged && running &&
      (action == kTakesOutput ? running->number > judged->number : running->number >= judged->number))
    return "The access can come before the memory's owner has begun the step. Ranks are not aligned: first wait for "
           "the "
           "owner, with an entry barrier or a ready signal that counts steps.";
  return "The memory's owner can end its step before the access is done. It must wait for it: an exit barrier, a "
         "signal "
         "that counts steps, or a flush of its own puts is missing.";
}

[[noreturn]] void report_race(const char* data, int how, Stamp other, bool other_wrote) {
  const Key agent = owner(other);
  report.in_one_block = (self->block || self->engine) && same(kBlock, agent, self->key);
  finish("race", format("two accesses to %s are not ordered.\n  %s, %s it at @%x@\n  %s, %s it at @%x@\n%s",
                        describe(data).c_str(), describe(agent).c_str(), other_wrote || other.as_read ? "writes" : "reads", other.site,
                        describe(self->key).c_str(), how & kWrite ? "writes" : "reads", self->site,
                        advice(agent, other, other_wrote, how)));
}

struct Checker {
  Allocation& memory;
  const char* data;  // of the allocation's byte 0
  const int how;
  const Tick since;
  const Stamp own;

  // What barriers and the stream's order show without a look at the clock.
  __attribute__((always_inline)) bool plainly_before(Stamp stamp) const {
    if (stamp.tick < since || stamp.tick == now) return true;
    const Key other = owner(stamp);
    if (other == self->key) return true;
    if (!same(kStream, other, self->key)) return false;
    if (stamp.tick < self->floor) return true;
    const Block* block = self->block;
    if (!block || !same(kBlock, other, self->key)) return false;
    return stamp.tick < block->synced ||
           (same(kWarp, other, self->key) && stamp.tick < block->warps[self->index / 32].synced);
  }

  // A flag that has been polled has arrived. The read within a peer's own atomic does not show that.
  bool observes(Stamp read, Stamp write) const {
    const int rank = self->rank->index;
    return read.strong && (rank_of(owner(write)) == rank || (read.tick > write.tick && rank_of(owner(read)) == rank));
  }

  bool before(Stamp stamp, bool wrote, bool observed) const {
    if (stamp.strong && own.strong && !out_of_scope(stamp, how)) return true;
    const Key other = owner(stamp);
    const Known known = look_up(self->clock, other);
    if (!wrote || observed || same(kBlock, other, self->key)) return known.ran > stamp.tick;
    // Only a plain load can be served from a stale cache.
    return (how == kRead ? known.seen : known.released_to(self->rank->index)) > stamp.tick;
  }

  void keep(Stamp& latest, Stamp& far) const {
    if (!plainly_before(latest) &&
        (far.tick < since || (owner(latest) ^ self->key) >= (owner(far) ^ self->key) || plainly_before(far)))
      far = latest;
    latest = own;
  }

  void update(Cell& cell, size_t offset, int bytes) const {
    const auto unordered = [&](const Stamp& stamp, bool wrote) __attribute__((always_inline)) {
      if (plainly_before(stamp)) return static_cast<const Stamp*>(nullptr);
      const bool observed = stamp.strong && (observes(cell.read, stamp) || observes(cell.far_read, stamp));
      return before(stamp, wrote, observed) ? nullptr : &stamp;
    };
    const Stamp* write = unordered(cell.write, true) ?: unordered(cell.far_write, true);
    if (!(how & kWrite)) {
      if (write) report_race(data + offset, how, *write, true);
      return keep(cell.read, cell.far_read);
    }
    const Stamp* conflict = write ?: unordered(cell.read, false) ?: unordered(cell.far_read, false);
    if (conflict || (memory.input && own.site != kFillsInput)) {
      suspects.push_back({data + offset, 0, bytes, how, &cell, own, conflict ? *conflict : Stamp{}, write != nullptr});
      memcpy(&suspects.back().before, data + offset, bytes);
    }
    if (own.strong)
      keep(cell.write, cell.far_write);
    else
      cell = {own};
  }

  Cell* cells(int level) const {
    Cell*& all = memory.shadow[level];
    if (!all) all = static_cast<Cell*>(calloc(memory.capacity / (4 >> level) + 4, sizeof(Cell)));
    if (!all) fail("budget", "there is no memory left to check %s for races", memory.name.c_str());
    return all;
  }

  // Cells cover 4 bytes until a narrower access splits them.
  template <int Level> void visit(size_t begin, size_t end) const {
    constexpr size_t size = 4 >> Level;
    Cell* all = cells(Level);
    if (end - begin == size && begin % size == 0 && all[begin / size].write.site != kSplit)
      return update(all[begin / size], begin, size);
    if (last.own != own || last.memory != &memory || last.how != how) last.memory = nullptr;
    for (size_t at = begin / size * size; at < end; at += size) {
      Cell& cell = all[at / size];
      if constexpr (size > 1) {
        const bool whole = at >= begin && at + size <= end,
                   split = cell.write.site == kSplit && cell.write.tick >= since;
        if (split || !whole) {
          if (!split) std::fill_n(cells(Level + 1) + at / (size / 2), 2, cell.write.site == kSplit ? Cell{} : cell);
          visit<Level + 1>(std::max(at, begin), std::min(at + size, end));
          cell = whole && how == kWrite ? Cell{own} : Cell{{now, kSplit}};
          continue;
        }
        if (cell.write.site == kSplit) cell = {};
      }
      if (last.memory && !memcmp(&cell, &last.before, sizeof cell)) {
        cell = last.after;
        continue;
      }
      const size_t suspected = suspects.size();
      const Cell before = cell;
      update(cell, at, size);
      last = {before, cell, own, how, suspects.size() == suspected ? &memory : nullptr};
    }
  }
};

}  // namespace

// Returns whether this kernel has touched the memory before, so that a cache would hold it.
bool check_races(Allocation& memory, size_t offset, size_t bytes, int how, const char* data) {
  const Stamp own{now, self->site & kSplit, (how & kStrong) != 0, (how & kBlockScope) != 0, how == kUncached};
  const Checker checker{memory, data - offset, how, std::max(horizon, memory.born), own};
  const Cell& first = checker.cells(0)[offset / 4];
  const bool cached = std::max(first.read.tick, first.write.tick) >= self->floor;
  checker.visit<0>(offset, offset + bytes);
  work += bytes;
  return cached;
}

Tick unread_write(const void* at, size_t bytes) {
  const Allocation* memory = allocation_at(at);
  if (!memory || !memory->shadow[0] || (size_t(at) | bytes) % 4) return 0;
  const size_t offset = static_cast<const char*>(at) - memory->data;
  if (offset + bytes > memory->bytes) return 0;
  const Cell* cells = memory->shadow[0] + offset / 4;
  const auto unread = [&](const Cell& cell) {
    return cell.write == cells->write && cell.write.site != kSplit && cell.read.tick < cell.write.tick;
  };
  return std::all_of(cells, cells + bytes / 4, unread) ? cells->write.tick : 0;
}

// Of the accesses that may still matter. A run of cells of one access counts once, from call to call by `seen`.
void each_last(Last kind, const void* address, size_t bytes, Tick& seen, const AccessVisitor& visit) {
  const Allocation* memory = allocation_at(address);
  if (!memory || !memory->shadow[0]) return;
  const size_t begin = static_cast<const char*>(address) - memory->data, end = std::min(begin + bytes, memory->bytes);
  const auto which = kind == Last::write ? &Cell::write : kind == Last::read ? &Cell::read : &Cell::far_read;
  for (size_t at = begin; at < end; at += 4) {
    const Cell* cell = &memory->shadow[0][at / 4];
    for (int level = 1; level < 3 && cell->write.site == kSplit; ++level) cell = &memory->shadow[level][at >> (2 - level)];
    const Stamp stamp = cell->*which;
    if (std::exchange(seen, stamp.tick) != stamp.tick && stamp.tick >= std::max(horizon, memory->born))
      visit(owner(stamp), stamp.tick, stamp.site);
  }
  work += bytes / 4;
}

// The hooks run before their stores, so this waits for the end of the actor's turn.
void confirm_races() {
  for (const Suspect& suspect : suspects) {
    if (!memcmp(suspect.data, &suspect.before, suspect.bytes)) {
      // A reader may follow either of the two. A write of another value must follow both, as if they were reads.
      Cell& cell = *suspect.cell;
      if (cell.write != suspect.own) continue;
      cell.write = {};
      if (suspect.own.strong) continue;
      cell.read = suspect.own, cell.far_read = suspect.other;
      cell.read.as_read = true, cell.far_read.as_read |= suspect.other_wrote;
      continue;
    }
    self->site = suspect.own.site;
    const Allocation* memory = allocation_at(suspect.data);
    if (suspect.own.site != kFillsInput && memory && memory->input)
      fail("inputs changed", "it writes %s. A step never changes its inputs", describe(suspect.data).c_str());
    report_race(suspect.data, suspect.how, suspect.other, suspect.other_wrote);
  }
  suspects.clear();
}

}  // namespace sim
