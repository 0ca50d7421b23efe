import copy
import re
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cuco_ray import workloads
from cuco_ray.errors import InputError
from cuco_ray.model.workload import Range

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "scale_allgather"
FULL = {
    "name": "layer",
    "ranks": [2, 4],
    "graph": True,
    "roles": {"sender": "rank < ranks / 2"},
    "shapes": {"default": {"t": {"min": 4, "max": 64, "step": 4}, "h": 4096}, "sim": {"h": 8}},
    "inputs": {
        "x": {"dtype": "e4m3", "shape": ["t", "h"], "ordinary": True, "role": "sender"},
        "w": {"dtype": "bf16", "shape": ["h"], "constant": True},
        "r": {"dtype": "half", "shape": ["t / ranks", "h"]},
    },
    "outputs": {
        "r": {"dtype": "fp16", "shape": ["t / ranks", "h"], "deterministic": True, "error_vs_baseline": 2},
        "y": {"dtype": "float", "shape": ["t", "h"], "valid_rows": "count", "same_on_all_ranks": True, "atol": 0.5},
        "count": {"dtype": "int32", "shape": [1]},
    },
}


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(EXAMPLE, tmp_path / "my step"))


def load_with(folder, path=None, value=None, baseline="// any types"):
    """Load FULL, with the value at a dotted path replaced."""
    manifest = inner = copy.deepcopy(FULL)
    if path:
        *parents, last = path.split(".")
        for key in parents:
            inner = inner[key]
        inner[last] = value
    (folder / "workload.yaml").write_text(yaml.safe_dump(manifest, sort_keys=False))
    (folder / "baseline.cu").write_text(baseline)
    return workloads.load(folder)


@pytest.mark.parametrize("name", workloads.builtin_names())
def test_built_in_workloads_load_by_any_spelling(name):
    assert workloads.load(name.upper().replace("_", "-")).name == name


def test_every_feature_of_the_format(folder):
    workload = load_with(folder)
    assert workload.shapes["sim"] == {"t": Range(min=4, max=64, step=4), "h": 8}
    assert [spec.dtype for spec in workload.inputs.values()] == ["float8_e4m3fn", "bfloat16", "float16"]
    assert workload.graph and workload.inputs["x"].ordinary and workload.inputs["w"].constant
    assert [workload.has_role("sender", rank, 4) for rank in range(4)] == [True, True, False, False]
    assert workload.outputs["y"].valid_rows == "count"
    assert workload.bytes_per_rank("sim", 2) == 64 * 8 + 8 * 2 + 32 * 8 * 2 + 64 * 8 * 4 + 4


def test_a_folder_saved_on_windows_is_the_same_workload(folder):
    for path, encoding in zip(sorted(folder.glob("*.*")), ["utf-16", "utf-8-sig", "utf-8-sig"], strict=True):
        text = path.read_text()
        path.unlink()
        path.with_name(path.name.upper().replace("YAML", "YML")).write_text(text, encoding=encoding, newline="\r\n")
    assert workloads.load(folder) == workloads.load(folder / "WORKLOAD.YML") == workloads.load(EXAMPLE)


def test_loose_spellings(folder):
    (folder / "workload.yaml").write_text(
        """
        Ranks: 2
        Shapes:
          Default: {N: 4 * 1024, no: 1e3, t: 1..8}
          SIM: {N: 0x10}
        Inputs:
          x: {DType: torch.Float32, Shape: N}
          z: {dtype: int8_t, shape: "no, t"}
        Outputs:
          y: {dtype: FP32, shape: [ranks, cdiv(N, 3)], RTol: 1E-2}
        """
    )
    workload = workloads.load(folder)
    assert (workload.name, workload.ranks) == ("my_step", (2,))
    assert workload.shapes["default"] == {"N": 4096, "no": 1000, "t": Range(min=1, max=8)}
    assert workload.inputs["z"].dimensions(workload.largest_dims("sim", 2)) == (1000, 8)
    assert workload.outputs["y"].dimensions(workload.largest_dims("sim", 2)) == (2, 6)
    assert workload.outputs["y"].rtol == 0.01


