"""The CUDA of all fusions of a kernel, which goes ahead of the Kernel whichever front end that comes from."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from cuco_ray.codegen.cxx import Names
from cuco_ray.model import graph
from cuco_ray.model.directive import CommBackend
from cuco_ray.search.design_space import conservative
from cuco_ray.search.fast_path.fusion.scope import TEMPLATES, Region, Scope, dimension_names
from cuco_ray.search.fast_path.fusion.step import Misfit, Step


class Regions:
    """Raises Misfit if ranks that run different variants would not meet in the same way."""

    def __init__(self, steps: Sequence[Step], dims: Iterable[str]) -> None:
        self._steps, self._dims, self._names = steps, dimension_names(dims), Names()
        self._written: dict[str, tuple[str, Region, Step]] = {}  # by body: variants often have the same
        self.of_steps = [self._of(step) for step in steps]
        courses = {step.variant.when: _course(step, own) for step, own in zip(steps, self.of_steps, strict=True)}
        if any(courses[step.variant.when] != courses[other.variant.when] for step in steps for other in step.siblings):
            raise Misfit("the ranks do different work beside it")

    def _of(self, step: Step) -> dict[frozenset[int], tuple[str, Region]]:
        """By its nodes, each with its namespace. The variants' first fusions of a kind share knobs, and so on."""
        found, seen = {}, Counter[str]()
        for fusion in sorted(step.fusions, key=lambda fusion: min(fusion.nodes)):
            seen[fusion.stem] += 1
            name = fusion.stem + (str(seen[fusion.stem]) if seen[fusion.stem] > 1 else "")
            region = Scope(step, self._dims, name).region(fusion)
            if region.body not in self._written:
                self._written[region.body] = self._names.new(name), region, step
            found[fusion.nodes] = self._written[region.body][0], region
        return found

    def text(self, backend: CommBackend, quote: Callable[[Sequence[int]], list[str]], glue: str = "") -> str:
        """`quote` gives comments for the user's lines. `glue` ends the namespace."""
        written = self._written.values()
        knobs = {knob.name: knob for _, region, _ in reversed(written) for knob in region.knobs}
        largest = max(step.domain.values(step.elements(name)).max() for step in self._steps for name in step.buffers)
        issuer = "cta" if backend == "lsa" else "warp"
        return TEMPLATES.get_template("regions.cuh.j2").render(
            includes=sorted({header for _, region, _ in written for header in region.includes}),
            directive=conservative(backend).model_copy(update={"placement": "fused", "issuer": issuer}),
            knobs=sorted(knobs.values(), key=lambda knob: knob.name),
            wide=largest >= 1 << 30,
            dims=self._dims,
            regions=[
                (name, region, quote(sorted({line for at in region.fusion.nodes for line in step.nodes[at].lines})))
                for name, region, step in written
            ],
            glue=glue,
        )


def _course(step: Step, regions: dict[frozenset[int], tuple[str, Region]]) -> list[object]:
    """What the peers see of it, in order."""
    found: list[object] = []
    for group in step.order():
        if group in regions:
            found.append(regions[group][1].protocol)
        elif isinstance(node := step.nodes[min(group)], graph.Exchange):
            found.append(node.transfers[0].op.replace("recv", "send"))
    return found
