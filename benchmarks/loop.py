"""How quickly a search with no LLM gets going, from an empty compile cache: python benchmarks/loop.py [WORKLOAD]

Exits with 1 if a figure misses its target. The targets are for a GPU host with 16 cores.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

import cuco_ray
from cuco_ray.model.result import Progress
from cuco_ray.store import folder

FIRST_SECONDS, CANDIDATES_A_MINUTE, BUSY = 15, 40, 0.8


def search(options: argparse.Namespace, out: Path) -> tuple[float, list[Progress]]:
    """The seconds from this process's start to the first verdict, and each look at the run before its finals."""
    began, reached, looks = psutil.Process().create_time(), dict[str, float](), list[Progress]()

    def watch(progress: Progress) -> None:
        if progress.phase not in ("stopped", "done"):
            looks.append(progress)
        if progress.phase == "final":
            raise KeyboardInterrupt  # the winner is of no interest here
        stages = {"begun": True, "baseline checked": progress.groups, "first verdict": progress.candidates > 1}
        stages |= {"first champion, checked in full": progress.best_id}
        for stage in (stage for stage, has in stages.items() if has and stage not in reached):
            reached[stage] = time.time() - began
            print(f"{reached[stage]:5.1f} s  {stage}", flush=True)

    flags = {name: getattr(options, name) for name in ("backend", "ranks", "candidates", "config")}
    with contextlib.suppress(KeyboardInterrupt):
        cuco_ray.optimize(options.workload, out=out, on_progress=watch, **flags)
    print(f"{looks[-1].candidates} candidates, the best at {looks[-1].best_speedup:.3f}×, on {looks[-1].topology}")
    return reached["first verdict"], looks


def busy_seconds(looks: list[Progress]) -> float:
    """For which an evaluator was at work, up to the last of these."""
    available = sum(now.groups * (now.elapsed - then.elapsed) for then, now in itertools.pairwise(looks))
    return looks[-1].gpu_busy * available


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default=Path(__file__).parents[1] / "examples/own_workload")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--candidates", type=int, default=120)
    parser.add_argument("--config")
    parser.add_argument("--warm", action="store_true", help="use the usual compile cache")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if not options.warm:
            os.environ["CUCO_RAY_CACHE"] = f"{work}/cache"
        first_seconds, looks = search(options, Path(work, "run"))
        with folder.read(Path(work, "run")) as run:
            trials = [*run.trials()][1:]

    seconds = defaultdict(list)
    for trial in trials:
        for stage, spent in trial.verdict.seconds.items():
            seconds[f"{stage}, {trial.verdict.depth}" if stage != "build" else stage].append(spent)
    for stage, spent in sorted(seconds.items()):
        print(f"{stage:<18}{len(spent):4} times, median {statistics.median(spent):5.1f} s, in all {sum(spent):6.1f} s")

    first = next(place for place, look in enumerate(looks) if look.candidates > 1)
    span = looks[-1].elapsed - looks[first].elapsed
    rate = 60 * sum(trial.candidate.origin == "knobs" for trial in trials) / span
    busy = (busy_seconds(looks) - busy_seconds(looks[: first + 1])) / span
    print(f"first verdict after {first_seconds:.1f} s (target {FIRST_SECONDS})")
    print(f"then {rate:.0f} knob candidates a minute (target {CANDIDATES_A_MINUTE})")
    print(f"with the evaluator at work for {busy:.0%} of the time (target {BUSY:.0%})")
    return int(first_seconds > FIRST_SECONDS or rate < CANDIDATES_A_MINUTE or busy < BUSY)


if __name__ == "__main__":
    sys.exit(main())
