#include <cuco_ray/kernel.cuh>

// EVOLVE-BLOCK-START
#include <cuco_ray/channel.cuh>
#include <cuco_ray/channel_mailbox.cuh>
#include <cuco_ray/loops.cuh>
#include <cuco_ray/memory.cuh>
#include <algorithm>
#include <cstdint>
#include <stdexcept>

CUCO_DIRECTIVE(lsa, thread, fused, world, 16);
CUCO_KNOB(weight_lag, 5, 2, 3, 4, 5, 7, 10, 16);  // pieces by which the weights follow the state
CUCO_KNOB(draw_items, 1, 0, 1);                   // blocks draw the state's items from a counter
CUCO_KNOB(state_load_first, 1, 0, 1);             // loads of the state leave L2 first
CUCO_KNOB(state_store_first, 0, 0, 1);            // stores of the state leave L2 first
CUCO_KNOB(weight_load_first, 1, 0, 1);            // loads of the weights leave L2 first

namespace mamba {

using bf16 = __nv_bfloat16;
using Channel = cuco_ray::Channel<Directive>;
using QuadBox = cuco_ray::Mailbox<uint2>;
using FloatBox = cuco_ray::Mailbox<float>;

// Warps 0 to 11 multiply, and 0 to 16 run the all-reduce.
constexpr int kStateWarp = 12;     // 12 to 19 update the state
constexpr int kStateFeeder = 20;   // loads the state
constexpr int kWeightFeeder = 21;  // loads the weights
constexpr int kActFeeder = 22;     // loads the activations, once they are published
constexpr int kGateWarp = 23;      // 23 to 25, one for each slot of the state, gate and publish
constexpr int kNormWarp = 26;      // 26 and 27 exchange the squares
constexpr int kSumWarps = 17;
constexpr int kThreads = 896;
constexpr unsigned kAll = 0xffffffffu;

constexpr int kBatch = 48;   // at most
constexpr int kHeads = 32;   // of a rank, at most
constexpr int kPieces = 16;  // of 128 channels, at most
constexpr int kTiles = 11;   // tiles of 16 output columns in a chunk, at most
constexpr int kPitch = 184;  // of the finished tile, in elements

constexpr int kActBytes = kBatch * 128;  // 64 of k for every batch row
constexpr int kActPlace = kTiles * 16 * 128;
constexpr int kStages = 4;  // of the product's ring
constexpr int kStageBytes = kActPlace + kActBytes;
constexpr int kSlots = 3;  // of the state's ring
constexpr int kSlotBytes = 32768;
// The small inputs of an item.
constexpr int kSideX = 0, kSideZ = 256, kSideNorm = 512, kSideB = 768, kSideC = 1024, kSideBytes = 1280;

// Places in shared memory. The finished tile reuses the state's ring.
constexpr int kStateAt = kStages * kStageBytes;
constexpr int kSideAt = kStateAt + kSlots * kSlotBytes;
constexpr int kSumAt = kSideAt + kSlots * kSideBytes;
constexpr int kTableAt = kSumAt + kSlots * 512;
constexpr int kSkipAt = kTableAt + kBatch * kHeads * 8;
constexpr int kScaleAt = kSkipAt + kHeads * 4;
constexpr int kItemAt = kScaleAt + kBatch * 4;
constexpr int kFullAt = kItemAt + 16;                       // an item has arrived
constexpr int kSummedAt = kFullAt + 8 * kSlots;             // it has been updated
constexpr int kEmptyAt = kSummedAt + 8 * kSlots;            // its slot is free
constexpr int kStageFullAt = kEmptyAt + 8 * kSlots;         // a slice has arrived
constexpr int kStageEmptyAt = kStageFullAt + 8 * kStages;   // it has been multiplied
constexpr int kPassedAt = kStageEmptyAt + 8 * kStages;      // a piece's weights may be loaded
constexpr int kScaledAt = kPassedAt + 8 * kPieces;          // the scales are known
constexpr int kSharedBytes = kScaledAt + 8 + 1024;
static_assert(kSharedBytes <= 227 * 1024);
static_assert(kStageBytes % 1024 == 0 && kActPlace % 1024 == 0 && kFullAt % 8 == 0);
static_assert(kBatch * kPitch * 2 <= kSlotBytes);
static_assert(kBatch * kTiles <= kSumWarps * 32);
static_assert(kBatch * kHeads <= 3 * 512);

struct Shape {
  int heads, head_dim, d_state, inner, hidden;  // heads and inner are this rank's
  int tiles, blocks, chunks, slices, pieces, packed_rows;
  int head_factor;  // (channel / 4 * head_factor) >> 20 is the channel's head
};

struct Params {
  Shape shape;
  int batch;
  bf16* state;
  const bf16* x;
  const bf16* z;
  const unsigned short* dt;
  const bf16* b;
  const bf16* c;
  const float* a_log;
  const float* skip;
  const bf16* norm_weight;
  const unsigned char* weights;  // [chunks, slices, packed_rows, 128 bytes], swizzled
  unsigned char* acts;           // [slices, kBatch, 128 bytes], swizzled
  float* squares;                // [kBatch, kPieces]
  unsigned long long* done;      // [kPieces]; each gains kBatch in a step
  unsigned* tickets;             // two counters, 32 words apart, which steps use in turn
  bf16* out;
};

__device__ __forceinline__ float low_of(uint32_t word) { return __uint_as_float(word << 16); }
__device__ __forceinline__ float high_of(uint32_t word) { return __uint_as_float(word & 0xffff0000u); }
__device__ __forceinline__ uint32_t pack2(float low, float high) { return cuco_ray::pack_pair<bf16>(low, high); }
__device__ __forceinline__ int least(int a, int b) { return a < b ? a : b; }

__device__ __forceinline__ void widen8(const uint4& v, float (&f)[8]) {
  f[0] = low_of(v.x);
  f[1] = high_of(v.x);
  f[2] = low_of(v.y);
  f[3] = high_of(v.y);
  f[4] = low_of(v.z);
  f[5] = high_of(v.z);
  f[6] = low_of(v.w);
  f[7] = high_of(v.w);
}

__device__ __forceinline__ float gate_of(float z) { return __fdividef(z, __expf(-z) + 1.0f); }

__device__ __forceinline__ void bar_init(uint32_t bar, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
__device__ __forceinline__ void bar_arrive(uint32_t bar) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory");
}
__device__ __forceinline__ void bar_expect(uint32_t bar, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
__device__ __forceinline__ uint32_t bar_try(uint32_t bar, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
      "selp.u32 %0, 1, 0, p;\n"
      "}\n"
      : "=r"(done)
      : "r"(bar), "r"(parity)
      : "memory");
  return done;
}
__device__ __forceinline__ void bar_wait(const cuco_ray::Watchdog& dog, uint32_t bar, uint32_t parity) {
  if (bar_try(bar, parity)) return;
  cuco_ray::spin_until(dog, "ring", -1, 0, 1, [=]() -> uint64_t { return bar_try(bar, parity); });
}
// Waits until the place that this turn of a ring takes has been given back.
template <int Places>
__device__ __forceinline__ void wait_for_place(const cuco_ray::Watchdog& dog, uint32_t bars, uint32_t turn) {
  if (turn >= uint32_t(Places)) bar_wait(dog, bars + 8 * (turn % Places), (turn / Places - 1u) & 1u);
}

__device__ __forceinline__ void proxy_fence() { asm volatile("fence.proxy.async;" ::: "memory"); }

// The kSumWarps warps of the all-reduce.
__device__ __forceinline__ void summers_sync() {
  __syncwarp();
  asm volatile("bar.sync 1, 544;" ::: "memory");
}

__device__ __forceinline__ uint64_t load_acquire(const unsigned long long* from) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
__device__ __forceinline__ void add_release(unsigned long long* to, uint64_t value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
__device__ __forceinline__ void wait_for_piece(const cuco_ray::Watchdog& dog, const unsigned long long* counter,
                                               uint64_t target) {
  cuco_ray::spin_until(dog, "activations", -1, 0, target, [=]() -> uint64_t { return load_acquire(counter); });
}

template <bool LeavesFirst>
__device__ __forceinline__ void bulk_load(uint32_t to, const void* from, uint32_t bytes, uint32_t bar) {
  if constexpr (LeavesFirst) {
    uint64_t policy;
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        ::"r"(to), "l"(from), "r"(bytes), "r"(bar), "l"(policy)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(bar)
                 : "memory");
  }
}

// Rows of 128 bytes along k, with the 128-byte swizzle.
__device__ __forceinline__ uint64_t describe(uint32_t address) {
  return uint64_t((address & 0x3FFFFu) >> 4) | (uint64_t(1) << 16) | (uint64_t(64) << 32) | (uint64_t(1) << 62);
}

// d[64, 48] += a[64, 64] * b[48, 64]^T, complete on return.
__device__ __forceinline__ void multiply_slice(float (&d)[24], uint64_t a, uint64_t b) {
  const uint64_t a1 = a + 2, a2 = a + 4, a3 = a + 6, b1 = b + 2, b2 = b + 4, b3 = b + 6;
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.b32 p, %32, 0;\n"
      "wgmma.fence.sync.aligned;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "%24, %25, p, 1, 1, 0, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "%26, %27, p, 1, 1, 0, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "%28, %29, p, 1, 1, 0, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "%30, %31, p, 1, 1, 0, 0;\n"
      "wgmma.commit_group.sync.aligned;\n"
      "wgmma.wait_group.sync.aligned 0;\n"
      "}\n"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23])
      : "l"(a), "l"(b), "l"(a1), "l"(b1), "l"(a2), "l"(b2), "l"(a3), "l"(b3), "r"(1)
      : "memory");
}

