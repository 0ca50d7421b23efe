"""What is installed on this machine."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import resource
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cuco_ray
from cuco_ray import wording
from cuco_ray.backends import cache, process
from cuco_ray.backends.cuda import devices, imports, toolchain
from cuco_ray.backends.sandbox import Sandbox
from cuco_ray.doctor.check import Check
from cuco_ray.errors import SetupError
from cuco_ray.model.settings.sandbox import SandboxSettings

_INSTALL_CUDA = "In the checkout: make setup EXTRAS=cuda, or pip install '.[cuda]'."
_LEAST_BYTES = 1 << 30  # of shared and of pinned memory, as NCCL's guide advises
_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


@dataclass(frozen=True)
class Survey:
    """Of one node of a cluster."""

    checks: list[Check]
    versions: dict[str, str]  # of what must be the same on all
    gpus: list[devices.Gpu]


def survey(settings: SandboxSettings, builds_for_gpus: bool, gpu_count: int) -> Survey:
    checks = [ray(), cache_folder(), compiler()]
    if all(check.status == "ok" for check in checks):
        checks += [sandbox(settings), *(cuda(needed=True) if builds_for_gpus else ())]
    if gpu_count:
        found = devices.visible_gpus()  # Ray may hide them from a task that has reserved none
        checks += [*(gpus(found) if found else ()), cupy(trial=False), *limits(gpu_count)]
    versions = {check.name: check.detail.partition(",")[0] for check in checks if check.name in ("CUDA", "NCCL")}
    versions["cuco-ray"] = f"{cuco_ray.__version__}+{cache.folder_digest(imports.RUNNER_SOURCE)[:8]}"
    if gpu_count and settings.enabled:  # a runner may connect only to the ports of its own node's range
        versions["net.ipv4.ip_local_port_range"] = "-".join(_PORTS.read_text().split())
    return Survey(checks, versions, devices.visible_gpus())


def alike(nodes: Mapping[str, Mapping[str, str]]) -> Check:
    """`nodes` has each one's versions."""
    lines = []
    for name in dict.fromkeys(name for versions in nodes.values() for name in versions):
        found = {versions[name]: node for node, versions in nodes.items() if name in versions}
        if len(found) > 1:
            lines.append(f"{name} is " + ", and ".join(f"{value} on node {node}" for value, node in found.items()))
    if lines:
        return Check(name="nodes", status="failed", detail="\n".join(lines), cure="Make them the same on every node.")
    if not nodes:
        return Check(name="nodes", status="failed", detail="none can take work", cure="See `ray status`.")
    return Check(name="nodes", status="ok", detail=f"{len(nodes)}, with the same versions")


def ray() -> Check:
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return Check(name="Ray", status="failed", detail="not installed", cure="pip install 'ray[default,tune]'")
    cpus = wording.count(os.cpu_count() or 1, "CPU")
    return Check(name="Ray", status="ok", detail=f"{version}, Python {platform.python_version()}, {cpus}")


def cache_folder() -> Check:
    folder = cache.root()
    cure = "Set CUCO_RAY_CACHE to a writable folder with a few GiB free."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Check(name="cache", status="failed", detail=f"{folder}: {error.strerror}", cure=cure)
    free = shutil.disk_usage(folder).free / 2**30
    detail = f"{folder}, {free:,.1f} GiB free"
    if free < 0.5:
        return Check(name="cache", status="failed", detail=detail, cure=cure)
    return Check(name="cache", status="ok", detail=detail)


def _version(program: str) -> str | None:
    path = shutil.which(program)
    with contextlib.suppress(SetupError):  # no compiler or no cache, which have checks of their own
        return path and process.run([path, "--version"], seconds=30).output.partition("\n")[0]
    return path


def compiler() -> Check:
    if version := _version("g++"):
        return Check(name="compiler", status="ok", detail=version)
    return Check(name="compiler", status="failed", detail="no g++ on the PATH", cure="Install it: apt install g++")


def sandbox(settings: SandboxSettings) -> Check:
    if not settings.enabled:
        return Check(
            name="sandbox", status="absent", detail="turned off", cure="Remove sandbox.enabled from the config."
        )
    try:
        process.require(settings)
    except SetupError as error:  # runs without a model still work
        return Check(name="sandbox", status="absent", detail=str(process.means()), cure=str(error))
    if problem := _sandbox_fault(settings):
        cure = "Please report it. In a throw-away container, `sandbox: {enabled: false}` goes without."
        return Check(name="sandbox", status="failed", detail=f"{process.means()}: {problem}", cure=cure)
    return Check(name="sandbox", status="ok", detail=str(process.means()))


