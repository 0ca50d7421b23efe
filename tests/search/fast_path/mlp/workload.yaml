name: mlp
description: A sequence-parallel MLP as a user writes it, with one helper for both products and a kernel between them.
ranks: [2]
shapes:
  default: {tokens: 2048, hidden: 1024, inner: 4096}
  sim: {tokens: {min: 2, max: 36, step: 2}, hidden: 24, inner: 32}
inputs:
  x: {dtype: float16, shape: [tokens / ranks, hidden], ordinary: true}
  up: {dtype: float16, shape: [hidden, inner / ranks], ordinary: true}
  down: {dtype: float16, shape: [inner / ranks, hidden], ordinary: true}
outputs:
  y: {dtype: float16, shape: [tokens / ranks, hidden], ordinary: true, rtol: 0.004, atol: 0.05}