// Starts the loads of an item: one piece, of up to 128 channels, of one batch row. Returns the piece.
__device__ __forceinline__ int load_item(const Params& p, unsigned char* smem, uint32_t base, uint32_t slot, int item) {
  const int piece = int(unsigned(item) / unsigned(p.batch)), row = item - piece * p.batch;
  const int first = piece * 128, d_state = p.shape.d_state;
  const uint32_t channels = uint32_t(least(128, p.shape.inner - first));
  const uint32_t line = 2u * channels, states = 2u * uint32_t(d_state), bytes = channels * states;
  const int at = row * p.shape.inner + first;
  const uint32_t bar = base + kFullAt + 8 * slot, side = base + kSideAt + slot * kSideBytes;
  reinterpret_cast<int*>(smem + kItemAt)[slot] = (piece << 8) | row;
  bar_expect(bar, bytes + 3u * line + 2u * states);
  bulk_load<(state_load_first != 0)>(base + kStateAt + slot * kSlotBytes, p.state + int64_t(at) * d_state, bytes, bar);
  bulk_load<false>(side + kSideX, p.x + at, line, bar);
  bulk_load<false>(side + kSideZ, p.z + at, line, bar);
  bulk_load<false>(side + kSideNorm, p.norm_weight + first, line, bar);
  bulk_load<false>(side + kSideB, p.b + row * d_state, states, bar);
  bulk_load<false>(side + kSideC, p.c + row * d_state, states, bar);
  return piece;
}

