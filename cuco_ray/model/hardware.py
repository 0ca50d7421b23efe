"""What an evaluator group runs on. It limits the design space and goes into prompts."""

from typing import Literal

from cuco_ray.model.base import Record

Timing = Literal["measured", "modelled", "self-reported"]


class Link(Record):
    """From one rank to another, measured while every rank exchanges data with a partner."""

    source: int
    target: int
    gb_per_s: float
    latency_us: float


class Hardware(Record):
    topology: str  # such as "4 ranks sharing one NVIDIA H100, 24 SMs each"
    timing: Timing
    gpu: str
    arch: str  # such as sm_90a
    ranks: int
    nodes: int = 1
    sms: int  # per rank
    shared_gpu: bool = False
    lsa_team_size: int  # 0 when NCCL offers no device API
    gin: Literal["none", "loopback", "native"] = "none"  # loopback can check a kernel but not time it
    multimem: bool = False
    peer_atomics: bool = True  # GPUs that only PCIe joins may have no atomics on each other's memory
    nccl: str = ""
    memory_bytes: int = 0
    shared_memory_bytes: int = 0  # the most that one block may have
    l2_bytes: int = 0
    links: tuple[str, ...] = ()  # NVLink and NIC topology, in words
    pairs: tuple[Link, ...] = ()
    link_latency_us: float | None = None  # these two are of the slowest pair, in one direction
    link_gb_per_s: float | None = None
    baseline_form: str = ""  # the fastest way found to run the baseline
    left_out: dict[str, str] = {}  # what NCCL offers here and yet does not work, such as "gin", with the reason

    @property
    def portable_loops(self) -> bool:
        """Whether the tile loops of gemm.cuh and attention.cuh are Ampere's, for lack of Hopper's instructions."""
        return self.arch.startswith("sm_") and self.arch.rstrip("af") != "sm_90"

    def pairs_by_kind(self) -> dict[str, list[Link]]:
        """Under words that complete "Links ..."."""
        kinds: dict[str, list[Link]] = {}
        local = self.ranks // self.nodes
        for link in self.pairs:
            where = "within a node" if link.source // local == link.target // local else "between nodes"
            means = "stores" if self.lsa_team_size >= self.ranks else "NCCL's sends"
            kinds.setdefault(f"{'on the one GPU' if self.shared_gpu else where}, by {means}", []).append(link)
        return kinds

    def describe_pairs(self) -> list[str]:
        def span(values: list[float]) -> str:
            return " to ".join(dict.fromkeys(f"{value:.1f}" for value in (min(values), max(values))))

        return [
            f"Links {kind}: {span([one.gb_per_s for one in links])} GB/s, {span([one.latency_us for one in links])} µs."
            for kind, links in self.pairs_by_kind().items()
        ]
