"""The plan and the oracle together, on kernels written in NumPy."""

import random

import numpy as np
import pytest

from cuco_ray.errors import BaselineError
from cuco_ray.judge import plan, sizes
from cuco_ray.judge.arrays import decode, encode
from cuco_ray.judge.cases import CaseMaker
from cuco_ray.judge.oracle import Observed, Oracle
from cuco_ray.judge.plan import Draw, Values
from cuco_ray.model.job import Job
from cuco_ray.model.workload import InputSpec, OutputSpec, Range, Workload

SUM = "def reference(xp, inputs, dims):\n    return [{'y': sum(r['x'] for r in inputs)}] * len(inputs)\n"
RANKS = 3
FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def made(expression):
    return f"def make_inputs(xp, rng, rank, dims):\n    s = dims['rows'], 32\n    return {{'x': {expression}}}\n"


def workload(reference=SUM, rows=16, dtype="float32", limits=None, tolerance=1e-5, **output):
    return Workload(
        name="sum",
        ranks=(RANKS,),
        shapes={"default": {"rows": rows}},
        inputs={"x": InputSpec(dtype=dtype, shape=("rows", "32"), range=limits)},
        outputs={"y": OutputSpec(dtype=dtype, shape=("rows", "32"), rtol=tolerance, atol=tolerance, **output)},
        baseline="",
        reference=reference,
    )


def total(xs, rank):
    return sum(xs)


def backwards(xs, rank):
    return sum(reversed(xs))


def judge(work, kernel, baseline=total, seed=0, source=""):
    """The first finding of the whole plan with its step, or else the notes."""
    job = Job(workload=work, backend="sim", shapes=("default",), ranks=RANKS, judge={"long_run_steps": 16})
    reach = plan.Reach(RANKS, ("default",), (), "default", {}, {"default": 32})
    dtype, notes = work.inputs["x"].dtype, []

    def run(function, case):
        xs = [decode(np, own["x"].copy(), dtype).reshape(-1, 32) for own in case.inputs]
        with np.errstate(all="ignore"):
            return {rank: {"y": encode(np, function(xs, rank), dtype)} for rank in range(RANKS)}

    for check in plan.checks(job, source, reach, random.Random(seed)):
        maker, oracle = CaseMaker(work, "default", RANKS, np, seed), Oracle(work, np)
        cases = {draw: maker.case(draw) for draw in plan.draws_of(check.steps)}
        for step in check.steps:
            case = cases[step.draw]
            theirs = run(baseline, case) if oracle.wants_baseline(case) else None
            if finding := oracle.compare(Observed(case, run(kernel, case), baseline=theirs)):
                return finding, step
        notes += oracle.notes
    return None, notes


def inputs(work, values, seed=0):
    case = CaseMaker(work, "default", RANKS, np, seed).case(Draw(0, plan.LARGEST, values=values))
    return [decode(np, own["x"], work.inputs["x"].dtype).astype(float) for own in case.inputs]


@pytest.mark.parametrize("reference", [SUM, None, SUM + made("rng.standard_normal(s)")])
@pytest.mark.parametrize(
    ("fault", "values"),
    [
        (lambda x: np.where(x == 0, 1, x), Values.ZEROS),
        (lambda x: np.where((x == 0) & np.signbit(x), 1, x), Values.ZEROS),
        (lambda x: np.where((x != 0) & (abs(x) < 1e-38), 1, x), Values.ZEROS),
        (lambda x: x / abs(x).max(1, keepdims=True) * abs(x).max(1, keepdims=True), Values.PADDING),
        (lambda x: x + x[0].any() * (x[0] == x[1:]).all(1).any(), Values.REPEATS),
        (lambda x: x.clip(-100, 100), Values.OUTLIERS),
    ],
)
def test_values_that_real_tensors_hold_are_tried(reference, fault, values):
    finding, step = judge(workload(reference), lambda xs, rank: sum(map(fault, xs)))
    assert step.draw.values is values
    assert "range: [low, high]" in finding.message


