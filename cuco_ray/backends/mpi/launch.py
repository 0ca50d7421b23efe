"""mpirun in the sandbox, on this machine alone."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cuco_ray.backends import cache, process, sandbox
from cuco_ray.backends.cuda import toolchain
from cuco_ray.errors import SetupError
from cuco_ray.model.job import Job

_PRELOAD = "bind_loopback.so"

# Ranks talk through shared memory and loopback, and nothing is started on another host.
_LOCAL = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # the sandbox keeps ranks out of each other's memory
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "HWLOC_COMPONENTS": "-gl",  # it would look for X displays
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
}


def find_tool(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise SetupError(f"An MPI program needs {name} on the PATH. On Debian: apt install openmpi-bin libopenmpi-dev")


def run_program(job: Job, binary: bytes, seconds: float, env: Mapping[str, str]) -> process.Finished:
    """In a fresh folder, so that no run leaves anything to the next."""
    box = sandbox.Sandbox(job.sandbox, toolchain.find().folders, gpus=job.ranks, network="private")
    with tempfile.TemporaryDirectory(prefix="cuco-mpi-") as folder:
        program = Path(folder, "program")
        program.write_bytes(binary)
        program.chmod(0o700)
        shutil.copy(_build_preload(), folder)  # LD_PRELOAD cannot hold a path with spaces
        own = {
            "LD_PRELOAD": f"./{_PRELOAD} {os.environ.get('LD_PRELOAD', '')}",
            "OMPI_MCA_btl_vader_backing_directory": folder,
            "OMPI_MCA_mpi_yield_when_idle": str(int(job.ranks >= len(os.sched_getaffinity(0)))),
        }
        command: process.Command = [
            find_tool("mpirun"),
            "-np",
            str(job.ranks),
            "-host",
            f"localhost:{job.ranks}",
            program,
        ]
        return process.run(command, seconds=seconds, cwd=Path(folder), env={**_LOCAL, **own, **env}, box=box)


def _build_preload() -> Path:
    source = Path(__file__).with_name("bind_loopback.cpp")

    def fill(folder: Path) -> None:
        done = process.run(["g++", "-shared", "-fPIC", source, "-o", _PRELOAD, "-ldl"], seconds=120, cwd=folder)
        if done.code != 0:
            raise SetupError(f"g++ cannot build {source}:\n{done.output}")

    return cache.entry("mpi", cache.digest([source.read_bytes()]), fill) / _PRELOAD
