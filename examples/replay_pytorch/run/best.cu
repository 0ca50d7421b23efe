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
CUCO_KNOB(weight_lag, 8, 4, 5, 6, 7, 8, 9, 10, 12);  // pieces of weights that are left when the state has been drawn
CUCO_KNOB(bulk_items, 2, 0, 1, 2, 3, 1024);  // the last items of each block, on average, that leave by bulk stores
CUCO_KNOB(store_lead, 0, 0, 2, 4, 32);       // held items leave so many slices before the last is requested
CUCO_KNOB(state_ahead, 2, 0, 1, 2, 3, 4);    // items of each block that are prefetched into L2, early in the step
CUCO_KNOB(early_slices, 3, 0, 2, 3, 5);      // slices of weights that are requested before the block's first barrier
CUCO_KNOB(state_load_first, 1, 0, 1);        // loads of the state leave L2 first
CUCO_KNOB(state_store_first, 0, 0, 1);       // ordinary stores of the state leave L2 first
CUCO_KNOB(weight_load_first, 1, 0, 1);       // loads of the weights leave L2 first

namespace mamba {

using bf16 = __nv_bfloat16;
using Channel = cuco_ray::Channel<Directive>;
using FloatBox = cuco_ray::Mailbox<float>;
using Letters = cuco_ray::Buffer<uint4>;  // [2 hops, 3 senders, span]

// Warps 0 to 11 multiply, and each runs the all-reduce of its own 16 columns.
constexpr int kStateWarp = 12;     // 12 to 19 update the state
constexpr int kStateFeeder = 20;   // loads the state, and stores its staged items
constexpr int kWeightFeeder = 21;  // loads the weights
constexpr int kActFeeder = 22;     // loads the activations, once they are published
constexpr int kGateWarp = 23;      // 23 to 25, one for each slot of the state, gate and publish
constexpr int kNormWarp = 26;      // 26 meets the peers, 27 watches the pieces, and both exchange the squares
constexpr int kThreads = 896;
constexpr unsigned kAll = 0xffffffffu;

constexpr int kBatch = 48;   // at most
constexpr int kHeads = 32;   // of a rank, at most
constexpr int kPieces = 16;  // of 128 channels, at most
constexpr int kTiles = 11;   // tiles of 16 output columns in a chunk, at most

// An item's code is its row, its piece << 8, and this bit if it is updated in shared memory.
constexpr int kStaged = 1 << 16;

// A record holds 16 columns by 64 of k, exactly, in the order of wgmma's A fragments. A weight keeps its low byte.
// Its high byte becomes a sign and three bits above the record's bottom. Weights below that are patched, and a
// record with too many of them is read from w_out itself.
constexpr int kHeaderAt = 1536;  // bottom | patches << 8, and then the patches
constexpr int kPatches = 7;
constexpr int kRecordBytes = kHeaderAt + 4 * (1 + kPatches);
constexpr int kWeightBytes = (kTiles * kRecordBytes + 127) / 128 * 128;  // a slice of a chunk

constexpr int kActBytes = kBatch * 128;  // 64 of k for every batch row
constexpr int kStages = 5;               // of the product's ring
constexpr int kSlots = 3;                // of the state's ring
constexpr int kSlotBytes = 32768;
// The small inputs of an item.
constexpr int kSideX = 0, kSideZ = 256, kSideNorm = 512, kSideB = 768, kSideC = 1024, kSideBytes = 1280;

// Places in shared memory. The activations come first.
constexpr int kStateAt = kStages * kActBytes;
constexpr int kWeightsAt = kStateAt + kSlots * kSlotBytes;
constexpr int kSideAt = kWeightsAt + kStages * kWeightBytes;
constexpr int kSumAt = kSideAt + kSlots * kSideBytes;
constexpr int kTableAt = kSumAt + kSlots * 512;
constexpr int kSkipAt = kTableAt + kBatch * kHeads * 4;
constexpr int kRateAt = kSkipAt + kHeads * 4;
constexpr int kScaleAt = kRateAt + kHeads * 4;
constexpr int kItemAt = kScaleAt + kBatch * 4;
constexpr int kPeersAt = kItemAt + 16;                     // where this rank's letters go on each rank
constexpr int kFullAt = kPeersAt + 32;                     // an item has arrived
constexpr int kSummedAt = kFullAt + 8 * kSlots;            // it has been updated
constexpr int kEmptyAt = kSummedAt + 8 * kSlots;           // its slot is the feeder's again
constexpr int kStageFullAt = kEmptyAt + 8 * kSlots;        // a slice has arrived
constexpr int kStageEmptyAt = kStageFullAt + 8 * kStages;  // it has been multiplied
constexpr int kPassedAt = kStageEmptyAt + 8 * kStages;     // a piece's weights may be loaded
constexpr int kPublishedAt = kPassedAt + 8 * kPieces;      // its activations, and all earlier ones, are there
constexpr int kScaledAt = kPublishedAt + 8 * kPieces;      // the scales are known
constexpr int kReleaseAt = kScaledAt + 8;                  // the held items may leave
constexpr int kMetAt = kReleaseAt + 8;                     // the peers have entered this step
constexpr int kSharedBytes = kMetAt + 8 + 1024;
static_assert(kSharedBytes <= 227 * 1024);
static_assert(kActBytes % 1024 == 0 && kRecordBytes % 16 == 0 && kSideAt % 128 == 0 && kPeersAt % 16 == 0);
static_assert(kBatch * kHeads <= 3 * 512);
static_assert(early_slices <= kStages);

struct Shape {
  int heads, head_dim, d_state, inner, hidden;  // heads and inner are this rank's
  int tiles, blocks, chunks, slices, pieces;
  int head_factor;    // (channel / 4 * head_factor) >> 20 is the channel's head
  int release_slice;  // the held items leave when this slice has been requested
  int span;           // letters from one sender in one hop
};

struct Params {
  Shape shape;
  int batch;
  int staged_from;   // items from this one on are updated in shared memory
  int prefetch_end;  // items below this one are prefetched
  bf16* state;
  const bf16* x;
  const bf16* z;
  const unsigned short* dt;
  const bf16* b;
  const bf16* c;
  const float* a_log;
  const float* skip;
  const bf16* norm_weight;
  const bf16* w_out;
  const unsigned char* weights;  // [chunks, slices, kWeightBytes]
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
__device__ __forceinline__ uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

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

__device__ __forceinline__ void global_proxy_fence() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
__device__ __forceinline__ void shared_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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

// One bulk store, as a group of its own.
__device__ __forceinline__ void bulk_store(void* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
__device__ __forceinline__ void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ __forceinline__ void wait_stores_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Rows of 128 bytes along k, with the 128-byte swizzle.
__device__ __forceinline__ uint64_t describe(uint32_t address) {
  return uint64_t((address & 0x3FFFFu) >> 4) | (uint64_t(1) << 16) | (uint64_t(64) << 32) | (uint64_t(1) << 62);
}

// d[64, 48] += a[64, 64] * b[48, 64]^T, with a in registers, complete on return.
__device__ __forceinline__ void multiply_slice(float (&d)[24], const uint32_t (&a)[16], uint64_t b) {
  const uint64_t b1 = b + 2, b2 = b + 4, b3 = b + 6;
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.b32 p, %44, 0;\n"
      "wgmma.fence.sync.aligned;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "{%24, %25, %26, %27}, %40, p, 1, 1, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "{%28, %29, %30, %31}, %41, p, 1, 1, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "{%32, %33, %34, %35}, %42, p, 1, 1, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23}, "
      "{%36, %37, %38, %39}, %43, p, 1, 1, 0;\n"
      "wgmma.commit_group.sync.aligned;\n"
      "wgmma.wait_group.sync.aligned 0;\n"
      "}\n"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]),
        "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]),
        "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(a[4]), "r"(a[5]), "r"(a[6]), "r"(a[7]),
        "r"(a[8]), "r"(a[9]), "r"(a[10]), "r"(a[11]), "r"(a[12]), "r"(a[13]), "r"(a[14]), "r"(a[15]),
        "l"(b), "l"(b1), "l"(b2), "l"(b3), "r"(1)
      : "memory");
}