// One thread. The first `turn` items are under way already.
__device__ __forceinline__ void feed_state(const Params& p, const cuco_ray::Watchdog& dog, unsigned char* smem,
                                           uint32_t base, uint32_t turn, uint64_t number) {
  const int blocks = p.shape.blocks, pieces = p.shape.pieces, total = p.batch * pieces;
  const int side = int(number & 1);
  if (draw_items != 0 && blockIdx.x == 0) p.tickets[32 * (side ^ 1)] = 0u;  // for the next step
  int opened = 0;
  if (turn == uint32_t(kSlots)) {
#pragma unroll 1
    for (;; ++turn) {
      int item = int(blockIdx.x) + int(turn) * blocks;
      if (draw_items != 0) item = kSlots * blocks + int(atomicAdd(p.tickets + 32 * side, 1u));
      if (item >= total) break;
      wait_for_place<kSlots>(dog, base + kEmptyAt, turn);
      const int piece = load_item(p, smem, base, turn % kSlots, item);
#pragma unroll 1
      for (; opened + weight_lag <= piece; ++opened) bar_arrive(base + kPassedAt + 8 * opened);
    }
  }
#pragma unroll 1
  for (; opened < pieces; ++opened) bar_arrive(base + kPassedAt + 8 * opened);
  // Every slot gets a last, empty item.
#pragma unroll 1
  for (int j = 0; j < kSlots; ++j, ++turn) {
    wait_for_place<kSlots>(dog, base + kEmptyAt, turn);
    const uint32_t slot = turn % kSlots;
    reinterpret_cast<int*>(smem + kItemAt)[slot] = -1;
    bar_arrive(base + kFullAt + 8 * slot);
  }
}

