"""Exports, built and then run with a process for each rank."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cuco_ray.backends.cuda import toolchain
from cuco_ray.judge.cases import CaseMaker
from cuco_ray.judge.oracle import Observed, Oracle
from cuco_ray.judge.plan import LARGEST, Draw
from tests.export import builds
from tests.export.exports import HERE, SHARED_GPU, cases_of, check, run_ranks

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

CUDA_STEPS, TORCH_STEP = HERE / "ranks/cuda_steps.py", HERE / "ranks/torch_step.py"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if built := os.environ.get("CUCO_RAY_TEST_EXPORTS"):
        return Path(built)
    builds.build(folder := tmp_path_factory.mktemp("exports"))
    return folder


def on_ranks(root, *arguments, **env):
    ended = run_ranks(arguments, {"PYTHONPATH": str(root / "site"), **env})
    print(ended[0][1])
    assert [status for status, _ in ended] == [0, 0], ended[1][1]
    return [output for _, output in ended]


def test_the_cpp_example_gives_the_references_values(root, tmp_path):
    workload = builds.LAYER
    case = CaseMaker(workload, "default", 2, np, seed=1).case(Draw(0, LARGEST))
    for rank, inputs in enumerate(case.inputs):
        for name, raw in inputs.items():
            raw.tofile(tmp_path / f"{name}.{rank}.in")
    check([root / "layer/build/example", tmp_path], env=os.environ | SHARED_GPU, timeout=60)
    outputs = {
        rank: {name: np.fromfile(tmp_path / f"{name}.{rank}.out", np.uint8) for name in workload.outputs}
        for rank in range(2)
    }
    assert Oracle(workload, np).compare(Observed(case, outputs)) is None


def test_the_library_refuses_a_kernel_that_is_wrong_on_this_machine(root):
    example = root / "broken_layer/build/example"
    done = subprocess.run([example], env=os.environ | SHARED_GPU, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "fails its self-check on this machine: in residual" in done.stderr


def test_the_library_steps_at_every_size_that_it_calls_verified(root, tmp_path):
    on_ranks(
        root, HERE / "ranks/library.py", root / "layer/build/liblayer.so", tmp_path, **toolchain.find().environment()
    )


@pytest.fixture(scope="module")
def outputs(root):
    return on_ranks(root, CUDA_STEPS)


@needs_torch
@pytest.mark.parametrize("case", cases_of(CUDA_STEPS))
def test_cuda_steps(outputs, case):
    for output in outputs:
        assert f"passed {case} " in output, output


@needs_torch
def test_verify_checks_the_kernel_and_times_it_beside_the_baseline(root):
    output = on_ranks(root, "-m", "norm.verify", "--seconds=0.05", "--shape=default")[0]
    assert "The kernel is right here." in output and "baseline in a CUDA graph" in output


@pytest.fixture(scope="module")
def torch_outputs(root):
    return on_ranks(root, TORCH_STEP)


@needs_torch
@pytest.mark.parametrize("case", cases_of(TORCH_STEP))
def test_a_pytorch_step(torch_outputs, case):
    for output in torch_outputs:
        assert f"passed {case} " in output, output


@needs_torch
def test_the_example_block_trains_eagerly_compiled_and_in_a_graph(root):
    """The block's own collectives must be NCCL's to be captured, and PyTorch's may be too old for a shared GPU."""
    nccl = toolchain.find().nccl_lib / "libnccl.so.2"
    for output in on_ranks(root, builds.EXAMPLE / "compare.py", LD_PRELOAD=str(nccl)):
        assert re.findall(r"(\w+): loss .*'fallback': 0", output) == ["eager", "compiled", "graph"]


@needs_torch
def test_ranks_that_wait_for_each_other_in_vain_end_with_an_error(root):
    ended = run_ranks([HERE / "ranks/drifting_on_gpu.py"], {"PYTHONPATH": str(root / "site")}, seconds=60)
    assert [status for status, _ in ended] == [1, 1], ended
    assert "[8, 256] on cuda" in ended[0][1] + ended[1][1] and "the ranks disagree" in ended[0][1] + ended[1][1]
