name: flash_attention
description: >-
  Context-parallel attention with no mask. A sequence is split evenly over the ranks, and each rank's queries
  attend to the keys and values of all ranks: out = softmax(q k^T / sqrt(dim)) v for each head.
ranks: [4, 2, 8]
shapes:
  default: {sequence: 4096, dim: 32, heads: 8}
  s8192_d32: {sequence: 8192, dim: 32, heads: 8}
  s8192_d64: {sequence: 8192, dim: 64, heads: 8}
  s8192_d128: {sequence: 8192, dim: 128, heads: 8}
  sim: {sequence: 136, dim: 32, heads: 3}
inputs:
  q: {dtype: bfloat16, shape: [heads, sequence / ranks, dim]}
  k: {dtype: bfloat16, shape: [heads, sequence / ranks, dim]}
  v: {dtype: bfloat16, shape: [heads, sequence / ranks, dim]}
outputs:
  # The weights are rounded to bfloat16, which matters where a few large values cancel.
  out: {dtype: bfloat16, shape: [heads, sequence / ranks, dim], rtol: 0.01, atol: 0.012, error_vs_baseline: 2}
