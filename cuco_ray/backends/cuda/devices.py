"""What NVML says about this machine's GPUs. It needs only the driver, and creates no CUDA context."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

_MAX_NVLINKS = 18


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    memory_bytes: int
    nvlinks: int
    pci: str
    uuid: str


@cache
def _start_nvml() -> None:
    """Once, and for good: without persistence mode, the driver sets each GPU up again whenever its last user leaves."""
    pynvml.nvmlInit()


def visible_gpus() -> list[Gpu]:
    """In the order of CUDA_VISIBLE_DEVICES. Empty without a driver."""
    try:
        _start_nvml()
    except pynvml.NVMLError:
        return []
    return [_describe(handle) for handle in _visible_handles()]


def count_gpus() -> int:
    return len(visible_gpus())


def count_processes() -> int:
    """The most that compute on one visible GPU. In a container NVML may see none."""
    with contextlib.suppress(pynvml.NVMLError):
        _start_nvml()
        return max((len(pynvml.nvmlDeviceGetComputeRunningProcesses(h)) for h in _visible_handles()), default=0)
    return 0


def rdma_nics() -> list[Path]:
    return sorted(Path("/sys/class/infiniband").glob("*"))


def is_efa(nic: Path) -> bool:
    return (nic / "device" / "driver").resolve().name == "efa"


def describe_links(gpus: list[Gpu]) -> list[str]:
    """The NVLinks of each GPU and the RDMA NICs beside it, in words."""
    nics, lines = rdma_nics(), []
    for index, gpu in enumerate(gpus):
        near = [nic.name for nic in nics if _root_port(nic / "device") == _root_port(_pci_folder(gpu))]
        links = f"{gpu.nvlinks} active NVLinks" if gpu.nvlinks else "no active NVLink"
        lines.append(f"GPU {index}: {links}" + (f"; shares a PCIe root with {', '.join(near)}" if near else ""))
    return [*lines, *map(_describe_nic, nics)] if nics else [*lines, "no RDMA NIC"]


def _visible_handles() -> Iterator[Any]:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        yield from handles
        return
    for word in map(str.strip, chosen.split(",")):
        named = [
            handle
            for index, handle in enumerate(handles)
            if word == str(index) or (word.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(word))
        ]
        if not named:
            return  # as CUDA does: the list ends at its first bad entry
        yield named[0]


def _describe(handle: Any) -> Gpu:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    nvlinks = 0
    for link in range(_MAX_NVLINKS):
        with contextlib.suppress(pynvml.NVMLError):
            nvlinks += pynvml.nvmlDeviceGetNvLinkState(handle, link)
    return Gpu(
        name=pynvml.nvmlDeviceGetName(handle),
        arch=f"sm_{major}{minor}{'a' if major >= 9 else ''}",
        memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        nvlinks=nvlinks,
        pci=pynvml.nvmlDeviceGetPciInfo(handle).busId,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
    )


def _pci_folder(gpu: Gpu) -> Path:
    return Path("/sys/bus/pci/devices") / gpu.pci.lower()[-12:]  # NVML pads the domain to 8 digits


def _root_port(device: Path) -> tuple[str, ...]:
    return device.resolve().parts[:5]  # /sys/devices/<root complex>/<root port>


def _describe_nic(nic: Path) -> str:
    facts = [path.read_text().strip() for name in ("link_layer", "rate") for path in nic.glob(f"ports/1/{name}")]
    return f"NIC {nic.name}: {', '.join(facts)}"
