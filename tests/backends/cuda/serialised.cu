// A call that is not inlined makes ptxas serialise wgmma, as the printf in NCCL's EFA transport would.
#include <cstdint>
#include <cstdio>

static_assert(NCCL_GIN_EFA_GDA_ENABLE == 0);

extern "C" __global__ void multiply(float* d, uint64_t a, uint64_t b, int turns) {
  float sum[4] = {};
  for (int turn = 0; turn < turns; ++turn) {
    asm volatile("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "l"(a), "l"(b));
    asm volatile("wgmma.commit_group.sync.aligned;");
    if (turn == 7) printf("late\n");
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;");
  for (int i = 0; i < 4; ++i) d[i] = sum[i];
}
