"""A program's own files as one text, and that text with its macros expanded, with a map between the two."""

import bisect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.syntax import Syntax, parse_arguments
from cuco_ray.model.source import code_only
from cuco_ray.reading.text import read_text

MAX_BYTES = 2 << 20  # of all files together
MAX_TOKENS = 300_000  # that macros may add
SMALLEST_SIZE = 33  # a smaller constant is never taken for a size

Span = tuple[int, int]

_TOKEN = re.compile(
    r""""(?:\\.|[^"\\\n])*"|\.?\d(?:[eEpP][-+]|'(?=\w)|[\w.])*|'(?:\\.|[^'\\\n])*'|\w+|\#\#|[^\s\\]""",
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:\\[ \t]*\n|[^\n])*)\n?", re.MULTILINE)
# What the compiler and the libraries define. They count only in conditions.
_BUILT_IN = {"__cplusplus": 202002, "__CUDA_ARCH__": 900, "CUDART_VERSION": 13000, "CUDA_VERSION": 13000}
_BUILT_IN |= {"__CUDACC_VER_MAJOR__": 13, "NCCL_MAJOR": 2, "NCCL_MINOR": 28, "NCCL_VERSION_CODE": 22800}
_BUILT_IN |= dict.fromkeys(("__CUDACC__", "__NVCC__", "__linux__", "__GNUC__", "NCCL_VERSION", "true"), 1)
# They mean nothing to the interpreter, and the grammar takes them only in some places.
_ATTRIBUTES = ("__align__", "alignas", "__launch_bounds__", "__cluster_dims__", "__attribute__", "_Pragma")
_HINTS = ("__forceinline__", "__noinline__", "__grid_constant__", "__restrict__", "__restrict")


class Token(NamedTuple):
    text: str
    start: int  # where it is written: in the code, or in a macro's definition
    end: int
    use: Span  # the outermost use of a macro that it came out of, or else its own place
    home: str = ""  # the macro in whose definition it is written
    hidden: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Macro:
    parameters: tuple[str, ...] | None
    body: tuple[Token, ...] = ()


@dataclass(frozen=True)
class Directive:
    span: Span
    kind: str  # define, undef, include or pragma
    name: str


@dataclass
class Condition:
    """An #if with its branches."""

    start: int
    is_open: bool  # it depends on the GPU, so it stays in the text whole
    undefined: set[str]  # the macros that it asked for in vain
    active: bool
    taken: bool
    end: int = 0
    skipped: str = ""