def _sandbox_fault(settings: SandboxSettings) -> str | None:
    """A program in it must be able to write in its own folder, and not in the one beside it."""
    with tempfile.TemporaryDirectory(prefix="cuco-") as folder:
        scratch, outside = Path(folder, "scratch"), Path(folder, "outside")
        scratch.mkdir()
        command = ["/bin/sh", "-c", 'echo > inside; echo > "$0"', str(outside)]
        try:
            output = process.run(command, seconds=30, cwd=scratch, box=Sandbox(settings)).output
        except SetupError as error:
            return str(error)
        if outside.exists() and process.means().protects_files:
            return "a program wrote outside its folder"
        return None if (scratch / "inside").exists() else f"a program does not run in it. {output}"


def limits(gpu_count: int) -> list[Check]:
    """Containers often give NCCL too little shared memory, or pinned memory for RDMA."""
    checks = []
    if gpu_count > 1:
        free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
        cure = "NCCL may run out of it: use `docker run --shm-size=16g`, or a memory volume on Kubernetes."
        checks.append(_amount("/dev/shm", free, cure))
    if devices.rdma_nics():
        cure = "RDMA may fail to pin its buffers: start Ray after `ulimit -l unlimited`, or add IPC_LOCK."
        checks.append(_amount("locked memory", resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], cure))
    return checks


def _amount(name: str, size: int, cure: str) -> Check:
    detail = "unlimited" if size == resource.RLIM_INFINITY else f"{size >> 20:,} MiB"
    short = 0 <= size < _LEAST_BYTES  # whether it is enough shows in the probes
    return Check(name=name, status="absent" if short else "ok", detail=detail, cure=cure * short)


def pytorch(*, on_gpus: bool) -> Check:
    """Its import would take seconds."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        cure = "Only PyTorch steps need it: pip install '.[torch]'"
        return Check(name="PyTorch", status="absent", detail="not installed", cure=cure)
    if on_gpus and version.endswith("+cpu"):
        cure = "A PyTorch step is timed beside PyTorch on the GPU, so install a build for CUDA."
        return Check(name="PyTorch", status="absent", detail=version, cure=cure)
    return Check(name="PyTorch", status="ok", detail=version)


def mpi() -> Check:
    if version := _version("mpirun"):
        return Check(name="MPI", status="ok", detail=version)
    cure = "Only standalone MPI programs need it: apt install openmpi-bin libopenmpi-dev"
    return Check(name="MPI", status="absent", detail="no mpirun on the PATH", cure=cure)


def gpus(found: list[devices.Gpu]) -> list[Check]:
    if not found:
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        cure = "Check CUDA_VISIBLE_DEVICES, and that" if hidden else "For measured times, use a machine where"
        return [Check(name="GPUs", status="absent", detail="none", cure=f"{cure} nvidia-smi lists a GPU.")]
    kinds = Counter(f"{gpu.name} ({gpu.arch}, {gpu.memory_bytes / 2**30:.0f} GiB)" for gpu in found)
    detail = ", ".join(f"{number} × {kind}" for kind, number in kinds.items())
    shared = "; ranks will share it" if len(found) == 1 else ""
    return [
        Check(name="GPUs", status="ok", detail=detail + shared),
        Check(name="topology", status="ok", detail="\n".join(devices.describe_links(found))),
    ]


def cuda(*, needed: bool) -> list[Check]:
    try:
        tools = toolchain.find()
    except SetupError as error:
        return [Check(name="CUDA, NCCL", status="failed" if needed else "absent", detail=str(error))]
    return [
        Check(name="CUDA", status="ok", detail=f"{tools.cuda_version}, {tools.nvcc}"),
        Check(name="NCCL", status="ok", detail=f"{tools.nccl_version}, {tools.nccl_lib}"),
    ]


def cupy(*, trial: bool) -> Check:
    if importlib.util.find_spec("cupy") is None:
        return Check(name="CuPy", status="failed", detail="not installed", cure=_INSTALL_CUDA)
    if not trial:
        return Check(name="CuPy", status="ok", detail="installed")
    # In a child, since a CuPy that does not match the driver can crash, and its context would stay on the GPU.
    done = process.run(
        [sys.executable, "-c", "import cupy; cupy.arange(3).sum().item(); print(cupy.__version__)"], seconds=120
    )
    last = done.output.strip().rpartition("\n")[2]
    if done.code != 0:
        cure = "The cuda extra needs a driver for CUDA 13 (580 or later). With an older one, install cupy-cuda12x."
        return Check(name="CuPy", status="failed", detail=last or "it did not answer", cure=cure)
    return Check(name="CuPy", status="ok", detail=last)
