"""Whether the tuner beats a random choice of knobs at equal trials: python benchmarks/tuner.py times.json

It times a random sample of each kernel's settings once, and keeps the times in the file. Both ways of choosing then
search that table, which allows hundreds of seeds. They start from a random setting, since the shipped one is tuned
already. Exits with 1 unless the tuner is ahead on every kernel.
"""

import argparse
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from cuco_ray import config, workloads
from cuco_ray.backends import cascade
from cuco_ray.jobs import make_job
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.slow_path.population import Member
from cuco_ray.search.slow_path.space import Point, Space
from cuco_ray.search.slow_path.tuner import Share, Tuner

SHAPES = {"allgather_gemm": "s2048", "gemm_reduce_scatter": "s2048", "allreduce_rmsnorm": "default"}
SEED = "fused_lsa.cu"


@dataclass(frozen=True)
class Timed(Share):
    points: frozenset[Point] = frozenset()

    def has(self, point: Point) -> bool:
        return point in self.points


def measure(name: str, source: str, options: argparse.Namespace) -> dict[str, Any]:
    """The seed's own setting comes first. One that is rejected has no speed-up."""
    settings = config.load(None, {"judge": {"simulate": False}})
    shape = None if options.backend == "sim" else SHAPES[name]
    job = make_job(name, settings, backend=options.backend, shape=shape, ranks=options.ranks)
    with cascade.Cascade(job) as judge:
        space = Space(source, judge.hardware)
        others = Random(0).sample([*space.points()], min(options.settings, space.size))
        points = [*dict.fromkeys(filter(None, [space.point_of(source), *others]))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # all first, so that no compiler disturbs the times
            sources = (space.source_at(point, source) for point in points)
            builds = [*pool.map(partial(cascade.build, job, judge.hardware), sources)]
        verdicts = [one if isinstance(one, Verdict) else judge.evaluator.judge(one) for one in builds]
    speedups = [(point, verdict.speedup) for point, verdict in zip(points, verdicts, strict=True)]
    return {"hardware": judge.hardware.model_dump(mode="json"), "speedups": speedups}


def best_found(source: str, table: dict[str, Any], trials: int, in_flight: int, seed: int, *, blind: bool) -> float:
    hardware, speedups = Hardware(**table["hardware"]), {tuple(point): value for point, value in table["speedups"]}
    space, rng = Space(source, hardware), Random(seed)
    source = space.source_at(rng.choice([point for point, speedup in speedups.items() if speedup]), source)
    tuner = Tuner(source, hardware, Timed(points=frozenset(speedups)))

    def judged(number: int, text: str) -> Member:
        speedup = speedups[space.point_of(text)]
        verdict = Verdict(status="ok", stage="time", speedup=speedup) if speedup else Verdict.rejected("check", "", "")
        return Member(Candidate(id=number, origin="knobs" if number else "seed", source=text), verdict)

    tuner.learn(judged(0, source))
    waiting: list[Member] = []
    for number in range(1, trials + 1):
        if proposed := tuner.propose(number, source, rng, blind=blind):
            waiting.append(judged(number, proposed[0]))
        if len(waiting) == in_flight:
            tuner.learn(waiting.pop(0))
    return max([tuner.best, *(member.score for member in waiting)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="kernels that it has already are not timed again")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--settings", type=int, default=64, help="of each kernel, to time")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--in-flight", type=int, default=3, help="trials that are chosen before the first has a result")
    parser.add_argument("--seeds", type=int, default=200)
    options = parser.parse_args()

    tables, ahead = json.loads(options.file.read_text()) if options.file.exists() else {}, 0
    for name in SHAPES:
        source = workloads.load(name).seeds[SEED]
        if name not in tables:
            tables[name] = measure(name, source, options)
            options.file.write_text(json.dumps(tables))
        table, seeds = tables[name], range(options.seeds)
        search = partial(best_found, source, table, options.trials, options.in_flight)
        tuned, drawn = ([search(seed, blind=blind) for seed in seeds] for blind in (False, True))
        gains = [ours - theirs for ours, theirs in zip(tuned, drawn, strict=True)]
        gain, margin = statistics.mean(gains), 2 * statistics.stdev(gains) / len(gains) ** 0.5
        speedups = [speedup or 0 for _, speedup in table["speedups"]]
        print(
            f"{name}, {table['hardware']['timing']}: the seed has {speedups[0]:.3f}× and the best of {len(speedups)} "
            f"{max(speedups):.3f}×. After {options.trials} trials the tuner has {statistics.mean(tuned):.3f}× and "
            f"chance {statistics.mean(drawn):.3f}×: {gain:+.4f} ± {margin:.4f}"
        )
        ahead += gain > margin
    return int(ahead < len(SHAPES))


if __name__ == "__main__":
    sys.exit(main())
