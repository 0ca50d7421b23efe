// When each call of a traced step runs. An event on its stream comes before it, and the stream's next one ends it.
#pragma once
#include <string>
#include <vector>

#include "failure.h"
#include "text.h"

class Recorder {
 public:
  // Making an event may wait for a peer's kernel, so all are made beforehand.
  Recorder() : events_(512) {
    for (cudaEvent_t& event : events_) CHECK(cudaEventCreate(&event));
  }
  Recorder(const Recorder&) = delete;
  ~Recorder() {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  // The step's own two events serve on the main stream, so a step of one kernel is not disturbed at all.
  void begin_step(cudaEvent_t start) { marks_ = {{0, start}}; }
  void end_step(cudaEvent_t stop) { marks_.push_back({0, stop}); }

  void begin_call(int index, cudaStream_t stream, const char* name) {
    Mark* mark = last_on(index);
    if (!mark || !mark->name.empty() || mark->waits) mark = add(index, stream);
    if (mark) mark->name = name;
  }
  void name_grid(size_t blocks, int threads, int index) {
    if (Mark* mark = last_on(index); mark && marks_.size() < events_.size()) mark->blocks = blocks, mark->threads = threads;
  }
  // Before the stream records an event or `waits` for one.
  void end_call(int index, cudaStream_t stream, bool waits) {
    Mark* mark = last_on(index);
    if (mark && !mark->name.empty()) mark = add(index, stream);
    if (mark) mark->waits |= waits;
  }

  // A list of [stream, microseconds, name, blocks, threads], in order on each stream. Some have no name.
  std::string json() const {
    std::vector<std::string> rows;
    for (const Mark& mark : marks_) {
      float ms = 0;
      CHECK(cudaEventElapsedTime(&ms, marks_[0].event, mark.event));
      rows.push_back(cat("[", mark.stream, ",", 1000 * ms, ",", json_string(mark.name), ",", mark.blocks, ",", mark.threads, "]"));
    }
    return cat("[", join(rows, ","), "]");
  }

 private:
  struct Mark {
    int stream;
    cudaEvent_t event;
    std::string name;
    size_t blocks = 0;
    int threads = 0;
    bool waits = false;
  };

  Mark* last_on(int index) {
    for (auto mark = marks_.rbegin(); mark != marks_.rend(); ++mark)
      if (mark->stream == index) return &*mark;
    return nullptr;
  }

  // Once the events are used up, further calls count with the last.
  Mark* add(int index, cudaStream_t stream) {
    if (marks_.size() >= events_.size()) return nullptr;
    marks_.push_back({index, events_[marks_.size()]});
    CHECK(cudaEventRecord(marks_.back().event, stream));
    return &marks_.back();
  }

  std::vector<cudaEvent_t> events_;
  std::vector<Mark> marks_;
};
