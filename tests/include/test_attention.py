from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.errors import BaselineError
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.source import with_knobs

SPLIT = (Path(__file__).parent / "split_attention.cu").read_text()
MASKED = workloads.load(Path(__file__).parent / "masked_attention")
TUNINGS = [{}, {"tile_keys": 64}, {"portable": 1}]


def job(backend, ranks, *sizes):
    shapes = {f"d{dim}": {"sequence": ranks * length, "dim": dim, "heads": heads} for length, dim, heads in sizes}
    largest = list(shapes.values())[-1]
    workload = workloads.load("flash_attention").model_copy(update={"shapes": {**shapes, "sim": largest}})
    judge = JudgeSettings(simulate=False)
    return Job(workload=workload, backend=backend, shapes=tuple(shapes), ranks=ranks, judge=judge)


def masked_job(backend, shape):
    return Job(workload=MASKED, backend=backend, shapes=(shape,), ranks=3, judge=JudgeSettings(simulate=False))


def test_both_masks_are_right_with_grouped_queries():
    with Cascade(masked_job("sim", "sim")) as cascade:
        verdict = cascade.judge(MASKED.baseline, "quick")
    assert verdict.ok, verdict.message


@pytest.mark.gpu
def test_both_masks_are_right_in_every_loop():
    with Cascade(masked_job("cuda", "default")) as cascade:
        verdicts = [cascade.judge(with_knobs(MASKED.baseline, knobs), "quick") for knobs in TUNINGS]
    assert [(knobs, v.message) for knobs, v in zip(TUNINGS, verdicts, strict=True) if not v.ok] == []


def test_a_launch_resumes_another_at_every_head_dimension():
    with Cascade(job("sim", 2, (67, 32, 1), (1, 64, 3), (33, 128, 1))) as cascade:
        verdict = cascade.judge(SPLIT, "quick")
    assert verdict.ok, verdict.message
    assert len(verdict.shapes) == 3


@pytest.mark.gpu
def test_every_loop_is_right_at_ragged_edges():
    with Cascade(job("cuda", 4, (333, 32, 11), (1, 64, 3), (1100, 128, 3))) as cascade:
        verdicts = [cascade.judge(with_knobs(SPLIT, knobs), "quick") for knobs in TUNINGS]
    assert [(knobs, v.message) for knobs, v in zip(TUNINGS, verdicts, strict=True) if not v.ok] == []


def test_another_head_dimension_is_refused_with_the_choices():
    with pytest.raises(BaselineError, match="the head dimension is 48; Attention takes 32, 64 or 128"):
        Cascade(job("sim", 2, (4, 48, 1)))
