"""A step graph as a baseline: cuBLAS, a kernel for each loop, and host NCCL."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from cuco_ray.codegen.cxx import TEMPLATES, Names, as_test, c_type, on_host, real_on_host
from cuco_ray.codegen.domain import Domain, count, points_of
from cuco_ray.codegen.functor import Functor, functor
from cuco_ray.model import graph
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.model.workload import Workload

_NCCL_TYPES = {"float8_e4m3fn": "Float8e4m3", "float8_e5m2": "Float8e5m2", "bool": "Uint8"}
_NCCL_TYPES |= {"int16": "Float16", "uint16": "Float16"}  # NCCL has none, and they are only moved
_QUOTED_LINES = 6


def baseline_source(workload: Workload) -> str:
    assert workload.step_graph
    return Baseline(workload, workload.step_graph).source()


class Baseline:
    """A fused kernel is written by a subclass, which has parts of its own in place of some nodes."""

    def __init__(self, workload: Workload, step_graph: graph.StepGraph) -> None:
        self.workload, self.variants = workload, step_graph.variants
        self.names = Names()
        self.dims = {name: self.names.new(name) for name in workload.shapes["default"]}
        self.tensors = {name: self.names.new(name) for name in workload.inputs | workload.outputs}
        self.members: dict[tuple[str, str], str] = {}  # by a temporary's name and dtype
        self.structs: dict[str, dict[str, Any]] = {}  # by a functor's pattern
        self.points = [points_of(workload.shapes, workload.ranks, variant.when) for variant in self.variants]
        self.domains = [Domain(points) for points in self.points]

    def source(self, **parts: object) -> str:
        symmetric = self._ranks_use_memory_alike()
        variants = [self.variant(variant, at, symmetric) for at, variant in enumerate(self.variants)]
        sizes = [
            domain.values(_elements(buffer)).max()
            for variant, domain in zip(self.variants, self.domains, strict=True)
            for buffer in variant.buffers.values()
        ]
        specs = self.workload.tensors
        used = {name for variant in self.variants for name in variant.buffers}
        steps = [each for v in variants for step in v["steps"] for each in (step, *step.get("otherwise", ()))]
        return TEMPLATES.get_template("baseline.cu.j2").render(
            parts,
            file=self.workload.function.file if self.workload.function else self.workload.name,
            kinds={each["kind"] for each in steps},
            transposes=any(each.get("transposes") for each in steps),
            wide=max(sizes, default=0) >= 1 << 30,
            structs=self.structs.values(),
            members=[(c_type(dtype), name) for (_, dtype), name in self.members.items()],
            dims=self.dims,
            tensors=[
                (name, c_type(specs[name].dtype), variable, name in self.workload.outputs)
                for name, variable in self.tensors.items()
                if name in used
            ],
            variants=variants,
            branches=[variant.when for variant in self.variants] != ["1"],
        )

    def _ranks_use_memory_alike(self) -> bool:
        """NCCL is fastest on symmetric memory, but then all ranks must pass the same places in it."""
        for variant, points in zip(self.variants, self.points, strict=True):
            transfers = [t for node in variant.nodes if isinstance(node, graph.Exchange) for t in node.transfers]
            views = [view for each in transfers for view in (each.send, each.recv) if view]
            texts = [text for view in views for text in (view.offset, *variant.buffers[view.buffer].shape)]
            takes_all = all({**point, "rank": rank} in points for point in points for rank in range(point["ranks"]))
            if not takes_all or any(re.search(r"\brank\b", text) for text in texts):
                return False
        return True

    def exchanged(self, variant: graph.Variant) -> set[str]:
        return {name for node in variant.nodes if isinstance(node, graph.Exchange) for name in node.reads | node.writes}

    def variant(self, variant: graph.Variant, number: int, symmetric: bool) -> dict[str, Any]:
        exchanged = self.exchanged(variant)
        pointers, temporaries = dict(self.tensors), []
        for name, owner in _owners(variant, self.tensors.keys() | exchanged).items():
            buffer = variant.buffers[owner]
            if owner not in pointers:
                if (owner, buffer.dtype) not in self.members:
                    self.members[owner, buffer.dtype] = self.names.new(owner)
                pointers[owner] = self.members[owner, buffer.dtype]
                size = on_host(_elements(buffer), self.dims)
                temporaries.append((pointers[owner], c_type(buffer.dtype), size, symmetric and owner in exchanged))
            pointers[name] = pointers[owner]
        steps = list(self.steps(variant, self.domains[number], pointers))
        when = as_test(variant.when, self.dims)
        return {"when": when, "temporaries": temporaries, "steps": steps, "pointers": pointers}

    def steps(self, variant: graph.Variant, domain: Domain, pointers: dict[str, str]) -> Iterator[dict[str, Any]]:
        def host(text: str) -> str:
            return on_host(text, self.dims)

        def view(each: graph.View | None) -> dict[str, Any] | None:
            if each is None:
                return None
            address = pointers[each.buffer] + ("" if each.offset == "0" else f" + {host(each.offset)}")
            return {"at": address, "shape": list(map(host, each.shape)), "strides": list(map(host, each.strides))}

        aside: list[graph.Exchange] = []  # running on the side stream
        for at, node in enumerate(variant.nodes):
            overlaps = isinstance(node, graph.Exchange) and _has_work_beside(node, variant.nodes[at + 1 :])
            if aside and not overlaps and (isinstance(node, graph.Exchange) or any(_conflict(node, e) for e in aside)):
                aside.clear()
                yield {"kind": "join", "quoted": []}
            step: dict[str, Any] = {"kind": node.kind, "node": node, "quoted": self.quoted(node.lines)}
            if isinstance(node, graph.Loop):
                made = functor(node, variant.buffers, domain, self.dims, pointers)
                fields = ", ".join([*(pointers[name] for name in made.buffers), *made.sizes])
                step["launch"] = made.launch(f"{self._struct(made, node)}({fields})")
                step["transposes"] = made.across is not None
            elif isinstance(node, graph.Exchange):
                if overlaps:
                    aside.append(node)
                    yield {"kind": "fork", "quoted": step.pop("quoted")}
                step |= {
                    "quoted": step.get("quoted", []),
                    "stream": "side" if overlaps else "ctx.stream",
                    "transfers": [],
                }
                for each in node.transfers:
                    dtype = next(variant.buffers[side.buffer].dtype for side in (each.send, each.recv) if side)
                    dtype = "uint8" if ITEM_SIZES[dtype] == 1 and not each.reduction else dtype
                    step["transfers"].append(
                        dict(each)
                        | {"send": view(each.send), "recv": view(each.recv), "count": host(each.count)}
                        | {"peer": each.peer and host(each.peer), "type": _NCCL_TYPES.get(dtype, dtype.capitalize())}
                    )
            else:
                step |= {"inputs": list(map(view, node.inputs)), "outputs": list(map(view, node.outputs))}
                step["scale"] = real_on_host(getattr(node, "scale", ""), self.dims)
            yield step
        if aside:
            yield {"kind": "join", "quoted": []}

    def _struct(self, made: Functor, loop: graph.Loop) -> str:
        new = {"name": f"Loop{len(self.structs) + 1}", "members": made.members, "quoted": self.quoted(loop.lines)}
        return str(self.structs.setdefault(made.pattern, new)["name"])

    def quoted(self, numbers: Sequence[int]) -> list[str]:
        """The user's lines, as comments that cannot become code or markers."""
        lines = self.workload.function.source.split("\n") if self.workload.function else []
        texts = [(number, lines[number - 1].strip()) for number in numbers if 0 < number <= len(lines)]
        safe = r"[^ -~]|\\|\?\?|/\*|\*/|EVOLVE|CUCO_|TODO"
        return [f"{number}: {re.sub(safe, '_', text)[:110]}" for number, text in texts[:_QUOTED_LINES]]


