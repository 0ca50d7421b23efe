// cuBLAS loads a module when it meets a new size, and that waits for every kernel on the GPU. On a shared GPU one of
// those may be a peer's collective, spinning until this very thread gets on. So in steps that may meet new sizes,
// a rank launches such a kernel only when no other rank is on its way to one.
#pragma once
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

class Lockstep {
 public:
  void begin_step() { add(running_, 1); }
  void end_step() { add(running_, -1); }
  void begin_gpu_wait() { add(waiting_, 1); }
  void end_gpu_wait() { add(waiting_, -1); }

  void before_launch() {
    const uint64_t round = add(parked_, 1);
    while (!ends_soon(round)) {
      // A rank that stays in a wait for the GPU may be waiting for this launch.
      const auto held = lock();
      if (rounds_ == round && parked_ + waiting_ == running_) release();
    }
  }

 private:
  // Nothing here sleeps: a thread that has just woken launches slowly, and a timed step would be charged for it.
  std::unique_lock<std::mutex> lock() {
    while (!mutex_.try_lock()) std::this_thread::yield();
    return {mutex_, std::adopt_lock};
  }

  bool ends_soon(uint64_t round) const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(5);
    while (rounds_ == round && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    return rounds_ != round;
  }

  // Returns the round in which it was added.
  uint64_t add(int& counter, int amount) {
    const auto held = lock();
    const uint64_t round = rounds_;
    counter += amount;
    release_if_all_parked();
    return round;
  }

  void release_if_all_parked() {
    if (parked_ && parked_ == running_) release();
  }

  void release() { parked_ = 0, ++rounds_; }

  std::mutex mutex_;
  int running_ = 0, waiting_ = 0, parked_ = 0;
  std::atomic<uint64_t> rounds_ = 0;
};

inline Lockstep lockstep;
