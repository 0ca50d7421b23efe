// Attention on tensor cores, over keys that may still be arriving.
// out = softmax(q k^T / sqrt(dim)) v for each head, in bfloat16, for dim 32, 64 or 128. Do not write your own.
// K and V come in blocks, one for each rank of a ring, and each tile of 128 queries visits the blocks in ring order.
// With no mask, CTAs take the tiles in order of head, so send the first heads first. q and out are each touched once,
// so they may lie on peers that have opened the round. Call nothing that is not inlined, such as printf.
//
// Example: Attention over this rank's own keys, with both hooks left empty.
//   #include <cuco_ray/attention.cuh>
//
//   using cuco_ray::bf16;
//
//   template <class Attention>
//   __global__ void __launch_bounds__(Attention::threads, 1) attend_here(const __grid_constant__ Attention attention) {
//     attention.run([&](int block, int head) {}, [&](cuco_ray::AttentionCrew crew) {});
//   }
//
//   struct Kernel {
//     explicit Kernel(cuco_ray::Context&) {}
//
//     void step(cuco_ray::Context& ctx) {
//       const int heads = ctx.dim("heads"), rows = ctx.dim("rows");
//       const cuco_ray::AttentionArgs args{.q = ctx.tensor("q").as<bf16>(), .k = ctx.tensor("k").as<bf16>(),
//                                          .v = ctx.tensor("v").as<bf16>(), .out = ctx.tensor("out").as<bf16>(),
//                                          .heads = heads, .queries = rows, .keys = rows};
//       cuco_ray::with_head_dim(ctx.dim("dim"), [&]<int Dim>() {
//         using Attention = cuco_ray::Attention<Dim>;
//         Attention(ctx, args).launch(attend_here<Attention>, ctx.stream);
//       });
//     }
//   };
//   CUCO_KERNEL(Kernel)
#pragma once
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <type_traits>

#include <cuco_ray/kernel.cuh>
#include <cuco_ray/memory.cuh>

namespace cuco_ray {

using AttentionCrew = ncclCoopWarpSpan;  // a group in the sense of channel.cuh

// causal: blocks follow one another in the sequence, and query i of block b sees keys 0 to i of b and all of earlier ones.
// zigzag: causal, with equal work for all ranks. The sequence is cut in 2 * blocks parts, and block b holds part b and
// then part 2 * blocks - 1 - b.
enum class AttentionMask { none, causal, zigzag };

struct AttentionArgs {
  const bf16* q;     // [heads, queries, dim]
  const bf16 *k, *v; // [blocks, kv_heads, keys, dim]
  bf16* out;         // like q
  int heads, queries, keys, blocks = 1;
  int first = 0, visits = blocks;  // attends to blocks first, first + 1, ... modulo `blocks`
  // [kv_heads, keys, dim]: where block `first` is, if not in k and v. It spares copying a rank's own block.
  const bf16* first_k = nullptr;
  const bf16* first_v = nullptr;
  // To split the blocks over launches: each leaves its state in out and in log_sums, which is [heads, queries],
  // and all but the first resume.
  float* log_sums = nullptr;
  bool resume = false;
  int kv_heads = heads;  // fewer for grouped queries: adjacent heads share their keys and values
  float scale = 0;       // of the scores; 0 is 1 / sqrt(dim)
  // The queries are those of `query_blocks` blocks from `query_block` on. Theirs start q_stride and out_stride elements
  // apart, which may be on different ranks; 0 is one after the other, as in log_sums.
  int query_block = first, query_blocks = 1;
  int64_t q_stride = 0, out_stride = 0;
};

namespace detail {

constexpr float lowest_score = -1e30f;  // stands for the highest of no scores, where infinity would give NaN

// Which tiles of `Rows` queries a CTA takes, and which keys they see.
template <int Rows, AttentionMask Mask> struct AttentionPlan : AttentionArgs {
  int down, tiles;  // in a head of a query block, and in all
  int bunch;        // heads that advance together under a mask

  struct Tile {
    int head, block, query;  // the block counts from query_block
  };

  AttentionPlan(const AttentionArgs& args, int dim)
      : AttentionArgs(args), down((queries + Rows - 1) / Rows), tiles(heads * query_blocks * down) {
    constexpr int64_t cached_bytes = 8 << 20;
    const int64_t fit = cached_bytes / (4 * int64_t(blocks) * keys * dim);
    bunch = int(std::clamp<int64_t>(fit, 1, kv_heads)) * (heads / kv_heads);
  }

  // Under a mask tiles differ in work. So the CTAs take them there and back, and the work falls and rises in turn
  // from bunch to bunch, falling in the last.
  __device__ __forceinline__ int index(int wave) const {
    return wave * gridDim.x + (Mask != AttentionMask::none && wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }
  __device__ __forceinline__ Tile tile(int index) const {
    const int per_head = query_blocks * down;
    int head = index / per_head, place = index % per_head;
    if constexpr (Mask != AttentionMask::none) {
      const int top = head / bunch * bunch, width = min(bunch, heads - top), within = index - top * per_head;
      head = top + within % width;
      place = (heads - 1 - top) / bunch % 2 ? within / width : per_head - 1 - within / width;
    }
    return {head, place / down, place % down * Rows};
  }

  __device__ __forceinline__ int kv_head(Tile tile) const { return tile.head / (heads / kv_heads); }
  __device__ __forceinline__ int block_of(int visit) const { return (first + visit) % blocks; }

  // A query sees the first so many keys of a block. A later query sees no fewer.
  __device__ __forceinline__ int seen(Tile tile, int query, int visit) const {
    if constexpr (Mask == AttentionMask::none) return keys;
    const int own = query_block + tile.block, block = block_of(visit);
    if (block == own) return min(query + 1, keys);
    if constexpr (Mask == AttentionMask::causal) return block < own ? keys : 0;
    return block < own ? keys / 2 : query < queries / 2 ? 0 : keys;
  }
  // The keys that the tile reads: at least one in all.
  __device__ __forceinline__ int read(Tile tile, int visit) const {
    return max(seen(tile, min(tile.query + Rows, queries) - 1, visit), int(visit == 0));
  }

  __device__ __forceinline__ int64_t row(Tile tile, int query) const { return int64_t(tile.head) * queries + query; }
  __device__ __forceinline__ float& log_sum(Tile tile, int query) const {
    return log_sums[int64_t(tile.block) * heads * queries + row(tile, query)];
  }
};

}  // namespace detail

}  // namespace cuco_ray

#include <cuco_ray/attention_tiles.cuh>

namespace cuco_ray {

// `best` is wgmma and TMA on Hopper, and elsewhere `portable`: mma.sync and cp.async.
enum class AttentionPath { best, portable };

// A CTA takes 128 queries. On Hopper it takes TileKeys keys at a time, and on the portable path 64.
template <int Dim, int TileKeys = 128, AttentionPath Path = AttentionPath::best, AttentionMask Mask = AttentionMask::none>
class Attention {
  static_assert(Dim == 32 || Dim == 64 || Dim == 128, "the head dimension is 32, 64 or 128");
  static_assert(TileKeys == 64 || TileKeys == 128, "a tile has 64 or 128 keys");
  static constexpr bool hopper = ptx::hopper && Path == AttentionPath::best;
  using Tiles = detail::AttentionTiles<Dim, hopper ? TileKeys : 64, hopper, Mask>;

