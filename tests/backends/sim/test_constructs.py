"""What kernels write runs, with CUDA's results; what cannot run is an error, and never the kernel's fault."""

import re
from pathlib import Path

import pytest

from cuco_ray.backends.cuda import compiler as nvcc
from cuco_ray.backends.interface import Build

IDIOMS = sorted(Path(__file__).with_name("kernels").glob("idioms/*.cu"))


@pytest.mark.parametrize("path", IDIOMS, ids=lambda path: path.stem)
def test_idioms_run(simulator, path):
    verdict = simulator.judge(path.read_text(), "full", ranks=3, sim={"long_run_seconds": 0})
    assert verdict.ok, verdict.message


def test_an_asynchronous_copy_lands_only_at_its_wait(simulator):
    verdict = simulator.judge(simulator.read("idioms/async_copies.cu").replace("wait_prior(1)", "wait_prior(2)"))
    assert "`tiles[0][t] == x[t]` fails" in verdict.message


def test_a_single_rank(simulator):
    verdict = simulator.judge(simulator.blank(), ranks=1)
    assert verdict.ok
    assert verdict.topology == "1 simulated rank on one node, 4 SMs"


@pytest.mark.sweep
def test_hybrid_on_two_nodes_of_four_ranks(simulator):
    verdict = simulator.judge(simulator.read("hybrid.cu"), "full", ranks=8, sim={"nodes": 2, "long_run_seconds": 0.5})
    assert verdict.ok, verdict.message
    assert verdict.topology == "8 simulated ranks on 2 nodes, 4 SMs each"


def test_stores_do_not_reach_another_node(simulator):
    verdict = simulator.judge(simulator.blank(), ranks=4, sim={"nodes": 2})
    assert verdict.cause == "out of bounds"
    assert "outside this rank's LSA team" in verdict.message


def test_multimem(simulator):
    source = simulator.read("multimem.cu")
    assert simulator.judge(source, ranks=4).ok
    assert simulator.judge(source.replace("s.barrier();  // needed", ""), ranks=4).cause == "race"


@pytest.mark.nvcc
def test_the_device_api_is_spelt_as_in_nccl(simulator):
    built = nvcc.compile_kernel(simulator.job(), "sm_90a", simulator.read("hybrid.cu"))
    assert isinstance(built, Build), built.message


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ('asm volatile("exit;");', "the PTX instruction exit. Replace it with return"),
        ("cooperative_groups::labeled_partition(cooperative_groups::this_thread(), 1);", "labeled_partition"),
        ("tile[0] = __viaddmax_s32(1, 2, 3);", "__viaddmax_s32"),
        ("ncclLLA2AHandle handle;", "ncclLLA2AHandle"),
        ("volatile char big[1 << 19]; big[s.n] = 1;", "256 KiB of local variables"),
        ("#include <thrust/sort.h>", "thrust/sort.h"),
    ],
)
def test_what_it_cannot_run_is_named_with_its_line(simulator, statement, named):
    verdict = simulator.judge(simulator.blank(device=statement))
    assert (verdict.status, verdict.cause) == ("error", "unsupported")
    assert named in verdict.message
    assert re.search(r"line [47]\b", verdict.message)  # the kernel's first line, or the statement


@pytest.mark.parametrize("statement", ["tile[0] = missing;", "int x = 1 int y;", "s.nothing();", "s.on<int&>(0, s.x);"])
def test_a_mistake_is_a_compile_error_with_its_line(simulator, statement):
    verdict = simulator.judge(simulator.blank(device=statement))
    assert (verdict.status, verdict.stage, verdict.cause) == ("rejected", "build", "compile error")
    assert "line 7" in verdict.message
    assert statement in verdict.message
