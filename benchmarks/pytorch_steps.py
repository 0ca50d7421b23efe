"""PyTorch steps: the time to the first verdict on the simulator, or on a GPU the baseline's compute beside PyTorch's.

python benchmarks/pytorch_steps.py [--ranks N] [--gpu] [STEP.py...]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from cuco_ray import api, config
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda.devices import visible_gpus
from cuco_ray.backends.cuda.pytorch_compute import compute_times
from cuco_ray.search.fast_path.rules import lower_by_rules

EXAMPLES = sorted((Path(__file__).parents[1] / "examples" / "torch").glob("*.py"))
TARGET_SECONDS = 60
TARGET_RATIO = 1.1


def judge_first(step: Path, ranks: int) -> None:
    """What a run does up to its first verdict on a device-side kernel."""
    job = api.make_job(step, config.load(None), backend="sim", ranks=ranks).without_model()
    with Cascade(job) as cascade:
        verdict = cascade.judge(lower_by_rules(job.workload, "lsa"), "quick")
    sys.exit(None if verdict.ok else verdict.message)


def first_verdict(step: Path, ranks: int) -> bool:
    """In a new process. The cache starts empty, so the first step also pays for building the simulator."""
    child = multiprocessing.get_context("spawn").Process(target=judge_first, args=(step, ranks))
    start, before = time.monotonic(), sum(os.times()[2:4])
    child.start()
    child.join()
    seconds, cpu = time.monotonic() - start, sum(os.times()[2:4]) - before
    print(f"{step.stem:24}{seconds:6.1f} s, {cpu:6.1f} s of CPU   {'rejected' if child.exitcode else 'accepted'}")
    return child.exitcode == 0 and seconds < TARGET_SECONDS


def compute(step: Path, ranks: int) -> bool:
    job = api.make_job(step, config.load(None), backend="cuda", ranks=ranks)
    times = compute_times(job, "default", visible_gpus()[0])
    ratio = times.baseline_us / times.compiled_us if times.compiled_us else float("nan")
    print(f"{step.stem:24}{ratio:6.2f} of torch.compile's time: {times}")
    return ratio <= TARGET_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=Path, default=EXAMPLES)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["CUCO_RAY_CACHE"]:
        met = [(compute if options.gpu else first_verdict)(step, options.ranks) for step in options.steps]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
