"""The exports that the GPU tests run. Where GPU time is dear, build them first:

python -m tests.export.builds FOLDER; CUCO_RAY_TEST_EXPORTS=FOLDER pytest tests/export -m gpu
"""

import asyncio
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuco_ray import workloads
from cuco_ray.model.job import Job
from cuco_ray.model.workload import Range
from cuco_ray.search.fast_path import lower
from tests.export.exports import GALLERY, HARDWARE, HERE, build_library, export, install_with_kernel, layer, verdict_for

EXAMPLE = HERE.parents[1] / "examples/tensor_parallel"
NORM = workloads.load("allreduce_rmsnorm").model_copy(
    update={
        "shapes": {"default": {"tokens": Range(min=1, max=128), "hidden": 4096}, "lost": {"tokens": 64, "hidden": 4096}}
    }
)
LAYER = layer().model_copy(
    update={"shapes": {"default": {"tokens": Range(min=4, max=12), "hidden": 40}, "one": {"tokens": 1, "hidden": 40}}}
)


def build_example(root):
    """The example's step, with its all-reduce lowered by the fast path."""

    async def accept(source):
        return verdict_for(source)

    workload = workloads.load(EXAMPLE / "row_parallel.py")
    job = Job(workload=workload, backend="cuda", shapes=("default",), ranks=2)
    source = asyncio.run(lower(job, HARDWARE, accept, None, "lsa")).source
    folder = export(workload, source, root / "fused_linear", "fused_linear", [("default", 1.2), ("mlp", 1.2)])
    install_with_kernel(folder, root / "site")


def build(root):
    """Each export in a folder of its name, and all installed in site/. The layers get their C libraries too."""
    right, wrong = (GALLERY / "features/layer" / name for name in ("accept/staged.cu", "reject/forgets_residual.cu"))
    folders = [
        export(NORM, NORM.seeds["fused_lsa.cu"], root / "norm", "norm", [("default", 1.2), ("lost", 0.8)]),
        export(LAYER, right.read_text(), root / "layer", "layer", [("default", 1.2), ("one", 1.2)]),
        export(LAYER, wrong.read_text(), root / "broken_layer", "broken_layer"),
    ]
    with ThreadPoolExecutor() as pool:
        work = [pool.submit(install_with_kernel, folder, root / "site") for folder in folders]
        if importlib.util.find_spec("torch"):
            work.append(pool.submit(build_example, root))
        for each in [*work, *(pool.submit(build_library, folder) for folder in folders[1:])]:
            each.result()


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
