"""Edits that give a file's Kernel one more member, and hand it to the functions that use it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from cuco_ray.frontends.cuda.syntax import Function, Program, Site, Syntax
from cuco_ray.model.source import code_only

Edit = tuple[int, int, str]  # source[start:end] becomes the text


class Unlowerable(Exception):
    """The rules do not reach this source. The message names the call and the reason."""


def refusal(program: Program, at: Syntax, name: str, reason: str) -> Unlowerable:
    return Unlowerable(f"{name} on line {program.line(at.start)} cannot be lowered: {reason}")


def edited(source: str, edits: Iterable[Edit]) -> str:
    for start, end, text in sorted(set(edits), reverse=True):
        source = source[:start] + text + source[end:]
    return source


def after_includes(program: Program) -> int:
    position = 0
    for child in program.root.children:
        if child.kind == "preproc_include":
            position = program.code.rfind("\n", 0, child.end) + 1
        elif child.kind not in ("preproc_def", "preproc_function_def", "preproc_call"):
            break
    return position


class Member:
    def __init__(self, program: Program, name: str, kind: str) -> None:
        self.program, self.name, self.type = program, name, kind
        declaration = re.search(r"\bCUCO_KERNEL\s*\(\s*(?:\w*::)*(\w+)", program.code)
        self.kernel = declaration[1] if declaration else ""
        if self.kernel not in program.classes:
            raise Unlowerable("CUCO_KERNEL does not name a struct that this file defines")

    def edits(self, users: Sequence[Site], arguments: str = "", own_users: Sequence[Site] = ()) -> Iterator[Edit]:
        """`arguments` follow the context in its constructor's call. `own_users` lie within the Kernel."""
        yield from self._declared([*users, *own_users], arguments)
        yield from self._hand_to_helpers(users)

    def is_own(self, function: Function) -> bool:
        twins = (twin for twin in self.program.named.get(function.name, ()) if twin.owner == self.kernel)
        return function.owner == self.kernel and not any(twin.has_specifier("static") for twin in twins)

    def _declared(self, users: Sequence[Site], arguments: str) -> Iterator[Edit]:
        """It comes first, so that the other members can take their scratch from it."""
        body = self.program.classes[self.kernel].get("body")
        constructors = [f for f in self.program.named.get(self.kernel, ()) if f.body and f.parameters]
        if not body or len(constructors) != 1:
            raise Unlowerable(f"{self.kernel} needs exactly one constructor that takes the context")
        yield (
            body.start + 1,
            body.start + 1,
            f"\n  {'mutable ' if self._is_used_in_const(users) else ''}{self.type} {self.name};",
        )

        constructor = constructors[0]
        parameter = constructor.parameters[0]
        if not parameter.name:
            yield parameter.end, parameter.end, " ctx"
        initialiser = f"{self.name}({parameter.name or 'ctx'}{arguments})"
        if (others := constructor.syntax.child("field_initializer_list")) and others.children:
            first = others.children[0].start
            column = first - self.program.source.rfind("\n", 0, first) - 1
            yield first, first, initialiser + (",\n" + " " * column if column < 20 else ", ")
        elif constructor.body:
            yield constructor.body.start, constructor.body.start, f": {initialiser} "

    def _is_used_in_const(self, sites: Sequence[Site]) -> bool:
        """Whether a const member function would use the object, itself or through others."""
        users = list({site.function for site in sites})
        for function in users:  # the list grows
            users += {site.function for site in self._callers(function)} - set(users)
        return any(function.is_const and self.is_own(function) for function in users)

    def _callers(self, function: Function) -> list[Site]:
        """Of any of its overloads."""
        sites = (site for site in self.program.sites if site.name == function.name)
        return [site for site in sites if any(f.key == function.key for f in self.program.definitions(site))]

    def _hand_to_helpers(self, sites: Sequence[Site]) -> Iterator[Edit]:
        """Functions outside the Kernel that communicate get the object as a first parameter."""
        users = list(sites)
        helpers: set[tuple[str, ...]] = set()  # overloads are treated alike
        for user in users:  # the list grows
            function = user.function
            if self.is_own(function) or function.key in helpers:
                continue
            if function.name in ("", function.owner):
                raise refusal(
                    self.program, user.callee, user.name, "it is in an operator, a constructor or no function at all"
                )
            helpers.add(function.key)
            callers = self._callers(function)
            users += callers
            if not function.is_macro:  # a macro sees the object wherever it is used
                twins = (twin for twin in self.program.named[function.name] if twin.key == function.key)
                yield from (_prepend(twin.parameter_list, f"{self.type}& {self.name}") for twin in twins)
                yield from (_prepend(site.argument_list, self.name) for site in callers)
        closures = {closure: user.function for user in users for closure in user.context.lambdas}
        for closure, function in closures.items():
            captures = closure.get("captures")
            if captures and not re.match(r"\[\s*&\s*[],]", captures.text):
                wanted = "this" if self.is_own(function) else f"&{self.name}"
                if not re.search(rf"{wanted}\b", captures.text):
                    yield captures.end - 1, captures.end - 1, f", {wanted}" if captures.children else wanted


def unused(name: str, ending: str, source: str) -> str:
    while re.search(rf"\b{name}{ending}", code_only(source)):
        name = f"device_{name}"
    return name


def _prepend(brackets: Syntax | None, text: str) -> Edit:
    if brackets is None:
        raise Unlowerable("a function that communicates shares its name with a macro")
    if not brackets.children or brackets.children[0].text == "void":
        return brackets.start + 1, brackets.end - 1, text
    return brackets.start + 1, brackets.start + 1, f"{text}, "
