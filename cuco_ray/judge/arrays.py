"""Between a tensor's bytes and an array to compute with, on NumPy and CuPy alike."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # of NumPy or CuPy


def decode(xp: ModuleType, raw: Array, dtype: str) -> Array:
    """A flat array of the values in `raw`. Floats narrower than 32 bits become float32."""
    if dtype == "bfloat16":
        return xp.left_shift(raw.view(xp.uint16), xp.uint32(16), dtype=xp.uint32).view(xp.float32)
    if dtype.startswith("float8"):
        return xp.asarray(_float8_values(dtype))[raw]
    values = raw.view(dtype)
    return values.astype(xp.float32) if dtype == "float16" else values


def encode(xp: ModuleType, values: Array, dtype: str) -> Array:
    """The bytes of the nearest values of `dtype`."""
    flat = xp.ascontiguousarray(values).reshape(-1)
    if dtype == "bfloat16":
        bits = flat.astype(xp.float32, copy=False).view(xp.uint32)
        return ((bits + xp.uint32(0x8000)) >> xp.uint32(16)).astype(xp.uint16).view(xp.uint8)
    if dtype.startswith("float8"):
        positive = _float8_values(dtype)[:128]
        positive = positive[np.isfinite(positive)]
        midpoints = xp.asarray((positive[1:] + positive[:-1]) / 2)
        flat = flat.astype(xp.float32, copy=False)
        return (xp.searchsorted(midpoints, xp.abs(flat)) + 128 * xp.signbit(flat)).astype(xp.uint8)
    return flat.astype(dtype).view(xp.uint8)


def anywhere(mask: Array) -> bool:
    """CuPy has maxima and sums built in; it would compile `any` and `count_nonzero` first, for seconds."""
    return bool(mask.size and mask.view("uint8").max())


def count(mask: Array) -> int:
    return int(mask.astype("int64").sum()) if anywhere(mask) else 0


def on_cpu(xp: ModuleType, values: Array) -> Array:
    return values if xp is np else values.get()


def sample(xp: ModuleType, flat: Array, most: int = 8192) -> Array:
    """Evenly spaced values, on the CPU. An odd stride keeps them out of one column."""
    return on_cpu(xp, xp.ascontiguousarray(flat[:: flat.size // most | 1]))


def checksum(xp: ModuleType, raw: Array) -> int:
    """Changes with any one word, and with the words' order."""
    words = raw.view(xp.uint32) if raw.size % 4 == 0 else raw
    return int((words * xp.arange(1, 2 * words.size, 2, dtype=xp.uint64)).sum())


@cache
def _float8_values(dtype: str) -> Array:
    import ml_dtypes

    return np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype)).astype(np.float32)
