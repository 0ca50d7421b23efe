// How the runner ends: it replies with the reason and exits, and the evaluator starts another.
#pragma once
#include <atomic>
#include <cuda.h>
#include <cuda_runtime.h>
#include <nccl.h>
#include <string>

constexpr const char* kMachine = "machine";  // the cause that is never the kernel's fault

void open_replies(int fd);
void reply(const std::string& json);

// The watching thread calls this as it wakes. A long gap shows that the machine kept this process waiting.
void note_pulse(bool first);

// `step` counts within the current batch; by default it is the first that some rank has not finished.
[[noreturn]] void fail(const char* cause, const std::string& message, int step = -1);
[[noreturn]] void fail_with_hang(double seconds);

void check(cudaError_t code, const char* what);
void check(ncclResult_t code, const char* what);
void check(CUresult code, const char* what);

// The library call that this thread is in, for the report of a hang.
extern thread_local std::atomic<const char*>* current_call;
struct InCall {
  explicit InCall(const char* call) { *current_call = call; }
  ~InCall() { *current_call = nullptr; }
};
#define CHECK(call) (InCall(#call), check(call, #call))