// 256 threads. Half a warp takes eight channels of each item.
__device__ __forceinline__ void update_state(const Params& p, const cuco_ray::Watchdog& dog, unsigned char* smem,
                                             uint32_t base, int thread) {
  const int part = thread & 15, group = thread >> 4;
  const int inner = p.shape.inner, d_state = p.shape.d_state;
  uint32_t slot = 0, parity = 0;
#pragma unroll 1
  for (;;) {
    bar_wait(dog, base + kFullAt + 8 * slot, parity);
    const int code = reinterpret_cast<const int*>(smem + kItemAt)[slot];
    if (code < 0) break;
    const int row = code & 255, first = (code >> 8) * 128 + 8 * group;
    float dots[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) dots[j] = 0.0f;

    if (first < inner && 8 * part < d_state) {
      const unsigned char* side = smem + kSideAt + slot * kSideBytes;
      const bf16* from =
          reinterpret_cast<const bf16*>(smem + kStateAt + slot * kSlotBytes) + (8 * group * d_state + 8 * part);
      bf16* to = p.state + ((row * inner + first) * d_state + 8 * part);
      const uint4 b_words = reinterpret_cast<const uint4*>(side + kSideB)[part];
      const uint4 c_words = reinterpret_cast<const uint4*>(side + kSideC)[part];
      float bv[8], cv[8];
      widen8(b_words, bv);
      widen8(c_words, cv);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        uint4 old[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) old[j] = *reinterpret_cast<const uint4*>(from + (4 * h + j) * d_state);
        const int head = (((first >> 2) + h) * p.shape.head_factor) >> 20;
        const float2 entry = reinterpret_cast<const float2*>(smem + kTableAt)[row * p.shape.heads + head];
        const uint2 x = reinterpret_cast<const uint2*>(side + kSideX)[2 * group + h];
        const float delta = entry.x, decay = entry.y;
        const float dtx[4] = {delta * low_of(x.x), delta * high_of(x.x), delta * low_of(x.y), delta * high_of(x.y)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float u[8];
          widen8(old[j], u);
          float dot = 0.0f;
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            u[e] = fmaf(u[e], decay, dtx[j] * bv[e]);
            dot = fmaf(u[e], cv[e], dot);
          }
          dots[4 * h + j] = dot;
          const uint4 updated = make_uint4(pack2(u[0], u[1]), pack2(u[2], u[3]), pack2(u[4], u[5]), pack2(u[6], u[7]));
          uint4* place = reinterpret_cast<uint4*>(to + (4 * h + j) * d_state);
          if (state_store_first != 0) {
            cuco_ray::store_vector(place, updated, cuco_ray::CachePolicy::streaming);
          } else {
            *place = updated;
          }
        }
      }
    }
    __syncwarp();

    // Eight sums over 16 lanes. Lane `part` ends with that of channel part / 2.
    const bool up8 = (part & 8) != 0, up4 = (part & 4) != 0, up2 = (part & 2) != 0;
    float four[4], two[2];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float lo = dots[j], hi = dots[j + 4];
      four[j] = (up8 ? hi : lo) + __shfl_xor_sync(kAll, up8 ? lo : hi, 8);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float lo = four[j], hi = four[j + 2];
      two[j] = (up4 ? hi : lo) + __shfl_xor_sync(kAll, up4 ? lo : hi, 4);
    }
    const float lower = two[0], upper = two[1];
    float total = (up2 ? upper : lower) + __shfl_xor_sync(kAll, up2 ? lower : upper, 2);
    total += __shfl_xor_sync(kAll, total, 1);
    if ((part & 1) == 0) reinterpret_cast<float*>(smem + kSumAt)[slot * 128 + 8 * group + (part >> 1)] = total;
    __syncwarp();
    if ((thread & 31) == 0) bar_arrive(base + kSummedAt + 8 * slot);

    if (++slot == uint32_t(kSlots)) {
      slot = 0;
      parity ^= 1u;
    }
  }
}

// One warp gates the items of one slot, and publishes them. The norm's scale is applied after the projection.
__device__ __forceinline__ void gate_items(const Params& p, const cuco_ray::Watchdog& dog, unsigned char* smem,
                                           uint32_t base, int slot, int lane) {
  const unsigned char* side = smem + kSideAt + slot * kSideBytes;
#pragma unroll 1
  for (uint32_t parity = 0;; parity ^= 1u) {
    bar_wait(dog, base + kFullAt + 8 * slot, parity);
    const int code = reinterpret_cast<const int*>(smem + kItemAt)[slot];
    if (code < 0) break;
    const int row = code & 255, piece = code >> 8, quad = piece * 32 + lane;
    const bool mine = 4 * quad < p.shape.inner;
    uint2 x = make_uint2(0, 0), z = make_uint2(0, 0), norm = make_uint2(0, 0);
    float skip = 0.0f;
    if (mine) {
      x = reinterpret_cast<const uint2*>(side + kSideX)[lane];
      z = reinterpret_cast<const uint2*>(side + kSideZ)[lane];
      norm = reinterpret_cast<const uint2*>(side + kSideNorm)[lane];
      skip = reinterpret_cast<const float*>(smem + kSkipAt)[(quad * p.shape.head_factor) >> 20];
    }
    const float g0 = gate_of(low_of(z.x)), g1 = gate_of(high_of(z.x));
    const float g2 = gate_of(low_of(z.y)), g3 = gate_of(high_of(z.y));

    bar_wait(dog, base + kSummedAt + 8 * slot, parity);
    const float4 sums = reinterpret_cast<const float4*>(smem + kSumAt)[slot * 32 + lane];
    const float v0 = fmaf(skip, low_of(x.x), sums.x) * g0;
    const float v1 = fmaf(skip, high_of(x.x), sums.y) * g1;
    const float v2 = fmaf(skip, low_of(x.y), sums.z) * g2;
    const float v3 = fmaf(skip, high_of(x.y), sums.w) * g3;
    const uint2 act = make_uint2(pack2(v0 * low_of(norm.x), v1 * high_of(norm.x)),
                                 pack2(v2 * low_of(norm.y), v3 * high_of(norm.y)));
    float squares = 0.0f;
    if (mine) {
      const int part = lane & 15;
      const int offset = (quad >> 4) * kActBytes + row * 128 + (((part >> 1) ^ (row & 7)) << 4) + (part & 1) * 8;
      *reinterpret_cast<uint2*>(p.acts + offset) = act;
      squares = (v0 * v0 + v1 * v1) + (v2 * v2 + v3 * v3);
    }
    __syncwarp();
    if (lane == 0) bar_arrive(base + kEmptyAt + 8 * slot);

#pragma unroll
    for (int d = 16; d > 0; d >>= 1) squares += __shfl_xor_sync(kAll, squares, d);
    if (lane == 0) p.squares[row * kPieces + piece] = squares;
    proxy_fence();
    __syncwarp();
    // Row 0 also counts for the rows that this step does not have.
    if (lane == 0) add_release(p.done + piece, uint64_t(row == 0 ? kBatch + 1 - p.batch : 1));
    __syncwarp();
  }
}

