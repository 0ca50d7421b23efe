"""What a call's argument stands for, as far as names that are set once can tell: a size, a pointer or a word."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from cuco_ray.frontends.cuda.syntax import Assignment, Function, Program, Site, Syntax
from cuco_ray.model.size import Size

Path = tuple[Site, ...]  # from the outermost call to the one whose argument is read
Found = tuple[Syntax, Function, Path]  # an expression, the function that it stands in, and the calls that led there

_MAX_DEPTH = 40
_TYPE_SIZES = {"bf16": 2, "__nv_bfloat16": 2, "nv_bfloat16": 2, "half": 2, "__half": 2, "fp16": 2, "float": 4}
_CONVERSION = re.compile(r"\w+_cast|u?int\d*(_t)?|s?size_t|long|unsigned|float|double|_*half|__float2\w+")
_WORLD = re.compile(r"(?i)(n|num)?_?(ranks|gpus|devs|devices|pes|procs)|(world|tp|comm|mpi)?_?(size)?")


class Unknown(Exception):
    """The text of an expression that cannot be followed."""


@dataclass(frozen=True)
class Pointer:
    buffer: str  # a tensor's name, or that of the variable that holds the memory
    offset: Size


class Constants:
    """`dims` are the workload's. Without them, whatever is not set in the file counts as a dimension."""

    def __init__(
        self,
        program: Program,
        dims: Collection[str] | None,
        varying: Collection[str],
        divide: Callable[[Size, Size], Size],
    ) -> None:
        self._program, self._dims, self._varying, self._divide = program, dims, varying, divide

    def size(self, syntax: Syntax, path: Path) -> Size:
        return self._size((syntax, path[-1].function, path[:-1]), 0)

    def pointer(self, syntax: Syntax, path: Path) -> Pointer:
        return self._pointer((syntax, path[-1].function, path[:-1]), 0)

    def place(self, syntax: Syntax, path: Path) -> Pointer:
        """A pointer that cannot be followed, such as `layers[i].w`, counts as a buffer of its own."""
        try:
            return self.pointer(syntax, path)
        except Unknown:
            return Pointer(f"&{self._plain((syntax, path[-1].function, path[:-1]))[0].text}", Size.of(0))

    def word(self, syntax: Syntax, path: Path) -> str:
        """An enumerator or a literal, also behind `&`."""
        found = self._plain((syntax, path[-1].function, path[:-1]))
        if found[0].kind == "pointer_expression" and (inner := found[0].get("argument")):
            found = self._plain((inner, *found[1:]))
        return found[0].text

    def _plain(self, found: Found) -> Found:
        """Without brackets and conversions, and with each name replaced by its value."""
        for _ in range(_MAX_DEPTH):
            syntax, function, callers = found
            callee, arguments = syntax.get("function"), syntax.get("arguments")
            wraps = syntax.kind in ("parenthesized_expression", "initializer_list", "argument_list")
            if syntax.kind in ("cast_expression", "compound_literal_expression") and (value := syntax.get("value")):
                found = value, function, callers
            elif callee and arguments and _CONVERSION.fullmatch(callee.name or callee.text):
                found = arguments, function, callers
            elif wraps and len(syntax.children) == 1:
                found = syntax.children[0], function, callers
            elif (name := _variable(syntax)) and (meant := self._definition(name, function, callers)):
                if self._is_allocation(meant[0]):
                    return found
                found = meant
            else:
                return found
        raise Unknown(found[0].text)

    def _is_allocation(self, value: Syntax) -> bool:
        names = {part.name for part in value.descendants() if part.kind in ("identifier", "field_identifier")}
        return "scratch" in names or value.kind == "null" or value.text in ("nullptr", "NULL", "{}")

    def _definition(self, name: str, function: Function, callers: Path) -> Found | None:
        values, names = _values(function, name), [parameter.name for parameter in function.parameters]
        if name in names:
            if values or not callers or names.index(name) >= len(callers[-1].arguments):
                return None
            return callers[-1].arguments[names.index(name)], callers[-1].function, callers[:-1]
        if values or _declares(function, name):
            return (values[0], function, callers) if len(values) == 1 and values[0] else None
        if function.is_macro and callers:
            return self._definition(name, callers[-1].function, callers[:-1])
        owned = [(value, f) for f in self._program.functions if f.owner == function.owner for value in _set(f, name)]
        if function.owner and (owned := owned or self._member_defaults.get((function.owner, name), [])):
            return (owned[0][0], owned[0][1], ()) if len(owned) == 1 and owned[0][0] else None
        for macro in (each for each in self._program.named.get(name, ()) if each.is_macro and each.body):
            assert macro.body
            statement = next((part for part in macro.body.descendants() if part.kind == "expression_statement"), None)
            return (statement.children[0], function, callers) if statement and statement.children else None
        values = [
            value for each in self._program.functions if not _declares(each, name) for value in _values(each, name)
        ]
        values += _values(self._program.top_level, name) if _declares(self._program.top_level, name) else []
        return (values[0], self._program.top_level, ()) if len(values) == 1 and values[0] else None

    @cached_property
    def _member_defaults(self) -> dict[tuple[str, str], list[tuple[Syntax | None, Function]]]:
        found: dict[tuple[str, str], list[tuple[Syntax | None, Function]]] = {}
        for owner, syntax in self._program.classes.items():
            inside = next((f for f in self._program.functions if f.owner == owner), self._program.top_level)
            for member in body.children if (body := syntax.get("body")) else ():
                for name, value in zip(member.all("declarator"), member.all("default_value"), strict=False):
                    found[owner, name.name] = [(value, inside)]
        return found

    def _size(self, found: Found, depth: int) -> Size:
        syntax, function, callers = self._plain(found)
        if depth > _MAX_DEPTH:
            raise Unknown(syntax.text)
        left, right, operator = syntax.get("left"), syntax.get("right"), syntax.get("operator")
        if number := re.fullmatch(r"(\d[\d']*)[uUlL]*", syntax.text):
            return Size.of(int(number[1].replace("'", "")))
        if syntax.kind == "binary_expression" and left and right and operator:
            a, b = (self._size((side, function, callers), depth + 1) for side in (left, right))
            if operator.text in ("+", "-", "*"):
                return a * b if operator.text == "*" else a + b if operator.text == "+" else a - b
            if operator.text in ("/", "%") and b != 0:
                return self._divide(a, b) if operator.text == "/" else Size.call("%", a, b)
            if operator.text == "<<" and b.number is not None and 0 <= b.number < 62:
                return a * (1 << b.number)
            if operator.text in ("==", "!=", "<"):
                return Size.call(operator.text, a, b)
        if syntax.kind == "sizeof_expression" and (kind := re.findall(r"\w+", syntax.text)[-1]) in _TYPE_SIZES:
            return Size.of(_TYPE_SIZES[kind])
        if syntax.kind == "field_expression" and syntax.name in ("rank", "ranks") and not _variable(syntax):
            return Size.of(syntax.name)
        name = _named(syntax, "dim")
        if name and (self._dims is None or name in self._dims):
            if name in self._varying and function.name == function.owner:  # a constructor sees the largest
                raise Unknown(syntax.text)
            return Size.of(name)
        if self._dims is None and (name := syntax.name).isidentifier() and syntax.kind != "call_expression":
            return Size.of("ranks" if _WORLD.fullmatch(name) else name)
        raise Unknown(syntax.text)

    def _pointer(self, found: Found, depth: int) -> Pointer:
        syntax, function, callers = self._plain(found)
        if depth > _MAX_DEPTH:
            raise Unknown(syntax.text)

        def moved(base: Syntax, by: Syntax | None = None) -> Pointer:
            start = self._pointer((base, function, callers), depth + 1)
            return Pointer(start.buffer, start.offset + (self._size((by, function, callers), depth + 1) if by else 0))

        left, right, operator = syntax.get("left"), syntax.get("right"), syntax.get("operator")
        inner, accessor = syntax.get("argument"), syntax.get("function") or syntax
        if name := _named(syntax, "tensor"):
            return Pointer(name, Size.of(0))
        if syntax.kind == "binary_expression" and left and right and operator and operator.text == "+":
            return moved(left, right)
        if syntax.text.startswith("&") and inner and inner.kind == "subscript_expression":
            base, indices = inner.get("argument"), inner.get("indices")
            if base and indices and len(indices.children) == 1:
                return moved(base, indices.children[0])
        if accessor.kind == "field_expression" and accessor.name in ("as", "data", "get") and not _variable(accessor):
            return moved(accessor.get("argument") or syntax)
        if _variable(syntax) and not any(_values(function, syntax.name)[1:]):
            return Pointer(f"&{syntax.name}", Size.of(0))
        if syntax.kind == "field_expression":
            return Pointer(f"&{syntax.text}", Size.of(0))
        raise Unknown(syntax.text)


