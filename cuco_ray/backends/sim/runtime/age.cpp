// Ageing: finds the words of a kernel's state that grow with each step, and moves them all forward as if many steps had
// passed, to just before one of them turns over. The steps that follow are checked like any others.
#include <set>

#include "world.h"

namespace sim {
namespace {

constexpr size_t kLeastSamples = 9, kMostSamples = 70;
constexpr uint64_t kLeastAddress = uint64_t{1} << 44;

// Eight aligned bytes. Each mask has a bit for each byte.
struct Piece {
  uint8_t written = 0, written_in_step = 0;
  uint8_t starts = 0;   // of words: where a write has begun or ended
  uint8_t carried = 0;  // a step may see what an earlier one left here
  bool on_host = false;
};

struct Word {
  char* at;
  int bytes;
  bool carried, on_host;
  std::vector<uint64_t> samples;  // after each step
  uint64_t first = 0, growth = 0;  // at the start of the course, and in each period
  int bits = 8 * bytes;            // that count; those above stay as they are

  uint64_t mask() const { return ~uint64_t{0} >> (64 - bits); }
  uint64_t value() const {
    uint64_t value = 0;
    memcpy(&value, at, bytes);
    return value;
  }
  uint64_t after(int64_t periods) const { return (first & ~mask()) | ((first + periods * growth) & mask()); }
  bool falls() const { return growth >> (bits - 1) & 1; }
  uint64_t pace() const { return (falls() ? -growth : growth) & mask(); }
  // Periods until it has grown by more than `distance`.
  double until(uint64_t distance) const { return double(distance / pace()) + 1; }
  double until_carry(int bit) const { return until((falls() ? first : ~first) & ~uint64_t{0} >> (64 - bit)); }
};

std::unordered_map<char*, Piece> pieces;
bool new_words;
std::vector<Word> words;
size_t least_samples = kLeastSamples;
// The course that the words follow: it began at the age `start`, and repeats every `period` steps. 0: not yet known.
int64_t period, start, skipped;
std::set<int64_t> crossings, turnovers;  // in periods

void list_words() {
  words.clear();
  for (const auto& [at, piece] : pieces)
    for (int begin = 0, end = 1; begin < 8; begin = end++) {
      while (end < 8 && !(piece.starts >> end & 1)) ++end;
      const bool carried = piece.carried & ((1 << end) - (1 << begin));
      // Other host memory may have been freed since.
      if (piece.written >> begin & 1 && (carried || !piece.on_host))
        words.push_back({at + begin, end - begin, carried, piece.on_host});
    }
}

bool is_steady(const Word& word, size_t steps) {
  const std::vector<uint64_t>& seen = word.samples;
  for (size_t i = steps + 1; i < seen.size(); ++i)
    if ((seen[i] - seen[i - steps] - (seen[steps] - seen[0])) & word.mask()) return false;
  // A pointer into host memory cannot be moved on.
  return !word.on_host || seen[0] == seen[steps] || seen[0] < kLeastAddress || is_device_memory((void*)seen[0]);
}

// A carry into one bit is a carry into all below it, so the highest and the usual signs stand for the rest.
void plan_crossings(int64_t periods) {
  crossings.clear(), turnovers.clear();
  const double last = double(mode.ageing.horizon - start) / period;
  for (const Word& word : words) {
    if (!word.pace()) continue;
    for (int bit = 1; bit <= word.bits && word.until_carry(bit) <= last; ++bit) {
      const bool turns = bit >= word.bits - 1, top = turns || word.until_carry(bit + 1) > last;
      if (mode.ageing.every_bit || top || bit == 7 || bit == 15 || bit == 31) crossings.insert(word.until_carry(bit));
      if (turns) turnovers.insert(word.until_carry(bit));
    }
    const int shift = __builtin_ctzll(word.pace());  // a counter may stand in the upper part of its word
    for (const uint64_t edge : mode.ageing.edges)
      for (const uint64_t value : {edge, edge << shift})
        if (!word.falls() && value > word.first && value <= word.mask() && word.until(value - word.first - 1) <= last)
          crossings.insert(word.until(value - word.first - 1));
    work += 20 * word.bits;
  }
  crossings.erase(crossings.begin(), crossings.lower_bound(periods));
}

// Returns whether it is worth going on.
bool find_course(int64_t age) {
  if (std::exchange(new_words, false)) list_words();
  for (Word& word : words) word.samples.push_back(word.value());
  const size_t count = words.empty() ? age : words[0].samples.size();
  if (words.empty()) return !(report.aged = count > 3);
  for (size_t steps = 1; count >= least_samples && 2 * steps < count; ++steps) {
    const auto fits = [&](const Word& word) { return !word.carried || is_steady(word, steps); };
    if (!std::all_of(words.begin(), words.end(), fits)) continue;
    std::erase_if(words, [&](const Word& word) { return !is_steady(word, steps); });
    for (Word& word : words) {
      word.first = word.samples.back();
      word.growth = (word.first - word.samples[count - 1 - steps]) & word.mask();
    }
    report.counters = std::count_if(words.begin(), words.end(), [](const Word& word) { return word.growth; });
    std::set<int64_t> paces;
    for (const Word& word : words)
      if (word.growth && word.bytes <= 4) paces.insert((word.pace() + steps - 1) / steps);
    report.narrow_paces.assign(paces.begin(), paces.end());
    period = steps, start = age;
    plan_crossings(0);
    break;
  }
  return count < kMostSamples;
}

// A word that falls short by a power of two holds a narrower counter than its type says.
bool keeps_course(int64_t periods, bool& narrowed) {
  for (Word& word : words) {
    const uint64_t lost = (word.after(periods) - word.value()) & word.mask();
    if (!lost) continue;
    if (lost & (lost - 1) || !word.growth || lost <= 2 * word.growth) return false;
    word.bits = __builtin_ctzll(lost), narrowed = true;
    if (word.after(periods) != word.value()) return false;
  }
  return !new_words;
}

}  // namespace

void watch_access(const char* address, size_t bytes, int how) {
  char *begin = const_cast<char*>(address), *end = begin + bytes;
  for (char* at = begin - size_t(begin) % 8; at < end; at += 8) {
    const int from = std::max(begin, at) - at, to = std::min(end, at + 8) - at;
    const uint8_t touched = (1 << to) - (1 << from);
    Piece& piece = pieces[at];
    const Piece old = piece;
    piece.on_host = self->on_host && !is_device_memory(at);
    if (how & kWrite) piece.written |= touched, piece.written_in_step |= touched, piece.starts |= 1 << from | 1 << to;
    piece.carried |= how & kStrong ? touched : touched & ~piece.written_in_step;
    const auto counted = [](const Piece& of) { return of.written & (of.on_host ? of.carried : 0xFF); };
    new_words |= counted(piece) && (counted(piece) != counted(old) || piece.starts != old.starts);
    work += 30;
  }
}

bool grow_older(int64_t steps_run) {
  const int64_t age = steps_run + skipped;
  for (auto& [at, piece] : pieces) piece.written_in_step = 0;
  work += 20 * pieces.size();
  if (age == mode.ageing.until) return false;
  if (!period) return find_course(age);
  if ((age - start) % period) return true;

  const int64_t periods = (age - start) / period;
  bool narrowed = false;
  const bool kept = keeps_course(periods, narrowed);
  if (!kept || narrowed || turnovers.count(periods)) report.turnovers.push_back(age);
  // Only a run that has skipped no power of two knows that its jumps led to states that the kernel really reaches.
  if ((!kept || narrowed) && !mode.ageing.every_bit) return false;
  if (!kept) {
    period = 0, new_words = true;
    least_samples = std::min(2 * least_samples, kMostSamples - 1);
    return true;
  }
  if (narrowed) plan_crossings(periods);

  // A step may use the value before its own and the one after, so those two run as well.
  crossings.erase(crossings.begin(), crossings.lower_bound(periods));
  if (crossings.empty()) return !(report.aged = true);
  int64_t landing = *crossings.begin() - 2;
  if (mode.ageing.until) landing = std::min(landing, (mode.ageing.until - 1 - start) / period);
  if (landing <= periods) return true;
  for (const Word& word : words) {
    const uint64_t value = word.after(landing);
    memcpy(word.at, &value, word.bytes);
  }
  skipped += (landing - periods) * period;
  report.jumps.push_back({steps_run, skipped});
  return true;
}

}  // namespace sim
