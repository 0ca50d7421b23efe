"""Which rules fit, and what the fast path does with their kernels. Nothing is compiled here."""

import asyncio

import pytest

from cuco_ray import api, workloads
from cuco_ray.codegen import precision
from cuco_ray.frontends.cuda.analysis import analyze
from cuco_ray.model.graph import Loop, Store, Term
from cuco_ray.model.profile import Profile, Projection
from cuco_ray.model.source import read_directive, read_knobs
from cuco_ray.model.verdict import ShapeTime, Verdict
from cuco_ray.search.fast_path import fusing, fusion
from tests.search.fast_path.test_lowering import HARDWARE, OK, RACE, Script
from tests.search.fast_path.trials import EXAMPLES, HERE, job_for

MLP = workloads.load(HERE / "mlp")
JOB = job_for("gemm_reduce_scatter")


def measured(speedup):
    return Verdict(status="ok", stage="time", timing="measured", speedup=speedup, ci=(speedup - 0.02, speedup + 0.02))


def best(judge, job=JOB):
    return asyncio.run(fusing.best(job, HARDWARE, judge, None, "lsa"))


@pytest.mark.parametrize("backend", ["lsa", "gin"])
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("gemm_allgather", "product_then_move"),
        ("gemm_reduce_scatter", "product_then_sum"),
        ("gemm_allreduce", "product_then_sum"),
        ("allgather_gemm", "gather_then_product"),
    ],
)
def test_a_built_in_product_is_fused_with_the_knobs_of_its_seed(name, rule, backend):
    workload = workloads.load(name)
    (design,) = fusion.plan(workload, backend).designs
    assert design.rules == (rule,)
    assert analyze(design.source).calls == ()
    assert (read_directive(design.source).backend, read_directive(design.source).placement) == (backend, "fused")
    ours = {knob.name.partition("_")[2]: knob.value for knob in read_knobs(design.source)}
    assert all(ours[knob.name] == knob.value for knob in read_knobs(workload.seeds.get(f"fused_{backend}.cu", "")))


def test_rows_that_change_their_order_do_not_part_a_product_from_its_collective():
    pytest.importorskip("torch")
    found = fusion.plan(workloads.load(HERE / "batch_first.py", 2), "lsa")
    assert {"gather_then_product", "product_then_sum"} <= set(found.designs[0].rules)


def test_each_rule_that_fits_gives_a_design_and_the_other_calls_are_lowered():
    designs = fusion.plan(MLP, "lsa").designs
    assert [len(design.rules) for design in designs] == [2, 1, 1]
    assert ["collectives." in design.source for design in designs] == [False, True, True]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("beta = 0.f", "beta = 1.f", "its alpha is not plainly 1, or its beta 0"),
        ("ncclHalf, ncclSum", "ncclHalf, ncclMax", "the epilogue adds, and this takes the max"),
        ("all, y, share,", "all, y, share / 2,", "what is sent is not the whole product"),
        ("all, y, share,", "all, y, count_of(share),", "the value of `count_of(share)` is not known"),
        (
            "  CHECK(ncclReduceS",
            "  relu<<<1, 1>>>(middle, 0);\n  CHECK(ncclReduceS",
            "other work has to run",
        ),
        ("  CHECK(ncclReduceS", "  if (tokens > 4) CHECK(ncclReduceS", "under different conditions"),
        ("  CHECK(ncclReduceS", "  for (int i = 0; i < 2; ++i) CHECK(ncclReduceS", "in different loops"),
        ("ncclSum, comm, stream));", "ncclSum, comm, stream));\n  relu<<<1, 1>>>(all, 1);", "also used elsewhere"),
        ("half *all, *middle;", "half *all, *middle;\n  void more() { cudaStreamCreate(nullptr); }", "several streams"),
    ],
)
def test_what_prevents_a_rule_is_named(old, new, reason):
    assert old in MLP.baseline
    found = fusion.plan(MLP.model_copy(update={"baseline": MLP.baseline.replace(old, new)}), "lsa")
    assert any(reason in str(finding) for finding in found.findings)
    assert not any("product_then_sum" in design.rules for design in found.designs)


def test_calls_in_one_loop_fuse_whichever_weights_they_are_given():
    looped = MLP.baseline.replace("  CHECK(ncclAllGather", "  for (int i = 0; i < 2; ++i) {\n  CHECK(ncclAllGather")
    looped = looped.replace("ncclSum, comm, stream));", "ncclSum, comm, stream));\n  }")
    looped = looped.replace("middle, down, all", "middle, of(i), all")
    source = fusion.plan(MLP.model_copy(update={"baseline": looped}), "lsa").designs[0].source
    assert "parts.summing_product(middle, of(i))" in source


def test_a_size_that_the_gemm_part_cannot_take_keeps_the_plain_calls():
    odd, _ = workloads.with_shape(MLP, "hidden=20")
    assert ".fits() ? " in fusion.plan(odd, "lsa").designs[0].source
    assert ".fits() ? " not in fusion.plan(MLP, "lsa").designs[0].source
    findings = fusion.plan(odd, "lsa", shape=list(odd.shapes)[-1]).findings
    assert all("hidden to be a multiple of 8, and it is 20" in finding.reason for finding in findings)


