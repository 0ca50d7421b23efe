"""The collectives' hooks and faster forms, the channel's pulls, and the staged copies."""

from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.source import with_knobs

EXCHANGES = workloads.load(Path(__file__).parent / "exchanges")
TUNINGS = [{"mailbox_kib": 32}, {"one_shot_kib": 1024, "use_switch": 1}]  # besides the baseline's own


def job(backend, shape):
    return Job(workload=EXCHANGES, backend=backend, shapes=(shape,), ranks=3, judge=JudgeSettings(simulate=False))


@pytest.fixture(scope="module")
def cascade():
    with Cascade(job("sim", "sim")) as cascade:
        yield cascade


@pytest.mark.parametrize("knobs", TUNINGS)
def test_every_form_is_right_on_the_simulator(cascade, knobs):
    verdict = cascade.judge(with_knobs(EXCHANGES.baseline, knobs), "quick")
    assert verdict.ok, verdict.message


def test_a_rank_that_is_read_must_wait_for_its_readers(cascade):
    verdict = cascade.judge(EXCHANGES.baseline.replace("done_reading(block, next)", "leave(block)"), "quick")
    assert (verdict.status, verdict.cause) == ("rejected", "race"), verdict.message


def test_mailboxes_signals_and_stores_can_share_a_channel():
    workload = workloads.load(Path(__file__).parents[2] / "examples/scale_allgather")
    with Cascade(Job(workload=workload, backend="sim", shapes=("sim",), ranks=4)) as cascade:
        verdict = cascade.judge(Path(__file__).with_name("mixed_rounds.cu").read_text(), "quick")
    assert verdict.ok, verdict.message


@pytest.mark.gpu
def test_every_form_is_right_on_a_gpu():
    with Cascade(job("cuda", "default")) as cascade:
        verdicts = [cascade.judge(with_knobs(EXCHANGES.baseline, knobs), "quick") for knobs in [{}, *TUNINGS]]
    assert [verdict.message for verdict in verdicts if not verdict.ok] == []
