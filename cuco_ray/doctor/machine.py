"""What is installed on this machine."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from collections import Counter

from cuco_ray import wording
from cuco_ray.backends import cache, process
from cuco_ray.backends.cuda import devices, toolchain
from cuco_ray.doctor.check import Check
from cuco_ray.errors import SetupError
from cuco_ray.model.settings.sandbox import SandboxSettings

_INSTALL_CUDA = "In the checkout: make setup EXTRAS=cuda, or pip install '.[cuda]'."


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
    return Check(name="sandbox", status="ok", detail=str(process.means()))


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
    def lacking(name: str, detail: str, cure: str = "") -> Check:
        return Check(name=name, status="failed" if needed else "absent", detail=detail, cure=cure)

    try:
        tools = toolchain.find()
    except SetupError as error:
        checks = [lacking("CUDA, NCCL", str(error))]
    else:
        checks = [
            Check(name="CUDA", status="ok", detail=f"{tools.cuda_version}, {tools.nvcc}"),
            Check(name="NCCL", status="ok", detail=f"{tools.nccl_version}, {tools.nccl_lib}"),
        ]
    if not needed:
        return checks
    if importlib.util.find_spec("cupy") is None:
        return [*checks, lacking("CuPy", "not installed", _INSTALL_CUDA)]
    # In a child, since a CuPy that does not match the driver can crash, and its context would stay on the GPU.
    trial = process.run(
        [sys.executable, "-c", "import cupy; cupy.arange(3).sum().item(); print(cupy.__version__)"], seconds=120
    )
    last = trial.output.strip().rpartition("\n")[2]
    if trial.code != 0:
        cure = "The cuda extra needs a driver for CUDA 13 (580 or later). With an older one, install cupy-cuda12x."
        return [*checks, lacking("CuPy", last or "it did not answer", cure)]
    return [*checks, Check(name="CuPy", status="ok", detail=last)]