def test_one_small_shape_serves_as_default_and_sim(folder):
    assert list(load_with(folder, "shapes", {"only": {"t": 8, "h": 8}}).shapes) == ["default", "only", "sim"]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("output", {}, "output: unknown key. Did you mean 'outputs'?"),
        ("outputs", None, "outputs: missing. Add, for example"),
        ("name", "a/b", "name: may have up to 64"),
        ("kind", "mpi", "shapes: an MPI program makes and checks its own data"),
        ("ranks", [2, 100000], "ranks: 100000 is not a count from 1 to 256"),
        ("ranks", [3], "roles.sender: with 3 ranks, 3 is not a multiple of 2"),
        ("roles.sender", "rank > 1", "roles.sender: none of 2 ranks meets"),
        ("shapes.default.h", 10**12, "shapes.default: needs"),
        ("shapes.default.h", -1, "shapes.default.h: must be a whole number"),
        ("shapes.default.h", [1, 8], "or a range, such as {min: 1, max: 4096}"),
        ("shapes.default.h", 0, "inputs.x.shape: at shape 'default' with 2 ranks, a dimension is not positive"),
        ("shapes.default.ranks", 2, "this name is reserved"),
        ("shapes.default.t.max", 62, "a step of at least 1 that leads from min to max"),
        ("shapes.default.t.step", 2, "inputs.r.shape: at shape 'default' with 4 ranks, 6 is not a multiple of 4"),
        ("shapes.sim.H", 8, "shapes.sim.H: the default shape has no such dimension. Did you mean 'h'?"),
        ("shapes", {"default": {"t": 64, "h": 65536}}, "shapes: has no `sim`"),
        ("inputs.x.dtype", "flaot32", "inputs.x.dtype: 'flaot32' is unknown. Did you mean 'float32'?"),
        ("inputs.x.dtype", None, "inputs.x.dtype: Field required"),
        ("inputs.x.role", "sendr", "Did you mean 'sender'?"),
        ("inputs.x.shape", ["Ranks"], "'Ranks' is not a dimension. Did you mean 'ranks'?"),
        ("inputs.x.shape", ["9 ** 9 ** 9"], "may only use integers"),
        ("inputs.x.shape", ["100 - t"], "largest where every range is at its max"),
        ("inputs.w.shape", ["t"], "which a constant input may not"),
        ("inputs.r.constant", True, "inputs.r.shape"),
        ("inputs.a b", {"dtype": "int", "shape": 1}, "inputs.a b: a name may have"),
        ("outputs.r.shape", ["t", "h"], "differs from inputs.r, which it updates in place"),
        ("outputs.r.dtype", "bf16", "outputs.r.dtype: differs from inputs.r"),
        ("outputs.y.rtol", 1, "an output of zeros would pass"),
        ("outputs.y.rtol", "0,001", "outputs.y.rtol: '0,001' is ambiguous. Write numbers without commas"),
        ("shapes.default.h", "1,048,576", "without commas"),
        ("outputs.y.atol", -1, "outputs.y.atol: must not be negative"),
        ("outputs.y.atol", float("nan"), "outputs.y.atol: must be a number"),
        ("outputs.y.valid_rows", "cnt", "Did you mean 'count'?"),
        ("outputs.y.valid_rows", "r", "'r' must be one integer"),
    ],
)
def test_errors_name_the_file_the_line_and_the_field(folder, path, value, message):
    with pytest.raises(InputError, match=r"my step/workload\.yaml:\d+: ") as error:
        load_with(folder, path, value)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("dtype", "code"),
    [
        ("half", 'ctx.tensor("y").as<const __nv_bfloat16>()'),
        ("float", 'ctx.tensor("y").as<unsigned>(); ctx.tensor("y").as<double>(); ctx.tensor("y").data'),
        ("int64", 'Tensor out = ctx.tensor("y"); out.as<int>()'),
        ("float", 'typedef __half h; using real = h; ctx.tensor("y").as<real>()'),
        ("float", '#include "step.cuh"'),
    ],
)
def test_a_dtype_that_the_baseline_contradicts(folder, dtype, code):
    (folder / "step.cuh").write_text('ctx.tensor("y").as<int>()')
    with pytest.raises(InputError, match=r"workload\.yaml:\d+: outputs\.y\.dtype: .* baseline\.cu uses this tensor as"):
        load_with(folder, "outputs.y.dtype", dtype, code)


@pytest.mark.parametrize(
    ("dtype", "views"),
    [("bf16", view) for view in ("char", "uint8_t", "uint4", "float4", "__nv_bfloat162", "uint16_t", "unsigned", "T")]
    + [("int32", "unsigned"), ("bf16", "float nv_bfloat16"), ("bf16", "float Pack<float,4>")],
)
def test_other_views_of_a_tensor_are_legitimate(folder, dtype, views):
    code = "".join(f'ctx.tensor("y").as<{view}>();' for view in views.split())
    assert load_with(folder, "outputs.y.dtype", dtype, code + '// ctx.tensor("w").as<int>()')


def dotted(value, prefix=""):
    for key, inner in value.items():
        yield prefix + key
        if isinstance(inner, dict):
            yield from dotted(inner, f"{prefix}{key}.")


