// The data and the signals that pass between ranks, and whether a wait for a peer protects any data.
#include <set>

#include "trace.h"

namespace sim::trace {
namespace {

constexpr size_t kSampled = 64, kFewestWords = 16;

// Volatile and atomic words in scratch memory are signals, unless one place moves many that differ.
struct Words {
  uint64_t bytes = 0, count = 0;
  std::map<const void*, uint64_t> first_values;

  bool are_data() const {
    std::set<uint64_t> values;
    for (const auto& [at, value] : first_values) values.insert(value);
    return first_values.size() >= kFewestWords && 2 * values.size() > first_values.size();
  }
};
using Way = std::tuple<int, int, Site>;
std::map<Way, Words> words;
std::map<Way, Flow> flows;

// A hook runs before its store, so the value is read at the next one.
struct {
  Words* words;
  const void* at;
  size_t bytes;
  Key reader;  // of a read, which may be the first half of an atomic
} last;

// For each byte of symmetric memory, a bit for each rank.
struct Use {
  uint8_t writer, readers, again;
};
std::unordered_map<const Allocation*, Use*> uses;

struct Signal {
  uint32_t path;
  uint64_t serial;
  Key by;
  double sent, arrival;
  const Words* words;
};
std::unordered_map<const void*, Signal> signals;
std::map<std::pair<Key, const void*>, uint64_t> last_heard;  // by block

// A block signals a peer and then hears from it. The blocks of one number form a chain through a rank's kernels.
struct Meeting {
  Event event;
  const Words* words;
  bool needed;
};
struct Chain {
  std::vector<Meeting*> meetings;
  double signalled_at = 0;
  uint64_t accesses = 0;  // of the block, by then
};
std::deque<Meeting> meetings;
std::map<std::tuple<int, int, int>, Chain> chains;  // by rank, block and peer
Meeting* latest[max_ranks][max_ranks];

Flow& flow(int from, int to, Site site = self->site) {
  return flows.try_emplace({from, to, site}, Flow{from, to, site}).first->second;
}

void sample_last_word() {
  if (!last.words || last.words->first_values.size() == kSampled) return;
  uint64_t value = 0;
  memcpy(&value, last.at, last.bytes);
  last.words->first_values.emplace(last.at, value);
}

void count_word(Way way, const char* at, size_t bytes, bool writes) {
  if (writes && last.reader == self->key && last.at == at) last.words->bytes -= bytes, --last.words->count;
  else sample_last_word();
  Words& counted = words[way];
  counted.bytes += bytes, ++counted.count;
  last = {&counted, at, bytes, writes ? 0 : self->key};
}

// This access follows one by each of these peers, so the last wait for them had a purpose.
void depends_on(unsigned peers) {
  const int rank = self->rank->index;
  for (; peers; peers &= peers - 1) {
    const int peer = __builtin_ctz(peers);
    const std::vector<Meeting*>& own = chains[{rank, block_of(self->key), peer}].meetings;
    if (!own.empty()) own.back()->needed = true;
    if (latest[rank][peer] && (own.empty() || own.back()->event.task != operation_of(self->key)))
      latest[rank][peer]->needed = true;
  }
}

// A byte is repeated if this rank has read it before, or has written it with nobody reading it since.
void use(const Allocation& memory, size_t offset, size_t bytes, bool writes, Flow* counted) {
  Use*& all = uses[&memory];
  if (!all) all = static_cast<Use*>(calloc(memory.capacity + 1, sizeof(Use)));
  const uint8_t own = 1 << self->rank->index;
  unsigned others = 0;
  for (Use* byte = all + offset; all && byte < all + offset + bytes; ++byte) {
    if (counted && (writes ? byte->writer == own && !byte->readers : byte->readers & own))
      ++counted->repeated, counted->twice += !(byte->again & own), byte->again |= own;
    others |= byte->writer | (writes ? byte->readers : 0);
    if (writes) byte->writer = own;
    byte->readers = writes ? 0 : byte->readers | own;
  }
  depends_on(others & ~own);
}

void count_data(const Allocation& memory, size_t offset, size_t bytes, int how) {
  const int own = self->rank->index, peer = memory.rank;
  const bool writes = how & kWrite;
  if (peer == own) return use(memory, offset, bytes, writes, nullptr);
  Flow& counted = writes ? flow(own, peer) : flow(peer, own);
  counted.bytes += bytes, counted.reads = !writes;
  use(memory, offset, bytes, writes, how & kStrong ? nullptr : &counted);
  if (self->block)
    moved(peer, writes, bytes, writes ? self->block->drained : std::max(spent.not_before, self->time + 2 * machine.lsa_latency), offset);
}

}  // namespace

void accessed(const Allocation& memory, size_t offset, size_t bytes, int how) {
  if (echo || (!self->block && !self->engine && self->site <= kTakesOutput)) return;
  touched(memory, bytes, how);
  if (memory.space != Space::symmetric) return;
  const int own = self->rank->index, peer = memory.rank;
  const bool word = how & kStrong && bytes <= 8;
  // An atomic on a tensor reads and then writes, but only its operand travels.
  if (word && memory.tensor && how & kWrite && last.reader == self->key && last.at == memory.data + offset && peer != own)
    flow(peer, own).bytes -= bytes;
  if (word && memory.tensor) sample_last_word(), last = {nullptr, memory.data + offset, bytes, how & kWrite ? 0 : self->key};
  if (!word || memory.tensor) return count_data(memory, offset, bytes, how);
  if (peer != own)
    count_word(how & kWrite ? Way{own, peer, self->site} : Way{peer, own, self->site}, memory.data + offset, bytes, how & kWrite);
}

// It has just been counted as a word.
void added_float(const void* at, size_t bytes) {
  const Allocation* memory = allocation_at(at);
  if (!memory || memory->space != Space::symmetric || memory->tensor) return;
  if (memory->rank != self->rank->index) last.words->bytes -= bytes, --last.words->count, last = {};
  self->traced.works = true;
  count_data(*memory, static_cast<const char*>(at) - memory->data, bytes, kStrong | kWrite);
}

void carried(int from, int to, size_t bytes) { flow(from, to).bytes += bytes; }

void signals_to(int peer) {
  if (!self->block) return;
  signalled();
  Chain& chain = chains[{self->rank->index, block_of(self->key), peer}];
  if (!chain.signalled_at) chain.signalled_at = std::exchange(self->traced.fenced_at, 0) ?: self->time;
  chain.accesses = accesses_of_block();
}

void published(const void* at, size_t bytes, double arrival) {
  static uint64_t serial;
  const Allocation* memory = allocation_at(at);
  if (!memory || memory->space == Space::shared) return;
  signals[at] = {self->traced.path, ++serial, self->key, self->time, arrival, last.at == at ? last.words : nullptr};
  if (memory->rank != self->rank->index && !memory->tensor && bytes <= 8) signals_to(memory->rank);
}

void polls() {
  if (!self->traced.polling_since) self->traced.polling_since = self->time;
}

void heard(const void* at) {
  const auto found = signals.find(at);
  if (!self->block || found == signals.end() || found->second.by == self->key) return;
  const Signal& signal = found->second;
  Actor::Traced& own = self->traced;
  if (std::exchange(own.last_signal, signal.serial) == signal.serial) return;
  const int rank = self->rank->index, peer = rank_of(signal.by);
  const double since = std::exchange(own.polling_since, 0) ?: self->time;
  if (signal.arrival >= since) {
    const Kind overshoot = own.sleeps ? Kind::sleep : Kind::flag;
    adopt(*self, signal.path, signal.sent);
    if (peer != rank) spend_until(Kind::link, signal.arrival - machine.lsa_latency), spend_until(Kind::signal, signal.arrival);
    spend(overshoot);
    waited(peer, since, self->wait.what);
  }
  own.sleeps = false;
  if (peer == rank || std::exchange(last_heard[{self->key & kBlock, at}], signal.serial) == signal.serial) return;

  Chain& chain = chains[{rank, block_of(self->key), peer}];
  if (!chain.meetings.empty() && !chain.signalled_at) return;
  const double start = std::exchange(chain.signalled_at, 0) ?: since;
  // Only a block that stands still between its signal and the answer is at a barrier.
  const bool needed = chain.meetings.empty() || chain.accesses != accesses_of_block();
  const Event event{"needless", rank, operation_of(self->key), block_of(self->key), peer, self->site, start - origin, self->time - origin, 1};
  chain.meetings.push_back(latest[rank][peer] = &meetings.emplace_back(event, signal.words, needed));
}

void finish_traffic() {
  sample_last_word();
  for (const auto& [way, counted] : words) {
    Flow& sum = flow(std::get<0>(way), std::get<1>(way), std::get<2>(way));
    counted.are_data() ? sum.bytes += counted.bytes : sum.signals += counted.count;
  }
  for (const auto& [way, sum] : flows) report.flows.push_back(sum);
  // The first lets a rank touch its peer's memory, and the last lets the peer go on. All need what any pair needs.
  std::set<std::pair<int, size_t>> needed;  // by block and place in the chain
  for (const auto& [where, chain] : chains)
    for (size_t i = 0; i < chain.meetings.size(); ++i)
      if (const Meeting& one = *chain.meetings[i]; one.needed || i + 1 == chain.meetings.size() || (one.words && one.words->are_data()))
        needed.emplace(one.event.block, i);
  for (const auto& [where, chain] : chains)
    for (size_t i = 0; i < chain.meetings.size(); ++i)
      if (const Event& event = chain.meetings[i]->event; !needed.contains({event.block, i})) report.events.push_back(event);
}

}  // namespace sim::trace
