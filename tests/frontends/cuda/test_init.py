import re
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray import api, config, jobs, workloads
from cuco_ray.errors import InputError

ROOT = Path(__file__).parents[3]
SOURCES = Path(__file__).with_name("sources")
MY_CODE = ROOT / "examples" / "own_workload" / "my_code.cu"


def shapes(tensors):
    return {name: ", ".join(spec.shape) for name, spec in tensors.items()}


def from_text(tmp_path, text):
    (tmp_path / "code.cu").write_text(text)
    return cuco_ray.init_workload(tmp_path / "new", source=tmp_path / "code.cu")


@pytest.mark.parametrize(
    ("source", "inputs", "outputs"),
    [
        (None, {"x": "n"}, {"y": "ranks, n"}),
        (MY_CODE, {"w": "rows * cols", "x": "rows * cols"}, {"y": "rows"}),
        (SOURCES / "program_with_step.cu", {"x": "tokens * width", "gain": "width"}, {"y": "tokens * width // ranks"}),
        (SOURCES / "cublas_step.cu", {"a": "m * m", "b": "m * m"}, {"c": "ranks, m * m"}),
        (SOURCES / "template_step.cu", {"x": "ranks, n"}, {"out": "ranks, n"}),
        (ROOT / "examples" / "scale_allgather" / "baseline.cu", {"x": "n"}, {"y": "ranks, n"}),
    ],
    ids=["starter", "function", "program", "cublas", "template", "kernel"],
)
def test_the_new_workload_runs_as_it_is(tmp_path, source, inputs, outputs):
    folder = tmp_path / "deep" / "my step"
    cuco_ray.init_workload(folder, source=source)
    workload = workloads.load(folder)
    assert (shapes(workload.inputs), shapes(workload.outputs)) == (inputs, outputs)
    verdict = cuco_ray.evaluate(folder, folder / "baseline.cu", backend="sim", config={"judge": {"long_run_steps": 16}})
    assert verdict.ok, verdict.message
    assert config.load(folder / "config.yaml") == config.Config()


def test_sizes_come_from_the_program_and_only_guesses_are_marked(tmp_path):
    written = cuco_ray.init_workload(tmp_path / "known", source=SOURCES / "program_with_step.cu")
    workload = workloads.load(written.out)
    assert workload.shapes["default"] == {"tokens": 2048, "width": 256}
    assert "MPI" not in workload.baseline and "ctx.scratch" in workload.baseline
    assert "TODO: check" not in workload.baseline + (tmp_path / "known" / "workload.yaml").read_text()

    written = cuco_ray.init_workload(tmp_path / "guessed", source=MY_CODE)
    manifest = (tmp_path / "guessed" / "workload.yaml").read_text()
    assert re.findall(r"(\w+): .*# TODO", manifest) == ["default", "w", "x"]
    assert "Check what is marked TODO in workload.yaml." in written.notes


def test_scratch_is_pointed_out_and_ready_to_become_an_output(tmp_path):
    written = cuco_ray.init_workload(tmp_path, source=SOURCES / "program_with_step.cu")
    assert any(note.startswith("partial became private scratch") for note in written.notes)
    assert "TODO: if your caller reads partial" in (tmp_path / "baseline.cu").read_text()
    manifest = tmp_path / "workload.yaml"
    manifest.write_text(manifest.read_text().replace("# partial:", "partial:"))
    assert shapes(workloads.load(tmp_path).outputs)["partial"] == "tokens * width"


def test_an_untyped_buffer_that_is_reduced_in_place(tmp_path):
    (tmp_path / "util.h").write_text("// helpers\n")
    code = """#include "util.h"
        void sum(void* grads, size_t count, ncclComm_t c, cudaStream_t s) {
          ncclAllReduce(grads, grads, 2 * (count + 1), ncclBfloat16, ncclSum, c, s);
        }"""
    workload = workloads.load(from_text(tmp_path, code).out)
    assert shapes(workload.inputs) == shapes(workload.outputs) == {"grads": "2 * (count + 1)"}
    assert workload.outputs["grads"].dtype == "bfloat16" and list(workload.headers) == ["util.h"]


