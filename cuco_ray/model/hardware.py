"""What an evaluator group runs on. It limits the design space and goes into prompts."""

from typing import Literal

from cuco_ray.model.base import Record

Timing = Literal["measured", "modelled", "self-reported"]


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
    link_latency_us: float | None = None
    link_gb_per_s: float | None = None
    baseline_form: str = ""  # the fastest way found to run the baseline