// The first k of word i of a lane's fragments.
__device__ __forceinline__ int fragment_k(int slice, int lane, int i) {
  return slice * 64 + 2 * (lane & 3) + 8 * (i >> 1);
}

// A lane's fragments, from w_out itself. Rows g and g + 8 of the operand are the tile's columns 2g and 2g + 1.
__device__ __forceinline__ void read_fragments(const bf16* w, int inner, int tile, int slice, int lane,
                                               uint32_t (&a)[16]) {
  const bf16* even = w + int64_t(tile * 16 + 2 * (lane >> 2)) * inner;
  const bf16* odd = even + inner;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int k = fragment_k(slice, lane, i);
    a[i] = 0u;
    if (k < inner) a[i] = *reinterpret_cast<const uint32_t*>(((i & 1) != 0 ? odd : even) + k);
  }
}

// Eight weights, from their low bytes and their codes.
__device__ __forceinline__ void rebuild(uint32_t first, uint32_t second, uint32_t codes, uint32_t bottoms,
                                        uint32_t& a0, uint32_t& a1, uint32_t& a2, uint32_t& a3) {
  const uint32_t first_high = (codes & 0x87878787u) + bottoms;
  const uint32_t second_high = (((codes << 4) | (codes >> 28)) & 0x87878787u) + bottoms;
  a0 = __byte_perm(first, first_high, 0x5140u);
  a1 = __byte_perm(first, first_high, 0x7362u);
  a2 = __byte_perm(second, second_high, 0x5140u);
  a3 = __byte_perm(second, second_high, 0x7362u);
}

