// attention.cuh on the simulator: the same hooks and order of reads, with no PTX. One warp computes, a lane for each
// query, and the other is the crew.
#pragma once
#include <cmath>

namespace cuco_ray::detail {

template <int Dim> class AttentionTwin {
  static constexpr int rows = 32, tile_keys = 64;

 public:
  static constexpr int threads = 64, shared_bytes = 0;

  explicit AttentionTwin(const AttentionArgs&) {}

  template <class Ready, class Background>
  __device__ void run(const AttentionArgs& args, Ready ready, Background background) const {
    __syncthreads();
    if (threadIdx.x >= 32) return background(AttentionCrew(1, 1, 0));
    const int per_head = (args.queries + rows - 1) / rows;
    for (int tile = blockIdx.x; tile < args.heads * per_head; tile += gridDim.x)
      attend(args, tile / per_head, tile % per_head * rows, ready);
  }

 private:
  template <class Ready> __device__ static void attend(const AttentionArgs& args, int head, int query, Ready ready) {
    __shared__ float s[rows][tile_keys], o[rows][Dim];
    __shared__ bf16 p[rows][tile_keys];
    const int lane = threadIdx.x, count = min(rows, args.queries - query);
    const int64_t first = int64_t(head) * args.queries + query, mine = first + lane;
    const bool active = lane < count, resumed = active && args.resume;
    float top = resumed ? args.log_sums[mine] : -INFINITY, sum = resumed;
    for (int d = 0; d < Dim; ++d) o[lane][d] = resumed ? __bfloat162float(args.out[mine * Dim + d]) : 0;

    for (int visit = 0; visit < args.visits; ++visit) {
      const int block = (args.first + visit) % args.blocks;
      const int64_t offset = int64_t(visit ? block * args.heads + head : head) * args.keys * Dim;
      const bf16 *k = (visit ? args.k : args.first_k) + offset, *v = (visit ? args.v : args.first_v) + offset;
      if (lane == 0) ready(block, head);
      for (int key = 0; key < args.keys; key += tile_keys) {
        using cuco_sim::matrix;
        const int keys = min(tile_keys, args.keys - key);
        if (lane == 0)
          cuco_sim::mma(count, keys, Dim, matrix(args.q + first * Dim, Dim, 1), matrix(k + key * Dim, 1, Dim),
                        matrix(s[0], tile_keys, 1), false);
        __syncwarp();
        if (active) {
          const float before = top;
          for (int j = 0; j < keys; ++j) top = fmaxf(top, s[lane][j] * attention_scale<Dim>);
          const float shrink = exp2f(before - top);
          sum *= shrink;
          for (int d = 0; d < Dim; ++d) o[lane][d] *= shrink;
          for (int j = 0; j < keys; ++j) {
            const float weight = exp2f(s[lane][j] * attention_scale<Dim> - top);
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
    if (args.log_sums) args.log_sums[mine] = top + log2f(sum);
    for (int d = 0; d < Dim; ++d) args.out[mine * Dim + d] = __float2bfloat16(o[lane][d] / sum);
  }
};

}  // namespace cuco_ray::detail
