"""Whether the tuner beats a random choice of knobs at equal trials: python benchmarks/tuner.py [FILE]

Unless the file exists, it times every knob setting of some seeds on a GPU, and keeps the times there. Both ways of
choosing then search those tables, which allows hundreds of random seeds. They start from a random setting, since the
shipped one is tuned already. Exits with 1 unless the tuner is ahead on three kernels.
"""

import argparse
import itertools
import json
import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from sweep import KERNELS, Kernel, Sweep, compile_all, measure

from cuco_ray import workloads
from cuco_ray.model.candidate import Candidate, source_hash
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.source import host_knobs, read_knobs, with_knobs
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.slow_path.population import Member
from cuco_ray.search.slow_path.space import Space
from cuco_ray.search.slow_path.tuner import Share, Tuner

SHAPES = {
    "allgather_gemm": "s2048",
    "gemm_reduce_scatter": "s2048",
    "allreduce_rmsnorm": "t128",
    "gemm_allgather": "default",
}
SEED, RANKS, SAMPLES, TOLERANCE = "fused_lsa.cu", 4, 9, 0.02
ON_HOST = ("chain", "mail_tokens", "read_tokens", "tile_n", "band", "pace")  # these knobs need no build of their own
CONSTRUCTED = ("chain", "mail_tokens")  # and these are read only once
HARDWARE = Hardware(topology="", timing="measured", gpu="", arch="sm_90a", ranks=RANKS, sms=1, lsa_team_size=RANKS)


def knobs_of(source: str) -> str:
    """What the tuner needs to know of a source: its knobs, and which of them need a build."""
    compiled = sorted({knob.name for knob in read_knobs(source)} - host_knobs(source))
    return "\n".join([*re.findall(r"^CUCO_KNOB\(.*?\);", source, re.MULTILINE), f"Uses<{', '.join(compiled)}>;"])


def built_with(source: str, setting: dict[str, int], folder: Path) -> Kernel:
    compiled = {name: value for name, value in setting.items() if name not in ON_HOST}
    source = re.sub(rf"CUCO_KNOB\(({'|'.join(ON_HOST)}),.*?\);", r'constexpr SweptKnob \1{"\1"};', source)
    source = with_knobs(source, compiled).replace("CUCO_KERNEL(Kernel)", "CUCO_KERNEL(WithSweptKnobs<Kernel>)")
    path = folder / f"{source_hash(source)[:16]}.cu"
    path.write_text((KERNELS / "knobs.cuh").read_text() + source)
    return Kernel(path)


def add(sweep: Sweep, name: str, folder: Path) -> None:
    """Each setting's label is the workload's name and the knobs' values."""
    workload = workloads.load(name)
    source, dims = workload.seeds[SEED], workload.largest_dims(SHAPES[name], RANKS)
    source = re.sub(r'#include "(.*)"', lambda found: workload.headers[found[1]].replace("#pragma once", ""), source)
    knobs = sorted(read_knobs(source), key=lambda knob: knob.name not in CONSTRUCTED)
    shipped = {knob.name: knob.value for knob in knobs}
    settings = [dict(zip(shipped, row, strict=True)) for row in itertools.product(*(knob.choices for knob in knobs))]
    sweep.case(**dims)
    for before, setting in itertools.pairwise([{}, shipped, *settings]):
        for tensor, spec in workload.tensors.items():
            count, updated = spec.bytes(dims) // 2, tensor in workload.inputs and tensor in workload.outputs
            if not before or updated:
                scale = int(tensor in workload.inputs)  # 0 makes it an output
                sweep.input(tensor, spec.dtype, count, scale, ordinary=spec.ordinary, updated=updated)
        if any(before.get(knob) != setting.get(knob) for knob in CONSTRUCTED):
            sweep.restart()
        label = f"{name}/{json.dumps(setting, separators=(',', ':'))}"
        sweep.run(label, built_with(source, setting, folder), reference=not before, samples=SAMPLES, **setting)


def tables_of(gpu: str, points: dict[str, Any]) -> dict[str, Any]:
    """A speed-up is over the shipped setting. One with wrong results has none."""
    tables = {}
    for name in SHAPES:
        knobs = knobs_of(workloads.load(name).seeds[SEED])
        space, own = Space(knobs, HARDWARE), {}
        for label, point in points.items():
            if label.startswith(f"{name}/"):
                setting = json.loads(label.partition("/")[2])
                own[space.point_of(with_knobs(knobs, setting))] = point
        if len(own) == space.size:
            shipped = own[space.point_of(knobs)].us
            speedups = [round(shipped / own[at].us, 4) if own[at].error < TOLERANCE else None for at in space.points()]
            tables[name] = {"gpu": gpu, "knobs": knobs, "speedups": speedups}
    return tables


def best_found(table: dict[str, Any], trials: int, in_flight: int, seed: int, *, blind: bool) -> float:
    space, rng = Space(table["knobs"], HARDWARE), Random(seed)
    speedups = dict(zip(space.points(), table["speedups"], strict=True))
    source = space.source_at(rng.choice([point for point, speedup in speedups.items() if speedup]), table["knobs"])
    tuner = Tuner(source, HARDWARE, Share())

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
    parser.add_argument("file", type=Path, nargs="?", default=Path(__file__).with_name("tuner_times.json"))
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--in-flight", type=int, default=8, help="trials that are chosen before the first has a result")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--compile-only", action="store_true", help="fill the compile cache; needs no GPU")
    options = parser.parse_args()

    if not options.file.exists():
        with tempfile.TemporaryDirectory() as folder:
            sweep = Sweep(RANKS)
            for name in SHAPES:
                add(sweep, name, Path(folder))
            if options.compile_only:
                return int(not compile_all([sweep]))
            options.file.write_text(json.dumps(tables_of(*measure([sweep]))))

    ahead = 0
    for name, table in json.loads(options.file.read_text()).items():
        search = partial(best_found, table, options.trials, options.in_flight)
        tuned, drawn = ([search(seed, blind=blind) for seed in range(options.seeds)] for blind in (False, True))
        gains = [ours - theirs for ours, theirs in zip(tuned, drawn, strict=True)]
        gain, margin = statistics.mean(gains), 2 * statistics.stdev(gains) / len(gains) ** 0.5
        speedups = [speedup or 0 for speedup in table["speedups"]]
        print(
            f"{name} on an {table['gpu']}: of {len(speedups)} settings the median has "
            f"{statistics.median(speedups):.3f} of the shipped one's speed, and the best {max(speedups):.3f}. After "
            f"{options.trials} trials the tuner has {statistics.mean(tuned):.3f} and chance "
            f"{statistics.mean(drawn):.3f}: {gain:+.4f} ± {margin:.4f}"
        )
        ahead += gain > margin
    return int(ahead < 3)


if __name__ == "__main__":
    sys.exit(main())
