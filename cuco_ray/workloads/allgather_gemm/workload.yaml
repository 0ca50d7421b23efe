name: allgather_gemm
description: >-
  A column-parallel linear layer under sequence parallelism. Rank r holds the r-th share of the tokens in x. Every
  rank multiplies all ranks' tokens by its slice of the weight w transposed, in bfloat16 with float32 sums.
ranks: [2, 4, 8]
graph: true
shapes:
  default: {tokens: 4096, hidden: 8192, features: 10240}  # Llama 3 70B's queries, keys and values
  mlp: {tokens: 4096, hidden: 8192, features: 57344}  # and its gate and up projections
  s2048: {tokens: 2048, hidden: 2048, features: 4096}
  s4096: {tokens: 4096, hidden: 4096, features: 8192}
  varying: {tokens: {min: 8, max: 4096, step: 8}, hidden: 8192, features: 10240}
  sim: {tokens: {min: 8, max: 280, step: 8}, hidden: 24, features: 64}
inputs:
  x: {dtype: bfloat16, shape: [tokens / ranks, hidden]}
  w: {dtype: bfloat16, shape: [features / ranks, hidden], constant: true}
outputs:
  # Products have unit variance at every size. Rounding one costs up to 0.4%; fp8 operands would cost about 0.04.
  y: {dtype: bfloat16, shape: [tokens, features / ranks], rtol: 0.008, atol: 0.008}
