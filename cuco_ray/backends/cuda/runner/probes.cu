#include "probes.h"

#include <algorithm>
#include <cuco_ray/watchdog.cuh>

using cuco_ray::nanoseconds;

namespace {

constexpr int kThreads = 512;
constexpr uint64_t kGateNs = 20'000'000;

__device__ unsigned sink;  // keeps loads alive

__device__ size_t thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ size_t thread_count() { return size_t(gridDim.x) * blockDim.x; }

// Neighbours differ, so that copying one tensor's guard band over another's shows.
__device__ char guard_byte() { return char(0xE0 + blockIdx.y % 31); }

template <class T> __device__ T repeated(int byte) {
  T value;
  memset(&value, byte, sizeof value);
  return value;
}

__device__ bool differ(char a, char b) { return a != b; }
__device__ bool differ(uint4 a, uint4 b) { return (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w); }

// Calls visit(a value of the access type, offset) over a region: 16 bytes at a time, then the tail.
template <class Visit> __device__ void sweep(size_t bytes, bool backwards, Visit visit) {
  const size_t words = bytes / 16;
  for (size_t i = words * 16 + thread_index(); i < bytes; i += thread_count()) visit(char(), i);
  for (size_t i = thread_index(); i < words; i += thread_count()) visit(uint4(), 16 * (backwards ? words - 1 - i : i));
}

__global__ void begin_kernel(const __grid_constant__ Regions regions) {
  const Region region = regions.at[blockIdx.y];
  if (region.load || region.fill >= 0)
    sweep(region.bytes, false, [&]<class T>(T, size_t at) {
      *(T*)(region.data + at) = region.load ? *(const T*)(region.source + at) : repeated<T>(region.fill);
    });
  for (size_t i = thread_index(); i < kGuardBytes; i += thread_count())
    (region.data - kGuardBytes)[i] = region.data[region.bytes + i] = guard_byte();
}

__global__ void finish_kernel(const __grid_constant__ Regions regions, volatile Status* status, unsigned* passed,
                              unsigned step) {
  const Region region = regions.at[blockIdx.y];
  Damage damage = kNoDamage;
  size_t where = 0;
  // Late stores usually go to one end, so start from each end in turn.
  if (region.snapshot || region.verify)
    sweep(region.bytes, step / 2 % 2 == step % 2, [&]<class T>(T, size_t at) {
      const T value = *(T*)(region.data + at);
      if (region.snapshot) *(T*)(region.snapshot + at) = value;
      if (region.verify && differ(value, *(const T*)(region.source + at))) damage = kInputChanged, where = at;
      if (region.scramble) *(T*)(region.data + at) = repeated<T>(0xFF);
    });
  for (size_t i = thread_index(); i < kGuardBytes; i += thread_count()) {
    if ((region.data - 1)[-ptrdiff_t(i)] != guard_byte()) damage = kBeforeStart, where = i;
    if (region.data[region.bytes + i] != guard_byte()) damage = kPastEnd, where = i;
  }
  if (damage && !atomicExch(passed + 1, 1)) {
    status->damaged_region = blockIdx.y, status->damaged_step = step, status->damaged_byte = where;
    status->damage = damage;
  }
  if (thread_index() == 0 && blockIdx.y == 0) status->left = *passed = step;
}

__device__ void meet(const Meeting& meeting, unsigned number) {
  if (threadIdx.x >= meeting.peers) return;
  static_cast<volatile unsigned*>(meeting.counters[threadIdx.x])[meeting.rank] = number;
  while (int(static_cast<volatile unsigned*>(meeting.counters[meeting.rank])[threadIdx.x] - number) < 0) {}
}

__global__ void gate_kernel(const __grid_constant__ Meeting meeting, volatile Status* status, unsigned step) {
  if (threadIdx.x == 0)
    for (const uint64_t start = nanoseconds(); int(status->opened - step) < 0 && nanoseconds() - start < kGateNs;) {}
  __syncthreads();
  meet(meeting, step);
}

__global__ void meet_kernel(const __grid_constant__ Meeting meeting, unsigned first, unsigned last) {
  for (unsigned number = first; number <= last; ++number) {
    meet(meeting, number);
    __syncthreads();
  }
}

__global__ void stamp_kernel(volatile uint64_t* ns) { *ns = nanoseconds(); }

__global__ void delay_kernel(uint64_t ns) {
  for (const uint64_t start = nanoseconds(); nanoseconds() - start < ns;) {}
}

// Every lane reads a line of its own from L1. That fills this SM's load queue and leaves L2, and so other ranks, alone.
__global__ void __launch_bounds__(768, 2) hog_kernel(const char* lines, const volatile unsigned* passed, unsigned step,
                                                     uint64_t ns) {
  unsigned sum = 0;
  for (const uint64_t start = nanoseconds(); int(*passed - step) < 0 && nanoseconds() - start < ns;) {
#pragma unroll
    for (int i = 0; i < 16; ++i) sum += __ldca((const unsigned*)(lines + threadIdx.x % 32 * 128) + i);
    lines += sum;  // zero, but the compiler cannot know
  }
  if (sum) sink = sum;
}

__global__ void flush_kernel(const uint4* buffer, size_t words) {
  unsigned sum = 0;
#pragma unroll 4
  for (size_t i = thread_index(); i < words; i += thread_count()) sum += __ldcg(buffer + i).x + __ldcg(buffer + i).w;
  if (sum) sink = sum;
}

template <class T>
__global__ void copy_kernel(char* __restrict__ to, size_t to_pitch, const char* __restrict__ from, size_t from_pitch,
                            int fill, size_t width, size_t rows) {
  for (size_t row = blockIdx.y; row < rows; row += gridDim.y) {
#pragma unroll 4
    for (size_t at = thread_index() * sizeof(T); at < width; at += thread_count() * sizeof(T))
      *(T*)(to + row * to_pitch + at) = from ? *(const T*)(from + row * from_pitch + at) : repeated<T>(fill);
  }
}

template <class T> __device__ void copy_share(char* __restrict__ to, const char* __restrict__ from, size_t bytes) {
  constexpr int kAtOnce = 4;
  const size_t count = bytes / sizeof(T), threads = size_t(gridDim.x - 1) * blockDim.x, own = thread_index() - blockDim.x;
  for (size_t first = own; first < count; first += kAtOnce * threads) {
    T values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i * threads < count) values[i] = __ldcg((const T*)from + first + i * threads);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i * threads < count) ((T*)to)[first + i * threads] = values[i];
  }
  if (count * sizeof(T) + own < bytes) to[count * sizeof(T) + own] = from[count * sizeof(T) + own];
}