@pytest.mark.parametrize(
    ("body", "shape", "guessed"),
    [
        ("float* p = g; sum(static_cast<float*>((void*)p), n, c, s);", "n", False),
        ("ncclAllGather(g + k * n, g, n, ncclFloat, c, s);", "ranks, n", False),
        ("for (int i = 0; i < k; ++i) ncclRecv(g, n, ncclFloat, i, c, s);", "n", False),
        ("for (int i = 0; i < k; ++i) sum(g + i * n, n, c, s);", "n * k", True),
        ("float* p = g; for (int i = 0; i < k; ++i, p += n) sum(p, n, c, s);", "n * k", True),
        ("float* tail = &g[n]; sum(tail, n, c, s);", "n * k", True),
        ("sum(g, 16, c, s); sum(g + n - 16, 16, c, s);", "n * k", True),
    ],
)
def test_a_count_tells_the_size_only_of_a_bare_pointer(tmp_path, body, shape, guessed):
    code = f"""void sum(float* x, int n, ncclComm_t c, cudaStream_t s) {{
          ncclAllReduce(x, x, n, ncclFloat, ncclSum, c, s);
        }}
        void f(float* g, int n, int k, ncclComm_t c, cudaStream_t s) {{ {body} work<<<1, 1, 0, s>>>(g); }}"""
    folder = Path(from_text(tmp_path, code if "sum(" in body else code[code.index("void f") :]).out)
    assert shapes(workloads.load(folder).outputs) == {"g": shape}
    assert ("TODO: check the shape" in (folder / "workload.yaml").read_text()) == guessed


def test_unknown_scalars_get_telling_values_and_a_run_warns_of_them(tmp_path):
    code = """using real = double;
        template <class T> void sgd(float* g, int n, float lr, real decay, T scale, ncclComm_t c, cudaStream_t s) {
          ncclAllReduce(g, g, n, ncclFloat, ncclSum, c, s);
        }"""
    folder = Path(from_text(tmp_path, code).out)
    baseline = (folder / "baseline.cu").read_text()
    assert len({float(value) for value in re.findall(r"([\d.]+)f /\* TODO", baseline)} - {0, 1}) == 3

    def advice():
        return "".join(api._advice(jobs.make_job(folder, config.Config(), backend="sim"), "sim", tmp_path))

    assert "placeholder for lr, decay, scale" in advice()
    (folder / "baseline.cu").write_text(re.sub(r"/\*.*\*/", "", baseline))
    assert not advice()


@pytest.mark.parametrize("declaration", ["using T = __half;", "template <class T>"])
def test_an_alias_or_a_template_gets_the_dtype_that_the_baseline_uses(tmp_path, declaration):
    code = f"""{declaration} void f(const T* w, T* y, int n, ncclComm_t c, cudaStream_t s) {{
          ncclAllReduce(y, y, n, ncclHalf, ncclSum, c, s);
        }}"""
    assert {spec.dtype for spec in workloads.load(from_text(tmp_path, code).out).tensors.values()} == {"float16"}


def test_headers_from_other_folders_are_flattened(tmp_path):
    files = {
        "util/math.h": '#include "deep/sum.inl"\n#include "../util_math.h"\n#include "cuda_runtime.h"\n',
        "util/deep/sum.inl": '#include "util/math.h"\n',
        "util_math.h": "// another\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    workload = workloads.load(from_text(tmp_path, '#include "util/math.h"\n' + MY_CODE.read_text()).out)
    assert '#include "util_math.h"' in workload.baseline
    assert workload.headers == {
        "util_math.h": '#include "util_deep_sum.inl.cuh"\n#include "_util_math.h"\n#include "cuda_runtime.h"\n',
        "util_deep_sum.inl.cuh": '#include "util_math.h"\n',
        "_util_math.h": "// another\n",
    }


def test_a_step_inside_main_stays_an_mpi_program(tmp_path):
    written = from_text(tmp_path, "int main() { ncclAllReduce(x, y, 8, ncclFloat, ncclSum, comm, stream); }")
    assert workloads.load(written.out).kind == "mpi"
    assert "Verification: PASS" in written.notes[-1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("// ncclAllReduce(a, b, n, ncclFloat, ncclSum, c, s);", "no host NCCL call"),
        ("struct A { void f() { ncclBcast(x, 1, ncclInt, 0, c, s); } };", r"code\.cu:1: f cannot be called as a step"),
        ("void f(const int* x, ncclComm_t c) { ncclSend(x, 1, ncclInt, 0, c, 0); }", "writes none of its pointer"),
    ],
)
def test_what_cannot_be_ported_writes_nothing(tmp_path, code, message):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, code)
    assert not (tmp_path / "new").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "baseline.cu").write_text("mine")
    with pytest.raises(InputError, match=r"already has baseline\.cu"):
        cuco_ray.init_workload(tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        cuco_ray.init_workload(tmp_path / "baseline.cu")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"baseline.cu": "mine"}


def test_any_truncated_source_is_ported_or_refused(tmp_path):
    source = (SOURCES / "program_with_step.cu").read_text()
    ported = 0
    for end in range(0, len(source), 37):
        (tmp_path / "cut.cu").write_text(source[:end])
        try:
            written = cuco_ray.init_workload(tmp_path / str(end), source=tmp_path / "cut.cu")
        except InputError:
            continue
        ported += bool(workloads.load(written.out))
    assert ported > 20
