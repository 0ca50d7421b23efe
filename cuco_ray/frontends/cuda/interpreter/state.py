"""The interpreter's memory, and its record of what ran.

Both sides of an undecided branch run, one after the other. `guards` holds the conditions that lead to the current
statement, and a store under a guard leaves a choice between the new value and the old.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.declarations import Declarations, Routine
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import (
    HANDLES,
    OWN,
    Array,
    Buffer,
    Callee,
    Cell,
    Choice,
    CType,
    Handle,
    Place,
    Pointer,
    Scope,
    Struct,
    Value,
    alternatives,
    choose,
)
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.model.source import code_only

MAX_SPENT = 600_000

# MPI's, which need not be those of the step's communicator.
WORLD_RANK = Symbol("unknown", "world_rank", 0, why="it depends on MPI's rank, not the communicator's")
WORLD_RANKS = Symbol("unknown", "world_ranks", 2, why="it depends on MPI's rank count, not the communicator's")

EffectKind = Literal[
    "nccl",  # moves data between ranks
    "group",
    "launch",
    "library",  # device work by a function that the program does not define
    "copy",  # within the device
    "fill",
    "to_host",
    "from_host",
    "record",
    "wait",  # of a stream, for an event
    "sync",  # of the host
    "clock",
    "barrier",  # of MPI
    "device",  # the host turns to a GPU
    "managed",  # the host uses the device's memory as its own
    "symbol",  # a copy to a variable in device memory
    "across",  # one GPU's turn of a loop uses what is another's
    "set_up",  # allocates, or makes a handle
    "setting",  # of a kernel or a handle
    "constant",  # a value that the compiler must know
    "outside",  # MPI or a file
]
WORK = ("nccl", "launch", "library", "copy", "fill")


class Exhausted(Exception):
    """More has been `spent` than is `allowed`."""


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    offset: Number  # in bytes
    size: Number
    guards: tuple[Number, ...]
    writes: bool
    is_certain: bool = True  # else it may touch those bytes, or only some of them
    is_atomic: bool = False
    value: Number | None = None  # what is loaded or stored, in a kernel


@dataclass(eq=False)
class Effect:
    kind: EffectKind
    name: str
    site: Syntax
    visit: "Visit"
    guards: tuple[Term, ...]
    arguments: dict[str, Value] = field(default_factory=dict)  # by what they are to the call, such as `stream`
    accesses: list[Access] = field(default_factory=list)
    time: int = 0  # its place among the touches
    kernel: tuple[Routine, Scope] | None = None  # of a launch, with its arguments, until it has been followed
    symbols: frozenset[Symbol] = frozenset()  # all that its kernel was seen to use
    computes: bool = False  # with floating-point numbers
    sums: dict[Cell, Number] = field(default_factory=dict)  # each accumulator, and how many terms it gets


class Touch(NamedTuple):
    cell: Cell
    old: Value
    is_store: bool
    guards: tuple[Term, ...]


@dataclass(eq=False)
class Visit:
    """One execution of a statement, a loop's body or a function. A use of a macro counts as one statement."""

    syntax: Syntax
    scope: Scope
    guards: tuple[Term, ...]
    born: int
    touches: range
    effects: range
    routine: Routine | None = None
    parent: "Visit | None" = None
    ended: int = 0
    children: list["Visit"] = field(default_factory=list)
    counter: Symbol | None = None  # of a loop that was not unrolled
    is_loop: bool = False
    is_over_devices: bool = False  # a loop that ran only the turn of WORLD_RANK


@dataclass(frozen=True)
class Given:
    """What a run is told beforehand."""

    ranks: int | None = None  # with it, loops over the ranks unroll
    is_group: bool = False  # the communicator has only some of MPI's ranks
    devices: frozenset[str] = frozenset()  # the repr of how many GPUs the one process drives, if it drives them all
    step: tuple[Syntax, ...] = ()  # a function's body, or statements in a row
    doubts: Mapping[str, str] = field(default_factory=dict)  # variables that `step` must take as unknown, and why