def _elements(buffer: graph.Buffer) -> Size:
    return count([Size.parse(extent) for extent in buffer.shape])


def _conflict(a: graph.Node, b: graph.Node) -> bool:
    return bool(a.writes & (b.reads | b.writes) or a.reads & b.writes)


def _has_work_beside(exchange: graph.Exchange, later: Sequence[graph.Node]) -> bool:
    """Whether the user's code overlaps it with a product or attention, as PyTorch would on NCCL's own stream."""
    for node in later if exchange.background else ():
        if isinstance(node, graph.Exchange) and not node.background:
            return False
        if not isinstance(node, graph.Exchange) and _conflict(node, exchange):
            return False
        if isinstance(node, graph.Product | graph.Attention):
            return True
    return False


def _owners(variant: graph.Variant, own: set[str]) -> dict[str, str]:
    """For each buffer, the one whose memory it has. Those not in `own` take over that of a like one that is done."""
    last = {name: at for at, node in enumerate(variant.nodes) for name in node.reads | node.writes}
    owners: dict[str, str] = {}
    busy_until: dict[str, int] = {}
    for at, node in enumerate(variant.nodes):
        for name in sorted((node.reads | node.writes) - owners.keys()):
            done = (other for other, end in busy_until.items() if end < at and name not in own)
            owners[name] = next((other for other in done if variant.buffers[other] == variant.buffers[name]), name)
            if name not in own:
                busy_until[owners[name]] = last[name]
    return owners
