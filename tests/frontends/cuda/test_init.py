"""`init`: the files that it writes, which programs it takes, and that what it writes runs."""

import re
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray import config, workloads
from cuco_ray.errors import InputError
from tests.frontends.cuda.ports import SOURCES, ported, shapes

ROOT = Path(__file__).parents[3]
MY_CODE = ROOT / "examples" / "own_workload" / "my_code.cu"
SUM = "void sum(float* g, int n, ncclComm_t c, cudaStream_t s) { ncclAllReduce(g, g, n, ncclFloat, ncclSum, c, s); }\n"


def judged(port, file=None, **flags):
    settings = {"judge": {"long_run_steps": 16}}
    return cuco_ray.evaluate(port.folder, file or port.folder / "baseline.cu", backend="sim", config=settings, **flags)


@pytest.mark.parametrize(
    ("source", "inputs", "outputs"),
    [
        (MY_CODE, {"w": "rows * cols", "x": "cols"}, {"y": "rows"}),
        ("program_with_step.cu", {"x": "rows * WIDTH", "gain": "WIDTH"}, {"y": "rows * WIDTH // ranks"}),
        ("cublas_step.cu", {"a": "m * m", "b": "m * m"}, {"c": "ranks, m * m"}),
        ("template_step.cu", {"x": "ranks, n"}, {"out": "ranks, n"}),
        (ROOT / "examples" / "scale_allgather" / "baseline.cu", {"x": "n"}, {"y": "ranks, n"}),
        ("loop_default_stream.cu", dict.fromkeys(("x", "w", "velocity"), "N"), {"w": "N", "velocity": "N"}),
    ],
    ids=["function", "program", "cublas", "template", "kernel", "loop"],
)
def test_shapes_come_from_allocations_and_from_how_far_the_step_reaches(tmp_path, source, inputs, outputs):
    port = ported(tmp_path, SOURCES / source)
    assert (shapes(port.workload.inputs), shapes(port.workload.outputs)) == (inputs, outputs)
    assert "TODO: check" not in port.manifest


def test_the_starter_runs_as_it_is(tmp_path):
    folder = tmp_path / "deep" / "my step"
    cuco_ray.init_workload(folder)
    assert cuco_ray.evaluate(folder, folder / "baseline.cu", backend="sim", config={"judge": {"long_run_steps": 16}}).ok
    assert config.load(folder / "config.yaml") == config.Config()


@pytest.mark.parametrize("name", ["guarded_setup", "loop_default_stream", "layer_class", "ring", "template_step"])
def test_the_new_workload_runs_as_it_is(tmp_path, name):
    verdict = judged(ported(tmp_path, SOURCES / f"{name}.cu"))
    assert verdict.ok, verdict.message


@pytest.mark.parametrize("name", ["all_devices", pytest.param("solver_class", marks=pytest.mark.sweep)])
def test_a_reworded_step_runs_as_it_is(tmp_path, name):
    verdict = judged(ported(tmp_path, SOURCES / f"{name}.cu"))
    assert verdict.ok, verdict.message


def test_profiler_calls_and_unreached_code_stop_nothing():
    folder = SOURCES.with_name("profiled")
    verdict = cuco_ray.evaluate(folder, folder / "baseline.cu", backend="sim", config={"judge": {"long_run_steps": 16}})
    assert verdict.ok, verdict.message


def test_a_copy_that_drops_bits_is_rejected(tmp_path):
    verdict = judged(ported(tmp_path, SOURCES / "exact_copy.cu"), SOURCES / "exact_copy_drops_bits.cu")
    assert (verdict.status, verdict.cause) == ("rejected", "imprecise")


def test_a_sum_whose_bits_differ_between_ranks_is_rejected(tmp_path):
    port = ported(tmp_path, SOURCES / "plain_sum.cu")
    assert all(spec.ordinary for spec in port.workload.tensors.values())
    assert judged(port, SOURCES / "plain_sum_rotated.cu", ranks=4).cause == "ranks differ"


def test_run_and_export_name_each_line_that_is_still_to_be_filled_in(tmp_path):
    port = ported(tmp_path, SOURCES / "unknown_scalars.cu")
    lines = [number for number, line in enumerate(port.baseline.split("\n"), 1) if "TODO" in line]
    named = ".*".join(rf"baseline.cu:{line}: {name}" for line, name in zip(lines, ("lr", "clip", "op"), strict=True))
    with pytest.raises(InputError, match=f"(?s){named}"):
        cuco_ray.optimize(port.folder, backend="sim", out=tmp_path / "run")
    with pytest.raises(InputError, match=f"(?s){named}"):
        cuco_ray.api.export_file(port.folder, port.folder / "baseline.cu", backend="sim", out=tmp_path / "export")
    (port.folder / "baseline.cu").write_text(re.sub(r"/\* TODO.*\*/", "", port.baseline))
    workloads.require_filled(workloads.load(port.folder))


