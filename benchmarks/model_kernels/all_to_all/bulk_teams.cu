// Model-written, from a prompt of the search, and unedited.
// A team of warps pulls each sender's row by bulk copies.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <cuco_ray/channel.cuh>
#include <cuco_ray/memory.cuh>

CUCO_DIRECTIVE(lsa, thread, fused, peer, 22528);
CUCO_KNOB(team, 192, 64, 128, 192, 224);  // threads for each sender
CUCO_KNOB(batch, 8, 4, 8, 16);
CUCO_KNOB(warm, 1, 0, 1);
using Channel = cuco_ray::Channel<Directive>;
using Ints = cuco_ray::Buffer<int>;

constexpr int max_chunk = 5632;             // ids in one bulk copy
constexpr int tile_words = max_chunk + 64;  // with room to round both ends

__device__ __forceinline__ uint32_t shared_address(const void* p) { return uint32_t(__cvta_generic_to_shared(p)); }

__device__ __forceinline__ uint32_t has_landed(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.u32 %0, 1, 0, p;\n"
      "}"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

template <int R>
__global__ void __launch_bounds__(R * team + 32, 1)
pull_ids(const __grid_constant__ Channel channel, Ints ids, cuco_ray::Watchdog dog, int* __restrict__ routed, int n,
         int chunk) {
  extern __shared__ __align__(128) unsigned char tile_bytes[];
  __shared__ uint64_t landed[R];
  const int rank = channel.rank;
  const int sender = int(threadIdx.x) / team, t = int(threadIdx.x) % team;  // sender == R is the closing warp
  const bool leads = sender < R && t == 0;
  const int whole = (R * n) & ~3;  // bulk copies must stop here

  if (warm && sender < R && sender != rank && t == 32) {
    const int at = int(blockIdx.x) * chunk, from = sender * n + at;
    const int low = from & ~3, high = min((from + min(chunk, n - at) + 3) & ~3, whole);
    if (high > low) cuco_ray::prefetch_l2(ids.data + low, 4 * (high - low));
  }
  auto round = channel.begin();

  const int* source = ids.data;
  if (leads) {
    if (sender != rank) source = ids.on(sender);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(shared_address(&landed[sender])) : "memory");
  }

  uint32_t parity = 0;
  for (int at = int(blockIdx.x) * chunk; at < n; at += int(gridDim.x) * chunk, parity ^= 1) {
    __syncthreads();  // the barriers are set up, and the last tiles have been read
    if (sender == R) {
#pragma unroll 1
      for (int p = 0; p < R; ++p) {
        const uint32_t barrier = shared_address(&landed[p]);
        cuco_ray::spin_until(dog, "all rows", p, 0, 1, [&]() -> uint64_t { return has_landed(barrier, parity); });
      }
    } else {
      int* tile = reinterpret_cast<int*>(tile_bytes) + sender * tile_words;
      const uint32_t barrier = shared_address(&landed[sender]);
      const int count = min(chunk, n - at), from = rank * n + at, low = from & ~31;
      if (leads) {
        const int high = min((from + count + 3) & ~3, whole);
        const uint32_t bytes = 4 * (high - low);
        if (sender != rank) round.await(ncclCoopThread(), sender);
        for (int i = max(high, from); i < from + count; ++i) tile[i - low] = source[i];  // the tensor's ragged end
        asm volatile("fence.proxy.async;" : : : "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
        if (bytes > 0)
          asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                       :
                       : "r"(shared_address(tile)), "l"(source + low), "r"(bytes), "r"(barrier)
                       : "memory");
      }
      __syncwarp();
      cuco_ray::spin_until(dog, "row", sender, 1, 1, [&]() -> uint64_t { return has_landed(barrier, parity); });

      // Shared memory absorbs the difference in alignment: each warp stores one whole line.
      const int* values = tile + (from - low);
      int* to = routed + sender * n + at;
      const uint32_t offset = 1000u * uint32_t(rank);
      for (int j = t - (sender * n + at) % 32; j < count; j += team * batch) {
        uint32_t v[batch];
#pragma unroll
        for (int u = 0; u < batch; ++u) {
          const int i = j + u * team;
          v[u] = i >= 0 && i < count ? uint32_t(values[i]) : 0u;
        }
#pragma unroll
        for (int u = 0; u < batch; ++u) {
          const int i = j + u * team;
          if (i >= 0 && i < count) to[i] = int(v[u] + offset);
        }
      }
    }
  }
  // This warp has seen every copy of the block complete, so nothing here reads a peer any more.
  if (sender == R) round.done_reading(ncclCoopWarp());
}

struct Kernel {
  Channel channel;
  Ints ids;

  explicit Kernel(cuco_ray::Context& ctx) : channel(ctx), ids(ctx, "ids") {
    if (ctx.ranks != 2 && ctx.ranks != 4) throw std::runtime_error("this kernel takes 2 or 4 ranks");
    cudaFuncSetAttribute(pull_ids<4>, cudaFuncAttributeMaxDynamicSharedMemorySize, 4 * tile_words * 4);
    cudaFuncSetAttribute(pull_ids<2>, cudaFuncAttributeMaxDynamicSharedMemorySize, 2 * tile_words * 4);
  }

  void step(cuco_ray::Context& ctx) {
    const int n = int(ctx.dim("n"));
    const int chunk = std::min<int>(max_chunk, (n + ctx.sms - 1) / ctx.sms);
    const int blocks = std::min<int>(ctx.sms, (n + chunk - 1) / chunk);
    int* routed = ctx.tensor("routed").as<int>();
    if (ctx.ranks == 4) {
      pull_ids<4><<<blocks, 4 * team + 32, 4 * tile_words * 4, ctx.stream>>>(channel, ids, ctx.watchdog, routed, n, chunk);
    } else {
      pull_ids<2><<<blocks, 2 * team + 32, 2 * tile_words * 4, ctx.stream>>>(channel, ids, ctx.watchdog, routed, n, chunk);
    }
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
