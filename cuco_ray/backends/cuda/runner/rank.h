// One rank: its share of a GPU, its communicator and its memory. Each has a thread of its own.
#pragma once
#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "failure.h"
#include "messages.h"
#include "probes.h"
#include "text.h"

class Instance;

// Zeroed device memory between two guard bands. With a communicator it is symmetric, and making it is collective.
class Buffer {
 public:
  Buffer(size_t bytes, ncclComm_t comm, cudaStream_t stream);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  char* data;
  size_t bytes;
  ncclWindow_t window = nullptr;

 private:
  ncclComm_t comm_;
};

struct TensorMemory {
  std::string name;
  bool input, output, constant;                  // on this rank
  std::vector<std::unique_ptr<Buffer>> places;  // an ordinary tensor moves between two
  const Buffer& at(int place) const { return *places[place % places.size()]; }
};

// The tensors of one shape. A kernel and the baseline share them.
struct Layout {
  ncclComm_t comm;
  Form form;
  bool graph;
  std::vector<std::string> dim_names;
  std::vector<int64_t> largest_dims;
  std::map<std::string, bool> roles;
  std::vector<TensorMemory> tensors;
};

struct Rank {
  ~Rank();

  int rank, ranks, device, sms, local_rank, local_ranks;
  bool device_api, gin, multimem, peer_atomics = true;
  CUgreenCtx slice = nullptr;  // null when the rank has the whole GPU
  ncclComm_t comm, copy_engine_comm = nullptr;
  ncclComm_t gate_comm = nullptr;  // NCCL forbids an uncaptured call while a graph of the same communicator is under way
  cudaStream_t stream, hog_stream, peek_stream;
  std::vector<cudaStream_t> idle_streams;

  volatile Status* status = nullptr;
  Meeting meeting;
  std::unique_ptr<Buffer> counters, passed, zeros, inboxes;
  char* bank = nullptr;  // inputs and snapshots; the evaluator maps it too

  std::map<int, Layout> layouts;
  std::map<int, std::unique_ptr<Instance>> instances;

  // Steps are numbered from 1 for the life of the process, alike on all ranks.
  std::atomic<unsigned> enqueued = 0, batch_start = 0, captures = 0;
  std::vector<Instance*> batch;  // whose each step of the current batch is
  std::unique_lock<std::mutex> turn;  // held while it enqueues a timed step
  size_t scratch_bytes = 0;       // what it is asking ctx.scratch for
  std::atomic<const char*> doing = "start-up";
  std::atomic<const char*> call = nullptr;

  Lane lane() const { return {stream, sms}; }
  bool is_in(const char* library) const {
    const char* const now = call;
    return now && std::string_view(now).starts_with(library);
  }
  cudaStream_t take_stream();
  // Holds the stream until every rank's host has opened `step` and every rank's stream is there.
  void align(unsigned step);
};

extern std::vector<std::unique_ptr<Rank>> siblings;  // the ranks of this process
void meet_siblings();                                // their threads' barrier
bool sharing_threads();                          // whether they are several, on one GPU

// Makes this process's ranks. On a shared GPU, and under a budget, each rank gets SMs of its own.
void make_ranks(const request::Start&);

// These run on each rank's thread, and return that rank's part of the reply.
std::string join_communicator(Rank&, const request::Join&);
std::string measure_link(Rank&, const request::MeasureLink&);
std::string make_bank(Rank&, const request::MakeBank&);
std::string make_layout(Rank&, const request::MakeLayout&);
std::string drop_layout(Rank&, const request::DropLayout&);
std::string load_kernel(Rank&, const request::Load&);
std::string construct_kernel(Rank&, const request::Construct&);
std::string unload_kernel(Rank&, const request::Unload&);
std::string run_steps(Rank&, const request::Run&);
