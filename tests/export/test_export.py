"""An export's files, and the library that they build, as far as no GPU is needed."""

import ctypes
import json
import random
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import cuco_ray
import cuco_ray.api
from cuco_ray import parts
from cuco_ray.backends.cuda import toolchain
from cuco_ray.config import Config
from cuco_ray.errors import InputError
from cuco_ray.export import export_kernel, original, sizes
from cuco_ray.judge import JUDGE_VERSION
from cuco_ray.model import expression
from cuco_ray.model.candidate import Candidate, source_hash
from cuco_ray.model.function import Function
from cuco_ray.model.job import Job
from cuco_ray.model.result import Best, Result
from cuco_ray.model.verdict import Verdict
from cuco_ray.model.workload import InputSpec
from cuco_ray.store import folder as run_folder
from cuco_ray.store.journal import Journal
from tests.export.exports import GALLERY, HARDWARE, HERE, build_library, check, layer, verdict_for

SOURCE = (GALLERY / "features/layer/accept/staged.cu").read_text()
VERDICT = verdict_for(SOURCE)


def layer_job(backend="cuda", headers=None, **changes):
    workload = layer().model_copy(update=changes)
    return Job(workload=workload, backend=backend, shapes=("default",), ranks=2, parts=headers or parts.installed())


def make_run(folder, origin, source=SOURCE, verdict=VERDICT, **changes):
    folder.mkdir()
    journal = Journal.create(folder)
    journal.add_facts(job=layer_job(**changes).model_dump(mode="json"), hardware=HARDWARE.model_dump(mode="json"))
    if origin:
        journal.add_trial(Candidate(id=1, origin=origin, source=source), verdict.model_copy(update={"shapes": ()}), 0)
        journal.add_final(1, verdict)
        best = Best(id=1, speedup=1.25, ci=(1.2, 1.3), directive=None, origin=origin, source=source)
        facts = {"workload": "layer", "backend": "cuda", "timing": "measured", "topology": "", "ranks": 2}
        result = Result(**facts, shapes=("default",), candidates=2, accepted=2, best=best, ended="candidates", out="")
        journal.add_facts(result=result.model_dump(mode="json"))
    journal.close()
    return folder


def statement(folder):
    return json.loads((folder / "verified.json").read_text())


def test_a_winner_is_exported_with_its_final_verdict_and_only_the_headers_it_needs(tmp_path):
    folder = cuco_ray.export_winner(make_run(tmp_path / "run", "seed"))
    assert folder == tmp_path / "run/export"
    assert (folder / "kernel/kernel.cu").read_text() == SOURCE
    assert {path.name for path in (folder / "kernel").glob("*.cuh")} == {"layer.cuh", "gallery.cuh"}
    assert not (folder / "kernel/cuco_ray/gemm.cuh").exists()
    readme = (folder / "README.md").read_text()
    assert "| NCCL | 2.30.1 |" in readme
    assert "| default | 2 | tokens=1 to 12, hidden=40 | 1.250× (1.200 to 1.300) |" in readme
    assert "| default | 4 | tokens=1 to 12, hidden=40 | not timed |" in readme
    assert statement(folder)["verified"]
    assert statement(folder)["verdict"]["source_hash"] == source_hash(SOURCE)


def test_the_headers_are_those_that_the_run_judged_with(tmp_path):
    name = "cuco_ray/watchdog.cuh"
    older = parts.installed() | {name: parts.installed()[name] + "// as an earlier release had it\n"}
    folder = cuco_ray.export_winner(make_run(tmp_path / "run", "seed", headers=older))
    assert (folder / "kernel" / name).read_text() == older[name]