@dataclass
class Source:
    """`text` has the files with their includes written in and their conditions decided."""

    defines: Mapping[str, str]
    text: str = ""
    expanded: str = ""
    files: list[Path] = field(default_factory=list)
    directives: list[Directive] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # macros that are large numbers; they stay unexpanded

    def __post_init__(self) -> None:
        self._macros = dict.fromkeys(_HINTS, Macro(None)) | dict.fromkeys(_ATTRIBUTES, Macro(("__VA_ARGS__",)))
        self._pieces: list[tuple[int, Path, int]] = []  # offset in `text`, file, line
        self._pending: list[Token] = []
        self._tokens: list[Token] = []
        self._starts: list[int] = []  # of the tokens, in `expanded`
        self._once: set[Path] = set()
        self._open: list[Path] = []  # the files that are being read
        self._budget = MAX_TOKENS
        self._read("".join(f"#define {name} {value}\n" for name, value in self.defines.items()), Path("-D"))

    def add(self, path: Path) -> None:
        """One more file to compile. Raises InputError."""
        try:
            self._include(path)
            self._flush()
        except RecursionError:
            raise InputError(f"{path}: its macros are nested too deeply.") from None

    def where(self, offset: int) -> str:
        """`file:line` for a place in `text`."""
        start, path, line = self._pieces[bisect.bisect_right(self._pieces, offset, key=lambda piece: piece[0]) - 1]
        return f"{path.name}:{line + self.text.count(chr(10), start, offset)}"

    def place(self, syntax: Syntax) -> str:
        return self.where(self.covering(syntax)[0])

    def covering(self, syntax: Syntax) -> Span:
        """The part of `text` that gives rise to `syntax`, with whole uses of macros."""
        first, last = self._ends(syntax)
        return first.use[0], last.use[1]

    def written(self, syntax: Syntax) -> Span:
        """Where `syntax` itself is written, which may be in a macro's definition or among its arguments."""
        first, last = self._ends(syntax)
        return (first.start, last.end) if first.home == last.home and first.start < last.end else self.covering(syntax)

    def is_from_macro(self, syntax: Syntax) -> bool:
        first = self._ends(syntax)[0]
        return first.use != (first.start, first.end)

    def _ends(self, syntax: Syntax) -> tuple[Token, Token]:
        first, last = (bisect.bisect_right(self._starts, at) - 1 for at in (syntax.start, syntax.end - 1))
        return self._tokens[max(first, 0)], self._tokens[max(first, last, 0)]

    def _include(self, path: Path) -> None:
        text = read_text(path, MAX_BYTES)
        if len(self.text) > MAX_BYTES or len(self._open) > 32:
            raise InputError(f"{path}: the program has over {MAX_BYTES >> 20} MiB of source, or 32 levels of includes.")
        self.files.append(path)
        self._open.append(path.resolve())
        self._read(text + "\n", path)
        self._open.pop()

    def _read(self, text: str, path: Path) -> None:
        code = code_only(text, keep_strings=True)
        stack: list[Condition] = []
        done, line = 0, 1

        def take(end: int, *, shown: bool = True, compiled: bool = True) -> int:
            """Go on to `end`. Returns what to add to an offset in this file to get one in `self.text`."""
            nonlocal done, line
            shift = len(self.text) - done
            if shown and all(group.active or group.is_open for group in stack):
                self._pieces.append((len(self.text), path, line))
                self.text += text[done:end]
            if outermost := next((group for group in stack if not group.active), None):
                outermost.skipped += code[done:end]
            elif compiled:
                self._pending += _tokens(code, done, end, shift)
            done, line = end, line + text.count("\n", done, end)
            return shift

        for found in _DIRECTIVE.finditer(code):
            take(found.start())
            kind, rest, start = found[1], found[2], len(self.text)
            # A comment that begins on the line of a directive may end on a later one.
            end = found.end()
            if (
                text.rfind("/*", found.start(), end) > text.rfind("*/", found.start(), end)
                and "//" not in text[done:end]
            ):
                end = max(end, text.find("*/", end) + 2) if '"' not in rest else end
            if kind in ("if", "ifdef", "ifndef"):
                stack.append(
                    Condition(start, "__CUDA_ARCH" in rest or any(g.is_open for g in stack), set(), False, False)
                )
            is_live = all(group.active for group in stack[: -1 if kind[:2] in ("if", "el") else None])
            if stack and kind in ("if", "ifdef", "ifndef", "elif", "else"):
                group = stack[-1]
                group.active = is_live and not group.taken and self._holds(kind, rest, group.undefined)
                group.taken |= group.active
                take(end, shown=group.is_open, compiled=False)
            elif stack and kind == "endif":
                take(end, shown=stack[-1].is_open, compiled=False)
                stack[-1].end = len(self.text)
                self.conditions.append(stack.pop())
            elif not is_live:
                take(end, compiled=False)
            elif kind == "include" and (header := self._header(rest.strip(), path)):
                take(end, shown=False, compiled=False)
                if header not in self._once and header not in self._open:
                    self._include(header)
            elif kind == "pragma" and rest.strip() == "once":
                take(end, shown=False, compiled=False)
                self._once.add(path.resolve())
            else:
                shift = take(end, compiled=False)
                words = list(_tokens(code, *found.span(2), shift))
                if kind in ("define", "undef") and words:
                    self._define(kind, words)
                name = rest.strip(' \t<>"') if kind == "include" else words[0].text if words else ""
                self.directives.append(Directive((start, len(self.text)), kind, name))
        take(len(text))

    def _header(self, name: str, including: Path) -> Path | None:
        """Builds give folders with -I. These are the usual ones."""
        above = [folder for path in (including, *self.files[:1]) for folder in path.resolve().parents[:3]]
        folders = [folder / "include" for folder in above]
        folders = [*above, *folders] if name.startswith('"') else folders
        paths = (folder / name.strip('<>"') for folder in folders if folder not in _SYSTEM)
        found = next((path.resolve() for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 - it never raises
        return None if re.search(r"cuco_ray/|\b(nccl|mpi|cuda\w*runtime\w*)\.h", name) else found

    def _define(self, kind: str, words: list[Token]) -> None:
        self._flush()
        name, body, parameters = words[0].text, words[1:], None
        if kind == "undef":
            self._macros.pop(name, None)
            return
        if body and body[0].text == "(" and body[0].start == words[0].end:
            close = next((i for i, token in enumerate(body) if token.text == ")"), 0)
            listed = "".join(token.text for token in body[1:close]).split(",")
            parameters = tuple("__VA_ARGS__" if word == "..." else word for word in listed if word)
            body = body[close + 1 :]
        self._macros[name] = Macro(parameters, tuple(token._replace(home=name) for token in body))
        if parameters is None and not any(token.text[0].isalpha() for token in body) and body:
            value = _constant(_joined(body)[0])
            if isinstance(value, int) and value >= SMALLEST_SIZE:
                self.sizes.setdefault(name, value)

    def _holds(self, kind: str, text: str, undefined: set[str]) -> bool:
        text = {"ifdef": f"defined {text}", "ifndef": f"!defined {text}", "else": "1"}.get(kind, text)

        def is_defined(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            if name in self._macros or name in _BUILT_IN:
                return "1"
            undefined.add(name)
            return "0"

        def value(word: re.Match[str]) -> str:
            if word[0] not in _BUILT_IN and word[0] not in self.sizes:
                undefined.add(word[0])
            return str(self.sizes.get(word[0], _BUILT_IN.get(word[0], 0)))

        text = re.sub(r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))", is_defined, text)
        text = _joined(self._expand(list(_tokens(text, 0, len(text), 0))))[0]
        text = re.sub(r"\bNCCL_VERSION\s*\(([^,]*),([^,]*),([^)]*)\)", r"((\1) * 10000 + (\2) * 100 + (\3))", text)
        text = re.sub(r"\b__has_\w+\s*\([^)]*\)", "1", text)
        result = _constant(re.sub(r"\b[A-Za-z_]\w*", value, text))
        return isinstance(result, int) and result != 0

    def _flush(self) -> None:
        tokens, self._pending = self._expand(self._pending), []
        text, starts = _joined(tokens)
        self._starts += [len(self.expanded) + start for start in starts]
        self._tokens += tokens
        self.expanded += text + "\n"

    def _expand(self, tokens: Sequence[Token]) -> list[Token]:
        result, stack = [], list(reversed(tokens))
        while stack:
            token = stack.pop()
            macro = None if token.text in token.hidden else self._macros.get(token.text)
            if macro and token.text in self.sizes and _constant(_joined(macro.body)[0]) == self.sizes[token.text]:
                macro = None
            if macro is None or (macro.parameters is not None and not (stack and stack[-1].text == "(")):
                result.append(token)
                continue
            arguments, last = _arguments(stack, macro.parameters) if macro.parameters is not None else ({}, token)
            use, hidden = (token.use[0], max(token.use[1], last.use[1])), token.hidden | {token.text}
            body = self._filled(macro.body, arguments)
            self._budget -= len(body) + 1
            if self._budget < 0:
                raise InputError(f"{self.where(use[0])}: the macros expand to more than {MAX_TOKENS:,} tokens.")
            stack += [part._replace(use=use, hidden=part.hidden | hidden) for part in reversed(body)]
        return result

    def _filled(self, body: tuple[Token, ...], arguments: dict[str, list[Token]]) -> list[Token]:
        result: list[Token] = []
        for index, token in enumerate(body):
            before, after = (body[i].text if 0 <= i < len(body) else "" for i in (index - 1, index + 1))
            given = arguments.get(token.text, [token])
            if token.text in ("#", "##"):
                continue
            if before == "#":
                result.append(token._replace(text='""'))
            elif before == "##" and result and result[-1].text == ",":  # GNU's way to leave out the comma
                result[-1:] = [result[-1], *given] if given else []
            elif before == "##" and result and given:
                result[-1:] = [result[-1]._replace(text=result[-1].text + given[0].text), *given[1:]]
            else:
                result += self._expand(given) if token.text in arguments and after != "##" else given
        return result


_SYSTEM = (Path("/usr/include"), Path("/usr/local/include"))


def _tokens(code: str, start: int, end: int, shift: int) -> Iterator[Token]:
    for found in _TOKEN.finditer(code, start, end):
        span = found.start() + shift, found.end() + shift
        yield Token(found[0], *span, span)


def _arguments(stack: list[Token], parameters: tuple[str, ...]) -> tuple[dict[str, list[Token]], Token]:
    """Takes them, with their brackets, off the stack."""
    token, depth = stack.pop(), 1
    given: list[list[Token]] = [[]]
    while stack:
        token = stack.pop()
        depth += (token.text == "(") - (token.text == ")")
        if not depth:
            break
        if token.text == "," and depth == 1 and len(given) < len(parameters):
            given.append([])
        else:
            given[-1].append(token)
    return {name.rstrip("."): given[i] if i < len(given) else [] for i, name in enumerate(parameters)}, token


def _joined(tokens: Sequence[Token]) -> tuple[str, list[int]]:
    """The text, and where each token starts in it. Tokens that touched still do, so `<<<` stays whole."""
    pieces, starts, length, end = [], [], 0, -1
    for token in tokens:
        piece = token.text if token.start == end else f" {token.text}"
        pieces.append(piece)
        length, end = length + len(piece), token.end
        starts.append(length - len(token.text))
    return "".join(pieces), starts


def _constant(text: str) -> terms.Number | None:
    def value(syntax: Syntax) -> terms.Number:
        if syntax.kind == "number_literal":
            return terms.literal(syntax.text)
        operands, operator = [value(child) for child in syntax.children], syntax.get("operator")
        if syntax.kind == "unary_expression" and operator and operator.text != "!":
            operands.insert(0, 0)
        if syntax.kind == "conditional_expression" or operator:
            return terms.apply(operator.text if operator else "select", *operands)
        return operands[0] if syntax.kind == "parenthesized_expression" else terms.unknown()

    found = parse_arguments(f"({text})", 0, len(text) + 2)
    return value(found[0]) if len(found) == 1 else None
