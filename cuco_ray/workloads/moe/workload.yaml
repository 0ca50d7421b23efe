name: moe
description: >-
  A DeepSeek-V3 style expert layer. Each rank holds `experts` experts, numbered on from the rank before, and
  `routing` names each token's top_k. A token is quantised to int8 with a scale for every 128 values, also when its
  expert is local, and goes through down(silu(gate(x)) * up(x)), where w1 is the gate's rows and then the up
  projection's. y is the sum of a token's results times its `gates`. Routing changes every step: rank 0's experts
  are usually `skew` times as popular as the others, but one expert may get every token, and a rank none.
ranks: [2, 4, 8]
shapes:
  default: {tokens: 4096, hidden: 7168, inner: 2048, experts: 1, top_k: 1, skew: 3}
  skew1: {skew: 1}
  skew2: {skew: 2}
  skew4: {skew: 4}
  skew5: {skew: 5}
  top2: {tokens: 2048, experts: 2, top_k: 2, skew: 2}
  sim: {tokens: {min: 1, max: 70}, hidden: 256, inner: 40, experts: 2, top_k: {min: 1, max: 2}, skew: 2}
inputs:
  x: {dtype: bfloat16, shape: [tokens, hidden]}
  routing: {dtype: int32, shape: [tokens, top_k]}
  gates: {dtype: float32, shape: [tokens, top_k]}
  w1: {dtype: bfloat16, shape: [experts, 2 * inner, hidden], constant: true}
  w2: {dtype: bfloat16, shape: [experts, hidden, inner], constant: true}
outputs:
  # The tolerance allows for bfloat16 between the stages. The bound on the error catches a skipped quantisation.
  y: {dtype: bfloat16, shape: [tokens, hidden], rtol: 0.016, atol: 0.04, error_vs_baseline: 1.5}
