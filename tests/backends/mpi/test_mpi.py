"""Standalone programs under real nvcc and mpirun."""

import contextlib
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import cuco_ray
from cuco_ray import workloads
from cuco_ray.backends import process
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda import devices
from cuco_ray.backends.mpi import evaluator
from cuco_ray.backends.mpi.output import reported_microseconds
from cuco_ray.backends.process import MAX_OUTPUT_BYTES, Finished
from cuco_ray.errors import SetupError
from cuco_ray.model.candidate import source_hash
from cuco_ray.model.job import Job

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples/mpi"
CANDIDATE = (HERE / "scripted.cu").read_text().replace("candidate = false", "candidate = true")


def needs_mpi(test):
    return pytest.mark.nvcc(pytest.mark.skipif(not shutil.which("mpicc"), reason="needs MPI")(test))


def cascade_for(program, script=""):
    workload = workloads.load(program)
    return Cascade(
        Job(workload=workload, backend="sim", shapes=("default",), ranks=2, nccl_env={"NCCL_SCRIPT": script})
    )


@pytest.mark.parametrize(
    ("output", "microseconds"),
    [
        ("Verification: PASS\nTime: 12.3 ms\n", 12300),
        ("[0] verification: Passed\r\n[0] Time: 5e-1 s\r\n", 500_000),
        ("Verification: PASS\nTime: 1 us\nVerification: PASS\nTime: 7µs\nRuntime: 9 s", 7),
    ],
)
def test_the_largest_time_counts(output, microseconds):
    assert reported_microseconds(Finished(0, output), 1) == pytest.approx(microseconds)


@pytest.mark.parametrize(
    ("code", "output", "cause"),
    [
        (0, "Verification: PASS\nVerification: FAIL\nTime: 1 ms", "wrong values"),
        (1, "Verification: PASS\nTime: 1 ms", "crash"),
        (None, "Verification: PASS\nTime: 1 ms", "hang"),
        (0, "Time: 1 ms", "contract"),
        (0, "Verification: PASS", "contract"),
        *(
            (0, f"Verification: PASS\nTime: 1 ms\nTime: {bad} ms", "contract")
            for bad in ["0.000", "-1", "nan", "1e999"]
        ),
        pytest.param(0, "Verification: PASS\nTime: 1 ms\n".ljust(MAX_OUTPUT_BYTES), "too large", id="flood"),
    ],
)
def test_anything_but_a_clean_pass_is_rejected(code, output, cause):
    assert reported_microseconds(Finished(code, output, "time" if code is None else ""), 1).cause == cause


@needs_mpi
def test_the_speed_up_is_the_programs_own_and_says_so(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the program fails if it sees this")
    with cascade_for(HERE / "scripted.cu") as cascade:
        verdict = cascade.judge(CANDIDATE, "quick")
    assert not verdict.verified
    assert (verdict.timing, verdict.source_hash) == ("self-reported", source_hash(CANDIDATE))
    assert (verdict.speedup, verdict.baseline_us, verdict.candidate_us) == pytest.approx((3, 6000, 2000))


@needs_mpi
@pytest.mark.parametrize(("script", "cause"), [("wrong", "wrong values"), ("crash", "crash")])
def test_one_failing_rank_rejects(script, cause):
    with cascade_for(HERE / "scripted.cu", script) as cascade:
        verdict = cascade.judge(CANDIDATE)
    assert (verdict.status, verdict.cause) == ("rejected", cause)


@needs_mpi
def test_a_compile_error_names_its_line():
    with cascade_for(HERE / "scripted.cu") as cascade:
        verdict = cascade.judge("int main() {\n  return missing;\n}")
    assert verdict.cause == "compile error"
    assert verdict.message.startswith("line 2:")


@needs_mpi
def test_a_hang_ends_with_every_rank_and_its_children(monkeypatch):
    monkeypatch.setattr(evaluator, "PATIENCE", 4)
    with cascade_for(HERE / "scripted.cu", "hang") as cascade, ThreadPoolExecutor() as pool:
        verdict, ranks = pool.submit(cascade.judge, CANDIDATE), []
        while len(ranks) < 4 and not verdict.done():
            with contextlib.suppress(psutil.Error):
                ranks = [child for child in psutil.Process().children(recursive=True) if child.name() == "program"]
            time.sleep(0.05)
        assert verdict.result().cause == "hang"
    assert len(ranks) == 4
    assert not any(rank.is_running() for rank in ranks)


@needs_mpi
@pytest.mark.skipif(not process.means().namespaces, reason="needs user namespaces")
def test_a_program_reaches_no_server_on_this_machine():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with cascade_for(HERE / "scripted.cu", f"port {server.getsockname()[1]}") as cascade:
            assert cascade.judge(CANDIDATE, "quick").ok
        with pytest.raises(BlockingIOError):
            server.accept()


@needs_mpi
@pytest.mark.skipif(devices.count_gpus() > 0, reason="needs a machine without a GPU")
def test_a_gpu_program_without_a_gpu_says_why():
    with pytest.raises(SetupError, match=r"(?s)cudaGetDeviceCount.*no GPU.*does not run standalone programs"):
        cascade_for(EXAMPLES / "allgather.cu")


@needs_mpi
@pytest.mark.gpu
def test_the_gpu_example_passes():
    with cascade_for(EXAMPLES / "allgather.cu") as cascade:
        verdict = cascade.judge(cascade.job.workload.baseline.replace("blocks, 32,", "blocks, 128,"), "quick")
    assert verdict.ok, verdict.message


@needs_mpi
@pytest.mark.ray
def test_an_example_goes_through_run(tmp_path):
    config = {"judge": {"program_samples": 8, "finalists": 1}}
    result = cuco_ray.optimize(EXAMPLES / "host_only.cu", out=tmp_path / "run", candidates=2, islands=1, config=config)
    assert (result.timing, result.candidates, result.accepted) == ("self-reported", 2, 2)
    assert (tmp_path / "run/best.cu").read_text() == result.best.source
