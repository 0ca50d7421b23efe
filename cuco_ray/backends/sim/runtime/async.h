// Copies and products that run beside the thread that issued them.
//
// Such an operation may touch its memory at any time from its issue to the wait that covers it. So it is carried out
// as late as can be, at that wait, but checked for races with only what its issuer knew at the issue. From then on its
// accesses count as the waiter's.
#pragma once
#include "arrivals.h"
#include "ptx.h"

namespace sim {

struct Range {
  char* data;  // null: a part of a box that lies outside its tensor
  size_t bytes;
};

struct Engine {
  const char *name, *cure;
  int reads;  // how
};

struct Async {
  const Engine& engine;
  Site site = self->site;
  Key issuer = self->key, target = issuer;  // `target` is in the block whose shared memory it writes
  Clock clock = knowledge();
  Tick floor = self->floor;

  std::vector<Range> from, to;
  std::string data;  // between the reading and the writing
  char fill = 0;
  uint32_t swizzle = 0, swizzled_at = 0;  // the bytes of a swizzled row, and the shared address of `data`
  const Form* reduction = nullptr;
  const Kind* kind = nullptr;  // of a reduction's elements

  double done = 0;
  size_t batch = 0;
  bool has_read = false, echo = false;
  Known landed;  // whose accesses it counts as, once it has been carried out
};
using AsyncPtr = std::shared_ptr<Async>;

// A thread's operations of one kind, which it commits in batches and waits for in order.
struct Batches {
  std::vector<AsyncPtr> open;
  size_t committed = 0;

  void add(AsyncPtr operation) { operation->batch = committed, open.push_back(std::move(operation)); }
  void wait(size_t batches_left, bool only_reads = false);
};

struct ThreadAsync {
  Batches copies, bulk_copies;
  int misses = 0;  // of mbarrier waits in a row
  uint64_t trail = 0;
  bool timed_out = false;  // its last try_wait did so at once
};

struct Mbarrier {
  Key key;  // of the operations that complete on it
  int64_t expected, pending, bytes = 0;
  uint64_t phase = 0;

  struct Completion {
    std::vector<AsyncPtr> operations;
    int64_t bytes, arrivals;
  };
  std::deque<Completion> in_flight;
  int64_t late_arrivals = 0;  // among those

  Arrivals gathered;
  Clock completed;
  double last_arrival = 0, completed_at = 0;
  bool remote = false;                               // other blocks arrive on it
  std::vector<std::pair<Actor*, uint64_t>> waiters;  // with the ticket of their time-out
};

struct BlockAsync {
  std::map<const char*, Mbarrier> barriers;
  Batches products[32];  // by warp
  Batches abandoned;     // bulk copies of threads that have ended
};

template <class T> T& made(std::shared_ptr<T>& state) { return state ? *state : *(state = std::make_shared<T>()); }
inline uint32_t swizzled(uint32_t address, uint32_t row_bytes) {
  return row_bytes ? address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4 : address;
}

// async.cpp
bool is_shared(const void* address);
const char* first_data(const std::vector<Range>& ranges);
void schedule_copy(Async& copy);
void carry_out(Async& operation, Key owner);
void end_thread_async();
void end_block_async();

// proxies.cpp. An operation's accesses count as its waiter's, so only their sites tell them from ordinary ones.
void note_engine(Site site);
void note_bulk_store(Site site);
void check_sources(const Async& operation);
void check_target(const Async& load);

// mbarriers.cpp
void complete_on(const Shared& barrier, AsyncPtr copy);
void check_mbarriers_at_end();

// bulk_copies.cpp
AsyncPtr bulk_load(const Shared& to);
AsyncPtr bulk_store(const Form& form, const Kind* kind);
void issue_load(const Form& form, const Async& load, Shared to, Shared barrier, unsigned blocks);
void issue_store(AsyncPtr store);

}  // namespace sim
