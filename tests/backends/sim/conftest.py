import shutil
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.model.job import Job

KERNELS = Path(__file__).with_name("kernels")


class Simulator:
    """Judges kernels for scale_allgather."""

    def read(self, name):
        return (KERNELS / name).read_text()

    def blank(self, device="", host=""):
        return self.read("blank.cu").replace("// DEVICE", device).replace("// HOST", host)

    def edited(self, source, *edits):
        """`edits` are texts and their replacements, in turn."""
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        return source

    def job(self, ranks=2, n=1027, listed=None, **fields):
        """`listed` has the sizes of the shapes besides `sim`."""
        workload = workloads.load(Path(__file__).parents[3] / "examples/scale_allgather")
        headers = {path.name: path.read_text() for path in KERNELS.glob("*.cuh")}
        shapes = {name: {"n": size} for name, size in {"sim": n, "default": n, **(listed or {})}.items()}
        workload = workload.model_copy(update={"headers": headers, "shapes": shapes})
        return Job(**{"workload": workload, "backend": "sim", "shapes": ("sim",), "ranks": ranks, **fields})

    def judge(self, source, depth="quick", **fields):
        with Cascade(self.job(**fields)) as cascade:
            return cascade.judge(source, depth)


@pytest.fixture
def simulator():
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return Simulator()
