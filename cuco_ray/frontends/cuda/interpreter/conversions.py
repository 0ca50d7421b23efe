"""Reading types, and making and converting values of them."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.declarations import RECORDS, Variable
from cuco_ray.frontends.cuda.interpreter.state import State
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import (
    HANDLES,
    Array,
    Buffer,
    Cell,
    Choice,
    CType,
    Handle,
    Place,
    Pointer,
    Scope,
    Struct,
    Value,
    choose,
    first,
)
from cuco_ray.frontends.cuda.preprocessor import SMALLEST_SIZE
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.model import dtypes

BRACES = "{}"  # the name of an Array that is a braced list, and has no type yet

DEVICE_VECTOR = "device_vector"  # Thrust's

THREADS = ("thread", "jthread")

_OWNERS = ("unique_ptr", "shared_ptr", DEVICE_VECTOR)  # each is taken for a pointer
_DIM3 = ("x", "y", "z")


class Conversions(State):
    @abstractmethod
    def value(self, syntax: Syntax | None, scope: Scope) -> Value: ...

    @abstractmethod
    def construct(self, made: Struct, places: list[Place]) -> bool:
        """Whether it has a constructor that takes them."""

    @abstractmethod
    def start_thread(self, places: list[Place]) -> Value: ...

    @abstractmethod
    def referred(self, place: Place) -> Cell | None: ...

    def number(self, syntax: Syntax | None, scope: Scope) -> Number:
        return as_number(self.value(syntax, scope))

    def constant(self, syntax: Syntax, scope: Scope) -> Number:
        value = self.number(syntax, scope)
        if isinstance(value, Term):
            self.effect("constant", "", syntax, value=value)
        return value

    def type_named(self, syntax: Syntax | None, scope: Scope, depth: int = 0) -> CType:
        if syntax is None or depth > 16 or syntax.kind in ("placeholder_type_specifier", "decltype"):
            return CType()
        if syntax.kind == "type_descriptor":
            return self.type_of(syntax, syntax.get("declarator"), scope, depth)
        if syntax.kind == "dependent_type":
            return self.type_named(syntax.children[0], scope, depth + 1)
        name = syntax.name or ("" if syntax.kind in RECORDS else syntax.text)
        if isinstance(found := scope.find(name), CType):
            return found
        if name in self.declared.aliases and name not in self.declared.records and name not in HANDLES:
            alias = self.declared.aliases[name]
            return self.type_of(alias.declaration, alias.declarator, Scope(), depth + 1)
        listed = next(filter(None, (part.get("arguments") for part in syntax.inward())), None)
        arguments = self.template_arguments(listed, scope)
        if name in ("vector", "array") and arguments and isinstance(element := arguments[0], CType):
            length = arguments[-1] if name == "array" and not isinstance(arguments[-1], CType) else None
            return element.wrapped("vector", length)
        if name in _OWNERS and name not in self.declared.records and isinstance(element := (*arguments, 0)[0], CType):
            return replace((element.element if element.form == "array" else element).wrapped("pointer"), name=name)
        return CType(self.declared.qualified.get(name, name), arguments=arguments)

    def template_arguments(self, listed: Syntax | None, scope: Scope) -> tuple[CType | Number, ...]:
        def argument(syntax: Syntax) -> CType | Number:
            if syntax.kind != "type_descriptor":
                return self.constant(syntax, scope)
            inner = syntax.children[0]
            return (
                self.constant(inner, scope) if self.is_variable(inner.text, scope) else self.type_named(syntax, scope)
            )

        return tuple(map(argument, listed.children)) if listed else ()

    def is_variable(self, name: str, scope: Scope) -> bool:
        found = scope.find(name)
        known = (self.declared.globals, self.declared.enumerators, self.source.sizes)
        return isinstance(found, Cell) if found else any(name in names for names in known)

    def is_type(self, name: str, scope: Scope) -> bool:
        known = name in self.declared.aliases or name in self.declared.qualified or name in ("dim3", *HANDLES)
        return not self.is_variable(name, scope) and (known or bool(scope.find(name) or CType(name).dtype))

    def type_of(self, declaration: Syntax, declarator: Syntax | None, scope: Scope, depth: int = 0) -> CType:
        c_type = self.type_named(declaration.get("type"), scope, depth)
        if any(
            child.kind == "type_qualifier" and child.text in ("const", "constexpr") for child in declaration.children
        ):
            c_type = replace(c_type, const=True)
        for part in declarator.inward() if declarator else ():
            if "pointer_declarator" in part.kind:
                c_type = c_type.wrapped("pointer")
            elif "reference_declarator" in part.kind:
                c_type = c_type.wrapped("reference")
            elif "array_declarator" in part.kind:
                size = part.get("size")
                c_type = c_type.wrapped("array", self.constant(size, scope) if size else None)
        return c_type

    def size_of(self, c_type: CType) -> Number:
        if c_type.form == "pointer" or c_type.name in HANDLES:
            return 8
        if c_type.form == "array" and c_type.length is not None:
            return terms.apply("*", c_type.length, self.size_of(c_type.element))
        if c_type.dtype or c_type.name == "void":
            return dtypes.ITEM_SIZES[c_type.dtype or "uint8"] * c_type.lanes
        if self.declared.is_union(c_type.name):
            return terms.unknown()
        scope, total, widest = self.scope_of(c_type), 0, 1
        for variable in self.declared.fields(c_type.name).values():
            part = self.type_of(variable.declaration, variable.declarator, scope)
            size, unit = self.size_of(part), self.size_of(part.element if part.form == "array" else part)
            if not isinstance(size, int) or not isinstance(unit, int):
                return terms.unknown()
            total, widest = -(-total // min(unit, 8)) * min(unit, 8) + size, max(widest, min(unit, 8))
        return -(-total // widest) * widest or terms.unknown()

    def scope_of(self, c_type: CType) -> Scope:
        """With the arguments of a class template."""
        record, scope = self.declared.record(c_type.name), Scope()
        for parameter, argument in zip(record.template if record else (), c_type.arguments, strict=False):
            name = template_name(parameter)
            scope.names[name] = argument if isinstance(argument, CType) else self.cell(name, CType("int"), argument)
        return scope

    def field(self, owner: Struct, name: str) -> Cell:
        if name not in owner.fields:
            variable: Variable | None = self.declared.fields(owner.type.name).get(name)
            scope = replace(self.scope_of(owner.type), this=owner)
            c_type = self.type_of(variable.declaration, variable.declarator, scope) if variable else CType()
            c_type = c_type.element if c_type.form == "reference" else c_type
            cell = owner.fields[name] = Cell(name, c_type, None, owner.born, owner.guards)
            is_union = self.declared.is_union(owner.type.name)
            if not self.launch and (is_union or (variable and variable.declaration.child("bitfield_clause"))):
                cell.lost = "it shares its bytes with other fields"
            elif owner.copy_of:
                cell.value = self._copy(self.earlier(self.field(owner.copy_of, name), owner.copied_at), cell)
            elif owner.type.name == "dim3":
                cell.type, cell.value = CType("unsigned"), 1
            elif variable and variable.initial and not owner.is_foreign:
                cell.value = self.named(self.convert(self.value(variable.initial, scope), c_type, name), cell, True)
            elif owner.zeroed:
                cell.value = self.fresh(cell, zeroed=True)
        return owner.fields[name]

    def named(self, value: Value, cell: Cell, always: bool = False) -> Value:
        """A large constant or an unknown takes the name of the first variable that holds it."""
        if self.launch or not (self.is_naming or always) or not cell.name:
            return value
        if isinstance(value, Pointer) and isinstance(array := value.target, Array) and not array.name:
            array.name = array.rest.name = cell.name
        if isinstance(value, int) and value >= SMALLEST_SIZE and (cell.type.dtype or "int64")[-2:] in ("32", "64"):
            return self.sizes.setdefault((cell.name, value), Symbol("size", cell.name, value))
        leaves = (part for part in terms.parts(value, conditions=False) if isinstance(part, Symbol))
        if nameless := [leaf for leaf in leaves if leaf.kind == "unknown" and not leaf.name]:
            why = next((leaf.why for leaf in nameless if leaf.why), "")
            return Symbol(
                "unknown", cell.name, terms.estimate(value), real=terms.is_real(value), sources=[value], why=why
            )
        return value

    def convert(self, value: Value, c_type: CType, name: str = "") -> Value:
        """As when a variable of that type is given the value. Structs and vectors are copied."""
        c_type = c_type.element if c_type.form == "reference" else c_type
        if isinstance(value, Choice):
            return choose(value.condition, self.convert(value.a, c_type, name), self.convert(value.b, c_type, name))
        if isinstance(value, Array) and value.name == BRACES:
            given = {cell.name: cell.value for cell in value.cells.values()}
            return self.build(c_type, name, given, value.places, braces=True)
        if kind := HANDLES.get(c_type.name):
            is_default = kind == "stream" and (value == 0 or (isinstance(value, Symbol) and value.kind == "name"))
            return value if isinstance(value, Handle) else Handle(kind, name, self.clock, is_default)
        if c_type.name == DEVICE_VECTOR and isinstance(value, Array | Number):
            length = as_number(self.load(value.length)) if isinstance(value, Array) else value
            return Pointer(
                Buffer(name, c_type.element, terms.apply("*", length, self.size_of(c_type.element))), c_type.element
            )
        if c_type.form == "pointer" or (c_type.form == "array" and not isinstance(value, Array)):
            return self._as_pointer(self.as_address(value), c_type.element)
        if isinstance(value, Struct) and self.is_struct(value.type) and (self.launch or not c_type.is_number):
            copy = Struct(value.type, self.clock, self.guards, copy_of=value, copied_at=len(self.touches))
            declared = self.declared.fields(value.type.name)
            for key, cell in list(value.fields.items()):
                inner = self._copy(self.load(cell), cell)
                is_shared = key in declared and declared[key].is_reference
                copy.fields[key] = cell if is_shared else self.cell(key, cell.type, inner)
            own = value.type.name.rpartition("::")[2]
            for routine in () if self.launch else self.declared.routines.get(own, ()):  # its copy constructor
                if re.search(rf"\( ?const {own} ?&[^,]*$", routine.signature.text):
                    self.pass_over(routine.code, Scope(this=copy), f"the copy constructor of {own} sets it")
            return copy
        if self.is_struct(c_type) and value is not None:
            return self.build(c_type, name, {"0": value}, braces=False)
        if isinstance(value, Array) and c_type.form == "vector":
            return self._copied(value)
        return self._as_number(value, c_type) if c_type.is_number and value is not None else value

    def _copy(self, value: Value, like: Cell) -> Value:
        return self._copied(value) if isinstance(value, Array) else self.convert(value, like.type, like.name)

    def as_address(self, value: Value) -> Value:
        """An array decays. An object that holds one pointer is taken to convert to it."""
        if isinstance(value, Struct) and (record := self.declared.record(value.type.name)):
            held = [cell for cell in value.fields.values() if cell.type.form == "pointer"]
            text = record.syntax.whole
            if len(held) == 1 and re.search(r"\boperator\s[\w\s]+\*", text):
                return self.load(held[0])
        return decayed(value)

    def _as_pointer(self, value: Value, element: CType) -> Value:
        if not isinstance(value, Pointer) or not (element.name or element.inner):
            return value
        target = value.target
        untyped = ("", "void", "char") if element.is_real else ("", "void")
        if isinstance(target, Buffer) and target.element.name in untyped and not target.element.inner:
            target.element = element
        if isinstance(target, Array) and target.element.name == "void" and element.name != "void":  # from malloc
            target.element = target.rest.type = element
            target.length.value = terms.apply("/", as_number(target.length.value), self.size_of(element))
            if self.is_struct(element):
                return Pointer(self.element(target, 0), element) if target.length.value == 1 else value
        return Pointer(target, element, value.offset)

    def _as_number(self, value: Value, c_type: CType) -> Number:
        if c_type.dtype == "bool":
            return terms.truth(as_number(value))
        if self.launch and not isinstance(value, Number):
            self.escape(self.launch, value)
        number = value if isinstance(value, Number) else terms.unknown()
        if c_type.is_real != terms.is_real(number):
            self.note_arithmetic(number)
            number = terms.apply("float" if c_type.is_real else "int", number)
        if isinstance(number, float) and c_type.dtype == "float32":
            return terms.single(number)
        if isinstance(number, int) and c_type.dtype:
            low, high = dtypes.limits(c_type.dtype)
            return int((number - low) % (high - low + 1) + low)
        if not self.launch and (likely := terms.estimate(number)) and c_type.dtype and not c_type.is_real:
            low, high = dtypes.limits(c_type.dtype)
            if likely > high:
                return Symbol(sources=[number], why=f"it is too large for {c_type}")
        return number

    def note_arithmetic(self, *operands: Value) -> None:
        if self.launch and any(isinstance(operand, Term) and operand.real for operand in operands):
            self.launch.computes = True

    def _copied(self, array: Array) -> Array:
        copy = self.array(self.cell(array.name, CType()), array.element, as_number(self.load(array.length)))
        copy.rest.value = array.rest.value
        for index, cell in list(array.cells.items()):
            copy.cells[index] = self.cell(cell.name, cell.type, self.convert(self.load(cell), cell.type))
        return copy

    def build(
        self, c_type: CType, name: str, given: dict[str, Value], places: Sequence[Place] = (), *, braces: bool
    ) -> Value:
        """`given` has each argument under its position or the field that it names. References bind to `places`."""
        values, like = list(given.values()), self.cell(name, c_type)
        places = list(places or map(self.temporary, values))
        if c_type.name in THREADS and not self.is_struct(c_type):
            return self.start_thread(places)
        if c_type.form == "vector" and not braces and values:
            if not isinstance(values[0], Number):
                return self.convert(values[0], c_type, name) if len(values) == 1 else self.fresh(like)
            fill = self.convert(values[1] if values[1:] else 0, c_type.element) if c_type.element.is_number else None
            return self.array(like, c_type.element, values[0], fill)
        if c_type.form in ("array", "vector") or (not c_type.name and not c_type.inner and len(values) > 1):
            length = len(values) if c_type.length is None else c_type.length
            array = self.array(like, c_type.element, length, 0 if c_type.element.is_number else None)
            for index, value in enumerate(values):
                cell = self.element(array, index)
                cell.value = self.named(self.convert(value, cell.type, cell.name), cell)
            return array
        if self.is_struct(c_type):
            if len(values) == 1 and isinstance(only := first(values[0]), Struct) and only.type.name == c_type.name:
                return self.convert(values[0], c_type, name)
            made = Struct(c_type, self.clock, self.guards, zeroed=True)
            if not self.construct(made, places):
                declared = self.declared.fields(c_type.name)
                order = _DIM3 if c_type.name == "dim3" else declared
                for (key, value), place, positional in zip(given.items(), places, order, strict=False):
                    key = positional if key.isdigit() else key
                    if key in declared and declared[key].is_reference and (referred := self.referred(place)):
                        made.fields[key] = referred
                        continue
                    cell = self.field(made, key)
                    value = self.convert(value, cell.type, cell.name)
                    cell.value = value if c_type.name == "dim3" else self.named(value, cell, True)
            return made
        if len(values) == 1 or (values and c_type.name == DEVICE_VECTOR and isinstance(values[0], Number)):
            return self.convert(values[0], c_type, name)
        return terms.unknown(*values, real=c_type.is_real) if values else self.fresh(like, zeroed=True)


def as_number(value: Value) -> Number:
    """A pointer or a handle counts as 1, which is all that a test of it needs."""
    if isinstance(value, Choice):
        return terms.select(value.condition, as_number(value.a), as_number(value.b))
    return value if isinstance(value, Number) else terms.unknown() if isinstance(value, Struct | None) else 1


def decayed(value: Value) -> Value:
    return Pointer(value, value.element) if isinstance(value, Array) else value


def template_name(parameter: Syntax) -> str:
    inner = parameter.get("declarator") or parameter.get("name") or parameter.child("type_identifier")
    return inner.name if inner else ""