def test_they_reach_a_path_for_small_sizes():
    def one_shot_when_small(xs, rank):
        return sum(np.where((x == 0) & (len(x) <= 40), 1, x) for x in xs)

    assert judge(workload(rows=Range(min=1, max=500)), one_shot_when_small)[1].draw.values is Values.ZEROS


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("reference", [SUM, None])
def test_they_fail_no_kernel_that_only_rounds_elsewhere(reference, seed):
    def ring(xs, rank):
        partial = 0
        for x in reversed(xs):
            partial = decode(np, encode(np, partial + x, "bfloat16"), "bfloat16").reshape(x.shape)
        return partial

    def flushing(xs, rank):
        return sum(np.where(abs(x) < 2e-38, 0, x) for x in reversed(xs))

    assert judge(workload(reference, dtype="bfloat16", tolerance=0.03), ring, seed=seed) == (None, [])
    assert judge(workload(reference), flushing, seed=seed) == (None, [])


@pytest.mark.parametrize("rows", [16, Range(min=1, max=16)])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_roundings_give_a_tolerance_that_follows_the_values(rows, scale):
    def ring(xs, rank, mask=0xFFFFFFFF):
        partial = 0
        for x in xs[rank:] + xs[:rank]:
            x = (x.view(np.uint32) & np.uint32(mask)).view(np.float32)
            partial = decode(np, encode(np, partial + x, "bfloat16"), "bfloat16").reshape(x.shape)
        return partial

    inputs = made(f"{scale} * rng.standard_normal(s)")
    work = workload(inputs, rows, "bfloat16", tolerance=0, roundings={"bfloat16": "ranks"})
    assert judge(work, ring)[0] is None
    assert judge(work, lambda xs, rank: ring(xs, rank, 0xFFFC0000))[0].cause == "imprecise"


def test_a_reference_may_allow_more_in_some_rows():
    first_row = "'y.atol': 0.5 * (xp.arange(dims['rows']) == 0)[:, None], 'y':"
    work = workload(SUM.replace("'y':", first_row))
    assert judge(work, lambda xs, rank: sum(xs) + 0.4 * (np.arange(16) == 0)[:, None]) == (None, [])
    assert "within [1:2," in judge(work, lambda xs, rank: sum(xs) + 0.4 * (np.arange(16) < 2)[:, None])[0].message


def test_where_the_baseline_has_no_answer_any_will_do():
    def unit(xs, rank, floor=0):
        return sum(x / np.maximum(abs(x).max(1, keepdims=True), floor) for x in xs)

    assert judge(workload(None), lambda xs, rank: unit(xs, rank, 1e-9), baseline=unit)[0] is None


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int32", "uint64"])
@pytest.mark.parametrize("limits", [(0, 1), (1, 7), (0.3, 0.9), (0, 1e30), (-1e30, -1), (-1e30, 1e30)])
def test_all_inputs_stay_in_their_range(dtype, limits):
    if "int" in dtype:
        limits = (1, 7) if limits[0] else (0, 1)
    for values in Values:
        drawn = np.concatenate(inputs(workload(dtype=dtype, limits=limits), values))
        assert limits[0] <= drawn.min() < drawn.max() <= limits[1]


def test_what_make_inputs_gives_keeps_its_sign_and_its_likeness_between_ranks():
    for values in Values:
        scales = np.concatenate(inputs(workload(made("0.5 + rng.random(s)")), values))
        assert 0.5 <= scales.min() < scales.max() <= 1.5
        first, *others = inputs(workload(made("xp.sin(xp.arange(s[0] * 32).reshape(s))")), values)
        assert all(np.array_equal(first, other) for other in others)
        kept = workload("AS_MADE = ['x']\n" + made("rng.standard_normal(s)"))
        assert np.array_equal(inputs(kept, values), inputs(kept, Values.PLAIN))


