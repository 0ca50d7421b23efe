"""Whether a search on a shared GPU prefers a kernel that sends once to a faster one that reads its peers three times.

python benchmarks/real_link.py [--config FILE]

Exits with 1 unless the reader is the faster and the sender wins.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import cuco_ray
from cuco_ray import config, workloads
from cuco_ray.model.result import Progress
from cuco_ray.model.source import with_knobs
from cuco_ray.model.workload import Workload
from cuco_ray.store import folder

RANKS = 4
SHAPE = {"tokens": 2048, "hidden": 2048, "features": RANKS * 3 * 256}


def workload() -> Workload:
    """The sender is the built-in seed, with narrow tiles to keep it the slower."""
    built_in = workloads.load("allgather_gemm")
    seeds = {
        "reader": (Path(__file__).with_name("link_kernels") / "reads_in_place.cu").read_text(),
        "sender": with_knobs(built_in.seeds["fused_lsa.cu"], {"tile_n": 128}),
    }
    shapes = {"default": SHAPE, "sim": built_in.shapes["sim"]}
    return built_in.model_copy(update={"seeds": seeds, "shapes": shapes, "ranks": (RANKS,)})


def tell(progress: Progress) -> None:
    for line in progress.news:
        print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config")
    settings = config.load(parser.parse_args().config, {"search": {"fast_path": False, "candidates": 3, "islands": 1}})
    with tempfile.TemporaryDirectory() as work:
        result = cuco_ray.optimize(workload(), out=Path(work, "run"), backend="cuda", config=settings, on_progress=tell)
        with folder.read(Path(work, "run")) as run:
            trials = {trial.candidate.operator: trial for trial in run.trials() if trial.candidate.origin == "seed"}
    for name, trial in trials.items():
        verdict = trial.verdict
        print(f"{name}: measured {verdict.speedup}, ranked as {verdict.score}; {verdict.projection or verdict.message}")
        print("  diagnoses:", verdict.profile and [one.flaw for one in verdict.profile.diagnoses])
    reader, sender = trials["reader"], trials["sender"]
    names = {trial.candidate.id: name for name, trial in trials.items()}
    print(f"The winner is the {names.get(result.best.id, 'baseline')}, at {result.best.speedup:.3f}×.")
    return int(result.best.id != sender.candidate.id or (reader.verdict.speedup or 0) <= result.best.speedup)


if __name__ == "__main__":
    sys.exit(main())