def test_headers_and_other_files_of_the_program_are_followed(tmp_path):
    files = {
        "include/comm/sum.h": '#pragma once\n#include "../../util/deep.inl"\n'
        f"#ifdef USE_NCCL\n#include <nccl.h>\n{SUM}#endif\n",
        "util/deep.inl": "#include <comm/sum.h>\n#include <unistd.h>\n"
        "void scale(float*, int, cudaStream_t);\nint unused();\n",
        "src/other_program.cu": "void scale(float*, int, cudaStream_t) {}\nint main() {}\n",
        "src/scaling.cu": """__global__ void halve(float* g) { g[threadIdx.x] /= 2; }
            void scale(float* g, int n, cudaStream_t s) { halve<<<1, n, 0, s>>>(g); }
            void unrelated() { MPI_Finalize(); }""",
        "src/app.cu": """#include <comm/sum.h>
            void mean(float* g, int n, ncclComm_t c, cudaStream_t s) { sum(g, n, c, s); scale(g, n, s); }""",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    port = ported(tmp_path, tmp_path / "src" / "app.cu")
    assert "The step is mean(), from app.cu:2" in port.notes and "USE_NCCL is taken to be defined" in port.notes
    assert all(word in port.baseline for word in ("halve", "ncclAllReduce"))
    assert not any(word in port.baseline for word in ("unrelated", "unused", "unistd", "#if", "main"))


def test_a_macro_that_the_build_may_define_is_a_question(tmp_path):
    code = "#ifdef WIDE\ntypedef double real;\n#else\ntypedef float real;\n#endif\n"
    code += "void f(real* g, int n, ncclComm_t c) { ncclBcast(g, n * sizeof(real), ncclChar, 0, c, 0); }"
    assert "Taken as undefined: WIDE" in (port := ported(tmp_path, code)).notes and not port.unfilled
    (tmp_path / "Makefile").write_text("FLAGS += -DWIDE\n")
    assert ported(tmp_path, code).unfilled == ["WIDE"]
    port = ported(tmp_path, code, defines=["WIDE"])
    assert not port.unfilled and port.workload.outputs["g"].dtype == "float64"


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("Makefile", "NVCC_FLAGS = --use_fast_math -O3", ["--use_fast_math"]),
        ("CMakeLists.txt", 'set(CMAKE_CUDA_FLAGS "-fmad=false --ftz true")', ["-fmad=false, --ftz true"]),
        ("Makefile", "NVCC_FLAGS = -fmad=true # --use_fast_math", []),
    ],
)
def test_flags_of_the_build_that_round_otherwise_are_named(tmp_path, file, text, named):
    (tmp_path / file).write_text(text)
    port = ported(tmp_path, "void f(float* g, int n, ncclComm_t c) { ncclBcast(g, n, ncclFloat, 0, c, 0); }")
    assert re.findall(rf"{file} has (.*)\. Kernels", port.notes) == named


def test_a_thousand_calls_take_time_in_proportion(tmp_path, monkeypatch):
    from cuco_ray.frontends.cuda.interpreter import terms

    made, original = [0], terms.Term.__init__
    monkeypatch.setattr(terms.Term, "__init__", lambda *args: (made.append(made.pop() + 1), original(*args))[1])

    def work(calls):
        body = "".join(f"ncclAllReduce(g + {i} * n, g + {i} * n, n, ncclFloat, ncclSum, c, s);\n" for i in range(calls))
        made[0] = 0
        port = ported(tmp_path, f"void f(float* g, int n, ncclComm_t c, cudaStream_t s) {{ {body} }}")
        assert shapes(port.workload.outputs) == {"g": f"{calls} * n"}
        return made[0]

    assert work(1000) < 12 * work(100)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("// ncclAllReduce(a, b, n, ncclFloat, ncclSum, c, s);", "no host NCCL call"),
        ("void f(const int* x, ncclComm_t c) { ncclSend(x, 1, ncclInt, 0, c, 0); }", "writes none of the buffers"),
        (
            SUM + "void f(float* g, ncclComm_t a, ncclComm_t b) { sum(g, 8, a, 0); sum(g, 8, b, 0); }",
            r"several communicators \(a, b\).* Name one of sum",
        ),
        (
            SUM + "int main() { float* g; ncclComm_t c; int n; cudaMalloc(&g, 64);\nwhile (n) { sum(g, 8, c, 0);\n"
            "MPI_Bcast(&n, 1, MPI_INT, 0, MPI_COMM_WORLD); sum(g, n, c, 0); } }",
            r"code\.cu:4: MPI_Bcast is neither CUDA nor NCCL.*code\.cu:sum",
        ),
        ("#define A(x) x x x x x x x x\n" + "A(" * 12 + "1" + ")" * 12, "expand to more than"),
    ],
    ids=["no call", "no output", "two communicators", "mpi", "macro bomb"],
)
def test_what_cannot_be_ported_writes_nothing(tmp_path, code, message):
    with pytest.raises(InputError, match=message):
        ported(tmp_path, code)
    assert [path.name for path in tmp_path.iterdir()] == ["code.cu"]


@pytest.mark.parametrize(
    ("suffix", "flags", "message"),
    [(":sun", {}, "Did you mean 'sum'"), ("", {"defines": ["-X"]}, "NAME=VALUE"), ("", {"ranks": 0}, "from 1 to")],
)
def test_wrong_arguments_are_named(tmp_path, suffix, flags, message):
    with pytest.raises(InputError, match=message):
        cuco_ray.init_workload(tmp_path, source=f"{SOURCES / 'plain_sum.cu'}{suffix}", **flags)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "baseline.cu").write_text("mine")
    with pytest.raises(InputError, match=r"already has baseline\.cu"):
        cuco_ray.init_workload(tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        cuco_ray.init_workload(tmp_path / "baseline.cu")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"baseline.cu": "mine"}


@pytest.mark.parametrize("name", ["program_with_step", "layer_class"])
def test_any_damaged_source_is_ported_or_refused(tmp_path, name):
    source, count = (SOURCES / f"{name}.cu").read_text(), 0
    for at in range(0, len(source), 211):
        for text in (source[:at], source[:at] + source[at + 9 :]):
            try:
                count += bool(ported(tmp_path, text).workload)
            except InputError as error:
                assert "code.cu" in str(error)
    assert count > 5
