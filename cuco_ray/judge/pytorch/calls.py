"""A call of torch.distributed in one plain form, and what it means."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_COMBINE = {"sum": torch.add, "avg": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


@dataclass(frozen=True)
class Call:
    """A side that has a share for each rank is a list of those, or one tensor with equal shares in a row."""

    op: str  # a model.graph.Collective, "barrier" or "objects"
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    reduction: str = ""
    peer: int = 0  # or the root
    background: bool = False
    payload: object = None  # of the collectives on Python objects


def share_sizes(side: Sequence[Tensor], ranks: int) -> list[int]:
    if len(side) == 1 and side[0].numel() % ranks == 0:
        return [side[0].numel() // ranks] * ranks
    if len(side) != ranks:
        raise ValueError(f"tensors of shapes {[tuple(each.shape) for each in side]} are no shares for {ranks} ranks.")
    return [share.numel() for share in side]


def _share(side: Sequence[Tensor], rank: int, ranks: int) -> Tensor:
    return side[rank].reshape(-1) if len(side) > 1 else side[0].reshape(ranks, side[0].numel() // ranks)[rank]


def _sources(call: Call, calls: Sequence[Call], rank: int) -> list[Call]:
    """The calls whose data this one gets."""
    if call.op in ("reduce", "gather") and rank != call.peer:
        return []
    return [calls[call.peer]] if call.op in ("broadcast", "scatter") else list(calls)


def check_agreement(calls: Sequence[Call], rank: int) -> None:
    """Raise ValueError where NCCL would hang or mangle the data."""
    call, ranks = calls[rank], len(calls)
    if call.op == "recv":
        sources = [calls[0]]
    elif len({(each.op, each.reduction, each.peer) for each in calls}) > 1:
        made = ", ".join(f"{each.op}({each.reduction or each.peer})" for each in calls)
        raise ValueError(f"the ranks make different calls at the same point: {made}.")
    else:
        sources = _sources(call, calls, rank)
    if call.op == "barrier" or not sources:
        return
    scattered = call.op in ("reduce_scatter", "all_to_all", "scatter")
    sent = [share_sizes(each.inputs, ranks)[rank] if scattered else each.inputs[0].numel() for each in sources]
    gathered = call.op in ("all_gather", "all_to_all", "gather")
    expected = share_sizes(call.outputs, ranks) if gathered else [call.outputs[0].numel()] * len(sent)
    if sent != expected:
        raise ValueError(f"in {call.op}, a rank expects {expected} elements and is sent {sent}.")
    if len(dtypes := {call.outputs[0].dtype, *(each.inputs[0].dtype for each in sources)}) > 1:
        raise ValueError(f"{call.op} is given both {' and '.join(sorted(map(str, dtypes)))}.")


def outcome(call: Call, calls: Sequence[Call], rank: int) -> list[Tensor]:
    """The values of `call`'s outputs, flat. Sums are rounded at each rank, as a ring rounds them."""
    if call.op == "barrier":
        return []
    scattered = call.op in ("reduce_scatter", "all_to_all", "scatter")
    parts = [
        _share(each.inputs, rank, len(calls)) if scattered else each.inputs[0].reshape(-1)
        for each in _sources(call, calls, rank)
    ]
    if call.reduction and parts:
        dtype = parts[0].dtype
        if dtype.itemsize == 1 and dtype.is_floating_point:  # PyTorch has no arithmetic on float8
            parts = [part.float() for part in parts]
        total = functools.reduce(_COMBINE[call.reduction], parts)
        return [(total / len(parts) if call.reduction == "avg" else total).to(dtype)]
    return [torch.cat(parts)] if len(parts) > 1 and len(call.outputs) == 1 else parts
