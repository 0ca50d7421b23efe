description: What `doctor` judges. Every rank multiplies its a by its b transposed, and all ranks gather the products.
ranks: [2]
shapes:
  default: {m: 128, n: 128, k: 64}
  sim: {m: 8, n: 16, k: 8}
inputs:
  a: {dtype: bfloat16, shape: [m, k]}
  b: {dtype: bfloat16, shape: [n, k]}
outputs:
  c: {dtype: bfloat16, shape: [ranks, m, n], rtol: 0.008, atol: 0.008}
