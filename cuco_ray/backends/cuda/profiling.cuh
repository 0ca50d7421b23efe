// Comes before a kernel's source in the build that `cuco-ray profile` traces, and in no build that is timed.
// Its macros reroute the waits and puts of the code that follows through probes.
#include <cuco_ray/channel_memory.cuh>

namespace cuco_ray {
namespace probing {

constexpr unsigned slots = 1 << 16, most_reported = 4096;

struct Probe {
  uint64_t start, end, bytes;
  const char* what;  // null for a put
  int block, peer;
};
struct Report {
  Probe probe;
  char what[40];
};
__device__ Probe probes[slots];
__device__ Report reports[most_reported];
__device__ unsigned reported;

// A counter would make the thread wait for memory, so the slot is a hash. A few probes overwrite others.
__device__ __forceinline__ void record(uint64_t start, const char* what, int peer, uint64_t bytes = 0) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const uint64_t key = start ^ uint64_t(block) << 40 ^ uint64_t(peer + 1) << 56;
  probes[key * 0x9E3779B97F4A7C15 >> 48] = {start, nanoseconds(), bytes, what, block, peer};
}

__global__ void gather(uint64_t since) {
  const Probe probe = probes[blockIdx.x * blockDim.x + threadIdx.x];
  if (probe.start < since) return;
  const unsigned index = atomicAdd(&reported, 1);
  if (index >= most_reported) return;
  Report report{probe};
  for (int i = 0; probe.what && i < int(sizeof report.what) - 1 && probe.what[i]; ++i)
    report.what[i] = probe.what[i] < ' ' || probe.what[i] == '"' || probe.what[i] == '\\' ? ' ' : probe.what[i];
  reports[index] = report;
}

template <class Session> struct Barrier : Session {
  using Session::Session;

#define CUCO_PROBED(call)                                                                        \
  template <class Coop, class... Rest> __device__ __forceinline__ auto call(Coop coop, Rest... rest) { \
    const Timer timer{coop.thread_rank() == 0};                                                  \
    return Session::call(coop, rest...);                                                         \
  }
  CUCO_PROBED(wait)
  CUCO_PROBED(sync)
#undef CUCO_PROBED

 private:
  struct Timer {
    bool records;
    uint64_t start = records ? nanoseconds() : 0;
    __device__ __forceinline__ ~Timer() {
      if (records) record(start, "arrival at a barrier", -1);
    }
  };
};

}  // namespace probing

template <class Load>
__device__ __forceinline__ void probed_spin_until(Watchdog dog, const char* what, int peer, int counter, uint64_t expected, Load load) {
  if (load() >= expected) return;
  const uint64_t start = nanoseconds();
  spin_until(dog, what, peer, counter, expected, load);
  probing::record(start, what, peer);
}

namespace detail {

template <class Target>
__device__ __forceinline__ void probed_copy_bytes(int lane, int lanes, Ranks peers, Target target, const void* like,
                                                  const char* from, size_t begin, size_t end) {
  // The clock is slow to read. A tiny put leaves a block's last warp idle, which then reads it while the first copies.
  const bool records = lane == (end - begin <= 1024 ? lanes - 1 : 0);
  const uint64_t start = records ? nanoseconds() : 0;
  copy_bytes(lane, lanes, peers, target, like, from, begin, end);
  const int count = __popcll(peers.bits);
  if (records) probing::record(start, nullptr, count == 1 ? *peers.begin() : -1, (end - begin) * count);
}

}  // namespace detail
}  // namespace cuco_ray

template <class Coop> using ProbedLsaBarrierSession = cuco_ray::probing::Barrier<ncclLsaBarrierSession<Coop>>;

// The probes that began at `since` or later, as a JSON list of [start, end, block, peer, bytes, what], from `since`.
CUCO_EXPORT const char* cuco_probes(uint64_t since, cudaStream_t stream) {
  namespace probing = cuco_ray::probing;
  static probing::Report reports[probing::most_reported];
  static std::string json;
  unsigned count = 0;
  cudaMemcpyToSymbolAsync(probing::reported, &count, sizeof count, 0, cudaMemcpyHostToDevice, stream);
  probing::gather<<<probing::slots / 256, 256, 0, stream>>>(since);
  if (cudaStreamSynchronize(stream) || cudaMemcpyFromSymbol(&count, probing::reported, sizeof count) ||
      cudaMemcpyFromSymbol(reports, probing::reports, sizeof reports))
    count = 0;
  json = "[";
  for (unsigned i = 0; i < count && i < probing::most_reported; ++i) {
    const auto& [probe, what] = reports[i];
    json += i ? ",[" : "[";
    for (const int64_t number : {int64_t(probe.start - since), int64_t(probe.end - since), int64_t(probe.block),
                                 int64_t(probe.peer), int64_t(probe.bytes)})
      json += std::to_string(number) + ",";
    json += "\"" + std::string(what) + "\"]";
  }
  return (json += "]").c_str();
}

#define spin_until probed_spin_until
#define copy_bytes probed_copy_bytes
#define ncclLsaBarrierSession ProbedLsaBarrierSession
#line 1 "kernel.cu"
