"""The kernel of a CUDA baseline: the user's text, with each fused call of cuBLAS or NCCL handed to a part.

All but the last of a fusion's calls only leave their pointers with it. The last one starts the fused kernel.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from cuco_ray.codegen.cxx import on_host
from cuco_ray.frontends.cuda.step_graph import Call, SourceGraph
from cuco_ray.frontends.cuda.syntax import Program
from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.model.source import read_directive
from cuco_ray.search import blocks
from cuco_ray.search.fast_path.fusion.regions import Regions
from cuco_ray.search.fast_path.fusion.scope import TEMPLATES, dimension_names
from cuco_ray.search.fast_path.fusion.step import Step
from cuco_ray.search.fast_path.members import Edit, Member, Unlowerable, after_includes, edited, unused


def source(program: Program, read: SourceGraph, step: Step, dims: Sequence[str]) -> str:
    """Exchanges that no rule took are still host calls. Raises Unlowerable."""
    if any(re.match(r"side_stream|cudaStreamCreate", site.name) for site in program.sites):
        raise Unlowerable("it uses several streams, and a fused kernel needs all of the rank's SMs at once")
    if read_directive(program.source) or re.search(r"\bfused\s*(::|[({])", program.code):
        raise Unlowerable("it already declares a directive, or something named `fused`")
    regions, names = Regions([step], dims), dimension_names(dims)
    member = Member(program, unused("parts", r"\b", program.source), "fused::Parts")
    parts, edits, sites = [], list[Edit](), []
    for nodes, (name, region) in regions.of_steps[0].items():
        calls = [call for at in sorted(nodes) for call in read.calls[at]]
        wanted, methods = (
            {each.buffer: each for each in region.parameters if not each.is_window},
            list[dict[str, Any]](),
        )
        ops = [op for at in sorted(nodes) for op in _operations(step.nodes[at])]
        for call, op in zip(calls, ops, strict=True):
            alone = region.fusion.one_way and op in ("send", "recv")
            starts = alone or (call is calls[-1] and not (region.fusion.one_way and op == "product"))
            given = {buffer: wanted[buffer] for buffer in call.pointers if buffer in wanted}
            offsets = [call.pointers[buffer][1] for buffer in given]
            methods.append(
                {
                    "name": f"{name}_{op}",
                    "starts": starts,
                    "sends": op == "send" if alone else None,
                    "status": _status(program, call),
                    "pointers": [(each, _back(by, names)) for each, by in zip(given.values(), offsets, strict=True)],
                }
            )
            arguments = ", ".join(program.source[(a := call.pointers[buffer][0]).start : a.end] for buffer in given)
            test = f"{member.name}.{name}_part.fits()" if region.falls_back else ""
            edits += _replaced(call, f"{member.name}.{methods[-1]['name']}({arguments})", test)
        parts.append({"name": name, "parameters": region.parameters, "methods": methods})
        sites += [call.site for call in calls]

    glue = TEMPLATES.get_template("parts.cuh.j2").render(parts=parts)
    text, position = regions.text(step.backend, lambda lines: [], glue), after_includes(program)
    theirs = blocks.read_blocks(program.source)
    if theirs and not any(block.start <= position <= block.end for block in theirs):
        text = blocks.marked(text)
    return edited(program.source, [(position, position, text), *edits, *member.edits(sites)])


def _operations(node: graph.Node) -> list[str]:
    """One for each of its calls."""
    return [each.op for each in node.transfers] if isinstance(node, graph.Exchange) else [node.kind]


def _back(offset: Size, dims: dict[str, str]) -> str:
    return "" if offset == 0 else on_host(offset, dims)


def _status(program: Program, call: Call) -> str:
    """The type that the call has."""
    heads = [f.syntax.get("type") for f in program.definitions(call.site) if not f.is_macro]
    name = call.site.name
    own = "void" if call.site.is_method else "cublasStatus_t" if name.startswith("cublas") else "ncclResult_t"
    kind = heads[0].text if heads and heads[0] else own
    if kind not in ("void", "cublasStatus_t", "ncclResult_t"):
        raise Unlowerable(f"the helper {name} returns {kind}, which a fused part cannot stand in for")
    return kind


def _replaced(call: Call, text: str, test: str) -> Iterator[Edit]:
    assert call.site.argument_list
    start, end = call.site.callee.start, call.site.argument_list.end
    if test:
        yield from ((start, start, f"({test} ? {text} : "), (end, end, ")"))
    else:
        yield start, end, text
