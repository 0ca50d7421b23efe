"""Barriers that a neighbour makes needless are dropped. It claims no nodes: the other rules ask it as they write.

A rank whose peers read its buffer must learn that they have finished before it writes there again. Any collective of
all ranks in between tells it so, since a peer takes part in that only after its earlier kernels. Collectives of one
chain that do not depend on each other also share their trip between the ranks.
"""

from cuco_ray.model import graph
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion.step import AMONG_ALL, Fusion, Move, Step

NAME = "needless_barriers"


def meets_again(step: Step, fusion: Fusion, move: Move) -> bool:
    """Whether all ranks meet after the fusion, and before anything writes what `move` sends."""
    groups = step.order()
    here = groups.index(fusion.nodes)
    # The caller may write a tensor between steps, but a temporary rests until the next step's writer.
    is_temporary = any(move.send.buffer in each for each in step.writes) and move.send.buffer not in step.kept
    for group in groups[here + 1 :] + groups[:here] * is_temporary:
        if any(move.send.buffer in step.writes[at] for at in group):
            return False
        if any(_is_barrier(step, step.nodes[at]) for at in group):
            return True
    return False


def _is_barrier(step: Step, node: graph.Node) -> bool:
    transfers = node.transfers if isinstance(node, graph.Exchange) else ()
    return any(each.op in AMONG_ALL and step.domain.at_most(1, Size.parse(each.count)) for each in transfers)
