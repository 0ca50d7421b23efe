// The record of one timed step, for the profiler. It only looks on: no hook changes a time or a result.
#pragma once
#include "world.h"

namespace sim::trace {

// What time is spent on. model/trace.py explains them.
enum class Kind : uint8_t {
  host, launch, compute, memory, fetch, link, fence, signal, flag, barrier, sleep, put, collective, copy, library
};
constexpr const char* kKinds[] = {"host", "launch",  "compute", "memory", "fetch",      "link", "fence",  "signal",
                                  "flag", "barrier", "sleep",   "put",    "collective", "copy", "library"};

inline const Cue* step;
inline double origin;
inline bool echo;  // the accesses belong to a further copy of a multicast, which travels only once
inline bool on() { return step && self->step == step; }

// path.cpp: each actor carries the chain of causes that has brought it to its present time.
void spend(Kind kind);  // the time since the last call
void follow(Actor& sleeper);
void gathered(const std::vector<Actor*>& group);
void adopt(Actor& actor, uint32_t path, double until);
void spend_until(Kind kind, double end);
void keep_path();  // the running actor has ended the step, if none ends it later

// timeline.cpp: the operations, and what their blocks do.
void begin_operation(const char* what);
void end_operation();
int operation_of(Key agent);  // -1 for the host and the network
void name_kernel(Site entry);
void begin_grid(const cuco_sim::Launch& how);
void end_thread();
void end_block();
void charged(double start, double instructions);
void multiplies(double flops, double done);  // beside the thread
void paused();
void slept();
void backs_off(double microseconds);  // in any step: a poll fails only while a peer is late
void fenced(bool system);
void waited(int peer, double since, const char* what);
void moved(int peer, bool outwards, size_t bytes, double end, size_t offset = 0);  // by a thread, or a copy that it starts
void sent(int peer, bool outwards, size_t bytes, double start, double end);  // a message of its own
void touched(const Allocation& memory, size_t bytes, int how);
void signalled();
int block_of(Key agent);
uint64_t accesses_of_block();

// traffic.cpp: the bytes and signals between ranks.
void accessed(const Allocation& memory, size_t offset, size_t bytes, int how);
void added_float(const void* at, size_t bytes);
void carried(int from, int to, size_t bytes);
void signals_to(int peer);
void published(const void* at, size_t bytes, double arrival);
void polls();
void heard(const void* at);
void finish_traffic();

}  // namespace sim::trace

#define TRACE(call) (sim::trace::on() ? sim::trace::call : void())
