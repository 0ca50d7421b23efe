"""Turns the pieces of preprocessed CUDA that are not C++ into C++. Every line keeps its number."""

import re
from collections.abc import Iterator

from cuco_ray.backends.sim.preprocessed import own_code
from cuco_ray.backends.sim.ptx.translate import translate

Edit = tuple[int, int, str]  # start, end, replacement

_CLOSERS = {")": "(", "]": "[", ">": "<"}
_NAME_BEFORE = re.compile(r"\w+$")
_QUALIFIER_BEFORE = re.compile(r"(?:::|\.|->)\s*(?:template\s+)?$")
_NOT_CALLEES = {"else", "do", "return"}
_KEYWORDS = {
    "__host__": "",
    "__device__": "",
    # g++ does not instrument the struct arguments and results of calls that it left out of line.
    "__global__": "__attribute__((flatten))",
    # The runtime answers each look-up of such a variable's address with the running block's copy.
    "__shared__": 'thread_local __attribute__((tls_model("global-dynamic")))',
}
_ALIGNAS = re.compile(r"\balignas\s*\((?:[^()]|\([^()]*\))*\)")
_ASM = re.compile(r"\b(?:asm|__asm|__asm__)\b(?:\s|(?:__)?(?:volatile|inline)(?:__)?\b)*\(")
_VOID_CAST = r"(\(\s*(?:const\s+)?void\s*\*\s*\)|\w+_cast\s*<[\w\s]*void[\w\s]*\*\s*>)"
# What stands at the top of a kernel's body for each of its attributes.
_ATTRIBUTES = {"__launch_bounds__": "check_launch_bounds", "__cluster_dims__": "declare_cluster", "__maxnreg__": ""}
_ATTRIBUTE = re.compile(rf"\b({'|'.join(_ATTRIBUTES)})\s*\(")
_CALL = re.compile(r"[\w\s:]*?(\w+)\s*(?:<[^;{}()]*>\s*)?\(")
_BODY = re.compile(r"\s*(?:noexcept\s*)?\{")
_LINE_BREAK = re.compile(r'\n(?:# \d+ ".*)?')


def to_cpp(source: str) -> str:
    code = own_code(source)
    edits = [*_launches(code), *_erased_kernels(code), *_shared_variables(code), *_attributes(code)]
    edits += _inline_ptx(code, source)
    edits += [(*match.span(), _KEYWORDS[match[0]]) for match in re.finditer(rf"\b(?:{'|'.join(_KEYWORDS)})\b", code)]
    pieces, done = [], 0
    for start, end, text in sorted(edits):
        if start >= done:  # edits overlap only in broken source, which the compiler will report
            pieces += [source[done:start], text, *_LINE_BREAK.findall(source, start, end)]
            done = end
    return "".join([*pieces, source[done:]])


def _launches(code: str) -> Iterator[Edit]:
    for match in re.finditer(r"<< *<([^;]*?)> *> *>(?=\s*\()", code):
        start = _start_of_callee(code, match.start())
        callee = " ".join(code[start : match.start()].split())
        if not callee.endswith("operator"):
            find = f"[&](auto cuco_take) -> decltype(cuco_take({callee})) {{ return cuco_take({callee}); }}"
            call = f"[=](auto... cuco_args) {{ {callee}(cuco_args...); }}"
            yield start, match.start(1), f"::cuco_sim::launcher({find}, {call}, ::cuco_sim::configuration("
            yield match.end(1), match.end(), "))"


def _start_of_callee(code: str, end: int) -> int:
    """Where the expression that ends at `end` begins: `a::b<T>`, `table[i]`, `(*pointer)`, `pick(n)`."""
    start = end
    while True:
        at = _skip_space(code, start)
        bracket = code[at - 1 : at]
        if bracket in _CLOSERS:
            start = _opening(code, at - 1)
            before = _NAME_BEFORE.search(code, max(0, start - 200), _skip_space(code, start))
            if bracket == ")" and (not before or before.group() in _NOT_CALLEES):
                return start
            continue
        name = _NAME_BEFORE.search(code, max(0, at - 200), at)
        if not name or name.group() in _NOT_CALLEES:
            return start
        start = name.start()
        qualifier = _QUALIFIER_BEFORE.search(code, max(0, start - 200), start)
        if not qualifier:
            return start
        start = qualifier.start()
        if code[start - 1 : start].isspace() and qualifier.group().startswith("::"):
            return start


