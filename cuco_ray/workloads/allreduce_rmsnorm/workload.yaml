name: allreduce_rmsnorm
description: >-
  The end of a tensor-parallel block. The ranks' partial results x are summed and added to the residual stream in
  place, and y = residual / sqrt(mean(residual^2) + 1e-6) * weight for each token. Every rank starts with the same
  residual and weight, and must end with the same bits.
ranks: [2, 4, 8]
graph: true
shapes:
  default: {tokens: 32, hidden: 4096}
  t1: {tokens: 1, hidden: 4096}
  t8: {tokens: 8, hidden: 4096}
  t128: {tokens: 128, hidden: 4096}
  t1024: {tokens: 1024, hidden: 4096}
  t4096: {tokens: 4096, hidden: 4096}
  t1_h8192: {tokens: 1, hidden: 8192}
  t8_h8192: {tokens: 8, hidden: 8192}
  t32_h8192: {tokens: 32, hidden: 8192}
  t128_h8192: {tokens: 128, hidden: 8192}
  t1024_h8192: {tokens: 1024, hidden: 8192}
  t4096_h8192: {tokens: 4096, hidden: 8192}
  varying: {tokens: {min: 1, max: 4096}, hidden: 4096}
  sim: {tokens: {min: 1, max: 70}, hidden: 320}
inputs:
  # x is symmetric, as the product before it would leave it. The others are a framework's own tensors.
  x: {dtype: bfloat16, shape: [tokens, hidden]}
  residual: {dtype: bfloat16, shape: [tokens, hidden], ordinary: true}
  weight: {dtype: bfloat16, shape: [hidden], ordinary: true, constant: true}
outputs:
  # The sum has unit variance. The tolerance allows for a ring that rounds to bfloat16 at each hop.
  residual: {dtype: bfloat16, shape: [tokens, hidden], ordinary: true, rtol: 0.016, atol: 0.04,
             same_on_all_ranks: true, deterministic: true, error_vs_baseline: 1.5}
  y: {dtype: bfloat16, shape: [tokens, hidden], ordinary: true, rtol: 0.016, atol: 0.04,
      same_on_all_ranks: true, deterministic: true, error_vs_baseline: 1.5}
