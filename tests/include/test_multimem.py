from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda.compiler import compile_kernel
from cuco_ray.backends.interface import Build
from cuco_ray.model.job import Job

SUMS = workloads.load(Path(__file__).parent / "switch_sums")


def job(backend):
    return Job(workload=SUMS, backend=backend, shapes=("sim",), ranks=4)


@pytest.fixture(scope="module")
def cascade():
    with Cascade(job("sim")) as cascade:
        yield cascade


def test_every_type_is_summed_with_one_rounding(cascade):
    verdict = cascade.judge(SUMS.baseline, "quick")
    assert verdict.ok, verdict.message


@pytest.mark.parametrize(
    ("statement", "replacement"),
    [("round.await(ncclCoopCta(), channel.all());", ""), ("round.close(", "round.leave(")],
)
def test_the_switch_orders_nothing_by_itself(cascade, statement, replacement):
    assert statement in SUMS.baseline
    verdict = cascade.judge(SUMS.baseline.replace(statement, replacement), "quick")
    assert (verdict.status, verdict.cause) == ("rejected", "race"), verdict.message


def test_it_is_refused_where_nccl_does_not_offer_it(cascade):
    verdict = cascade.judge(
        SUMS.baseline.replace(": multimem(ctx)", ": multimem((ctx.multimem = false, ctx))"), "quick"
    )
    assert not verdict.ok
    assert "NCCL offers no multimem here" in verdict.message


@pytest.mark.nvcc
def test_every_instruction_assembles():
    built = compile_kernel(job("cuda"), "sm_90a", SUMS.baseline)
    assert isinstance(built, Build), built.message