// Block 0 receives, with a thread for each peer. The others send.
__global__ void __launch_bounds__(1024, 2) transfer_kernel(const __grid_constant__ Transfers transfers) {
  for (int i = 0; i < transfers.count; ++i) {
    const auto& [inbox, data, bytes, peer, sending] = transfers.at[i];
    volatile Inbox& box = *inbox;
    if (!sending && blockIdx.x == 0 && threadIdx.x == 32 * peer) {
      box.target = data;
      __threadfence();
      const unsigned posted = box.posted + 1;
      box.posted = posted;
      while (box.done != posted * (gridDim.x - 1)) {}
    } else if (sending && blockIdx.x > 0) {
      while (threadIdx.x == 0 && box.posted == box.sent[blockIdx.x - 1]) {}
      __threadfence();
      __syncthreads();
      char* const target = box.target;
      const size_t bits = size_t(target) | size_t(data);
      if (bits % 16 == 0) copy_share<uint4>(target, data, bytes);
      else if (bits % 4 == 0) copy_share<unsigned>(target, data, bytes);
      else copy_share<char>(target, data, bytes);
      __threadfence();
      __syncthreads();
      if (threadIdx.x == 0) ++inbox->sent[blockIdx.x - 1], atomicAdd(&inbox->done, 1);
    }
  }
}

dim3 grid(Lane lane, const Regions& regions) { return dim3(3 * lane.sms, regions.count); }

}  // namespace

void begin_step(Lane lane, const Regions& regions) {
  begin_kernel<<<grid(lane, regions), kThreads, 0, lane.stream>>>(regions);
}

void finish_step(Lane lane, const Regions& regions, volatile Status* status, unsigned* passed, unsigned step) {
  finish_kernel<<<grid(lane, regions), kThreads, 0, lane.stream>>>(regions, status, passed, step);
}

void stamp(Lane lane, volatile uint64_t* ns) { stamp_kernel<<<1, 1, 0, lane.stream>>>(ns); }

void gate(Lane lane, const Meeting& meeting, volatile Status* status, unsigned step) {
  gate_kernel<<<1, kMaxPeers, 0, lane.stream>>>(meeting, status, step);
}

void meet_repeatedly(Lane lane, const Meeting& meeting, unsigned first, unsigned last) {
  meet_kernel<<<1, kMaxPeers, 0, lane.stream>>>(meeting, first, last);
}

void copy_rows(Lane lane, char* to, size_t to_pitch, const char* from, size_t from_pitch, int fill, size_t width,
               size_t rows) {
  if (!width || !rows) return;
  const size_t bits = size_t(to) | to_pitch | size_t(from) | from_pitch | width;
  const size_t unit = bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 1;
  const auto kernel = unit == 16 ? copy_kernel<uint4> : unit == 4 ? copy_kernel<unsigned> : copy_kernel<char>;
  const size_t most = 4 * lane.sms, down = std::min(rows, most);
  const dim3 blocks(std::min((width / unit + kThreads - 1) / kThreads, most / down), down);
  kernel<<<blocks, kThreads, 0, lane.stream>>>(to, to_pitch, from, from_pitch, fill, width, rows);
}

void transfer(Lane lane, const Transfers& transfers) {
  transfer_kernel<<<1 + std::min(lane.sms, kSendBlocks), 1024, 0, lane.stream>>>(transfers);
}

void delay(Lane lane, uint64_t ns) { delay_kernel<<<1, 1, 0, lane.stream>>>(ns); }

void hog(Lane lane, const char* lines, const unsigned* passed, unsigned step, uint64_t ns) {
  hog_kernel<<<lane.sms, 768, 0, lane.stream>>>(lines, passed, step, ns);
}

void flush_l2(Lane lane, const char* buffer, size_t bytes) {
  flush_kernel<<<4 * lane.sms, kThreads, 0, lane.stream>>>((const uint4*)buffer, bytes / 16);
}
