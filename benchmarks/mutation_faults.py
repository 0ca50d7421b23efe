"""Mechanical faults in CUDA source. Each changes one place, and keeps the lines' numbers."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cuco_ray.model.source import code_only, line_at

Edit = tuple[int, int, str]  # start, end, replacement


@dataclass(frozen=True)
class Fault:
    kind: str
    line: int
    change: str  # names it within the file, wherever its line moves
    text: str  # the whole file, with the fault


def _dropped(callee: str, ptx: str) -> Callable[[str], Iterator[Edit]]:
    """Statements that are one call of `callee`, or inline PTX that starts with `ptx`."""
    call = rf"(?:[\w:]+(?:\(\))?(?:\.|->))*(?:\w+::)*(?:{callee})(?:<[^<>;]*>)?\("
    start = re.compile(rf"(?:[;{{}})]|\belse)\s*({call}|asm volatile\(\s*\"(?:{ptx}))")

    def edits(code: str) -> Iterator[Edit]:
        at = 0
        while match := start.search(code, at):
            at, depth = match.end(), 1
            end = match.end()
            while depth and end < len(code):
                depth, end = depth + (code[end] == "(") - (code[end] == ")"), end + 1
            if code[end : end + 1] == ";":
                yield match.start(1), end, "(void)0" + "\n" * code.count("\n", match.start(1), end)

    return edits


def _replaced(*rules: tuple[str, str]) -> Callable[[str], Iterator[Edit]]:
    def edits(code: str) -> Iterator[Edit]:
        for pattern, replacement in rules:
            yield from ((*match.span(), match.expand(replacement)) for match in re.finditer(pattern, code))

    return edits


_COUNTER = r"(?:number|epoch|steps?|rounds?|closes|held|least|stamp|seq\w*|expected|want\w*|target|tag|gen\w*)"
_TURN = rf"(?:{_COUNTER}|phase|turn|stage|slot|buf\w*|it|hop|lap)_?(?:\+\+| [+-] 1\))?"
_WIDE = r"\b(?:uint64_t|uint32_t|unsigned long long|unsigned)"

KINDS: dict[str, list[Callable[[str], Iterator[Edit]]]] = {
    "dropped wait": [
        _dropped(
            r"\w*[wW]ait\w*|poll|spin\w*|flush|close|done_reading",
            r"cp\.async[\w.]*wait|wgmma\.wait|griddepcontrol\.wait",
        ),
        _replaced((r"\bwhile \((.*)\) \{\}", r"(void)(\1);")),
    ],
    "dropped fence": [_dropped(r"\w*fence\w*", r"fence|membar")],
    "dropped barrier": [_dropped(r"__sync(?:threads|warp)|(?:\w+_)?sync|\w*barrier", r"bar(?:rier)?\.")],
    "weaker order": [
        _replaced(
            (r"memory_order_(?:acquire|release|acq_rel)", "memory_order_relaxed"),
            (r"__threadfence_system\b", "__threadfence"),
            (r"__threadfence\b", "__threadfence_block"),
            (r"thread_scope_system", "thread_scope_device"),
            (r"thread_scope_device", "thread_scope_block"),
            (r"\b(ld|st|red|atom)\.(?:acquire|release|acq_rel)\.", r"\1.relaxed."),
            (r"\b(release|acq_rel|sc)\.sys\b", r"\1.gpu"),
            (r"\b(ld|st)\.relaxed\.(?:sys|gpu)\b", r"\1"),
            (r"\bround\.signal\(", "round.acknowledge("),
            (r"\bround\.close\(", "round.done_reading("),
            (r"ncclGin_(?:Strong)?Signal", "ncclGin_WeakSignal"),
        )
    ],
    "narrower counter": [_replaced((rf"{_WIDE}(?= {_COUNTER}\b[^(]|\((?:\w+\.)?{_COUNTER}\))", "uint16_t"))],
    "one buffer fewer": [
        _replaced(
            (rf"({_TURN}) % 2\b", r"\1 % 1"),
            (rf"({_TURN}) % 3\b", r"\1 % 2"),
            (rf"({_TURN}) & 1\b", r"\1 & 0"),
            (r"% (\w*(?:[sS]tages|STAGES|[bB]uffers|[sS]lots))\b", r"% (\1 - 1)"),
            (r"(scratch\((?:ctx, )?)2 \* ", r"\1"),
        )
    ],
    "off by one": [
        _replaced(
            (r"(?<=[\w)])\[([^\[\]\n\"]*[a-z][^\[\]\n\"]*)\](?!\s*[;,]\s*$)", r"[(\1) + 1]"),
            (r"(for \([^;\n]*;[^;\n<]*) < ", r"\1 <= "),
            (r" [+-] 1\b(?!\.)", ""),
        )
    ],
}


def faults(text: str) -> Iterator[Fault]:
    code, lines, seen = code_only(text, keep_strings=True), text.split("\n"), Counter[str]()
    for kind, finders in KINDS.items():
        for start, end, replacement in (edit for finder in finders for edit in finder(code)):
            line, faulty = line_at(text, start), text[:start] + replacement + text[end:]
            # The size of an array is no index.
            if "cuco_sim::" not in lines[line - 1] and (
                kind != "off by one"
                or not re.match(r"\s*(?:#|static_assert|__shared__|[\w:<>]+ \w+\[)", lines[line - 1])
            ):
                context = text[max(start - 24, text.rfind("\n", 0, start) + 1) : start]
                change = " ".join(f"{context}«{text[start:end][:48]} → {replacement[:48]}»".split())
                seen[change] += 1
                yield Fault(kind, line, change + (f" #{seen[change]}" if seen[change] > 1 else ""), faulty)
