"""Checks and times many kernels in one process, on ranks that share a GPU. Other benchmarks build on it.

A point takes milliseconds where the judge takes seconds. As in the judge, L2 is flushed, the ranks start together and
the slowest counts. But outputs are only compared with a reference kernel's, and times are plain medians.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cuco_ray import parts
from cuco_ray.backends import cache
from cuco_ray.backends.cuda import toolchain

HERE = Path(__file__).parent
KERNELS = HERE / "sweep_kernels"
JUDGES_RUNNER = Path(toolchain.__file__).with_name("runner")
SMS = {1: 112, 2: 56, 4: 24, 8: 8}  # for each rank, as the judge shares out an H100
ENVIRONMENT = {
    "CUDA_MODULE_LOADING": "EAGER",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}


class Kernel(NamedTuple):
    path: Path
    defines: tuple[str, ...] = ()


class Point(NamedTuple):
    us: float
    error: float  # the largest difference from the reference, over its largest value


def build(kernel: Kernel) -> Path:
    tools = toolchain.find()
    flags = [*tools.compile_flags("sm_90a"), f"-I{parts.FOLDER}", *(f"-D{define}" for define in kernel.defines)]
    flags += [f"-DNCCL_GIN_{transport}_ENABLE=0" for transport in ("GDAKI", "GPI", "EFA_GDA")]
    if kernel != RUNNER:
        flags += ["-shared", "-Xcompiler=-fPIC,-fno-gnu-unique,-fvisibility=hidden"]
    else:
        flags += ["-Xlinker=--export-dynamic-symbol=nccl*"]
    flags += ["-Xlinker=--no-as-needed", *tools.link_flags("cublas", "cublasLt"), "-ldl"]  # so cuBLAS loads at once

    def fill(folder: Path) -> None:
        subprocess.run([tools.nvcc, kernel.path, "-o", folder / "built", *flags], check=True)

    included = [cache.folder_digest(parts.FOLDER)]
    if kernel == RUNNER:
        included += [(HERE / "sweep_nccl.cuh").read_text(), cache.folder_digest(JUDGES_RUNNER)]
    key = cache.digest([tools.identity, *kernel.defines, kernel.path.read_text(), *included])
    return cache.entry("sweep", key, fill) / "built"


RUNNER = Kernel(HERE / "sweep.cu")


@dataclass
class Sweep:
    """One process. Dimensions keep their values, and kernels read them with ctx.dim, so they serve as knobs too.

    While the dimension `direct_sends` is 1, NCCL's sends take the fair form that the judge gives them.
    """

    ranks: int
    seconds: int = 300
    lines: list[tuple[object, ...]] = field(default_factory=list)

    def case(self, **dims: int) -> None:
        self.lines.append(("case",))
        self.set(**dims)

    def set(self, **dims: int) -> None:
        self.lines += [("dim", name, int(value)) for name, value in dims.items()]

    def restart(self) -> None:
        """Constructs the kernels anew. Otherwise that happens only when a tensor outgrows its memory."""
        self.lines.append(("restart",))

    def input(
        self, name: str, dtype: str, count: int, scale: float = 1, *, ordinary: bool = False, updated: bool = False
    ) -> None:
        """One that is `updated` in place is compared after the first step, so declare it again before each run."""
        self.lines.append(("tensor", name, dtype, count, scale, int(ordinary), int(updated)))

    def output(self, name: str, dtype: str, count: int, *, ordinary: bool = False) -> None:
        self.input(name, dtype, count, 0, ordinary=ordinary)

    def warm(self, baseline: Kernel) -> None:
        """Needed where cuBLAS follows a host NCCL call. It leaves the outputs wrong."""
        self.lines.append(("warm", baseline))

    def run(self, label: str, kernel: Kernel, *, reference: bool = False, samples: int = 15, **dims: int) -> None:
        self.set(**dims)
        self.lines.append(("run", label, kernel, int(reference), samples))


def compile_all(sweeps: Iterable[Sweep]) -> dict[Kernel, Path]:
    """Leaves out what does not compile, after nvcc has said why."""
    kernels = {word for sweep in sweeps for line in sweep.lines for word in line if isinstance(word, Kernel)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds = {kernel: pool.submit(build, kernel) for kernel in (RUNNER, *kernels)}
    return {kernel: built.result() for kernel, built in builds.items() if not built.exception()}


def measure(sweeps: list[Sweep]) -> tuple[str, dict[str, Point]]:
    """The GPU's name, and a point for each label that ran."""
    built = compile_all(sweeps)
    environment = os.environ | ENVIRONMENT | toolchain.find().environment()
    gpu, points = "", {}
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for index, sweep in enumerate(sweeps):
            lines = [line for line in sweep.lines if line[0] != "run" or line[2] in built]
            words = [built[word] if isinstance(word, Kernel) else word for line in lines for word in line]
            script = Path(folder, f"{index}.txt")
            script.write_text("\n".join(map(str, words)))
            command = [built[RUNNER], sweep.ranks, SMS[sweep.ranks], script, Path(folder, "lock"), sweep.seconds]
            children.append(subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True, env=environment))
        for child in children:
            for line in child.communicate()[0].splitlines():
                print(line, file=sys.stderr, flush=True)
                if line.startswith("# "):
                    gpu = line[2:]
                elif len(words_ := line.split()) == 3:
                    points[words_[0]] = Point(float(words_[1]), float(words_[2]))
    return gpu, points
