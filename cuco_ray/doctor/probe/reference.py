from typing import Any


def reference(xp: Any, inputs: list[dict[str, Any]], dims: dict[str, int]) -> list[dict[str, Any]]:
    # With no matrix product, which would load cuBLAS: that has a probe of its own.
    c = xp.stack([(rank["a"][:, None, :] * rank["b"][None, :, :]).sum(axis=2) for rank in inputs])
    return [{"c": c} for _ in inputs]
