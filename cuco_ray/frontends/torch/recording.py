"""Records a rank's operations on tensors that have a shape and no data."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from cuco_ray.frontends.torch import complexes
from cuco_ray.frontends.torch.lowering import LOWERINGS
from cuco_ray.frontends.torch.operations import Operation, Ref
from cuco_ray.frontends.torch.simpler import SIMPLER, unscale
from cuco_ray.judge.pytorch.faults import FOR_A_MODULE, Unrunnable, Unsupported
from cuco_ray.judge.pytorch.group import RankMode
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.model.dtypes import ITEM_SIZES

MAX_OPERATIONS = 5000  # of one rank
MAX_LITERAL = 256  # elements of a tensor whose values are written into the baseline
MAX_KNOWN = 4096  # elements of a tensor whose values are followed, if they depend on no input

aten = torch.ops.aten
_SETTINGS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "sparse_grad"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh"}
_IGNORED = {"_assert_async", "_assert_tensor_metadata", "_assert_scalar"}
_FOR_EACH = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}  # by _foreach_'s name
_FILLS = {"zeros": 0, "zero": 0, "ones": 1}
_STATIC = "Keep the choice on the device, with torch.where, a clamp, a mask or a fixed capacity."
KEEPS_STATE = "keeps a value from one call for the next. Pass all state as arguments."
NO_COMPLEX = "takes or returns a complex tensor. Pass torch.view_as_real of it, and use view_as_complex in the step."
_layouts: dict[str, Any] = {}  # of results, by operator and the layout of its arguments


@dataclass
class Root:
    """What a tensor shares with its views."""

    dense: bool
    known: bool
    trace: list[Operation]  # that it belongs to
    written: bool = False
    borrowed: bool = False  # a copy of a global tensor


class Traced(Tensor):
    meta: Tensor
    ref: Ref
    root: Root
    known: Tensor | None  # its values, while the root is known

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, meta: Tensor, ref: Ref, root: Root, real: Tensor | None) -> Self:
        self: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        self.meta, self.ref, self.root, self.known = meta, ref, root, real
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:
        raise Unrunnable(KEEPS_STATE)

    def values_(self) -> Tensor:
        if not self.root.known or self.known is None:
            raise Unsupported(f"reads a tensor's values on the host, so shapes or branches depend on data. {_STATIC}")
        return self.known

    def tolist(self) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.values_().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.values_().numpy()

    def data_ptr(self) -> int:
        raise Unsupported("hands a tensor's address to a kernel of its own. Write that with PyTorch's operations.")

    def __repr__(self, **_: Any) -> str:
        return f"tensor(size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)


def dtype_name(dtype: torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in ITEM_SIZES:
        raise Unsupported(f"has a tensor of {name}. Use real floats of up to 64 bits, integers or bool.")
    return name


def _normal_form(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[str, tuple[Any, ...]]:
    """Without what the result's shape says already, and with positions counted from the start."""
    stem = name.removeprefix("new_").removesuffix("_like")
    match name, args:
        case _ if name in _RESHAPES:
            return "view", args[:1]
        case "expand" | "repeat", _:
            return name, args[:1]
        case "slice", (x, *given):
            dim, start, end, step = given + [0, None, None, 1][len(given) :]
            return name, (x, dim % x.ndim, slice(start, end).indices(x.shape[dim])[0], step)
        case "select", (x, dim, position):
            return name, (x, dim % x.ndim, position % max(x.shape[dim], 1))
        case "as_strided", (x, _, strides, *offset):
            if not x.root.dense:
                raise Unsupported("takes as_strided of a tensor that is not contiguous. Use view and permute.")
            return name, (x, strides, x.storage_offset() if offset in ([], [None]) else offset[0])
        case "arange", _:
            return name, (0, 1) if len(args) == 1 else (args[0], args[2] if args[2:] else 1)
        case "copy", _:
            return name, args[:2]
        case "sort", (x, *given):
            dim, descending = *given, *(options.get("dim", -1), options.get("descending", False))[len(given) :]
            options.clear()
            return name, (x, dim, descending)
        case "topk", (x, _, *given):
            return "sort", (x, *(*given, *(-1, True)[len(given) :])[:2])
        case _ if stem in ("empty", "empty_strided", "empty_permuted"):
            return "empty", ()
        case _ if stem in (*_FILLS, "full", "scalar_tensor"):
            return "full", (_FILLS.get(stem, args[-1]),)
    return name, args