WORDS = st.sampled_from(["t", "h", "min(t, x)", "min", "t / 0", "(", "1..", "0..0", "²", "count", "max", "sim", "1e99"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


@settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.sampled_from(list(dotted(FULL))), ANYTHING)
def test_whatever_loads_can_be_sized(folder, path, value):
    try:
        workload = load_with(folder, path, value)
    except InputError as error:
        assert "workload.yaml" in str(error)
    else:
        assert all(workload.bytes_per_rank(name, n) > 0 for name in ("default", "sim") for n in workload.ranks)


def test_seeds_and_headers_travel_with_the_workload(folder):
    (folder / "seeds").mkdir()
    for name in ("seeds/b.cu", "seeds/a.cu", "seeds/._a.cu", "seeds/tile.cuh", "seeds/notes.txt", "common.h"):
        (folder / name).write_text(name)
    workload = workloads.load(folder)
    assert workload.seeds == {"a.cu": "seeds/a.cu", "b.cu": "seeds/b.cu"}
    assert workload.headers == {"tile.cuh": "seeds/tile.cuh", "common.h": "common.h"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("reference.py", "def reference(:\n", r"reference\.py:1: invalid syntax"),
        ("reference.py", "def refrence(xp, inputs, dims): pass\ndef check(): pass", "Did you mean 'reference'"),
        ("reference.py", "", "must define reference"),
        ("refrence.py", "def reference(xp, inputs, dims): pass", r"Did you mean 'reference\.py'"),
        ("baseline.cu", "\n", r"baseline\.cu: empty"),
    ],
)
def test_a_reference_or_baseline_that_would_not_work(folder, name, text, message):
    (folder / "reference.py").unlink()
    (folder / name).write_text(text)
    with pytest.raises(InputError, match=message):
        workloads.load(folder)


@pytest.mark.parametrize("name", ["baseline.cu", "common.h", "seeds/a.cu", "program.cu"])
def test_a_header_in_a_subfolder_is_refused_with_the_rule(folder, name):
    for subfolder in ("util", "seeds"):
        (folder / subfolder).mkdir()
    (folder / "util/check.h").touch()
    (folder / "baseline.cu").write_text('#include "common.h"')
    (folder / name).write_text('#include "cuda/atomic"\n#include "util/check.h"\nint main() {}')
    with pytest.raises(InputError, match=rf'{name}:2: cannot include "util/check\.h"\. Headers must lie directly in'):
        workloads.load(folder / name if name == "program.cu" else folder)


def test_the_reference_is_optional(folder):
    (folder / "reference.py").unlink()
    assert workloads.load(folder).reference is None


def test_an_mpi_program_is_a_workload_with_the_headers_that_it_includes(tmp_path):
    files = {
        "ring.cu": '#include "a.h"\n// #include "c.h"\nint main() {}',
        "a.h": '#include "b.h"',
        "b.h": "",
        "c.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    workload = workloads.load(tmp_path / "ring.cu")
    assert (workload.name, workload.kind, workload.ranks[0], set(workload.headers)) == (
        "ring",
        "mpi",
        2,
        {"a.h", "b.h"},
    )


def test_what_is_not_a_workload(folder, tmp_path):
    for wrong, cure in (
        ("gemm_algather", "Did you mean 'gemm_allgather'?"),
        (tmp_path / "my stp", f"Did you mean '{folder}'?"),
        (tmp_path, "has no workload.yaml"),
        (folder / "baseline.cu", f"Name its folder, {folder}"),
    ):
        with pytest.raises(InputError, match=re.escape(cure)):
            workloads.load(wrong)


def test_an_input_states_its_range_in_one_line(folder):
    assert load_with(folder, "inputs.w.range", [0, "1e-3"]).inputs["w"].range == (0, 0.001)
    for wrong, told in [([1, 0], r"Did you mean \[0, 1\]"), ([0, 500], "holds only -448 to 448"), ([1], "")]:
        with pytest.raises(InputError, match=rf"workload.yaml:\d+: inputs.x.range.*{told}"):
            load_with(folder, "inputs.x.range", wrong)


def test_a_shape_given_as_dimensions(folder):
    workload = load_with(folder)
    assert workloads.with_shape(workload, "sim") == (workload, "sim")
    changed, name = workloads.with_shape(workload, " h = 16, t=6 ")
    assert (name, changed.shapes[name], changed.ranks) == ("t=6,h=16", {"t": 6, "h": 16}, (2,))
    assert workloads.with_shape(workload, "h=16")[0].shapes["h=16"]["t"] == workload.shapes["default"]["t"]
    refused = {"hh=1": "Did you mean 'h'", "t=3": "not a multiple", "h=1,024": "without commas", "h=x": "number"}
    for shape, told in (refused | {"smi": "no shape 'smi'", "h=1,h=2": "twice"}).items():
        with pytest.raises(InputError, match=told):
            workloads.with_shape(workload, shape)


def test_roundings_give_an_error_that_grows_with_the_sizes(folder):
    output = load_with(folder, "outputs.y.roundings", {"bf16": 3, "float": "h * ranks"}).outputs["y"]
    assert output.relative_error({"h": 1 << 31, "ranks": 2}) == 2 * 2**-8
    for wrong in ({"int8": 1}, {"float32": 0}, {"float32": "hh"}, {"flaot": 1}):
        with pytest.raises(InputError, match=r"workload.yaml:\d+: outputs.y.roundings"):
            load_with(folder, "outputs.y.roundings", wrong)


def test_a_nested_marker_is_named_when_the_workload_loads(folder):
    baseline = "\n// EVOLVE-BLOCK-START\nint a;\n// EVOLVE-BLOCK-START\n"
    with pytest.raises(InputError, match=r"baseline.cu:4: EVOLVE-BLOCK-START inside another block"):
        load_with(folder, baseline=baseline)
