"""Compares the simulator with a GPU on scale_allgather: their verdicts, and the order of their times.

python benchmarks/simulator.py                      both halves
python benchmarks/simulator.py --compile-only ARCH  fills the compile cache; needs no GPU
python benchmarks/simulator.py --measure FILE       the GPU's half, written as JSON
python benchmarks/simulator.py --compare FILE       the simulator's half, on any machine
"""

import argparse
import itertools
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cuco_ray import workloads
from cuco_ray.backends import cascade
from cuco_ray.backends.sim.evaluator import race_check
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.source import read_knobs, uses_gin, with_knobs
from cuco_ray.model.verdict import Verdict

ROOT = Path(__file__).parents[1]
GALLERY = ROOT / "tests/gallery"
RANKS = 2
SHAPE = "odd"
# One of each kind that a quick check can see. Every rejection costs the GPU a new runner.
WRONG = ["no_entry_barrier", "no_exit_barrier", "stale_flags", "pulls_too_late", "drops_tail", "nan"]
WRONG += ["first_step_only", "writes_past_end", "changes_inputs", "hangs"]


def kernels() -> dict[str, str]:
    """A wrong one's name starts with `reject/`."""
    shaped = (ROOT / "benchmarks/simulator_kernels/shaped.cu").read_text()
    knobs, found = read_knobs(shaped), {}
    for values in itertools.product(*(knob.choices for knob in knobs)):
        chosen = {knob.name: value for knob, value in zip(knobs, values, strict=True)}
        found[" ".join(f"{name}={value}" for name, value in chosen.items())] = with_knobs(shaped, chosen)
    paths = [*sorted(GALLERY.glob("accept/*.cu")), *(GALLERY / f"reject/{name}.cu" for name in WRONG)]
    found |= {f"{path.parent.name}/{path.stem}": path.read_text() for path in paths}
    # Ranks that share a GPU cannot time GIN.
    return {name: source for name, source in found.items() if not uses_gin(source)}


def make_job(backend: str, shape: str, sms: int | None = None) -> Job:
    """The simulator takes `shape` for its own."""
    workload = workloads.load(ROOT / "examples/scale_allgather")
    headers = {path.name: path.read_text() for path in GALLERY.glob("*.cuh")}
    shapes = workload.shapes | {"sim": workload.shapes[shape]} if backend == "sim" else workload.shapes
    workload = workload.model_copy(update={"headers": headers, "shapes": shapes})
    settings = JudgeSettings(simulate=False, stall_seconds=0.5)
    return Job(workload=workload, backend=backend, shapes=(shape,), ranks=RANKS, sms=sms, judge=settings)


def compile_all(arch: str) -> None:
    job = make_job("cuda", SHAPE)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sources = [job.workload.baseline, *kernels().values()]
        list(pool.map(lambda source: cascade.precompile(job, arch, source, tuning=False), sources))


def measure(path: Path | None) -> dict[str, Any]:
    with cascade.Cascade(make_job("cuda", SHAPE)) as judge:
        compile_all(judge.hardware.arch)
        measured: dict[str, Any] = {"hardware": judge.hardware.model_dump(), "verdicts": {}}
        for name, source in kernels().items():
            verdict = judge.judge(source, "quick")
            print(f"{name}: {verdict.status} {verdict.cause or verdict.candidate_us}", flush=True)
            measured["verdicts"][name] = verdict.model_dump()
            if path:
                path.write_text(json.dumps(measured))
    return measured


def simulate(job: Job, sources: dict[str, str]) -> dict[str, Verdict]:
    with cascade.Cascade(job) as judge:
        return {name: judge.judge(source, "quick") for name, source in sources.items()}


def spearman(xs: list[float], ys: list[float]) -> float:
    def ranks(values: list[float]) -> list[float]:
        return [sum(other < value for other in values) + values.count(value) / 2 for value in values]

    return statistics.correlation(ranks(xs), ranks(ys))


def compare(measured: dict[str, Any]) -> None:
    hardware = Hardware(**measured["hardware"])
    gpu = {name: Verdict(**verdict) for name, verdict in measured["verdicts"].items()}
    sources = {name: source for name, source in kernels().items() if name in gpu}
    correct = {name: source for name, source in sources.items() if not name.startswith("reject/")}
    small = simulate(make_job("sim", "sim"), sources)
    alike = simulate(make_job("sim", SHAPE, hardware.sms), correct)

    screened, seconds = {}, []
    for name, source in sources.items():
        start = time.monotonic()
        screened[name] = race_check(make_job("cuda", SHAPE), hardware, source, "quick")
        seconds.append(time.monotonic() - start)

    def outcome(verdict: Verdict | None) -> str:
        return "" if verdict is None else f"{verdict.candidate_us:.1f} µs" if verdict.candidate_us else verdict.cause

    print(f"Measured at shape {SHAPE}: {hardware.topology}\n")
    print(f"{'':42}{'measured':16}{'modelled, sim':16}{'modelled, alike':16}screen")
    for name in sources:
        print(f"{name:42}" + "".join(f"{outcome(side.get(name)):16}" for side in (gpu, small, alike, screened)))
    print()
    passes = {
        "GPU": [name for name in sources if gpu[name].ok],
        "simulator": [name for name in sources if small[name].ok],
    }
    passes["screen"] = [name for name in sources if screened[name].status != "rejected"]
    for side, passed in passes.items():
        refused, missed = len(correct.keys() - passed), len(passed - correct.keys())
        wrong = len(sources) - len(correct)
        print(f"{side}: {refused} of {len(correct)} correct kernels refused, {missed} of {wrong} wrong ones passed")
    print(f"The screen takes a median of {statistics.median(seconds):.2f} s once the kernel is compiled.")
    for title, modelled in {"at the sim shape on 4 SMs": small, "at the GPU's shape and SMs": alike}.items():
        pairs = [(gpu[name].candidate_us, modelled[name].candidate_us) for name in correct]
        times = [(real, model) for real, model in pairs if real and model]
        correlation = spearman([real for real, _ in times], [model for _, model in times])
        print(f"Spearman's rank correlation of {len(times)} times, modelled {title}: {correlation:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    half = parser.add_mutually_exclusive_group()
    half.add_argument("--compile-only", metavar="ARCH")
    half.add_argument("--measure", metavar="FILE", type=Path)
    half.add_argument("--compare", metavar="FILE", type=Path)
    args = parser.parse_args()
    if args.compile_only:
        compile_all(args.compile_only)
    elif args.measure:
        measure(args.measure)
    else:
        compare(json.loads(args.compare.read_text()) if args.compare else measure(None))


if __name__ == "__main__":
    main()
