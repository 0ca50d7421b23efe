"""What only a real GPU can show. tests/gallery has the wrong and the right kernels."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[3]
WORKLOAD = ROOT / "examples/scale_allgather"
OWN_STREAM = Path(__file__).with_name("own_stream.cu")


def eval_command(kernel):
    return [sys.executable, "-m", "cuco_ray", "eval", WORKLOAD, ROOT / "tests/gallery" / kernel, "--backend", "cuda"]


def test_a_stream_of_its_own_gets_no_extra_sms():
    settings = JudgeSettings(simulate=False)
    job = Job(workload=workloads.load(WORKLOAD), backend="cuda", shapes=("odd",), ranks=2, sms=16, judge=settings)
    with Cascade(job) as judge:
        assert judge.hardware.sms == 16
        verdict = judge.judge(OWN_STREAM.read_text(), "quick")
    assert verdict.ok, verdict.message


@pytest.mark.parametrize(
    ("kernel", "code", "says"),
    [
        ("accept/lsa_push.cu", 0, "registers"),
        ("accept/counted_flags.cu", 0, "registers"),
        ("reject/hangs.cu", 1, "is stuck on the GPU in scale_push"),
        ("reject/nan.cu", 1, "NaN"),
    ],
)
def test_eval(kernel, code, says, tmp_path):
    (config := tmp_path / "config.yaml").write_text("judge: {simulate: false}")
    done = subprocess.run([*eval_command(kernel), "--config", config, "--json"], capture_output=True, text=True)
    verdict = json.loads(done.stdout)
    assert done.returncode == code, verdict
    assert says in verdict["message"]
    assert verdict["timing"] == (None if code else "measured")


def test_a_hung_runner_does_not_outlive_its_evaluator(tmp_path):
    (config := tmp_path / "config.yaml").write_text("judge: {simulate: false, stall_seconds: 600}")
    with subprocess.Popen([*eval_command("reject/hangs.cu"), "--config", config]) as evaluator:
        # Ranks spin on the host while they wait for a kernel; nothing else takes a runner this much CPU time.
        while not (hung := [child for child in psutil.Process(evaluator.pid).children(True) if spins(child)]):
            assert evaluator.poll() is None
            time.sleep(0.2)
        evaluator.kill()
    deadline = time.monotonic() + 10
    while hung[0].is_running() and hung[0].status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def spins(process):
    try:
        return process.name() == "runner" and process.cpu_times().user > 4
    except psutil.NoSuchProcess:
        return False
