// The simulated machine. Every GPU thread, stream and host is an actor on a fiber of its own, and actors run one at a
// time in order of modelled time.
#pragma once
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <unordered_map>
#include <utility>

#include <cuco_sim/calls.h>

#include "clock.h"
#include "fiber.h"
#include "records.h"

namespace sim {

using cuco_sim::max_ranks;
struct Block;
struct Rank;
using Stream = CUstream_st;

// A place in the kernel's library, or one of the judge's own actions. Reports write it as @hex@.
using Site = uint32_t;
enum : Site { kFillsInput = 1, kPoisonsOutput, kTakesOutput };

inline double modelled_time;  // of the event being run; an actor's own time may be ahead of it

// Something that serves one request at a time: an SM's cores, a link.
struct Server {
  double free_at = 0;
  double serve(double from, double duration) {
    free_at = std::max(free_at, modelled_time) + duration;
    return std::max(free_at, from + duration);
  }
};

struct Poll {
  const void* at;
  uint64_t value, trail, stride;  // `stride` is what the last round of the loop added to the trail
  int bytes, repeats;
};

struct Actor {
  Fiber fiber;
  Actor* next = nullptr;  // in a batch that wakes together
  char* stack = nullptr;
  size_t stack_bytes = 0;
  void (*entry)() = nullptr;
  uint64_t ticket = 0;  // of its one valid event in the queue
  double time = 0;
  Rank* rank = nullptr;
  const Cue* step = nullptr;
  Site site = 0;
  bool alive = false, on_host = false;
  const char* blocked_at = nullptr;
  std::pair<Site, const void*> last_point{};  // at which it could have been paused

  Key key = 0;
  Clock clock;
  Tick floor = 0;  // its stream's accesses before this are complete

  // GPU threads only
  Block* block = nullptr;
  int index = 0, vote = 0, clock_reads = 0;
  uint3 thread_index{};
  Tick last_write = 0, last_plain_write = 0, fenced_gpu = 0, fenced_system = 0, folded = 0, united = 0;
  void* argument = nullptr;  // to a warp-wide call
  uint64_t trail = 0;        // the sum of the addresses that it has accessed
  uint64_t trail_at_clock = 0;
  std::vector<Poll> polls;
  std::shared_ptr<struct ThreadAsync> async;  // what it has started and not yet waited for
  // Of a stand-in for an asynchronous operation: its name, and what a race with it means.
  const char *engine = nullptr, *cure = nullptr;
  struct Wait {
    const char* what;
    int peer, counter;
    uint64_t expected;
  } wait{};
  // For trace.h
  struct Traced {
    uint32_t path, accesses, fences;
    int cuts;
    double until;  // the path accounts for all time up to here
    double polling_since, fenced_at;
    uint64_t moves_at_cut, last_signal;
    bool works, fencing, fetching, sleeps;
  } traced{};
};

// What the running actor has done since it was last charged for it.
struct Spent {
  uint64_t basic_blocks, accesses, loads, remote_loads, memory_bytes, cached_bytes;
  double tensor_flops, not_before;
};

enum class Space { symmetric, device, pinned, shared, globals };
struct Cell;

struct Allocation {
  char* data;
  size_t bytes;
  int rank;
  Space space;
  std::string name;
  Tick born = 0;  // shared memory is reused, and older accesses were another block's
  size_t capacity = bytes;
  bool tensor = false, input = false, moved = false, freed = false;
  Cell* shadow[3] = {};  // for pieces of 4, 2 and 1 bytes
};

struct Sm {
  Server cores, tensor_cores, memory;
  int blocks = 0, threads = 0;
  size_t shared_bytes = 0;
};

struct Grid {
  cuco_sim::Launch how;
  std::shared_ptr<void> closure;
  size_t closure_bytes;
  void (*run)(void*);
  Stream* stream = nullptr;
  unsigned running = 0;
  Clock clock;  // of its finished blocks
  double drained = 0;
  std::shared_ptr<struct SharedLayout> layout;
  std::shared_ptr<struct Clusters> clusters;
};

struct Gathering {
  std::vector<Actor*> waiting;
  unsigned mask = 0;  // in a warp: the lanes expected
  int arrived = 0, expected = 0;
  Clock clock;
};

struct Warp {
  unsigned live = 0, converging = 0;
  Site converging_at = 0;
  int barrier_line = 0;  // of the __syncthreads() at which lanes are waiting
  Tick synced = 0, folded = 0;
  Clock before_fold, after_fold;
  std::vector<Gathering> gatherings;
  std::vector<Actor*> converged;
};

struct Block {
  Key key;
  uint3 index;
  Grid* grid;
  Sm* sm;
  int live;
  Tick synced = 0;
  double end = 0, drained = 0;  // when its threads, and its stores to peers, are done
  Clock clock, last_clock;      // of its finished threads
  std::vector<Warp> warps;
  Gathering barriers[16];
  std::vector<std::pair<size_t, Allocation*>> shared;
  std::shared_ptr<struct BlockAsync> async;
};

struct Operation {
  const char* what;
  std::function<void()> run;
  Site site = 0;
  const Cue* step = nullptr;
  Clock clock;  // of whoever issued it
};

// For each stream, how much of its work is known to come before.
using Progress = std::map<const Stream*, uint64_t>;

enum class Phase { constructor, step, destructor };

struct Rank {
  int index;
  Actor* host;
  std::vector<Sm> sms;
  Server lsa_link, gin_link;
  std::deque<Stream*> streams;
  Stream *main, *fallback;
  Phase phase = Phase::constructor;
  uint64_t step_begins = 0;  // in the main stream's work
  Progress waited_for;       // by the host
  std::vector<std::function<void()>>* capture = nullptr;
  cudaError_t last_error = cudaSuccess;
  size_t allocated = 0;
  int side_streams = 0, launches = 0;
  std::map<const void*, size_t> shared_limits;  // by kernel
  char* library = nullptr;
  Allocation* globals = nullptr;  // stands for the library's writable data

