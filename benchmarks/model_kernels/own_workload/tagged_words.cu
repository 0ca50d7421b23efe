// Model-written, from a prompt of the search, and unedited but for the proxy fence before a refill.
// Rings of bulk copies, and sums that travel with their round's number.
#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/memory.cuh>

CUCO_DIRECTIVE(lsa, warp, fused, world, 256);
CUCO_KNOB(workers, 16, 8, 12, 16, 18);
CUCO_KNOB(stages, 2, 2, 3);
CUCO_KNOB(evict_first, 1, 0, 1);

using Channel = cuco_ray::Channel<Directive>;
constexpr int stage_bytes = 4096;
constexpr int block_threads = 32 * (workers + 1), ring_bytes = workers * stages * stage_bytes;

// Each rank's inbox is [sender][row]. A word holds the round's number above the bits of a partial sum.
struct Inboxes {
  uint64_t* of[4];
  uint64_t* mine;
};

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void barrier_init(uint32_t barrier, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ bool barrier_try(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done != 0;
}

__device__ __forceinline__ void barrier_wait(cuco_ray::Watchdog dog, const char* what, uint32_t barrier, uint32_t parity) {
  if (barrier_try(barrier, parity)) return;
  cuco_ray::spin_until(dog, what, -1, 0, 1, [&] { return uint64_t(barrier_try(barrier, parity)); });
}

__device__ __forceinline__ void bulk_load(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  if constexpr (evict_first != 0) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
  }
}

__device__ __forceinline__ void store_word(uint64_t* to, uint64_t word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

__device__ __forceinline__ uint64_t load_word(const uint64_t* from) {
  uint64_t word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
}

// Bulk says that rows start on 16 bytes and fit in a stage.
template <bool Bulk>
__global__ void __launch_bounds__(block_threads, 1)
matvec_sum(const __grid_constant__ Channel channel, const __grid_constant__ Inboxes inboxes, const float* w,
           const float* x, float* y, int rows, int cols, cuco_ray::Watchdog dog) {
  extern __shared__ __align__(128) unsigned char rings[];
  __shared__ uint64_t barriers[workers * stages + 1];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rank = channel.rank, ranks = channel.ranks;
  const bool control = warp == 0;
  const int worker = control ? 0 : warp - 1;
  const uint32_t opened = shared_address(barriers + workers * stages), full = shared_address(barriers + worker * stages);
  const unsigned char* ring = rings + worker * stages * stage_bytes;
  const int id = int(blockIdx.x) * workers + worker, ids = int(gridDim.x) * workers;
  const int first = rows * id / ids, count = rows * (id + 1) / ids - first, vectors = cols / 4;

  auto issue = [&](int i) {
    const int stage = i % stages;
    bulk_load(shared_address(ring + stage * stage_bytes), w + int64_t(first + i) * cols, 4 * cols, full + 8 * stage);
  };

  float4 xs[8] = {};
  if (control) {
    if (lane == 0) barrier_init(opened, 1);
  } else if (Bulk) {
    if (lane == 0) {
      for (int s = 0; s < stages; ++s) barrier_init(full + 8 * s, 1);
      asm volatile("fence.proxy.async;" ::: "memory");
      for (int i = 0; i < stages && i < count; ++i) issue(i);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j)
      if (lane + 32 * j < vectors) xs[j] = reinterpret_cast<const float4*>(x)[lane + 32 * j];
  }
  __syncwarp();
  auto round = channel.begin();
  const uint32_t tag = uint32_t(round.number);
  __syncthreads();

  if (control) {
    // A peer that has entered this step has also finished with its inbox of the last one.
    round.await(ncclCoopWarp(), channel.others());
    if (lane == 0) barrier_arrive(opened);
    __syncwarp();
    round.leave(ncclCoopWarp());
  } else {
    for (int base = 0; base < count; base += 32) {
      // Lane i keeps the sum of the batch's row i.
      const int batch = min(32, count - base), row = first + base + lane;
      if (lane < batch)
        for (int p = 0; p < ranks; ++p)
          if (p != rank) cuco_ray::prefetch_l2(inboxes.mine + p * rows + row);

      float kept = 0;
      for (int i = base; i < base + batch; ++i) {
        float sum = 0;
        if constexpr (Bulk) {
          const int stage = i % stages;
          barrier_wait(dog, "a row of w", full + 8 * stage, (i / stages) & 1);
          const float4* from = reinterpret_cast<const float4*>(ring + stage * stage_bytes);
          float a = 0, b = 0, c = 0, d = 0;
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            if (lane + 32 * j < vectors) {
              const float4 v = from[lane + 32 * j];
              a = fmaf(v.x, xs[j].x, a);
              b = fmaf(v.y, xs[j].y, b);
              c = fmaf(v.z, xs[j].z, c);
              d = fmaf(v.w, xs[j].w, d);
            }
          }
          sum = (a + b) + (c + d);
        } else {
          const float* from = w + int64_t(first + i) * cols;
#pragma unroll 4
          for (int col = lane; col < cols; col += 32) sum = fmaf(from[col], x[col], sum);
        }
#pragma unroll
        for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, offset);
        if (lane == i - base) kept = sum;
        if constexpr (Bulk) {
          __syncwarp();  // every lane has used the stage
          asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
          if (lane == 0 && i + stages < count) issue(i + stages);
        }
      }

      if (lane < batch) {
        barrier_wait(dog, "the peers' entry", opened, 0);
        const uint64_t own = uint64_t(tag) << 32 | __float_as_uint(kept);
#pragma unroll
        for (int p = 0; p < 4; ++p)
          if (p < ranks && p != rank) store_word(inboxes.of[p] + rank * rows + row, own);

        // The value and its tag are one word, so nothing needs to be acquired.
        uint64_t words[4] = {own, own, own, own};
        cuco_ray::spin_until(dog, "the peers' partial sums", -1, row, 1, [&] {
#pragma unroll
          for (int p = 0; p < 4; ++p)
            if (p < ranks && p != rank) words[p] = load_word(inboxes.mine + p * rows + row);
          bool arrived = true;
#pragma unroll
          for (int p = 0; p < 4; ++p) arrived = arrived && uint32_t(words[p] >> 32) == tag;
          return uint64_t(arrived);
        });
        float total = __uint_as_float(uint32_t(words[0]));
#pragma unroll
        for (int p = 1; p < 4; ++p)
          if (p < ranks) total += __uint_as_float(uint32_t(words[p]));
        y[row] = total;
      }
      __syncwarp();
    }
  }
}

