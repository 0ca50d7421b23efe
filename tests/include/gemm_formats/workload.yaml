name: gemm_formats
description: A product in each type and layout, with hooks on the sums, sources of rows, and epilogues that add and scatter.
ranks: [2]
shapes:
  default: {m: {min: 16, max: 1488, step: 16}, n: 1000, k: 336}
  narrow: {m: {min: 16, max: 208, step: 16}, n: 8, k: 16}
  sim: {m: {min: 16, max: 272, step: 16}, n: 40, k: 16}
inputs:
  a8: {dtype: float8_e4m3fn, shape: [m, k]}
  b8: {dtype: float8_e4m3fn, shape: [n, k]}
  a_scales: {dtype: float32, shape: [m]}
  b_scales: {dtype: float32, shape: [n]}
  a16: {dtype: float16, shape: [2, m / 2, k]}
  b16: {dtype: float16, shape: [k, n]}
  a: {dtype: bfloat16, shape: [k - 3, m]}
  b: {dtype: bfloat16, shape: [k - 3, n]}
  total: {dtype: float32, shape: [m, n]}
outputs:
  scaled: {dtype: bfloat16, shape: [m, n], rtol: 0.008, atol: 0.0001}
  biased: {dtype: float16, shape: [2, m, n], rtol: 0.001, atol: 0.001}
  total: {dtype: float32, shape: [m, n], rtol: 0.0001, atol: 0.001}
