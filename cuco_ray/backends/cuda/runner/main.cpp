// The runner: holds real NCCL ranks, a thread each, and runs kernels on them as its evaluator asks.
// Usage: runner REQUEST_FD REPLY_FD. messages.py describes the requests.
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <execinfo.h>
#include <poll.h>
#include <pthread.h>
#include <thread>
#include <unistd.h>

#include "instance.h"

namespace {

using Command = std::function<std::string(Rank&, const void* request)>;

template <class Request> std::pair<int, Command> command(std::string (*carry_out)(Rank&, const Request&)) {
  return {Request::number, [=](Rank& rank, const void* at) { return carry_out(rank, *static_cast<const Request*>(at)); }};
}

const std::map<int, Command> kCommands = {
    command(join_communicator), command(measure_link),     command(make_bank),     command(make_layout), command(drop_layout),
    command(load_kernel),       command(construct_kernel), command(unload_kernel), command(run_steps),
};

constexpr auto kLongestLoad = std::chrono::seconds(60);
constexpr int kLibraryPatience = 4;  // NCCL connects, and cuBLAS chooses kernels, inside their first calls

// The ranks' threads live as long as the process: kernels and libraries may keep thread-local state.
class Threads {
 public:
  void start() {
    replies_.resize(siblings.size());
    for (size_t i = 0; i < siblings.size(); ++i) {
      std::thread thread([this, i] { work(i); });
      pthread_getcpuclockid(thread.native_handle(), &clocks_.emplace_back());
      thread.detach();
    }
  }

  std::string run(const request::Envelope& envelope, const void* request) {
    std::unique_lock lock(mutex_);
    command_ = &kCommands.at(envelope.request), request_ = request, busy_ = siblings.size(), ++requests_;
    note_pulse(true);
    changed_.notify_all();
    const std::chrono::milliseconds patience(envelope.patience_ms);
    const auto begin = Clock::now();
    auto last_progress = begin;
    for (uint64_t seen = 0; !changed_.wait_for(lock, std::chrono::milliseconds(20), [&] { return !busy_; });) {
      note_pulse(false);
      // Loading shows no progress but its CPU time, and a library may take long.
      uint64_t progress = envelope.request == request::Load::number && Clock::now() - begin < kLongestLoad ? cpu_ns() : 0;
      bool in_library = false;
      for (auto& rank : siblings) {
        progress += rank->enqueued + rank->captures + (rank->status ? rank->status->left : 0);
        in_library |= rank->is_in("nccl") || rank->is_in("cublas");
      }
      if (progress != seen) seen = progress, last_progress = Clock::now();
      const std::chrono::duration<double> still = Clock::now() - last_progress;
      if (still > patience * (in_library ? kLibraryPatience : 1)) fail_with_hang(still.count());
    }
    return join(replies_, ",");
  }

 private:
  uint64_t cpu_ns() const {
    uint64_t total = 0;
    for (const clockid_t clock : clocks_)
      if (timespec used; !clock_gettime(clock, &used)) total += used.tv_sec * 1'000'000'000 + used.tv_nsec;
    return total;
  }

  void work(size_t index) {
    Rank& rank = *siblings[index];
    current_call = &rank.call;
    CHECK(cudaSetDevice(rank.device));
    std::unique_lock lock(mutex_);
    for (uint64_t done = 0;; ++done) {
      changed_.wait(lock, [&] { return requests_ > done; });
      lock.unlock();
      rank.doing = "the runner";
      replies_[index] = (*command_)(rank, request_);
      rank.doing = "the wait for its peers";
      lock.lock();
      if (!--busy_) changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const Command* command_ = nullptr;
  const void* request_ = nullptr;
  std::vector<clockid_t> clocks_;
  std::vector<std::string> replies_;
  uint64_t requests_ = 0;
  size_t busy_ = 0;
};

// Even in the middle of a hang, a runner does not outlive its evaluator.
void exit_when_closed(int fd) {
  for (pollfd closed{fd, 0, 0}; poll(&closed, 1, -1) < 1;) {}
  _exit(0);
}

// Says whose code it was. The handler is then the default one again, which ends the process.
void print_stack(int signal) {
  void* frames[8];
  backtrace_symbols_fd(frames + 2, backtrace(frames, 8) - 2, STDERR_FILENO);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return fprintf(stderr, "usage: runner REQUEST_FD REPLY_FD\n"), 2;
  std::signal(SIGSEGV, print_stack);
  setvbuf(stdout, nullptr, _IOLBF, 0);
  FILE* requests = fdopen(atoi(argv[1]), "r");
  open_replies(atoi(argv[2]));
  std::thread(exit_when_closed, fileno(requests)).detach();

  Threads threads;
  for (request::Envelope envelope; fread(&envelope, sizeof envelope, 1, requests);) {
    std::vector<char> request(envelope.bytes);
    if (!fread(request.data(), request.size(), 1, requests)) break;
    std::string results;
    if (envelope.request == request::Start::number) {
      make_ranks(*reinterpret_cast<const request::Start*>(request.data()));
      threads.start();
    } else if (envelope.request == request::NewId::number) {
      ncclUniqueId id;
      CHECK(ncclGetUniqueId(&id));
      results = json_hex(&id, sizeof id);
    } else {
      results = threads.run(envelope, request.data());
    }
    reply(cat("{\"results\":[", results, "]}"));
  }
  _exit(0);
}
