"""Rewrites a kernel's host NCCL calls as calls of `Collectives` (collectives.cuh), leaving the rest as it was."""

import re
from collections.abc import Iterator

from cuco_ray.frontends.cuda.analysis import indirect_uses, pasted_uses
from cuco_ray.frontends.cuda.dataflow import Trace, arguments_of, operation_of
from cuco_ray.frontends.cuda.operations import GROUP_METHODS, OPERATIONS
from cuco_ray.frontends.cuda.rank_flow import RankFlow
from cuco_ray.frontends.cuda.syntax import Function, Program, Site
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.source import code_only, read_directive, with_directive
from cuco_ray.model.workload import Workload
from cuco_ray.search import blocks
from cuco_ray.search.design_space import conservative
from cuco_ray.search.fast_path.members import Edit, Member, Unlowerable, after_includes, edited, refusal, unused
from cuco_ray.search.fast_path.rendering import render

MAILBOX_KIB = 128

_TYPE = "cuco_ray::Collectives<Directive>"
_LITERAL_TYPE = re.compile(r"nccl(?:(?:Int|Uint|Float|Bfloat)(?:\d+(?:e\dm\d)?)?|Char|Half|Double)")
_LEADING_CONTRACT = re.compile(r"(?:\s*#include[^\n]*\n)*?\s*(#include <cuco_ray/kernel\.cuh>[ \t]*\n)")
_BEYOND_RULES = {
    "ncclCommSplit": "the rules serve only ctx.comm",
    "ncclCommShrink": "the rules serve only ctx.comm",
    "ncclCommInitRank": "the rules serve only ctx.comm",
    "ncclCommInitRankConfig": "the rules serve only ctx.comm",
    "ncclRedOpCreatePreMulSum": "the rules know only NCCL's built-in reductions",
    "ncclPutSignal": "there is no rule for one-sided host calls",
}


def lower_by_rules(workload: Workload, backend: CommBackend, *, direct: bool = True, mailbox: bool = True) -> str:
    """The lowered baseline, with evolve blocks. Unless `direct`, all data goes through staging. Raises Unlowerable."""
    try:
        source = with_headers(workload)
        blocks.read_blocks(source)
        declared = read_directive(source)
    except ValueError as error:
        raise Unlowerable(str(error)) from None
    if declared:
        source = with_directive(source, declared.model_copy(update={"backend": backend}))
    rewrite = _Rewrite(Program(source), workload, backend, direct=direct, mailbox=mailbox)
    return with_evolve_block(edited(source, rewrite.edits()))


