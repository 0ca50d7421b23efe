"""Traces the user's step on all ranks at one set of sizes, on the CPU and with no data."""

import collections
import dataclasses
import inspect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cuco_ray.errors import InputError
from cuco_ray.frontends.torch.operations import FUSED_HEAD_DIMS, GroupSlot, Path, Sample, Slot, Trace
from cuco_ray.frontends.torch.recording import KEEPS_STATE, NO_COMPLEX, Recorder, Traced, dtype_name, without_unused
from cuco_ray.frontends.torch.simpler import equal_bags
from cuco_ray.judge.pytorch import attention
from cuco_ray.judge.pytorch.calls import Call, outcome, share_sizes
from cuco_ray.judge.pytorch.devices import CPU, Placed
from cuco_ray.judge.pytorch.drawing import seeded
from cuco_ray.judge.pytorch.faults import FOR_A_MODULE, Unrunnable, Unsupported
from cuco_ray.judge.pytorch.group import Work
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.judge.pytorch.world import Rank, World

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.distributed.ReduceOp.RedOpType)
_CURES: tuple[tuple[Any, str], ...] = (
    (torch.nn.Module, FOR_A_MODULE),
    (Tensor, "For a DTensor, pass and return `to_local()`, and call `DTensor.from_local` in the step."),
    (Work | torch.Future, "Call its wait() in the step, and return the tensor."),
    (np.ndarray, "Convert it with torch.from_numpy."),
)