// A lane's fragments, from a record in shared memory.
__device__ __forceinline__ void unpack_record(const Params& p, const unsigned char* record, int tile, int slice,
                                              int lane, uint32_t (&a)[16]) {
  const uint32_t* header = reinterpret_cast<const uint32_t*>(record + kHeaderAt);
  const uint32_t head = header[0];
  const uint4 first = reinterpret_cast<const uint4*>(record)[lane];
  const uint4 second = reinterpret_cast<const uint4*>(record)[32 + lane];
  const uint4 codes = reinterpret_cast<const uint4*>(record)[64 + lane];
  const uint32_t bottoms = (head & 255u) * 0x01010101u;
  rebuild(first.x, second.x, codes.x, bottoms, a[0], a[1], a[2], a[3]);
  rebuild(first.y, second.y, codes.y, bottoms, a[4], a[5], a[6], a[7]);
  rebuild(first.z, second.z, codes.z, bottoms, a[8], a[9], a[10], a[11]);
  rebuild(first.w, second.w, codes.w, bottoms, a[12], a[13], a[14], a[15]);
  const int patches = int(head >> 8);
  if (patches != 0) {
    if (patches <= kPatches) {
#pragma unroll 1
      for (int n = 1; n <= patches; ++n) {
        // The value, its half of the word << 16, and (16 * lane + word) << 17.
        const uint32_t patch = header[n];
        const int where = int(patch >> 17) - 16 * lane;
        const uint32_t pick = (patch & 0x10000u) != 0u ? 0x5410u : 0x3254u;
#pragma unroll
        for (int i = 0; i < 16; ++i) a[i] = __byte_perm(a[i], patch, where == i ? pick : 0x3210u);
      }
    } else {
      read_fragments(p.w_out, p.shape.inner, tile, slice, lane, a);
    }
  }
}

// A letter is two 64-bit words, each with 48 bits of values and the step's 16-bit tag, so it needs no fence.
// Every letter is written in every step, so an old one always has the tag of the step before.
__device__ __forceinline__ void post_letter(uint4* to, uint32_t w0, uint32_t w1, uint32_t w2, uint32_t tag) {
  const uint64_t low = uint64_t(w0) | (uint64_t((w2 & 0xffffu) | (tag << 16)) << 32);
  const uint64_t high = uint64_t(w1) | (uint64_t((w2 >> 16) | (tag << 16)) << 32);
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(low), "l"(high) : "memory");
}
__device__ __forceinline__ void peek_letter(const uint4* from, uint64_t& low, uint64_t& high) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(from) : "memory");
}
__device__ __forceinline__ bool has_tag(uint64_t low, uint64_t high, uint32_t tag) {
  return uint32_t(low >> 48) == tag && uint32_t(high >> 48) == tag;
}
__device__ __forceinline__ void open_letter(uint64_t low, uint64_t high, uint32_t& w0, uint32_t& w1, uint32_t& w2) {
  w0 = uint32_t(low);
  w1 = uint32_t(high);
  w2 = (uint32_t(low >> 32) & 0xffffu) | (uint32_t(high >> 32) << 16);
}

// Waits for a letter from each of the three peers, with their loads in flight together.
__device__ __forceinline__ void collect_letters(const cuco_ray::Watchdog& dog, const uint4* from, int span,
                                                uint32_t tag, uint32_t (&words)[9]) {
  uint64_t low0 = 0, high0 = 0, low1 = 0, high1 = 0, low2 = 0, high2 = 0;
  cuco_ray::spin_until(dog, "letters", -1, 0, 1, [&]() -> uint64_t {
    peek_letter(from, low0, high0);
    peek_letter(from + span, low1, high1);
    peek_letter(from + 2 * span, low2, high2);
    const bool first = has_tag(low0, high0, tag), second = has_tag(low1, high1, tag);
    const bool third = has_tag(low2, high2, tag);
    return (first && second && third) ? uint64_t(1) : uint64_t(0);
  });
  open_letter(low0, high0, words[0], words[1], words[2]);
  open_letter(low1, high1, words[3], words[4], words[5]);
  open_letter(low2, high2, words[6], words[7], words[8]);
}

// The batch row of one of a lane's twelve words of the product.
__device__ __forceinline__ int row_of(int word, int lane) { return 8 * (word >> 1) + 2 * (lane & 3) + (word & 1); }

// One warp sums its 16 columns over the ranks. A lane has two columns of twelve rows, and each rank owns three rows.
__device__ __forceinline__ void sum_tile(const Params& p, const cuco_ray::Watchdog& dog, unsigned char* smem,
                                         uint32_t base, const uint4* inbox, int rank, uint32_t tag, int tile,
                                         bool real, int lane, const float (&acc)[24]) {
  const int span = p.shape.span, place = tile * 32 + lane;
  uint32_t words[12];
#pragma unroll
  for (int n = 0; n < 12; ++n) words[n] = pack2(acc[4 * (n >> 1) + (n & 1)], acc[4 * (n >> 1) + (n & 1) + 2]);

  bar_wait(dog, base + kMetAt, 0);
  uint4* peers[4];
#pragma unroll
  for (int r = 0; r < 4; ++r) peers[r] = reinterpret_cast<uint4**>(smem + kPeersAt)[r] + place;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (r != rank) post_letter(peers[r], words[3 * r], words[3 * r + 1], words[3 * r + 2], tag);
  }
  uint32_t own[3];
#pragma unroll
  for (int m = 0; m < 3; ++m) {
    const uint32_t w0 = words[m], w1 = words[3 + m], w2 = words[6 + m], w3 = words[9 + m];
    const uint32_t lower = (rank & 1) != 0 ? w1 : w0, upper = (rank & 1) != 0 ? w3 : w2;
    own[m] = (rank & 2) != 0 ? upper : lower;
  }

  uint32_t got[9];
  collect_letters(dog, inbox + place, span, tag, got);
  float scales[3] = {0.0f, 0.0f, 0.0f};
  if (real) {
    bar_wait(dog, base + kScaledAt, 0);
#pragma unroll
    for (int m = 0; m < 3; ++m) scales[m] = reinterpret_cast<const float*>(smem + kScaleAt)[row_of(3 * rank + m, lane)];
  }
