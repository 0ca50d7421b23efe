"""Exports that pip has installed in a fresh environment, without a GPU, on two ranks over gloo."""

import importlib.util
import json
import os
import re
import sysconfig
import venv
from pathlib import Path

import pytest

from cuco_ray.model.function import Function, Value
from cuco_ray.model.workload import InputSpec, OutputSpec, Range, Workload
from tests.export.exports import HERE, check, export, layer, run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

SCRIPT = HERE / "ranks/without_gpu.py"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def traced(name, sizes, inputs, outputs, parameters, result):
    """What tracing steps/NAME.py gives, but for the CUDA, which no rank here runs."""
    sources = {path.name: path.read_text() for path in (HERE / "steps").glob("*.py")}
    function = Function(
        file=f"{name}.py",
        source=sources[f"{name}.py"],
        modules={"helpers.py": sources["helpers.py"]},
        parameters=parameters,
        results={"1": result},
    )
    common = {"dtype": "float32", "ordinary": True}
    return Workload(
        name=name,
        ranks=(2, 4),
        shapes={"default": sizes},
        inputs={name: InputSpec(shape=shape, **common) for name, shape in inputs.items()},
        outputs={name: OutputSpec(shape=shape, rtol=1e-6, **common) for name, shape in outputs.items()},
        graph=True,
        baseline="",
        function=function,
    )


def workloads():
    x, w, state, gain, bias, out = (Value(kind="tensor", text=n) for n in ("x", "w", "state", "gain", "bias", "out"))
    eps, mode, nothing = (Value(kind="constant", text=text) for text in ("0.001", "'sum'", "None"))
    rows, gains = ("tokens", "hidden"), Value(kind="list", items=(gain, bias))
    yield layer()
    yield traced(
        "linear",
        {"tokens": Range(min=1, max=16), "hidden": 32},
        {"x": ("tokens", "hidden // ranks"), "w": ("hidden", "hidden // ranks")},
        {"out": rows},
        {"x": x, "w": w},
        out,
    )
    yield traced(
        "shaped",
        {"tokens": Range(min=1, max=6), "hidden": 8},
        {"x": rows, "state": rows, "gain": ("hidden",), "bias": ("hidden",)},
        {"out": rows, "state": rows},
        {"x": x, "state": state, "gains": gains, "eps": eps, "mode": mode, "group": Value(kind="group")},
        Value(kind="tuple", items=(out, state, nothing)),
    )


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
    folders = [export(workload, "", root / workload.name, workload.name) for workload in workloads()]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"CUCO_KERNEL": "0"}
    pip = [root / "venv/bin/python", "-m", "pip", "install", "--no-index", "--no-cache-dir", "--no-compile"]
    check([*pip, *folders], cwd=root, env=env)
    return root / "venv/bin/python"


@pytest.fixture(scope="module")
def outputs(python):
    return run_ranks([SCRIPT], NO_GPU, python=python)


@pytest.mark.parametrize("case", re.findall(r"^def case_(\w+)", SCRIPT.read_text(), re.MULTILINE))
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
