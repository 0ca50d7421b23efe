// attention.cuh on the simulator: the same hooks and order of reads, with no PTX. One warp computes, a lane for each
// query, and the other is the crew.
#pragma once
#include <cmath>

namespace cuco_ray::detail {

template <int Dim, AttentionMask Mask> class AttentionTwin {
  static constexpr int rows = 32, tile_keys = 64;

 public:
  using Plan = AttentionPlan<rows, Mask>;
  static constexpr int threads = 64, shared_bytes = 0;

  explicit AttentionTwin(const AttentionArgs&) {}

  template <class Ready, class Background> __device__ void run(const Plan& plan, Ready ready, Background background) const {
    __syncthreads();
    if (threadIdx.x >= 32) return background(AttentionCrew(1, 1, 0));
    for (int wave = 0; plan.index(wave) < plan.tiles; ++wave) attend(plan, plan.tile(plan.index(wave)), ready);
  }

 private:
  template <class Ready> __device__ static void attend(const Plan& plan, typename Plan::Tile tile, Ready ready) {
    __shared__ float s[rows][tile_keys], o[rows][Dim];
    __shared__ bf16 p[rows][tile_keys];
    const int lane = threadIdx.x, count = min(rows, plan.queries - tile.query), query = tile.query + lane, head = plan.kv_head(tile);
    const bf16* q = plan.q + tile.block * plan.q_stride + plan.row(tile, tile.query) * Dim;
    bf16* out = plan.out + tile.block * plan.out_stride + plan.row(tile, query) * Dim;
    const bool active = lane < count, resumed = active && plan.resume;
    float top = resumed ? fmaxf(plan.log_sum(tile, query), lowest_score) : lowest_score, sum = resumed;
    for (int d = 0; d < Dim; ++d) o[lane][d] = resumed ? __bfloat162float(out[d]) : 0;

    for (int visit = 0; visit < plan.visits; ++visit) {
      const int block = plan.block_of(visit), read = plan.read(tile, visit);
      const int64_t offset = int64_t(visit ? block * plan.kv_heads + head : head) * plan.keys * Dim;
      const bf16 *k = (visit ? plan.k : plan.first_k) + offset, *v = (visit ? plan.v : plan.first_v) + offset;
      if (lane == 0 && read) ready(block, head);
      for (int key = 0; key < read; key += tile_keys) {
        using cuco_sim::matrix;
        const int keys = min(tile_keys, plan.keys - key), seen = min(keys, plan.seen(tile, query, visit) - key);
        if (lane == 0)
          cuco_sim::mma(count, keys, Dim, matrix(q, Dim, 1), matrix(k + key * Dim, 1, Dim),
                        matrix(s[0], tile_keys, 1), false);
        __syncwarp();
        if (active) {
          const float before = top;
          for (int j = 0; j < seen; ++j) top = fmaxf(top, s[lane][j] * plan.scale);
          const float shrink = exp2f(before - top);
          sum *= shrink;
          for (int d = 0; d < Dim; ++d) o[lane][d] *= shrink;
          for (int j = 0; j < keys; ++j) {
            const float weight = j < seen ? exp2f(s[lane][j] * plan.scale - top) : 0;
            sum += weight, p[lane][j] = __float2bfloat16(weight);
          }
        }
        __syncwarp();
        if (lane == 0)
          cuco_sim::mma(count, Dim, keys, matrix(p[0], tile_keys, 1), matrix(v + key * Dim, Dim, 1), matrix(o[0], Dim, 1), true);
      }
    }
    __syncwarp();
    if (!active) return;
    if (plan.log_sums) plan.log_sum(tile, query) = top + log2f(sum);
    for (int d = 0; d < Dim; ++d) out[d] = __float2bfloat16(sum ? o[lane][d] / sum : 0);
  }
};

}  // namespace cuco_ray::detail
