"""A standalone program checks and times itself, so a model may edit only the step between its clock readings."""

import re
from collections import Counter
from collections.abc import Iterable

from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.syntax import Function, Program, Site
from cuco_ray.model.blocks import END, START, read_blocks
from cuco_ray.model.source import code_only
from cuco_ray.search.blocks import unmarked, with_blocks

_CLOCK = r"P?MPI_Wtime|cudaEventElapsedTime|clock_gettime|gettimeofday|omp_get_wtime|\w+_clock\b"
_REPORT = r"(?i:verification|time) *:"
_WAYS_OUT = r"v?[fd]?printf|f?puts|putchar|f?write|cout|cerr|stdout|freopen|dup2|(_|quick_|at)?[eE]xit|longjmp|PMPI_\w+"
_TAMPERS = re.compile(rf"\b(?:{_CLOCK}|{_REPORT}|(?:{_WAYS_OUT}|MPI_Finalize|main)\b)")
_WORKS = re.compile(r"<<<|\b(__global__|nccl[A-Z]\w+|cublas\w+|MPI_(?!Barrier|Wtime|Abort|Comm_)[A-Z][a-z]\w+)\s*[(v]")


def mark_step(source: str) -> str:
    """Keep the evolve blocks that hold no part of the check or the clock. With none, mark the timed functions."""
    program = Program(source)
    timed, guarded = _timed_and_guarded(program)

    def is_safe(start: int, end: int) -> bool:
        holds = any(start <= function.syntax.start < end for function in guarded)
        return not holds and not re.search(f"{_CLOCK}|{_REPORT}", program.code[start:end])

    spans = [(block.start, block.end) for block in read_blocks(source) if is_safe(block.start, block.end)]
    if not spans:
        lines = (
            (source.rfind("\n", 0, one.syntax.start) + 1, f"{source}\n".index("\n", one.syntax.end) + 1)
            for one in timed
        )
        for start, end in sorted(span for span in lines if is_safe(*span)):
            joins = spans and not program.code[spans[-1][1] : start].strip()
            spans.append((spans.pop()[0] if joins else start, end))
    if not spans:
        raise InputError(
            "A model may not edit a program's own check or clock, and no step was found apart from them. Move the step "
            f"into a function that is called between the clock readings, or put {START} and {END} around it alone."
        )
    marked, done = "", 0
    for start, end in spans:
        marked += f"{unmarked(source[done:start])}{START}\n{unmarked(source[start:end])}{END}\n"
        done = end
    return marked + unmarked(source[done:])


def _timed_and_guarded(program: Program) -> tuple[set[Function], set[Function]]:
    """What the calls between the clock readings reach, and what the clock, the report and the check need."""

    def text(function: Function) -> str:
        return program.code[function.syntax.start : function.syntax.end]

    def reached(sites: Iterable[Site], but: Iterable[Function] = ()) -> set[Function]:
        seen, waiting = set(but), list(sites)
        for site in waiting:
            for function in set(program.definitions(site)) - seen:
                seen.add(function)
                waiting += [inner for inner in program.sites if inner.function is function]
        return {function for function in seen - set(but) if not function.is_macro}

    own = [one for one in program.functions[1:] if one.body and re.search(f"{_CLOCK}|{_REPORT}", text(one))]
    readers = "".join(rf"|\b{one.name}\s*\(" for one in own if one.name != "main" and re.search(_CLOCK, text(one)))
    between, outside = [], []
    for function in program.functions[1:]:
        body = program.code[function.body.start : function.body.end] if function.body else ""
        readings = [found.start() for found in re.finditer(f"{_CLOCK}|cudaEventRecord{readers}", body)]
        sites = [site for site in program.sites if site.function is function]
        if function.body and re.search(f"{_CLOCK}|{_REPORT}{readers}", body):
            first, last = (function.body.start + at for at in (min(readings, default=0), max(readings, default=0)))
            between += [site for site in sites if first < site.callee.start < last]
            outside += [site for site in sites if site.callee.start > last]
    timed = reached(between)
    guarded = {*own, *reached(outside, but=[function for function in timed if _WORKS.search(text(function))])}
    return timed - guarded, guarded


def tampering(parent: str, child: str) -> str | None:
    """How the child's blocks reach for the check or the clock around them, if they do."""

    def inside(source: str) -> str:
        return code_only("".join(block.text for block in read_blocks(source)), keep_strings=True)

    def defined(source: str) -> Counter[str]:
        macros = re.findall(r"#\s*(?:define|undef)\s+(\w+).*", inside(source))
        return Counter([*macros, *(one.name for one in Program(inside(source)).functions[1:] if one.body)])

    around = set(re.findall(r"\w+", code_only(with_blocks(parent, [""] * len(read_blocks(parent))))))
    new = [
        *(
            Counter(m[0] for m in _TAMPERS.finditer(inside(child)))
            - Counter(m[0] for m in _TAMPERS.finditer(inside(parent)))
        )
    ]
    new += [name for name in defined(child) if name in around and name not in defined(parent)]
    for block in read_blocks(child):  # one that is left open could swallow the check
        code = code_only(block.text + "\nend")
        opened = len(re.findall(r"^\s*#\s*if", code, re.MULTILINE)) - len(
            re.findall(r"^\s*#\s*endif", code, re.MULTILINE)
        )
        if opened or not code.endswith("end") or code.count("{") != code.count("}"):
            return "an evolve block leaves a comment, a brace or an #if open, which would change the program's check"
    return f"it adds `{new[0]}`, but the program's own check, clock and output may not be touched" if new else None
