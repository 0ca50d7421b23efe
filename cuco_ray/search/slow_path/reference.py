"""What prompts say of each part, taken from its headers.

A part's header opens with a comment: a title, rules, and after `Example:` a whole kernel. Its page is that comment
and every public declaration with the comments on it. To add a part, write such a header and give it a row in PARTS.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

from cuco_ray import parts
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job

Wanted = Callable[[Job, Hardware], object]


def _if_baseline_has(*patterns: str) -> Wanted:
    def wanted(job: Job, _: Hardware) -> bool:
        code = "\n".join([job.workload.baseline, *job.workload.headers.values()])
        return all(re.search(pattern, code, re.IGNORECASE) for pattern in patterns)

    return wanted


@dataclass(frozen=True)
class Part:
    name: str  # of its header
    also: tuple[str, ...] = ()  # headers whose declarations belong on its page
    wanted: Wanted = lambda job, hardware: True


_PRODUCT = r"blas|\bgemm\b|loops_product\.cuh"
PARTS = (  # the most useful first, since a short context drops the last
    Part("channel", ("channel_memory", "watchdog")),
    Part("memory", ("vector",)),
    Part("loops", ("loops_product", "loops_across", "loops_order", "loops_attention"), _if_baseline_has(r"loops\.cuh")),
    Part("gemm", ("gemm_tiles",), _if_baseline_has(_PRODUCT)),
    Part("gemm_gather", (), _if_baseline_has(_PRODUCT, "all_?gather")),
    Part("gemm_sum", (), _if_baseline_has(_PRODUCT, "all_?reduce|reduce_?scatter")),
    Part("attention", (), _if_baseline_has(r"attention\.cuh")),
    Part("channel_mailbox", (), lambda _, hardware: hardware.lsa_team_size >= hardware.ranks),
    Part("relay", ("relay_spans", "relay_mail", "loops_quick"), _if_baseline_has(r"loops\.cuh")),
    Part("gemm_loops", (), _if_baseline_has(r"loops_product\.cuh")),
    Part("collectives"),
    Part("multimem", (), lambda _, hardware: hardware.multimem and "multimem" not in hardware.left_out),
    Part("blas", (), _if_baseline_has(_PRODUCT)),
)

_CUDA = Language(tree_sitter_cuda.language())
_NOISE = re.compile(r"__forceinline__ |  // namespace .*")
_INTERNAL = re.compile(
    r"#|static_assert|friend |template <[^;{]*> (?:friend )?class \w+;|namespace (?:cuco_ray::)?(?:detail|ptx)\b"
)
_SCOPES = ("namespace_definition", "class_specifier", "struct_specifier")


def pages(job: Job, hardware: Hardware) -> dict[str, str]:
    """Markdown for each part that bears on this job, from the headers that the job builds with."""
    headers = job.parts or parts.installed()
    usable = [part for part in PARTS if not job.workload.standalone and _path(part.name) in headers]
    if hardware.portable_loops:  # so that a short context does not drop cuBLAS
        usable.sort(key=lambda part: part.name not in ("channel", "blas"))
    return {part.name: page(part, headers) for part in usable if part.wanted(job, hardware)}


def page(part: Part, headers: Mapping[str, str]) -> str:
    title, _, rules = _opening(headers[_path(part.name)])[0].partition("\n")
    paths = [_path(name) for name in (*part.also, part.name) if _path(name) in headers]
    declared = (f"// <{path}>\n" * (len(paths) > 1) + interface(headers[path]) for path in paths)
    blocks = ["\n".join(declared), example(headers[_path(part.name)])]
    fenced = "".join(f"\n```cuda\n{block.strip()}\n```\n" for block in blocks if block)
    return f"# `<{_path(part.name)}>`: {title}\n\n{rules.strip()}\n{fenced}"


def example(header: str) -> str:
    """The kernel in the opening comment, under its description, or nothing."""
    shown = _opening(header)[1]
    return shown and "//" + re.sub(r"(?m)^  ", "", shown) + "\n"


def interface(header: str) -> str:
    """The public declarations and their comments, with no bodies. What stands inside an #if is not public."""
    code = _NOISE.sub("", header.partition("#pragma once\n")[2]).encode()
    kept = b"".join(_members(Parser(_CUDA).parse(code).root_node, code)).decode()
    return re.sub(r"\n\s*\n", "\n", kept).strip()


def _path(name: str) -> str:
    return f"cuco_ray/{name}.cuh"


def _opening(header: str) -> tuple[str, str]:
    comment = re.sub(r"(?m)^// ?", "", header.partition("\n#pragma once")[0])
    prose, _, shown = comment.partition("\nExample:")
    return prose, shown


def _members(scope: Node, code: bytes, public: bool = True) -> Iterator[bytes]:
    """A comment shares the fate of the declaration on its line, or else of the next one."""
    comments, shown, end = b"", False, scope.start_byte
    for node in scope.children:
        gap, text, end = code[end : node.start_byte], code[node.start_byte : node.end_byte], node.end_byte
        if node.type == "comment" and b"\n" in gap:
            comments += gap + text
        elif node.type in ("comment", ";"):
            yield gap + text if shown else b""
        elif node.type == "access_specifier":
            public = text == b"public"
            yield b"\n public:" if public else b""
        elif node.type not in ("{", "}", ":"):
            shown = public and not _INTERNAL.match(text.decode())
            yield comments + gap + _declaration(node, code) if shown else b""
            comments = b""


def _declaration(node: Node, code: bytes) -> bytes:
    inner = node.children[-1] if node.type == "template_declaration" else node
    if inner.type == ";":
        inner = node.children[-2]
    body = inner.child_by_field_name("body")
    if body and inner.type == "function_definition":
        start = next(child for child in inner.children if child.type == "field_initializer_list" or child == body)
        return code[node.start_byte : start.start_byte].rstrip() + b";"
    if body and inner.type in _SCOPES:
        members = b"".join(_members(body, code, inner.type != "class_specifier"))
        if inner.type == "namespace_definition":
            return members
        return code[node.start_byte : body.start_byte + 1] + members + b"\n" + code[body.end_byte - 1 : node.end_byte]
    return code[node.start_byte : node.end_byte]