// One thread.
__device__ __forceinline__ void feed_weights(const Params& p, const cuco_ray::Watchdog& dog, uint32_t base) {
  const int slices = p.shape.slices, chunks = p.shape.chunks;
  const int64_t stride = int64_t(p.shape.packed_rows) * 128;
  uint32_t turn = 0;
#pragma unroll 1
  for (int chunk = blockIdx.x; chunk < chunks; chunk += p.shape.blocks) {
    const int rows = 16 * ((chunk + 1) * p.shape.tiles / chunks - chunk * p.shape.tiles / chunks);
    const uint32_t bytes = uint32_t(rows < 64 ? 64 : rows) * 128u;
    const unsigned char* weights = p.weights + int64_t(chunk) * slices * stride;
#pragma unroll 1
    for (int k = 0; k < slices; ++k, ++turn) {
      if ((k & 1) == 0) bar_wait(dog, base + kPassedAt + 8 * (k >> 1), 0);
      wait_for_place<kStages>(dog, base + kStageEmptyAt, turn);
      const uint32_t stage = turn % kStages, bar = base + kStageFullAt + 8 * stage;
      bar_expect(bar, bytes);
      bulk_load<(weight_load_first != 0)>(base + stage * kStageBytes, weights + k * stride, bytes, bar);
    }
  }
}

// One warp. Its lanes look at all the pieces' counters at once.
__device__ __forceinline__ void feed_acts(const Params& p, const cuco_ray::Watchdog& dog, uint32_t base, int lane,
                                          uint64_t target) {
  uint32_t turn = 0;
  int known = 0;  // pieces that are known to be published
#pragma unroll 1
  for (int chunk = blockIdx.x; chunk < p.shape.chunks; chunk += p.shape.blocks) {
#pragma unroll 1
    for (int k = 0; k < p.shape.slices; ++k, ++turn) {
      const int piece = k >> 1;
      if (piece >= known) {
        uint64_t seen = 0;
        if (lane >= piece && lane < p.shape.pieces) seen = load_acquire(p.done + lane);
        const unsigned there = __ballot_sync(kAll, seen >= target) >> piece;
        int count = __ffs(int(~there)) - 1;
        if (count == 0) {
          if (lane == 0) wait_for_piece(dog, p.done + piece, target);
          count = 1;
        }
        known = piece + count;
        __syncwarp();
        proxy_fence();
      }
      if (lane == 0) {
        wait_for_place<kStages>(dog, base + kStageEmptyAt, turn);
        const uint32_t stage = turn % kStages, bar = base + kStageFullAt + 8 * stage;
        bar_expect(bar, kActBytes);
        bulk_load<false>(base + stage * kStageBytes + kActPlace, p.acts + k * kActBytes, kActBytes, bar);
      }
      __syncwarp();
    }
  }
}

__global__ void repack_weights(Shape s, const bf16* w, uint4* packed) {
  const int64_t count = int64_t(s.chunks) * s.slices * s.packed_rows * 8;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += int64_t(gridDim.x) * blockDim.x) {
    const int place = int(i & 7);
    const int line = int(i >> 3);
    const int r = line % s.packed_rows;
    const int slice = (line / s.packed_rows) % s.slices;
    const int chunk = line / s.packed_rows / s.slices;
    const int tile0 = chunk * s.tiles / s.chunks;
    const int rows = ((chunk + 1) * s.tiles / s.chunks - tile0) * 16;
    const int k = slice * 64 + (place ^ (r & 7)) * 8;
    uint4 value = make_uint4(0, 0, 0, 0);
    if (r < rows && k < s.inner) value = *reinterpret_cast<const uint4*>(w + int64_t(tile0 * 16 + r) * s.inner + k);
    packed[i] = value;
  }
}

