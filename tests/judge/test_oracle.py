import ml_dtypes
import numpy as np
import pytest

from cuco_ray.errors import InputError
from cuco_ray.judge.arrays import decode, encode
from cuco_ray.judge.cases import POISONS, CaseMaker
from cuco_ray.judge.oracle import Observed, Oracle, compare_bits
from cuco_ray.judge.plan import SMALLEST, Draw
from cuco_ray.model.workload import InputSpec, OutputSpec, Range, Workload

DOUBLES = "def reference(xp, inputs, dims):\n    return [{'y': 2 * rank['x']} for rank in inputs]\n"
NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def workload(reference=DOUBLES, rows=4, **output):
    return Workload(
        name="doubles",
        ranks=(2,),
        shapes={"default": {"rows": rows}},
        inputs={
            "x": InputSpec(dtype="float32", shape=("rows", "8")),
            "w": InputSpec(dtype="int8", shape=("64",), constant=True),
        },
        outputs={"y": OutputSpec(dtype="float32", shape=("rows", "8"), rtol=1e-5, **output)},
        baseline="",
        reference=reference,
    )


def right(case):
    return [2 * rank["x"].view(np.float32).reshape(-1, 8) for rank in case.inputs]


def as_outputs(arrays):
    return {rank: {"y": encode(np, y, "float32")} for rank, y in enumerate(arrays)}


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_round_to_the_nearest(dtype):
    values = np.random.default_rng(0).standard_normal(10_000).astype(np.float32) * 8
    nearest = values.astype(getattr(ml_dtypes, dtype, np.float16)).astype(np.float32)
    ours = decode(np, encode(np, values, dtype), dtype)
    assert np.array_equal(np.abs(ours - values), np.abs(nearest - values))  # a tie may go either way


@pytest.mark.parametrize("dtype", ["float32", *NARROW])
def test_poison_is_no_plausible_value(dtype):
    values = decode(np, np.repeat(np.array(POISONS, np.uint8), 4), dtype)
    assert not (np.abs(values) < 100).any()


@pytest.mark.parametrize("cause", ["unwritten", "not finite", "stale", "overwritten", "imprecise", "wrong values"])
def test_says_where_values_are_wrong_and_what_they_look_like(cause):
    maker = CaseMaker(workload(), "default", 2, np, seed=1)
    before, case, after = (maker.case(Draw(number)) for number in range(3))
    ys = right(case)
    step = Observed(case, as_outputs(ys), 0x7B, previous=before, following=after)
    assert Oracle(workload(), np).compare(step) is None
    ys[1][2, 3:6] = {
        "unwritten": np.frombuffer(b"\x7b" * 4, np.float32),
        "not finite": np.inf,
        "stale": right(before)[1][2, 3:6],
        "overwritten": right(after)[1][2, 3:6],
        "imprecise": ys[1][2, 3:6] * 1.001,
        "wrong values": 1000,
    }[cause]
    finding = Oracle(workload(), np).compare(Observed(case, as_outputs(ys), 0x7B, previous=before, following=after))
    assert finding.cause == cause
    assert finding.message.startswith("rank 1, y: 3 of 32 values are wrong, within [2:3, 3:6]")


def test_cases_repeat_by_seed_keep_their_weights_and_reach_the_ends_of_a_range():
    varying = workload(rows=Range(min=2, max=20, step=2))
    one, other = (CaseMaker(varying, "default", 2, np, seed=5) for _ in range(2))
    first = one.case(Draw(0))
    assert np.array_equal(first.inputs[1]["x"], other.case(Draw(0)).inputs[1]["x"])
    assert np.array_equal(one.case(Draw(1)).inputs[0]["w"], first.inputs[0]["w"])
    assert not np.array_equal(one.case(Draw(2, weights=1)).inputs[0]["w"], first.inputs[0]["w"])
    assert [one.case(Draw(3, edge)).dims["rows"] for edge in (1, 2)] == [2, 20]
    assert {one.case(Draw(number)).dims["rows"] for number in range(300)} == set(range(2, 21, 2))


def test_error_may_be_bounded_by_the_baselines():
    bounded = workload(error_vs_baseline=2)
    case = CaseMaker(bounded, "default", 2, np, seed=1).case(Draw(0))
    off_by = {error: as_outputs([y * (1 + error) for y in right(case)]) for error in (1e-6, 1.5e-6, 5e-6)}
    assert Oracle(bounded, np).compare(Observed(case, off_by[1.5e-6], baseline=off_by[1e-6])) is None
    assert Oracle(bounded, np).compare(Observed(case, off_by[5e-6], baseline=off_by[1e-6])).cause == "imprecise"


@pytest.mark.parametrize(
    ("fewest", "most", "held"), [(1, 64, False), (32, 64, True), (511, 9000, False), (512, 9000, True)]
)
def test_that_bound_spares_only_a_shapes_steps_that_are_too_small_to_tell(fewest, most, held):
    bounded = workload(rows=Range(min=fewest, max=most), error_vs_baseline=2)
    case = CaseMaker(bounded, "default", 2, np, seed=1).case(Draw(0, SMALLEST))
    off_by = {error: as_outputs([y * (1 + error) for y in right(case)]) for error in (1e-6, 5e-6, 1e-4)}
    oracle = Oracle(bounded, np)
    assert bool(oracle.compare(Observed(case, off_by[5e-6], baseline=off_by[1e-6]))) == held
    assert oracle.compare(Observed(case, off_by[1e-4], baseline=off_by[1e-6]))  # the tolerance holds at any size


def test_bits_must_repeat_where_the_workload_says_so():
    across_ranks, across_runs = [(1, {(0, "y"): 7, (1, "y"): 8})], [(1, {(0, "y"): 7}), (1, {(0, "y"): 8})]
    assert compare_bits(workload(same_on_all_ranks=True), across_ranks).cause == "ranks differ"
    assert compare_bits(workload(deterministic=True), across_runs).cause == "not deterministic"
    assert compare_bits(workload(deterministic=True), across_ranks) is None
    assert compare_bits(workload(same_on_all_ranks=True), across_runs) is None


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("1 / 0", "line 2: ZeroDivisionError"),
        ("return {}", "one dict of arrays for each rank"),
        ("return [{}, {}]", "gave rank 0 no y"),
        ("return [{'y': xp.zeros(3)}] * 2", r"shape \(3,\)"),
        ("return [{'y': xp.full((4, 8), xp.nan)}] * 2", "NaN"),
    ],
)
def test_a_faulty_reference_is_blamed_and_not_the_kernel(body, says):
    faulty = workload(f"def reference(xp, inputs, dims):\n    {body}\n")
    case = CaseMaker(faulty, "default", 2, np, seed=1).case(Draw(0))
    with pytest.raises(InputError, match=f"reference.py of doubles: .*{says}"):
        Oracle(faulty, np).compare(Observed(case, as_outputs(right(case))))


def test_one_that_remembers_passes_the_same_bits_and_judges_any_others():
    case = CaseMaker(workload(), "default", 2, np, seed=1).case(Draw(0))
    oracle, ys = Oracle(workload(), np, remembers=True), right(case)
    outputs = as_outputs(ys)  # as in a bank, later steps come in the same memory
    assert [oracle.compare(Observed(case, outputs)) for _ in range(2)] == [None, None]
    outputs[1]["y"].view(np.float32)[5] *= 1 + 1e-6
    assert oracle.compare(Observed(case, outputs)) is None
    outputs[1]["y"].view(np.float32)[5] += 1
    assert all(oracle.compare(Observed(case, outputs)).message.startswith("rank 1, y: 1 of 32") for _ in range(2))
