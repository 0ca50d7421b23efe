"""The gradients of a PyTorch step, from the function's own backward.

The kernel keeps no intermediate values and no autograd graph, so the function has to run again. The first time, it is
watched to see which of its operations the backward depends on. After that the others are left out: a product that is
followed by an all-reduce, for one, repeats neither.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._distributed_c10d import FakeWork
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from . import choice, fallback
from .agreement import Agreement
from .spec import Numbers, Spec, Tensors

StandIn = Callable[[list[Any]], Any]  # from an operation's flattened arguments to a result of the right form
Schedule = list[tuple[Any, StandIn | None]]  # each operation but the views, and its stand-in if it is left out

_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Backward:
    """One for each process group."""

    def __init__(self, spec: Spec, agreement: Agreement, seconds: float) -> None:
        self._spec, self._agreement, self._seconds = spec, agreement, seconds
        self._schedules: dict[str, tuple[Numbers, Schedule]] = {}

    def gradients(
        self, tensors: Tensors, numbers: Numbers, group: Any, upstream: Tensors, wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """`upstream` has the gradients of the new outputs, then those of the inputs that are updated in place."""
        spec = self._spec
        if spec.function is None:
            raise RuntimeError(
                f"{spec.name}.step has no gradient, since its workload is written in CUDA. Call it under "
                "torch.no_grad(), wrap it in an autograd.Function, or export a step that is written in PyTorch."
            )

        def differentiate(around_forward: Any, around_backward: Any) -> list[torch.Tensor | None]:
            leaves = [t.detach().contiguous().requires_grad_(want) for t, want in zip(tensors, wanted, strict=True)]
            with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
                inputs = [leaf.clone() if place in spec.in_place else leaf for place, leaf in enumerate(leaves)]
                with around_forward:
                    outputs = fallback.run_function(spec, inputs, numbers, group)
            pairs = zip([*outputs, *(inputs[place] for place in spec.in_place)], upstream, strict=True)
            if not (ends := [(output, grad) for output, grad in pairs if output.requires_grad]):
                return [None] * len(tensors)
            starts = [leaf for leaf in leaves if leaf.requires_grad]
            with around_backward:
                found = iter(torch.autograd.grad([e[0] for e in ends], starts, [e[1] for e in ends], allow_unused=True))
            return [next(found) if want else None for want in wanted]

        statement = f"a backward with {choice.signature(spec, tensors)}, for the inputs {list(wanted)}"
        if statement not in self._schedules:
            self._agreement.meet(statement, None, self._seconds)
            watch = _Watch()
            found = differentiate(watch.forward(), watch)
            self._schedules[statement] = numbers, [] if spec.function.caches else self._agreed(watch)
            return found
        watched_numbers, schedule = self._schedules[statement]
        shortened = numbers == watched_numbers  # others may lead the function another way
        self._agreement.note(statement if shortened else f"{statement} and other numbers")
        nothing = contextlib.nullcontext()
        return differentiate(_Shortened(schedule) if shortened and schedule else nothing, nothing)

    def _agreed(self, watch: "_Watch") -> Schedule:
        """A collective is left out only if every rank can do without it."""
        schedule = watch.schedule(keep_collectives=False)
        own = [f"{operation} {stand_in is None}" for operation, stand_in in schedule if _is_collective(operation)]
        paired = any("send" in text or "recv" in text for text in own)
        if any(theirs != own for theirs in self._agreement.exchange(own, self._seconds)) or paired:
            schedule = watch.schedule(keep_collectives=True)
        return schedule if any(stand_in for _, stand_in in schedule) else []


def _is_collective(operation: Any) -> bool:
    return "c10d" in operation.namespace


def _storages(values: Any) -> set[StorageWeakRef]:
    return {fallback.storage(value) for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


@dataclass(frozen=True)
class _Seen:
    operation: Any
    reads: set[StorageWeakRef]
    writes: set[StorageWeakRef]
    stand_in: StandIn | None


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._seen: list[_Seen] = []
        self._needed: set[StorageWeakRef] = set()  # what was saved for the backward, and what that reads
        self._in_forward = False
        self._understood = True

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        def save(tensor: torch.Tensor) -> torch.Tensor:
            self._needed |= _storages(tensor)
            return tensor.detach()

        self._in_forward = True
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor), self:
            yield
        self._in_forward = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs))
        shapes = [getattr(value, "shape", None) for value in given]
        result = operation(*args, **kwargs or {})
        tensors = [value for value in (*given, *tree_leaves(result)) if isinstance(value, torch.Tensor)]
        if any(type(t).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or t.is_sparse for t in tensors):
            self._understood = False
        if not self._understood or operation.is_view:
            return result
        reads = _storages(given)
        if not self._in_forward:
            self._needed |= reads
            return result
        if _HOST_READS & set(operation.tags) or len({tensor.device for tensor in tensors if tensor.dim()}) > 1:
            self._understood = False  # the host may act on values
        named = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | (kwargs or {})
        mutated = [named.get(each.name) for each in operation._schema.arguments if each.is_write]
        # The schemas of collectives do not say what they write.
        writes = (reads if _is_collective(operation) else _storages(mutated)) | (_storages(result) - reads)
        plain = torch.Tag.inplace_view not in operation.tags and shapes == [getattr(v, "shape", None) for v in given]
        if not writes and _storages(result):  # a view in all but name
            reads = set()
        self._seen.append(_Seen(operation, reads, writes, _stand_in(given, result) if writes and plain else None))
        return result

    def schedule(self, *, keep_collectives: bool) -> Schedule:
        needed, schedule = set(self._needed), []
        for seen in reversed(self._seen if self._understood else []):
            kept = not seen.stand_in or seen.writes & needed or (keep_collectives and _is_collective(seen.operation))
            if kept:
                needed |= seen.reads
            schedule.append((seen.operation, None if kept else seen.stand_in))
        return schedule[::-1]


def _stand_in(given: list[Any], result: Any) -> StandIn | None:
    leaves, form = tree_flatten(result)
    makers: list[StandIn] = []
    for leaf in leaves:
        if leaf is None:
            makers.append(lambda _: None)
        elif isinstance(leaf, torch.ScriptObject):  # a collective's Work
            makers.append(lambda _: FakeWork().boxed())
        elif not isinstance(leaf, torch.Tensor):
            return None
        elif places := [place for place, value in enumerate(given) if value is leaf]:
            makers.append(operator.itemgetter(places[0]))
        elif _storages(leaf) & _storages(given):
            return None
        else:
            makers.append(_like(leaf))
    return lambda arguments: tree_unflatten([make(arguments) for make in makers], form)


def _like(tensor: torch.Tensor) -> StandIn:
    shape, strides, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device)


class _Shortened(TorchDispatchMode):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self._next = iter(schedule)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operation.is_view:
            expected, stand_in = next(self._next, (None, None))
            if operation is not expected:
                raise RuntimeError(f"The step must do the same in each call, but ran {operation} for {expected}.")
            if stand_in:
                return stand_in(tree_leaves((args, kwargs)))
        return operation(*args, **kwargs or {})