def test_a_winner_of_format_1_is_judged_again_and_the_journal_keeps_both_verdicts(tmp_path):
    run, said = shutil.copytree(HERE.parents[1] / "examples/replay/run", tmp_path / "run"), []
    folder = cuco_ray.export_winner(run, say=said.append)
    with run_folder.read(run) as journal:
        first, second = journal.trial(36).final, journal.recheck(36)
    assert (first.judge_version, second.verdict.judge_version) == (1, JUDGE_VERSION)
    assert statement(folder)["verified"]
    assert statement(folder)["verdict"] == second.verdict.model_dump(mode="json")
    assert (folder / "kernel/cuco_ray/gemm.cuh").read_text() == second.parts["cuco_ray/gemm.cuh"]
    assert "the times, are from judge version 1, with headers that may differ" in (folder / "README.md").read_text()
    assert len(said) == 1 and "did not keep the headers" in said[0]


def test_a_winner_that_only_a_weaker_judge_passes_is_refused(tmp_path):
    source = (GALLERY / "features/layer/reject/forgets_residual.cu").read_text()
    run = make_run(tmp_path / "run", "llm", source, verdict_for(source).model_copy(update={"judge_version": 1}))
    with pytest.raises(InputError, match=r"did not accept.*residual"):
        cuco_ray.export_winner(run)
    with run_folder.read(run) as journal:
        assert (journal.trial(1).final.status, journal.recheck(1).verdict.status) == ("ok", "rejected")
    assert not (run / "export").exists()


def test_the_snippet_of_the_docs_exports_a_kernel_without_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippet = re.findall(r"```python\n(.*?)```", (HERE.parents[1] / "docs/export.md").read_text(), re.DOTALL)[1]
    exec(snippet, {"job": cuco_ray.api.make_job(layer(), Config(), backend="sim"), "source": SOURCE})
    assert statement(tmp_path / "my_export")["verdict"]["source_hash"] == source_hash(SOURCE)


def test_a_placeholder_in_the_baseline_stops_the_export(tmp_path):
    with pytest.raises(InputError, match="lr"):
        cuco_ray.export_winner(make_run(tmp_path / "run", "seed", baseline="sgd(0.37f /* TODO: lr */);"))


@pytest.mark.parametrize("name", ["", "2fast", "my-kernel", "_native", "torch", "json", "class", "int", "a;b"])
def test_a_name_that_cannot_work_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="--name cannot be"):
        export_kernel(layer_job(), HARDWARE, SOURCE, VERDICT, tmp_path, name=name)


@pytest.mark.parametrize(("origin", "reason"), [(None, "no winner yet"), ("baseline", "no kernel beat the baseline")])
def test_a_run_without_a_winner_is_refused(tmp_path, origin, reason):
    with pytest.raises(InputError, match=reason):
        cuco_ray.export_winner(make_run(tmp_path / "run", origin))


