"""The kernel of a PyTorch step: its baseline's code, with a fused part in place of the nodes of each fusion."""

from collections.abc import Iterator, Sequence
from typing import Any

from cuco_ray.codegen.baseline import Baseline
from cuco_ray.codegen.cxx import c_type
from cuco_ray.codegen.domain import Domain
from cuco_ray.model import graph
from cuco_ray.model.workload import Workload
from cuco_ray.search.fast_path.fusion.regions import Regions
from cuco_ray.search.fast_path.fusion.scope import Region
from cuco_ray.search.fast_path.fusion.step import Step


def source(workload: Workload, steps: Sequence[Step]) -> str:
    """Exchanges that no rule took are still host calls."""
    return _Fused(workload, steps).text()


class _Fused(Baseline):
    def __init__(self, workload: Workload, steps: Sequence[Step]) -> None:
        self.backend, self.regions = steps[0].backend, Regions(steps, workload.shapes["default"])
        self.parts: dict[graph.Opaque, tuple[str, Region, list[graph.Node]]] = {}
        variants = [self._rewritten(step, number) for number, step in enumerate(steps)]
        super().__init__(workload, graph.StepGraph(variants=tuple(variants)))
        self.names.new("fused")
        self.objects: dict[str, str] = {}  # by namespace
        self.windows: dict[tuple[str, str], str] = {}  # by pointer and type

    def _rewritten(self, step: Step, number: int) -> graph.Variant:
        """All on one stream, since a fused kernel may need every SM at once."""
        nodes: list[graph.Node] = []
        for group in step.order():
            own = [step.nodes[at] for at in sorted(group)]
            own = [n.model_copy(update={"background": False}) if isinstance(n, graph.Exchange) else n for n in own]
            if group not in self.regions.of_steps[number]:
                nodes += own
                continue
            name, region = self.regions.of_steps[number][group]
            used = {each.buffer for each in region.parameters}
            used |= {buffer for node in own for buffer in node.reads | node.writes if region.falls_back}
            views = tuple(graph.View(buffer=buffer, shape=(), strides=()) for buffer in sorted(used))
            nodes.append(part := graph.Opaque(name=f"{number} {name}", inputs=views, outputs=views))
            self.parts[part] = name, region, own
        used = {buffer for node in nodes for buffer in node.reads | node.writes}
        buffers = {name: buffer for name, buffer in step.variant.buffers.items() if name in used}
        return graph.Variant(when=step.variant.when, buffers=buffers, nodes=tuple(nodes))

    def text(self) -> str:
        return self.source(
            fused=self.regions.text(self.backend, self.quoted), objects=self.objects, windows=self.windows
        )

    def _windowed(self, variant: graph.Variant) -> list[str]:
        regions = (self.parts[node][1] for node in variant.nodes if isinstance(node, graph.Opaque))
        return list(dict.fromkeys(each.buffer for region in regions for each in region.parameters if each.is_window))

    def exchanged(self, variant: graph.Variant) -> set[str]:
        return super().exchanged(variant) | set(self._windowed(variant))

    def variant(self, variant: graph.Variant, number: int, symmetric: bool) -> dict[str, Any]:
        made, windows = super().variant(variant, number, symmetric), []
        for buffer in self._windowed(variant):
            pointer, kind = made["pointers"][buffer], c_type(variant.buffers[buffer].dtype)
            own = [each for each in made["temporaries"] if each[0] == pointer]
            made["temporaries"] = [each for each in made["temporaries"] if each not in own]
            windows.append((self.windows[pointer, kind], pointer, kind, own[0][2] if own else "", buffer))
        names = [self.parts[node][0] for node in variant.nodes if isinstance(node, graph.Opaque)]
        return made | {"windows": windows, "objects": [self.objects[name] for name in names]}

    def steps(self, variant: graph.Variant, domain: Domain, pointers: dict[str, str]) -> Iterator[dict[str, Any]]:
        def plain(nodes: Sequence[graph.Node]) -> Iterator[dict[str, Any]]:
            return Baseline.steps(self, variant.model_copy(update={"nodes": tuple(nodes)}), domain, pointers)

        for node in variant.nodes:
            if not isinstance(node, graph.Opaque):
                yield from plain([node])
                continue
            name, region, own = self.parts[node]
            if name not in self.objects:
                self.objects[name] = self.names.new(f"{name}_part")
            arguments = []
            for each in region.parameters:
                key = pointers[each.buffer], c_type(variant.buffers[each.buffer].dtype)
                if each.is_window and key not in self.windows:
                    self.windows[key] = self.names.new(f"{key[0]}_window")
                arguments.append(self.windows[key] if each.is_window else key[0])
            call = {"kind": "part", "quoted": [], "object": self.objects[name], "arguments": arguments}
            yield call | {"otherwise": list(plain(own)) if region.falls_back else []}
