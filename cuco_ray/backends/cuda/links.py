"""Measures the links between a group's ranks, in turns in which every rank has one partner."""

import itertools
from collections.abc import Callable
from typing import Any

from cuco_ray.backends.cuda.machine import Seating
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.model.hardware import Link

MOST_TURNS = 16  # which is every pair of up to as many ranks


def measure(seating: Seating, turns: int, take: Callable[[int], list[list[dict[str, float]]]]) -> dict[str, Any]:
    """Fields of Hardware. `take` gives one turn's figures, for each node and each of its ranks. Raises Trouble."""
    ranks, pairs = seating.ranks, list[Link]()
    for turn in range(1, 1 + min(turns, ranks)):
        partners = {rank: other for rank in range(ranks) if (other := (turn - rank) % ranks) != rank}
        if seating.loopback or not partners:
            continue
        try:
            figures = list(itertools.chain(*take(turn)))
        except Trouble as trouble:
            named = ", ".join(f"{rank} with {other}" for rank, other in partners.items() if rank < other)
            raise Trouble.machine(f"An exchange between ranks failed ({named}). {trouble}") from None
        pairs += (Link(source=rank, target=other, **figures[rank]) for rank, other in partners.items())
    return {
        "pairs": tuple(sorted(pairs, key=lambda link: (link.source, link.target))),
        "link_gb_per_s": min((link.gb_per_s for link in pairs), default=None),
        "link_latency_us": max((link.latency_us for link in pairs), default=None),
    }
