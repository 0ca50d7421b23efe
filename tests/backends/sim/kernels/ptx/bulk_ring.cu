// One thread loads x through a ring of two stages. The other warp scales each piece, and one of its lanes sends it to
// every rank with bulk stores. A line's comment says what the check finds without it.
#include "ptx.cuh"

constexpr int piece = 128;

__global__ void push(Step s) {
  __shared__ __align__(16) float stages[2][piece], result[piece];
  __shared__ uint64_t full[2], empty[2];
  if (threadIdx.x < 2) init(full[threadIdx.x], 1), init(empty[threadIdx.x], 32);
  s.barrier();

  for (int first = blockIdx.x * piece, turn = 0; first < s.n; first += gridDim.x * piece, ++turn) {
    const int stage = turn % 2, parity = turn / 2 % 2, bytes = 4 * min(piece, s.n - first);
    if (threadIdx.x == 32) {
      wait(empty[stage], parity ^ 1);  // race: mbarrier|bulk load
      expect(full[stage], bytes);  // hang: mbarrier at .* lacks 1 of 1 arrivals
      PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]",
          "r"(shared(stages[stage])), "l"(s.x.as<float>() + first), "r"(bytes), "r"(shared(&full[stage])));
    } else if (threadIdx.x < 32) {
      wait(full[stage], parity);  // race: bulk load|mbarrier
      PTX("cp.async.bulk.wait_group.read 0");  // race: source is free after
      __syncwarp();
      for (int i = threadIdx.x; i < piece; i += 32) result[i] = 2 * stages[stage][i] + 1;
      PTX("fence.proxy.async.shared::cta");  // race: no proxy fence
      arrive(empty[stage]);
      PTX("bar.sync 1, 32");
      for (int peer = 0; peer < s.ranks && threadIdx.x == 0; ++peer)
        PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2", "l"(s.on(peer, s.y) + s.rank * s.n + first),
            "r"(shared(result)), "r"(bytes));
      PTX("cp.async.bulk.commit_group");
    }
  }
  PTX("cp.async.bulk.wait_group.read 0");
  PTX("cp.async.bulk.wait_group 0");  // race: bulk store|exit barrier
  s.barrier();
}
CUCO_KERNEL(Launches<push>)
