"""What a variable may hold beside a number, and the types of C++ as far as they matter here."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.terms import Number, Term
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.model import dtypes
from cuco_ray.workloads.c_types import dtype_of

MAX_ALTERNATIVES = 48  # of a Choice; with more it becomes an unknown

OWN = -1  # in an array with an element for each GPU of the process, the index of this rank's

HANDLES = {"cudaStream_t": "stream", "cudaEvent_t": "event", "ncclComm_t": "comm", "cublasHandle_t": "blas"}
HANDLES |= {"cublasLtHandle_t": "blas_lt"}


@dataclass(frozen=True)
class CType:
    name: str = ""  # of a plain type, with aliases followed; empty for `auto`
    form: Literal["plain", "pointer", "reference", "array", "vector"] = "plain"
    inner: "CType | None" = None
    const: bool = False
    length: Number | None = None  # of an array
    arguments: tuple["CType | Number", ...] = ()  # of a template

    @property
    def element(self) -> "CType":
        return self.inner or CType()

    @property
    def dtype(self) -> str | None:
        """Of a number, or of each lane of a vector such as float4."""
        return _lanes(self.name)[0]

    @property
    def lanes(self) -> int:
        return _lanes(self.name)[1]

    @property
    def is_number(self) -> bool:
        return self.dtype is not None and self.lanes == 1

    @property
    def is_real(self) -> bool:
        return dtypes.is_float(self.dtype or "")

    def wrapped(
        self, form: Literal["pointer", "reference", "array", "vector"], length: Number | None = None
    ) -> "CType":
        return CType(form=form, inner=self, length=length)

    def variable(self) -> "CType":
        """Without the reference, and not const."""
        bare = self.element if self.form == "reference" else self
        return replace(bare, const=False, inner=bare.element.variable() if bare.form == "array" else bare.inner)

    def __str__(self) -> str:
        if self.form == "vector":
            return f"std::vector<{self.inner}>"
        if self.inner:
            return f"{self.inner}*" if self.form == "pointer" else str(self.inner)
        arguments = f"<{', '.join(map(str, self.arguments))}>" if self.arguments else ""
        return f"{'const ' if self.const else ''}{self.name}{arguments}"


@lru_cache(maxsize=1024)
def _lanes(name: str) -> tuple[str | None, int]:
    if found := re.fullmatch(
        r"(?:__nv_|nv_|__)?(u?)(char|short|int|long|longlong|float|double|half|bfloat16)([234])", name
    ):
        return dtype_of(f"{'unsigned ' if found[1] else ''}{found[2].replace('longlong', 'long')}"), int(found[3])
    return dtype_of(name) if name and name.lower() == name and not name.startswith("nccl") else None, 1


@dataclass(eq=False)
class Cell:
    """A variable, a field or an element in the host's memory, or in a thread's own."""

    name: str
    type: CType
    value: "Value" = None
    born: int = -1  # by the interpreter's clock
    guards: tuple[Term, ...] = ()  # the conditions under which it was made
    lost: str = ""  # why it may change unseen at any time


@dataclass(eq=False)
class Buffer:
    """Device memory."""

    name: str
    element: CType
    size: Number | None = None  # in bytes, if the program is seen to allocate it
    from_nccl: bool = False  # ncclMemAlloc
    guards: tuple[Term, ...] = ()  # under which it was allocated
    registered: bool = False
    swapped: bool = False  # a loop passes it from one variable to another
    on_host: "Array | None" = None  # what the host finds there, if it looks


@dataclass(eq=False)
class Struct:
    type: CType
    born: int
    guards: tuple[Term, ...] = ()
    zeroed: bool = False
    is_foreign: bool = False  # made by code that is not seen, so that its defaults say nothing
    copy_of: "Struct | None" = None  # it has the fields that nothing had touched by then
    copied_at: int = 0  # as a place among the touches
    fields: dict[str, Cell] = field(default_factory=dict)


@dataclass(eq=False)
class Array:
    name: str
    element: CType
    length: Cell
    rest: Cell  # stands for every element that `cells` lacks
    cells: dict[int, Cell] = field(default_factory=dict)
    places: "list[Place]" = field(default_factory=list)  # that the items of a braced list name


@dataclass(frozen=True)
class Pointer:
    target: Buffer | Array | Cell
    element: CType
    offset: Number = 0  # in bytes for a Buffer, and else in elements


@dataclass(eq=False)
class Handle:
    kind: str  # a value of HANDLES
    name: str = ""
    born: int = -1
    is_default: bool = False  # the default stream
    is_urgent: bool = False  # a stream of high priority
    is_timed: bool = False  # an event that is asked for a time
    is_awaited: bool = False  # an event that a stream waits for
    is_rounding: bool = False  # a cuBLAS handle that may multiply in TF32
    stream: Cell | None = None  # of a library's handle
    rank: Number | None = None  # what a communicator was made with
    ranks: Number | None = None


@dataclass(frozen=True)
class Choice:
    """As `terms.select`, for what is not a number."""

    condition: Term
    a: "Value"
    b: "Value"
    count: int = field(compare=False)  # of its alternatives


@dataclass(eq=False)
class Scope:
    parent: "Scope | None" = None
    names: dict[str, Cell | CType] = field(default_factory=dict)
    this: Struct | None = None

    def find(self, name: str) -> Cell | CType | None:
        scope: Scope | None = self
        while scope and name not in scope.names:
            scope = scope.parent
        return scope.names[name] if scope else None

    def inner(self) -> "Scope":
        return Scope(self, this=self.this)


@dataclass(frozen=True)
class Callee:
    """A lambda with its scope, or a function's name."""

    syntax: Syntax
    scope: Scope
    time: int = field(default=0, compare=False)  # when a lambda was made, as a place among the touches


Value = Number | Pointer | Struct | Array | Handle | Choice | Callee | None  # None: never set

# Each cell or device address that an expression may name, with its conditions.
Place = list[tuple[Cell | Pointer, tuple[Number, ...]]]


def choose(condition: Number, a: Value, b: Value) -> Value:
    if not isinstance(condition, Term):
        return a if condition else b
    if a is None or b is None or a is b:
        return b if a is None else a
    if isinstance(a, Number) and isinstance(b, Number):
        return terms.select(condition, a, b)
    if condition.op == "!":
        return choose(condition.args[0], b, a)
    a = a.a if isinstance(a, Choice) and a.condition == condition else a
    b = b.b if isinstance(b, Choice) and b.condition == condition else b
    count = sum(side.count if isinstance(side, Choice) else 1 for side in (a, b))
    return a if a == b else Choice(condition, a, b, count) if count <= MAX_ALTERNATIVES else terms.unknown()


def alternatives(value: Value) -> list[tuple[Value, tuple[Number, ...]]]:
    """What it may be, each with its conditions."""
    found: list[tuple[Value, tuple[Number, ...]]] = []
    pending = [(value, tuple[Number, ...]())]
    while pending:
        value, conditions = pending.pop()
        if isinstance(value, Choice):
            pending.append((value.b, (*conditions, terms.apply("!", value.condition))))
            pending.append((value.a, (*conditions, value.condition)))
        else:
            found.append((value, conditions))
    return found


def first(value: Value) -> Value:
    """Of its alternatives, one that is not a null pointer."""
    return next((found for found, _ in alternatives(value) if found != 0), 0) if isinstance(value, Choice) else value