  int team_first() const;
};

}  // namespace sim

// The kernel's code declares these as constants.
__attribute__((used)) inline uint3 threadIdx, blockIdx, blockDim, gridDim;

struct CUstream_st {
  sim::Actor* actor;
  std::string name;
  std::deque<sim::Operation> queue;
  bool idle = true, network = false;
  uint64_t issued = 0, completed = 0;
  sim::Progress follows;
  uint32_t serial = 0;
  struct Record {
    uint32_t first;  // serial
    const char* what;
    const sim::Cue* step;
  };
  std::vector<Record> history;
  sim::Allocation* grid_counter = nullptr;
  double last_arrival = 0;  // of a GIN queue
  sim::Clock landed;        // its gets
  sim::Site last_site = 0;
  // What an early launch may count on: all but the last operation, if that was a kernel.
  sim::Clock early_clock;
  sim::Tick early_floor = 0;
  bool ran_kernel = false;

  sim::Key key() const { return actor->key & sim::kStream; }
  sim::Key next_key() { return key() | sim::Key(++serial) << 16; }
};

struct CUevent_st {
  // One recording of the event.
  struct Mark {
    bool done = false;
    double time = 0;
    sim::Clock clock;
    sim::Progress follows;
  };
  std::shared_ptr<Mark> mark;
};

struct ncclWindow_vidmem {
  size_t offset, bytes;  // in each rank's memory
};

