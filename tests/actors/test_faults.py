import subprocess
import sys

import pytest

from tests.actors.standin import ROOT


@pytest.mark.ray
def test_a_run_survives_the_loss_of_each_part_and_of_its_driver():
    """The benchmark's short form. Its runs also have a long TMPDIR, and a fractions.py in their current folder."""
    faults = ["island", "evaluator", "builder", "compiler", "runner", "SIGKILL"]
    command = [sys.executable, "-m", "benchmarks.faults", "--only", *faults]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
