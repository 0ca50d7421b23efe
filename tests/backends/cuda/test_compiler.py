"""Real nvcc and NCCL headers, with no GPU."""

import contextlib
import ctypes
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends import process
from cuco_ray.backends.cuda import compiler, devices, imports, node, toolchain
from cuco_ray.backends.cuda.machine import Seating
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.errors import SetupError
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.source import with_knobs

ARCH = "sm_90a"
SLOW = "#include <regex>\nint a;"


@pytest.fixture(scope="module")
def job():
    workload = workloads.load(Path(__file__).parents[3] / "examples/scale_allgather")
    return Job(workload=workload, backend="cuda", shapes=("default",), ranks=2)


@pytest.mark.nvcc
def test_the_runner_builds_and_offers_every_wrapped_call():
    offered = imports.symbols(compiler.build_runner(ARCH).read_bytes(), defined=True)
    assert {f"__wrap_{name}" for name in imports.wrapped()} | {"cuco_spare_stream"} <= set(offered)


@pytest.mark.nvcc
@pytest.mark.skipif(devices.count_gpus() > 0, reason="needs a machine without a GPU")
def test_a_missing_gpu_is_the_machines_fault(job):
    ranks = node.Ranks(job, Seating(2, shared_gpu=True, threads=True), 0)
    with contextlib.closing(ranks), pytest.raises(Trouble, match=r"driver|device") as caught:
        ranks.start(ARCH)
    assert caught.value.of_machine


@pytest.mark.nvcc
def test_a_kernels_calls_go_to_the_runner_and_its_build_is_cached(job, monkeypatch):
    built = compiler.compile_kernel(job, ARCH, job.workload.baseline, urgent=True)
    called = imports.symbols(built.binary, defined=False)
    assert "__wrap_ncclAllGather" in called
    assert "ncclAllGather" not in called
    monkeypatch.setattr(process, "run", None)
    assert compiler.compile_kernel(job, ARCH, job.workload.baseline) == built


KNOBS = """#include <cuco_ray/directive.cuh>
CUCO_KNOB(ones, 1, 1, -2);
CUCO_KNOB(tens, 3, 3, 4);
struct Digits { int low, high; };
SPECIFIER Digits digits = {.low = ones, .high = tens};
extern "C" __attribute__((visibility("default"))) int number() { return 10 * digits.high + digits.low; }
"""


def number_of(job, source, folder, tuning=True):
    built = compiler.compile_kernel(job, ARCH, source, tuning=tuning)
    assert built.source == source
    (path := folder / f"{built.identity}.so").write_bytes(built.binary)
    ctypes.CDLL(str(min(toolchain.find().cuda_lib.glob("libcudart.so.*"))))
    return ctypes.CDLL(str(path)).number()


@pytest.mark.nvcc
def test_knobs_that_only_the_host_reads_need_no_new_build(job, monkeypatch, tmp_path):
    source = KNOBS.replace("SPECIFIER", "const")
    assert number_of(job, source, tmp_path) == 31
    assert number_of(job, with_knobs(KNOBS.replace("SPECIFIER", "constexpr"), {"tens": 4}), tmp_path) == 41
    monkeypatch.setattr(process, "run", None)
    assert number_of(job, with_knobs(source, {"ones": -2, "tens": 4}), tmp_path) == 38


@pytest.mark.nvcc
def test_outside_a_search_a_knob_is_the_constant_that_its_source_says(job, tmp_path):
    """With variables for knobs, the copy would be made before its original is set."""
    source = KNOBS.replace(
        "SPECIFIER Digits digits", "extern const Digits later; Digits digits = later; const Digits later"
    )
    assert number_of(job, source, tmp_path, tuning=False) == 31


@pytest.mark.nvcc
def test_a_compile_error_quotes_its_line(job):
    verdict = compiler.compile_kernel(job, ARCH, "\nint a = 1;\nint b = undeclared_thing;\n")
    assert (verdict.status, verdict.stage) == ("rejected", "build")
    assert verdict.message == 'line 3: identifier "undeclared_thing" is undefined\n    int b = undeclared_thing;'


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("#include <thread>\n[[gnu::constructor]] void f() { std::thread([] {}).detach(); }", "std::thread"),
        (
            "[[gnu::constructor]] void f() { cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 1); }",
            "cudaDeviceSetLimit",
        ),
        ("[[gnu::constructor]] void f() { cudaSetDevice(1); }", "cudaSetDevice"),
    ],
)
def test_a_forbidden_call_is_named_before_any_gpu_time(job, code, named):
    verdict = compiler.compile_kernel(job, ARCH, code)
    assert (verdict.status, verdict.cause) == ("rejected", "contract")
    assert f"It calls {named}," in verdict.message


@pytest.mark.nvcc
def test_running_out_of_time_is_not_cached(job, monkeypatch, tmp_path):
    monkeypatch.setenv("CUCO_RAY_CACHE", str(tmp_path / "a cache"))
    hurried = job.model_copy(update={"judge": JudgeSettings(compile_seconds=0.3)})
    assert compiler.compile_kernel(hurried, ARCH, SLOW).cause == "compile time"
    assert compiler.compile_kernel(job, ARCH, SLOW).binary.startswith(b"\x7fELF")


def test_a_named_toolkit_that_is_not_there_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SetupError, match="CUDA_HOME"):
        toolchain.find.__wrapped__()


@pytest.mark.nvcc
def test_native_gin_is_built_without_efa_and_a_serialised_wgmma_is_reported(job):
    built = compiler.compile_kernel(job, ARCH, (Path(__file__).parent / "serialised.cu").read_text(), native_gin=True)
    assert any("wgmma.mma_async instructions are serialized" in note for note in built.notes)
