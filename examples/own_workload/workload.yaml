# Made with `cuco-ray init --from my_code.cu`, and then given its real shapes and a reference.
name: row_parallel_linear
description: Every rank multiplies its slice of a weight by its slice of a vector, and all ranks sum the products.
ranks: [2, 4]
shapes:
  default: {rows: 4096, cols: 1024}
  odd: {rows: 1001, cols: 333}
  sim: {rows: 44, cols: 40}
inputs:
  w: {dtype: float32, shape: [rows, cols], constant: true, ordinary: true}
  x: {dtype: float32, shape: [cols], ordinary: true}
outputs:
  y: {dtype: float32, shape: [rows], ordinary: true, rtol: 1e-4, atol: 1e-3, same_on_all_ranks: true}
