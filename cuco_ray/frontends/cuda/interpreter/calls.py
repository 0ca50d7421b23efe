"""A call of a function that the program does not define, and what those of C++ and of device code do."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number, decayed
from cuco_ray.frontends.cuda.interpreter.expressions import Expressions
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANK, Effect, EffectKind
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Buffer,
    Cell,
    CType,
    Handle,
    Place,
    Pointer,
    Scope,
    Struct,
    Value,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax

VOID = CType("void")


@dataclass
class Call:
    machine: Expressions
    name: str
    site: Syntax
    scope: Scope
    places: list[Place]
    receiver: Value = None
    template: tuple[CType | Number, ...] = ()
    owner: Place = field(default_factory=list)  # where the receiver is

    @cached_property
    def values(self) -> list[Value]:
        return [self.machine.as_address(self.machine.read(place)) for place in self.places]

    def __getitem__(self, index: int) -> Value:
        """An argument that is left out is 0, as a stream is."""
        return self.values[index] if -len(self.values) <= index < len(self.values) else 0

    def number(self, index: int) -> Number:
        return as_number(self[index])

    def word(self, index: int) -> str:
        return value.name if isinstance(value := self[index], Symbol) and value.kind == "name" else ""

    def stream(self, index: int | None) -> Value:
        return self.machine.convert(0 if index is None else self[index], CType("cudaStream_t"))

    def effect(self, kind: EffectKind, **arguments: Value) -> Effect:
        return self.machine.effect(kind, self.name, self.site, **arguments)

    def target(self, index: int) -> Cell:
        """The variable that an argument is the address of."""
        found = self.machine.pointee(self[index])[0][0]
        return found if isinstance(found, Cell) else self.machine.cell("", CType())

    def give(self, index: int, value: Value) -> None:
        self.machine.write(self.machine.pointee(self[index]), value)


Model = Callable[[Call], Value]

HOST: list[tuple[re.Pattern[str], Model]] = []
DEVICE: list[tuple[re.Pattern[str], Model]] = []


def models(pattern: str, *tables: list[tuple[re.Pattern[str], Model]]) -> Callable[[Model], Model]:
    def add(model: Model) -> Model:
        for table in tables or (HOST,):
            table.append((re.compile(pattern), model))
        return model

    return add


def method(c: Call) -> Value:
    machine, owner = c.machine, c.receiver
    if isinstance(owner, Struct) and owner.type.name == "Context":
        return _context(c, owner)
    if isinstance(owner, Struct) and owner.type.name == "Tensor" and c.template and isinstance(c.template[0], CType):
        return machine.convert(machine.load(machine.field(owner, "data")), c.template[0].wrapped("pointer"))
    if isinstance(owner, Pointer):
        return _method_of_owner(c, owner)
    if not isinstance(owner, Array):
        return None
    length = as_number(machine.load(owner.length)) if c.name not in ("data", "begin") else 0
    if c.name == "push_back" and length == 0 and machine.device_count is not None:
        machine.write(machine.pointee(machine.combine("+", owner, WORLD_RANK)), c[0])
        owner.length.value = machine.device_count
        return 0
    if c.name in ("push_back", "emplace_back"):
        is_made = c.name == "emplace_back" and machine.is_struct(owner.element)
        added = machine.build_from(owner.element, "", c.places) if is_made else c[0]
        machine.write(machine.pointee(machine.combine("+", owner, length)), added)
    if c.name in ("push_back", "emplace_back", "resize", "assign", "clear"):
        machine.store(owner.length, terms.apply("+", length, 1) if "back" in c.name else c.number(0))
        if c.name == "assign" or (c.name == "resize" and c[1] != 0):
            machine.forget(owner, "it is assigned at run time")
        return 0
    return {"size": length, "data": decayed(owner), "begin": decayed(owner)}.get(c.name)


def _method_of_owner(c: Call, owner: Pointer) -> Value:
    """A smart pointer or a device_vector."""
    if isinstance(buffer := owner.target, Buffer) and c.name in ("resize", "size"):
        item = c.machine.size_of(owner.element)
        buffer.size = terms.apply("*", c.number(0), item) if c.values else buffer.size
        return None if buffer.size is None else terms.apply("/", buffer.size, item)
    if c.name == "reset" and (callee := c.site.get("function")):
        return c.machine.write(c.machine.place(callee.get("argument"), c.scope), c[0])
    return owner if c.name in ("get", "data", "begin") else None


def _context(c: Call, context: Struct) -> Value:
    """cuco_ray::Context, for a file that keeps the kernel contract. What it hands out is kept among its fields."""
    name = found[1] if (found := re.search(r'\(\s*"(\w+)"', c.site.text)) else ""
    if c.name == "dim":
        return context.fields.setdefault(f"dim {name}", Cell(name, CType(), Symbol(name=name))).value
    if c.name == "side_stream":
        return Handle("stream", "side_stream")
    if c.name not in ("tensor", "scratch"):
        return None
    tensor = Struct(CType("Tensor"), -1)
    tensor.fields["data"] = Cell("data", VOID.wrapped("pointer"), Pointer(Buffer(name, VOID), VOID))
    return context.fields.setdefault(f"tensor {name}", Cell(name, CType(), tensor)).value if name else tensor


@models("min|max|MIN|MAX|fminf?|fmaxf?|u?llmin|u?llmax|umin|umax", HOST, DEVICE)
def _extreme(c: Call) -> Value:
    c.machine.note_arithmetic(*c.values)
    listed = c.machine.read(c.places[0]) if len(c.places) == 1 else None
    values = [cell.value for cell in listed.cells.values()] if isinstance(listed, Array) else c.values
    c_type = next((each for each in c.template if isinstance(each, CType)), CType())
    numbers = [as_number(c.machine.convert(value, c_type)) for value in values] or [terms.unknown()]
    return terms.fold("min" if "min" in c.name.lower() else "max", numbers[1:], numbers[0])


@models("swap", HOST, DEVICE)
def _swap(c: Call) -> None:
    places = [c.owner, *c.places] if c.owner else c.places
    for place, value in zip(places, [c.machine.read(place) for place in places[::-1]], strict=True):
        c.machine.write(place, value, naming=False)
        if isinstance(pointer := first(value), Pointer) and isinstance(pointer.target, Buffer):
            pointer.target.swapped = True


@models("move|forward|__builtin_expect|__builtin_assume_aligned|raw_pointer_cast", HOST, DEVICE)
def _same(c: Call) -> Value:
    return c[0]


@models("exit|_Exit|abort|MPI_Abort|terminate|assert", HOST, DEVICE)
def _exit(c: Call) -> None:
    failed = terms.apply("!", terms.truth(c.number(0))) if c.name == "assert" else 1
    if failed != 0:
        with c.machine.under(failed):
            c.machine.exits.append(c.machine.guards)


@models(r"__ld(g|ca|cg|cs|cv|lu)", DEVICE)
def _load(c: Call) -> Value:
    return c.machine.read(c.machine.pointee(c[0]))


@models(r"__st(wb|cg|cs|wt)", DEVICE)
def _store(c: Call) -> None:
    c.machine.write(c.machine.pointee(c[0]), c[1])


@models(r"(unsafe)?[aA]tomic[A-Z]\w+", DEVICE)
def _atomic(c: Call) -> Value:
    machine, pointer = c.machine, first(c[0])
    assert machine.launch
    machine.note_arithmetic(*c.values)
    size = machine.size_of(pointer.element) if isinstance(pointer, Pointer) else 0
    for writes in (False, True):
        machine.access(machine.launch, c[0], size, writes=writes, is_atomic=True, value=terms.unknown(c[1]))
    target = pointer.target if isinstance(pointer, Pointer) else None
    if isinstance(cell := target.rest if isinstance(target, Array) else target, Cell) and cell.born < 0:
        machine.store(cell, terms.unknown(c[1]))
    is_alone = (parent := c.site.parent) is not None and parent.kind == "expression_statement"
    if not (is_alone and isinstance(pointer, Pointer) and isinstance(pointer.target, Buffer)):
        machine.launch.arguments["atomic"] = 1  # its order may reach whatever the kernel writes
    return terms.unknown(*c.values, real=isinstance(pointer, Pointer) and pointer.element.is_real)


@models(".*", DEVICE)
def _on_device(c: Call) -> Value:
    assert c.machine.launch
    if not c.name.startswith(("__shfl", "make_", "printf")):
        c.machine.note_arithmetic(*c.values)
    for value in c.values:
        c.machine.escape(c.machine.launch, value)
        c.machine.forget(value if isinstance(value, Pointer) else None, "")
    is_whole = re.search(r"(2|_as_)u?(int|short|ll)|rank|size|ballot|popc|ffs|clz", c.name)
    is_real = re.search(r"float|half|double", c.name) or any(map(terms.is_real, c.values))
    return terms.unknown(*c.values, c.receiver, real=bool(is_real and not is_whole))


@models(f"({'|'.join(terms.MATHS)})f?")
def _maths(c: Call) -> Value:
    return terms.apply(c.name if c.name in terms.MATHS else c.name[:-1], *map(as_number, c.values))


@models("malloc|calloc")
def _allocate_on_host(c: Call) -> Value:
    size, fill = (terms.apply("*", c.number(0), c.number(1)), 0) if c.name == "calloc" else (c.number(0), None)
    return decayed(c.machine.array(c.machine.cell("", CType()), VOID, size, fill))


@models("make_(unique|shared)")
def _make(c: Call) -> Value:
    c_type = c.template[0] if c.template and isinstance(c.template[0], CType) else CType()
    if c_type.form == "array":
        return decayed(c.machine.array(c.machine.cell("", c_type), c_type.element, c.number(0)))
    return c.machine.on_heap(c_type, c.places)