class State(ABC):
    def __init__(self, declared: Declarations, given: Given) -> None:
        self.declared, self.source, self.given, ranks = declared, declared.source, given, given.ranks
        self._step_began: int | None = None
        self.ranks: Number = ranks or terms.RANKS
        self.world_ranks: Number = ranks if ranks and not given.is_group else WORLD_RANKS
        self.guards: tuple[Term, ...] = ()
        self.touches: list[Touch] = []
        self.effects: list[Effect] = []
        self.exits: list[tuple[Term, ...]] = []  # the conditions under which the program gives up
        self.statics: set[Symbol] = set()  # what a function's static variables hold when it is called
        self.singletons: dict[Syntax, Cell] = {}  # its statics that last, by their declarators
        self.sizes: dict[tuple[str, int], Symbol] = {}
        self.devices: set[str] = set()  # as in Given
        self.device_count: Number | None = None  # within a loop over the GPUs
        self.clock = 0
        self.spent = 0  # loads and stores, those that were undone included
        self.allowed = MAX_SPENT
        self.is_naming = True  # false in a function that computes a number, whose variables are no names for sizes
        self.is_rehearsal = False  # the statements run only to see which variables they change
        self.visit: Visit
        self.launch: Effect | None = None  # whose kernel is being followed
        self.in_thread = False  # that the program started

    @abstractmethod
    def global_cell(self, key: str) -> Cell: ...

    @contextmanager
    def under(self, *conditions: Number) -> Iterator[None]:
        before = self.guards
        self.assume(*conditions)
        yield
        self.guards = before

    def assume(self, *conditions: Number) -> None:
        added = (part for condition in conditions for part in terms.conjuncts(condition))
        self.guards += tuple(part for part in added if isinstance(part, Term) and part not in self.guards)

    def decided(self, condition: Number) -> Number:
        condition = terms.truth(condition)
        if isinstance(condition, Term) and self.guards:
            return 1 if condition in self.guards else 0 if terms.apply("!", condition) in self.guards else condition
        return condition

    @contextmanager
    def visiting(self, syntax: Syntax, scope: Scope, routine: Routine | None = None) -> Iterator[Visit]:
        self.clock += 1
        outer, touches, effects = getattr(self, "visit", None), len(self.touches), len(self.effects)
        self.visit = visit = Visit(syntax, scope, self.guards, self.clock, range(0), range(0), routine, outer)
        self._step_began = self.clock if self.given.step[:1] == (syntax,) else self._step_began
        yield visit
        self._step_began = None if self.given.step[-1:] == (syntax,) else self._step_began
        visit.touches, visit.effects = range(touches, len(self.touches)), range(effects, len(self.effects))
        visit.ended = self.clock
        if outer:
            outer.children.append(visit)
            self.visit = outer

    def effect(self, kind: EffectKind, name: str, site: Syntax, **arguments: Value) -> Effect:
        effect = Effect(kind, name, site, self.visit, self.guards, arguments, time=len(self.touches))
        if not self.launch:
            self.effects.append(effect)
        return effect

    def access(
        self, effect: Effect, pointer: Value, size: Number, *only_if: Number, writes: bool, **how: object
    ) -> None:
        for each, conditions in alternatives(pointer):
            if isinstance(each, Pointer) and isinstance(each.target, Buffer):
                guards = (*self.guards, *conditions, *only_if)
                effect.accesses.append(Access(each.target, each.offset, size, guards, writes, **how))  # type: ignore[arg-type]

    def escape(self, effect: Effect, pointer: Value) -> None:
        """Code that cannot be followed gets the pointer, and may use any part of its buffer."""
        for each, _ in alternatives(pointer):
            if isinstance(each, Pointer):
                for writes in (False,) if each.element.const else (False, True):
                    self.access(effect, each, terms.unknown(), writes=writes, is_certain=False)

    def cell(self, name: str, c_type: CType, value: Value = None) -> Cell:
        return Cell(name, c_type, value, self.clock, self.guards)

    def temporary(self, value: Value) -> Place:
        return [(self.cell("", CType(), value), ())]

    def earlier(self, cell: Cell, time: int) -> Value:
        """What it held at that place among the touches."""
        now = self.load(cell)
        return next((narrowed(each.old, self.guards) for each in self.touches[time:] if each.cell is cell), now)

    def load(self, cell: Cell) -> Value:
        if cell.value is None:
            cell.value = self.fresh(cell)
        is_doubted = self._step_began is not None and cell.born < self._step_began and cell.name in self.given.doubts
        if is_doubted and isinstance(known := narrowed(cell.value, self.guards), int):
            cell.value = Symbol("unknown", cell.name, known, why=self.given.doubts[cell.name])
        self.spent += 1
        self.touches.append(Touch(cell, cell.value, False, self.guards))
        return narrowed(cell.value, self.guards)

    def store(self, cell: Cell, value: Value) -> None:
        self.touches.append(Touch(cell, cell.value, True, self.guards))
        self.spent += 2
        if cell.lost and isinstance(value, Number) and not (isinstance(value, Symbol) and value.kind == "unknown"):
            value = Symbol(value=terms.estimate(value), real=terms.is_real(value), sources=[value], why=cell.lost)
        cell.value = choose(
            terms.fold("&&", (each for each in self.guards if each not in cell.guards), 1), value, cell.value
        )

    def fresh(self, cell: Cell, *, zeroed: bool = False, why: str = "") -> Value:
        """For a cell that the program was not seen to set."""
        c_type = cell.type
        if kind := HANDLES.get(c_type.name):
            return Handle(kind, cell.name, cell.born, is_default=zeroed and kind == "stream")
        if c_type.form in ("array", "vector"):
            length = c_type.length if c_type.length is not None else 0 if zeroed else None
            return self.array(cell, c_type.element, length, 0 if zeroed and c_type.element.is_number else None)
        if self.is_struct(c_type):
            return Struct(c_type, cell.born, cell.guards, zeroed, is_foreign=not zeroed)
        if zeroed:
            return 0.0 if c_type.is_real else 0
        if c_type.form != "pointer":
            return Symbol(name=cell.name, real=c_type.is_real, why=why)
        element = c_type.element
        if self.is_struct(element) or element.name in HANDLES:
            return Pointer(Cell(cell.name, element, None, cell.born, cell.guards), element)
        if element.form == "pointer":
            return Pointer(self.array(cell, element, None), element)
        return Pointer(Buffer(cell.name, element), element)

    def stream_of(self, handle: Handle) -> Cell:
        """Where a library's handle keeps its stream."""
        handle.stream = handle.stream or Cell("", CType("cudaStream_t"), Handle("stream", is_default=True), handle.born)
        return handle.stream

    def is_struct(self, c_type: CType) -> bool:
        return c_type.name == "dim3" or self.declared.record(c_type.name) is not None

    def array(self, like: Cell, element: CType, length: Number | None, fill: Value = None) -> Array:
        size = Cell(f"{like.name}_size", CType("size_t"), length, like.born, like.guards)
        return Array(like.name, element, size, Cell(like.name, element, fill, like.born, like.guards))

    def element(self, array: Array, index: int) -> Cell:
        if index not in array.cells:
            rest = array.rest
            value = rest.value if isinstance(rest.value, Number) else None
            if isinstance(value, Symbol) and value.kind == "unknown":  # the elements need not be equal
                value = Symbol(name=f"{array.name}_{index}" if value.name else "", real=value.real, sources=[value])
            array.cells[index] = Cell(f"{array.name}_{index}", array.element, value, rest.born, rest.guards)
        return array.cells[index]

    def own_element(self, array: Array) -> Cell | None:
        """This GPU's, unless the array is a table that was filled in some other way."""
        if OWN not in array.cells:
            if isinstance(array.rest.value, Term) or any(cell.value not in (None, 0) for cell in array.cells.values()):
                return None
            array.cells.clear()
            self.element(array, OWN).name = array.name
            array.rest.value = None
        return array.cells[OWN]

    def forget(self, value: Value, why: str, *, lasting: bool = False) -> None:
        """Code that is not followed may have written the numbers that `value` leads to in the host's memory.

        If `lasting`, it may do so again at any time.
        """
        pending, seen = [value], set[object]()
        while pending:
            for each, _ in alternatives(pending.pop()):
                target = each.target if isinstance(each, Pointer) and not each.element.const else each
                target = target.on_host if isinstance(target, Buffer) else target
                if target in seen:
                    continue
                seen.add(target)
                cells = [target] if isinstance(target, Cell) else []
                if isinstance(target, Array):
                    cells = [*target.cells.values(), target.rest]
                elif isinstance(target, Struct):
                    cells = list(target.fields.values())
                    target.zeroed, target.is_foreign, target.copy_of = False, True, None
                elif isinstance(target, Callee):
                    self.pass_over(target.syntax.whole, target.scope, why, lasting=lasting)
                for cell in cells:
                    is_plain = cell.type.form == "plain" and cell.type.name not in HANDLES
                    if not (is_plain and isinstance(cell.value, Number | None)) or self.is_struct(cell.type):
                        pending += [] if isinstance(cell.value, Callee) else [cell.value]
                    elif not (cell.type.const and isinstance(target, Cell)):
                        is_named = self.is_naming and not (self.launch or isinstance(target, Array))  # as a dimension
                        likely, is_real = terms.estimate(cell.value), cell.type.is_real
                        self.store(cell, Symbol("unknown", cell.name * is_named, likely, real=is_real, why=why))
                        cell.lost = why if lasting else cell.lost

    def forget_all(self, places: list[Place], why: str, *, lasting: bool = False) -> None:
        for target, _ in (each for place in places for each in place):
            if isinstance(target, Cell):
                self.forget(Pointer(target, target.type), why, lasting=lasting)

    def pass_over(self, code: str, scope: Scope, why: str, *, lasting: bool = False) -> None:
        """Forgets whatever this code and the functions that it names may change."""
        declared, code = self.declared, code_only(code)
        words = set(re.findall(r"\w+", code))
        called = {word for name in words & declared.routines.keys() for word in declared.reached(name)}
        bodies = [routine.code for name in called for routine in declared.routines.get(name, ())]
        own = declared.changed_in(code)
        receivers = set(re.findall(r"(\w+)\s*(?:\.|->)\s*\w+\s*\(", code))
        found = [scope.find(name) for name in sorted(own | receivers)]
        names = sorted({name for name in own if not scope.find(name)}.union(*map(declared.changed_in, bodies)))
        found += [self.global_cell(key) for name in names for key in declared.namesakes.get(name, ())]
        if scope.this and {"this", *declared.fields(scope.this.type.name)}.intersection(names):
            self.forget(scope.this, why, lasting=lasting)
        for cell in found:
            if isinstance(cell, Cell):
                self.forget(Pointer(cell, cell.type), why, lasting=lasting)


def narrowed(value: Value, guards: tuple[Term, ...]) -> Value:
    """Without the choices that `guards` settle."""
    if isinstance(value, Choice) and guards:
        condition, a, b = value.condition, value.a, value.b
    elif isinstance(value, Term) and value.op == "select" and guards:
        condition, a, b = value.args  # type: ignore[assignment]
    else:
        return value
    tests = list(terms.conjuncts(condition))
    if any(terms.apply("!", test) in guards for test in tests):
        return narrowed(b, guards)
    left = [test for test in tests if test not in guards]
    if not left:
        return narrowed(a, guards)
    return value if left == tests else choose(terms.fold("&&", left, 1), a, narrowed(b, guards))
