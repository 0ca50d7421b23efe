"""gemm.cuh, and what the judge makes of the kernels that are built on it."""

from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda.compiler import compile_kernel
from cuco_ray.backends.interface import Build
from cuco_ray.errors import BaselineError
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.source import with_knobs

GROUPED = workloads.load(Path(__file__).parent / "grouped_gemm")
TUNINGS = [
    {"tile_m": 64, "band": 3},
    {"tile_m": 64, "cluster": 1, "tile_n": 32, "stages": 2},
    {"cluster": 1, "tile_n": 144, "band": 1},
    {"tile_n": 256},
    {"portable": 1, "tile_n": 256},
    {"portable": 1, "tile_m": 64, "tile_n": 32},
]
FORMATS = workloads.load(Path(__file__).parent / "gemm_formats")
FORMAT_TUNINGS = [{"tile_n": 256, "cluster": 2}, {"tile_m": 64, "cluster": 1, "tile_n": 208}, {"portable": 1}]


def job(workload, backend, *shapes, ranks=2):
    return Job(workload=workload, backend=backend, shapes=shapes, ranks=ranks, judge=JudgeSettings(simulate=False))


def test_groups_and_swiglu_are_right_on_the_simulator():
    with Cascade(job(GROUPED, "sim", "sim")) as cascade:
        verdict = cascade.judge(with_knobs(GROUPED.baseline, TUNINGS[0]), "quick")
    assert verdict.ok, verdict.message


def test_every_type_and_layout_is_right_on_the_simulator():
    with Cascade(job(FORMATS, "sim", "sim")) as cascade:
        verdict = cascade.judge(FORMATS.baseline, "quick")
    assert verdict.ok, verdict.message


def test_a_product_that_prefetches_is_right_on_the_simulator():
    """Wide tiles and whole cache lines make the loader find each tile before it has loaded the one before."""
    workload, dims = workloads.load("gemm_allgather"), {"m": 300, "n": 520, "k": 192}
    workload = workload.model_copy(update={"shapes": {"default": dims, "sim": dims}})
    with Cascade(job(workload, "sim", "sim")) as cascade:
        verdict = cascade.judge(with_knobs(workload.seeds["fused_lsa.cu"], {"tile_n": 256}), "quick")
    assert verdict.ok, verdict.message


@pytest.mark.gpu
def test_every_type_and_layout_is_right_in_every_tile_loop():
    with Cascade(job(FORMATS, "cuda", "default", "narrow")) as cascade:
        verdicts = [cascade.judge(with_knobs(FORMATS.baseline, knobs), "quick") for knobs in FORMAT_TUNINGS]
    assert [(knobs, v.message) for knobs, v in zip(FORMAT_TUNINGS, verdicts, strict=True) if not v.ok] == []


@pytest.mark.gpu
def test_every_tile_loop_is_right_at_ragged_edges():
    with Cascade(job(GROUPED, "cuda", "default", "narrow")) as cascade:
        verdicts = [cascade.judge(with_knobs(GROUPED.baseline, knobs), "quick") for knobs in TUNINGS]
    assert [(knobs, v.message) for knobs, v in zip(TUNINGS, verdicts, strict=True) if not v.ok] == []


@pytest.mark.nvcc
def test_the_headline_kernel_neither_spills_nor_serialises_its_tensor_cores():
    workload = workloads.load("gemm_allgather")
    built = compile_kernel(job(workload, "cuda", "default"), "sm_90a", workload.seeds["fused_lsa.cu"])
    assert isinstance(built, Build), built.message
    assert built.notes == ()


def test_an_unaligned_size_is_refused_with_the_cure():
    workload = GROUPED.model_copy(update={"shapes": dict.fromkeys(("default", "sim"), GROUPED.shapes["unaligned"])})
    with pytest.raises(BaselineError, match=r"multiples of 8.* 8, 12 and 8: pad them"):
        Cascade(job(workload, "sim", "sim"))


@pytest.mark.parametrize(
    ("name", "statement"),
    [
        ("gemm_allgather", "round.await(tile, channel.others());"),
        ("kv_transfer", "round.await(tile, decode);"),
    ],
)
def test_the_simulator_sees_a_wait_missing_from_an_epilogue(name, statement):
    workload = workloads.load(name)
    seed = workload.seeds["fused_lsa.cu"]
    assert statement in seed
    with Cascade(job(workload, "sim", "sim")) as cascade:
        verdict = cascade.judge(seed.replace(statement, ""), "quick")
    assert (verdict.status, verdict.cause) == ("rejected", "race"), verdict.message


def test_the_manual_s_example_is_accepted():
    manual = (Path(__file__).parents[2] / "docs" / "gemm.md").read_text()
    example = manual.split("```cuda\n")[1].split("```")[0]
    with Cascade(job(workloads.load("gemm_allgather"), "sim", "sim")) as cascade:
        verdict = cascade.judge(example, "quick")
    assert verdict.ok, verdict.message
