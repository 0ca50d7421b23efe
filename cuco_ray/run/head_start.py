"""Ray takes about as long to start as a kernel to compile. On a lone machine, a process fills the cache meanwhile."""

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuco_ray.backends import cache, cascade, process
from cuco_ray.model.job import Job
from cuco_ray.model.settings.search import SearchSettings


@contextlib.contextmanager
def head_start(job: Job, search: SearchSettings) -> Iterator[None]:
    """Its failures are ignored: the run builds whatever is missing, and reports them then."""
    with tempfile.TemporaryDirectory(prefix="cuco-ray-") as folder:
        Path(folder, "job").write_bytes(pickle.dumps((job, search)))
        environment = {"PYTHONPATH": process.python_path(), "CUCO_RAY_CACHE": str(cache.root())}
        with process.Child([sys.executable, "-m", __name__], cwd=Path(folder), env=environment):
            yield


def compile_first(job: Job, search: SearchSettings) -> None:
    arch = cascade.open_evaluator(job).arch()
    with ThreadPoolExecutor() as pool:
        pool.submit(cascade.build_baseline, job, arch)
        from cuco_ray.run.starting import by_rules  # while that compiles
        from cuco_ray.search.fast_path import fusing

        for source in by_rules(job, search, fusing.planned(job, "lsa").designs if search.fusion else ()):
            pool.submit(cascade.precompile, job, arch, source)


if __name__ == "__main__":
    os.nice(19)  # Ray's workers run at 15, and the evaluator's start must not wait for the simulator's build
    compile_first(*pickle.loads(Path("job").read_bytes()))
