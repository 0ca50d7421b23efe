// The local parts of the layer, for the baseline and the seeds. A slot is one choice of one token: token * top_k + choice.
#pragma once
#include <stdexcept>

#include <cuco_ray/kernel.cuh>
#include <cuco_ray/vector.cuh>

using cuco_ray::bf16;
using Piece = cuco_ray::Bf16x8;  // rows are read and written in pieces of eight values

// Eight values in int8, and the scale that they share with the rest of their 128.
struct Quantised {
  uint2 bytes;
  float scale;

  __device__ __forceinline__ Piece restored() const {
    return Piece::of([&](int i) { return int8_t((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8) * scale; });
  }
};

struct Layer {
  static constexpr int max_experts = 256;  // of all ranks
  static constexpr int row_alignment = 128;

  int rank, ranks, tokens, hidden, inner, experts, top_k;  // `experts` on each rank
  const bf16* x;
  const int* routing;
  const float* gates;

  explicit Layer(cuco_ray::Context& ctx)
      : rank(ctx.rank), ranks(ctx.ranks), tokens(ctx.dim("tokens")), hidden(ctx.dim("hidden")), inner(ctx.dim("inner")),
        experts(ctx.dim("experts")), top_k(ctx.dim("top_k")), x(ctx.tensor("x").as<bf16>()),
        routing(ctx.tensor("routing").as<int>()), gates(ctx.tensor("gates").as<float>()) {
    if (hidden % 256 || inner % 8 || all_experts() > max_experts)
      throw std::runtime_error("hidden must be a multiple of 256, inner of 8, and ranks * experts at most 256");
  }

  __host__ __device__ int slots() const { return tokens * top_k; }
  __host__ __device__ int all_experts() const { return ranks * experts; }
  // The most rows that a rank's experts can get.
  __host__ __device__ int64_t capacity() const { return int64_t(ranks) * slots() + experts * row_alignment; }
  // A token travels as its int8 values and then their scales.
  __host__ __device__ int64_t packet_bytes() const { return (hidden + hidden / 32 + 127) / 128 * 128; }
  // For a block that takes a row of this width.
  static int row_threads(int width) { return width < 2048 ? (width + 255) / 256 * 32 : 256; }

  // One block sorts the slots by expert. index[slot] is its place among its expert's, and `order` lists them.
  __device__ void sort(int* counts, int* index, int* order) const {
    __shared__ int tally[max_experts], first[max_experts];
    for (int expert = threadIdx.x; expert < all_experts(); expert += blockDim.x) tally[expert] = 0;
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots(); slot += blockDim.x) index[slot] = atomicAdd(&tally[routing[slot]], 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < all_experts(); expert += blockDim.x) {
      int before = 0;
      for (int other = 0; other < expert; ++other) before += tally[other];
      first[expert] = before, counts[expert] = tally[expert];
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots(); slot += blockDim.x) order[first[routing[slot]] + index[slot]] = slot;
  }

  // A warp moves one row in each of the next four, with Batch loads in flight in each thread.

  template <int Batch, class Use> __device__ __forceinline__ void quantise(int slot, Use use) const {
    const bf16* row = x + int64_t(slot / top_k) * hidden;
    for_row<Batch>([&](int col) { return Piece::at(row + col); }, [&](int col, Piece piece) { use(col, quantised(piece)); });
  }

  template <int Batch> __device__ __forceinline__ void pack(int slot, char* packet) const {
    quantise<Batch>(slot, [&](int col, Quantised values) {
      *reinterpret_cast<uint2*>(packet + col) = values.bytes;
      if (col % 128 == 0) reinterpret_cast<float*>(packet + hidden)[col / 128] = values.scale;
    });
  }

  template <int Batch> __device__ __forceinline__ void unpack(const char* packet, bf16* row) const {
    const auto fetch = [&](int col) {
      return Quantised{*reinterpret_cast<const uint2*>(packet + col), reinterpret_cast<const float*>(packet + hidden)[col / 128]};
    };
    for_row<Batch>(fetch, [&](int col, Quantised values) { Piece::at(row + col) = values.restored(); });
  }

