// A kernel's Context in an application: the caller's communicator, stream and memory.
#pragma once
#include <cuco_ray/context.cuh>

#include "machine.h"

namespace exported {

// What CUCO_KERNEL defines in one file of kernel/.
struct Program {
  void* (*create)(cuco_ray::Context&);
  void (*prepare)(void*, cuco_ray::Context&);
  void (*step)(void*, cuco_ray::Context&);
  void (*destroy)(void*);
};
extern const Program winner, baseline;

constexpr size_t verified_alignment = 256;

size_t tensor_bytes(size_t tensor, const Sizes& dims, int ranks);
std::string describe(const Sizes& dims, int ranks);

// One Kernel object. It runs whatever it is given: its callers decide what is verified.
// Every method throws std::exception, with the reason.
class Instance final : public cuco_ray::Context {
 public:
  // Collective. A graph cannot capture a default stream, so in place of one the kernel gets a new stream.
  Instance(const Program& program, const Machine& machine, cudaStream_t stream, const Sizes& largest,
           const Buffers& buffers, const API(options)& options);
  void close();  // collective

  // The kernel may have kept the stream that its constructor saw, so `work` uses that, between two events if need be.
  template <class Work> void enqueue(cudaStream_t caller, Work work) {
    report_stall();
    order(caller, stream);
    work();
    order(stream, caller);
    check(cudaGetLastError(), "a launch");
  }
  void prepare();
  void step();

  void resize(const Sizes& dims);  // for the following steps
  size_t bytes(size_t tensor) const { return current_.bytes[tensor]; }
  const Sizes& largest() const { return largest_.dims; }
  void report_stall() const;

  cuco_ray::Tensor tensor(const char* name) override;
  int64_t dim(const char* name) override;
  bool has_role(const char* name) override;
  cuco_ray::Tensor scratch(size_t bytes) override;
  cudaStream_t side_stream() override;

  Buffers buffers;  // the ordinary ones may be changed between steps
  Cleanup cleanup;

 private:
  struct View {
    View(const Sizes& dims, int ranks);
    Sizes dims;
    std::vector<size_t> bytes;
  };

  void order(cudaStream_t first, cudaStream_t then);
  void wait_for_all_ranks();

  const Program& program_;
  const Machine machine_;
  const View largest_;
  View current_;
  const View* view_ = &largest_;  // what the kernel sees
  cudaEvent_t event_ = nullptr;
  void* kernel_ = nullptr;
};

}  // namespace exported
