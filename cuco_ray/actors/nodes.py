"""Ray's nodes one by one, for `doctor`."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cuco_ray.actors.placement import outcome
from cuco_ray.actors.pool import builder


def working() -> dict[str, dict[str, float]]:
    """The resources of each node that a builder or an evaluator could get, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]}


async def call_on(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """It reserves nothing, so a busy node answers too. Raises Fault."""
    strategy: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=strategy)(builder)
    return await outcome(task.remote(function, *arguments))
