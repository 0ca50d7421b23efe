"""Element-wise or row-wise work, or a change of layout, beside a collective: do it on the way in or out.

Beside a product, the rules on products take such a loop into their epilogue, and then name this rule too.
"""

from cuco_ray.search.fast_path.fusion import chain, relay
from cuco_ray.search.fast_path.fusion.step import Fusion, Misfit, Step

NAME = "on_the_way"


def match(step: Step, at: int) -> Fusion | None:
    found = chain.grown(step, at)
    move = found.moves[at]
    # Alone, it still spares a copy: the plain lowering stages both sides if the result has no window.
    spares_a_copy = relay.is_pulled(found, at) and not step.is_reachable(move.recv) and move.op != "reduce_scatter"
    if len(found.nodes) == 1 and not (spares_a_copy and move.send.buffer != move.recv.buffer):
        raise Misfit("no loop beside it keeps to its rows or elements")
    return relay.fusion(found, [NAME])
