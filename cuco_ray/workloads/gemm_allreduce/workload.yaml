name: gemm_allreduce
description: >-
  A row-parallel linear layer. Every rank multiplies its slice of the activations x by its slice of the weight w
  transposed. The products are summed over the ranks, and every rank gets the same bits.
ranks: [2, 4, 8]
graph: true
shapes:
  default: {tokens: 4096, hidden: 8192, inner: 8192}  # Llama 3 70B's attention output
  mlp: {tokens: 4096, hidden: 8192, inner: 28672}  # and its MLP's down projection
  t1024: {tokens: 1024, hidden: 8192, inner: 8192}
  s4096: {tokens: 4096, hidden: 4096, inner: 4096}
  varying: {tokens: {min: 1, max: 4096}, hidden: 8192, inner: 8192}
  sim: {tokens: {min: 1, max: 300}, hidden: 40, inner: 64}
inputs:
  x: {dtype: bfloat16, shape: [tokens, inner / ranks]}
  w: {dtype: bfloat16, shape: [hidden, inner / ranks], constant: true}
outputs:
  # Sums have unit variance at every size. The tolerance allows for a ring that rounds to bfloat16 at each hop.
  y: {dtype: bfloat16, shape: [tokens, hidden], rtol: 0.016, atol: 0.03, error_vs_baseline: 1.5, same_on_all_ranks: true}
