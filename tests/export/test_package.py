"""Exports that pip has installed in a fresh environment, without a GPU, on two ranks over gloo."""

import importlib.util
import json
import os
import sysconfig
import venv
from pathlib import Path

import pytest

from cuco_ray import workloads
from tests.export.exports import HERE, cases_of, check, export, layer, run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

SCRIPT = HERE / "ranks/without_gpu.py"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """It reaches this environment's PyTorch and pip through a path file, but not its cuco-ray."""
    root = tmp_path_factory.mktemp("fresh environment")
    venv.create(root / "venv", symlinks=True)
    (root / "borrowed").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "cuco_ray" not in path.name:
            (root / "borrowed" / path.name).symlink_to(path)
    (next(root.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(str(root / "borrowed"))
    steps = {
        name: workloads.load(HERE / f"steps/{name}.py") for name in ("linear", "shaped", "rooted", "update", "cached")
    }
    folders = [export(workload, "", root / name, name) for name, workload in (steps | {"layer": layer()}).items()]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"CUCO_KERNEL": "0"}
    pip = [root / "venv/bin/python", "-m", "pip", "install", "--no-index", "--no-cache-dir", "--no-compile"]
    check([*pip, *folders], cwd=root, env=env)
    includes = [f"-I{root}/linear/src", f"-I{sysconfig.get_path('include')}"]
    check(
        ["g++", "-std=c++20", "-shared", "-fPIC", *includes, HERE / "shortcut.cpp", "-o", root / "borrowed/shortcut.so"]
    )
    return root / "venv/bin/python"


@pytest.fixture(scope="module")
def outputs(python):
    return run_ranks([SCRIPT], NO_GPU, python=python)


@pytest.mark.parametrize("case", cases_of(SCRIPT))
def test_on_both_ranks(outputs, case):
    for status, output in outputs:
        assert status == 0 and f"passed {case} " in output, output


def test_ranks_whose_repeated_calls_differ_end_with_an_error_instead_of_hanging(python):
    ended = run_ranks([HERE / "ranks/drifting.py"], NO_GPU, python=python, seconds=90)
    assert [status for status, _ in ended] == [1, 1], ended
    for _, output in ended:
        assert "rank 0 made a call that falls back; rank 1 made the usual call" in output


def test_verify_checks_and_times_the_fall_back(python):
    (status, output), (other, _) = run_ranks(["-m", "linear.verify", "--json", "--seconds=0.01"], NO_GPU, python=python)
    assert (status, other) == (0, 0), output
    report = json.loads(output[output.index("{\n") :])
    assert (report["right"], report["kernel_ran"]) == (True, False)
    assert [row["dims"]["tokens"] for row in report["sizes"]] == [1, 6, 16]
    assert set(report["sizes"][0]["us"]) == {"linear", "eager PyTorch"}
