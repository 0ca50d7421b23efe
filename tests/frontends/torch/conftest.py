import textwrap

import pytest

from cuco_ray import api, config, workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.search.fast_path.rules import lower_by_rules

IMPORTS = """\
import math, torch, torch.distributed as dist, torch.nn.functional as F
import torch.distributed._functional_collectives as funcol
"""


@pytest.fixture(autouse=True)
def needs_torch():
    pytest.importorskip("torch")


@pytest.fixture
def written(tmp_path):
    """Writes a step's file. Its own text starts on line 3."""

    def write(text, name="step.py"):
        (tmp_path / name).write_text(IMPORTS + textwrap.dedent(text).lstrip("\n"))
        return tmp_path / name

    return write


@pytest.fixture
def checked():
    """Loads a step, and has the simulator hold its baseline, and on request the lowered one, to the function."""

    def check(path, ranks=None, *, lowered=False):
        job = api.make_job(workloads.load(path, ranks), config.load(None), backend="sim", ranks=ranks)
        with Cascade(job) as cascade:
            if lowered:
                verdict = cascade.judge(lower_by_rules(job.workload, "lsa"), "quick")
                assert verdict.ok, verdict.message
        return job.workload

    return check
