name: grouped_gemm
description: Three groups of rows, with sizes that only the device knows, each times its own matrix.
ranks: [2]
shapes:
  default: {m: {min: 1, max: 1500}, n: 1000, k: 328}
  narrow: {m: {min: 1, max: 200}, n: 8, k: 8}
  sim: {m: {min: 1, max: 300}, n: 40, k: 24}
  unaligned: {m: 8, n: 12, k: 8}
inputs:
  a: {dtype: bfloat16, shape: [m, k]}
  b: {dtype: bfloat16, shape: [3, 2 * n, k]}
  starts: {dtype: int32, shape: [4]}
outputs:
  plain: {dtype: bfloat16, shape: [m, 2 * n], rtol: 0.008, atol: 0.002}
  gated: {dtype: bfloat16, shape: [m, n], rtol: 0.008, atol: 0.002}
  last_column: {dtype: bfloat16, shape: [m], rtol: 0.008, atol: 0.002}
