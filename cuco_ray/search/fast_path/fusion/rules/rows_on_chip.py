"""Small collectives between passes over the same rows: a block keeps its rows in cache, and uses the mailbox."""

from cuco_ray.codegen.domain import count
from cuco_ray.model import graph
from cuco_ray.search.fast_path.fusion import chain, indexing, relay
from cuco_ray.search.fast_path.fusion.step import Fusion, Misfit, Step

NAME = "rows_on_chip"


def match(step: Step, at: int) -> Fusion | None:
    writers = [step.writer(at, name) for name in sorted(step.reads[at])]
    passes = [w for w in writers if w is not None and isinstance(loop := step.nodes[w], graph.Loop) and loop.row_wise]
    if not passes or not _is_small(step, at, passes[0]):
        return None
    found = chain.grown(step, at)
    if passes[0] not in found.members or not found.by_mail(at):
        raise Misfit("the pass before it has too few rows to keep the GPU busy")
    if not any(found.leads_to(at, other) for other in found.members):
        raise Misfit("no pass over the same rows follows")
    return relay.fusion(found, [NAME])


def _is_small(step: Step, at: int, source: int) -> bool:
    """Whether it sends a few values for each row, and not the rows."""
    loop = step.nodes[source]
    assert isinstance(loop, graph.Loop)
    sent = max(step.domain.typical(step.elements(name)) for name in step.reads[at])
    return sent < step.domain.typical(count(indexing.sizes(loop.extents)))
