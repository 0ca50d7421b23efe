// Latency and bandwidth between pairs of ranks: by LSA where it reaches them all, else by host NCCL.
#include <algorithm>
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

std::string measure_link(Rank& rank, const request::MeasureLink& request) {
  const bool lsa = rank.counters->window;
  const int partner = (request.turn + rank.ranks - rank.rank) % rank.ranks;  // it may be this rank
  // A send between a registered and an unregistered buffer is undefined, so only LSA gets a window.
  Buffer target(kBytes, lsa ? rank.comm : nullptr, rank.stream), source(kBytes, nullptr, rank.stream);
  Buffer counters(kMaxPeers * sizeof(unsigned), lsa ? rank.comm : nullptr, rank.stream);
  const int pair[] = {std::min(rank.rank, partner), std::max(rank.rank, partner)};
  Meeting meeting{rank.rank > partner, partner == rank.rank ? 1 : 2, {}};
  for (int side = 0; lsa && side < meeting.peers; ++side)
    CHECK(ncclGetLsaDevicePointer(counters.window, 0, pair[side], (void**)&meeting.counters[side]));
  Regions push{1, {{.bytes = kBytes, .source = source.data, .load = true}}};
  if (lsa) CHECK(ncclGetLsaDevicePointer(target.window, kGuardBytes, partner, (void**)&push.at[0].data));
  push.at[0].bytes -= 2 * kGuardBytes;  // the copy writes guard bands too

  const auto send = [&](size_t bytes) {
    CHECK(ncclGroupStart());
    CHECK(ncclSend(source.data, bytes, ncclChar, partner, rank.comm, rank.stream));
    CHECK(ncclRecv(target.data, bytes, ncclChar, partner, rank.comm, rank.stream));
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
  return cat("{\"latency_us\":", latency / kMeetings, ",\"gb_per_s\":", kBytes / transfer / 1000, "}");
}
