name: exchanges
description: The four collectives with hooks, and on symmetric memory without them; then pulls, by each kind of copy.
ranks: [3]
shapes:
  default: {n: {min: 4, max: 300004, step: 4}}
  sim: {n: {min: 4, max: 420, step: 4}}
inputs:
  x: {dtype: float32, shape: [ranks, n]}
  bias: {dtype: float32, shape: [ranks, n], ordinary: true}
outputs:
  hooked: {dtype: float32, shape: [3 * ranks + 1, n], ordinary: true, rtol: 1e-5, atol: 1e-4}
  plain: {dtype: float32, shape: [3 * ranks + 1, n], rtol: 1e-5, atol: 1e-4}
  pulled: {dtype: float32, shape: [3, n], ordinary: true}
