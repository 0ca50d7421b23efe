"""Rewrites a kernel's host NCCL calls as calls of `Collectives` (collectives.cuh), leaving the rest as it was."""

import re
from collections.abc import Iterator

from cuco_ray.frontends.cuda.analysis import indirect_uses, pasted_uses
from cuco_ray.frontends.cuda.dataflow import Trace, arguments_of, operation_of
from cuco_ray.frontends.cuda.operations import GROUP_METHODS, OPERATIONS
from cuco_ray.frontends.cuda.rank_flow import RankFlow
from cuco_ray.frontends.cuda.syntax import Function, Program, Site, Syntax
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.source import code_only, read_directive, with_directive
from cuco_ray.model.workload import Workload
from cuco_ray.search import blocks
from cuco_ray.search.design_space import conservative
from cuco_ray.search.fast_path.rendering import render

Edit = tuple[int, int, str]  # source[start:end] becomes the text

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


class Unlowerable(Exception):
    """The rules do not reach this source. The message names the call and the reason."""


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
    for start, end, text in sorted(set(rewrite.edits()), reverse=True):
        source = source[:start] + text + source[end:]
    return with_evolve_block(source)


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
        self.name = _unused("collectives", r"\b", program.source)
        self.prefix = _unused(
            "comm", r"_(?:tuning|threads|bytes_per_thread|mailbox_kib|early_launch)\b", program.source
        )
        self.operations = {site: op for site in program.sites if (op := operation_of(program, site))}
        self.groups = [site for site in program.sites if site.name in GROUP_METHODS and not site.is_method]
        self._refuse_what_is_beyond()
        declaration = re.search(r"\bCUCO_KERNEL\s*\(\s*(?:\w*::)*(\w+)", program.code)
        self.kernel = declaration[1] if declaration else ""
        if self.kernel not in program.classes:
            raise Unlowerable("CUCO_KERNEL does not name a struct that this file defines")

    def edits(self) -> Iterator[Edit]:
        yield self._preamble()
        yield from self._member()
        for site, operation in self.operations.items():
            yield from self._call(site, operation)
        for site in self.groups:
            yield site.callee.start, site.callee.end, f"{self.name}.{GROUP_METHODS[site.name]}"
        for site in self._scratch_sites():
            yield from self._scratch(site)
        yield from self._hand_to_helpers()
        yield from self._chain_streams()

    def _refuse(self, at: Syntax, name: str, reason: str) -> Unlowerable:
        return Unlowerable(f"{name} on line {self.program.line(at.start)} cannot be lowered: {reason}")

    def _refuse_what_is_beyond(self) -> None:
        for mention in indirect_uses(self.program):
            raise self._refuse(mention, mention.text, "it is not called directly, or the code does not parse")
        for use, name in pasted_uses(self.program):
            raise self._refuse(use, name, f"{use.text} builds its name with ##")
        if not self.operations:
            raise Unlowerable("there is no host NCCL call that moves data")
        for site in self.program.sites:
            if site.name in _BEYOND_RULES and self._is_reached(site.function):
                raise self._refuse(site.callee, site.name, _BEYOND_RULES[site.name])
        for site, operation in self.operations.items():
            if not arguments_of(site, operation):
                raise self._refuse(site.callee, operation, "its arguments cannot be told apart")

    def _is_reached(self, function: Function) -> bool:
        """Whether a member of a class, or code outside any function, leads to it."""
        users = [function]
        for user in users:  # the list grows
            users += {site.function for site in self.program.sites if site.name == user.name} - set(users)
        return any(user.owner or not user.name for user in users)

    def _is_member(self, function: Function) -> bool:
        twins = (twin for twin in self.program.named.get(function.name, ()) if twin.owner == self.kernel)
        return function.owner == self.kernel and not any(twin.has_specifier("static") for twin in twins)

    def _preamble(self) -> Edit:
        source, code = self.program.source, self.program.code
        declared = re.search(r"\bCUCO_DIRECTIVE\s*\([^()]*\)\s*;[^\n]*\n", code)
        position = declared.end() if declared else 0
        for child in () if declared else self.program.root.children:
            if child.kind == "preproc_include":
                position = code.rfind("\n", 0, child.end) + 1
            elif child.kind not in ("preproc_def", "preproc_function_def", "preproc_call"):
                break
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

    def _member(self) -> Iterator[Edit]:
        """It comes first, so that the other members can take their scratch from it."""
        body = self.program.classes[self.kernel].get("body")
        constructors = [f for f in self.program.named.get(self.kernel, ()) if f.body and f.parameters]
        if not body or len(constructors) != 1:
            raise Unlowerable(f"{self.kernel} needs exactly one constructor that takes the context")
        yield (
            body.start + 1,
            body.start + 1,
            f"\n  {'mutable ' if self._is_used_in_const() else ''}{_TYPE} {self.name};",
        )

        constructor = constructors[0]
        parameter = constructor.parameters[0]
        if not parameter.name:
            yield parameter.end, parameter.end, " ctx"
        tensors = ", ".join(f'"{name}"' for name in self.workload.inputs | self.workload.outputs)
        initialiser = f"{self.name}({parameter.name or 'ctx'}, {{{tensors}}}, {self.prefix}_tuning)"
        if (others := constructor.syntax.child("field_initializer_list")) and others.children:
            first = others.children[0].start
            column = first - self.program.source.rfind("\n", 0, first) - 1
            yield first, first, initialiser + (",\n" + " " * column if column < 20 else ", ")
        elif constructor.body:
            yield constructor.body.start, constructor.body.start, f": {initialiser} "

    def _is_used_in_const(self) -> bool:
        """Whether a const member function would use the object, itself or through others."""
        users = list({site.function for site in (*self.operations, *self.groups, *self._scratch_sites())})
        for function in users:  # the list grows
            users += {site.function for site in self._callers(function)} - set(users)
        return any(function.is_const and self._is_member(function) for function in users)

    def _callers(self, function: Function) -> list[Site]:
        """Of any of its overloads."""
        sites = (site for site in self.program.sites if site.name == function.name)
        return [site for site in sites if any(f.key == function.key for f in self.program.definitions(site))]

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
        return [site for site in sites if self._is_member(site.function) and not self.program.definitions(site)]

    def _scratch(self, site: Site) -> Iterator[Edit]:
        if (context := site.callee.get("argument")) and (operator := site.callee.get("operator")):
            yield context.start, context.start, f"{self.name}.scratch({'*' if operator.text == '->' else ''}"
            yield context.end, site.arguments[0].start, ", "

    def _hand_to_helpers(self) -> Iterator[Edit]:
        """Functions outside the Kernel that communicate get the object as a first parameter."""
        users = [*self.operations, *self.groups]
        helpers: set[tuple[str, ...]] = set()  # overloads are treated alike
        for user in users:  # the list grows
            function = user.function
            if self._is_member(function) or function.key in helpers:
                continue
            if function.name in ("", function.owner):
                raise self._refuse(user.callee, user.name, "it is in an operator, a constructor or no function at all")
            helpers.add(function.key)
            callers = self._callers(function)
            users += callers
            if not function.is_macro:  # a macro sees the object wherever it is used
                twins = (twin for twin in self.program.named[function.name] if twin.key == function.key)
                yield from (_prepend(twin.parameter_list, f"{_TYPE}& {self.name}") for twin in twins)
                yield from (_prepend(site.argument_list, self.name) for site in callers)
        closures = {closure: user.function for user in users for closure in user.context.lambdas}
        for closure, function in closures.items():
            captures = closure.get("captures")
            if captures and not re.match(r"\[\s*&\s*[],]", captures.text):
                wanted = "this" if self._is_member(function) else f"&{self.name}"
                if not re.search(rf"{wanted}\b", captures.text):
                    yield captures.end - 1, captures.end - 1, f", {wanted}" if captures.children else wanted

    def _chain_streams(self) -> Iterator[Edit]:
        """NCCL orders a communicator's calls across streams, and so must their replacement."""
        streams = [event.streams for run in Trace(self.program).runs for event in run if event.operation]
        names = frozenset().union(*streams)
        has_side_streams = any(re.match(r"side_stream|cudaStreamCreate", site.name) for site in self.program.sites)
        if has_side_streams and not (all(streams) and len(names) == 1 and "[]" not in min(names)):
            for function in self.program.functions:
                if function.owner == self.kernel and function.name in ("step", "prepare") and function.body:
                    yield function.body.start + 1, function.body.start + 1, f"\n    {self.name}.chain_streams();"


def _unused(name: str, ending: str, source: str) -> str:
    while re.search(rf"\b{name}{ending}", code_only(source)):
        name = f"device_{name}"
    return name


def _prepend(brackets: Syntax | None, text: str) -> Edit:
    if brackets is None:
        raise Unlowerable("a function that communicates shares its name with a macro")
    if not brackets.children or brackets.children[0].text == "void":
        return brackets.start + 1, brackets.end - 1, text
    return brackets.start + 1, brackets.start + 1, f"{text}, "
