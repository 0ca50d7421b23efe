"""The place that an expression names, and reads and writes of it."""

import re
from abc import abstractmethod

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import Conversions, decayed
from cuco_ray.frontends.cuda.interpreter.declarations import Declarations, meant
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANK, Given
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol
from cuco_ray.frontends.cuda.interpreter.values import (
    OWN,
    Array,
    Buffer,
    Callee,
    Cell,
    CType,
    Place,
    Pointer,
    Scope,
    Struct,
    Value,
    alternatives,
    choose,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax

MAX_LISTED = 32  # elements of an array, or turns of a loop, that are followed one by one

NAMES = ("identifier", "type_identifier", "qualified_identifier", "template_function")
CONSTANTS = {"true": 1, "false": 0, "null": 0, "nullptr": 0, "NULL": 0, "warpSize": 32, "cudaSuccess": 0}
CONSTANTS |= dict.fromkeys(("ncclSuccess", "MPI_SUCCESS", "CUBLAS_STATUS_SUCCESS"), 0)
_FAILURE = re.compile(r"cudaError\w+|nccl(\w+Error|Invalid\w+|InProgress)")  # no call is taken to fail
_WORDS = {"and": "&&", "or": "||", "not": "!"}


class Places(Conversions):
    def __init__(self, declared: Declarations, given: Given) -> None:
        super().__init__(declared, given)
        self.globals: dict[str, Cell] = {}
        self.knows_callers = True  # else code that is not seen may have set the globals
        self.within = ""  # the namespace and class of the code that runs
        self._names: dict[str, Symbol] = {}

    @abstractmethod
    def call(self, syntax: Syntax, scope: Scope) -> Place:
        """Where its result is. That is a temporary, unless it returns a reference."""

    @abstractmethod
    def call_operator(self, name: str, this: Struct, places: list[Place]) -> Place: ...

    @abstractmethod
    def initial(self, declarator: Syntax | None, c_type: CType, name: str, scope: Scope) -> Value: ...

    @abstractmethod
    def combine(self, operator: str, a: Value, b: Value) -> Value: ...

    def place(self, syntax: Syntax | None, scope: Scope) -> Place:
        kind, inner = (syntax.kind, syntax.get("argument")) if syntax else ("", None)
        if syntax and kind in NAMES:
            return [(self.variable(syntax, scope), ())]
        if syntax and kind in ("parenthesized_expression", "comma_expression") and syntax.children:
            return [self.place(child, scope) for child in syntax.children][-1]
        if syntax and kind == "conditional_expression" and not self.launch:
            condition, place = self.decided(self.number(syntax.get("condition"), scope)), Place()
            for part, holds in (("consequence", condition), ("alternative", terms.apply("!", condition))):
                with self.under(holds):
                    side = self.place(syntax.get(part), scope) if holds != 0 else []
                place += [(target, (holds, *conditions)) for target, conditions in side]
            return place
        if syntax and kind == "subscript_expression":
            base = self.value(inner, scope)
            if isinstance(base, Struct):
                return self.call_operator("operator[]", base, [self.place(syntax.get("indices"), scope)])
            return self._dereferenced(self.combine("+", base, self.number(syntax.get("indices"), scope)), syntax)
        if syntax and kind == "pointer_expression" and operator_of(syntax) == "*":
            return self._dereferenced(self.value(inner, scope), syntax)
        if syntax and kind == "field_expression":
            return self._member(self.receiver(syntax, scope), syntax.name)
        if syntax and kind == "call_expression" and syntax.text.startswith(("reinterpret_cast", "static_cast")):
            return self._cast_place(syntax, scope)
        if syntax and kind == "call_expression":
            return self.call(syntax, scope)
        value = self.value(syntax, scope)
        if syntax and kind in ("assignment_expression", "update_expression") and not syntax.text.endswith(("++", "--")):
            changed = syntax.get("left") or inner
            if changed and changed.kind == "identifier":
                return self.place(changed, scope)
        return self.temporary(value)

    def _dereferenced(self, pointer: Value, site: Syntax) -> Place:
        target = each.target if isinstance(each := first(pointer), Pointer) else None
        if not self.launch and isinstance(target, Buffer) and target.size is not None:
            self.effect("managed", target.name, site)
        return self.pointee(pointer)

    def receiver(self, syntax: Syntax, scope: Scope) -> Place:
        """The object of `a.b` or `a->b`."""
        inner = syntax.get("argument")
        return self.pointee(self.value(inner, scope)) if operator_of(syntax) == "->" else self.place(inner, scope)

    def variable(self, syntax: Syntax, scope: Scope) -> Cell:
        name = syntax.name
        if not syntax.text.startswith("::") and isinstance(found := scope.find(name), Cell):
            return found
        if scope.this and name in self.declared.fields(scope.this.type.name):
            return self.field(scope.this, name)
        if name in self.declared.globals or name in self.source.sizes:
            key, *others = meant(self.declared.namesakes.get(name) or {name: ""}, syntax, self.within)
            if others:
                return self.cell("", CType(), Symbol(why=f"it is not clear which {syntax.text} is meant"))
            return self.global_cell(key)
        value: Value = CONSTANTS.get(name)
        if name in (listed := self.declared.enumerators):
            last, past = listed.get("::".join([*syntax.qualifiers[-1:], name]), listed[name])
            value = terms.apply("+", self.number(last, Scope()) if last else 0, past)
        elif name in self.declared.routines:
            value = Callee(syntax, scope)
        elif _FAILURE.fullmatch(name):
            value = 999
        elif value is None:
            value = self._names.setdefault(
                name, Symbol("unknown" if name.startswith("FLAGS_") else "name", syntax.text)
            )
        return self.cell("", CType(), value)

    def global_cell(self, key: str) -> Cell:
        if key in self.globals:
            return self.globals[key]
        name = key.split()[0]
        if name in self.source.sizes:
            size = self.source.sizes[name]
            c_type = CType("int" if size < 1 << 31 else "long", const=True)
            return self.globals.setdefault(name, Cell(name, c_type, Symbol("size", name, size)))
        variable, before = self.declared.globals[key], (self.guards, self.clock, self.launch, self.within)
        self.guards, self.clock, self.launch, self.within = (), -1, None, variable.namespace
        cell = self.globals[key] = Cell(name, CType())
        cell.type = self.type_of(variable.declaration, variable.declarator, Scope())
        value = self.initial(variable.declarator, cell.type, name, Scope())
        if value is None and variable.initial:
            value = self.convert(self.value(variable.initial, Scope()), cell.type, name)
        cell.value = self.named(self.fresh(cell, zeroed=True) if value is None else value, cell, True)
        if cell.type.form == "reference" and variable.initial and isinstance(cell.value, Number | Struct):
            cell.type = cell.type.variable()
            for alias in (Pointer(cell, cell.type), self.address(variable.initial, Scope())):
                self.forget(alias, f"{name} is a reference", lasting=True)
        is_constant = cell.type.const or "constexpr" in variable.specifiers
        writer = self.declared.written.get(name)
        is_private = variable.specifiers & {"static", "__device__", "__constant__"} and not writer
        if "extern" in variable.specifiers or not (is_constant or self.knows_callers or is_private):
            why = f"{writer.name}() sets this global" if writer else "another file may set this global"
            likely, cell.value = terms.estimate(cell.value), self.fresh(cell, why=why)
            if isinstance(cell.value, Symbol):
                cell.value.value = likely
        ended = self.clock
        self.guards, self.clock, self.launch, self.within = before
        self.clock = max(self.clock, ended)
        return cell

    def pointee(self, pointer: Value) -> Place:
        place: Place = []
        for each, conditions in alternatives(pointer):
            each = decayed(each)
            if not isinstance(each, Pointer):
                continue
            target, index = each.target, each.offset
            held = target.type if isinstance(target, Cell) else target.element
            is_punned = held.is_number and each.element.is_number and held.dtype != each.element.dtype
            if is_punned and not (self.launch or isinstance(target, Buffer)):
                self.forget(Pointer(target, CType()), f"it is also used as {each.element}", lasting=True)
            if isinstance(target, Buffer) and not self.launch:
                like = Cell(target.name, CType())
                target.on_host = target.on_host or self.array(like, each.element, None)
                target, index = target.on_host, terms.apply("/", index, self.size_of(each.element))
            if isinstance(target, Array):
                place += [(cell, (*conditions, *more)) for cell, more in self._elements(target, index)]
            else:
                place.append((target if isinstance(target, Cell) else each, conditions))
        return place or self.temporary(terms.unknown(pointer, real=bool(self.launch)))

    def _elements(self, array: Array, index: Number) -> list[tuple[Cell, tuple[Number, ...]]]:
        length = array.length.value
        is_kernels_own = self.launch and array.rest.born > self.launch.visit.ended and not array.cells
        if is_kernels_own and not (isinstance(index, int) and isinstance(length, int) and length <= 8):
            self.load(array.rest)  # other threads write it too, so no element is told from another
            return [(array.rest, (terms.truth(terms.unknown(index)),))]
        if self.given.devices and not self.launch:
            if index is WORLD_RANK and (own := self.own_element(array)):
                return [(own, ())]
            if OWN in array.cells:
                self.effect("across", array.name, self.visit.syntax)
                return [(self.element(array, index) if isinstance(index, int) and index >= 0 else array.rest, ())]
        if isinstance(index, int):
            return [(self.element(array, index), ())]
        is_short = isinstance(length, int) and 0 < length <= MAX_LISTED
        indices = range(length) if isinstance(length, int) and is_short else sorted(array.cells)
        listed: list[tuple[Cell, tuple[Number, ...]]]
        listed = [(self.element(array, i), (terms.apply("==", index, i),)) for i in indices]
        return listed if is_short else [*listed, (array.rest, (terms.truth(terms.unknown(index)),))]

    def _member(self, owners: Place, name: str) -> Place:
        place: Place = []
        for owner, conditions in owners:
            if isinstance(owner, Pointer):  # a lane of a vector, or a field of a struct, in device memory
                lane = CType(f"{owner.element.dtype}_t") if owner.element.dtype and name in tuple("xyzw") else CType()
                offset = terms.apply("*", "xyzw".find(name), self.size_of(lane)) if lane.name else terms.unknown()
                place.append((Pointer(owner.target, lane, terms.apply("+", owner.offset, offset)), conditions))
                continue
            for each, more in alternatives(self.load(owner)):
                if isinstance(each, Struct):
                    key = self.declared.static_field(each.type.name, name)
                    place.append((self.global_cell(key) if key else self.field(each, name), (*conditions, *more)))
                else:
                    is_real = owner.type.is_real if owner.type.dtype else bool(self.launch)
                    place.append((self.cell("", CType(), terms.unknown(each, real=is_real)), conditions))
        return place

    def _cast_place(self, syntax: Syntax, scope: Scope) -> Place:
        """`reinterpret_cast<float4&>(x[i])` names memory too."""
        callee, arguments = syntax.get("function"), syntax.get("arguments")
        wanted = self.template_arguments(callee.get("arguments") if callee else None, scope)
        if not (arguments and arguments.children and wanted and isinstance(wanted[0], CType)):
            return self.temporary(terms.unknown())
        if wanted[0].form != "reference":
            return self.temporary(self.value(syntax, scope))
        return self.pointee(
            self.convert(self.address(arguments.children[0], scope), wanted[0].element.wrapped("pointer"))
        )

    def address(self, syntax: Syntax | None, scope: Scope) -> Value:
        if syntax and syntax.kind == "subscript_expression":
            base = self.value(syntax.get("argument"), scope)
            if not isinstance(base, Struct):
                return self.combine("+", base, self.number(syntax.get("indices"), scope))
        result: Value = None
        for target, conditions in reversed(self.place(syntax, scope)):
            if isinstance(target, Cell) and (target.type.form == "array" or isinstance(target.value, Callee)):
                pointer = decayed(self.load(target))
            else:
                pointer = Pointer(target, target.type) if isinstance(target, Cell) else target
            result = choose(terms.fold("&&", conditions, 1), pointer, result)
        return result

    def referred(self, place: Place) -> Cell | None:
        """The one cell that a reference binds to. Any other memory may then be used in any way."""
        if len(place) == 1 and isinstance(only := place[0][0], Cell):
            return only
        for target, _ in place:
            if self.launch and isinstance(target, Pointer):
                self.escape(self.launch, target)
            elif not self.launch and isinstance(target, Cell) and target.name and target.type.is_number:
                self.forget(Pointer(target, target.type), "a reference may change it", lasting=True)
        return None

    def read(self, place: Place) -> Value:
        result: Value = None
        for target, conditions in reversed(place):
            if isinstance(target, Cell):
                value = self.load(target)
            else:
                assert self.launch
                value = Symbol("data", real=target.element.is_real or not target.element.dtype)
                self.access(self.launch, target, self.size_of(target.element), *conditions, writes=False, value=value)
            result = choose(terms.fold("&&", conditions, 1), value, result)
        return result

    def write(self, place: Place, value: Value, *, naming: bool = True) -> Value:
        """Returns a number as the variable holds it."""
        result = value
        for target, conditions in place:
            with self.under(*conditions):
                if isinstance(target, Cell):
                    converted = self.convert(value, target.type, target.name)
                    self.store(target, self.named(converted, target) if naming else converted)
                    result = converted if isinstance(converted, Number) else value
                elif self.launch:
                    stored = value if isinstance(value, Number) else terms.unknown(real=False)
                    self.access(self.launch, target, self.size_of(target.element), writes=True, value=stored)
        return result


def operator_of(syntax: Syntax) -> str:
    operator = syntax.get("operator")
    return _WORDS.get(operator.kind, operator.kind) if operator else ""
