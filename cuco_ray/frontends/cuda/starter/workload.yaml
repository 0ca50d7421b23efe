# The name defaults to the folder's.
description: Every rank applies ReLU to its slice, and all ranks gather the slices.

# The rank counts that the step supports. The first is the default.
ranks: [2, 4]

# Named sets of dimensions, which a kernel reads with ctx.dim("n").
# `default` is timed, `sim` runs on the CPU simulator, and a winner is checked on all of them.
# A size that changes between steps is a range: {min: 1, max: 4096}.
shapes:
  default: {n: 262144}
  odd: {n: 100003}
  sim: {n: 515}

# The tensors of each rank, which a kernel finds with ctx.tensor("x").
# A shape holds integer expressions over the dimensions and `ranks`, such as [m / ranks, k].
inputs:
  x: {dtype: float32, shape: [n]}

# An output passes when |output - reference| <= atol + rtol * |reference|.
outputs:
  y: {dtype: float32, shape: [ranks, n], rtol: 1e-6, atol: 0}
