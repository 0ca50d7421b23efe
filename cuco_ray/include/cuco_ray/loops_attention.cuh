// PyTorch's scaled_dot_product_attention on dense [batch, heads, length, dim] tensors, for the baselines of its steps.
#pragma once
#include <cuco_ray/attention.cuh>
#include <cuco_ray/loops.cuh>

namespace cuco_ray::loops {

struct AttentionShape {
  int64_t batch, heads, key_heads, queries, keys, dim;
  double scale = 1 / std::sqrt(double(dim));
};

namespace detail {

// For the head dimensions that `attend` lacks, such as those of a small test shape. A thread makes one element.
template <bool Causal> struct PlainAttention {
  const bf16 *q, *k, *v;
  bf16* out;
  AttentionShape shape;

  template <int> __device__ void at(int64_t head, int64_t query, int64_t column) const {
    const int64_t row = (head * shape.queries + query) * shape.dim;
    const int64_t first = head / (shape.heads / shape.key_heads) * shape.keys * shape.dim;
    float top = -INFINITY, total = 0, sum = 0;
    for (int64_t key = 0; key < (Causal ? minimum(query + 1, shape.keys) : shape.keys); ++key) {
      float score = 0;
      for (int i = 0; i < shape.dim; ++i) score += float(q[row + i]) * float(k[first + key * shape.dim + i]);
      score *= float(shape.scale);
      const float before = top;
      top = fmaxf(top, score);
      const float fade = expf(before - top), weight = expf(score - top);
      total = total * fade + weight;
      sum = sum * fade + weight * float(v[first + key * shape.dim + column]);
    }
    out[row + column] = bf16(sum / total);
  }
};

}  // namespace detail

template <bool Causal> void attention(Context& ctx, const bf16* q, const bf16* k, const bf16* v, bf16* out, AttentionShape shape) {
  const int heads = shape.batch * shape.heads;
  if (shape.dim != 32 && shape.dim != 64 && shape.dim != 128)
    return for_each<1>(ctx.stream, detail::PlainAttention<Causal>{q, k, v, out, shape}, {heads, shape.queries, shape.dim});
  attend<Causal ? AttentionMask::causal : AttentionMask::none>(
      ctx, ctx.stream, shape.dim,
      {.q = q, .k = k, .v = v, .out = out, .heads = heads, .queries = int(shape.queries), .keys = int(shape.keys),
       .kv_heads = int(shape.batch * shape.key_heads), .scale = float(shape.scale)});
}

}  // namespace cuco_ray::loops
