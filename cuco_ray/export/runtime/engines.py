"""The native library, as one process group uses it: a communicator of its own, and kernel objects with their memory."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .spec import Dims, Spec, Tensors

STEP, PREPARE = 1, 2  # what the native `run` does


@dataclass
class Options:
    sms: int = 0
    timeout_seconds: float = 600
    allow_unverified: bool = False
    skip_self_check: bool = False


class Link:
    """Made and closed by all ranks together, like the engines."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        """Not collective yet. Raises ImportError or RuntimeError if this rank cannot use the library."""
        self.spec, self.device = spec, device
        self.native = importlib.import_module(f"{spec.name}._native")
        self.native.probe(device.index)
        self.handle = self.rank = self.ranks = 0
        self.difference = ""  # in what way this is not the machine that the kernel was verified for

    def connect(self, unique_id: bytes, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.handle, self.difference = self.native.connect(unique_id, rank, ranks, self.device.index, self.stream())

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def close(self) -> None:
        self.native.disconnect(self.handle)


@dataclass(eq=False)
class Engine:
    """One object of the winner or of the baseline. All layers of a model that call it share its memory."""

    link: Link
    largest: Dims
    handle: int
    addresses: tuple[int, ...]  # of the symmetric tensors
    prepares_each_step: bool = False
    captured: bool = False  # a CUDA graph may hold its memory
    lent: dict[int, torch.Tensor] = field(default_factory=dict)  # symmetric memory by its tensor's place

    @classmethod
    def create(
        cls,
        link: Link,
        largest: Dims,
        options: Options,
        *,
        winner: bool,
        checked: int = -1,
        share: "Engine | None" = None,
    ) -> "Engine":
        """`checked` is the place of the shape for the self-check. With `share` it is for some prepared weights."""
        shared = share.handle if share else 0
        checked = -1 if options.skip_self_check else checked
        limits = options.sms, options.timeout_seconds
        handle, addresses = link.native.create(link.handle, winner, checked, largest, shared, *limits)
        return cls(link, largest, handle, addresses, prepares_each_step=share is None)

    def has_room(self, dims: Dims) -> bool:
        triples = zip(dims, self.largest, self.link.spec.varying, strict=True)
        return all(size <= most if varies else size == most for size, most, varies in triples)

    def lend(self, place: int, dims: Dims) -> torch.Tensor:
        kind, ranks = self.link.spec.tensors[place], self.link.ranks
        if place not in self.lent:
            size = math.prod(kind.shape(self.largest, ranks)) * kind.dtype.itemsize
            layout = {"shape": (size,), "typestr": "|u1", "data": (self.addresses[place], False), "version": 2}
            with torch.inference_mode(False):
                memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=self.link.device)
                self.lent[place] = memory.view(kind.dtype)
        shape = kind.shape(dims, ranks)
        return self.lent[place][: math.prod(shape)].view(shape).detach()

    def prepare(self, weights: dict[int, torch.Tensor]) -> None:
        """`weights` has each constant input by its place."""
        addresses = [weights[i].data_ptr() if i in weights else 0 for i in range(len(self.addresses))]
        self.link.native.run(self.handle, self.link.stream(), self.largest, PREPARE, *addresses)

    def runner(self, dims: Dims, say: Callable[[str, str], None]) -> Callable[[Tensors], list[torch.Tensor]]:
        """The step at these sizes: from the inputs to the new outputs. Every call costs what is done in here."""
        link, spec, handle, lent = self.link, self.link.spec, self.handle, self.lent
        device, index, in_place = link.device, link.device.index, spec.in_place
        work = STEP | PREPARE if self.prepares_each_step and any(kind.constant for kind in spec.inputs) else STEP
        templates = [torch.empty(kind.shape(dims, link.ranks), dtype=kind.dtype, device="meta") for kind in spec.fresh]
        layouts = [(tuple(template.shape), template.stride(), template.dtype) for template in templates]
        unwritten = [place for place, kind in enumerate(spec.fresh) if not kind.role(link.rank, link.ranks)]
        native, stream = link.native.run, torch._C._cuda_getCurrentRawStream
        empty, address, is_contiguous = torch.empty_strided, torch.Tensor.data_ptr, torch.Tensor.is_contiguous

        def run(tensors: Tensors) -> list[torch.Tensor]:
            outputs = [empty(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
            if not (
                all(map(is_contiguous, tensors))
                and native(handle, stream(index), dims, work, *map(address, tensors), *map(address, outputs))
            ):
                run_on_copies(tensors, outputs)
            if in_place:
                increment_version([tensors[place] for place in in_place])
            if lent:
                increment_version(lent.values())  # so that autograd notices, if it has saved one
            for place in unwritten:
                outputs[place].zero_()
            return outputs

        def run_on_copies(tensors: Tensors, outputs: Tensors) -> None:
            say("copies", "copies inputs that are not contiguous, not aligned to 256 bytes, or overlap an output")

            def attempt(inputs: Tensors) -> Any:
                return native(handle, stream(index), dims, work, *map(address, inputs), *map(address, outputs))

            def copy(tensor: torch.Tensor) -> torch.Tensor:
                return tensor.clone(memory_format=torch.contiguous_format)

            copies = [t if t.is_contiguous() and t.data_ptr() % 256 == 0 else copy(t) for t in tensors]
            if not attempt(copies):
                attempt(copies := [*map(copy, tensors)])
            for place in in_place:
                if copies[place] is not tensors[place]:
                    tensors[place].copy_(copies[place])

        def run_with_memory_for_all(tensors: Tensors) -> list[torch.Tensor]:
            whole = list(tensors)
            for place in absent:
                whole[place] = whole[place].new_empty(spec.inputs[place].shape(dims, link.ranks))
            return run(whole)

        return run_with_memory_for_all if (absent := spec.absent(link.rank, link.ranks)) else run

    def close(self) -> None:
        self.link.native.destroy(self.handle)


@dataclass(eq=False)
class Weights:
    """Constant inputs that the caller has promised not to change unannounced. They get engines of their own."""

    number: int  # the same on all ranks
    tensors: dict[int, torch.Tensor]  # by their places among the inputs
    engines: list[Engine] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def current_versions(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor in self.tensors.values()]

    def prepare(self) -> None:
        self.versions = self.current_versions()
        for engine in self.engines:
            engine.prepare(self.tensors)