#pragma unroll
  for (int m = 0; m < 3; ++m) {
    const float low = (low_of(own[m]) + low_of(got[m])) + (low_of(got[3 + m]) + low_of(got[6 + m]));
    const float high = (high_of(own[m]) + high_of(got[m])) + (high_of(got[3 + m]) + high_of(got[6 + m]));
    own[m] = pack2(low * scales[m], high * scales[m]);
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (r != rank) post_letter(peers[r] + 3 * span, own[0], own[1], own[2], tag);
  }

  uint32_t* const out = reinterpret_cast<uint32_t*>(p.out);
  const int rows = real ? p.batch : 0, pitch = p.shape.hidden >> 1, column = tile * 8 + (lane >> 2);
#pragma unroll
  for (int m = 0; m < 3; ++m) {
    const int row = row_of(3 * rank + m, lane);
    if (row < rows) out[row * pitch + column] = own[m];
  }
  collect_letters(dog, inbox + 3 * span + place, span, tag, got);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const int owner = (rank + 1 + i) & 3;
#pragma unroll
    for (int m = 0; m < 3; ++m) {
      const int row = row_of(3 * owner + m, lane);
      if (row < rows) out[row * pitch + column] = got[3 * i + m];
    }
  }
}

// Starts the loads of an item: one piece, of up to 128 channels, of one batch row.
__device__ __forceinline__ void load_item(const Params& p, unsigned char* smem, uint32_t base, uint32_t slot, int item) {
  const int piece = int(unsigned(item) / unsigned(p.batch)), row = item - piece * p.batch;
  const int first = piece * 128, d_state = p.shape.d_state;
  const uint32_t channels = uint32_t(least(128, p.shape.inner - first));
  const uint32_t line = 2u * channels, states = 2u * uint32_t(d_state), bytes = channels * states;
  const int at = row * p.shape.inner + first;
  const uint32_t bar = base + kFullAt + 8 * slot, side = base + kSideAt + slot * kSideBytes;
  reinterpret_cast<int*>(smem + kItemAt)[slot] = (item >= p.staged_from ? int(kStaged) : 0) | (piece << 8) | row;
  bar_expect(bar, bytes + 3u * line + 2u * states);
  bulk_load<(state_load_first != 0)>(base + kStateAt + slot * kSlotBytes, p.state + int64_t(at) * d_state, bytes, bar);
  bulk_load<false>(side + kSideX, p.x + at, line, bar);
  bulk_load<false>(side + kSideZ, p.z + at, line, bar);
  bulk_load<false>(side + kSideNorm, p.norm_weight + first, line, bar);
  bulk_load<false>(side + kSideB, p.b + row * d_state, states, bar);
  bulk_load<false>(side + kSideC, p.c + row * d_state, states, bar);
}

// Asks for an item's state to be brought into L2, if it is an early one.
__device__ __forceinline__ void prefetch_item(const Params& p, int item) {
  if (item >= p.prefetch_end) return;
  const int piece = int(unsigned(item) / unsigned(p.batch)), row = item - piece * p.batch;
  const int first = piece * 128, d_state = p.shape.d_state;
  const int bytes = least(128, p.shape.inner - first) * 2 * d_state;
  cuco_ray::prefetch_l2(static_cast<const void*>(p.state + int64_t(row * p.shape.inner + first) * d_state), bytes);
}

// Starts to write back an item that was updated in its slot. Its writers have made the proxy fence.
__device__ __forceinline__ void store_item(const Params& p, uint32_t base, uint32_t slot, int code) {
  const int row = code & 255, first = ((code >> 8) & 255) * 128, d_state = p.shape.d_state;
  const uint32_t bytes = uint32_t(least(128, p.shape.inner - first) * 2 * d_state);
  bulk_store(p.state + int64_t(row * p.shape.inner + first) * d_state, base + kStateAt + slot * kSlotBytes, bytes);
}

