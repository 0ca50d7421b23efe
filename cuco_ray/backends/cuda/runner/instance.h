// One rank's copy of one kernel, with all that the kernel has been given.
#pragma once
#include <chrono>
#include <functional>
#include <set>

#include "rank.h"
#include "recorder.h"
#include "stream_order.h"

using Clock = std::chrono::steady_clock;

// All that differs between steps, and so between captured graphs.
struct View {
  std::vector<int64_t> dims;
  std::vector<size_t> bytes;
  int place = 0, weights_place = 0;  // of ordinary tensors: those that are not constant, and those that are
  size_t object = 0;  // which of the coexisting Kernel objects steps
  auto operator<=>(const View&) const = default;
};

class Instance final : public cuco_ray::Context {
 public:
  Instance(Rank& owner, const Layout& layout, const std::string& path, size_t memory_limit, bool traced);
  ~Instance();

  cuco_ray::Tensor tensor(const char* name) override;
  int64_t dim(const char* name) override;
  bool has_role(const char* role) override;
  cuco_ray::Tensor scratch(size_t bytes) override;
  cudaStream_t side_stream() override;
  void before_waiting_kernel() override;

  void construct(uint64_t wait_limit_ns);  // adds a Kernel object
  void prepare();
  void capture();  // makes the graph for `view`, unless there is one
  void drop_graphs();
  // Enqueues a step, and returns the host's time in microseconds, less any wait for the GPU.
  double step(bool in_lockstep);
  Regions scratch_guards() const;
  std::string timeline();  // of the last timed step, as JSON, once all ranks are idle

  // For the wrapped calls.
  [[noreturn]] void breach(const std::string& what) const;
  void require_setup(const char* call) const;
  void charge(const char* call, size_t bytes);
  int stream_index(const char* call, cudaStream_t stream) const;  // -1: not its own, which set-up may use
  void enqueue(const char* call, cudaStream_t stream);
  void end_call(int index, cudaStream_t stream, bool waits);
  void launch(const void* function, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream);
  void before_nccl_call(std::string_view call);
  void after_nccl_call();
  // Notes a call that is made of sends. In the form direct_sends, it has `add` list them, and returns true.
  bool divert(cudaStream_t, const std::function<void()>& add);
  void add_transfer(bool sending, const void* data, size_t bytes, int peer);
  cudaError_t wait_for_gpu(const char* call, const std::function<cudaError_t()>& wait);

  Rank& owner;
  const Layout& layout;
  const bool graph;
  const std::unique_ptr<Recorder> recorder;  // if it is traced
  bool recording = false;
  View view;
  bool in_step = false;
  int prepared_at = -1;  // the weights' place in the last prepare()
  bool sends = false;    // a step has made NCCL send or receive
  bool reads_back = false;  // a step has waited for the GPU, so its sizes may depend on data
  std::set<std::vector<int64_t>> stepped_dims;
  std::vector<void*> objects;
  StreamOrder order;
  std::vector<std::unique_ptr<Buffer>> scratches;
  std::vector<std::function<void()>> reclaim;  // run backwards at the end; the kernel's own calls do nothing
  std::set<void*> memory;
  std::set<cudaEvent_t> events;
  std::map<void*, cudaStream_t> blas_streams;
  std::map<View, cudaGraphExec_t> graphs;
  std::set<std::string> enqueued_names;

  struct Launch {
    std::string name, json;
  };
  std::map<const void*, Launch> launches;

 private:
  void enter(const char* what, const std::function<void()>& code);
  void enter_step(const char* what, const char* symbol, void* object);
  void drain();
  void launch_transfers();

  void* library_ = nullptr;
  std::vector<cudaStream_t> streams_;
  size_t memory_left_;
  bool constructing_ = false, capturing_ = false, in_lockstep_ = false;
  int open_groups_ = 0;
  std::set<int> grouped_streams_;
  Transfers transfers_{};
  cudaStream_t transfer_stream_ = nullptr;
  Clock::duration waited_{};
};

extern thread_local Instance* running;  // whose code this thread is in
