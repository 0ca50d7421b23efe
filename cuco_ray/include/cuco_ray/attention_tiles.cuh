// attention.cuh on a GPU. One warp loads tiles of K and V into a ring of stages. Two warpgroups take 64 queries
// each, and compute the softmax of one tile while the tensor cores multiply the tile before it.
#pragma once
#include <cmath>

#include <cuco_ray/attention_engines.cuh>

namespace cuco_ray::detail {

// The two warpgroups take turns at the exponential unit. Left alone they can fall into step: both queue for it, and
// then both leave it idle.
template <bool Hopper> struct ExponentTurns {
  uint32_t barriers;  // one for each warpgroup
  int group, parity = !group;

  CUCO_PTX void take() {
    if constexpr (Hopper) ptx::mbarrier_wait(barriers + 8 * group, parity), parity ^= 1;
  }
  // A sum of weights is never negative. The test keeps ptxas from lifting the arrival above the weights in it.
  CUCO_PTX void pass_after(float weights) const {
    if (Hopper && threadIdx.x % 32 == 0 && !(weights < 0)) ptx::mbarrier_arrive(barriers + 8 * !group);
  }
};

// Online softmax for a thread's two rows. Accumulator i belongs to row i / 2 % 2, which four lanes share.
struct OnlineSoftmax {
  float scale;  // from a score to a power of two
  float top[2] = {-INFINITY, -INFINITY}, sum[2] = {0, 0}, shrink[2];

  // Turns scores into weights, relative to the highest score so far. Only the first `valid` keys exist.
  template <int Count, class Turns> CUCO_PTX void weigh(float (&s)[Count], int valid, Turns& turns) {
    if (valid < 2 * Count) {
      valid -= threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < Count; ++i) s[i] = i / 4 * 8 + i % 2 < valid ? s[i] : -INFINITY;
    }
    float offset[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = top[row], odd = s[2 * row + 1];
#pragma unroll
      for (int i = 2 * row; i < Count; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      float highest = fmaxf(even, odd);
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
      shrink[row] = ptx::exp2((top[row] - highest) * scale);
      top[row] = highest, sum[row] *= shrink[row], offset[row] = -highest * scale;
    }
    ptx::pin(offset), turns.take(), ptx::pin(offset);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sum[i / 2 % 2] += s[i] = ptx::exp2(fmaf(s[i], scale, offset[i / 2 % 2]));
      if (i == Count * 3 / 4) turns.pass_after(sum[0] + sum[1]);  // early, since the other takes a while to start
    }
  }

  // Brings the output up to date with the last weigh(), and rounds its weights into the left operand of a product.
  template <int Outputs, int Count>
  CUCO_PTX void prepare(float (&o)[Outputs], uint32_t (&p)[Count / 8][4], const float (&s)[Count]) const {
#pragma unroll
    for (int i = 0; i < Outputs; ++i) o[i] *= shrink[i / 2 % 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) p[i / 4][i % 4] = ptx::pack_bf16(s[2 * i], s[2 * i + 1]);
  }

  CUCO_PTX float total(int row) const {
    const float half = sum[row] + __shfl_xor_sync(~0u, sum[row], 1);
    return half + __shfl_xor_sync(~0u, half, 2);
  }
};