 public:
  static constexpr int threads = Tiles::threads;

  Attention(Context& ctx, const AttentionArgs& args) : plan_(completed(args), Dim), tiles_(plan_), ctas_(ctx.sms) {}

  // Starts kernel(*this, arguments...) with a CTA on each of the rank's SMs.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Attention, Parameters...), cudaStream_t stream, Arguments... arguments) const {
    if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Tiles::shared_bytes))
      throw std::runtime_error(std::string("Attention::launch failed: ") + cudaGetErrorString(error));
    kernel<<<ctas_, threads, Tiles::shared_bytes, stream>>>(*this, arguments...);
  }

  // Every thread calls it, as its last statement. The hooks have 104 registers, or 56 at dim 128.
  //   ready(int block, int kv_head)    One thread, before each tile reads these keys: wait here, as ncclCoopThread().
  //   background(AttentionCrew crew)   Three spare warps of each CTA, once, beside the attention: put and signal here.
  // A round may end in `background` only if no q or out is on a peer; else follow with channel.close(stream).
  template <class Ready, class Background>
  __device__ __forceinline__ void run(Ready ready, Background background) const {
    tiles_.run(plan_, ready, background);
  }

 private:
  typename Tiles::Plan plan_;
  Tiles tiles_;
  int ctas_;

  static AttentionArgs completed(AttentionArgs args) {
    if (args.heads < 1 || args.queries < 1 || args.keys < 1 || args.visits < 1 || args.first < 0 || args.first >= args.blocks)
      throw std::runtime_error("Attention needs heads, queries, keys and visits of 1 or more, and first below blocks");
    if (args.resume && !args.log_sums) throw std::runtime_error("Attention cannot resume without log_sums");
    if (args.kv_heads < 1 || args.heads % args.kv_heads) throw std::runtime_error("Attention needs heads to be a multiple of kv_heads");
    if (args.query_blocks < 1 || args.scale < 0) throw std::runtime_error("Attention needs query_blocks of 1 or more, and no negative scale");
    if (Mask == AttentionMask::zigzag && (args.queries != args.keys || args.keys % 2))
      throw std::runtime_error("a zigzag mask needs as many queries as keys in a block, and an even number");
    args.scale = (args.scale ? args.scale : 1 / std::sqrt(float(Dim))) * 1.44269504f;  // to a power of two
    if (!args.q_stride) args.q_stride = int64_t(args.heads) * args.queries * Dim;
    if (!args.out_stride) args.out_stride = int64_t(args.heads) * args.queries * Dim;
    const int64_t first = int64_t(args.first) * args.kv_heads * args.keys * Dim;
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

// Attention with no hooks, for when all blocks are there: attend(...), or attend<AttentionMask::causal>(...).
template <AttentionMask Mask, AttentionPath Path = AttentionPath::best>
void attend(Context& ctx, cudaStream_t stream, int64_t dim, const AttentionArgs& args) {
  with_head_dim(dim, [&]<int Dim>() {
    using Plain = Attention<Dim, 128, Path, Mask>;
    Plain(ctx, args).launch(detail::attend_kernel<Plain>, stream);
  });
}
template <AttentionPath Path = AttentionPath::best>
void attend(Context& ctx, cudaStream_t stream, int64_t dim, const AttentionArgs& args) {
  attend<AttentionMask::none, Path>(ctx, stream, dim, args);
}

}  // namespace cuco_ray
