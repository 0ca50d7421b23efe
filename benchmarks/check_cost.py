"""What the checks cost in the search of `make demo`, on the simulator: python benchmarks/check_cost.py

It runs that search with no kernel in the cache, and takes the clock's times from its journal. Then it judges the same
kernels in this process, for their CPU time. The exit status is 1 if the deeper checks took more than 20 s.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuco_ray.backends.sim import toolchain
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator
from cuco_ray.model.job import Job
from cuco_ray.model.result import Trial
from cuco_ray.store.reader import Reader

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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", type=Path, help="the folder of such a search, in place of a new one")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not (out := parser.parse_args().run):
            empty_cache(folder / "search")
            command = [sys.executable, "-m", "cuco_ray", *DEMO, "--out", str(out := folder / "run")]
            subprocess.run(command, check=True, capture_output=True)
        with Reader.open(out) as run:
            job, trials = run.job(), [trial for trial in run.trials() if trial.candidate.id and trial.verdict.ok]
        empty_cache(folder / "replay")
        cpu = replay(job, trials)

    # A would-be champion's time includes its quick check, and builders share the cores with it: this is an upper bound.
    full = [trial.verdict.seconds["evaluate"] for trial in trials if trial.verdict.depth == "full"]
    final = [trial.final.seconds["evaluate"] for trial in trials if trial.final]
    print(f"The search took {max(trial.elapsed for trial in trials) + sum(final):.1f} s on the clock.")
    print(f"Of that, {len(full)} full checks took {sum(full):.1f} s and {len(final)} final {sum(final):.1f} s.\n")
    print("| | how many | CPU seconds | each |\n|---|---|---|---|")
    for name, each in cpu.items():
        print(f"| {name} | {len(each)} | {sum(each):.1f} | {sum(each) / len(each):.2f} |")
    return int(sum(full) + sum(final) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