class Recorder(RankMode):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.strict = True  # False while example_inputs runs, of which only the shapes count
        self._script = script
        self._decomposing: list[Any] = []

    def record(
        self,
        name: str,
        args: Sequence[Any],
        metas: Sequence[Tensor] = (),
        options: dict[str, Any] | None = None,
        *,
        root: Root | None = None,
        reals: Sequence[Tensor | None] | None = None,
    ) -> list[Traced]:
        """Results are views of `root`, if it is given."""
        if len(self.operations) >= MAX_OPERATIONS:
            raise Unsupported(f"takes over {MAX_OPERATIONS} operations. Write its loops as operations on tensors.")
        outs = tuple((dtype_name(meta.dtype), tuple(meta.shape)) for meta in metas)
        args, options = mapped(lambda x: x.ref, (tuple(args), options or {}))
        self.operations.append(Operation(name, args, options or {}, outs, self._script.current_line()))
        number = len(self.operations) - 1
        return [
            Traced(meta, Ref(number, at), root or Root(meta.is_contiguous(), bool(reals), self.operations), real)
            for at, (meta, real) in enumerate(zip(metas, reals or [None] * len(metas), strict=True))
        ]

    def adopted(self, tensor: Tensor, *, literal: bool = False) -> Traced:
        if isinstance(tensor, Traced):
            if tensor.root.trace is not self.operations:
                raise Unrunnable(KEEPS_STATE)
            return tensor
        if tensor.is_complex() and self.strict:
            raise Unrunnable(NO_COMPLEX)
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if not self.strict:
            return self.record("empty", (), [meta], reals=[tensor.detach().clone()])[0]
        if isinstance(tensor, torch.nn.Parameter):  # built into a kernel, it would miss every update
            raise Unrunnable(f"uses a module's parameter that is none of its arguments. {FOR_A_MODULE}")
        if tensor.numel() > MAX_LITERAL or (self._script.has_random_globals and not literal):
            raise Unrunnable(
                f"uses a tensor of shape {tuple(tensor.shape)} that is none of its arguments. Make it a parameter, "
                "and return it from example_inputs."
            )
        real = tensor.detach().clone(memory_format=torch.contiguous_format)
        made = self.record("literal", (real.flatten().tolist(),), [meta], reals=[real])[0]
        made.root.borrowed = not literal
        return made

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if name in _IGNORED:
            return None
        with torch._C.DisableTorchFunction():
            if name in complexes.MAKERS or any(isinstance(x, complexes.Complex) for x in _tensors(args)):
                with self:
                    return complexes.operate(func, args, kwargs)
            args, kwargs = mapped(lambda x: self.adopted(x, literal=name.startswith("lift_fresh")), (args, kwargs))
            if func.namespace not in ("aten", "prims"):
                raise Unsupported(f"calls the custom operator {func.name()}. Write it with PyTorch's own operations.")
            if torch.Tag.nondeterministic_seeded in func.tags:
                return self._random(func, args, kwargs)
            if name == "_amp_foreach_non_finite_check_and_unscale_":
                return self._decomposed(unscale, func, args, kwargs)
            if name.startswith("_foreach_"):
                stem = name.removeprefix("_foreach_").rstrip("_")
                return self._each(getattr(aten, _FOR_EACH.get(stem, stem) + "_" * name.endswith("_")), args, kwargs)
            if func._schema.is_mutable:
                return self._mutate(func, name, args, kwargs)
            return self._compute(func, name, args, kwargs)

    def _random(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.strict:
            raise Unrunnable("draws random numbers, which no kernel can repeat. Draw them in example_inputs.")
        if func._schema.is_mutable:
            args[0].root.known = False
            return args[0]
        kwargs = {key: None if key == "generator" else value for key, value in kwargs.items()}
        return mapped(lambda meta: self.record("empty", (), [meta])[0], self._meta(func, args, kwargs))

    def _each(self, single: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        count = len(next(arg for arg in args if isinstance(arg, list | tuple)))
        rows = [[arg[at] if isinstance(arg, list | tuple) else arg for arg in args] for at in range(count)]
        with self:
            if single.__name__.startswith("addc") and len(args) == 4:
                results = [single(*row[:3], value=row[3]) for row in rows]
            else:
                results = [single(*row, **kwargs) for row in rows]
        return None if single.__name__.endswith("_") else results

    def _mutate(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "copy_":
            self._meta(aten.expand.default, (args[1], args[0].shape), {})
            self.record(name, args[:2])
            self.overwrite(args[0], args[1].known if args[1].root.known else None)
            return args[0]
        outs = _tensors([kwargs[spec.name] for spec in func._schema.arguments if spec.is_out])
        plain = name if outs else "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
        if (plain == name and not outs) or not hasattr(aten, plain) or name in ("resize_", "set_"):
            result = self._decomposed(decomposition_table.get(func), func, args, kwargs)
            if result is not NotImplemented:
                return result
            raise Unsupported(f"uses {func.name()}, which is not lowered. Use a form that returns a new tensor.")
        options = {key: value for key, value in kwargs.items() if not _tensors(value) or not outs}
        with self:
            results = getattr(aten, plain)(*args, **options)
        if torch.Tag.inplace_view in func.tags:
            with torch._C._DisableTorchDispatch():
                func(*args, **kwargs)
            args[0].meta, args[0].ref, args[0].known = results.meta, results.ref, results.known
            return args[0]
        targets = outs or args[:1]
        for target, (_, result) in zip(targets, leaves(results), strict=True):
            if target.shape != result.shape:
                raise ValueError(f"a result of shape {tuple(result.shape)} is stored in {tuple(target.shape)}")
            self._mutate(aten.copy_.default, "copy_", (target, result), {})
        return None if not func._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

    def overwrite(self, target: Traced, values: Tensor | None) -> None:
        if target.root.borrowed:
            raise Unrunnable("updates a tensor that is none of its arguments. Make it a parameter.")
        target.root.written = True
        target.root.known &= values is not None
        if target.root.known and target.known is not None and values is not None:
            target.known.copy_(values)

    def _compute(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        if func.namespace == "aten" and not composite:
            if (result := self._decomposed(SIMPLER.get(name), func, args, kwargs)) is not NotImplemented:
                return result
            options = {key: value for key, value in kwargs.items() if key not in _SETTINGS}
            lowered, normal = _normal_form(name, args, options)
            masked = name.startswith("index") and any(x.dtype in (torch.bool, torch.uint8) for x in _tensors(args[1]))
            if lowered in LOWERINGS and not masked:
                if name == "index_put":  # its meta kernel lets any values pass
                    torch.broadcast_shapes(args[2].shape, self._meta(aten.index.Tensor, args[:2], {}).shape)
                return self._lowerable(func, args, kwargs, partial(self.record, lowered, normal, options=options))
        known = all(x.root.known for x in _tensors((args, kwargs)))
        if torch.Tag.data_dependent_output in func.tags:
            return func(*mapped(Traced.values_, args), **kwargs)
        if composite:
            decomposition = func.decompose
        elif torch.Tag.dynamic_output_shape in func.tags or name == "index_put":
            if not known:
                raise Unsupported(f"uses {name} so that a shape depends on data. {_STATIC}")
            decomposition = None
        else:
            decomposition = getattr(func, "impl_aten", None) or decomposition_table.get(func)
        if (result := self._decomposed(decomposition, func, args, kwargs)) is not NotImplemented:
            return result
        if known and _tensors(args):
            real_args, real_kwargs = mapped(Traced.values_, (args, kwargs))
            return mapped(lambda x: self.adopted(x, literal=True), func(*real_args, **real_kwargs))
        first = next((each for each in self._decomposing if each.namespace == "aten"), func)
        raise Unsupported(f"uses {first.name()}, which is not lowered. Write it with other operations.")

    def _decomposed(self, decomposition: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if decomposition is None or self._decomposing.count(func) > 1:  # some lead round in a circle
            return NotImplemented
        self._decomposing.append(func)
        try:
            with self:
                return decomposition(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def _lowerable(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], record: Callable[..., list[Traced]]
    ) -> Any:
        results = self._meta(func, args, kwargs)
        metas = _tensors(results)
        is_view = func.is_view or func is aten._unsafe_view.default
        if is_view and metas[0].itemsize != args[0].itemsize:
            raise Unsupported("views a tensor as a type of another size. Use shifts and masks, or send it as it is.")
        reals = None
        shape_only = "like" in func.__name__ or func.__name__.startswith("new_")
        known = shape_only or all(x.root.known and x.known is not None for x in _tensors((args, kwargs)))
        if known and (is_view or all(meta.numel() <= MAX_KNOWN for meta in metas)):
            if shape_only or "empty" in func.__name__:
                value = _normal_form(func.overloadpacket.__name__, args, {})[1]
                reals = [torch.empty_like(metas[0], device="cpu").fill_(value[0] if value else 0)]
            else:
                real_args, real_kwargs = mapped(Traced.values_, (args, kwargs))
                reals = _tensors(func(*real_args, **real_kwargs))
        made = iter(record(metas, root=args[0].root if is_view else None, reals=reals))
        return mapped(lambda _: next(made), results)

    def _meta(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch works most shapes out in Python, slowly, and ranks and sizes repeat them."""
        key = repr((func.name(), mapped(_layout, (args, kwargs))))
        if key not in _layouts:
            args, kwargs = mapped(lambda x: x.meta, (args, kwargs))
            if any(spec.name == "device" for spec in func._schema.arguments):
                kwargs["device"] = torch.device("meta")
            if len(_layouts) > 100_000:
                _layouts.clear()
            _layouts[key] = func(*args, **kwargs)
        return _layouts[key]


def _layout(x: Traced) -> tuple[Any, ...]:
    return x.dtype, tuple(x.shape), x.stride(), x.storage_offset(), x.meta.untyped_storage().nbytes()


def _tensors(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def without_unused(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """So that ranks which take different parts of one split have the same structure."""
    used: set[int] = set()
    for at, operation in reversed(list(enumerate(operations))):
        if at in used or not operation.outs or operation.name in ("input", "dist.recv"):
            used |= {
                at,
                *(ref.operation for _, ref in leaves((operation.args, operation.options)) if isinstance(ref, Ref)),
            }
    numbers = {old: new for new, old in enumerate(sorted(used))}

    def renumbered(operation: Operation) -> Operation:
        args, options = mapped(
            lambda ref: Ref(numbers[ref.operation], ref.out), (operation.args, operation.options), Ref
        )
        return dataclasses.replace(operation, args=args, options=options)

    return tuple(renumbered(operations[at]) for at in numbers)
