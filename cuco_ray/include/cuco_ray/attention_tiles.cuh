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
  float top[2] = {lowest_score, lowest_score}, sum[2] = {0, 0}, shrink[2];

  // Turns scores into weights, relative to the highest score so far. Each row sees only its first `seen` keys.
  template <int Count, class Turns> CUCO_PTX void weigh(float (&s)[Count], const int (&seen)[2], Turns& turns) {
    if (__any_sync(~0u, seen[0] < 2 * Count)) {
      const int valid[] = {seen[0] - int(threadIdx.x % 4 * 2), seen[1] - int(threadIdx.x % 4 * 2)};
#pragma unroll
      for (int i = 0; i < Count; ++i) s[i] = i / 4 * 8 + i % 2 < valid[i / 2 % 2] ? s[i] : -INFINITY;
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
    for (int i = 0; i < Count / 2; ++i) p[i / 4][i % 4] = pack_pair<bf16>(s[2 * i], s[2 * i + 1]);
  }

  CUCO_PTX float total(int row) const {
    const float half = sum[row] + __shfl_xor_sync(~0u, sum[row], 1);
    return half + __shfl_xor_sync(~0u, half, 2);
  }
};

template <int Dim, int Keys, bool Hopper, AttentionMask Mask> class AttentionTiles {
  using Engine = std::conditional_t<Hopper, HopperEngine<Dim, Keys>, PortableEngine<Dim, Keys>>;
  using Turns = ExponentTurns<Hopper>;
  static constexpr int tile_bytes = KeyTile<Dim, Keys>::bytes;
  static constexpr int room = (Hopper ? 192 : 96) << 10, stages = room / (2 * tile_bytes) < 6 ? room / (2 * tile_bytes) : 6;
  static_assert(stages >= 3, "this many keys in a tile leave too few stages");
  static constexpr int rows = 128, compute_warps = rows / 16;
  // Of each thread on Hopper, in the first warpgroup and in the other two. The block has 3 * 168 to share out.
  static constexpr int spare_registers = Dim < 128 ? 104 : 56, compute_registers = (3 * 168 - spare_registers) / 2;

 public:
  using Plan = AttentionPlan<rows, Mask>;
  static constexpr int threads = 384;
  static constexpr int shared_bytes = stages * 2 * tile_bytes + 1024;  // a swizzled tile is aligned to 1 KiB

  explicit AttentionTiles(const AttentionArgs& args)
      : k_{Engine::source(args.k, args.kv_heads * args.blocks, args.keys), Engine::source(args.first_k, args.kv_heads, args.keys)},
        v_{Engine::source(args.v, args.kv_heads * args.blocks, args.keys), Engine::source(args.first_v, args.kv_heads, args.keys)} {}

  template <class Ready, class Background>
  CUCO_PTX void run(const Plan& plan, Ready ready, Background background) const {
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
      if (threadIdx.x < Engine::loaders) load(plan, ring, ready);
      else if (threadIdx.x >= 32) background(AttentionCrew(1, 3, 0));
    } else {
      if constexpr (Hopper) ptx::grow_registers<compute_registers>();
      compute(plan, ring, Turns{ring.barriers + 8 * 2 * stages, group - 1});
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

  using Tile = typename Plan::Tile;

  template <class Ready> CUCO_PTX void load(const Plan& plan, Ring ring, Ready ready) const {
    for (int wave = 0; plan.index(wave) < plan.tiles; ++wave) {
      const Tile tile = plan.tile(plan.index(wave));
      const int head = plan.kv_head(tile);
      for (int visit = 0; visit < plan.visits; ++visit) {
        const int block = plan.block_of(visit), source = visit == 0, keys = plan.read(tile, visit);
        if (keys == 0) continue;
        if (threadIdx.x == 0) ready(block, head);
        Engine::acquire();
        for (int key = 0; key < keys; key += Keys, ring.advance()) {
          Engine::wait(ring.empty(), ring.parity ^ 1);
          Engine::load(ring.k(), ring.full(), k_[source], v_[source], source ? head : block * plan.kv_heads + head, key);
        }
      }
    }
    if constexpr (!Hopper) ptx::cp_async_wait_all();
  }

  // A thread's two rows of a tile. A row past the end is read as the last one.
  struct Rows {
    const Plan& plan;
    Tile tile;

    CUCO_PTX int wanted(int row) const { return tile.query + 16 * (threadIdx.x / 32 - 4) + threadIdx.x % 32 / 4 + 8 * row; }
    CUCO_PTX int query(int row) const { return min(wanted(row), plan.queries - 1); }
    CUCO_PTX const bf16* q(int row) const { return plan.q + tile.block * plan.q_stride + plan.row(tile, query(row)) * Dim; }
    CUCO_PTX bf16* out(int row) const { return plan.out + tile.block * plan.out_stride + plan.row(tile, query(row)) * Dim; }
    // The columns of accumulators 2i and 2i + 1, which are also those of register i of a left operand.
    CUCO_PTX static int col(int i) { return threadIdx.x % 4 * 2 + i / 2 * 8; }
  };

  // The tile of keys that is next: how many the queries' tile has yet to read in its block, and each row to see.
  struct Cursor {
    int visit = -1, left = 0, seen[2];

    CUCO_PTX void advance(const Rows& mine) {
      if constexpr (Mask == AttentionMask::none) {
        seen[0] = seen[1] = left = left > Keys ? left - Keys : mine.plan.keys;
      } else if (left > Keys) {
        left -= Keys, seen[0] -= Keys, seen[1] -= Keys;
      } else {
        while (!(left = mine.plan.read(mine.tile, ++visit))) {}
        for (int row = 0; row < 2; ++row) seen[row] = mine.plan.seen(mine.tile, mine.query(row), visit);
      }
    }
  };

  CUCO_PTX static void load_queries(uint32_t (&q)[Dim / 16][4], const Rows& mine) {
#pragma unroll
    for (int i = 0; i < Dim / 4; ++i) q[i / 4][i % 4] = *reinterpret_cast<const uint32_t*>(mine.q(i % 2) + mine.col(i));
  }

  CUCO_PTX static void resume(float (&o)[Dim / 2], OnlineSoftmax& softmax, const Rows& mine) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (mine.wanted(row) >= mine.plan.queries) continue;
      softmax.top[row] = fmaxf(mine.plan.log_sum(mine.tile, mine.query(row)) / softmax.scale, lowest_score);
      softmax.sum[row] = 0.25f;
#pragma unroll
      for (int i = row; i < Dim / 4; i += 2) {
        const float2 pair = __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(mine.out(row) + mine.col(i)));
        o[2 * i] = pair.x, o[2 * i + 1] = pair.y;
      }
    }
  }

  CUCO_PTX static void store(const float (&o)[Dim / 2], const OnlineSoftmax& softmax, const Rows& mine) {
    __syncwarp();  // the other lanes have read log_sums
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax.total(row), inverse = total == 0 ? 0 : __fdividef(1, total);
      if (mine.wanted(row) >= mine.plan.queries) continue;
      if (mine.plan.log_sums && threadIdx.x % 4 == 0)
        mine.plan.log_sum(mine.tile, mine.query(row)) = softmax.top[row] * softmax.scale + __log2f(total);
      bf16* to = mine.out(row);
#pragma unroll
      for (int i = row; i < Dim / 4; i += 2)
        *reinterpret_cast<uint32_t*>(to + mine.col(i)) = pack_pair<bf16>(o[2 * i] * inverse, o[2 * i + 1] * inverse);
    }
  }

  CUCO_PTX static void await_next(Ring ring) {
    ring.advance();
    Engine::wait(ring.full(), ring.parity);
  }

  CUCO_PTX void compute(const Plan& plan, Ring ring, Turns turns) const {
    const auto rows_in = [&](int wave) { return Rows{plan, plan.tile(min(plan.index(wave), plan.tiles - 1))}; };
    uint32_t q[Dim / 16][4], p[Keys / 16][4];
    if (plan.index(0) < plan.tiles) load_queries(q, rows_in(0));

    for (int wave = 0; plan.index(wave) < plan.tiles; ++wave) {
      const Rows mine = rows_in(wave);
#pragma unroll
      for (int row = 0; row < 2; ++row) prefetch_l2(rows_in(wave + 1).q(row) + threadIdx.x % 4 * (Dim / 4));
      OnlineSoftmax softmax{plan.scale};
      float s[Keys / 2], o[Dim / 2] = {};
      if (plan.resume) resume(o, softmax, mine);
      int steps = 0;
      for (int visit = 0; visit < plan.visits; ++visit) steps += (plan.read(mine.tile, visit) + Keys - 1) / Keys;
      Cursor keys;
      keys.advance(mine);

      Engine::wait(ring.full(), ring.parity);
      Engine::start_scores(s, q, ring.k());
      Engine::template finish<0>(s);
      softmax.weigh(s, keys.seen, turns);
      softmax.prepare(o, p, s);
      if (steps > 1) await_next(ring);

#pragma unroll 1
      while (--steps) {
        const Ring before = ring;
        ring.advance();
        keys.advance(mine);
        Engine::start_scores(s, q, ring.k());
        Engine::start_values(o, p, before.v());
        Engine::template finish<1>(s);
        softmax.weigh(s, keys.seen, turns);
        ptx::pin(s);
        // Here, because ptxas would lift the wait for o above the softmax if no branch stood between them.
        if (steps > 1) await_next(ring);
        Engine::template finish<0>(o);
        before.release();
        ptx::pin(s);
        softmax.prepare(o, p, s);
      }

      if (plan.index(wave + 1) < plan.tiles) load_queries(q, rows_in(wave + 1));
      Engine::start_values(o, p, ring.v());
      Engine::template finish<0>(o);
      ring.release();
      ring.advance();
      store(o, softmax, mine);
    }
  }
};

}  // namespace cuco_ray::detail