@pytest.mark.parametrize(
    ("job", "verdict", "reason"),
    [
        (layer_job(), Verdict.rejected("check", "hang", "It hangs."), "did not accept"),
        (layer_job(), VERDICT.model_copy(update={"source_hash": "0"}), "another source"),
        (layer_job(), VERDICT.model_copy(update={"depth": "quick"}), "only the quick check"),
        (layer_job(kind="mpi"), VERDICT, "no step to call"),
    ],
)
def test_what_was_not_proven_is_refused(tmp_path, job, verdict, reason):
    with pytest.raises(InputError, match=reason):
        export_kernel(job, HARDWARE, SOURCE, verdict, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        export_kernel(layer_job(), HARDWARE, SOURCE, VERDICT, tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("backend", "verified", "doubt"), [("sim", True, "never run on a GPU"), ("cuda", False, "races")]
)
def test_an_unverified_winner_is_not_called_verified(tmp_path, backend, verified, doubt):
    said, verdict = [], VERDICT.model_copy(update={"verified": verified})
    folder = export_kernel(layer_job(backend), HARDWARE, SOURCE, verdict, tmp_path, say=said.append)
    assert statement(folder)["verified"] is False
    for path in ("README.md", "src/workload.h", "python/cuco_layer/_workload.py"):
        assert doubt in (folder / path).read_text()
    assert doubt in said[0]


def test_dimensions_are_found_from_sizes():
    rng = random.Random(0)
    for _ in range(300):
        text, names = "n", {"n": rng.randint(1, 50) * 64, "m": rng.randint(1, 9), "ranks": 2}
        for _ in range(rng.randint(0, 4)):
            text = rng.choice(["({}) + m", "3 + ({})", "({}) - 1", "9999 - ({})", "m * ({})", "({}) * ranks"]).format(
                text
            )
        text = text.replace("n)", "n / ranks)", rng.randint(0, 1))
        name, code = sizes.solve({"size": text}, ["m", "n"], ["m"], guess=False)
        assert (name, eval(code, {"size": expression.evaluate(text, names), "d": [names["m"]], "ranks": 2})) == (
            "n",
            names["n"],
        )
    for text in ("n // 2", "n * n", "n * m", "min(n, 4)", "n + rank"):
        assert sizes.solve({"size": text}, ["m", "n"], [], guess=False) is None


def test_the_steps_own_modules_are_imported_from_the_package():
    source = "import os, util, deep.er, deep.er as short\nfrom util import a\nfrom os import path\n"
    function = Function(file="my step.py", source=source, modules={"util.py": "a = 1  # kept\n", "deep/er.py": ""})
    files = original.files(function, "p")
    assert files["util.py"] == function.modules["util.py"]
    assert files["my_step.py"].splitlines() == [
        "import os",
        "import p.util as util",
        "import p.deep.er as deep",
        "from p import deep",
        "import p.deep.er as short",
        "from p.util import a",
        "from os import path",
    ]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_finds_the_toolkit_behind_a_wrapper_script(tmp_path):
    folder, home = export_kernel(layer_job(), HARDWARE, SOURCE, VERDICT, tmp_path / "out"), tmp_path / "a toolkit"
    files = {
        home / "include/cuda_runtime.h": "",
        home / "include/nccl.h": "#define NCCL_MAJOR 2\n#define NCCL_MINOR 30\n#define NCCL_PATCH 1\n",
        home / "lib/libcudart.so.13": "",
        home / "lib/libnccl.so.2": "",
        tmp_path / "mute/bin/nvcc": "#!/bin/sh\n",
        tmp_path / "wrapper/bin/nvcc": f"#!/bin/sh\necho '#$ TOP={home}/bin/..' >&2\n",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def configure(nvcc):
        only_here = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
        command = ["cmake", "-B", "build", f"-DNCCL_HOME={home}", f"-DCUDA_HOME={tmp_path / nvcc}", *only_here]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)

    assert "Set CUDA_HOME" in " ".join(configure("mute").stderr.split())
    assert (done := configure("wrapper")).returncode == 0, done.stderr
    assert f"={home}/lib/libcudart.so.13" in (folder / "build/CMakeCache.txt").read_text()


EXTENTS = [
    "cdiv(tokens, 5) * min(hidden, 7)",
    "(tokens - 20) // 3 + 9",
    "(1 - tokens) % 4 + (ranks < 3)",
    "hidden / ranks",
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """With spaces in its path, a hostile name and description, and a tensor named like a keyword."""
    extra = {"class": InputSpec(dtype="int16", shape=tuple(EXTENTS))}
    job = layer_job(name="2 Layer+", description='*/ """ \n$(oops)', inputs=layer_job().workload.inputs | extra)
    folder = export_kernel(job, HARDWARE, SOURCE, VERDICT, tmp_path_factory.mktemp("with spaces"))
    build_library(folder, f"-DCUCO_PYTHON_INCLUDE={sysconfig.get_path('include')}")
    return folder


@pytest.fixture(scope="module")
def library(built):
    loaded = ctypes.CDLL(str(built / "build/libcuco_2_layer.so"))
    loaded.cuco_2_layer_error.restype = ctypes.c_char_p
    return loaded


def dims(tokens, hidden):
    return (ctypes.c_int64 * 2)(tokens, hidden)


@pytest.mark.nvcc
def test_the_library_shows_only_its_api_and_the_header_is_c(built):
    listed = subprocess.check_output(["nm", "-D", "--defined-only", built / "build/libcuco_2_layer.so"], text=True)
    names = {line.split()[-1].removeprefix("cuco_2_layer_") for line in listed.splitlines()}
    assert names == {"error", "is_verified", "measure", "alloc", "free", "create", "prepare", "step", "destroy"}
    tools = toolchain.find()
    includes = [f"-isystem{tools.cuda_include}", f"-isystem{tools.nccl_include}"]
    subprocess.check_call(["gcc", "-std=c11", "-fsyntax-only", *includes, built / "include/cuco_2_layer.h"])


@pytest.mark.nvcc
def test_sizes_agree_with_the_workload_in_c_and_in_python(library):
    rng, buffers = random.Random(0), (ctypes.c_size_t * 3 * 5)()
    python = {"exact_div": int.__floordiv__, "floor_div": int.__floordiv__, "floor_mod": int.__mod__}
    for _ in range(200):
        chosen = {"tokens": rng.randint(1, 99), "hidden": 4 * rng.randint(1, 99), "ranks": rng.choice([2, 4])}
        assert library.cuco_2_layer_measure(dims(chosen["tokens"], chosen["hidden"]), chosen["ranks"], buffers) == 0
        assert buffers[3][1] == InputSpec(dtype="int16", shape=tuple(EXTENTS)).bytes(chosen)
        names = python | {"cdiv": lambda a, b: -(-a // b), "d": list(chosen.values()), "ranks": chosen["ranks"]}
        for text in EXTENTS:
            assert eval(sizes.as_code(text, ["tokens", "hidden"]), names) == expression.evaluate(text, chosen)


@pytest.mark.nvcc
def test_the_library_knows_what_was_verified(library):
    verified = library.cuco_2_layer_is_verified
    assert [verified(dims(12, 40), 2), verified(dims(1, 40), 4)] == [1, 1]
    assert [verified(dims(13, 40), 2), verified(dims(5, 48), 2), verified(dims(5, 40), 8)] == [0, 0, 0]


@pytest.mark.nvcc
def test_bad_arguments_give_a_reason(library):
    buffers = (ctypes.c_size_t * 3 * 5)()
    for call, reason in [
        (lambda: library.cuco_2_layer_measure(dims(1, 41), 2, buffers), b"41 is not a multiple of 2"),
        (lambda: library.cuco_2_layer_measure(dims(1 << 62, 40), 2, buffers), b"x has no valid size"),
        (lambda: library.cuco_2_layer_alloc(None, buffers), b"comm is NULL"),
        (lambda: library.cuco_2_layer_step(None, None, None, None), b"instance is NULL"),
    ]:
        assert call() == 1
        assert reason in library.cuco_2_layer_error()


@pytest.mark.nvcc
def test_the_python_module_uses_its_own_nccl_beside_another(built, tmp_path):
    rename = runpy.run_path(built / "python/build_wheel.py")["with_private_nccl"]
    nccl = toolchain.find().nccl_lib / "libnccl.so.2"
    for source, name in ((built / "build/_native.abi3.so", "_native.abi3.so"), (nccl, "nccl99999.so")):
        (tmp_path / name).write_bytes(rename(source.read_bytes(), b"nccl99999.so"))
    script = f"import ctypes; ctypes.CDLL('{nccl}', ctypes.RTLD_GLOBAL); import _native"  # as PyTorch loads its own
    log = check([sys.executable, "-c", script], cwd=tmp_path, env={"LD_DEBUG": "bindings"})
    bindings = [line.split() for line in log.splitlines() if "binding file" in line]
    reached = {Path(words[6]).name for words in bindings if words[3].startswith(str(tmp_path))}
    assert "nccl99999.so" in reached and "libnccl.so.2" not in reached
    (tmp_path / "nccl99999.so").unlink()  # it is large


def test_the_self_check_tells_wrong_values_from_roundings(tmp_path):
    include = Path(cuco_ray.export.__file__).with_name("templates") / "src"
    check(["g++", "-std=c++20", f"-I{include}", HERE / "comparisons.cpp", "-o", tmp_path / "comparisons"])
    check([tmp_path / "comparisons"])