__global__ void __launch_bounds__(kThreads, 1)
decode_step(const __grid_constant__ Params p, const __grid_constant__ Channel channel,
            const __grid_constant__ FloatBox squares_box, const __grid_constant__ QuadBox partial_box,
            const __grid_constant__ QuadBox result_box, const __grid_constant__ cuco_ray::Watchdog dog) {
  extern __shared__ __align__(16) unsigned char shared_raw[];
  const uint32_t raw_address = uint32_t(__cvta_generic_to_shared(shared_raw));
  const uint32_t padding = (1024u - (raw_address & 1023u)) & 1023u;
  unsigned char* const smem = shared_raw + padding;
  const uint32_t base = raw_address + padding;
  float* const s_scale = reinterpret_cast<float*>(smem + kScaleAt);
  bf16* const s_tile = reinterpret_cast<bf16*>(smem + kStateAt);

  const int tid = threadIdx.x, lane = tid & 31, block = blockIdx.x;
  const int warp = __shfl_sync(kAll, tid >> 5, 0);
  const int batch = p.batch, blocks = p.shape.blocks;

  // The small inputs go first, ahead of the stream of the state.
  const int entries = tid < 512 ? batch * p.shape.heads : 0;
  unsigned short raw_dt[3];
  float a_log[3];
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    const int i = tid + 512 * j;
    raw_dt[j] = 0;
    a_log[j] = 0.0f;
    if (i < entries) {
      raw_dt[j] = p.dt[i];
      a_log[j] = p.a_log[unsigned(i) % unsigned(p.shape.heads)];
    }
  }
  float skip = 0.0f;
  if (tid < p.shape.heads) skip = p.skip[tid];

  uint32_t started = 0;  // the state's feeder counts its first items
  if (tid == kStateFeeder * 32) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      bar_init(base + kFullAt + 8 * s, 1);
      bar_init(base + kSummedAt + 8 * s, 8);
      bar_init(base + kEmptyAt + 8 * s, 1);
    }
    proxy_fence();
    const int total = batch * p.shape.pieces;
