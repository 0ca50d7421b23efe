"""The inputs and the right outputs of a PyTorch workload, in the form of a reference.py."""

import copy
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cuco_ray.errors import InputError
from cuco_ray.judge.arrays import Array
from cuco_ray.judge.pytorch.devices import CPU
from cuco_ray.judge.pytorch.drawing import draw
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.script import Script, script_of
from cuco_ray.judge.pytorch.widened import run_widened, wide
from cuco_ray.model.function import Value
from cuco_ray.model.workload import Workload

MARGIN = 4  # a kernel may err this many times as much as the function itself
ROW_VALUES = 32  # fewer errors than this say too little about the next

Dims = Mapping[str, int]
Pair = tuple[Tensor, Tensor]  # as the function computes it, and in float64


class FunctionReference:
    def __init__(self, workload: Workload, script: Script | None = None) -> None:
        assert workload.function
        self._workload, self._function = workload, workload.function
        self._script = script or script_of(workload.function, workload.ranks[0])
        self.as_made = self._script.declared("AS_MADE", workload.inputs)
        self._seed = 0
        self._moved = False  # to the other device, since the user's code failed on the first

    def make_inputs(self, xp: ModuleType, rng: Any, rank: int, dims: Dims) -> dict[str, Array]:
        dims = {name: size for name, size in dims.items() if name != "edge"}
        if rank == 0:
            self._seed = int(rng.integers(0, 1 << 31, 1)[0])
        form = self._function.arguments({**dims, "rank": rank})
        names = [leaf.text for leaf in form.leaves() if leaf.kind == "tensor"]
        as_made = [number for number, name in enumerate(names) if name in self.as_made]
        bound = self._anywhere(xp, lambda device: draw(self._script, rank, dims, self._seed, device, as_made))
        tensors = dict(self._tensors(form, bound.arguments))
        for name, tensor in tensors.items():
            self._check(name, tensor, dims)
        _constants(self._script, rank, tuple(sorted(dims.items())))[:] = [_emptied(bound)]
        return {name: _array(xp, tensor) for name, tensor in tensors.items()}

    def reference(self, xp: ModuleType, inputs: Sequence[Mapping[str, Array]], dims: Dims) -> list[dict[str, Array]]:
        dims = {name: size for name, size in dims.items() if name != "edge"}
        pairs = self._anywhere(xp, lambda device: self.outputs(inputs, dims, device))
        errors = [{name: _error(*pair) for name, pair in each.items()} for each in pairs]
        if any(_says_little([each[name] for each in errors if name in each]) for name in self._workload.outputs):
            # The same inputs, a little smaller, round in other ways.
            for factor in (0.98, 0.96, 0.94, 0.92):
                again = self._anywhere(xp, lambda device, factor=factor: self.outputs(inputs, dims, device, factor))
                for each, more in zip(errors, again, strict=True):
                    each.update({name: torch.maximum(each[name], _error(*more[name])) for name in each})
        results = []
        for each, error in zip(pairs, errors, strict=True):
            result = {}
            for name, (own, precise) in each.items():
                everywhere = [others[name] for others in errors if name in others]
                allowed = _allowed(error[name], everywhere) * (MARGIN if own.is_floating_point() else 1)
                narrow = own.is_floating_point() and own.itemsize < 4
                result[name] = _array(xp, precise.float() if narrow else precise)
                result[f"{name}.atol"] = _array(xp, allowed)
            results.append(result)
        return results

    def outputs(
        self, inputs: Sequence[Mapping[str, Array]], dims: Dims, device: torch.device, factor: float = 1
    ) -> list[dict[str, Pair]]:
        arguments = [self._arguments(rank, dims, arrays, device, factor) for rank, arrays in enumerate(inputs)]
        pairs = []
        for rank, outcome in enumerate(run_widened(self._script, arguments, device)):
            names = {**dims, "rank": rank}
            found = dict(self._tensors(self._function.result(names), outcome.result))
            found |= dict(self._tensors(self._function.arguments(names), outcome.arguments))
            kept = {name: tensor.detach() for name, tensor in found.items() if name in self._workload.outputs}
            for name, tensor in kept.items():
                self._check(name, tensor, dims)
            pairs.append({name: (tensor, wide(tensor)) for name, tensor in kept.items()})
        return pairs

    def _anywhere(self, xp: ModuleType, action: Any) -> Any:
        """On the GPU that `xp` computes on, since the CPU would keep it waiting. Some code runs on only one of them."""
        if not torch.cuda.is_available():
            return action(CPU)
        gpu = torch.device("cuda", xp.cuda.Device().id if xp.__name__ == "cupy" else 0)
        first, second = (gpu, CPU) if (xp.__name__ == "cupy") != self._moved else (CPU, gpu)
        try:
            return _on(first, action)
        except InputError as error:
            result, self._moved = _on(second, action), not self._moved
            logging.getLogger("cuco_ray").warning("The reference now runs on %s. On %s: %s", second, first, error)
            return result

    def _arguments(
        self, rank: int, dims: Dims, arrays: Mapping[str, Array], device: torch.device, factor: float
    ) -> inspect.BoundArguments:
        if not (kept := _constants(self._script, rank, tuple(sorted(dims.items())))):
            kept.append(_emptied(draw(self._script, rank, dims, 0, CPU)))
        bound = copy.copy(kept[0])
        names = (name for name, _ in self._tensors(self._function.arguments({**dims, "rank": rank}), bound.arguments))

        def filled(like: Tensor) -> Tensor:
            values = torch.from_dlpack(arrays[next(names)][None])[0].to(device)  # NumPy's scalars have no DLPack
            values = values * factor if like.is_floating_point() else values
            return values.to(like.dtype, copy=True).requires_grad_(like.requires_grad)

        bound.arguments = mapped(filled, kept[0].arguments)
        return bound

    def _tensors(self, form: Value, value: Any) -> Iterator[tuple[str, Tensor]]:
        forms, found = list(form.leaves()), [leaf for _, leaf in leaves(value)]
        pairs = [(each.text, leaf) for each, leaf in zip(forms, found, strict=False) if each.kind == "tensor"]
        if len(forms) != len(found) or not all(isinstance(leaf, Tensor) for _, leaf in pairs):
            raise self._changed("the arguments or results are not those that were traced")
        return iter(pairs)

    def _check(self, name: str, tensor: Tensor, dims: Dims) -> None:
        if (spec := self._workload.tensors.get(name)) is None:
            raise self._changed(f"workload.yaml has no tensor {name}")
        found = (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        if found != (expected := (spec.dtype, spec.dimensions(dims))):
            raise self._changed(f"at {dict(dims)}, {name} is {found}, and workload.yaml says {expected}")

    def _changed(self, problem: str) -> InputError:
        return InputError(
            f"{self._function.file} of {self._workload.name}: {problem}. Shapes may follow only the dimensions and "
            "the rank. After a change to the file, run `cuco-ray init` on it again."
        )


def _on(device: torch.device, action: Any) -> Any:
    if device.type != "cuda":
        return action(device)
    torch.cuda.init()
    with torch.cuda.device(device):
        # Every new size leaves blocks in PyTorch's cache, and the kernels need that memory too.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0] // 4:
            torch.cuda.empty_cache()
        return action(device)


@lru_cache(maxsize=1024)
def _constants(script: Script, rank: int, dims: tuple[tuple[str, int], ...]) -> list[inspect.BoundArguments]:
    """Holds the arguments that were last drawn, less their data, so that the reference need not draw again."""
    return []


def _emptied(bound: inspect.BoundArguments) -> inspect.BoundArguments:
    def empty(x: Tensor) -> Tensor:
        return torch.empty(0, dtype=x.dtype, requires_grad=x.requires_grad)

    return inspect.BoundArguments(bound.signature, mapped(empty, bound.arguments))


def _array(xp: ModuleType, tensor: Tensor) -> Array:
    tensor = tensor.detach()
    tensor = (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).contiguous()
    return xp.from_dlpack(tensor) if tensor.is_cuda and xp.__name__ == "cupy" else xp.asarray(tensor.cpu().numpy())


def _error(own: Tensor, precise: Tensor) -> Tensor:
    return (own.double() - precise.double()).abs_().nan_to_num_(0, 0, 0)


def _says_little(errors: Sequence[Tensor]) -> bool:
    """Whether an output is rounded, and has so few values on all ranks together that they may have been lucky."""
    if not errors or errors[0].numel() >= ROW_VALUES:
        return False
    return 0 < torch.cat([each.flatten() for each in errors]).unique().count_nonzero() < ROW_VALUES // 4


def _allowed(error: Tensor, everywhere: Sequence[Tensor]) -> Tensor:
    """Each row's largest error, and at least what is common in rows. One bad row then loosens no other."""
    if not error.numel():
        return error.new_zeros(())
    if error.ndim == 0 or error.shape[-1] < ROW_VALUES:
        return torch.stack([each.max() for each in everywhere]).max()
    rows = error.amax(-1, keepdim=True)
    return rows.clamp_min(rows.flatten().sort().values[rows.numel() * 9 // 10])
