"""Takes the classic collectives and the functional ones from PyTorch, and hands them to the calling thread's rank."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from cuco_ray.judge.pytorch.calls import Call
from cuco_ray.judge.pytorch.faults import Unrunnable

here = threading.local()  # `member`, a world.Rank, and what World.run keeps for it

META = torch.device("meta")
_REDUCTIONS = {"sum": "sum", "avg": "avg", "product": "prod", "max": "max", "min": "min"}


class Work:
    def __init__(self, complete: Callable[[], None] | None = None) -> None:
        self._complete = complete
        self.outputs: Sequence[Tensor] = ()

    @property
    def is_done(self) -> bool:
        return self._complete is None

    def wait(self, timeout: object = None) -> bool:
        complete, self._complete = self._complete, None
        if complete:
            complete()
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self.outputs)

    def get_future(self) -> Any:
        (future := torch.futures.Future()).set_result(self.result())
        return future

    is_completed = synchronize = block_current_stream = wait


def _reduction(op: Any) -> str:
    name = op.lower() if isinstance(op, str) else getattr(op, "op", op).name.lower()
    if name not in _REDUCTIONS:
        raise Unrunnable(f"reduces by {name.upper()}. Use SUM, AVG, PRODUCT, MAX or MIN.")
    return _REDUCTIONS[name]


def _call(op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], options: Any = None, **fields: Any) -> Work:
    if hasattr(options, "reduceOp"):
        fields["reduction"] = _reduction(options.reduceOp)
    if hasattr(options, "rootRank"):
        fields["peer"] = options.rootRank
    fields.setdefault("background", getattr(options, "asyncOp", True) or hasattr(here, "has_streams"))
    if not 0 <= fields.get("peer", 0) < here.member.ranks:
        raise ValueError(f"there is no rank {fields['peer']} among {here.member.ranks}.")
    work = here.member.call(Call(op, list(inputs), list(outputs), **fields))
    work.outputs = outputs
    return work


def _shares(tensor: Tensor, sizes: Sequence[int] | None) -> list[Tensor]:
    even = not sizes or (len(set(sizes)) == 1 and len(sizes) == here.member.ranks and sum(sizes) == len(tensor))
    return [tensor] if even else list(tensor.split(list(sizes or ())))


class Group(dist.ProcessGroup):
    """The methods are those that torch.distributed's functions call, under the names of several releases."""

    def __init__(self, ranks: int) -> None:
        super().__init__(0, ranks)
        self._ranks = ranks

    @property
    def group_name(self) -> Any:
        return f"cuco-ray-{self._ranks}"

    def rank(self) -> int:
        return here.member.rank

    def size(self) -> int:
        return self._ranks

    def allreduce(self, tensors: Any, options: Any) -> Any:
        for tensor in tensors:
            _call("all_reduce", [tensor], [tensor], options)
        (work := Work()).outputs = tensors
        return work

    def reduce(self, tensors: Any, options: Any) -> Any:
        return _call("reduce", tensors, tensors, options)

    def broadcast(self, tensors: Any, options: Any) -> Any:
        return _call("broadcast", tensors, tensors, options)

    def allgather(self, outputs: Any, inputs: Any, options: Any = None) -> Any:
        return _call("all_gather", inputs, outputs[0], options)

    def all_gather_single(self, output: Any, given: Any, options: Any = None) -> Any:
        return _call("all_gather", [given], [output], options)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, options: Any = None) -> Any:
        for output, given in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, given, options)
        return Work()

    def reduce_scatter(self, outputs: Any, inputs: Any, options: Any) -> Any:
        return _call("reduce_scatter", inputs[0], outputs, options)

    def reduce_scatter_single(self, output: Any, given: Any, options: Any) -> Any:
        return _call("reduce_scatter", [given], [output], options)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, options: Any) -> Any:
        for output, given in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, given, options)
        return Work()

    def alltoall(self, outputs: Any, inputs: Any, options: Any = None) -> Any:
        return _call("all_to_all", inputs, outputs, options)

    def all_to_all_single(self, output: Any, given: Any, output_sizes: Any, input_sizes: Any, options: Any) -> Any:
        return _call("all_to_all", _shares(given, input_sizes), _shares(output, output_sizes), options)

    def gather(self, outputs: Any, inputs: Any, options: Any) -> Any:
        return _call("gather", inputs, outputs[0] if outputs else [], options)

    def scatter(self, outputs: Any, inputs: Any, options: Any) -> Any:
        return _call("scatter", inputs[0] if inputs else [], outputs, options)

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Any:
        return _call("send", tensors, [], peer=peer)

    def recv(self, tensors: Any, peer: int, tag: int = 0) -> Any:
        return _call("recv", [], tensors, peer=peer)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        raise Unrunnable("receives from any rank, which NCCL cannot. Give `src`.")

    def barrier(self, opts: Any = None) -> Any:
        here.member.finish()  # NCCL's barrier also waits for the GPU
        return Work() if here.member.is_starting else _call("barrier", [], [])

    def _start_coalescing(self, device: Any) -> None:
        pass

    def _end_coalescing(self, device: Any) -> Any:
        return Work(here.member.finish)

    allreduce_coalesced = allreduce
    alltoall_base = all_to_all_single
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


def _functional(name: str, x: Any, *args: Any, out: Tensor | None = None) -> Any:
    if "_coalesced" in name:
        return [_functional(name.replace("_coalesced", ""), each, *args) for each in x]
    ranks = here.member.ranks
    match name.removesuffix("_out").removesuffix("_"):
        case "wait_tensor" | "_wrap_tensor_autograd":
            return x
        case "all_reduce":
            out = x if name.endswith("_") else x.new_empty(x.shape)
            _call("all_reduce", [x], [out], reduction=_reduction(args[0]))
        case "broadcast":
            out = x if name.endswith("_") else x.new_empty(x.shape)
            _call("broadcast", [x], [out], peer=args[0])
        case "all_gather_into_tensor":
            out = x.new_empty((ranks * len(x) if x.ndim else ranks, *x.shape[1:])) if out is None else out
            _call("all_gather", [x], [out])
        case "reduce_scatter_tensor":
            out = x.new_empty((len(x) // ranks, *x.shape[1:])) if out is None else out
            _call("reduce_scatter", [x], [out], reduction=_reduction(args[0]))
        case "all_to_all_single":
            out = x.new_empty((sum(args[0]) if args[0] else len(x), *x.shape[1:]))
            _call("all_to_all", _shares(x, args[1]), _shares(out, args[0]))
        case _:
            raise Unrunnable(f"calls the functional collective {name}. Use its twin in torch.distributed.")
    return out


def _is_about_shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """As when a module is built on the meta device, or DTensor works out a result's layout."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or kwargs.get("device") == META:
        return True
    return bool(args) and isinstance(args[0], Tensor) and args[0].is_meta


class RankMode(TorchDispatchMode):
    """Sees each of one rank's operations. Functional collectives become calls, and the rest goes to `operate`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and that wrapper would slow every operation

    # The base class also keeps flags for the whole process, which threads that take turns would leave wrong.
    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper such as DTensor goes first, and its own operations come back here
        if func.namespace.startswith("_c10d_functional"):
            with self:
                return _functional(func.overloadpacket.__name__, *args, **(kwargs or {}))
        if _is_about_shapes(args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        return self.operate(func, args, kwargs or {})

    def operate(self, func: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
