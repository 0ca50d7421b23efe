"""The terms of loops while they are being built: each exists once, so equal work is shared."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cuco_ray.codegen.domain import Domain
from cuco_ray.model.dtypes import ITEM_SIZES, is_float
from cuco_ray.model.size import Atom, Size

_TRUTHS = ("eq", "ne", "lt", "le", "gt", "ge")


class Formula(str):
    """A float that follows the dimensions, as C arithmetic on them."""


Scalar = bool | int | float | Size | Formula


def is_narrow(dtype: str) -> bool:
    return is_float(dtype) and ITEM_SIZES[dtype] < 4


def working(dtype: str) -> str:
    """The type in which PyTorch computes on `dtype`."""
    return "float32" if is_narrow(dtype) else dtype


@dataclass(frozen=True, eq=False)
class Expr:
    """A model.graph.Term. Python's operators make new ones, and turn numbers into its own type."""

    terms: "Terms" = field(repr=False)
    serial: int
    line: int
    op: str
    dtype: str
    args: tuple["Expr", ...]
    text: str
    size: Size | None
    masks: tuple[Size, ...]

    def __call__(self, op: str, *others: "Expr | Scalar") -> "Expr":
        args = (self, *(self.like(other) for other in others))
        return self.terms.make(op, "bool" if op in _TRUTHS else self.dtype, args)

    def like(self, value: "Expr | Scalar") -> "Expr":
        return value if isinstance(value, Expr) else self.terms.scalar(value, self.dtype)

    def to(self, dtype: str) -> "Expr":
        return self.terms.cast(self, dtype)

    def where(self, yes: "Expr", no: "Expr | Scalar") -> "Expr":
        no = yes.like(no)
        if self.op == "const":
            return yes if float(self.text) else no
        return yes if yes is no else self.terms.make("where", yes.dtype, (self, yes, no))

    def __add__(self, other: Any) -> "Expr":
        return self("or" if self.dtype == "bool" else "add", other)

    def __sub__(self, other: Any) -> "Expr":
        return self("sub", other)

    def __mul__(self, other: Any) -> "Expr":
        return self if other == 1 else self("and" if self.dtype == "bool" else "mul", other)

    def __truediv__(self, other: Any) -> "Expr":
        return self("div", other)

    def __neg__(self) -> "Expr":
        return self("neg")


def reached(roots: Iterable[Expr]) -> list[Expr]:
    """Each once, after those that it uses."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for arg in expr.args:
                visit(arg)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


class Terms:
    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self.line = 0  # of the user's file, for what is made now
        self._known: dict[tuple[Any, ...], Expr] = {}
        self._all: list[Expr] = []

    def make(
        self,
        op: str,
        dtype: str,
        args: tuple[Expr, ...] = (),
        text: str = "",
        size: Size | None = None,
        masks: tuple[Size, ...] = (),
    ) -> Expr:
        key = (op, dtype, args, text, size, masks)
        if key not in self._known:
            self._known[key] = Expr(self, len(self._all), self.line, *key)
            self._all.append(self._known[key])
        return self._known[key]

    def scalar(self, value: Scalar, dtype: str) -> Expr:
        if isinstance(value, Size) and value.number is None:
            return self.make("size", "int64", self.used_by(value), size=value).to(dtype)
        number: Any = value.number if isinstance(value, Size) else value
        if isinstance(number, Formula):
            return self.make("const", "float64" if dtype == "float64" else "float32", text=number).to(dtype)
        number = float(number) if is_float(dtype) else int(bool(number) if dtype == "bool" else number)
        return self.make("const", working(dtype), text=repr(number)).to(dtype)

    def load(self, buffer: str, dtype: str, index: Size, masks: Iterable[Size] = ()) -> Expr:
        kept = tuple(dict.fromkeys(mask for mask in masks if mask != 1))
        if any(mask == 0 for mask in kept):
            return self.scalar(0, dtype)
        return self.make("load", dtype, self.used_by(index, *kept), buffer, index, kept)

    def cast(self, expr: Expr, dtype: str) -> Expr:
        if expr.dtype == dtype:
            return expr
        if expr.op == "const" and not is_float(expr.dtype):
            return self.scalar(int(expr.text), dtype)
        if expr.op == "cast" and expr.args[0].dtype == dtype and is_narrow(dtype):
            return expr.args[0]
        if (is_narrow(expr.dtype) or is_narrow(dtype)) and "float32" not in (expr.dtype, dtype):
            return expr.to("float32").to(dtype)  # CUDA's narrow floats convert through float
        return self.make("cast", dtype, (expr,))

    def bits(self, expr: Expr, dtype: str) -> Expr:
        expr = expr.args[0] if expr.op == "bits" else expr
        return expr if expr.dtype == dtype else self.make("bits", dtype, (expr,))

    def as_index(self, expr: Expr, extent: Size) -> Size:
        """An integer term, which the user's data keeps below `extent`."""
        if expr.op == "cast" and expr.args[0].dtype in ("int32", "int64"):
            expr = expr.args[0]
        if expr.op == "const":
            return Size.of(int(expr.text))
        return expr.size if expr.op == "size" and expr.size else Size.index(f"_t{expr.serial}", extent)

    def behind(self, index: Atom) -> Expr | None:
        """The term that an index stands for, unless it is an axis."""
        return self._all[int(index.name[2:])] if index.name.startswith("_t") else None

    def used_by(self, *sizes: Size) -> tuple[Expr, ...]:
        found = {expr for size in sizes for index in size.indices if (expr := self.behind(index))}
        return tuple(sorted(found, key=lambda expr: expr.serial))


class Substitution:
    """Gives terms and sizes with the axes _0, _1, ... replaced by `index`.

    Loads gain `masks`, and their buffers are `renamed`. One that is in `forwarded` becomes the term there.
    """

    def __init__(
        self,
        terms: Terms,
        index: Iterable[Size],
        masks: Iterable[Size] = (),
        forwarded: Mapping[tuple[str, Size], Expr] | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        self._terms, self._index, self._renamed = terms, tuple(index), renamed or {}
        self._masks, self._forwarded = tuple(masks), forwarded or {}
        self._done: dict[Expr, Expr] = {}
        unchanged = (each == 0 or (each.atom and each.atom.name == f"_{axis}") for axis, each in enumerate(self._index))
        self._may_be_same = all(unchanged) and not self._masks and not forwarded

    def size(self, size: Size) -> Size:
        if self._may_be_same and all(self._replace(index).atom == index for index in size.indices):
            return size
        return self._terms.domain.substitute(size, self._replace)

    def _replace(self, index: Atom) -> Size:
        if expr := self._terms.behind(index):
            return self._terms.as_index(self(expr), index.args[0])
        return self._index[int(index.name[1:])]

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            terms = self._terms
            line, terms.line = terms.line, expr.line
            self._done[expr] = self._changed(expr)
            terms.line = line
        return self._done[expr]

    def _changed(self, expr: Expr) -> Expr:
        terms = self._terms
        if expr.size is None:
            args = tuple(map(self, expr.args))
            if expr.op == "where":
                return args[0].where(args[1], args[2])
            return args[0].to(expr.dtype) if expr.op == "cast" else terms.make(expr.op, expr.dtype, args, expr.text)
        size = self.size(expr.size)
        if expr.op == "size":
            return terms.scalar(size, expr.dtype)
        masks = (*map(self.size, expr.masks), *self._masks)
        buffer = self._renamed.get(expr.text, expr.text)
        return self._forwarded.get((buffer, size)) or terms.load(buffer, expr.dtype, size, masks)
