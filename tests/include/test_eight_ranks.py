"""The full check of the GEMM, attention, channel and collective parts. A shared GPU has no multimem."""

from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.search.fast_path import fusion

SHAPES = {
    "gemm_allreduce": "t1024",
    "exchanges": "default",
    "ulysses_attention": "s2048",
    "allgather_gemm": "s2048",
    "gemm_reduce_scatter": "s2048",
    "gemm_formats": "default",
    "masked_attention": "default",
}


def job_and_source(name):
    folder = Path(__file__).with_name(name)  # the baselines of these use the parts themselves
    workload = workloads.load(folder if folder.is_dir() else name)
    shapes = {"default": workload.shapes[SHAPES[name]], "sim": workload.shapes["sim"]}
    workload = workload.model_copy(update={"ranks": (8,), "shapes": shapes})
    settings = JudgeSettings(simulate=False, max_samples=16)
    job = Job(workload=workload, backend="cuda", shapes=("default",), ranks=8, judge=settings)
    if folder.is_dir():
        return job, workload.baseline
    return job, workload.seeds.get("fused_lsa.cu") or fusion.plan(workload, "lsa", 8).designs[0].source


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_the_parts_pass_the_full_check(name):
    job, source = job_and_source(name)
    with Cascade(job) as cascade:
        verdict = cascade.judge(source, "full")
    assert verdict.ok, verdict.message
    assert ("default", 8) in verdict.covered