#pragma unroll 1
    for (int item = block; started < uint32_t(kSlots) && item < total; ++started, item += blocks)
      load_item(p, smem, base, started, item);
  }
  if (tid == kWeightFeeder * 32) {
#pragma unroll
    for (int s = 0; s < kStages; ++s) {
      bar_init(base + kStageFullAt + 8 * s, 2);
      bar_init(base + kStageEmptyAt + 8 * s, 12);
    }
#pragma unroll 1
    for (int s = 0; s < kPieces; ++s) bar_init(base + kPassedAt + 8 * s, 1);
    bar_init(base + kScaledAt, 64);
    proxy_fence();
  }
  __syncwarp();
  auto round = channel.begin();

  // The step and the decay of every batch row and head.
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    const int i = tid + 512 * j;
    if (i < entries) {
      const float raw = low_of(uint32_t(raw_dt[j]));
      const float delta = raw > 20.0f ? raw : log1pf(expf(raw));
      reinterpret_cast<float2*>(smem + kTableAt)[i] = make_float2(delta, expf(-expf(a_log[j]) * delta));
    }
  }
  if (tid < kHeads) reinterpret_cast<float*>(smem + kSkipAt)[tid] = skip;
  __syncthreads();

  if (warp >= kStateWarp && warp < kStateFeeder) {
    update_state(p, dog, smem, base, tid - kStateWarp * 32);
  } else if (warp == kStateFeeder) {
    const uint64_t number = round.number;
    if (lane == 0) feed_state(p, dog, smem, base, started, number);
  } else if (warp == kWeightFeeder) {
    if (lane == 0) feed_weights(p, dog, base);
  } else if (warp == kActFeeder) {
    const uint64_t number = round.number;
    feed_acts(p, dog, base, lane, number * uint64_t(kBatch));
  } else if (warp >= kGateWarp && warp < kNormWarp) {
    gate_items(p, dog, smem, base, warp - kGateWarp, lane);
  }
  __syncwarp();

  if (warp < kSumWarps || warp >= kNormWarp) QuadBox::await(round, ncclCoopWarp(), channel.others());
  if (warp == kNormWarp + 1) round.leave(ncclCoopWarp());

  // The projection and its all-reduce. A chunk is up to 176 output columns, and the timed size has one for each block.
  // One spare thread goes through the all-reduce at once, with zeros, so that its code and pages are warm at the end.
  if (warp < kSumWarps || warp == kNormWarp) {
    const bool real = warp < kSumWarps;
    const int slices = p.shape.slices, chunks = p.shape.chunks;
    uint32_t turn = 0;
#pragma unroll 1
    for (int chunk = block; chunk < chunks; chunk += blocks) {
      const int tile0 = chunk * p.shape.tiles / chunks;
      const int tiles = (chunk + 1) * p.shape.tiles / chunks - tile0;
      const int row = tid / tiles, tile = tid - row * tiles;

      if (warp < 12) {
        // A warpgroup that would pass the end moves back, so that it reads only what was loaded.
        const int rows = 16 * tiles;
        const int loaded = rows < 64 ? 64 : rows;
        const int wanted = (warp >> 2) * 64;
        const int start = least(wanted, loaded - 64);
        float acc[24];
#pragma unroll
        for (int i = 0; i < 24; ++i) acc[i] = 0.0f;
#pragma unroll 1
        for (int k = 0; k < slices; ++k, ++turn) {
          const uint32_t stage = turn % kStages;
          const uint32_t operands = base + stage * kStageBytes;
          bar_wait(dog, base + kStageFullAt + 8 * stage, (turn / kStages) & 1u);
          __syncwarp();
          multiply_slice(acc, describe(operands + uint32_t(start) * 128u), describe(operands + kActPlace));
          __syncwarp();
          if (lane == 0) bar_arrive(base + kStageEmptyAt + 8 * stage);
        }
        // Every item has been published by now, so the state's ring is free.
        const int first = start + (warp & 3) * 16;
        if (first >= wanted && first < rows) {
          bf16* to = s_tile + 2 * (lane & 3) * kPitch + first + (lane >> 2);
#pragma unroll
          for (int j = 0; j < 6; ++j) {
            to[(8 * j) * kPitch] = __float2bfloat16(acc[4 * j]);
            to[(8 * j + 1) * kPitch] = __float2bfloat16(acc[4 * j + 1]);
            to[(8 * j) * kPitch + 8] = __float2bfloat16(acc[4 * j + 2]);
            to[(8 * j + 1) * kPitch + 8] = __float2bfloat16(acc[4 * j + 3]);
          }
        }
      }
      if (real) summers_sync();

      // A thread has 16 columns of one batch row, and each rank owns four of them.
      if (real ? row < batch : lane == 0) {
        const size_t index = size_t(real ? tile0 * kBatch + tid : p.shape.tiles * kBatch + block);
        const int rank = channel.rank;
        uint2 quads[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) quads[i] = make_uint2(0, 0);
        if (real) {
          const uint2* from = reinterpret_cast<const uint2*>(s_tile + row * kPitch + 16 * tile);
#pragma unroll
          for (int i = 0; i < 4; ++i) quads[i] = from[(rank + i) & 3];
        }
#pragma unroll
        for (int i = 1; i < 4; ++i) partial_box.send(round, cuco_ray::Ranks((rank + i) & 3), index, quads[i]);

        float t0 = 0.0f, t1 = 0.0f, t2 = 0.0f, t3 = 0.0f;
        partial_box.receive_each(round, channel.all(), index, quads[0], [&](int, uint2 value) {
          t0 += low_of(value.x);
          t1 += high_of(value.x);
          t2 += low_of(value.y);
          t3 += high_of(value.y);
        });
        float scale = 0.0f;
        if (real) {
          bar_wait(dog, base + kScaledAt, 0);
          scale = s_scale[row];
        }
        const uint2 result = make_uint2(pack2(t0 * scale, t1 * scale), pack2(t2 * scale, t3 * scale));
        result_box.send(round, channel.others(), index, result);

        uint2 q0 = result, q1 = result, q2 = result, q3 = result;
        result_box.receive_each(round, channel.all(), index, result, [&](int sender, uint2 value) {
          if (sender == 0) q0 = value;
          if (sender == 1) q1 = value;
          if (sender == 2) q2 = value;
          if (sender == 3) q3 = value;
        });
        if (real) {
          uint4* to = reinterpret_cast<uint4*>(p.out + int64_t(row) * p.shape.hidden + 16 * (tile0 + tile));
          to[0] = make_uint4(q0.x, q0.y, q1.x, q1.y);
          to[1] = make_uint4(q2.x, q2.y, q3.x, q3.y);
        }
      }
      __syncwarp();
      if (!real) break;
      if (chunk + blocks < chunks) summers_sync();
    }
  }

  // The norm. Every block adds up this rank's squares, and one of them tells the peers.
  if (warp >= kNormWarp) {
    const uint64_t number = round.number;
    bar_wait(dog, base + kPassedAt + 8 * (p.shape.pieces - 1), 0);
    if (lane < p.shape.pieces) wait_for_piece(dog, p.done + lane, number * uint64_t(kBatch));
    __syncwarp();
    const int row = tid - kNormWarp * 32;
    float own = 0.0f;
    if (row < batch) {
      const float4* from = reinterpret_cast<const float4*>(p.squares + row * kPieces);
      float4 parts[kPieces / 4];
#pragma unroll
      for (int j = 0; j < kPieces / 4; ++j) parts[j] = from[j];
#pragma unroll
      for (int j = 0; j < kPieces / 4; ++j) own += (parts[j].x + parts[j].y) + (parts[j].z + parts[j].w);
      if (row % blocks == block) squares_box.send(round, channel.others(), size_t(row), own);
    }
    __syncwarp();
    if (row < batch) {
      float total = 0.0f;
      squares_box.receive_each(round, channel.all(), size_t(row), own, [&](int, float value) { total += value; });
      s_scale[row] = rsqrtf(total / float(4 * p.shape.inner) + 1e-5f);
    }
    bar_arrive(base + kScaledAt);
  }
  __syncwarp();
  __syncthreads();
}

