"""Makes exports from stand-in verdicts, builds them as their README says, and runs scripts on their ranks."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cuda import toolchain
from cuco_ray.export import export_kernel
from cuco_ray.judge import JUDGE_VERSION
from cuco_ray.model.candidate import source_hash
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import ShapeTime, Verdict

HERE = Path(__file__).parent
GALLERY = HERE.parent / "gallery"
HARDWARE = Hardware(
    topology="2 ranks on 2 GPUs",
    timing="measured",
    gpu="NVIDIA H100",
    arch="sm_90a",
    ranks=2,
    sms=132,
    lsa_team_size=2,
    nccl="2.30.1",
)
SHARED_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def layer():
    """A CUDA workload with varying sizes, weights to prepare, and symmetric, ordinary and in-place tensors."""
    workload = workloads.load(GALLERY / "features/layer")
    return workload.model_copy(
        update={"headers": workload.headers | {"gallery.cuh": (GALLERY / "gallery.cuh").read_text()}}
    )


def verdict_for(source, speedups=(("default", 1.25),)):
    """What a judge might say: only the export of these facts is under test."""
    times = [
        ShapeTime(shape=shape, speedup=gain, ci=(gain - 0.05, gain + 0.05), baseline_us=5, candidate_us=4, samples=9)
        for shape, gain in speedups
    ]
    return Verdict(
        status="ok",
        stage="time",
        depth="final",
        judge_version=JUDGE_VERSION,
        verified=True,
        source_hash=source_hash(source),
        timing="measured",
        shapes=tuple(times),
        checks=("600 steps back to back",),
        covered=(("default", 2), ("default", 4)),
    )


def export(workload, source, folder, name, speedups=(("default", 1.25),)):
    job = Job(workload=workload, backend="cuda", shapes=tuple(dict(speedups)), ranks=2)
    covered = {"covered": tuple(("default", ranks) for ranks in workload.ranks)}
    verdict = verdict_for(source, speedups).model_copy(update=covered)
    return export_kernel(job, HARDWARE, source, verdict, folder, name=name)


def check(command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def homes():
    if not shutil.which("cmake"):
        pytest.skip("needs CMake")
    tools = toolchain.find()
    return {"NCCL_HOME": str(tools.nccl_include.parent), "CUDA_HOME": str(tools.nvcc.parent.parent)}


def build_library(folder, *settings):
    check(["cmake", "-B", "build", *settings, *(f"-D{name}={home}" for name, home in homes().items())], cwd=folder)
    check(["cmake", "--build", "build", "-j"], cwd=folder)


def install_with_kernel(folder, site):
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-cache-dir", "--target", site]
    check([*pip, folder], env=os.environ | homes() | {"CUCO_KERNEL": "1"})


def cases_of(script):
    return re.findall(r"^def case_(\w+)", script.read_text(), re.MULTILINE)


def run_ranks(arguments, env=(), *, python=sys.executable, ranks=2, seconds=200):
    """Sets what torchrun would. Returns each rank's exit status and output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_PRELOAD")}
    # The build's NCCL must not be found by its path, but a driver may have to be.
    folders = inherited.get("LD_LIBRARY_PATH", "").split(":")
    inherited["LD_LIBRARY_PATH"] = ":".join(f for f in folders if f and not Path(f, "libnccl.so.2").exists())
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as folder:
        logs, children = [Path(folder, f"{rank}.log") for rank in range(ranks)], []
        try:
            for rank, path in enumerate(logs):
                own = inherited | SHARED_GPU | common | dict(env) | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                with path.open("w") as log:
                    children.append(subprocess.Popen([python, *arguments], env=own, cwd=folder, stdout=log, stderr=log))
            for child in children:
                child.wait(seconds)
        except subprocess.TimeoutExpired:
            pass
        finally:
            for child in children:
                child.kill()
        return [(child.wait(), path.read_text()) for child, path in zip(children, logs, strict=True)]
