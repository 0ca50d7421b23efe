"""The native library, as one process group uses it: a communicator of its own, and kernel objects with their memory."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch

from .spec import Dims, Spec, Tensors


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
        self.native.start(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), device.index)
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
    may_end: bool = False  # to make room for another
    captured: bool = False  # by a CUDA graph, so it must stay after all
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
        addresses = tuple(weights[i].data_ptr() if i in weights else 0 for i in range(len(self.addresses)))
        self.link.native.prepare(self.handle, self.link.stream(), addresses)

    def close(self) -> None:
        self.link.native.destroy(self.handle)


class Runner:
    """An engine's step at one size: from the inputs to the new outputs."""

    def __init__(self, engine: Engine, dims: Dims, say: Callable[[str, str], None]) -> None:
        link, spec = engine.link, engine.link.spec
        self.engine, self._spec, self._say = engine, spec, say
        self._absent = {
            place: spec.inputs[place].shape(dims, link.ranks) for place in spec.absent(link.rank, link.ranks)
        }
        self._unwritten = [place for place, kind in enumerate(spec.fresh) if not kind.role(link.rank, link.ranks)]
        outputs = [torch.empty(kind.shape(dims, link.ranks), dtype=kind.dtype, device="meta") for kind in spec.fresh]
        settings = (
            engine.handle,
            dims,
            engine.prepares_each_step and any(kind.constant for kind in spec.inputs),
            torch._C._dynamo.guards._empty_strided_cuda,  # what compiled code allocates with: twice as fast
            tuple((tuple(output.shape), output.stride(), output.dtype) for output in outputs),
            torch._C._increment_version,
            engine.lent.values(),  # so that autograd notices, if it has saved one
        )
        self._step = partial(link.native.step, settings)
        # The whole step with no Python, for a tuple of inputs. Where it gives None, call the runner itself.
        self.direct = None if self._absent or self._unwritten or engine.may_end else self._step

    def __call__(self, tensors: Tensors) -> Tensors:
        self.engine.captured |= self.engine.may_end and torch.cuda.is_current_stream_capturing()
        inputs = tuple(
            t.new_empty(self._absent[place]) if place in self._absent else t for place, t in enumerate(tensors)
        )
        if (outputs := self._step(inputs)) is None:
            with torch.cuda.device(self.engine.link.device):
                if (outputs := self._step(inputs)) is None:
                    outputs = self._on_copies(inputs)
        for place in self._unwritten:
            outputs[place].zero_()
        return outputs

    def _on_copies(self, tensors: Tensors) -> Tensors:
        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone(memory_format=torch.contiguous_format)

        self._say("copies", "copies inputs that are not contiguous, not aligned to 256 bytes, or overlap an output")
        copies = tuple(t if t.is_contiguous() and t.data_ptr() % 256 == 0 else copy(t) for t in tensors)
        if (outputs := self._step(copies)) is None:
            outputs = self._step(copies := tuple(map(copy, tensors)))
        for place in self._spec.in_place:
            if copies[place] is not tensors[place]:
                tensors[place].copy_(copies[place])
        return outputs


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
