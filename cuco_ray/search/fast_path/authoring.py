"""Has a model write the baseline of a PyTorch step that no rule can lower, in the same loop that repairs a lowering."""

from cuco_ray.codegen.cxx import c_type
from cuco_ray.frontends.cuda.analysis import analyze
from cuco_ray.model.verdict import Verdict
from cuco_ray.model.workload import Workload
from cuco_ray.search.fast_path.rendering import render
from cuco_ray.search.fast_path.repair import Rewriter
from cuco_ray.search.protocols import Prompt


class Author(Rewriter):
    """Its judge must take a source as the workload's baseline, and check that against the function."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._their_blocks = workload, False
        self._original = render("unwritten.cu.j2", workload=workload, c_type=c_type)

    def _prompt(self, source: str, failures: list[str]) -> Prompt:
        task = render("authoring.md.j2", workload=self._workload, source=source, failures=failures)
        return Prompt("repair" if failures[1:] else "lowering", ({"role": "user", "content": task},), temperature=0.2)

    def _shortfall(self, source: str) -> Verdict | None:
        if analyze(source).calls:
            return None
        return Verdict.rejected("propose", "no communication", "a baseline makes its transfers by host NCCL calls")
