name: gemm_reduce_scatter
description: >-
  A row-parallel linear layer under sequence parallelism. Every rank multiplies its slice of the activations x by
  its slice of the weight w transposed. The products are summed over the ranks, and rank r keeps the r-th share of
  the rows.
ranks: [2, 4, 8]
graph: true
shapes:
  default: {tokens: 4096, hidden: 4096, inner: 4096}  # Llama 3 8B's attention output
  mlp: {tokens: 4096, hidden: 4096, inner: 14336}  # and its MLP's down projection
  s2048: {tokens: 2048, hidden: 2048, inner: 2048}
  t1024: {tokens: 1024, hidden: 4096, inner: 4096}
  h8192: {tokens: 4096, hidden: 8192, inner: 8192}  # Llama 3 70B's attention output
  varying: {tokens: {min: 8, max: 4096, step: 8}, hidden: 4096, inner: 4096}
  sim: {tokens: {min: 8, max: 280, step: 8}, hidden: 40, inner: 64}
inputs:
  x: {dtype: bfloat16, shape: [tokens, inner / ranks]}
  w: {dtype: bfloat16, shape: [hidden, inner / ranks], constant: true}
outputs:
  # Sums have unit variance at every size. The tolerance allows for a ring that rounds to bfloat16 at each hop.
  y: {dtype: bfloat16, shape: [tokens / ranks, hidden], rtol: 0.016, atol: 0.03, error_vs_baseline: 1.5}
