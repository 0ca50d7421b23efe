"""What only a real GPU can show of a PyTorch step: the reference there, and the timing beside PyTorch."""

from pathlib import Path

import pytest

from cuco_ray import api, config
from cuco_ray.backends.cascade import Cascade
from cuco_ray.search.fast_path.rules import lower_by_rules

EXAMPLE = Path(__file__).parents[3] / "examples/torch/row_parallel_rmsnorm.py"


@pytest.mark.gpu
def test_an_example_is_accepted_and_timed_beside_pytorch():
    job = api.make_job(EXAMPLE, config.load({"judge": {"simulate": False}}), backend="cuda", ranks=2)
    with Cascade(job) as cascade:
        kernel = lower_by_rules(job.workload, "lsa")
        verdict = cascade.judge(kernel, "quick")
        wrong = cascade.judge(kernel.replace("1e-06f", "0.5f"), "quick")
    assert verdict.ok, verdict.message
    (times,) = (check for check in verdict.checks if "torch.compile" in check)
    assert "failed" not in times
    assert wrong.cause == "wrong values"
