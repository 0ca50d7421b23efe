name: stage
description: A pipeline in which every rank but the last multiplies, and sends the product to the next.
ranks: [3]
graph: true
roles:
  later: rank > 0
shapes:
  default: {tokens: 2048, hidden: 1024}
  sim: {tokens: {min: 1, max: 140}, hidden: 16}
inputs:
  x: {dtype: bfloat16, shape: [tokens, hidden]}
  w: {dtype: bfloat16, shape: [hidden, hidden]}
outputs:
  y: {dtype: bfloat16, shape: [tokens, hidden], role: later, ordinary: true, rtol: 0.008, atol: 0.008}
