"""What the step must compute. Without this file, the baseline's outputs are the reference."""

from typing import Any


def reference(xp: Any, inputs: list[dict[str, Any]], dims: dict[str, int]) -> list[dict[str, Any]]:
    """`inputs` has one dict of arrays for each rank, and so has the result. `xp` is CuPy or NumPy."""
    y = xp.stack([xp.maximum(rank["x"], 0) for rank in inputs])
    return [{"y": y} for _ in inputs]
