#include "failure.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <unistd.h>

#include "instance.h"

std::atomic<const char*> main_threads_call;
thread_local std::atomic<const char*>* current_call = &main_threads_call;

namespace {

constexpr auto kLongestGap = std::chrono::milliseconds(500);

FILE* replies;
std::atomic<Clock::time_point> last_pulse = Clock::now();
std::atomic<bool> starved = false;

int first_unfinished_step() {
  int step = -1;
  for (auto& rank : siblings) {
    const int finished = rank->status ? int(rank->status->left - rank->batch_start) : 0;
    if (finished < int(rank->batch.size()) && (step < 0 || finished < step)) step = finished;
  }
  return step;
}

std::string timed_out_waits() {
  std::vector<std::string> waits;
  for (auto& rank : siblings) {
    if (!rank->status || !rank->status->stall.raised) continue;
    const auto& stall = const_cast<const cuco_ray::Stall&>(rank->status->stall);
    waits.push_back(cat("rank ", rank->rank, ", block ", stall.block, " waits for ", stall.what,
                        stall.peer < 0 ? "" : cat(" from rank ", stall.peer), ": counter ", stall.counter, " is ",
                        stall.seen, " and must reach ", stall.expected));
  }
  return join(waits, "; ");
}

// Flags usually live in scratch, so its first words show what a raw spin-wait has been sent so far.
std::string scratch_words(Rank& rank, const Instance& instance) {
  std::vector<std::string> parts;
  cudaSetDevice(rank.device);
  for (const auto& buffer : instance.scratches) {
    const size_t words = std::min(buffer->bytes, sizeof rank.status->peek) / 4;
    auto* peek = const_cast<unsigned*>(rank.status->peek);
    cudaMemcpyAsync(peek, buffer->data, words * 4, cudaMemcpyDeviceToHost, rank.peek_stream);
    if (cudaStreamSynchronize(rank.peek_stream)) break;
    std::map<unsigned, int> counts;
    for (size_t i = 0; i < words; ++i) ++counts[peek[i]];
    if (!words || counts.size() > 6) continue;  // data, not flags
    std::vector<std::string> values;
    for (auto [value, count] : counts) values.push_back(cat(count, " x ", value));
    parts.push_back(cat("scratch ", &buffer - instance.scratches.data(), " holds the words ", join(values, ", ")));
  }
  return parts.empty() ? "" : cat(" (", join(parts, "; "), ")");
}

std::string whereabouts(Rank& rank, int step) {
  const std::string who = cat("rank ", rank.rank);
  const char* const call = rank.call;
  const std::string host = cat(rank.doing.load(), call ? cat(", in ", std::string(call, strcspn(call, "("))) : "");
  if (step < 0) return cat(who, " is in ", host);
  if (int(rank.status->left - rank.batch_start) > step) return who + " has finished the step";
  if (int(rank.enqueued - rank.batch_start) <= step) return cat(who, " is on the host, in ", host);
  const Instance& instance = *rank.batch[step];
  // The driver may be stuck too, so do not wait long for it.
  std::packaged_task<std::string()> task([&] { return scratch_words(rank, instance); });
  auto words = task.get_future();
  std::thread(std::move(task)).detach();
  const bool read = words.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready;
  const std::vector<std::string> names(instance.enqueued_names.begin(), instance.enqueued_names.end());
  return cat(who, " is stuck on the GPU in ", join(names, " or "), read ? words.get() : "");
}

}  // namespace

void open_replies(int fd) { replies = fdopen(fd, "w"); }

void note_pulse(bool first) {
  const auto gap = Clock::now() - last_pulse.exchange(Clock::now());
  starved = !first && (starved || gap > kLongestGap);
}

void reply(const std::string& json) {
  fflush(stdout);
  fprintf(replies, "%s\n", json.c_str());
  fflush(replies);
}

void fail(const char* cause, const std::string& message, int step) {
  static std::mutex first;
  first.lock();  // later failures are consequences
  const std::string waits = timed_out_waits();
  reply(cat("{\"cause\":", json_string(waits.empty() ? cause : "hang"),
            ",\"message\":", json_string(waits.empty() ? message : "A wait timed out: " + waits + "."),
            ",\"step\":", step < 0 ? first_unfinished_step() : step,
            ",\"starved\":", starved || Clock::now() - last_pulse.load() > 4 * kLongestGap ? "true" : "false", "}"));
  _exit(1);
}

void fail_with_hang(double seconds) {
  const int step = first_unfinished_step();
  std::vector<std::string> ranks;
  for (auto& rank : siblings) ranks.push_back(whereabouts(*rank, step));
  for (auto& rank : siblings)
    if (sharing_threads() && rank->is_in("cublas") && step >= 0)
      fail(kMachine, cat("cuBLAS could not load a module while a rank on the same GPU spun: ", join(ranks, "; "), "."));
  fail("hang", cat("It hangs: no progress for ", std::setprecision(2), seconds, " s. ", join(ranks, "; "), "."));
}

void check(cudaError_t code, const char* what) {
  switch (code) {
    case cudaSuccess:
      return;
    case cudaErrorIllegalAddress:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
      fail("crash", cat("A kernel crashed on the GPU: ", cudaGetErrorString(code), "."));
    case cudaErrorMemoryAllocation:
    case cudaErrorInitializationError:
    case cudaErrorInsufficientDriver:
    case cudaErrorDevicesUnavailable:
    case cudaErrorNoDevice:
    case cudaErrorECCUncorrectable:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorSystemNotReady:
    case cudaErrorSystemDriverMismatch:
    case cudaErrorUnknown:
      fail(kMachine, cat(what, ": ", cudaGetErrorString(code), "."));
    default:
      fail("call failed", cat(what, " failed: ", cudaGetErrorString(code), "."));
  }
}

void check(ncclResult_t code, const char* what) {
  if (code == ncclSuccess) return;
  check(cudaFree(nullptr), what);  // a kernel that crashed earlier is the real cause
  const std::string detail = ncclGetLastError(nullptr);
  const bool machine = code == ncclSystemError || code == ncclRemoteError || detail.find("out of memory") != detail.npos;
  fail(machine ? kMachine : "call failed", cat(what, " failed: ", ncclGetErrorString(code), ". ", detail));
}

void check(CUresult code, const char* what) {
  if (code != CUDA_SUCCESS) fail(kMachine, cat(what, " failed with driver error ", int(code), "."));
}
