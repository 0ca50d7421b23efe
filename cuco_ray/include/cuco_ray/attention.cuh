// Attention on tensor cores: out = softmax(q k^T / sqrt(dim)) v for each head, in bfloat16, with no mask.
// K and V come in blocks, one for each rank of a ring, and may still be arriving while the kernel runs.
//
//   cuco_ray::attend(ctx, ctx.stream, dim, args);             // when all blocks are there; or, fused:
//
//   template <class Attention>
//   __global__ void __launch_bounds__(Attention::threads, 1) fused(const __grid_constant__ Attention attention, ...) {
//     attention.run(                                           // every thread calls it, as its last statement
//         [&](int block, int head) {...},                      // one thread, before it reads these keys: wait here
//         [&](cuco_ray::AttentionCrew crew) {...});            // three spare warps of each CTA, once: send here
//   }
//
//   cuco_ray::with_head_dim(dim, [&]<int Dim>() {              // in step()
//     using Attention = cuco_ray::Attention<Dim>;
//     Attention(ctx, args).launch(fused<Attention>, ctx.stream, ...);
//   });
//
// CTAs take tiles of queries in order of head, and each tile visits the blocks in ring order.
#pragma once
#include <cuda_bf16.h>
#include <stdexcept>
#include <string>
#include <type_traits>

#include <cuco_ray/kernel.cuh>

namespace cuco_ray {

using bf16 = __nv_bfloat16;
using AttentionCrew = ncclCoopWarpSpan;  // a group in the sense of channel.cuh

struct AttentionArgs {
  const bf16* q;     // [heads, queries, dim]
  const bf16 *k, *v; // [blocks, heads, keys, dim]
  bf16* out;         // like q
  int heads, queries, keys, blocks = 1;
  int first = 0, visits = blocks;  // attends to blocks first, first + 1, ... modulo `blocks`
  // [heads, keys, dim]: where block `first` is, if not in k and v. It spares copying a rank's own block.
  const bf16* first_k = nullptr;
  const bf16* first_v = nullptr;
  // To split the blocks over launches: each leaves its state in out and in log_sums, which is [heads, queries],
  // and all but the first resume.
  float* log_sums = nullptr;
  bool resume = false;
};

namespace detail {
// log2(e) / sqrt(Dim)
template <int Dim> constexpr float attention_scale = Dim == 32 ? 0.25503486f : Dim == 64 ? 0.18033688f : 0.12751743f;
}  // namespace detail

}  // namespace cuco_ray

#ifdef CUCO_SIM
#include <cuco_ray/attention_twin.cuh>
#else
#include <cuco_ray/attention_tiles.cuh>
#endif

namespace cuco_ray {

// `best` is wgmma and TMA on Hopper, and elsewhere `portable`: mma.sync and cp.async.
enum class AttentionPath { best, portable };

// A CTA takes 128 queries. On Hopper it takes TileKeys keys at a time, and on the portable path 64.
template <int Dim, int TileKeys = 128, AttentionPath Path = AttentionPath::best> class Attention {
  static_assert(Dim == 32 || Dim == 64 || Dim == 128, "the head dimension is 32, 64 or 128");
  static_assert(TileKeys == 64 || TileKeys == 128, "a tile has 64 or 128 keys");
#ifdef CUCO_SIM
  using Tiles = detail::AttentionTwin<Dim>;
#else
  static constexpr bool hopper = ptx::hopper && Path == AttentionPath::best;
  using Tiles = detail::AttentionTiles<Dim, hopper ? TileKeys : 64, hopper>;
#endif

 public:
  static constexpr int threads = Tiles::threads;

  Attention(Context& ctx, const AttentionArgs& args) : args_(completed(args)), tiles_(args_), ctas_(ctx.sms) {}

  // Starts kernel(*this, arguments...) with a CTA on each of the rank's SMs.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Attention, Parameters...), cudaStream_t stream, Arguments... arguments) const {
    if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Tiles::shared_bytes))
      throw std::runtime_error(std::string("Attention::launch failed: ") + cudaGetErrorString(error));
    kernel<<<ctas_, threads, Tiles::shared_bytes, stream>>>(*this, arguments...);
  }

  template <class Ready, class Background>
  __device__ __forceinline__ void run(Ready ready, Background background) const {
    tiles_.run(args_, ready, background);
  }

 private:
  AttentionArgs args_;
  Tiles tiles_;
  int ctas_;

  static AttentionArgs completed(AttentionArgs args) {
    if (args.heads < 1 || args.queries < 1 || args.keys < 1 || args.visits < 1 || args.first < 0 || args.first >= args.blocks)
      throw std::runtime_error("Attention needs heads, queries, keys and visits of 1 or more, and first below blocks");
    if (args.resume && !args.log_sums) throw std::runtime_error("Attention cannot resume without log_sums");
    const int64_t first = int64_t(args.first) * args.heads * args.keys * Dim;
    if (!args.first_k) args.first_k = args.k + first;
    if (!args.first_v) args.first_v = args.v + first;
    return args;
  }
};

// Calls action.operator()<dim>().
template <class Action> void with_head_dim(int64_t dim, Action action) {
  if (dim == 32) action.template operator()<32>();
  else if (dim == 64) action.template operator()<64>();
  else if (dim == 128) action.template operator()<128>();
  else throw std::runtime_error("the head dimension is " + std::to_string(dim) + "; Attention takes 32, 64 or 128");
}

namespace detail {

template <class Attention>
__global__ void __launch_bounds__(Attention::threads, 1) attend_kernel(const __grid_constant__ Attention attention) {
  attention.run([](int, int) {}, [](AttentionCrew) {});
}

}  // namespace detail

template <AttentionPath Path = AttentionPath::best>
void attend(Context& ctx, cudaStream_t stream, int64_t dim, const AttentionArgs& args) {
  with_head_dim(dim, [&]<int Dim>() {
    using Plain = Attention<Dim, 128, Path>;
    Plain(ctx, args).launch(detail::attend_kernel<Plain>, stream);
  });
}

}  // namespace cuco_ray
