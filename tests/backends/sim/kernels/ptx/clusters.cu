// Blocks of a cluster exchange values through each other's shared memory.
#include <cooperative_groups.h>

#include "ptx.cuh"

__device__ unsigned in_block(unsigned address, unsigned rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__global__ void __cluster_dims__(2) exchange(Step s) {
  __shared__ __align__(16) float own[64], sent[64], both[64];
  __shared__ uint64_t landed;
  const auto cluster = cooperative_groups::this_cluster();
  const unsigned other = cluster.block_rank() ^ 1, t = threadIdx.x;
  own[t] = blockIdx.x;
  if (t == 0) init(landed, 1);
  cluster.sync();  // race: not ordered|has not started|no mbarrier.init

  const float theirs = cluster.map_shared_rank(own, other)[63 - t];
  if (t == 0) expect(landed, sizeof sent + sizeof both);
  PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2]", "r"(in_block(shared(sent + t), other)),
      "f"(float(t + blockIdx.x)), "r"(in_block(shared(&landed), other)));
  if (t == 0 && other)
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 256, [%2], %3",
        "r"(shared(both)), "l"(s.x.data), "r"(shared(&landed)), "h"(uint16_t(3)));
  wait(landed, 0);
  assert(theirs == (blockIdx.x ^ 1) && sent[t] == t + (blockIdx.x ^ 1) && both[t] == s.x.as<float>()[t]);
  PTX("barrier.cluster.arrive; barrier.cluster.wait");
}
using Kernel = Before<exchange, 4>;
CUCO_KERNEL(Kernel)
