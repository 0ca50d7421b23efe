"""Reading and editing what a kernel's source declares: its directive and its knobs."""

import re
from dataclasses import dataclass

from pydantic import ValidationError

from cuco_ray.model.directive import Directive

MAX_SOURCE_BYTES = 256 * 1024

_NOT_CODE = re.compile(
    r"""//(?:\\\r?\n|[^\n])*
      | /\*.*?(?:\*/|\Z)
      | \b(?:u8|[uUL])?R"(?P<tag>[^\s()\\]{0,16})\(.*?(?:\)(?P=tag)"|\Z)
      | "(?:\\.|[^"\\\n])*"?
      | (?P<number>\b\d(?:[\w.]|'(?=\w))*)
      | '(?:\\.|[^'\\\n])*'?""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"\bCUCO_DIRECTIVE\s*\(([^()]*)\)")
KNOB = re.compile(r"\bCUCO_KNOB\s*\(\s*(\w+)\s*,\s*(-?\d+)\s*((?:,\s*-?\d+\s*)+)\)")


def code_only(source: str, *, keep_strings: bool = False) -> str:
    """Blank out comments and literals. Every character keeps its offset and line."""

    def blank(match: re.Match[str]) -> str:
        text = match.group()
        if match["number"] or (keep_strings and not text.startswith("/")):
            return text
        return re.sub(r"[^\n]", " ", text)

    return _NOT_CODE.sub(blank, source)


def plain_spaces(text: str) -> str:
    """Web pages paste no-break and zero-width spaces, which compilers and YAML refuse."""
    return re.sub("[\xa0\u2000-\u200a\u202f]", " ", re.sub("[\u200b\u2060\ufeff]", "", text))


def line_at(source: str, offset: int) -> int:
    return source.count("\n", 0, offset) + 1


def read_directive(source: str) -> Directive | None:
    """The declared directive, if any. Raises ValueError for one that is malformed."""
    match = _DIRECTIVE.search(code_only(source))
    if match is None:
        return None
    where = f"line {line_at(source, match.start())}: CUCO_DIRECTIVE"
    names, values = list(Directive.model_fields), [value.strip() for value in match[1].split(",")]
    if len(values) != len(names):
        raise ValueError(f"{where} takes {', '.join(names)}")
    try:
        return Directive.model_validate(dict(zip(names, values, strict=True)))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{where}: {first['loc'][0]} is {first['input']!r}. {first['msg']}") from None


def with_directive(source: str, directive: Directive) -> str:
    """Replace the declared directive. A source that declares none comes back unchanged."""
    match = _DIRECTIVE.search(code_only(source))
    return source if match is None else f"{source[: match.start(1)]}{directive}{source[match.end(1) :]}"


def uses_gin(source: str) -> bool:
    return bool(
        re.search(r"\bncclGin|\bNCCL_GIN_|\b(CUCO_DIRECTIVE\s*\(\s*|Backend::)(gin|hybrid)\s*,", code_only(source))
    )


@dataclass(frozen=True)
class Knob:
    name: str
    value: int
    choices: tuple[int, ...]


def read_knobs(source: str) -> list[Knob]:
    return [
        Knob(match[1], int(match[2]), tuple(int(choice) for choice in match[3].split(",")[1:]))
        for match in KNOB.finditer(code_only(source))
    ]


def host_knobs(source: str) -> set[str]:
    """Those that only fill fields by name, as in `{.band = band}`. That is how the host tunes the parts."""
    code = KNOB.sub("", code_only(source))
    filling = r"[{,]\s*\.\w+\s*=[^,;{}<>()]*?"
    uses = {knob.name: rf"(?<![.\w]){knob.name}\b" for knob in read_knobs(source)}
    return {name for name, use in uses.items() if len(re.findall(use, code)) == len(re.findall(filling + use, code))}


def with_knobs(source: str, values: dict[str, int]) -> str:
    for match in reversed(list(KNOB.finditer(code_only(source)))):
        if match[1] in values:
            source = f"{source[: match.start(2)]}{values[match[1]]}{source[match.end(2) :]}"
    return source
