"""The simulator takes what nvcc takes, and does not pass what nvcc, CUDA or NCCL refuse."""

import subprocess
from pathlib import Path

import pytest

from cuco_ray import api
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda import toolchain
from cuco_ray.config import Config

REFUSED_BY_NVCC = [
    ('float one; asm volatile("mov.b32 %0, 1;" : "=r"(one));', "does not match its constraint"),
    ('asm volatile("fence.acq_rel.galaxy;");', "fence.acq_rel.galaxy"),
    ("__shared__ volatile char big[240 << 10]; big[threadIdx.x] = 1;", "227 KiB"),
]


def nvcc_takes(source, folder):
    (folder / "corpus.cu").write_text(source)
    tools = toolchain.find()
    command = [tools.nvcc, *tools.compile_flags("sm_90a"), "-cubin", "corpus.cu"]
    return subprocess.run(command, cwd=folder, check=False).returncode == 0


def test_the_simulator_runs_the_dialect(simulator):
    includes = '#include <nvtx3/nvToolsExt.h>\n#include "dialect.cuh"\n'
    verdict = simulator.judge(includes + simulator.blank(host='nvtxRangePushA("step"); launch_dialect(ctx.stream);'))
    assert verdict.ok, verdict.message


@pytest.mark.nvcc
def test_nvcc_takes_the_dialect(simulator, tmp_path):
    assert nvcc_takes(simulator.read("dialect.cuh"), tmp_path)


@pytest.mark.parametrize(("statement", "says"), REFUSED_BY_NVCC)
def test_the_simulator_passes_nothing_that_nvcc_refuses(simulator, statement, says):
    assert says in simulator.judge(simulator.blank(device=statement)).message


@pytest.mark.nvcc
@pytest.mark.parametrize("statement", [statement for statement, _ in REFUSED_BY_NVCC])
def test_nvcc_does_refuse_it(statement, tmp_path):
    assert not nvcc_takes(f"__global__ void kernel() {{ {statement} }}", tmp_path)


def test_a_call_that_the_step_reaches_still_counts(simulator):
    verdict = simulator.judge('#include "dialect.cuh"\n' + simulator.blank(host="never_called();"))
    assert verdict.cause == "contract"
    assert "cudaMallocManaged" in verdict.message


def test_a_warp_must_reach_one_block_barrier(simulator):
    case = Path(__file__).with_name("cases") / "barriers"
    with Cascade(api.make_job(case, Config(), backend="sim")) as cascade:
        verdict = cascade.judge((case / "reject/barrier_in_loop.cu").read_text(), "quick")
    assert verdict.status == "rejected"
    assert "different block barriers" in verdict.message
