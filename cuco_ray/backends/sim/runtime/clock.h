// Vector clocks over a tree of agents: streams, their blocks, warps and lanes.
//
// The simulation is sequential, so one counter of ticks dates every access. A clock's entry says that all accesses
// of an agent before some tick are in order with the clock's holder. An entry for a block or a stream stands for
// all its threads, which keeps clocks short.
#pragma once
#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace sim {

using Tick = uint32_t;

// From the top: rank (4 bits), stream (12), block or operation (32), warp + 1 (8), lane + 1 (8).
// An ancestor has zeros in the lower fields, so it sorts just before its descendants.
using Key = uint64_t;
constexpr Key kStream = ~Key{0} << 48, kBlock = ~Key{0} << 16, kWarp = ~Key{0} << 8, kLane = ~Key{0};
inline int rank_of(Key key) { return key >> 60; }
inline bool same(Key level, Key a, Key b) { return !((a ^ b) & level); }

// How far an agent's accesses have come, for the holder of the clock.
struct Known {
  Key key = 0;
  Tick ran = 0;      // they have been executed: any flag tells that, with no fence
  Tick gpu = 0;      // a fence has released the writes to the agent's own GPU
  Tick system = 0;   // a fence has released them to every GPU
  Tick seen = 0;     // the holder has acquired them, so its plain loads see them
  Tick settled = 0;  // a kernel boundary lies between, so whoever hears of them needs no fence
  Tick imported = 0;  // an acquire of system scope has brought them to the holder's GPU

  static Known complete(Key key, Tick tick) { return {key, tick, tick, tick, tick, tick, tick}; }
  Tick released_to(int rank) const { return rank_of(key) == rank ? gpu : system; }
  void raise(const Known& other) {
    ran = std::max(ran, other.ran);
    gpu = std::max(gpu, other.gpu);
    system = std::max(system, other.system);
    seen = std::max(seen, other.seen);
    settled = std::max(settled, other.settled);
    imported = std::max(imported, other.imported);
  }
  bool covers(const Known& other) const {
    return ran >= other.ran && gpu >= other.gpu && system >= other.system && seen >= other.seen &&
           settled >= other.settled && imported >= other.imported;
  }
  bool operator==(const Known&) const = default;
};

// Sorted by key.
struct Entries : std::vector<Known> {
  uint64_t serial;  // to hash by: addresses differ between runs, and the count of work must not
};
// Immutable and shared: after a barrier, all of a block's threads hold the same pointer.
using Clock = std::shared_ptr<const Entries>;

enum class Change {
  release_gpu,
  release_system,
  acquire_gpu,
  acquire_system,
  hear,    // through a flag, from another block: what the writer had acquired, the reader has yet to
  settle,  // at the end of a kernel
};

Clock join(const Clock& a, const Clock& b);
Clock with(const Clock& clock, const Known* sorted, size_t count);
inline Clock with(const Clock& clock, const Known& entry) { return with(clock, &entry, 1); }
Clock changed(const Clock& clock, Change change, Key holder);
Known look_up(const Clock& clock, Key agent);

}  // namespace sim
