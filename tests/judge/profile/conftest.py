import re
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.model.job import Job

ROOT = Path(__file__).parents[3]


class Flaws:
    """flaws.cu, and the jobs in which it has each of its flaws."""

    source = Path(__file__).with_name("flaws.cu").read_text()
    names = re.findall(r"\w+", re.search(r"enum \{(.*?)\}", source, re.DOTALL)[1])

    def workload(self, flaw, n=2048, default=1 << 18):
        headers = {path.name: path.read_text() for path in (ROOT / "tests/gallery").glob("*.cuh")}
        shapes = {name: {"n": size + self.names.index(flaw)} for name, size in (("default", default), ("sim", n))}
        loaded = workloads.load(ROOT / "examples/scale_allgather")
        return loaded.model_copy(update={"headers": headers, "shapes": shapes})

    def job(self, flaw, ranks=2, **fields):
        return Job(**{"workload": self.workload(flaw), "backend": "sim", "shapes": ("sim",), "ranks": ranks, **fields})

    def verdict(self, flaw, **fields):
        with Cascade(self.job(flaw, **fields)) as cascade:
            return cascade.judge(self.source, "quick")


@pytest.fixture
def flaws():
    return Flaws()