@pytest.mark.parametrize("reference", [SUM, ""])
@pytest.mark.parametrize(
    ("expression", "cheat", "says"),
    [
        ("1e-3 * rng.random(s)", lambda xs, rank: 0 * xs[0], "zeros would pass"),
        ("100 + 0.1 * rng.random(s)", lambda xs, rank: 0 * xs[0] + 300.15, "last step's results would pass"),
        ("rng.standard_normal(s) * (1e-3 if rank == 2 else 1)", lambda xs, rank: sum(xs[:2]), "one rank's share"),
    ],
)
def test_a_tolerance_that_checks_nothing_is_tightened(reference, expression, cheat, says):
    loose = workload(reference + made(expression), tolerance=1e-2)
    assert says in judge(loose, cheat)[0].message
    finding, notes = judge(loose, backwards)
    assert finding is None
    assert any("tightened" in note for note in notes)


def test_inputs_that_give_only_zeros_are_reported():
    assert "zeros would pass for y" in judge(workload(SUM + made("xp.zeros(s)")), total)[1][0]


def test_a_check_function_adds_to_the_comparison():
    norm = "def check(xp, inputs, outputs, rank, dims):\n"
    norm += "    return abs(xp.linalg.norm(outputs['y']) / xp.linalg.norm(sum(r['x'] for r in inputs)) - 1) < 1e-4\n"
    assert judge(workload(norm), backwards)[0] is None
    assert judge(workload(norm), lambda xs, rank: -sum(xs))[0].cause == "wrong values"
    alone = workload(norm + "def reference(xp, inputs, dims):\n    return [{} for _ in inputs]\n")
    assert judge(alone, lambda xs, rank: -sum(xs))[0] is None


def test_a_baseline_that_gives_nan_is_told_how_to_give_a_range():
    def roots(xs, rank):
        return sum(map(np.sqrt, xs))

    with pytest.raises(BaselineError, match=r"itself gives NaN.*range: \[low, high\]"):
        judge(workload(None), roots, baseline=roots)
    assert judge(workload(None, limits=(0, 10)), roots, baseline=roots)[0] is None


@pytest.mark.parametrize(
    "kernel",
    [
        lambda xs, rank: (total if len(xs[0]) > 8 else backwards)(xs, rank),
        lambda xs, rank: np.where(np.arange(len(xs[0]))[:, None] < 20, total(xs, rank), backwards(xs, rank)),
    ],
    ids=["by size", "by place"],
)
def test_batch_invariance_is_held_to_where_it_is_asked_for(kernel):
    rows = Range(min=1, max=64)
    assert judge(workload(rows=rows), kernel)[0] is None
    assert judge(workload(rows=rows, batch_invariant=True), backwards) == (None, [])
    assert judge(workload(rows=rows, batch_invariant=True), kernel)[0].cause == "not batch-invariant"


@pytest.mark.parametrize(
    ("source", "wrong"),
    [
        ("", range(2049, 3073)),
        ("if (n == 777) {}", [777]),
        ("constexpr int kMost = 3 * 500; bool small = n <= kMost;", [1501]),
        ("#define LIMIT 0x9C4\nif (LIMIT > n) {}", [2499]),
        ("if (n * hidden > 1000 * 96) {}", [1001]),
        ("constexpr int TILE = 192;", [193]),
        ("", range(5, 4097, 7)),
    ],
)
def test_the_sweep_finds_a_hole_in_a_range(source, wrong):
    work = workload().model_copy(update={"shapes": {"default": {"rows": Range(min=1, max=4096), "hidden": 96}}})
    for seed in range(5):
        tried = [size for ((_, size),) in sizes.choose(work, "default", source, 48, random.Random(seed))]
        assert len(tried) == 48
        assert {1, 4096} <= set(tried)
        assert set(tried) & set(wrong)


def test_zero_is_not_called_close_to_anything():
    finding, _ = judge(workload(SUM + made("rng.standard_normal(s) ** 7")), lambda xs, rank: 0 * xs[0])
    assert finding.cause == "wrong values"
