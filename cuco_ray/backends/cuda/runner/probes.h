// The runner's own kernels: they set up, disturb and inspect a step, all in stream order.
#pragma once
#include <cuco_ray/context.cuh>

constexpr size_t kGuardBytes = 16384;  // on both sides of every buffer; a multiple of NCCL's window alignment
constexpr int kMaxRegions = 64;
constexpr int kMaxPeers = 128;

enum Damage { kNoDamage, kBeforeStart, kPastEnd, kInputChanged };

// One rank's pinned host memory, readable even while its GPU hangs.
struct Status {
  unsigned opened;  // the last step whose gate the host has opened
  unsigned left;    // the last step that the stream has passed
  int damage, damaged_region;
  unsigned damaged_step;
  size_t damaged_byte;
  cuco_ray::Stall stall;
  uint64_t stamps[2];  // the GPU's clock before and after a traced step
  unsigned peek[1024];
};

// What to do with one tensor around a step.
struct Region {
  char* data;
  size_t bytes;
  const char* source;  // an input's values
  char* snapshot;      // where an output goes after the step
  int fill;            // the byte to fill it with when it is not loaded, or -1
  bool load, verify, scramble;
};

struct Regions {
  int count;
  Region at[kMaxRegions];
};

// Each rank's row of counters, as this rank sees it. No peers when LSA does not reach them all.
struct Meeting {
  int rank, peers;
  unsigned* counters[kMaxPeers];
};

// On a shared GPU NCCL gives a send two blocks, and over NVLink up to this many. Direct sends get as many.
constexpr int kSendBlocks = 32;
constexpr int kMaxTransfers = 120;

// Where one rank says to another what it is ready to receive.
struct Inbox {
  char* target;
  unsigned posted, done;      // receives, and the blocks that have sent their share of one
  unsigned sent[kSendBlocks];  // by each block
};

// The sends and receives of one group.
struct Transfers {
  int count;
  struct {
    Inbox* inbox;
    char* data;
    size_t bytes;
    int peer;
    bool sending;
  } at[kMaxTransfers];
};

// Where a rank's work goes.
struct Lane {
  cudaStream_t stream;
  int sms;
};

// Loads inputs, poisons outputs and writes the guard bands.
void begin_step(Lane, const Regions&);
// Snapshots outputs, verifies inputs and guard bands, overwrites inputs, and sets `left` and passed[0] to `step`.
// passed[1] elects the thread that reports damage.
void finish_step(Lane, const Regions&, volatile Status*, unsigned* passed, unsigned step);
// Holds the stream until the host opens `step`, or for at most 20 ms, and then until all peers are there too.
void gate(Lane, const Meeting&, volatile Status*, unsigned step);
void delay(Lane, uint64_t ns);
void stamp(Lane, volatile uint64_t* ns);
// Competes for the load units of `Lane::sms` SMs until `passed` reaches `step`, or for at most `ns`.
void hog(Lane, const char* lines, const unsigned* passed, unsigned step, uint64_t ns);
// Reads rather than writes, so that no dirty lines are left for the step to write back.
void flush_l2(Lane, const char* buffer, size_t bytes);
// Copies rows, or with a null `from` fills them.
void copy_rows(Lane, char* to, size_t to_pitch, const char* from, size_t from_pitch, int fill, size_t width, size_t rows);
// Each sender copies straight to its receiver. They must be ranks of one process, on one GPU.
void transfer(Lane, const Transfers&);
// Meets all peers once for each number from `first` to `last`.
void meet_repeatedly(Lane, const Meeting&, unsigned first, unsigned last);