  // pack() and unpack() in one, for a token whose expert is local.
  template <int Batch> __device__ __forceinline__ void keep(int slot, bf16* row) const {
    quantise<Batch>(slot, [&](int col, Quantised values) { Piece::at(row + col) = values.restored(); });
  }

  // A block adds up a token's results, where result(slot) is the row that came back for a slot.
  template <class Result> __device__ __forceinline__ void combine(int token, bf16* y, Result result) const {
    constexpr int batch = 4;
    for (int first = 8 * threadIdx.x; first < hidden; first += batch * 8 * blockDim.x) {
      const auto col = [&](int i) { return first + i * 8 * int(blockDim.x); };
      float sums[batch][8] = {};
      for (int slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        const bf16* row = result(slot);
        const float gate = gates[slot];
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const Piece piece = col(i) < hidden ? Piece::at(row + col(i)) : Piece{};
#pragma unroll
          for (int j = 0; j < 8; ++j) sums[i][j] += gate * piece[j];
        }
      }
#pragma unroll
      for (int i = 0; i < batch; ++i)
        if (col(i) < hidden) Piece::at(y + int64_t(token) * hidden + col(i)) = Piece::of([&](int j) { return sums[i][j]; });
    }
  }

 private:
  // Whole batches have no branches, so that their pieces overlap even in a lone warp.
  template <int Batch, class Fetch, class Use> __device__ __forceinline__ void for_row(Fetch fetch, Use use) const {
    const int lane = threadIdx.x % 32 * 8;
    int col = 0;
#pragma unroll 1
    for (; col + 256 * Batch <= hidden; col += 256 * Batch) {
      decltype(fetch(0)) fetched[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) fetched[i] = fetch(col + lane + 256 * i);
#pragma unroll
      for (int i = 0; i < Batch; ++i) use(col + lane + 256 * i, fetched[i]);
    }
#pragma unroll 1
    for (; col < hidden; col += 256) use(col + lane, fetch(col + lane));
  }

  __device__ __forceinline__ static Quantised quantised(Piece piece) {
    float largest = 1e-20f;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(piece[i]));
#pragma unroll
    for (int distance = 8; distance > 0; distance /= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits, at eight times the rate of a conversion.
    const float factor = __fdividef(127, largest);
    const auto byte = [&](int i) { return __float_as_uint(fmaf(piece[i], factor, 12582912.f)); };
    const auto two = [&](int i) { return __byte_perm(byte(i), byte(i + 1), 0x40); };
    return {{__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410)}, largest * (1.f / 127)};
  }
};

// Where rows lie, from every rank's counts. A rank keeps each expert's rows together: its own tokens first, then
// those of the rank after it, and so on round the ring.
struct Layout {
  const int* counts;  // [sender, expert]
  int ranks, experts;

  __host__ __device__ int owner(int expert) const { return expert / experts; }
  __host__ __device__ int count(int sender, int expert) const { return counts[sender * ranks * experts + expert]; }

  // Of the sender's slots for this expert, in the sender's `order`.
  __host__ __device__ int first_sent(int sender, int expert) const {
    int first = 0;
    for (int other = 0; other < expert; ++other) first += count(sender, other);
    return first;
  }

  __host__ __device__ int rows(int expert) const {
    int sum = 0;
    for (int sender = 0; sender < ranks; ++sender) sum += count(sender, expert);
    return sum;
  }

  // Of the sender's slots for this expert, among the rows of its owner.
  __host__ __device__ int first_row(int sender, int expert) const {
    int row = 0;
    for (int other = owner(expert) * experts; other < expert; ++other)
      row += (rows(other) + Layer::row_alignment - 1) / Layer::row_alignment * Layer::row_alignment;
    for (int other = owner(expert); other != sender; other = (other + 1) % ranks) row += count(other, expert);
    return row;
  }
};
