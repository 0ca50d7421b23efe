"""The groups of ranks that cover a machine or a cluster: each node alone, and like nodes together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cuco_ray.backends.cuda.devices import Gpu
from cuco_ray.backends.cuda.machine import MAX_SHARING_RANKS
from cuco_ray.run.layout import Layout

_MOST_RANKS = 64  # of a Channel
_SIMULATED_RANKS = 4
_LARGE_GPU_BYTES = 32 << 30  # such a one has the SMs for as many ranks as may share it


@dataclass(frozen=True)
class Site:
    """One of Ray's nodes."""

    id: str
    resources: Mapping[str, float]
    gpu_bytes: int = 0
    gpu_uuids: tuple[str, ...] = ()

    def having(self, gpus: Sequence[Gpu]) -> "Site":
        least = min((gpu.memory_bytes for gpu in gpus), default=0)
        return replace(self, gpu_bytes=least, gpu_uuids=tuple(gpu.uuid for gpu in gpus[: self.gpus]))

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))

    @property
    def kind(self) -> tuple[str, ...]:
        return tuple(name for name in self.resources if name.startswith("accelerator_type:"))


@dataclass(frozen=True)
class Place:
    nodes: tuple[str, ...]
    gpus: int  # on each; none for the simulator
    ranks: int

    @property
    def backend(self) -> str:
        return "cuda" if self.gpus else "sim"

    @property
    def layout(self) -> Layout:
        bundle = {"CPU": 1.0} | ({"GPU": self.gpus} if self.gpus else {})
        return Layout(1, (bundle,) * len(self.nodes), None, self.nodes)

    def __str__(self) -> str:
        return (
            f"node {self.nodes[0][:8]}"
            if len(self.nodes) == 1
            else f"{len(self.nodes)} nodes, with {self.nodes[0][:8]}"
        )


def stand_ins(sites: Sequence[Site]) -> dict[str, Site]:
    """By id, the first node with the same GPUs. It is tried for them all, since they could only wait for each other."""
    first = {site.gpu_uuids or site.id: site for site in reversed(sites)}
    return {site.id: first[site.gpu_uuids or site.id] for site in sites}


def alone(site: Site) -> Place:
    if site.gpus == 1:
        return Place((site.id,), 1, MAX_SHARING_RANKS if site.gpu_bytes >= _LARGE_GPU_BYTES else 2)
    gpus = min(site.gpus, _MOST_RANKS)
    return Place((site.id,), gpus, gpus or _SIMULATED_RANKS)


def together(sites: Sequence[Site]) -> list[Place]:
    """No two of them share a node."""
    places = []
    for kind in dict.fromkeys(site.kind for site in sites):
        like = [site for site in sites if site.kind == kind][:_MOST_RANKS]
        gpus = min(_MOST_RANKS // len(like), *(site.gpus for site in like))
        nodes = tuple(site.id for site in (like if gpus else like[:2]))
        if len(nodes) > 1:
            places.append(Place(nodes, gpus, gpus * len(nodes) or _SIMULATED_RANKS))
    return places
