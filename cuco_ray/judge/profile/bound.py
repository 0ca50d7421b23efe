"""The least time that arithmetic, memory and links leave to any kernel."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from cuco_ray.model.hardware import Hardware
from cuco_ray.model.links import memory_gb_per_s
from cuco_ray.model.profile import Bound, Matrix
from cuco_ray.model.trace import Trace
from cuco_ray.model.workload import Workload

_LAUNCH_US = 3


@dataclass(frozen=True)
class Rates:
    """Of one rank, per microsecond. 0 is unknown."""

    memory: float
    link: float  # within its team
    link_latency_us: float
    launch_us: float  # from the step's start to a kernel's first load
    team_size: int
    network: float = 0  # to other teams
    cache_bytes: int = 0  # stores may stay there when the step ends
    tensor_flops: float = 0  # with these two the arithmetic is counted, and without them it is timed
    instructions: float = 0

    @classmethod
    def of_gpu(cls, hardware: Hardware) -> Self:
        """Its links count as fast as the fastest that was measured, so that the bound holds for all."""
        sharing = hardware.ranks if hardware.shared_gpu else 1
        return cls(
            memory=1000 * memory_gb_per_s(hardware.gpu) / sharing,
            link=1000 * max([hardware.link_gb_per_s or 0, *(link.gb_per_s for link in hardware.pairs)]),
            link_latency_us=min([hardware.link_latency_us or 0, *(link.latency_us for link in hardware.pairs)]),
            launch_us=_LAUNCH_US,
            team_size=hardware.ranks // hardware.nodes,
            network=1000 * (hardware.link_gb_per_s or 0) * (hardware.nodes > 1),
            cache_bytes=hardware.l2_bytes // sharing,
        )


def bound_of(workload: Workload, dims: Mapping[str, int], baseline: Trace, link_bytes: Matrix, rates: Rates) -> Bound:
    ranks = range(baseline.ranks)
    memory = [_memory_us(workload, dims, baseline, rank, rates) for rank in ranks]
    arithmetic = [_arithmetic_us(baseline, rank, rates) for rank in ranks]
    broadcasts = any("cast" in task.name for task in baseline.tasks)
    link = link_us(link_bytes, rates, relayed=broadcasts)
    latency = rates.launch_us + rates.link_latency_us * (baseline.ranks > 1)
    return Bound(arithmetic_us=max(arithmetic), memory_us=max(memory), link_us=link, latency_us=latency)


def link_us(link_bytes: Matrix, rates: Rates, *, relayed: bool = False) -> float:
    """Of the busiest link. What is `relayed` need leave its source only once."""
    loads = Counter[tuple[int, bool, bool]]()
    for source, row in enumerate(link_bytes):
        for target, size in enumerate(row):
            far = bool(rates.network) and source // rates.team_size != target // rates.team_size
            loads[target, far, False] += size
            loads[source, far, True] += 0 if relayed else size
    # A team can share out what all its members need from another.
    speeds = {False: rates.link, True: rates.network * rates.team_size}
    return max((size / speeds[far] for (_, far, _), size in loads.items() if speeds[far]), default=0)


def _memory_us(workload: Workload, dims: Mapping[str, int], baseline: Trace, rank: int, rates: Rates) -> float:
    """Each input is read once and each output written once, unless the baseline makes do with less."""
    ranks = baseline.ranks
    read = sum(spec.bytes(dims) for spec in workload.inputs.values() if workload.has_role(spec.role, rank, ranks))
    outputs = [spec for spec in workload.outputs.values() if workload.has_role(spec.role, rank, ranks)]
    written = sum(spec.bytes(dims) for spec in outputs if not spec.valid_rows)
    least = read + max(written - rates.cache_bytes, 0)
    counted = sum(task.memory_bytes for task in baseline.tasks if task.rank == rank)
    return min(least, counted or least) / rates.memory if rates.memory else 0


def _arithmetic_us(baseline: Trace, rank: int, rates: Rates) -> float:
    tasks = [task for task in baseline.tasks if task.rank == rank]
    if rates.tensor_flops:
        products = sum(task.tensor_flops for task in tasks) / rates.tensor_flops
        return max(products, sum(task.instructions for task in tasks if not task.tensor_flops) / rates.instructions)
    return sum(max(task.end - task.start - rates.launch_us, 0) for task in tasks if task.kind == "library")
