"""PyTorch steps: the time to the first verdict on the simulator, or on a GPU the baseline's compute beside PyTorch's.

python benchmarks/pytorch_steps.py [--ranks N] [--gpu] [STEP.py...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = sorted((Path(__file__).parents[1] / "examples" / "torch").glob("*.py"))
TARGET_SECONDS = 60
TARGET_RATIO = 1.1


def first_verdict(step: Path, ranks: int) -> bool:
    """From the .py file to an accepted device-side kernel, in a new process and with nothing in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cuco_ray", "transform", str(step), "--comm", "lsa", "--backend", "sim"]
        command += ["--ranks", str(ranks), "-o", f"{folder}/kernel.cu"]
        start, before = time.monotonic(), sum(os.times()[2:4])
        done = subprocess.run(command, env=os.environ | {"CUCO_RAY_CACHE": folder}, capture_output=True, text=True)
    seconds, cpu = time.monotonic() - start, sum(os.times()[2:4]) - before
    print(f"{step.stem:24}{seconds:6.1f} s, {cpu:6.1f} s of CPU   {(done.stdout or done.stderr).splitlines()[0]}")
    return done.returncode == 0 and seconds < TARGET_SECONDS


def compute(step: Path, ranks: int) -> bool:
    import torch

    from cuco_ray import api, config
    from cuco_ray.backends.cuda.pytorch_compute import compute_times

    job = api.make_job(step, config.load(None), backend="cuda", ranks=ranks)
    major, minor = torch.cuda.get_device_capability()
    times = compute_times(job, "default", f"sm_{major}{minor}{'a' * (major >= 9)}", torch.cuda.get_device_name())
    ratio = times.baseline_us / times.compiled_us if times.compiled_us else float("nan")
    print(f"{step.stem:24}{ratio:6.2f} of torch.compile's time: {times}")
    return ratio <= TARGET_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=Path, default=EXAMPLES)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    met = [(compute if options.gpu else first_verdict)(step, options.ranks) for step in options.steps]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
