"""What the sandbox costs: the time that it adds to a candidate's programs, and a kernel's times in and out of it."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from cuco_ray import api, config
from cuco_ray.backends import process
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.sandbox import Sandbox

ROOT = Path(__file__).parents[1]


def added_milliseconds(box: Sandbox) -> float:
    """To one launch, beside a bare start of the same program."""
    with tempfile.TemporaryDirectory() as folder:
        differences = []
        for _ in range(30):
            start = time.perf_counter()
            subprocess.run(["true"], check=True)
            middle = time.perf_counter()
            process.run(["true"], seconds=60, cwd=Path(folder), box=box)
            differences.append(time.perf_counter() - 2 * middle + start)
    return 1000 * statistics.median(differences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    backend = parser.parse_args().backend
    source = (ROOT / "tests/gallery/accept/lsa_push.cu").read_text()
    print(f"Sandbox: {process.means()}")
    for enabled in (False, True):
        settings = config.load({"sandbox": {"enabled": enabled}})
        with Cascade(api.make_job(ROOT / "examples/scale_allgather", settings, backend=backend)) as cascade:
            with mock.patch.object(process, "Child", wraps=process.Child) as launches:
                cascade.judge(f"{source}\n// never compiled before: {time.time()}\n", "quick")
            verdict = cascade.judge(source)
        assert verdict.ci, verdict.message
        print(
            f"{'in' if enabled else 'out of'} it: {verdict.candidate_us:.1f} µs against {verdict.baseline_us:.1f}, "
            f"{verdict.speedup:.3f}x ({verdict.ci[0]:.3f} to {verdict.ci[1]:.3f})"
        )
    print(f"Times are {verdict.timing}, on {verdict.topology}.")
    boxes = [call.kwargs["box"] for call in launches.call_args_list if call.kwargs.get("box")]
    print(f"It adds {sum(map(added_milliseconds, boxes)):.1f} ms to the {len(boxes)} launches of a new candidate.")


if __name__ == "__main__":
    main()
