name: pcg_iteration
description: >-
  One iteration of diagonally preconditioned conjugate gradients for an implicit diffusion step, in float64. The matrix
  has diag on its diagonal and -1 for each of a cell's six neighbours, with zeros outside the grid. Ranks hold
  consecutive slabs of nz planes. A halo exchange and two all-reduced dot products separate three passes. nx is even.
ranks: [4]
shapes:
  default: {nz: 32, ny: 160, nx: 160}
  sim: {nz: 3, ny: 6, nx: 16}
inputs:
  diag: {dtype: float64, shape: [nz, ny, 2 * (nx / 2)], range: [6.5, 8], constant: true, ordinary: true}
  x: {dtype: float64, shape: [nz, ny, nx], ordinary: true}
  r: {dtype: float64, shape: [nz, ny, nx], ordinary: true}
  p: {dtype: float64, shape: [nz, ny, nx], ordinary: true}
  rho: {dtype: float64, shape: [1], ordinary: true}
outputs:
  # reference.py adds an atol for sums that cancel: 1e-12 of the largest term.
  x: {dtype: float64, shape: [nz, ny, nx], ordinary: true, rtol: 1e-15}
  r: {dtype: float64, shape: [nz, ny, nx], ordinary: true, rtol: 1e-15}
  p: {dtype: float64, shape: [nz, ny, nx], ordinary: true, rtol: 1e-15}
  rho: {dtype: float64, shape: [1], ordinary: true, rtol: 1e-12, same_on_all_ranks: true}
