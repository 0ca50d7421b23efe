// The local half of the step, for the baseline and the seeds: a block adds a row to the residual and normalises it.
#pragma once
#include <algorithm>
#include <stdexcept>

#include <cuco_ray/kernel.cuh>
#include <cuco_ray/vector.cuh>

using cuco_ray::bf16;
using Piece = cuco_ray::Bf16x8;  // rows are read and written in pieces of eight values

struct Norm {
  Piece* residual;
  const Piece* weight;
  Piece* y;
  int tokens, pieces;  // pieces in a row

  explicit Norm(cuco_ray::Context& ctx)
      : residual(ctx.tensor("residual").as<Piece>()), weight(ctx.tensor("weight").as<Piece>()),
        y(ctx.tensor("y").as<Piece>()), tokens(ctx.dim("tokens")), pieces(ctx.dim("hidden") / 8) {
    if (ctx.dim("hidden") % (8 * ctx.ranks) || pieces > 1024)
      throw std::runtime_error("hidden must be a multiple of 8 * ranks, and at most 8192");
  }

  // The size of a block whose threads take `each` pieces of a row.
  int threads(int each) const { return (pieces + 32 * each - 1) / (32 * each) * 32; }

  // summed(piece) gives the sum over the ranks. The whole block calls this, for any number of rows in turn.
  template <int Each, class Summed> __device__ __forceinline__ void add_and_normalise(int row, Summed summed) const {
    const int64_t first = int64_t(row) * pieces;
    Piece values[Each], weights[Each], sums[Each];
    for_pieces<Each>([&](int i, int piece) { values[i] = residual[first + piece], weights[i] = weight[piece]; });
    for_pieces<Each>([&](int i, int piece) { sums[i] = summed(piece); });
    float squares = 0;
    for_pieces<Each>([&](int i, int piece) {
      residual[first + piece] = values[i] = Piece::of([&](int j) { return values[i][j] + sums[i][j]; });
#pragma unroll
      for (int j = 0; j < 8; ++j) squares = fmaf(values[i][j], values[i][j], squares);
    });
    const float scale = rsqrtf(__fdividef(block_sum(squares), 8 * pieces) + 1e-6f);
    for_pieces<Each>([&](int i, int piece) {
      y[first + piece] = Piece::of([&](int j) { return values[i][j] * scale * weights[i][j]; });
    });
  }

 private:
  template <int Each, class Action> __device__ __forceinline__ void for_pieces(Action action) const {
#pragma unroll
    for (int i = 0; i < Each; ++i)
      if (const int piece = threadIdx.x + i * blockDim.x; piece < pieces) action(i, piece);
  }

  __device__ __forceinline__ static float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
  }

  __device__ __forceinline__ static float block_sum(float value) {
    __shared__ float warps[32];
    value = warp_sum(value);
    __syncthreads();  // the row before has been read
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : 0);
  }
};

// Adds term(0) to term(Ranks - 1) in float32. The order is the same on every rank, and so are the bits.
template <int Ranks, class Term> __device__ __forceinline__ Piece sum_over_ranks(Term term) {
  Piece terms[Ranks];
#pragma unroll
  for (int rank = 0; rank < Ranks; ++rank) terms[rank] = term(rank);
  return Piece::of([&](int j) {
    float sum = terms[0][j];
#pragma unroll
    for (int rank = 1; rank < Ranks; ++rank) sum += terms[rank][j];
    return sum;
  });
}

// Calls action.operator()<ranks>(), so that loops over the ranks unroll and their loads overlap.
template <class Action> void with_ranks(int ranks, Action action) {
  if (ranks == 2) action.template operator()<2>();
  else if (ranks == 4) action.template operator()<4>();
  else if (ranks == 8) action.template operator()<8>();
  else throw std::runtime_error("this kernel takes 2, 4 or 8 ranks");
}