template <int Dim, int Keys, bool Hopper> class AttentionTiles {
  using Engine = std::conditional_t<Hopper, HopperEngine<Dim, Keys>, PortableEngine<Dim, Keys>>;
  using Turns = ExponentTurns<Hopper>;
  static constexpr int tile_bytes = KeyTile<Dim, Keys>::bytes;
  static constexpr int room = (Hopper ? 192 : 96) << 10, stages = room / (2 * tile_bytes) < 6 ? room / (2 * tile_bytes) : 6;
  static_assert(stages >= 3, "this many keys in a tile leave too few stages");
  static constexpr int rows = 128, compute_warps = rows / 16;
  // Of each thread on Hopper, in the first warpgroup and in the other two. The block has 3 * 168 to share out.
  static constexpr int spare_registers = Dim < 128 ? 104 : 56, compute_registers = (3 * 168 - spare_registers) / 2;

 public:
  static constexpr int threads = 384;
  static constexpr int shared_bytes = stages * 2 * tile_bytes + 1024;  // a swizzled tile is aligned to 1 KiB

  explicit AttentionTiles(const AttentionArgs& args)
      : k_{Engine::source(args.k, args.heads * args.blocks, args.keys), Engine::source(args.first_k, args.heads, args.keys)},
        v_{Engine::source(args.v, args.heads * args.blocks, args.keys), Engine::source(args.first_v, args.heads, args.keys)} {}

  template <class Ready, class Background>
  CUCO_PTX void run(const AttentionArgs& args, Ready ready, Background background) const {
    extern __shared__ char attention_memory[];
    __shared__ uint64_t barriers[2 * stages + 2];  // full, empty, and the turns
    const Ring ring{(ptx::shared_address(attention_memory) + 1023) & ~1023u, ptx::shared_address(barriers)};
    if (threadIdx.x < stages) {
      ptx::mbarrier_init(ring.barriers + 8 * threadIdx.x, Engine::loaders);
      ptx::mbarrier_init(ring.barriers + 8 * (stages + threadIdx.x), compute_warps);
      if (threadIdx.x < 2) ptx::mbarrier_init(ring.barriers + 8 * (2 * stages + threadIdx.x), compute_warps / 2);
      if constexpr (Hopper) ptx::mbarrier_init_fence();
    }
    __syncthreads();

    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // known to be uniform, so descriptors are too
    if (group == 0) {
      if constexpr (Hopper) ptx::shrink_registers<spare_registers>();
      if (threadIdx.x < Engine::loaders) load(args, ring, ready);
      else if (threadIdx.x >= 32) background(AttentionCrew(1, 3, 0));
    } else {
      if constexpr (Hopper) ptx::grow_registers<compute_registers>();
      compute(args, ring, Turns{ring.barriers + 8 * 2 * stages, group - 1});
    }
  }

 private:
  typename Engine::Source k_[2], v_[2];  // of all blocks, and of the first

  struct Ring {
    uint32_t memory, barriers;
    int stage = 0, parity = 0;

    CUCO_PTX uint32_t k() const { return memory + stage * 2 * tile_bytes; }
    CUCO_PTX uint32_t v() const { return k() + tile_bytes; }
    CUCO_PTX uint32_t full() const { return barriers + 8 * stage; }
    CUCO_PTX uint32_t empty() const { return full() + 8 * stages; }
    CUCO_PTX void advance() {
      if (++stage == stages) stage = 0, parity ^= 1;
    }
    CUCO_PTX void release() const {
      if (threadIdx.x % 32 == 0) ptx::mbarrier_arrive(empty());
    }
  };

  CUCO_PTX static int tiles_per_head(const AttentionArgs& args) { return (args.queries + rows - 1) / rows; }

  template <class Ready> CUCO_PTX void load(const AttentionArgs& args, Ring ring, Ready ready) const {
    for (int tile = blockIdx.x; tile < args.heads * tiles_per_head(args); tile += gridDim.x) {
      const int head = tile / tiles_per_head(args);
      for (int visit = 0; visit < args.visits; ++visit) {
        const int block = (args.first + visit) % args.blocks, source = visit == 0;
        if (threadIdx.x == 0) ready(block, head);
        Engine::acquire();
        for (int key = 0; key < args.keys; key += Keys, ring.advance()) {
          Engine::wait(ring.empty(), ring.parity ^ 1);
          Engine::load(ring.k(), ring.full(), k_[source], v_[source], source ? head : block * args.heads + head, key);
        }
      }
    }
    if constexpr (!Hopper) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Where a thread's two rows of a tile are in q and out. A row past the end is read as the last one.
  struct Rows {
    int index[2];
    bool exists[2];

    CUCO_PTX Rows(const AttentionArgs& args, int tile) {
      const int head = tile / tiles_per_head(args), warp = threadIdx.x / 32 - 4;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int query = tile % tiles_per_head(args) * rows + 16 * warp + threadIdx.x % 32 / 4 + 8 * row;
        exists[row] = query < args.queries;
        index[row] = head * args.queries + min(query, args.queries - 1);
      }
    }
    // The columns of accumulators 2i and 2i + 1, which are also those of register i of a left operand.
    template <class Pair, class T> CUCO_PTX Pair& pair(T* matrix, int i) const {
      return *reinterpret_cast<Pair*>(matrix + int64_t(index[i % 2]) * Dim + threadIdx.x % 4 * 2 + i / 2 * 8);
    }
  };

  CUCO_PTX static void load_queries(uint32_t (&q)[Dim / 16][4], const AttentionArgs& args, int tile) {
    const Rows mine(args, tile);
#pragma unroll
    for (int i = 0; i < Dim / 4; ++i) q[i / 4][i % 4] = mine.template pair<const uint32_t>(args.q, i);
  }

  CUCO_PTX static void resume(float (&o)[Dim / 2], OnlineSoftmax& softmax, const AttentionArgs& args, Rows mine) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      softmax.top[row] = args.log_sums[mine.index[row]] / softmax.scale, softmax.sum[row] = 0.25f;
#pragma unroll
    for (int i = 0; i < Dim / 4; ++i) {
      const float2 pair = __bfloat1622float2(mine.template pair<__nv_bfloat162>(args.out, i));
      o[2 * i] = pair.x, o[2 * i + 1] = pair.y;
    }
  }

  CUCO_PTX static void store(const float (&o)[Dim / 2], const OnlineSoftmax& softmax, const AttentionArgs& args, Rows mine) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax.total(row), inverse = __fdividef(1, total);
      if (!mine.exists[row]) continue;
      if (args.log_sums) args.log_sums[mine.index[row]] = softmax.top[row] * softmax.scale + __log2f(total);