@pytest.mark.parametrize(
    ("uses", "quick"),
    [
        ([("cast", "bfloat16", "")], True),
        ([("reduce", "float32", "sum")], True),
        ([("reduce", "float32", "max")], False),
        ([("neg", "float32", "")], False),
        ([("cast", "int8", "")], False),
        ([("cast", "bfloat16", ""), ("cast", "float32", ""), ("rint", "float32", ""), ("cast", "bfloat16", "")], False),
    ],
)
def test_a_quotient_is_approximate_only_where_that_cannot_show(uses, quick):
    terms = [Term(op="load", dtype="float32", text="_0", buffer="x"), Term(op="div", dtype="float32", args=(0, 0))]
    terms += [Term(op=op, dtype=dtype, args=(at,), text=text) for at, (op, dtype, text) in enumerate(uses, 1)]
    loop = Loop(extents=("n",), terms=tuple(terms), stores=(Store(buffer="y", index="_0", value=len(terms) - 1),))
    assert precision.approximable(loop) == ({1} if quick else set())


def test_analyze_takes_a_workload_or_a_bare_file(tmp_path):
    (tmp_path / "mine.cu").write_text(MLP.baseline.partition("struct Kernel")[0])
    for given in (HERE / "mlp", HERE / "mlp" / "baseline.cu", tmp_path / "mine.cu"):
        assert api.analyze(given).rules == ("gather_then_product", "product_then_sum")
    assert "line 15: no rule fits, since no cuBLAS product" in str(api.analyze(EXAMPLES / "scale_allgather"))


def test_a_count_may_be_infinite_where_a_bare_files_sizes_are_guessed(tmp_path):
    source = MLP.baseline.partition("struct Kernel")[0].replace("tokens / world", "tokens / (last - first)")
    (tmp_path / "mine.cu").write_text(source.replace("int world)", "int first, int last)"))
    assert [finding.op for finding in api.analyze(tmp_path / "mine.cu").fusion] == ["all_gather", "reduce_scatter"]


def test_the_first_fused_kernel_that_is_accepted_is_taken_where_times_are_modelled():
    assert best(judge := Script(OK)).rules == ("product_then_sum",)
    assert len(judge.seen) == 1


def test_a_sum_that_rounds_too_often_is_tried_without_chains():
    source = best(Script(Verdict.rejected("check", "wrong values", ""), OK)).source
    assert {knob.name: knob.value for knob in read_knobs(source)}["summing_chain"] == 1


def test_the_plain_lowering_is_the_fall_back_and_says_why():
    lowering = best(Script(RACE, RACE, OK, OK))
    assert (lowering.ok, lowering.rules) == (True, ())
    assert "collectives.reduce_scatter" in lowering.source
    assert "product_then_sum" in lowering.not_fused[0] and "y[7]" in lowering.not_fused[0]
    assert "no cuBLAS product" in best(Script(OK, OK), job_for(EXAMPLES / "scale_allgather")).not_fused[0]


@pytest.mark.parametrize(("plain", "fused"), [(1.21, True), (1.4, False)])
def test_on_a_gpu_the_plain_lowering_wins_only_if_it_is_clearly_faster(plain, fused):
    lowering = best(Script(measured(1.2), measured(plain), measured(plain)))
    assert bool(lowering.rules) == fused
    assert fused or "slower here" in lowering.not_fused[0]


def quickly(speedups, scores=None):
    """The winner's place among the designs, and the places of those that met the whole judge. -1 is the plain one."""
    job = job_for(HERE / "mlp")
    sources, seen = [design.source for design in fusing.planned(job, "lsa").designs], []
    assert len(sources) == len(speedups) - 1

    def place(source):
        return sources.index(source) if source in sources else -1

    async def quick(source):
        return measured(speedups[place(source)])

    async def judge(source):
        seen.append(place(source))
        score = (scores or speedups)[place(source)]
        return measured(score) if score else Verdict.rejected("time", "hang", "")

    return place(asyncio.run(fusing.best(job, HARDWARE, judge, None, "lsa", quick=quick)).source), set(seen)


def test_only_kernels_that_are_quick_enough_to_win_meet_the_whole_judge():
    assert quickly([1.2, 1.5, 1.3, 1.1]) == (1, {1})
    assert quickly([1.2, 1.5, 1.3, 1.1], [1.2, None, 1.3, 1.1]) == (2, {1, 2})
    assert quickly([1.2, 1.5, 1.3, 1.1], [1.2, 1.25, 1.15, 1.1]) == (1, {1, 2})
    assert quickly([1.2, 1.5, 1.3, 1.6]) == (-1, {1, -1})


def test_a_fused_kernel_that_the_real_link_would_choke_loses_to_the_plain_lowering():
    profile = Profile.model_construct(projection=Projection(link="NVLink", speedup=0.9, allowed=0.9, traffic=3))
    choked = measured(1.5).model_copy(update={"profile": profile, "shapes": (ShapeTime.model_construct(speedup=1.5),)})
    lowering = best(Script(choked, measured(1.2), measured(1.2)))
    assert not lowering.rules
    assert "slower on the real link, as modelled, at 0.90×" in lowering.not_fused[0]
