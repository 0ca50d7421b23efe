"""A judged kernel, exported and built, then run with a process per rank and compared with the workload's reference."""

import importlib.util
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from cuco_ray import workloads
from cuco_ray.backends import process
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda import toolchain
from cuco_ray.export import export_kernel
from cuco_ray.judge.cases import CaseMaker
from cuco_ray.judge.oracle import Observed, Oracle
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.workload import Range
from tests.export.building import build

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

RANKS = 2
SHARED_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}
WORKLOAD = workloads.load("allreduce_rmsnorm").model_copy(
    update={"ranks": (RANKS,), "shapes": {"default": {"tokens": Range(min=1, max=128), "hidden": 4096}}}
)
JOB = Job(workload=WORKLOAD, backend="cuda", shapes=("default",), ranks=RANKS, judge=JudgeSettings(simulate=False))
SOURCE = WORKLOAD.seeds["fused_lsa.cu"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    with Cascade(JOB) as cascade:
        verdict = cascade.judge(SOURCE, "full")
    folder = export_kernel(JOB, cascade.hardware, SOURCE, verdict, tmp_path_factory.mktemp("export"))
    build(folder)
    return folder


def run(command, env):
    done = process.run(command, seconds=90, env=SHARED_GPU | env)
    print(done.output)
    assert done.code == 0, done.output


def run_python(folder, *arguments):
    """Sets what torchrun would, but keeps each rank in a process group that can be ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(RANKS)}
    env |= {"LD_PRELOAD": str(toolchain.find().nccl_lib / "libnccl.so.2"), "EXPORT": str(folder)}
    with ThreadPoolExecutor(RANKS) as pool:
        ranks = [env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(RANKS)]
        list(pool.map(lambda own: run([sys.executable, *arguments], own), ranks))


def check_example(folder, start):
    case = CaseMaker(WORKLOAD, "default", RANKS, np, seed=1).make(edge=2)  # the examples run the largest size
    for rank, inputs in enumerate(case.inputs):
        for name, raw in inputs.items():
            raw.tofile(folder / f"{name}.{rank}.in")
    start()
    outputs = {
        rank: {name: np.fromfile(folder / f"{name}.{rank}.out", np.uint8) for name in WORKLOAD.outputs}
        for rank in range(RANKS)
    }
    assert Oracle(WORKLOAD, np).compare(Observed(case, outputs)) is None


def test_cpp_example(exported, tmp_path):
    check_example(tmp_path, lambda: run([exported / "build/example", tmp_path], {}))


@needs_torch
def test_pytorch_example(exported, tmp_path):
    check_example(tmp_path, lambda: run_python(exported, exported / "example.py", tmp_path))


@needs_torch
def test_model_under_graph_replay_matches_host_nccl(exported):
    run_python(exported, Path(__file__).with_name("tensor_parallel.py"))
