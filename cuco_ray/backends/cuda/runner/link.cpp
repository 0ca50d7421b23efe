// Latency and bandwidth between ranks: by LSA where it reaches them all, else by host NCCL.
#include <nccl_device.h>

#include "rank.h"

namespace {

constexpr size_t kBytes = 64 << 20;
constexpr int kMeetings = 50;

template <class Work> float microseconds(Rank& rank, Work work) {
  cudaEvent_t start, stop;
  CHECK(cudaEventCreate(&start));
  CHECK(cudaEventCreate(&stop));
  meet_siblings();
  work();  // to warm up
  rank.align(++rank.enqueued);
  CHECK(cudaEventRecord(start, rank.stream));
  work();
  CHECK(cudaEventRecord(stop, rank.stream));
  rank.status->opened = rank.enqueued;
  CHECK(cudaStreamSynchronize(rank.stream));
  meet_siblings();
  float ms;
  CHECK(cudaEventElapsedTime(&ms, start, stop));
  CHECK(cudaEventDestroy(start));
  CHECK(cudaEventDestroy(stop));
  return 1000 * ms;
}

}  // namespace

std::string measure_link(Rank& rank, const request::MeasureLink&) {
  const bool lsa = rank.counters->window;
  const int next = (rank.rank + 1) % rank.ranks, previous = (rank.rank + rank.ranks - 1) % rank.ranks;
  // A send between a registered and an unregistered buffer is undefined, so only LSA gets a window.
  Buffer target(kBytes, lsa ? rank.comm : nullptr, rank.stream), source(kBytes, nullptr, rank.stream);
  Buffer counters(kMaxPeers * sizeof(unsigned), lsa ? rank.comm : nullptr, rank.stream);
  Meeting meeting = rank.meeting;
  for (int peer = 0; lsa && peer < meeting.peers; ++peer)
    CHECK(ncclGetLsaDevicePointer(counters.window, 0, peer, (void**)&meeting.counters[peer]));
  Regions push{1, {{.bytes = kBytes, .source = source.data, .load = true}}};
  if (lsa) CHECK(ncclGetLsaDevicePointer(target.window, kGuardBytes, next, (void**)&push.at[0].data));
  push.at[0].bytes -= 2 * kGuardBytes;  // the copy writes guard bands too

  const auto send = [&](size_t bytes) {
    CHECK(ncclGroupStart());
    CHECK(ncclSend(source.data, bytes, ncclChar, next, rank.comm, rank.stream));
    CHECK(ncclRecv(target.data, bytes, ncclChar, previous, rank.comm, rank.stream));
    CHECK(ncclGroupEnd());
  };
  unsigned met = 0;
  const float latency = microseconds(rank, [&] {
    if (lsa) meet_repeatedly(rank.lane(), meeting, met + 1, met + kMeetings);
    for (int i = 0; i < kMeetings && !lsa; ++i) send(8);
    met += kMeetings;
  });
  const float transfer = microseconds(rank, [&] { lsa ? begin_step(rank.lane(), push) : send(kBytes); });

  // No rank frees memory that a peer still writes.
  rank.status->opened = ++rank.enqueued;
  rank.align(rank.enqueued);
  CHECK(cudaStreamSynchronize(rank.stream));
  rank.status->left = rank.enqueued;
  meet_siblings();
  return cat("{\"link_latency_us\":", latency / kMeetings, ",\"link_gb_per_s\":", kBytes / transfer / 1000, "}");
}