def _skip_space(code: str, end: int) -> int:
    while end and code[end - 1].isspace():
        end -= 1
    return end


def _opening(code: str, closing: int) -> int:
    """Angle brackets count only outside round and square ones, where they may be comparisons."""
    depth = angles = 0
    for at in range(closing, -1, -1):
        depth += (code[at] in ")]") - (code[at] in "([")
        if not depth:
            angles += (code[at] == ">" and code[at - 1] != "-") - (code[at] == "<")
        if depth <= 0 and angles <= 0:
            return at
    return 0


def _past_closing(code: str, inside: int) -> int:
    depth = 1
    for bracket in re.compile(r"[()]").finditer(code, inside):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return bracket.end()
    return len(code)


def _declared(code: str, at: int) -> re.Match[str] | None:
    """The name and opening bracket of the function whose declaration goes on at `at`."""
    while (call := _CALL.match(code, at)) and call[1] in (*_ATTRIBUTES, "__attribute__"):
        at = _past_closing(code, call.end())
    return call


def _erased_kernels(code: str) -> Iterator[Edit]:
    """A kernel's parameters must be known when it is launched through a void pointer."""
    names = {call[1] for match in re.finditer(r"\b__global__\b", code) if (call := _declared(code, match.end()))}
    patterns = [rf"\bcudaLaunch(?:Cooperative)?Kernel\s*\(\s*{_VOID_CAST}"]
    patterns += [rf"{_VOID_CAST}(?=[\s(&]*(?:\w*::)*(?:{'|'.join(names)})\b)"] if names else []
    spans = {match.span(1) for pattern in patterns for match in re.finditer(pattern, code)}
    yield from ((*span, "(void*)(::cuco_sim::ErasedKernel)") for span in spans)


def _attributes(code: str) -> Iterator[Edit]:
    for match in _ATTRIBUTE.finditer(code):
        end = _past_closing(code, match.end())
        yield match.start(), end, ""
        name = _declared(code, end)
        body = name and _BODY.match(code, _past_closing(code, name.end()))
        if not name or not body or not _ATTRIBUTES[match[1]]:
            continue
        # In the body, a parameter would hide a constant of its name.
        arguments = " ".join(code[match.end() : end].split())
        parameters = re.findall(r"(\w+)\s*[,)\[=]", code[name.end() : body.end()])
        if set(parameters).isdisjoint(re.findall(r"(?<!::)\b[A-Za-z_]\w*", arguments)):
            yield body.end(), body.end(), f"::cuco_sim::{_ATTRIBUTES[match[1]]}({arguments};"


def _shared_variables(code: str) -> Iterator[Edit]:
    for keyword in re.finditer(r"\b__shared__\b", code):
        start = 1 + max(code.rfind(mark, 0, keyword.start()) for mark in ";{}")
        end = code.find(";", start)
        # C++ allows no alignas in the middle of a declaration, and the runtime aligns every variable to a page.
        yield from ((*found.span(), "") for found in _ALIGNAS.finditer(code, start, end))
        if external := re.compile(r"\bextern\b").search(code, start, end):
            yield *external.span(), "static __attribute__((used))"
            if unsized := re.compile(r"\[\s*\]").search(code, start, end):
                yield *unsized.span(), "[::cuco_sim::dynamic_shared_length]"


def _inline_ptx(code: str, source: str) -> Iterator[Edit]:
    for number, match in enumerate(_ASM.finditer(code)):
        end = _past_closing(code, match.end())
        yield match.start(), end, translate(_LINE_BREAK.sub("\n", source[match.end() : end - 1]), number)
