name: ulysses_attention
description: >-
  Causal grouped-query attention under Ulysses sequence parallelism. Rank r holds the r-th share of the sequence, for
  all heads, and gets that share of out = softmax(q k^T / sqrt(dim)) v, where a token sees itself and those before it.
  Adjacent query heads share a head of keys and values. The baseline gives each rank a share of the heads.
ranks: [4, 2, 8]
shapes:
  default: {sequence: 4096, dim: 128, heads: 64, kv_heads: 8}  # Llama 3 70B
  s2048: {sequence: 2048}
  s8192: {sequence: 8192}
  sim: {sequence: 72, dim: 32, heads: 16, kv_heads: 8}
inputs:
  q: {dtype: bfloat16, shape: [heads, sequence / ranks, dim]}
  k: {dtype: bfloat16, shape: [kv_heads, sequence / ranks, dim]}
  v: {dtype: bfloat16, shape: [kv_heads, sequence / ranks, dim]}
outputs:
  # The weights are rounded to bfloat16, which matters where a few large values cancel.
  out: {dtype: bfloat16, shape: [heads, sequence / ranks, dim], rtol: 0.01, atol: 0.012, error_vs_baseline: 2}
