// One rank's share of the heads, for the baseline and the seeds. Tensors are head-major, so a share is contiguous.
#pragma once
#include <cuco_ray/attention.cuh>

using cuco_ray::bf16;

struct Heads {
  int ranks, heads, kv_heads, length;  // of one rank
  int64_t q_size, kv_size;             // of what a rank has for one other

  explicit Heads(cuco_ray::Context& ctx)
      : ranks(ctx.ranks), heads(ctx.dim("heads") / ranks), kv_heads(ctx.dim("kv_heads") / ranks), length(ctx.dim("sequence") / ranks),
        q_size(int64_t(heads) * length * ctx.dim("dim")), kv_size(int64_t(kv_heads) * length * ctx.dim("dim")) {
    if (ctx.dim("kv_heads") % ranks) throw std::runtime_error("kv_heads must be a multiple of ranks");
  }

  // Each has a block for each rank, as an all-to-all leaves them.
  cuco_ray::AttentionArgs over(const bf16* q, const bf16* k, const bf16* v, bf16* out) const {
    return {.q = q, .k = k, .v = v, .out = out, .heads = heads, .queries = length, .keys = length, .blocks = ranks,
            .kv_heads = kv_heads, .query_block = 0, .query_blocks = ranks};
  }
};