def _variable(syntax: Syntax) -> str:
    base = syntax.get("argument") if syntax.kind == "field_expression" else None
    return syntax.name if syntax.kind == "identifier" or (base and base.kind == "this") else ""


def _named(syntax: Syntax, method: str) -> str:
    """The x of `ctx.method("x")`."""
    callee, arguments = syntax.get("function"), syntax.get("arguments")
    literal = arguments.child("string_literal") if callee and arguments and callee.name == method else None
    return literal.text.strip('"') if literal else ""


def _values(function: Function, name: str) -> list[Syntax | None]:
    """What the function gives that name, with None for a change that is no plain assignment."""
    assignments = [step for step in function.steps if isinstance(step, Assignment) and _variable_of(step) == name]
    found: list[Syntax | None] = [None if step.compound else step.value for step in assignments]
    text = function.body.code[function.body.start : function.body.end] if function.body and function.name else ""
    return found + [None] * bool(re.search(rf"(\+\+|--)\s*{name}\b|\b{name}\s*(\+\+|--)", text))


def _variable_of(step: Assignment) -> str:
    declared = step.target.kind.endswith("_declarator")
    return step.target.name if declared else _variable(step.target)


def _declares(function: Function, name: str) -> bool:
    inside = function.body.descendants() if function.body and function.name else function.syntax.children
    declarations = (part for part in inside if part.kind == "declaration")
    own = any(each.name == name for part in declarations for each in part.all("declarator"))
    return own or any(parameter.name == name for parameter in function.parameters)


def _set(function: Function, name: str) -> list[Syntax | None]:
    """What a member function gives a member, in its body or ahead of it."""
    listed = function.syntax.child("field_initializer_list")
    first = [each.children[-1] for each in (listed.children if listed else ()) if each.children[0].text == name]
    return [*first, *(() if _declares(function, name) else _values(function, name))]