// One thread. The first `turn` items are under way already.
__device__ __forceinline__ void feed_state(const Params& p, const cuco_ray::Watchdog& dog, unsigned char* smem,
                                           uint32_t base, uint32_t turn, uint64_t number) {
  const int blocks = p.shape.blocks, pieces = p.shape.pieces, total = p.batch * pieces;
  const int side = int(number & 1);
  int* const codes = reinterpret_cast<int*>(smem + kItemAt);
  if (blockIdx.x == 0) p.tickets[32 * (side ^ 1)] = 0u;  // for the next step
#pragma unroll 1
  for (int j = 0; j < int(state_ahead); ++j) prefetch_item(p, (kSlots + j) * blocks + int(blockIdx.x));

  int opened = 0;
  const int beside = pieces - int(weight_lag);  // so many pieces of weights are spread evenly over the state
  if (turn == uint32_t(kSlots)) {
#pragma unroll 1
    for (;; ++turn) {
      const int item = kSlots * blocks + int(atomicAdd(p.tickets + 32 * side, 1u));
      if (item >= total) break;
      const uint32_t slot = turn % kSlots;
      wait_for_place<kSlots>(dog, base + kEmptyAt, turn);
      // The slot's users made ordinary accesses, which the bulk copies below must not overtake.
      shared_proxy_fence();
      const int before = codes[slot];
      if ((before & kStaged) != 0) {
        store_item(p, base, slot, before);
        wait_stores_read();
      }
      load_item(p, smem, base, slot, item);
      if (state_ahead != 0) prefetch_item(p, item + int(state_ahead) * blocks);
#pragma unroll 1
      for (; opened < pieces && opened * total <= item * beside; ++opened) bar_arrive(base + kPassedAt + 8 * opened);
    }
  }
#pragma unroll 1
  for (; opened < pieces; ++opened) bar_arrive(base + kPassedAt + 8 * opened);

  // Every slot gets a last, empty item. What is staged there stays for now.
  int held[kSlots];
#pragma unroll
  for (int j = 0; j < kSlots; ++j) {
    const uint32_t last = turn + uint32_t(j), slot = last % kSlots;
    wait_for_place<kSlots>(dog, base + kEmptyAt, last);
    held[j] = 0;
    if (last >= uint32_t(kSlots)) held[j] = codes[slot];
    codes[slot] = -1;
    bar_arrive(base + kFullAt + 8 * slot);
  }

  shared_proxy_fence();

  // Nothing waits for the new state, so it leaves after the last loads, behind the all-reduce.
  bar_wait(dog, base + kReleaseAt, 0);
#pragma unroll
  for (int j = 0; j < kSlots; ++j) {
    if ((held[j] & kStaged) != 0) store_item(p, base, (turn + uint32_t(j)) % kSlots, held[j]);
  }
  wait_stores_done();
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
    const int row = code & 255, first = ((code >> 8) & 255) * 128 + 8 * group;
    const bool staged = (code & kStaged) != 0;
    float dots[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) dots[j] = 0.0f;

    if (first < inner && 8 * part < d_state) {
      const unsigned char* side = smem + kSideAt + slot * kSideBytes;
      bf16* from = reinterpret_cast<bf16*>(smem + kStateAt + slot * kSlotBytes) + (8 * group * d_state + 8 * part);
      bf16* to = p.state + ((row * inner + first) * d_state + 8 * part);
      const uint4 b_words = reinterpret_cast<const uint4*>(side + kSideB)[part];
      const uint4 c_words = reinterpret_cast<const uint4*>(side + kSideC)[part];
      float bv[8], cv[8];
      widen8(b_words, bv);
      widen8(c_words, cv);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int head = (((first >> 2) + h) * p.shape.head_factor) >> 20;
        const float delta = reinterpret_cast<const float*>(smem + kTableAt)[row * p.shape.heads + head];
        const float rate = reinterpret_cast<const float*>(smem + kRateAt)[head];
        const uint2 x = reinterpret_cast<const uint2*>(side + kSideX)[2 * group + h];
        uint4 values[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] = *reinterpret_cast<const uint4*>(from + (4 * h + j) * d_state);
        const float decay = expf(rate * delta);
        const float dtx[4] = {delta * low_of(x.x), delta * high_of(x.x), delta * low_of(x.y), delta * high_of(x.y)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float u[8];
          widen8(values[j], u);
          float dot = 0.0f;
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            u[e] = fmaf(u[e], decay, dtx[j] * bv[e]);
            dot = fmaf(u[e], cv[e], dot);
          }
          dots[4 * h + j] = dot;
          values[j] = make_uint4(pack2(u[0], u[1]), pack2(u[2], u[3]), pack2(u[4], u[5]), pack2(u[6], u[7]));
        }
        if (staged) {
#pragma unroll
          for (int j = 0; j < 4; ++j) *reinterpret_cast<uint4*>(from + (4 * h + j) * d_state) = values[j];
        } else {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            uint4* place = reinterpret_cast<uint4*>(to + (4 * h + j) * d_state);
            const uint4 updated = values[j];
            if (state_store_first != 0) {
              cuco_ray::store_vector(place, updated, cuco_ray::CachePolicy::streaming);
            } else {
              *place = updated;
            }
          }
        }
      }
    }
    if (staged) shared_proxy_fence();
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
    const int row = code & 255, piece = (code >> 8) & 255, quad = piece * 32 + lane;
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
    __syncwarp();
    // The readers make the proxy fence. Row 0 also counts for the rows that this step does not have.
    if (lane == 0) add_release(p.done + piece, uint64_t(row == 0 ? kBatch + 1 - p.batch : 1));
    __syncwarp();
  }
}

// The bytes of one slice of a chunk.
__device__ __forceinline__ uint32_t slice_bytes(const Params& p, int chunk) {
  const int tiles = (chunk + 1) * p.shape.tiles / p.shape.chunks - chunk * p.shape.tiles / p.shape.chunks;
  return uint32_t(tiles * kRecordBytes);
}

__device__ __forceinline__ void load_slice(const Params& p, uint32_t base, uint32_t stage, int chunk, int slice,
                                           uint32_t bytes) {
  const uint32_t bar = base + kStageFullAt + 8 * stage;
  const unsigned char* from = p.weights + int64_t(chunk * p.shape.slices + slice) * kWeightBytes;
  bar_expect(bar, bytes);
  bulk_load<(weight_load_first != 0)>(base + kWeightsAt + stage * kWeightBytes, from, bytes, bar);
}

