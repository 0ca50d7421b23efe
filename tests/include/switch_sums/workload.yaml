name: switch_sums
description: An all-reduce in each type that multimem.cuh sums.
ranks: [2, 4]
shapes:
  default: {n: 65536}
  sim: {n: 416}
inputs:
  a: {dtype: float32, shape: [n]}
  b: {dtype: float16, shape: [n]}
  c: {dtype: bfloat16, shape: [n]}
outputs:
  # One rounding, as a sum in float32 gives.
  a_sum: {dtype: float32, shape: [n], atol: 1e-5, same_on_all_ranks: true}
  b_sum: {dtype: float16, shape: [n], rtol: 0.0005, atol: 1e-5, same_on_all_ranks: true}
  c_sum: {dtype: bfloat16, shape: [n], rtol: 0.004, atol: 1e-5, same_on_all_ranks: true}
