"""What the checks cost in the search of `make demo`, on the simulator: python benchmarks/check_cost.py

It runs that search in pairs with no kernel in the cache, once with a copy of the package that lacks the deeper checks.
Then it judges the same kernels in this process, for their CPU time. It exits with 1 if they added over 20 s.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuco_ray.backends.sim import checks, toolchain
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator
from cuco_ray.model.job import Job
from cuco_ray.model.result import Trial
from cuco_ray.store.reader import Reader

PACKAGE = Path(checks.__file__).parents[2]
DEMO = ["run", "gemm_allgather", "--candidates", "24", "--backend", "sim"]
TARGET_SECONDS = 20


def empty_cache(folder: Path) -> None:
    """Makes `folder` the cache, with only what `make setup` builds."""
    tools = toolchain.prepare()
    for entry in (tools.runtime.parent, tools.stand_ins):
        shutil.copytree(entry, folder / entry.parent.name / entry.name)
    os.environ["CUCO_RAY_CACHE"] = str(folder)


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def replay(job: Job, trials: list[Trial]) -> dict[str, list[float]]:
    """The CPU seconds of each build and check, with one evaluator as in the search."""
    seconds = defaultdict[str, list[float]](list)

    def timed(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
        start, result = cpu_seconds(), work(*arguments)
        seconds[name].append(cpu_seconds() - start)
        return result

    judge = SimEvaluator(job)
    judge.start(timed("build", compile_kernel, job, job.workload.baseline))
    for trial in trials:
        build = timed("build", compile_kernel, job, trial.candidate.source)
        for depth in dict.fromkeys(["quick", trial.verdict.depth, *(["final"] if trial.final else [])]):
            verdict = timed(depth, judge.judge, build, depth)
            assert verdict.ok, verdict.message
    return seconds


def without_deeper_checks(folder: Path) -> Path:
    """The timed runs are the simulator's quick check, so that stays."""
    package = shutil.copytree(PACKAGE, folder / PACKAGE.name)
    with (package / Path(checks.__file__).relative_to(PACKAGE)).open("a") as file:
        file.write("\ndef carry_out(*_): pass\n")
    return folder


def search_seconds(root: Path, out: Path) -> float:
    empty_cache(out.with_suffix(".cache"))
    command, start = [sys.executable, "-m", "cuco_ray", *DEMO, "--out", str(out)], time.monotonic()
    subprocess.run(command, cwd=root, env=os.environ | {"PYTHONPATH": str(root)}, check=True, capture_output=True)
    return time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=3)
    pairs, added = parser.parse_args().pairs, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bare = without_deeper_checks(folder / "bare")
        for pair in range(pairs):
            whole = search_seconds(PACKAGE.parent, folder / f"whole{pair}")
            added.append(whole - search_seconds(bare, folder / f"bare{pair}"))
            print(f"The search took {whole:.1f} s, to which the deeper checks added {added[-1]:.1f}.", flush=True)
        with Reader.open(folder / "whole0") as run:
            job, trials = run.job(), [trial for trial in run.trials() if trial.candidate.id and trial.verdict.ok]
        empty_cache(folder / "replay")
        cpu = replay(job, trials)

    print("\n| | how many | CPU seconds | each |\n|---|---|---|---|")
    for name, each in cpu.items():
        print(f"| {name} | {len(each)} | {sum(each):.1f} | {sum(each) / len(each):.2f} |")
    return int(statistics.median(added) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