class _TracedRank(Rank):
    """Records its calls. Values that depend on no input, such as sizes, are exchanged for real."""

    def __init__(self, world: World, rank: int, recorder: Recorder) -> None:
        super().__init__(world, rank)
        self.recorder = recorder

    def call(self, call: Call) -> Work:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            sides = [[self.recorder.adopted(x) for x in side] for side in (call.inputs, call.outputs)]
            call = dataclasses.replace(call, inputs=sides[0], outputs=sides[1])
            if call.op == "send":
                self.recorder.record("dist.send", (call.inputs[0], call.peer))
                super().call(call)
                return Work(lambda: self._awaited(False))
            if call.op == "recv":
                call = dataclasses.replace(call, inputs=[self._arrival(call.outputs[0], call.peer)])
            return super().call(call)

    def _awaited(self, received: bool) -> None:
        self.recorder.record("dist.wait", (received,))

    def _arrival(self, like: Tensor, peer: int) -> Traced:
        return self.recorder.record("dist.recv", (peer,), [torch.empty(like.shape, dtype=like.dtype, device="meta")])[0]

    def snapshot(self, tensor: Any) -> Tensor:
        snapshot = tensor.known.clone() if tensor.root.known else tensor.meta.detach()
        snapshot.traced = tensor
        return snapshot

    def deliver(self, call: Call, calls: Sequence[Call]) -> None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            inputs = [snapshot.traced for snapshot in call.inputs]
            if call.op == "recv":
                self._awaited(True)
                self.recorder.record("copy_", (call.outputs[0], inputs[0]))
            elif call.op != "barrier":  # stream order makes a barrier needless
                self._record(dataclasses.replace(call, inputs=inputs), calls)
            known = not any(x.is_meta for each in calls for x in each.inputs)
            values = outcome(call, calls, self.rank) if known else [None] * len(call.outputs)
            for output, new in zip(call.outputs, values, strict=False):
                self.recorder.overwrite(output, None if new is None else new.reshape(output.shape))

    def _record(self, call: Call, calls: Sequence[Call]) -> None:
        lists = [side for each in calls for side in (each.inputs, each.outputs) if len(side) > 1]
        sizes = (
            {size for each in calls for size in share_sizes(each.inputs, self.ranks)} if call.op == "all_to_all" else ()
        )
        if len(sizes) <= 1 and all(x.shape == side[0].shape for side in lists for x in side):
            details = (call.inputs, call.outputs, call.reduction, call.peer, call.background)
            self.recorder.record(f"dist.{call.op}", details)
            return
        if call.op not in ("all_to_all", "all_gather"):
            raise Unsupported(f"gives {call.op} shares of different shapes. Pad them to one.")
        sent = self._shares(call.inputs) if call.op == "all_to_all" else list(call.inputs) * self.ranks
        arrivals = []
        for peer, (mine, theirs) in enumerate(zip(sent, self._shares(call.outputs), strict=True)):
            if mine.numel():
                self.recorder.record("dist.send", (mine, peer))
            if theirs.numel():
                arrivals.append((theirs, self._arrival(theirs, peer)))
        self._awaited(True)
        for arrival in arrivals:
            self.recorder.record("copy_", arrival)

    def _shares(self, side: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(side) > 1:
            return side
        rows = len(side[0]) // self.ranks
        places = [(side[0], 0, peer * rows, (peer + 1) * rows) for peer in range(self.ranks)]
        return [self.recorder.operate(torch.ops.aten.slice.Tensor, place, {}) for place in places]


class _Calling(Placed):
    """Takes calls before PyTorch breaks them up: equal bags, and attention where a kernel for it exists.

    `fused` has that choice for each line.
    """

    def __init__(self, script: Script, recorder: Recorder, fused: dict[int, bool]) -> None:
        super().__init__(CPU)
        self._script, self._recorder, self._fused = script, recorder, fused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:
            raise Unsupported("assigns to a tensor's `data`. Use `.data.copy_(...)`, or return the new tensor.")
        tensors = [x for _, x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func is F.scaled_dot_product_attention and not (
            torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        ):
            return self._attention(*args, **(kwargs or {}))
        if func is F.embedding_bag and (bags := equal_bags(*args, **(kwargs or {}))) is not None:
            return bags
        return super().__torch_function__(attention.flash if func in attention.FLASH else func, types, args, kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        attention.refuse_dropout(dropout_p)
        dim, usual = query.shape[-1], query.shape[-1] ** -0.5
        fits = query.dtype == torch.bfloat16 and attn_mask is None and (scale is None or scale > 0)
        fits = fits and query.ndim == key.ndim >= 3 and key.shape == value.shape and key.shape[:-3] == query.shape[:-3]
        fits = fits and query.shape[-3] % key.shape[-3] == 0
        if self._fused.setdefault(self._script.current_line(), fits and dim in FUSED_HEAD_DIMS) and fits:
            q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (query, key, value))
            return self._made("attention", (q, k, v, is_causal, scale and float(scale)), q.shape, q.dtype).reshape(
                query.shape
            )

        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        q, k = (x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (query, key))
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = self._made("bmm", (q, k.mT), (*q.shape[:2], k.shape[1]), wide) * (usual if scale is None else scale)
        scores = scores.reshape(*batch, *scores.shape[1:])
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(-1)
        return (weights if attn_mask is None else weights.nan_to_num(0)).to(value.dtype) @ value

    def _made(self, name: str, args: tuple[Any, ...], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self._recorder.record(name, args, [torch.empty(shape, dtype=dtype, device="meta")])[0]


class Tracer:
    def __init__(self, script: Script) -> None:
        self.script = script
        self._fused: dict[int, bool] = {}
        self._inputs_need_data = self._has_repeated = False

    def __call__(self, dims: Mapping[str, int]) -> Sample:
        """The step's first call at these sizes. Raises InputError."""
        try:
            sample = self._sample(dims)
            if not self._has_repeated:
                self._has_repeated, self.script.remembers = True, self._difference(sample)
            return sample
        finally:
            if self.script.remembers:
                self.script.forget()

    def _difference(self, first: Sample) -> str:
        """What shows that a second call is not as the first."""
        try:
            second = self._sample(first.dims)
        except InputError as error:
            return str(error)
        for ours, theirs in zip(first.traces, second.traces, strict=True):
            for one, other in zip(ours.operations, theirs.operations, strict=False):
                if repr(one) != repr(other):
                    return f"{self.script.place(one.line)}: {KEEPS_STATE}"
        return ""

    def _sample(self, dims: Mapping[str, int]) -> Sample:
        world = World(dims["ranks"])
        members = [_TracedRank(world, rank, Recorder(self.script)) for rank in range(world.ranks)]
        with sdpa_kernel(SDPBackend.MATH):
            traces = self.script.run(members, lambda member: self._trace(member, dims))
        return Sample(dict(dims), traces, drawn=self._inputs_need_data)

    def arguments(self, rank: int, dims: Mapping[str, int], group: object) -> inspect.BoundArguments:
        """Their tensors have no data, unless example_inputs cannot do without."""
        if not self._inputs_need_data:
            sketch = Recorder(self.script)
            sketch.strict = False
            try:
                # That initialiser draws again until its values are in range.
                unfilled = mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", lambda x, *_, **__: x)
                with seeded(0, rank), Placed(CPU), unfilled, sketch:
                    return self.script.arguments(rank, dims, group)
            except Unsupported:
                self._inputs_need_data = True
        with seeded(0, rank), Placed(CPU):
            return self.script.arguments(rank, dims, group)

    def _trace(self, member: _TracedRank, dims: Mapping[str, int]) -> Trace:
        recorder, bound = member.recorder, self.arguments(member.rank, dims, member.world.group)
        paths = (("argument", *path) for path, leaf in leaves(bound.arguments) if isinstance(leaf, Tensor))
        inputs: dict[Path, Traced] = {}

        def traced(x: Tensor) -> Tensor:
            meta = torch.empty(slot_of(x).shape, dtype=x.dtype, device="meta")
            path = next(paths)
            inputs[path] = recorder.record("input", (path,), [meta])[0]
            return inputs[path].requires_grad_(x.requires_grad)

        check_constants(bound.arguments, member.world.group)
        made = dict(leaves({"argument": bound.arguments}))
        bound.arguments.update(mapped(traced, dict(bound.arguments)))
        arguments = mapped(lambda x: x, dict(bound.arguments))  # the step may change its lists
        with _Calling(self.script, recorder, self._fused), recorder:
            result = self.script.call(bound)
        _check_containers("the result", result)
        result = mapped(recorder.adopted, result)
        check_constants({"the result": result}, None)

        def argument_behind(x: Any) -> Path | None:
            same = (at for at, given in inputs.items() if given.root is x.root and given.dtype == x.dtype)
            return next((at for at in same if inputs[at].shape == x.shape and x.is_contiguous()), None)

        for one, other in itertools.permutations(inputs, 2):
            if inputs[one].root.written and _overlap(made[one], made[other]):
                names = ["_".join(path[1:]) for path in (one, other)]
                raise Unrunnable(
                    f"updates {names[0]}, which shares memory with {names[1]}, and a kernel's arguments are apart. "
                    "Pass the whole tensor once, and take its views in the step."
                )
        for path, leaf in leaves(result):
            if isinstance(leaf, Tensor) and leaf.numel() and not argument_behind(leaf):
                recorder.record("output", (("result", *path), leaf))
        for path, given in inputs.items():
            if given.root.written:
                recorder.record("output", (path, given))
        return Trace(
            without_unused(recorder.operations),
            slots(arguments, member.world.group, lambda x: {"written": x.root.written}),
            slots(result, None, lambda x: {"argument": argument_behind(x)}),
        )


def _overlap(a: Any, b: Any) -> bool:
    """Views with gaps, such as the parts of a fused projection, are taken to interleave unless they start together."""
    homes = [x.root if isinstance(x, Traced) else x.untyped_storage() for x in (a, b)]
    starts = [x.storage_offset() * x.itemsize for x in (a, b)]
    lengths = [
        (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize for x in (a, b)
    ]
    meet = homes[0] is homes[1] and starts[0] < starts[1] + lengths[1] and starts[1] < starts[0] + lengths[0]
    return meet and (starts[0] == starts[1] or lengths[0] == a.nbytes or lengths[1] == b.nbytes)


def slot_of(x: Tensor, **facts: Any) -> Slot:
    if x.layout != torch.strided:
        raise Unrunnable("takes or returns a sparse tensor. Pass its indices and values, and use index_add.")
    if x.is_complex():
        raise Unrunnable(NO_COMPLEX)
    return Slot(dtype_name(x.dtype), tuple(x.shape), **facts)


def slots(value: Any, group: object, facts: Any) -> Any:
    value = mapped(lambda x: slot_of(x, **facts(x)), value)
    return mapped(lambda _: GroupSlot, value, type(group)) if group else value


def _check_containers(name: str, value: Any) -> None:
    """A workload keeps only plain dicts, with strings as keys."""
    if isinstance(value, dict):
        if type(value) not in (dict, collections.OrderedDict, collections.defaultdict):
            raise Unrunnable(f"{name} holds a {type(value).__name__}. Use a plain dict, or a NamedTuple.")
        for key in (key for key in value if not isinstance(key, str)):
            raise Unrunnable(f"{name} has the key {key!r}. Use strings as keys, or a list.")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ():
        _check_containers(name, item)


def check_constants(named: Mapping[str, Any], group: object) -> None:
    for name, value in named.items():
        _check_containers(name, value)
    for path, leaf in leaves(dict(named)):
        is_wrapper = hasattr(leaf, "__tensor_flatten__")
        if is_wrapper or (leaf is not group and not isinstance(leaf, (Tensor, *_CONSTANTS))):
            cure = next((cure for kind, cure in _CURES if isinstance(leaf, kind)), "Use a NamedTuple or a dict.")
            kind = type(leaf).__name__
            raise Unrunnable(f"{path[0]} holds a {kind}, and a step has only tensors and Python constants. {cure}")
        if group and isinstance(leaf, Tensor) and leaf.is_leaf and leaf.grad is not None:
            raise Unrunnable(f"{path[0]} comes with a `grad`, which a kernel would not get. Pass it as an argument.")
