"""Tensors as lazy terms and index maps, and the nodes that give them memory where it is needed.

A buffer is written once, so a term stays true whatever happens to its tensor later. A partial update copies its
buffer first, and the scheduler removes the copies that nobody can tell from an update in place.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cuco_ray.codegen.domain import ONE, ZERO, Domain, Shape, count
from cuco_ray.frontends.torch.lowering.terms import Expr, Scalar, Substitution, Terms, reached
from cuco_ray.model import graph
from cuco_ray.model.size import Size

MAX_TERMS, MAX_LOADS = 96, 16  # of a lazy tensor, whose every user computes it again

LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers f(builder, out, *arguments) for these ATen operators. `out` describes the result, or lists them."""

    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS.update(dict.fromkeys(names, lower))
        return lower

    return register


@dataclass(frozen=True)
class Out:
    dtype: str
    shape: tuple[Size, ...]


@dataclass(eq=False)
class Cell:
    """What a tensor and its views share."""

    dtype: str
    shape: tuple[Size, ...]
    value: Expr | None  # over its own axes; None while nothing has been written
    name: str


@dataclass(frozen=True)
class Tensor:
    cell: Cell
    dtype: str  # another than the cell's, if it views the bits
    shape: tuple[Size, ...]
    index: tuple[Size, ...]  # into the cell, over its own axes


@dataclass(frozen=True)
class Store:
    buffer: str
    index: Size
    value: Expr
    whole: bool = True  # it writes each element of the buffer once
    adds: bool = False
    per_row: bool = False


@dataclass(eq=False)
class Loop:
    """A model.graph.Loop that may still be merged with others."""

    extents: tuple[Size, ...]
    stores: list[Store]
    lines: set[int] = field(default_factory=set)

    @property
    def terms(self) -> list[Expr]:
        indices = (expr for store in self.stores for expr in store.value.terms.used_by(store.index))
        return reached([*indices, *(store.value for store in self.stores)])

    @property
    def row_wise(self) -> bool:
        return any(term.op == "reduce" for term in self.terms)

    @property
    def reads(self) -> set[str]:
        return {term.text for term in self.terms if term.op == "load"} | {s.buffer for s in self.stores if s.adds}

    @property
    def writes(self) -> set[str]:
        return {store.buffer for store in self.stores}


Node = Loop | graph.Product | graph.Attention | graph.Scan | graph.Sort | graph.Exchange


