"""The value of an expression."""

import re

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import BRACES, as_number, decayed
from cuco_ray.frontends.cuda.interpreter.places import CONSTANTS, NAMES, Places, operator_of
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol
from cuco_ray.frontends.cuda.interpreter.values import (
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
    choose,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax

_SIGN_MATTERS = ("<", "<=", ">", ">=", "/", "%", ">>")


class Expressions(Places):
    def value(self, syntax: Syntax | None, scope: Scope) -> Value:
        if syntax is None:
            return terms.unknown()
        match syntax.kind:
            case "number_literal":
                return terms.literal(syntax.text)
            case "true" | "false" | "null" | "nullptr":
                return CONSTANTS[syntax.kind]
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
                operator, operand = operator_of(syntax), self.number(syntax.get("argument"), scope)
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
            case "pointer_expression" if operator_of(syntax) == "&":
                return self.address(syntax.get("argument"), scope)
            case "pointer_expression" | "subscript_expression" | "field_expression":
                return self.read(self.place(syntax, scope))
            case kind if kind in NAMES:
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

    def _result(self, place: Place) -> Value:
        """A function that returns nothing leaves its temporary empty."""
        is_void = not place or (isinstance(cell := place[0][0], Cell) and cell.value is None and not cell.name)
        return None if is_void else self.read(place)

    def build_from(self, c_type: CType, name: str, places: list[Place], *, braces: bool = False) -> Value:
        given = {str(i): self.read(place) for i, place in enumerate(places)}
        return self.build(c_type, name, given, places, braces=braces)

    def _assign(self, syntax: Syntax, scope: Scope) -> Value:
        operator, right = operator_of(syntax), syntax.get("right")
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
            operator, right = operator_of(link), link.get("right")
            if operator in ("&&", "||"):
                result = self.decided(as_number(result))
                if result != int(operator == "||"):
                    with self.under(result if operator == "&&" else terms.apply("!", result)):
                        result = terms.apply(operator, result, terms.truth(self.number(right, scope)))
            elif operator == ">>" and not self.launch and right and self._is_input_stream(left, syntax, scope):
                self.forget(self.address(right, scope), "it is read at run time")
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