// One thread. The first `started` slices are under way already.
__device__ __forceinline__ void feed_weights(const Params& p, const cuco_ray::Watchdog& dog, uint32_t base,
                                             uint32_t started) {
  const int slices = p.shape.slices, chunks = p.shape.chunks;
  uint32_t turn = 0;
#pragma unroll 1
  for (int chunk = blockIdx.x; chunk < chunks; chunk += p.shape.blocks) {
    const uint32_t bytes = slice_bytes(p, chunk);
#pragma unroll 1
    for (int k = 0; k < slices; ++k, ++turn) {
      if (turn >= uint32_t(kStages)) {
        bar_wait(dog, base + kPassedAt + 8 * (k >> 1), 0);
        wait_for_place<kStages>(dog, base + kStageEmptyAt, turn);
        shared_proxy_fence();  // ordinary loads have read the records that this slice replaces
      }
      if (turn >= started) load_slice(p, base, turn % kStages, chunk, k, bytes);
      if (turn == uint32_t(p.shape.release_slice)) bar_arrive(base + kReleaseAt);
    }
  }
}

// One thread. It waits only in shared memory.
__device__ __forceinline__ void feed_acts(const Params& p, const cuco_ray::Watchdog& dog, uint32_t base) {
  const int slices = p.shape.slices;
  uint32_t turn = 0;
#pragma unroll 1
  for (int chunk = blockIdx.x; chunk < p.shape.chunks; chunk += p.shape.blocks) {
#pragma unroll 1
    for (int k = 0; k < slices; ++k, ++turn) {
      if ((k & 1) == 0 && turn < uint32_t(slices)) {
        bar_wait(dog, base + kPublishedAt + 8 * (k >> 1), 0);
        global_proxy_fence();  // ordinary stores wrote the piece
      }
      wait_for_place<kStages>(dog, base + kStageEmptyAt, turn);
      const uint32_t stage = turn % kStages, bar = base + kStageFullAt + 8 * stage;
      bar_expect(bar, kActBytes);
      bulk_load<false>(base + stage * kActBytes, p.acts + k * kActBytes, kActBytes, bar);
      if (turn == uint32_t(p.shape.release_slice)) bar_arrive(base + kReleaseAt);
    }
  }
}

// A warp makes a record.
__global__ void repack_weights(Shape s, const bf16* w, unsigned char* packed) {
  const int lane = int(threadIdx.x & 31u);
  const int warps = int(gridDim.x * blockDim.x / 32u), count = s.chunks * s.slices * kTiles;
  for (int r = int((blockIdx.x * blockDim.x + threadIdx.x) / 32u); r < count; r += warps) {
    const int strip = r / kTiles, own = r - strip * kTiles;
    const int chunk = strip / s.slices, slice = strip - chunk * s.slices;
    const int tile0 = chunk * s.tiles / s.chunks;
    if (tile0 + own >= (chunk + 1) * s.tiles / s.chunks) continue;

    uint32_t a[16];
    read_fragments(w, s.inner, tile0 + own, slice, lane, a);
    uint32_t top = 0u;
#pragma unroll
    for (int i = 0; i < 16; ++i) top = larger(top, larger((a[i] >> 8) & 127u, (a[i] >> 24) & 127u));
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) top = larger(top, __shfl_xor_sync(kAll, top, d));
    const uint32_t bottom = top > 7u ? top - 7u : 0u;

    // The padding of k becomes some finite number, which meets activations that are zero.
    uint32_t lows[8], codes[8], below = 0u;
    int mine = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      lows[i] = 0u;
      codes[i] = 0u;
    }
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const uint32_t value = (a[n >> 1] >> (16 * (n & 1))) & 0xffffu;
      const uint32_t level = (value >> 8) & 127u;
      uint32_t code = 0u;
      if (level >= bottom) {
        code = ((value >> 8) & 128u) | (level - bottom);
      } else if (fragment_k(slice, lane, n >> 1) < s.inner) {
        below |= 1u << n;
        ++mine;
      }
      lows[n >> 2] |= (value & 255u) << (8 * (n & 3));
      codes[n >> 2] |= code << (8 * (n & 3));
    }
    uint32_t joined[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) joined[i] = codes[2 * i] | (codes[2 * i + 1] >> 4) | (codes[2 * i + 1] << 28);

    unsigned char* record = packed + int64_t(strip) * kWeightBytes + own * kRecordBytes;
    reinterpret_cast<uint4*>(record)[lane] = make_uint4(lows[0], lows[2], lows[4], lows[6]);
    reinterpret_cast<uint4*>(record)[32 + lane] = make_uint4(lows[1], lows[3], lows[5], lows[7]);
    reinterpret_cast<uint4*>(record)[64 + lane] = make_uint4(joined[0], joined[1], joined[2], joined[3]);

    // The patches of the lanes before this one, and of all lanes.
    int before = 0, total = mine;
