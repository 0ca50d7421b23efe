"""A reduce-scatter, local work and an all-gather: one kernel that sums a piece, works on it and hands it round."""

from cuco_ray.model import graph
from cuco_ray.search.fast_path.fusion import chain, relay
from cuco_ray.search.fast_path.fusion.step import Fusion, Misfit, Step

NAME = "scatter_work_gather"


def match(step: Step, at: int) -> Fusion | None:
    gathers = _gathers_after(step, at) if _is(step, at, "reduce_scatter") else []
    if not gathers:
        return None
    found = chain.grown(step, at)
    if not found.moves.keys() & gathers:
        raise Misfit("the work between them mixes more than a few rows")
    return relay.fusion(found, [NAME])


def _is(step: Step, at: int, op: str) -> bool:
    return isinstance(node := step.nodes[at], graph.Exchange) and node.transfers[0].op == op


def _gathers_after(step: Step, at: int) -> list[int]:
    """Those that send what loops make of its result."""
    derived, found = set(step.writes[at]), []
    for later in (later for later in range(at + 1, len(step.nodes)) if step.reads[later] & derived):
        if isinstance(step.nodes[later], graph.Loop):
            derived |= step.writes[later]
        elif _is(step, later, "all_gather"):
            found.append(later)
    return found