inline Shape shape_of(cuco_ray::Context& ctx) {
  const int64_t batch = ctx.dim("batch"), heads = ctx.dim("heads"), head_dim = ctx.dim("head_dim");
  const int64_t d_state = ctx.dim("d_state"), hidden = ctx.dim("hidden");
  const int64_t inner = heads / 4 * head_dim;
  if (ctx.ranks != 4 || batch > kBatch || heads % 4 != 0 || heads / 4 > kHeads || head_dim % 4 != 0 || inner < 8 ||
      inner % 8 != 0 || inner > 128 * kPieces || d_state < 8 || d_state % 8 != 0 || d_state > 128 || hidden < 16 ||
      hidden % 16 != 0 || hidden > 262144)
    throw std::runtime_error("mamba_decode: unsupported sizes");
  Shape s;
  s.heads = int(heads / 4);
  s.head_dim = int(head_dim);
  s.d_state = int(d_state);
  s.inner = int(inner);
  s.hidden = int(hidden);
  s.tiles = s.hidden / 16;
  s.blocks = std::min<int>(int(ctx.sms), s.tiles);
  s.chunks = (s.tiles + kTiles * s.blocks - 1) / (kTiles * s.blocks) * s.blocks;
  s.slices = (s.inner + 63) / 64;
  s.pieces = (s.inner + 127) / 128;
  s.packed_rows = std::max<int>(64, 16 * ((s.tiles + s.chunks - 1) / s.chunks));
  const int quads = s.head_dim / 4;
  s.head_factor = ((1 << 20) + quads - 1) / quads;
  return s;
}

}  // namespace mamba

struct Kernel {
  mamba::Shape shape;
  mamba::Channel channel;
  mamba::FloatBox squares_box;
  mamba::QuadBox partial_box;
  mamba::QuadBox result_box;
  cuco_ray::loops::LocalMemory local;
  uint4* packed = nullptr;
  unsigned char* acts = nullptr;
  float* squares = nullptr;
  unsigned long long* done = nullptr;
  unsigned* tickets = nullptr;

  explicit Kernel(cuco_ray::Context& ctx)
      : shape(mamba::shape_of(ctx)),
        channel(ctx),
        squares_box(ctx, size_t(mamba::kBatch)),
        partial_box(ctx, size_t(shape.tiles) * mamba::kBatch + size_t((shape.blocks + 15) / 16 * 16)),
        result_box(ctx, size_t(shape.tiles) * mamba::kBatch + size_t((shape.blocks + 15) / 16 * 16)) {
    packed = local.take<uint4>(int64_t(shape.chunks) * shape.slices * shape.packed_rows * 8);
    // Scratch is zeroed. The padding of k in the activations stays so, as do the squares of absent pieces.
    const size_t act_bytes = size_t(shape.slices) * mamba::kActBytes;
    const size_t square_bytes = sizeof(float) * mamba::kBatch * mamba::kPieces;
    acts = ctx.scratch(act_bytes + square_bytes + 512).as<unsigned char>();
    squares = reinterpret_cast<float*>(acts + act_bytes);
    done = reinterpret_cast<unsigned long long*>(acts + act_bytes + square_bytes);
    tickets = reinterpret_cast<unsigned*>(acts + act_bytes + square_bytes + 256);
    if (cudaFuncSetAttribute(mamba::decode_step, cudaFuncAttributeMaxDynamicSharedMemorySize, mamba::kSharedBytes) !=
        cudaSuccess)
      throw std::runtime_error("mamba_decode: not enough shared memory");
  }

  void prepare(cuco_ray::Context& ctx) {
    const mamba::bf16* w_out = ctx.tensor("w_out").as<mamba::bf16>();
    mamba::repack_weights<<<shape.blocks * 2, 256, 0, ctx.stream>>>(shape, w_out, packed);
  }

  void step(cuco_ray::Context& ctx) {
    mamba::Params p;
    p.shape = shape;
    p.batch = int(ctx.dim("batch"));
    p.state = ctx.tensor("state").as<mamba::bf16>();
    p.x = ctx.tensor("x").as<mamba::bf16>();
    p.z = ctx.tensor("z").as<mamba::bf16>();
    p.dt = reinterpret_cast<const unsigned short*>(ctx.tensor("dt").as<mamba::bf16>());
    p.b = ctx.tensor("b").as<mamba::bf16>();
    p.c = ctx.tensor("c").as<mamba::bf16>();
    p.a_log = ctx.tensor("a_log").as<float>();
    p.skip = ctx.tensor("skip").as<float>();
    p.norm_weight = ctx.tensor("norm_weight").as<mamba::bf16>();
    p.weights = reinterpret_cast<const unsigned char*>(packed);
    p.acts = acts;
    p.squares = squares;
    p.done = done;
    p.tickets = tickets;
    p.out = ctx.tensor("out").as<mamba::bf16>();
    mamba::decode_step<<<shape.blocks, mamba::kThreads, mamba::kSharedBytes, ctx.stream>>>(
        p, channel, squares_box, partial_box, result_box, ctx.watchdog);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
