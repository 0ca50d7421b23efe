"""A machine whose GPUs are scripted_runner.py."""

import json
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cuco_ray import workloads
from cuco_ray.backends.cuda import compiler, devices, findings, node, toolchain
from cuco_ray.backends.interface import Build
from cuco_ray.model.job import Job

HERE = Path(__file__).parent
SHAPES = {"default": {"n": 64}, "odd": {"n": 67}, "sim": {"n": 5}}


class FileBank:
    def __init__(self, cupy, handle, device, size):
        self.size, self.memory = size, np.memmap(handle, np.uint8)

    def write(self, offset, raw):
        self.memory[offset : offset + raw.size] = raw

    def read(self, offset, size):
        return np.asarray(self.memory[offset : offset + size])

    def close(self):
        pass


def kernel(*us, **behaviour):
    """Its time in each form of a baseline, and any code for its source."""
    script = json.dumps({"us": [each for each in us if not isinstance(each, str)], **behaviour})
    return Build("\n".join([f"// {script}", *(each for each in us if isinstance(each, str))]), script.encode())


def install(monkeypatch, folder):
    program = folder / "runner"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(HERE / "scripted_runner.py")])} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr(compiler, "build_runner", lambda arch: program)
    environment = {"SCRIPTED": str(folder), "PYTHONPATH": str(HERE.parents[2]), "OPENBLAS_NUM_THREADS": "1"}
    monkeypatch.setattr(
        toolchain, "find", lambda: SimpleNamespace(environment=environment.copy, folders=(), nccl_version="2.30.0")
    )
    monkeypatch.setattr(node, "Bank", FileBank)
    monkeypatch.setattr(np, "cuda", SimpleNamespace(Device=lambda _: SimpleNamespace(synchronize=int)), raising=False)
    monkeypatch.setattr(np, "get_default_memory_pool", lambda: SimpleNamespace(free_all_blocks=int), raising=False)
    monkeypatch.setattr(node, "cupy", lambda: np)
    monkeypatch.setattr(os, "getloadavg", lambda: (0, 0, 0))
    monkeypatch.setattr(findings, "cache", SimpleNamespace(root=lambda: folder, digest=findings.cache.digest))


def plant(folder, **facts):
    """What its runners find: the facts of a rank that joins, why it `refuses`, a `slow` pair, or a `dead` turn."""
    (folder / "machine.json").write_text(json.dumps(facts))


def job_on(monkeypatch, gpus=1, ranks=2, /, **changes):
    worker = os.environ.get("PYTEST_XDIST_WORKER", "")  # or tests that run side by side would take turns on a GPU
    found = [devices.Gpu("GPU", "sm_90a", 1 << 36, 0, "0:0", f"scripted{worker}-{n}") for n in range(gpus)]
    monkeypatch.setattr(devices, "visible_gpus", lambda: found)
    workload = workloads.load(HERE.parents[2] / "examples/scale_allgather")
    workload = workload.model_copy(update={"shapes": SHAPES, **changes})
    return Job(workload=workload, backend="cuda", shapes=("default",), ranks=ranks, sandbox={"enabled": False})
