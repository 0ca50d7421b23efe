name: gemm_allgather
description: >-
  Every rank multiplies its own a[m, k] by its own b[n, k] transposed, in bfloat16 with float32 sums,
  and all ranks gather the products: c[r] is rank r's.
ranks: [2, 4, 8]
shapes:
  default: {m: 2048, n: 2048, k: 2048}
  s4096: {m: 4096, n: 4096, k: 4096}
  s8192: {m: 8192, n: 8192, k: 8192}
  s16384: {m: 16384, n: 16384, k: 16384}
  ragged: {m: 1999, n: 2040, k: 2056}
  sim: {m: 137, n: 40, k: 72}
inputs:
  a: {dtype: bfloat16, shape: [m, k]}
  b: {dtype: bfloat16, shape: [n, k]}
outputs:
  # Products have unit variance at every size. Rounding one costs up to 0.4%; fp8 operands would cost about 0.04.
  c: {dtype: bfloat16, shape: [ranks, m, n], rtol: 0.008, atol: 0.008}
