"""Parses an `asm` statement: its constraints, and the PTX in its template."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cuco_ray.model.source import code_only

NAME = r"[A-Za-z_$%][\w$]*"

_LITERAL = re.compile(r'R"(?P<tag>[^\s()\\]{0,16})\((?P<raw>.*?)\)(?P=tag)"|"(?P<plain>(?:\\.|[^"\\])*)"', re.DOTALL)
_BINDING = re.compile(r'\s*"([=+]?)&?(\w)"\s*(\(.*\))\s*', re.DOTALL)
_PIECE = re.compile(
    rf"""\s*(?: (?P<brace>[{{}}]) | ; | (?P<label>{NAME})\s*:(?!:)
              | \.reg\s*\.(?P<type>\w+)\s(?P<names>[^;]*);
              | \.pragma\b[^;]*;
              | (?:@\s*(?P<guard>!?\s*{NAME})\s+)? (?P<opcode>[a-z]\w*(?:\s*\.(?:\w|::)+)*) (?P<operands>[^;]*); )""",
    re.VERBOSE,
)


class Untranslatable(Exception):
    """Says what the simulator cannot run, and what to write instead."""


@dataclass(frozen=True)
class Binding:
    """A C++ expression that the template names by its position."""

    mode: str  # "=" written, "+" read and written, "" read
    constraint: str
    expression: str


@dataclass(frozen=True)
class Scope:
    """What one pair of braces declares."""

    number: int
    registers: dict[str, str]  # each one's type
    labels: set[str]


@dataclass(frozen=True)
class Label:
    name: str
    scopes: tuple[Scope, ...]  # the innermost first


@dataclass(frozen=True)
class Statement:
    guard: str | None
    opcode: str
    operands: list[str]
    scopes: tuple[Scope, ...]


def parse_asm(inside: str) -> tuple[str, list[Binding]]:
    """The template and the bindings of `asm(inside)`, after preprocessing."""
    template, *lists = split(inside, ":")
    if _LITERAL.sub("", template).strip():
        raise Untranslatable("inline PTX whose text is not a string literal")
    bindings = []
    for text in (text for listed in lists[:2] if listed.strip() for text in split(listed, ",")):
        match = _BINDING.fullmatch(text)
        if not match or match[2] not in "hrlfdn":
            raise Untranslatable(f"the PTX operand {text.strip()}. Use the constraints h, r, l, f, d and n")
        bindings.append(Binding(match[1], match[2], " ".join(match[3].splitlines())))
    return "".join(map(_value, _LITERAL.finditer(template))), bindings


def parse_template(template: str) -> Iterator[Label | Statement]:
    """A label or register counts in all of its scope, so read `scopes` only once this has ended."""
    text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", template, flags=re.DOTALL).replace("%=", "0").replace("%%", "%").rstrip()
    scopes: tuple[Scope, ...] = (Scope(0, {}, set()),)
    at = 0
    while at < len(text):
        piece = _PIECE.match(text, at)
        if not piece or (piece["brace"] == "}" and len(scopes) == 1):
            raise Untranslatable(f"the PTX `{text[at:].strip()[:60]}`. Write whole instructions in each asm statement")
        at = piece.end()
        if piece["brace"]:
            scopes = (Scope(at, {}, set()), *scopes) if piece["brace"] == "{" else scopes[1:]
        elif piece["label"]:
            scopes[0].labels.add(piece["label"])
            yield Label(piece["label"], scopes)
        elif piece["type"]:
            scopes[0].registers.update(dict.fromkeys(_declared(piece["names"]), piece["type"]))
        elif piece["opcode"]:
            operands = [operand.strip() for operand in split(piece["operands"], ",") if operand.strip()]
            yield Statement(piece["guard"], "".join(piece["opcode"].split()), operands, scopes)
    if len(scopes) > 1:
        raise Untranslatable("PTX whose braces span several asm statements. Write it as one")


def split(text: str, separator: str) -> list[str]:
    """At each separator outside brackets and literals."""
    pieces, depth, start = [], 0, 0
    for match in re.finditer(rf"[][(){{}}{separator}]", code_only(text)):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if match[0] == separator and not depth:
            pieces.append(text[start : match.start()])
            start = match.end()
    return [*pieces, text[start:]]


def _value(literal: re.Match[str]) -> str:
    if literal["raw"] is not None:
        return literal["raw"]
    return re.sub(r"\\(.)", lambda escape: {"n": "\n", "t": " ", "r": " "}.get(escape[1], escape[1]), literal["plain"])


def _declared(names: str) -> Iterator[str]:
    for name in names.split(","):
        match = re.fullmatch(rf"\s*({NAME})\s*(?:<\s*(\d{{1,3}})\s*>)?\s*", name)
        if not match:
            raise Untranslatable(f"the PTX register `{name.strip()}`. Declare scalar registers")
        yield from [f"{match[1]}{i}" for i in range(int(match[2]))] if match[2] else [match[1]]