namespace sim {

inline Plan plan;
inline Report report{.failed_step = -1};
inline const MachineModel& machine = plan.machine;
inline const Mode& mode = plan.mode;
inline std::deque<Rank> ranks;
inline Actor* self;
inline Spent spent;
inline uint64_t work;  // roughly the nanoseconds of CPU time used, but the same on every run
inline double delay;   // long enough for the other ranks to run a whole step
inline int Rank::team_first() const { return index - index % int(machine.team_size); }
inline bool is_host(Key agent) { return !(agent >> 48 & 0xFFF); }
inline Stream& stream_of(Key agent) { return *ranks[rank_of(agent)].streams[(agent >> 48 & 0xFFF) - 1]; }
inline Stream& running_stream() { return stream_of(self->key); }

// A block's asynchronous operations count as the lanes of one more warp.
constexpr Key kAsyncWarp = 33 << 8;
inline bool is_async(Key agent) { return (agent & kWarp & ~kBlock) == kAsyncWarp; }

// Starts every call from the kernel's code. A call from within the runtime keeps the site.
inline size_t library_bytes, writable_begin;
inline void enter_from(const void* caller) {
  const size_t place = static_cast<const char*>(caller) - 1 - self->rank->library;
  if (place < library_bytes) self->site = place;
}
#define ENTER() sim::enter_from(__builtin_return_address(0))

// report.cpp
// What has run, by site.
enum : uint8_t { kBlockRan = 1, kSharedSiteRan = 2 };
inline uint8_t coverage[1 << 24];
inline void cover(size_t site, uint8_t what) {
  if (site < sizeof coverage) coverage[site] |= what;
}
inline FILE* outputs;
std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void finish(const char* cause = "", const std::string& message = "");
// Says who did it and where.
[[noreturn]] void fail(const char* cause, const char* pattern, ...) __attribute__((format(printf, 2, 3)));
std::string describe(Key agent);
const Cue* step_of(Key agent);
[[noreturn]] void report_hang();
void catch_signals();

// scheduler.cpp
inline Tick now = 1, horizon = 1;      // all accesses before the horizon are complete
inline std::vector<Key> owners = {0};  // of each tick since the horizon
inline std::deque<Actor> actors;
Tick tick();
Actor* spawn(Rank& rank, Key key, void (*entry)(), size_t stack_bytes);
void charge();
void wake(Actor* batch, double time);
void suspend(const char* blocked_at);
void pause(double microseconds);
void yield();
[[noreturn]] void retire();
void wait_until(const char* what, const std::function<bool()>& ready);
void notify();
void progress();
double since_progress();
double random_delay();
double slowdown();
void meet_hosts(const char* what, const std::function<void()>& last_one_does);
void run_actors();

// pauses.cpp
void pause_point(const void* at = nullptr);

// age.cpp
inline bool watching;
void watch_access(const char* address, size_t bytes, int how);
bool grow_older(int64_t steps_run);  // at a rest after a step; returns whether more steps are wanted

// memory.cpp
enum Access { kRead = 0, kWrite = 1, kStrong = 2, kUncached = 4, kBlockScope = 8 };
constexpr size_t kRankBytes = size_t{1} << 32;
inline char* arena;
void reserve_memory();
Allocation* allocate(Rank& rank, Space space, size_t bytes, std::string name);
Allocation* allocation_at(const void* address);
bool is_device_memory(const void* address);
void access(const void* address, size_t bytes, int how);
void access_aligned(const void* address, size_t bytes, int how);
std::string describe(const void* address);

// races.cpp
bool check_races(Allocation& memory, size_t offset, size_t bytes, int how, const char* data);
void confirm_races();
Tick unread_write(const void* at, size_t bytes);  // of the one write that covers them, if nobody has read them since
enum class Last { write, read, far_read };
using AccessVisitor = std::function<void(Key, Tick, Site)>;
void each_last(Last kind, const void* address, size_t bytes, Tick& seen, const AccessVisitor& visit);

// ordering.cpp
void fold(Actor& thread);
Clock knowledge();
void transfer(void* to, const void* from, size_t bytes);
void signal(void* at, uint64_t increment, const Clock& clock);
void add_atomically(void* at, int bytes, uint64_t value, cuda::memory_order order);
void release(cuda::memory_order order, cuda::thread_scope scope);
void acquire(cuda::memory_order order, cuda::thread_scope scope);
void forget_flags();
// Memory holds an older value for the length of one load.
inline struct {
  void* at;
  int bytes;
  char value[16];
} hidden_write;
inline void end_stale_load() {
  if (hidden_write.at) memcpy(std::exchange(hidden_write.at, nullptr), hidden_write.value, hidden_write.bytes);
}

// barriers.cpp
void gather_warp(unsigned mask, void* argument, void (*last_one_does)(const std::vector<Actor*>&));
void leave_barriers();
void release_group(std::vector<Actor*>& group, double latency);

// library.cpp
void* load_library(Rank& rank);
void free_shared(Block& block);
std::string global_at(size_t offset);

// streams.cpp
Stream* make_stream(Rank& rank, std::string name);
void push(Stream& stream, Operation operation);
void submit(cudaStream_t stream, const char* what, double host_time, std::function<void()> run);
void record_event(cudaEvent_t event, cudaStream_t stream, double host_time);
void wait_for_event(cudaStream_t stream, cudaEvent_t event, const char* what, double host_time);
void synchronize(Stream& stream);
void check_joined();
void constructor_only(const char* call);
cudaStream_t side_stream();
int first_unfinished_launch();

// copies.cpp
void count_allocation(const char* call, size_t bytes);

// windows.cpp
ncclWindow_t window_of(const void* data, size_t bytes);
Allocation* allocate_together(const char* call, size_t bytes, std::string name);

// matrices.cpp
size_t size_of(cuco_sim::Type type);
int64_t load_integer(cuco_sim::Type type, const void* at);
void store_integer(cuco_sim::Type type, void* at, int64_t value);
double load_number(cuco_sim::Type type, const void* at);
void store_number(cuco_sim::Type type, void* at, double value);

}  // namespace sim

// The files of the runtime also define functions of CUDA and NCCL, outside any namespace.
using namespace sim;