def with_headers(workload: Workload) -> str:
    """The baseline, with those of its own headers written in that call NCCL or lead to one that does."""
    included: set[str] = set()

    def expand(source: str) -> str:
        def include(match: re.Match[str]) -> str:
            if (name := match[1].removeprefix("./")) in included:
                return ""
            if name not in workload.headers or code[match.start() : match.end()].isspace():
                return match.group()
            included.add(name)
            text = expand(re.sub(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b.*\n?", "", workload.headers[name]))
            if any(word in OPERATIONS or word in GROUP_METHODS for word in re.findall(r"\w+", code_only(text))):
                return f"// {name}\n{text.strip()}"
            included.remove(name)
            return match.group()

        code = code_only(source)
        return re.sub(r'(?m)^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', include, source)

    return expand(workload.baseline)


def with_evolve_block(source: str) -> str:
    """One block that lets a mutation change includes, kernels and members alike, unless the file has its own."""
    last = re.search(r"(?m)^[ \t]*CUCO_KERNEL\s*\(", code_only(source))
    if blocks.read_blocks(source) or not last:
        return blocks.marked(source)
    inside, head = source[: last.start()], ""
    if found := _LEADING_CONTRACT.match(code_only(inside, keep_strings=True)):
        inside, head = (inside[: found.start(1)] + inside[found.end(1) :]).lstrip(), f"{found[1].strip()}\n\n"
    return head + blocks.marked(inside) + source[last.start() :]


class _Rewrite:
    def __init__(
        self, program: Program, workload: Workload, backend: CommBackend, *, direct: bool, mailbox: bool
    ) -> None:
        self.program, self.workload, self.backend = program, workload, backend
        self.direct, self.mailbox = direct, mailbox
        self._constant_types: dict[str, bool] = {}
        self.name = unused("collectives", r"\b", program.source)
        self.prefix = unused("comm", r"_(?:tuning|threads|bytes_per_thread|mailbox_kib|early_launch)\b", program.source)
        self.operations = {site: op for site in program.sites if (op := operation_of(program, site))}
        self.groups = [site for site in program.sites if site.name in GROUP_METHODS and not site.is_method]
        self._refuse_what_is_beyond()
        self.member = Member(program, self.name, _TYPE)

    def edits(self) -> Iterator[Edit]:
        yield self._preamble()
        tensors = ", ".join(f'"{name}"' for name in self.workload.inputs | self.workload.outputs)
        users = [*self.operations, *self.groups]
        yield from self.member.edits(users, f", {{{tensors}}}, {self.prefix}_tuning", self._scratch_sites())
        for site, operation in self.operations.items():
            yield from self._call(site, operation)
        for site in self.groups:
            yield site.callee.start, site.callee.end, f"{self.name}.{GROUP_METHODS[site.name]}"
        for site in self._scratch_sites():
            yield from self._scratch(site)
        yield from self._chain_streams()

    def _refuse_what_is_beyond(self) -> None:
        for mention in indirect_uses(self.program):
            raise refusal(self.program, mention, mention.text, "it is not called directly, or the code does not parse")
        for use, name in pasted_uses(self.program):
            raise refusal(self.program, use, name, f"{use.text} builds its name with ##")
        if not self.operations:
            raise Unlowerable("there is no host NCCL call that moves data")
        for site in self.program.sites:
            if site.name in _BEYOND_RULES and self._is_reached(site.function):
                raise refusal(self.program, site.callee, site.name, _BEYOND_RULES[site.name])
        for site, operation in self.operations.items():
            if not arguments_of(site, operation):
                raise refusal(self.program, site.callee, operation, "its arguments cannot be told apart")

    def _is_reached(self, function: Function) -> bool:
        """Whether a member of a class, or code outside any function, leads to it."""
        users = [function]
        for user in users:  # the list grows
            users += {site.function for site in self.program.sites if site.name == user.name} - set(users)
        return any(user.owner or not user.name for user in users)

    def _preamble(self) -> Edit:
        source, code = self.program.source, self.program.code
        declared = re.search(r"\bCUCO_DIRECTIVE\s*\([^()]*\)\s*;[^\n]*\n", code)
        position = declared.end() if declared else after_includes(self.program)
        text = render(
            "preamble.cuh.j2",
            directive=None if declared else conservative(self.backend),
            backend=self.backend,
            collectives=any(op not in ("ncclSend", "ncclRecv") for op in self.operations.values()),
            direct=self.direct and not self._offsets_may_differ(),
            mailbox_kib=MAILBOX_KIB if self.mailbox else 0,
            prefix=self.prefix,
        )
        theirs = blocks.read_blocks(source)
        if theirs and not any(block.start <= position <= block.end for block in theirs):
            text = blocks.marked(text)
        return position, position, text

    def _offsets_may_differ(self) -> bool:
        """The judge would find it too, but only at the sizes and rank counts that reach the call."""
        flow = RankFlow(self.program)
        return any(
            flow.varies(arguments_of(site, operation)[name], site.function)
            for site, operation in self.operations.items()
            for name in OPERATIONS[operation].alike
        )

    def _call(self, site: Site, operation: str) -> Iterator[Edit]:
        arguments, ordered = arguments_of(site, operation), site.arguments
        yield site.callee.start, site.callee.end, f"{self.name}.{OPERATIONS[operation].method}"
        for dropped in (arguments[name] for name in ("comm", "config") if name in arguments):
            yield ordered[ordered.index(dropped) - 1].end, dropped.end, ""
        dtype = arguments["dtype"]
        if "reduction" in arguments and self._is_constant_type(dtype.text):
            yield dtype.start, dtype.end, f"cuco_ray::element<{dtype.text}>"

    def _is_constant_type(self, name: str) -> bool:
        """A literal, or a macro or a global constant that is nothing but literals."""
        if name not in self._constant_types:
            defined = rf"(?m)^(?:#\s*define\s+{name}\s+(.*)|(?:static )?const(?:expr)? ncclDataType_t {name} = (.*);)"
            found = re.findall(defined, self.program.code) if name.isidentifier() else []
            values = [(macro or constant).strip() for macro, constant in found] or [name]
            self._constant_types[name] = all(map(_LITERAL_TYPE.fullmatch, values))
        return self._constant_types[name]

    def _scratch_sites(self) -> list[Site]:
        """The Kernel's calls of ctx.scratch. One that may be the file's own method stays, and its memory is staged."""
        sites = (site for site in self.program.sites if site.name == "scratch" and site.is_method and site.arguments)
        return [site for site in sites if self.member.is_own(site.function) and not self.program.definitions(site)]

    def _scratch(self, site: Site) -> Iterator[Edit]:
        if (context := site.callee.get("argument")) and (operator := site.callee.get("operator")):
            yield context.start, context.start, f"{self.name}.scratch({'*' if operator.text == '->' else ''}"
            yield context.end, site.arguments[0].start, ", "

    def _chain_streams(self) -> Iterator[Edit]:
        """NCCL orders a communicator's calls across streams, and so must their replacement."""
        streams = [event.streams for run in Trace(self.program).runs for event in run if event.operation]
        names = frozenset().union(*streams)
        has_side_streams = any(re.match(r"side_stream|cudaStreamCreate", site.name) for site in self.program.sites)
        if has_side_streams and not (all(streams) and len(names) == 1 and "[]" not in min(names)):
            for function in self.program.functions:
                if function.owner == self.member.kernel and function.name in ("step", "prepare") and function.body:
                    yield function.body.start + 1, function.body.start + 1, f"\n    {self.name}.chain_streams();"