#pragma unroll
      for (int i = row; i < Dim / 4; i += 2)
        mine.template pair<uint32_t>(args.out, i) = ptx::pack_bf16(o[2 * i] * inverse, o[2 * i + 1] * inverse);
    }
  }

  CUCO_PTX static void await_next(Ring ring) {
    ring.advance();
    Engine::wait(ring.full(), ring.parity);
  }

  CUCO_PTX void compute(const AttentionArgs& args, Ring ring, Turns turns) const {
    const int tiles = args.heads * tiles_per_head(args), steps = args.visits * ((args.keys + Keys - 1) / Keys);
    uint32_t q[Dim / 16][4], p[Keys / 16][4];
    if (blockIdx.x < tiles) load_queries(q, args, blockIdx.x);

    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const int next = min(tile + int(gridDim.x), tiles - 1);
#pragma unroll
      for (int row : Rows(args, next).index) ptx::prefetch(args.q + int64_t(row) * Dim + threadIdx.x % 4 * (Dim / 4));
      OnlineSoftmax softmax{attention_scale<Dim>};
      float s[Keys / 2], o[Dim / 2] = {};
      if (args.resume) resume(o, softmax, args, Rows(args, tile));
      int left = args.keys;  // in this block

      Engine::wait(ring.full(), ring.parity);
      Engine::start_scores(s, q, ring.k());
      Engine::template finish<0>(s);
      softmax.weigh(s, left, turns);
      softmax.prepare(o, p, s);
      if (steps > 1) await_next(ring);

#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        const Ring before = ring;
        ring.advance();
        left = left > Keys ? left - Keys : args.keys;
        Engine::start_scores(s, q, ring.k());
        Engine::start_values(o, p, before.v());
        Engine::template finish<1>(s);
        softmax.weigh(s, left, turns);
        ptx::pin(s);
        // Here, because ptxas would lift the wait for o above the softmax if no branch stood between them.
        if (step + 1 < steps) await_next(ring);
        Engine::template finish<0>(o);
        before.release();
        ptx::pin(s);
        softmax.prepare(o, p, s);
      }

      load_queries(q, args, next);
      Engine::start_values(o, p, ring.v());
      Engine::template finish<0>(o);
      ring.release();
      ring.advance();
      store(o, softmax, args, Rows(args, tile));
    }
  }
};

}  // namespace cuco_ray::detail
