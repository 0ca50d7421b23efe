"""The value of an expression, and the place that it names."""

import re
from abc import abstractmethod

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import BRACES, Conversions, as_number, decayed
from cuco_ray.frontends.cuda.interpreter.declarations import Declarations, meant
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANK, Given
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol
from cuco_ray.frontends.cuda.interpreter.values import (
    OWN,
    Array,
    Buffer,
    Callee,
    Cell,
    Choice,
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

_NAMES = ("identifier", "type_identifier", "qualified_identifier", "template_function")
_CONSTANTS = {"true": 1, "false": 0, "null": 0, "nullptr": 0, "NULL": 0, "warpSize": 32, "cudaSuccess": 0}
_CONSTANTS |= dict.fromkeys(("ncclSuccess", "MPI_SUCCESS", "CUBLAS_STATUS_SUCCESS"), 0)
_FAILURE = re.compile(r"cudaError\w+|nccl(\w+Error|Invalid\w+|InProgress)")  # no call is taken to fail
_SIGN_MATTERS = ("<", "<=", ">", ">=", "/", "%", ">>")
_WORDS = {"and": "&&", "or": "||", "not": "!"}


class Expressions(Conversions):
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

    def value(self, syntax: Syntax | None, scope: Scope) -> Value:
        if syntax is None:
            return terms.unknown()
        match syntax.kind:
            case "number_literal":
                return terms.literal(syntax.text)
            case "true" | "false" | "null" | "nullptr":
                return _CONSTANTS[syntax.kind]
            case "this":
                return Pointer(self.cell("", scope.this.type, scope.this), scope.this.type) if scope.this else None
            case "binary_expression":
                return self._binary(syntax, scope)
            case "assignment_expression" | "update_expression":
                return self._assign(syntax, scope)
            case "call_expression":
                return self._result(self.call(syntax, scope))
            case "lambda_expression":
                return self._lambda(syntax, scope)
            case "parenthesized_expression" | "comma_expression" | "subscript_argument_list" if syntax.children:
                return [self.value(child, scope) for child in syntax.children][-1]
            case "unary_expression":
                operator, operand = _operator(syntax), self.number(syntax.get("argument"), scope)
                if operator == "!":
                    return terms.apply("!", terms.truth(operand))
                return self.combine("^", operand, -1) if operator == "~" else self.combine(operator, 0, operand)
            case "conditional_expression":
                condition = self.decided(self.number(syntax.get("condition"), scope))
                sides = []
                for part, holds in (("consequence", condition), ("alternative", terms.apply("!", condition))):
                    with self.under(holds):
                        sides.append(decayed(self.value(syntax.get(part), scope)) if holds != 0 else None)
                return choose(condition, *sides)
            case "cast_expression" | "compound_literal_expression":
                return self.convert(self.value(syntax.get("value"), scope), self.type_named(syntax.get("type"), scope))
            case "initializer_list":
                braced = self.array(self.cell(BRACES, CType()), CType(), len(syntax.children))
                for index, child in enumerate(syntax.children):
                    field = child.get("designator")
                    name = field.text.lstrip(". ") if field else str(index)
                    braced.places.append(self.place(child.get("value") if field else child, scope))
                    braced.cells[index] = self.cell(name, CType(), self.read(braced.places[-1]))
                return braced
            case "sizeof_expression":
                return self._size(syntax.get("type") or syntax.get("value"), scope)
            case "new_expression":
                return self._new(syntax, scope)
            case "pointer_expression" if _operator(syntax) == "&":
                return self._address(syntax.get("argument"), scope)
            case "pointer_expression" | "subscript_expression" | "field_expression":
                return self.read(self.place(syntax, scope))
            case kind if kind in _NAMES:
                return self.read(self.place(syntax, scope))
            case "gnu_asm_expression":
                return self._assembly(syntax, scope)
        if not (self.launch or "string" in syntax.kind or syntax.kind == "char_literal"):
            self.skip(syntax, scope)
        return terms.unknown()

    def skip(self, syntax: Syntax, scope: Scope) -> None:
        why = f"the code at {self.source.place(syntax)} may set it"
        self.pass_over(syntax.whole, scope, why)

    def _lambda(self, syntax: Syntax, scope: Scope) -> Callee:
        captures = syntax.get("captures")
        for each in captures.children if captures else ():
            if (name := each.get("left")) and (given := each.get("right")):
                place, scope = self.place(given, scope), scope.inner()
                referred = self.referred(place) if each.text.startswith("&") else None
                scope.names[name.text] = referred or self.cell(name.text, CType(), self.read(place))
        return Callee(syntax, scope, len(self.touches))

    def place(self, syntax: Syntax | None, scope: Scope) -> Place:
        kind, inner = (syntax.kind, syntax.get("argument")) if syntax else ("", None)
        if syntax and kind in _NAMES:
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
        if syntax and kind == "pointer_expression" and _operator(syntax) == "*":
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

    def _result(self, place: Place) -> Value:
        """A function that returns nothing leaves its temporary empty."""
        is_void = not place or (isinstance(cell := place[0][0], Cell) and cell.value is None and not cell.name)
        return None if is_void else self.read(place)

    def _dereferenced(self, pointer: Value, site: Syntax) -> Place:
        target = each.target if isinstance(each := first(pointer), Pointer) else None
        if not self.launch and isinstance(target, Buffer) and target.size is not None:
            self.effect("managed", target.name, site)
        return self.pointee(pointer)

    def receiver(self, syntax: Syntax, scope: Scope) -> Place:
        """The object of `a.b` or `a->b`."""
        inner = syntax.get("argument")
        return self.pointee(self.value(inner, scope)) if _operator(syntax) == "->" else self.place(inner, scope)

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
        value: Value = _CONSTANTS.get(name)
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
            for alias in (Pointer(cell, cell.type), self._address(variable.initial, Scope())):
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
            self.convert(self._address(arguments.children[0], scope), wanted[0].element.wrapped("pointer"))
        )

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

    def build_from(self, c_type: CType, name: str, places: list[Place], *, braces: bool = False) -> Value:
        given = {str(i): self.read(place) for i, place in enumerate(places)}
        return self.build(c_type, name, given, places, braces=braces)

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

    def _assign(self, syntax: Syntax, scope: Scope) -> Value:
        operator, right = _operator(syntax), syntax.get("right")
        value = self.value(right, scope) if right else 1
        found = re.match(r"(\w+) ?\( ?\* ?(\w+)", syntax.text)
        if found and (found[1] == "void" or self.is_type(found[1], scope)):
            scope.names[found[2]] = self.cell(found[2], CType(), value)  # `void (*f)() = g` parses as an assignment
            return value
        place = self.place(syntax.get("left") or syntax.get("argument"), scope)
        held = first(place[0][0].value) if place and isinstance(place[0][0], Cell) else None
        if isinstance(held, Struct) and not self.launch:
            return self._assign_object(operator, place, held, value)
        if operator == "=":
            return self.write(place, value)
        old = self.read(place)
        new = self.write(place, self.combine(operator[:-1], old, value), naming=False)
        return old if syntax.text.endswith(("++", "--")) and not right else new

    def _assign_object(self, operator: str, place: Place, old: Struct, value: Value) -> Value:
        is_copy = operator == "=" and isinstance(first(value), Struct | Array)
        if operator != "=" or (not is_copy and "operator=" in self.declared.routines):
            return self._result(self.call_operator(f"operator{operator}", old, [self.temporary(value)]))
        self.write(place, value)
        if len(place) == 1 and isinstance(new := first(self.read(place)), Struct) and new is not old:
            is_this = isinstance(target := place[0][0], Cell) and not target.name
            for name in list(self.declared.fields(old.type.name) if is_this else old.fields):
                cell = self.field(old, name)  # pointers to it stay good
                self.store(cell, self.load(self.field(new, name)))
                new.fields[name] = cell
        return value

    def _binary(self, syntax: Syntax, scope: Scope) -> Value:
        chain = [syntax]  # a long sum leans to the left, too deeply for recursion
        while (left := chain[-1].get("left")) and left.kind == "binary_expression":
            chain.append(left)
        result = self.value(left, scope)
        for link in reversed(chain):
            operator, right = _operator(link), link.get("right")
            if operator in ("&&", "||"):
                result = self.decided(as_number(result))
                if result != int(operator == "||"):
                    with self.under(result if operator == "&&" else terms.apply("!", result)):
                        result = terms.apply(operator, result, terms.truth(self.number(right, scope)))
            elif operator == ">>" and not self.launch and right and self._is_input_stream(left, syntax, scope):
                self.forget(self._address(right, scope), "it is read at run time")
            else:
                other = self.value(right, scope)
                if operator == "<<" and isinstance(first(result), Struct) and not self.launch:
                    self.forget(result, "operator<< sets it")
                if operator in _SIGN_MATTERS and self._wraps(link, scope, result, other):
                    result = Symbol(why=f"a negative number is taken as unsigned at {self.source.place(link)}")
                else:
                    result = self.combine(operator, result, other)
        return result

    def _wraps(self, syntax: Syntax, scope: Scope, *operands: Value) -> bool:
        """Numbers have no types here, so any unsigned variable or literal in the expression counts."""
        if self.launch or not any(isinstance(each, int) and each < 0 for each in operands):
            return False
        cells = (found for word in re.findall(r"\w+", syntax.text) if isinstance(found := scope.find(word), Cell))
        return bool(re.search(r"(?i)\b\d\w*u", syntax.text)) or any(c.type.dtype in ("uint32", "uint64") for c in cells)

    def _is_input_stream(self, syntax: Syntax | None, whole: Syntax, scope: Scope) -> bool:
        if whole.parent and whole.parent.kind == "expression_statement":  # no shift is done for nothing
            return True
        found = scope.find(syntax.name) if syntax else None
        name = found.type.name if isinstance(found, Cell) else syntax.text if syntax else ""
        return "stream" in name or name.endswith("cin")

    def combine(self, operator: str, a: Value, b: Value) -> Value:
        a, b = decayed(a), decayed(b)
        if isinstance(a, Number) and isinstance(b, Number):
            self.note_arithmetic(a, b)
            return terms.apply(operator, a, b)
        if operator in ("==", "!=") and 0 in (a, b):
            return terms.apply(operator, as_number(a), as_number(b))
        if isinstance(a, Choice):
            return choose(a.condition, self.combine(operator, a.a, b), self.combine(operator, a.b, b))
        if operator == "+" and isinstance(a, Number) and isinstance(b, Pointer | Choice):
            return self.combine("+", b, a)
        if isinstance(a, Pointer):
            unit = self.size_of(a.element) if isinstance(a.target, Buffer) else 1
            if operator in ("+", "-") and isinstance(b, Number):
                return Pointer(a.target, a.element, terms.apply(operator, a.offset, terms.apply("*", b, unit)))
            if isinstance(b, Pointer) and a.target is b.target:
                result = terms.apply(operator, a.offset, b.offset)
                return terms.apply("/", result, unit) if operator == "-" else result
            if isinstance(b, Pointer) and operator in ("==", "!="):
                return int(operator == "!=")
        if self.launch and isinstance(first(a), Struct):
            self.launch.computes = True
        return terms.unknown(a, b)

    def _address(self, syntax: Syntax | None, scope: Scope) -> Value:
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

    def _size(self, syntax: Syntax | None, scope: Scope) -> Number:
        while syntax and syntax.kind == "parenthesized_expression" and syntax.children:
            syntax = syntax.children[0]
        if syntax is None or syntax.kind == "type_descriptor" or self.is_type(syntax.name, scope):
            return self.size_of(self.type_named(syntax, scope))
        before, self.launch = self.launch, self.launch or self.effect("constant", "", syntax)  # to see device memory
        (target, _), *_ = self.place(syntax, scope)
        self.launch = before
        if isinstance(target, Cell) and isinstance(target.value, Array) and target.type.form == "array":
            return terms.apply("*", as_number(target.value.length.value), self.size_of(target.type.element))
        return self.size_of(target.type if isinstance(target, Cell) else target.element)

    def _new(self, syntax: Syntax, scope: Scope) -> Value:
        c_type, counted, listed = (
            self.type_named(syntax.get("type"), scope),
            syntax.get("declarator"),
            syntax.get("arguments"),
        )
        if counted:
            return decayed(self.array(self.cell("", c_type), c_type, self.number(counted.get("length"), scope)))
        return self.on_heap(c_type, [self.place(child, scope) for child in (listed.children if listed else ())])

    def on_heap(self, c_type: CType, places: list[Place]) -> Pointer:
        return Pointer(self.cell("", c_type, self.build_from(c_type, "", places)), c_type)

    def _assembly(self, syntax: Syntax, scope: Scope) -> Value:
        operands = [part for part in syntax.descendants() if part.kind.startswith("gnu_asm") and part.get("value")]
        values = [self.value(operand.get("value"), scope) for operand in operands if "input" in operand.kind]
        for operand in operands:
            if "output" in operand.kind:
                self.write(self.place(operand.get("value"), scope), terms.unknown(*values, real=False))
        if self.launch:
            self.launch.computes |= any(word in syntax.text for word in (".f32", ".f16", ".bf16"))
            for value in values:
                self.escape(self.launch, value)
            if re.search(r"\b(red|atom|reduce)\.|clock|timer|%smid", syntax.text):
                self.launch.arguments["atomic"] = 1
        return None


def _operator(syntax: Syntax) -> str:
    operator = syntax.get("operator")
    return _WORDS.get(operator.kind, operator.kind) if operator else ""