#pragma unroll
    for (int d = 1; d < 32; d <<= 1) {
      const int other = __shfl_xor_sync(kAll, total, d);
      if ((lane & d) != 0) before += other;
      total += other;
    }
    uint32_t* header = reinterpret_cast<uint32_t*>(record + kHeaderAt);
    const int listed = total <= kPatches ? total : 0;
    if (lane == 0) header[0] = bottom | (uint32_t(total) << 8);
    if (lane > listed && lane <= kPatches) header[lane] = 0u;
    if (listed != 0) {
#pragma unroll
      for (int n = 0; n < 32; ++n) {
        if (((below >> n) & 1u) != 0u) {
          ++before;
          header[before] = ((a[n >> 1] >> (16 * (n & 1))) & 0xffffu) | (uint32_t(32 * lane + n) << 16);
        }
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1)
decode_step(const __grid_constant__ Params p, const __grid_constant__ Channel channel,
            const __grid_constant__ FloatBox squares_box, const __grid_constant__ Letters letters,
            const __grid_constant__ cuco_ray::Watchdog dog) {
  extern __shared__ __align__(16) unsigned char shared_raw[];
  const uint32_t raw_address = uint32_t(__cvta_generic_to_shared(shared_raw));
  const uint32_t padding = (1024u - (raw_address & 1023u)) & 1023u;
  unsigned char* const smem = shared_raw + padding;
  const uint32_t base = raw_address + padding;

  const int tid = threadIdx.x, lane = tid & 31, block = blockIdx.x;
  const int warp = __shfl_sync(kAll, tid >> 5, 0);
  const int batch = p.batch, blocks = p.shape.blocks;

  // The small inputs go first, ahead of the stream of the state.
  const int entries = tid < 512 ? batch * p.shape.heads : 0;
  unsigned short raw_dt[3];
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    const int i = tid + 512 * j;
    raw_dt[j] = 0;
    if (i < entries) raw_dt[j] = p.dt[i];
  }
  float skip = 0.0f, a_log = 0.0f;
  if (tid < p.shape.heads) {
    skip = p.skip[tid];
    a_log = p.a_log[tid];
  }

  uint32_t started = 0;  // the feeders of the state and of the weights count their first loads
  if (tid == kStateFeeder * 32) {
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      bar_init(base + kFullAt + 8 * s, 1);
      bar_init(base + kSummedAt + 8 * s, 8);
      bar_init(base + kEmptyAt + 8 * s, 1);
    }
    shared_proxy_fence();
    const int total = batch * p.shape.pieces;
#pragma unroll 1
    for (int item = block; started < uint32_t(kSlots) && item < total; ++started, item += blocks)
      load_item(p, smem, base, started, item);
  }
  if (tid == kWeightFeeder * 32) {
#pragma unroll 1
    for (int s = 0; s < kStages; ++s) {
      bar_init(base + kStageFullAt + 8 * s, 2);
      bar_init(base + kStageEmptyAt + 8 * s, 12);
    }
#pragma unroll 1
    for (int s = 0; s < kPieces; ++s) {
      bar_init(base + kPassedAt + 8 * s, 1);
      bar_init(base + kPublishedAt + 8 * s, 1);
    }
    bar_init(base + kScaledAt, 64);
    bar_init(base + kReleaseAt, 2);
    bar_init(base + kMetAt, 1);
    shared_proxy_fence();
    const uint32_t bytes = slice_bytes(p, block);
    const int early = least(int(early_slices), p.shape.slices);
#pragma unroll 1
    for (; int(started) < early; ++started) load_slice(p, base, started, block, int(started), bytes);
  }
  __syncwarp();
  auto round = channel.begin();

  // The step of every batch row and head.