struct Kernel {
  Channel channel;
  cuco_ray::Buffer<uint64_t> inbox;
  Inboxes inboxes = {};

  explicit Kernel(cuco_ray::Context& ctx)
      : channel(ctx), inbox(cuco_ray::Buffer<uint64_t>::scratch(ctx, ctx.ranks * ctx.dim("rows"))) {
    for (int p = 0; p < ctx.ranks; ++p) inboxes.of[p] = p == ctx.rank ? inbox.data : inbox.on(p);
    inboxes.mine = inbox.data;
    cudaFuncSetAttribute(matvec_sum<true>, cudaFuncAttributeMaxDynamicSharedMemorySize, ring_bytes);
  }

  void step(cuco_ray::Context& ctx) {
    const float* w = ctx.tensor("w").as<const float>();
    const float* x = ctx.tensor("x").as<const float>();
    float* y = ctx.tensor("y").as<float>();
    const int rows = int(ctx.dim("rows")), cols = int(ctx.dim("cols"));
    const bool aligned = (reinterpret_cast<uintptr_t>(w) | reinterpret_cast<uintptr_t>(x)) % 16 == 0;
    if (aligned && cols % 4 == 0 && 4 * cols <= stage_bytes)
      matvec_sum<true><<<ctx.sms, block_threads, ring_bytes, ctx.stream>>>(channel, inboxes, w, x, y, rows, cols, ctx.watchdog);
    else
      matvec_sum<false><<<ctx.sms, block_threads, 0, ctx.stream>>>(channel, inboxes, w, x, y, rows, cols, ctx.watchdog);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
