name: masked_attention
description: Grouped-query ring attention with a scale of its own, under each causal mask.
ranks: [3]
shapes:
  default: {length: {min: 2, max: 700, step: 2}, heads: 6, kv_heads: 2}
  sim: {length: {min: 2, max: 38, step: 2}, heads: 4, kv_heads: 2}
inputs:
  q: {dtype: bfloat16, shape: [heads, length, 64]}
  k: {dtype: bfloat16, shape: [kv_heads, length, 64]}
  v: {dtype: bfloat16, shape: [kv_heads, length, 64]}
outputs:
  causal: {dtype: bfloat16, shape: [heads, length, 64], rtol: 0.016, atol: 0.016}
  zigzag: {dtype: bfloat16, shape: [heads, length, 64], rtol: 0.016, atol: 0.016}