#pragma unroll
  for (int j = 0; j < 3; ++j) {
    const int i = tid + 512 * j;
    if (i < entries) {
      const float raw = low_of(uint32_t(raw_dt[j]));
      reinterpret_cast<float*>(smem + kTableAt)[i] = raw > 20.0f ? raw : log1pf(expf(raw));
    }
  }
  if (tid < kHeads) {
    reinterpret_cast<float*>(smem + kSkipAt)[tid] = skip;
    reinterpret_cast<float*>(smem + kRateAt)[tid] = -expf(a_log);
  }
  __syncthreads();

  if (warp >= kStateWarp && warp < kStateFeeder) {
    update_state(p, dog, smem, base, tid - kStateWarp * 32);
  } else if (warp == kStateFeeder) {
    const uint64_t number = round.number;
    if (lane == 0) feed_state(p, dog, smem, base, started, number);
  } else if (warp == kWeightFeeder) {
    if (lane == 0) feed_weights(p, dog, base, started);
  } else if (warp == kActFeeder) {
    if (lane == 0) feed_acts(p, dog, base);
  } else if (warp >= kGateWarp && warp < kNormWarp) {
    gate_items(p, dog, smem, base, warp - kGateWarp, lane);
  } else if (warp == kNormWarp) {
    // One warp meets the peers for the whole block. They have then read all letters of the step before.
    round.await(ncclCoopWarp(), channel.others());
    if (lane < 4) {
      uint4* to = letters.data;
      if (lane != channel.rank) to = letters.on(lane) + ((channel.rank + 3 - lane) & 3) * p.shape.span;
      reinterpret_cast<uint4**>(smem + kPeersAt)[lane] = to;
    }
    __syncwarp();
    if (lane == 0) bar_arrive(base + kMetAt);
  }
  __syncwarp();

  if (warp >= kNormWarp) FloatBox::await(round, ncclCoopWarp(), channel.others());
  if (warp == kNormWarp + 1) round.leave(ncclCoopWarp());

  // The projection and its all-reduce. A chunk is up to 176 output columns, and the timed size has one for each block.
  // One spare warp goes through the all-reduce at once, with zeros, so that its code and pages are warm at the end.
  if (warp < kStateWarp || warp == kNormWarp) {
    const bool real = warp < kStateWarp;
    const uint64_t number = round.number;
    const uint32_t tag = uint32_t(number) & 0xffffu;
    const int slices = real ? p.shape.slices : 0, chunks = p.shape.chunks;
    const int end = real ? chunks : block + 1;
    uint32_t stage = 0, parity = 0;
#pragma unroll 1
    for (int chunk = block; chunk < end; chunk += blocks) {
      const int tile0 = chunk * p.shape.tiles / chunks;
      const int tiles = (chunk + 1) * p.shape.tiles / chunks - tile0;
      // A warp past the chunk's end repeats its last tile, and drops the result.
      const int own = least(warp, tiles - 1);
      const int tile = real ? tile0 + own : p.shape.tiles + block;
      const bool sends = !real || warp < tiles;
      const unsigned char* records = smem + kWeightsAt + own * kRecordBytes;

      float acc[24];
#pragma unroll
      for (int i = 0; i < 24; ++i) acc[i] = 0.0f;
#pragma unroll 1
      for (int k = 0; k < slices; ++k) {
        bar_wait(dog, base + kStageFullAt + 8 * stage, parity);
        uint32_t a[16];
        unpack_record(p, records + stage * kWeightBytes, tile, k, lane, a);
        __syncwarp();
        multiply_slice(acc, a, describe(base + stage * kActBytes));
        __syncwarp();
        if (lane == 0) bar_arrive(base + kStageEmptyAt + 8 * stage);
        if (++stage == uint32_t(kStages)) {
          stage = 0;
          parity ^= 1u;
        }
      }
      if (sends) sum_tile(p, dog, smem, base, letters.data, channel.rank, tag, tile, real, lane, acc);
      __syncwarp();
    }
  }

  // The norm. Every block adds up this rank's squares, and one of them tells the peers.
  if (warp >= kNormWarp) {
    const uint64_t number = round.number;
    if (tid == (kNormWarp + 1) * 32) {
      // The block's only thread that polls the pieces' counters.
#pragma unroll 1
      for (int piece = 0; piece < p.shape.pieces; ++piece) {
        wait_for_piece(dog, p.done + piece, number * uint64_t(kBatch));
        bar_arrive(base + kPublishedAt + 8 * piece);
      }
      cuco_ray::prefetch_l2(static_cast<const void*>(p.out));  // for its page
    }
    __syncwarp();
    bar_wait(dog, base + kPublishedAt + 8 * (p.shape.pieces - 1), 0);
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
    float scale = 0.0f;
    if (row < batch) {
      float total = 0.0f;
      squares_box.receive_each(round, channel.all(), size_t(row), own, [&](int, float value) { total += value; });
      scale = rsqrtf(total / float(4 * p.shape.inner) + 1e-5f);
    }
    if (row < kBatch) reinterpret_cast<float*>(smem + kScaleAt)[row] = scale;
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
  const int quads = s.head_dim / 4;
  s.head_factor = ((1 << 20) + quads - 1) / quads;
  s.release_slice = std::max<int>(0, s.slices - 1 - int(store_lead));
  s.span = (s.tiles + s.blocks) * 32;
  return s;
}

}  // namespace mamba

struct Kernel {
  mamba::Shape shape;
  mamba::Channel channel;
  mamba::FloatBox squares_box;
  mamba::Letters letters;
  cuco_ray::loops::LocalMemory local;
  unsigned char* packed = nullptr;
  unsigned char* acts = nullptr;
  float* squares = nullptr;
  unsigned long long* done = nullptr;
  unsigned* tickets = nullptr;

  explicit Kernel(cuco_ray::Context& ctx)
      : shape(mamba::shape_of(ctx)),
        channel(ctx),
        squares_box(ctx, size_t(mamba::kBatch)),
        letters(mamba::Letters::scratch(ctx, size_t(6) * size_t(shape.span))) {
    packed = reinterpret_cast<unsigned char*>(
        local.take<uint4>(int64_t(shape.chunks) * shape.slices * (mamba::kWeightBytes / 16)));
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
    const int items = p.batch * shape.pieces;
    p.staged_from = items - int(bulk_items) * shape.blocks;
    p.prefetch_end = items * 3 / 8;
    p.state = ctx.tensor("state").as<mamba::bf16>();
    p.x = ctx.tensor("x").as<mamba::bf16>();
    p.z = ctx.tensor("z").as<mamba::bf16>();
    p.dt = reinterpret_cast<const unsigned short*>(ctx.tensor("dt").as<mamba::bf16>());
    p.b = ctx.tensor("b").as<mamba::bf16>();
    p.c = ctx.tensor("c").as<mamba::bf16>();
    p.a_log = ctx.tensor("a_log").as<float>();
    p.skip = ctx.tensor("skip").as<float>();
    p.norm_weight = ctx.tensor("norm_weight").as<mamba::bf16>();
    p.w_out = ctx.tensor("w_out").as<mamba::bf16>();
    p.weights = packed;
    p.acts = acts;
    p.squares = squares;
    p.done = done;
    p.tickets = tickets;
    p.out = ctx.tensor("out").as<mamba::bf16>();
    mamba::decode_step<<<shape.blocks, mamba::kThreads, mamba::kSharedBytes, ctx.stream>>>(
        p, channel, squares_box, letters, ctx.watchdog);
  }
};
// EVOLVE-BLOCK-END
CUCO_KERNEL(Kernel)