class Builder:
    def __init__(self, domain: Domain, reserved: Sequence[str]) -> None:
        self.domain, self.terms = domain, Terms(domain)
        self.buffers: dict[str, Out] = {}
        self.nodes: list[Node] = []
        self.naming = "temp"  # the variable that the current line assigns
        self.open_messages: graph.Exchange | None = None  # later sends and receives may still join it
        self.messages_awaited = False
        self._reserved = reserved
        self._copies: dict[tuple[Expr, tuple[Size, ...]], str] = {}

    @property
    def lines(self) -> tuple[int, ...]:
        return (self.terms.line,)

    def fresh(self, out: Out, value: Expr | None) -> Tensor:
        cell = Cell(out.dtype, out.shape, value and value.to(out.dtype), self.naming)
        self._limit(cell)
        return Tensor(cell, out.dtype, out.shape, self.domain.axes(out.shape))

    def buffer(self, out: Out, name: str = "") -> str:
        stem = name or self.naming
        names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        name = next(name for name in names if name not in self.buffers and name not in self._reserved)
        self.buffers[name] = out
        return name

    def position(self, shape: Shape) -> Size:
        return self.domain.flat(self.domain.axes(shape), shape)

    def loaded(self, buffer: str, shape: Shape | None = None) -> Expr:
        """Its elements in order, over the axes of `shape`."""
        out = self.buffers[buffer]
        return self.terms.load(buffer, out.dtype, self.position(out.shape if shape is None else shape))

    def over(self, buffer: str, shape: Shape) -> Tensor:
        return self.fresh(Out(self.buffers[buffer].dtype, tuple(shape)), self.loaded(buffer, shape))

    def view(self, tensor: Tensor, shape: Shape, index: Shape) -> Tensor:
        """`index` leads from the axes of `shape` into `tensor`."""
        inner = Substitution(self.terms, index)
        return Tensor(tensor.cell, tensor.dtype, tuple(shape), tuple(map(inner.size, tensor.index)))

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        return self.view(tensor, shape, self.domain.reshaped(self.domain.axes(shape), shape, tensor.shape))

    def permute(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = [tensor.shape[axis] for axis in order]
        axes = self.domain.axes(shape)
        return self.view(tensor, shape, [axes[order.index(axis)] for axis in range(len(order))])

    def expand(self, tensor: Tensor, shape: Shape) -> Tensor:
        axes = self.domain.axes(shape)[len(shape) - len(tensor.shape) :]
        index = [ZERO if self.domain.equal(n, 1) else axis for n, axis in zip(tensor.shape, axes, strict=True)]
        return self.view(tensor, shape, index)

    def read(self, tensor: Tensor, index: Shape | None = None, masks: Shape = ()) -> Expr:
        """Over its own axes, or at `index`. Where a mask fails, nothing is loaded."""
        if tensor.cell.value is None:
            return self.terms.scalar(0, tensor.dtype)
        inner = tensor.index if index is None else tuple(map(Substitution(self.terms, index).size, tensor.index))
        return self.terms.bits(Substitution(self.terms, inner, masks)(tensor.cell.value), tensor.dtype)

    def operand(self, value: Tensor | Scalar, shape: Shape, dtype: str) -> Expr:
        if isinstance(value, Tensor):
            return self.read(self.expand(value, shape)).to(dtype)
        return self.terms.scalar(value, dtype)

    def loop(self, extents: Shape, store: Store) -> None:
        self.add(Loop(tuple(extents), [store], {self.terms.line}))

    def add(self, node: Node) -> None:
        delays = self.messages_awaited and isinstance(node, graph.Product | graph.Attention)
        if self.open_messages and (delays or self.open_messages.writes & (node.reads | node.writes)):
            self.open_messages = None
        self.nodes.append(node)

    def stored(self, value: Expr, shape: Shape, name: str = "") -> str:
        """A buffer that holds `value` over `shape`, and that nobody may write."""
        key = (value, tuple(shape))
        if key not in self._copies:
            self._copies[key] = self.copy(value, shape, name)
        return self._copies[key]

    def copy(self, value: Expr, shape: Shape, name: str = "") -> str:
        buffer = self.buffer(Out(value.dtype, tuple(shape)), name)
        self.loop(shape, Store(buffer, self.position(shape), value))
        return buffer

    def _realize(self, cell: Cell) -> None:
        value = cell.value or self.terms.scalar(0, cell.dtype)
        cell.value = self.loaded(self.stored(value, cell.shape, cell.name))

    def _limit(self, cell: Cell) -> None:
        terms = reached([cell.value] if cell.value else [])
        if len(terms) > MAX_TERMS or sum(term.op == "load" for term in terms) > MAX_LOADS:
            self._realize(cell)

    def strides(self, position: Size, shape: Shape) -> tuple[list[Size], Size] | None:
        """With the offset, if `position` is linear in the axes of `shape`."""
        parts = position.linear()
        strides = [ZERO if axis == 0 else parts.pop(axis, ZERO) for axis in self.domain.axes(shape)]
        offset = parts.pop(ONE, ZERO)
        return None if parts else (strides, offset)

    def in_memory(self, tensor: Tensor, suits: Callable[[Shape, Shape], bool]) -> graph.View:
        """The tensor where it lies, if suits(shape, strides), and else a dense copy."""

        def layout(position: Size) -> tuple[list[Size], Size] | None:
            found = self.strides(position, tensor.shape)
            return found if found and suits(tensor.shape, found[0]) else None

        def is_there(value: Expr) -> bool:
            return value.op == "load" and not value.masks and bool(value.size and layout(value.size))

        cell, value = tensor.cell, self.read(tensor)
        covers = tensor.dtype == cell.dtype and self.domain.equal(count(cell.shape), count(tensor.shape))
        if not is_there(value) and covers and layout(self.domain.flat(tensor.index, cell.shape)):
            self._realize(cell)  # so that its other users gain too
            value = self.read(tensor)
        if not is_there(value):
            return self.whole(self.stored(value, tensor.shape, cell.name), tensor.shape)
        found = layout(value.size or ZERO)
        assert found
        return view_of(value.text, tensor.shape, *found)

    def is_dense(self, shape: Shape, strides: Shape) -> bool:
        return all(
            self.domain.equal(shape[axis], 1) or self.domain.equal(stride, count(shape[axis + 1 :]))
            for axis, stride in enumerate(strides)
        )

    def dense(self, tensor: Tensor, shape: Shape | None = None) -> graph.View:
        """The view has `shape`, which may group the same elements otherwise."""
        view = self.in_memory(tensor, self.is_dense)
        return self.whole(view.buffer, tensor.shape if shape is None else shape, Size.parse(view.offset))

    def whole(self, buffer: str, shape: Shape, offset: Size = ZERO) -> graph.View:
        return view_of(buffer, shape, [count(shape[axis + 1 :]) for axis in range(len(shape))], offset)

    def write(self, tensor: Tensor, value: Expr) -> None:
        """`value` is over the tensor's axes."""
        if value is self.read(tensor) and tensor.cell.value:  # Python ends `x[a:b] += 1` by assigning it to itself
            return
        cell, value = tensor.cell, self.terms.bits(value.to(tensor.dtype), tensor.cell.dtype)
        if (back := self._inverse(tensor)) is not None:
            cell.value = Substitution(self.terms, back)(value)
            self._limit(cell)
        else:
            position = self.domain.flat(tensor.index, cell.shape)
            self.loop(tensor.shape, Store(self.writable(cell), position, value, whole=False))

    def writable(self, cell: Cell) -> str:
        """A new buffer that holds the cell from now on, for one node to update."""
        if cell.value is None:
            buffer = self.buffer(Out(cell.dtype, cell.shape), cell.name)
        else:
            buffer = self.copy(cell.value, cell.shape, cell.name)
        cell.value = self.loaded(buffer)
        return buffer

    def _inverse(self, tensor: Tensor) -> Shape | None:
        """The tensor's index over the cell's axes, if it is the whole cell, reshaped and permuted."""
        domain, cell = self.domain, tensor.cell
        found = self.strides(domain.flat(tensor.index, cell.shape), tensor.shape)
        if not found or not domain.equal(count(tensor.shape), count(cell.shape)):
            return None
        order = sorted(range(len(tensor.shape)), key=lambda axis: -domain.values(found[0][axis]).sum())
        shape = [tensor.shape[axis] for axis in order]
        if not self.is_dense(shape, [found[0][axis] for axis in order]):
            return None
        index = domain.reshaped(domain.axes(cell.shape), cell.shape, shape)
        return [index[order.index(axis)] for axis in range(len(order))]

    def is_whole(self, tensor: Tensor) -> bool:
        return self._inverse(tensor) is not None


def view_of(buffer: str, shape: Shape, strides: Shape, offset: Size = ZERO) -> graph.View:
    return graph.View(buffer=buffer, shape=tuple(map(str, shape)), strides=tuple(map(str, strides)), offset=str(offset))


def replaced(items: Shape, axis: int, new: Size) -> tuple[Size, ...]:
    changed = list(items)
    changed[axis] = new
    return tuple(changed)
