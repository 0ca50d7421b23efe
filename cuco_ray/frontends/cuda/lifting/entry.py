"""The state that a step finds when it begins: the variables and fields from outside that it reads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import DEVICE_VECTOR, as_number, template_name
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import WORK, WORLD_RANKS, Touch, Visit, narrowed
from cuco_ray.frontends.cuda.interpreter.statements import RESULT
from cuco_ray.frontends.cuda.interpreter.terms import Number
from cuco_ray.frontends.cuda.interpreter.values import (
    OWN,
    Array,
    Buffer,
    Callee,
    Cell,
    CType,
    Pointer,
    Scope,
    Struct,
    Value,
    first,
)
from cuco_ray.frontends.cuda.lifting.pruning import edited
from cuco_ray.frontends.cuda.lifting.selection import within
from cuco_ray.frontends.cuda.lifting.trimming import DEVICE, Trimmed, Unliftable
from cuco_ray.workloads.manifest import MAX_RANKS

# A smart pointer frees what it holds, so it gets an object of its own.
_SMART = {"unique_ptr": "{0}.reset(new {1}(std::move(*@)));", "shared_ptr": "{0}.reset(@, [](auto*) {{}});"}


@dataclass(eq=False)
class Slot:
    """A value that Kernel::step has to supply. `form` is the C++ that does so, with `@` for the value."""

    form: str
    cell: Cell
    value: Value
    conflict: str = ""  # another time that the step ran, it had another value


class Entry:
    def __init__(self, machine: Interpreter, step: Trimmed, fixed: set[str]) -> None:
        """`fixed` has the words in the functions and types that stay. A constant among them stays as it is."""
        self._machine, self._step = machine, step
        self._values, self._read = _first_seen(touch for touch in step.touches if not step.is_own(touch.cell))
        self._buffers = {access.buffer for effect in step.effects for access in effect.accesses}
        self._paths: dict[Cell | Array, str] = {}
        self.statements: list[Slot] = []
        self.arguments: list[Slot] = []
        self.template: list[Slot] = []
        self.initializers: list[Slot] = []  # of variables in device memory
        self.globals: list[str] = []  # that the statements set
        self.classes: set[str] = set()  # of which the statements make an object
        self.pinned: set[terms.Symbol] = set()
        self.declared_dims: set[terms.Symbol] = set()  # that a file which keeps the kernel contract asks for
        self.tables: set[terms.Symbol] = set()  # each stands for all the elements of an array, which may differ
        self.receiver = ""
        self.questions: dict[str, str] = {}  # for the user, about variables that stay as they are

        call, scope = step.selection.call, step.parts[0].scope
        outer = {name: found for name, found in _visible(scope).items() if name != RESULT}
        for held in () if call else step.lambdas:  # it may have been written in another function
            for name, found in _visible(held.scope).items():
                if outer.get(name) not in self._values and name != RESULT:
                    outer[name] = found
                elif found in self._values and found is not outer[name]:
                    where = machine.source.place(held.syntax)
                    raise Unliftable(f"The lambda at {where} and its caller each use a {name}.", "Rename one")
        self._taken = {*outer, *machine.globals, *machine.declared.routines, "ctx"}
        variables = {name: cell for name, cell in outer.items() if isinstance(cell, Cell) and cell in self._values}
        shared = {key: cell for key, cell in machine.globals.items() if cell in self._values or cell.name in fixed}
        for key, cell in machine.globals.items():
            self._paths[cell] = (each.namespace if (each := machine.declared.globals.get(key)) else "") + cell.name
        if call:
            self._add_call(call)
        else:
            self._add_variables(outer, variables)
        for key, cell in shared.items():
            self._add_global(key, cell, is_fixed=cell.name in fixed)
        self._compare(step.repetitions)
        self._ask_about_statics()

    def _ask_about_statics(self) -> None:
        statements = {visit.syntax for part in self._step.parts for visit in within(part)}
        for declarator, cell in self._machine.singletons.items():
            cells = set(held.fields.values()) if isinstance(held := first(cell.value), Struct) else {cell}
            if declarator.parent in statements and cells & self._read:
                where = self._machine.source.place(declarator)
                self.questions[cell.name] = f"the static at {where} starts afresh here; give it your program's values"
        given = frozenset().union(*(terms.origins(slot.value) for slot in self.slots))
        for effect in (effect for effect in self._step.effects if effect.kind in WORK):
            offsets = (access.offset for access in effect.accesses)
            used = effect.symbols.union(*map(terms.origins, (*effect.guards, *effect.arguments.values(), *offsets)))
            for each in (used & self._machine.statics) - given:
                self.questions[each.name] = f"{each.why}; a step must be the same each time, so make it a constant"

    @property
    def slots(self) -> list[Slot]:
        return [*self.template, *self.arguments, *self.statements, *self.initializers]

    def _value(self, cell: Cell) -> Value:
        if cell not in self._values:
            later = (
                touch for touch in self._machine.touches[self._step.parts[0].touches.start :] if touch.cell is cell
            )
            self._values[cell] = next((touch.old for touch in later), cell.value)
        return narrowed(self._values[cell], self._step.guards)

    def _add_call(self, call: Visit) -> None:
        assert call.routine
        scope = call.scope
        self._taken -= set(scope.names)
        if scope.this:
            self.receiver = self._object(Cell("object", scope.this.type, scope.this)) + "."
        for name in map(template_name, call.routine.template):
            found = scope.names[name]
            cell = found if isinstance(found, Cell) else Cell(name, found)
            self.template.append(Slot("@" if cell is found else str(found), cell, self._value(cell)))
            self.pinned |= terms.symbols_of(self._value(cell))
        names = [name for name in scope.names if name not in map(template_name, call.routine.template)]
        for name, parameter in zip(names, call.routine.parameters, strict=False):
            found = scope.names[name]
            assert isinstance(found, Cell)
            cell = found
            is_reference = self._machine.type_of(parameter, parameter.get("declarator"), scope).form == "reference"
            self._read.add(cell)
            if is_reference or isinstance(first(self._value(cell)), Struct | Array):
                self.arguments.append(Slot(self._object(cell, name), cell, None))
            else:
                self.arguments.append(self._slot("@", cell))

    def _add_variables(self, visible: dict[str, Cell | CType], variables: dict[str, Cell]) -> None:
        source, scope = self._machine.source, self._step.parts[0].scope
        code = [part.syntax for part in self._step.parts] + [held.syntax for held in self._step.lambdas]
        text = " ".join(source.expanded[each.start : each.end] for each in code)
        words = set(re.findall(r"\w+", text))
        for name, found in visible.items():
            if name in words and isinstance(found, CType) and not any(name == p.syntax.name for p in self._step.parts):
                self._say(f"using {name} = {found};")
            elif name in words and isinstance(found, Cell) and found.born < self._step.born:
                variables.setdefault(name, found)  # in a branch that was not taken
        for name in self._machine.declared.fields(scope.this.type.name).keys() & words if scope.this else ():
            assert scope.this
            variables.setdefault(name, self._machine.field(scope.this, name))
        self._paths |= {cell: name for name, cell in variables.items() if cell not in self._paths}
        order = sorted(
            variables.items(),
            key=lambda item: (not isinstance(first(self._value(item[1])), Struct | Array), item[1].born),
        )
        for name, cell in order:
            if isinstance(held := self._value(cell), Callee):
                continue
            self._declare(cell, name)
            if cell.type.name == DEVICE_VECTOR and isinstance(held, Pointer) and isinstance(held.target, Buffer):
                count = terms.apply("/", as_number(held.target.size), self._machine.size_of(held.element))
                self.statements.append(Slot(f"size_t {name}_size = @;", Cell(f"{name}_size", CType("size_t")), count))
        for name, cell in order:
            if isinstance(held := self._value(cell), Callee):
                self._say(f"auto {name} = {edited(source.text, source.covering(held.syntax), self._step.edits())};")
                self._doubt_copies(held)

    def _doubt_copies(self, held: Callee) -> None:
        """A lambda that is made anew would copy later values than the program's did."""
        captures = found.text if (found := held.syntax.get("captures")) else ""
        since = self._machine.touches[held.time : self._step.parts[0].touches.start]
        changed = {touch.cell for touch in since if touch.is_store}
        for slot in self.statements:
            if slot.cell in changed and re.search(rf"[\[,] *(=|{slot.cell.name}\b)", captures):
                slot.conflict = f"the lambda at {self._machine.source.place(held.syntax)} copied an earlier value"

    def _add_global(self, key: str, cell: Cell, *, is_fixed: bool) -> None:
        variable, value = self._machine.declared.globals.get(key), self._value(cell)
        if (
            variable is None
            or cell.type.const
            or (cell.type.element.const and cell.type.form == "array")
            or "constexpr" in variable.specifiers
        ):
            inner = [each.value for each in value.cells.values()] if isinstance(value, Array) else [value]
            for why in sorted(each.why for part in inner for each in terms.symbols_of(part) if each.why and is_fixed):
                self.questions[cell.name] = f"{why}; give it your program's value"
            if is_fixed or isinstance(value, Array | Struct):
                self.pinned.update(*map(terms.symbols_of, inner))
            elif not self._step.selection.call and terms.symbols_of(value):
                self.statements.insert(0, self._slot(f"{cell.type} {cell.name} = @;", cell))
        elif variable.specifiers & {"__device__", "__constant__", "__managed__"}:
            self._add_initializer(key, cell)
        elif cell in self._values:
            self.globals.append(cell.name)
            self._fill(cell, self._paths[cell])

    def _add_initializer(self, key: str, cell: Cell) -> None:
        machine, cells = self._machine, list(self._leaves(cell))
        whole = {cell, *cells, *([value.rest] if isinstance(value := self._value(cell), Array) else [])}
        before = machine.touches[: self._step.parts[0].touches.start]
        is_unknown = any(symbol.kind == "unknown" for each in cells for symbol in terms.symbols_of(self._value(each)))
        if is_unknown or any(touch.is_store and touch.cell in whole for touch in before):
            values = [self._value(each) or 0 for each in cells]
            self.initializers += [Slot(key, each, value) for each, value in zip(cells, values, strict=True)]
            self.pinned.update(*map(terms.symbols_of, values))
        if any(touch.is_store and touch.cell in whole for touch in self._step.touches):
            self.questions[cell.name] = (
                "the step writes this device variable, and nothing checks it; "
                "if it is a result, give the kernel a buffer from cudaMalloc instead, and run init again"
            )

    def _leaves(self, cell: Cell) -> Iterator[Cell]:
        """Its numbers, in the order of a braced list."""
        machine, value = self._machine, first(self._value(cell))
        if isinstance(value, Struct):
            inner = [machine.field(value, name) for name in machine.declared.fields(value.type.name) or "xyz"]
        elif isinstance(value, Array):
            length = int(terms.estimate(value.length.value) or 0)
            inner = [machine.element(value, index) for index in range(length)] if length <= 256 else [value.rest]
        else:
            inner = []
            yield cell
        for each in inner:
            yield from self._leaves(each)

    def _say(self, text: str) -> None:
        self.statements.append(Slot(text, Cell("", CType()), None))

    def _object(self, target: Cell | Array, name: str = "") -> str:
        """Its C++ name. It is declared first, if it has none yet."""
        if target not in self._paths:
            name = name or target.name or "data"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._paths[target] = name
            cell = (
                target if isinstance(target, Cell) else Cell(name, target.element.variable().wrapped("vector"), target)
            )
            self._declare(cell, name)
        return self._paths[target]

    def _declare(self, cell: Cell, name: str) -> None:
        value, c_type = first(self._value(cell)), cell.type.variable()
        if isinstance(value, Array):
            is_per_rank = OWN in value.cells or terms.symbols_of(value.length.value) & {WORLD_RANKS, terms.RANKS}
            length = terms.estimate(value.length.value)
            length = max(length or 0, MAX_RANKS) if is_per_rank and terms.symbols_of(value.length.value) else length
            is_fixed = c_type.form == "array" and isinstance(value.length.value, int)
            self._paths.setdefault(value, name if is_fixed or c_type.form == "array" else f"{name}.data()")
            self._say(
                f"{c_type.element} {name}[{length or 1}]{{}};"
                if c_type.form == "array" or is_fixed
                else f"{c_type} {name};"
            )
            self._fill(cell, name)
        elif isinstance(value, Struct):
            self._say(f"{value.type.variable()} {name}{{}};")
            self._fill(cell, name)
        elif cell in self._read and value is not None:
            is_constant = cell.type.const and cell.type.is_number
            self.statements.append(
                self._slot(
                    f"{cell.type if is_constant else c_type if c_type.name or c_type.inner else 'auto'} {name} = @;",
                    cell,
                )
            )
        else:
            self._say(f"{c_type} {name}{{}};")

    def _fill(self, cell: Cell, path: str) -> None:
        is_alias = self._paths.setdefault(cell, path) != path
        if is_alias and any(touch.is_store and touch.cell is cell for touch in self._step.touches):
            self.questions[cell.name] = f"the step changes it, but {path} is a copy here and no reference; use one name"
        value = first(self._value(cell))
        if isinstance(value, Struct):
            asked = [field for name, field in value.fields.items() if name.startswith(("dim ", "tensor "))]
            self.declared_dims.update(field.value for field in asked if isinstance(field.value, terms.Symbol))
            for field in asked:
                held = field.value.fields["data"].value if isinstance(field.value, Struct) else field.value
                self.statements.append(Slot("", field, held))
            self._add_class(value.type.name)
            for name, field in list(value.fields.items()):
                if field in self._values:
                    self._fill(field, f"{path}.{name}")
        elif isinstance(value, Array):
            self._paths.setdefault(value, f"{path}.data()" if cell.type.form == "vector" else path)
            self._fill_array(value, path, is_vector=cell.type.form == "vector")
        elif cell in self._read and value is not None:
            form = _SMART.get(cell.type.name, "{0} = @;") if isinstance(value, Pointer) else "{0} = @;"
            self.statements.append(self._slot(form.format(path, cell.type.element), cell))

    def _add_class(self, name: str) -> None:
        """With the classes of its fields, where their constructors would need arguments or set something up."""
        declared = self._machine.declared
        self.classes.update(declared.family(name))
        for inner in {word for field in declared.fields(name).values() for word in field.specifiers} - self.classes:
            makers = declared.routines.get(inner, ()) if inner in declared.records else ()
            is_hosts = makers and not any("__device__" in each.specifiers for each in makers)
            if is_hosts and (declared.uses_device(inner) or all(each.parameters for each in makers)):
                self._add_class(inner)

    def _fill_array(self, array: Array, path: str, *, is_vector: bool) -> None:
        used = {index: cell for index, cell in sorted(array.cells.items()) if cell in self._values}
        if is_vector:
            length = self._value(array.length)
            if length is None:  # no caller tells; a count for each peer is the usual case
                length = terms.apply("max", max(used, default=0) + 1, self._machine.ranks)
            self.statements.append(Slot(f"{path}.resize(@);", array.length, length))
        if array.rest in self._read:
            if not array.element.is_number:
                raise Unliftable(
                    f"The step picks an element of {array.name} by an index that only the running program knows."
                )
            self.tables |= terms.symbols_of(self._value(array.rest))
            self.statements.append(self._slot(f"for (auto& each : {path}) each = @;", array.rest))
        for index, cell in used.items():
            self._fill(cell, f"{path}[{DEVICE if index == OWN else index}]")

    def _slot(self, form: str, cell: Cell) -> Slot:
        value = self._value(cell)
        if isinstance(pointer := first(value), Pointer):
            target = pointer.target
            if isinstance(target, Buffer) and target.on_host and target not in self._buffers:
                target = target.on_host
            if isinstance(target, Cell):
                return Slot(form.replace("@", f"&{self._object(target)}"), cell, None)
            if isinstance(target, Array):
                if not any(each in self._values for each in (*target.cells.values(), target.rest)):
                    return Slot(form.replace("@", "nullptr"), cell, None)
                is_new = target not in self._paths
                start = self._object(target) + (".data()" if is_new else "")
                self._paths[target] = start
                offset = 0 if isinstance(pointer.target, Buffer) else pointer.offset
                return Slot(
                    form.replace("@", start if offset == 0 else f"{start} + @"),
                    Cell(cell.name, CType("long")),
                    offset or None,
                )
        return Slot(form, cell, value)

    def _compare(self, repetitions: list[tuple[Visit, ...]]) -> None:
        """Variables are matched by name, since each call has its own."""
        slots = defaultdict(list)
        for slot in self.slots:
            if isinstance(slot.value, Number):
                slots[slot.cell.name].append(slot)
        for parts in repetitions:
            touches = [
                touch for part in parts for touch in self._machine.touches[part.touches.start : part.touches.stop]
            ]
            values, read = _first_seen(touch for touch in touches if touch.cell.born < parts[0].born)
            given = {
                cell: cell.value
                for cell in parts[0].scope.names.values()
                if isinstance(cell, Cell) and parts[0].routine
            }
            seen = defaultdict(list)
            for cell, value in (given | values).items():
                if cell.born < parts[0].born and (cell in read or cell in given):
                    seen[cell.name].append(_plain(narrowed(value, parts[0].guards)))
            where = self._machine.source.place(
                (parts[0].parent or parts[0]).syntax if parts[0].routine else parts[0].syntax
            )
            for name in slots.keys() & seen.keys():
                for slot in slots[name]:
                    own = _plain(slot.value)
                    is_open = isinstance(own, tuple) and any(isinstance(other, tuple) for other in seen[name])
                    if not slot.conflict and own not in seen[name] and not is_open:
                        other = seen[name][0]
                        other = f"{other:.7g}" if isinstance(other, float) else other
                        slot.conflict = f"{where} gives it {other if not isinstance(other, tuple) else 'another value'}"


def _plain(value: Value) -> object:
    """For comparing: equal sizes are the same, and so are all values that only the running program knows."""
    number = as_number(value)
    symbols = terms.symbols_of(number)
    number = terms.substitute(number, {symbol: symbol.value or 0 for symbol in symbols if symbol.kind == "size"})
    if isinstance(number, terms.Term):
        return number if all(symbol.kind == "name" for symbol in symbols) else (terms.estimate(number),)
    return number


def _visible(scope: Scope | None) -> dict[str, Cell | CType]:
    return _visible(scope.parent) | scope.names if scope else {}


def _first_seen(touches: Iterable[Touch]) -> tuple[dict[Cell, Value], set[Cell]]:
    """What each cell held before these touches, and the cells of which that may have been read."""
    values: dict[Cell, Value] = {}
    read: set[Cell] = set()
    stored: dict[Cell, tuple[terms.Term, ...]] = {}
    for touch in touches:
        values.setdefault(touch.cell, touch.old)
        if touch.is_store:
            stored.setdefault(touch.cell, touch.guards)
        elif touch.cell not in stored or not set(stored[touch.cell]) <= set(touch.guards):
            read.add(touch.cell)
    return values, read
