"""Walks the tuples, lists and dicts in which a step takes and returns its tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """What nested tuples, lists and dicts hold, each with the keys that lead to it."""
    if isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key)))
    else:
        yield path, value


def mapped(change: Callable[[Any], Any], value: Any, kind: type | tuple[type, ...] = torch.Tensor) -> Any:
    """`value`, with every leaf of that kind changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, item, kind) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(change, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
