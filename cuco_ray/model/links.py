"""The links that a search can aim at, and what common GPUs have."""

import re
from dataclasses import dataclass

from cuco_ray.model.hardware import Hardware
from cuco_ray.model.settings.judge import JudgeSettings


@dataclass(frozen=True)
class RealLink:
    name: str
    gb_per_s: float  # out of one GPU
    latency_us: float = 0.6

    def __str__(self) -> str:
        return f"{self.name} ({self.gb_per_s:g} GB/s)"


# What NCCL's own model expects of them (topo.h, tuning.cc), which is below their nominal rates.
LINKS = {
    "nvlink3": RealLink("NVLink 3", 12 * 20.0),
    "nvlink4": RealLink("NVLink 4", 370.8),
    "nvlink5": RealLink("NVLink 5", 721.8),
    "pcie4": RealLink("PCIe 4", 24, 2),
    "pcie5": RealLink("PCIe 5", 48, 2),
    "roce": RealLink("RoCE", 50, 5),
}
# By the GPU's name, the first that matches: its link, and its memory's nominal GB/s or 0.
_GPUS = {
    r"B[123]00": ("nvlink5", 8000),
    r"H[128]00.*(PCIe|NVL)|RTX (50|PRO)": ("pcie5", 0),
    r"H200": ("nvlink4", 4800),
    r"H100": ("nvlink4", 3350),
    r"A100.SXM": ("nvlink3", 2039),
    r"": ("pcie4", 0),
}


def _row(gpu: str) -> tuple[str, int]:
    return next(row for pattern, row in _GPUS.items() if re.search(pattern, gpu))


def memory_gb_per_s(gpu: str) -> float:
    return _row(gpu)[1]


def aimed_at(judge: JudgeSettings, hardware: Hardware) -> RealLink | None:
    """The link whose limits count in a kernel's rank. Only the simulator can count the traffic."""
    countable = hardware.timing == "modelled" or (hardware.timing == "measured" and judge.simulate)
    if judge.link == "none" or hardware.ranks < 2 or not countable:
        return None
    if judge.link == "auto":
        return LINKS[_row(hardware.gpu)[0]] if hardware.shared_gpu else None
    return LINKS[judge.link] if isinstance(judge.link, str) else RealLink("the link of judge.link", judge.link)
