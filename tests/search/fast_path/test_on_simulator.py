"""The channel, the collectives and the rules, judged on the simulator."""

import asyncio

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda.compiler import compile_kernel
from cuco_ray.backends.interface import Build
from cuco_ray.frontends.cuda.analysis import analyze
from cuco_ray.search.fast_path import lower
from cuco_ray.search.fast_path.rules import lower_by_rules
from tests.search.fast_path import trials
from tests.sweeps import sweep

KERNEL = (trials.HERE / "channel" / "kernel.cu").read_text()
SKEWED_MEMBERS = """#define PASTE(a, b) a##b
  cuco_ray::Tensor room;
  explicit Kernel(cuco_ray::Context& ctx) : room(ctx.scratch(2 * ctx.tensor("all").bytes)) {}"""
SKEWED_CALL = """int* skewed = room.as<int>() + ctx.PASTE(ra, nk);  // hidden from the rules
    ncclAllGather(ctx.tensor("x").data, skewed, n, ncclInt32, ctx.comm, ctx.stream);
    cudaMemcpyAsync(all, skewed, ctx.tensor("all").bytes, cudaMemcpyDeviceToDevice, ctx.stream);"""


def accepted(job):
    """The rules' first choice, in one build."""
    source = lower_by_rules(job.workload, "lsa")
    assert trials.Group(job, {"lsa": source}).failures() == {}
    assert analyze(source).calls == ()
    return source


def transform(job, comm):
    with Cascade(job) as cascade:

        async def judge(source):
            return cascade.judge(source, "quick")

        lowering = asyncio.run(lower(job, cascade.hardware, judge, None, comm))
    assert lowering.ok, lowering.message
    assert analyze(lowering.source).calls == ()
    return lowering.source


@pytest.mark.parametrize("ranks", sweep([2], always=[4]))
@pytest.mark.parametrize("pattern", trials.PATTERNS)
def test_rules_lower_each_pattern(pattern, ranks):
    assert trials.example(pattern, "sim", ranks).failures() == {}


@pytest.mark.parametrize("comm", sweep(["lsa", "gin"], always=["hybrid"]))
def test_every_issuer_and_sync_scope(comm):
    assert trials.directives(comm, "sim").failures() == {}


@pytest.mark.parametrize("comm", ["lsa", "gin", "hybrid"])
def test_every_call_gives_nccls_results(comm):
    assert trials.every_call(comm, "sim").failures() == {}


@pytest.mark.parametrize("name", sweep(workloads.builtin_names(), always=["kv_transfer"]))
def test_rules_lower_each_built_in_workload(name):
    accepted(trials.job_for(name))


def test_rules_reach_calls_in_macros_lambdas_classes_and_on_side_streams():
    assert "chain_streams" in accepted(trials.job_for(trials.HERE / "tangled"))


@pytest.mark.parametrize("comm", ["lsa", "gin"])
def test_offsets_that_differ_between_ranks_fall_back_on_staging(comm):
    job = trials.job_for(trials.HERE / "channel")
    baseline = job.workload.baseline.replace("  explicit Kernel(cuco_ray::Context&) {}", SKEWED_MEMBERS)
    baseline = baseline.replace(
        'ncclAllGather(ctx.tensor("x").data, all, n, ncclInt32, ctx.comm, ctx.stream);', SKEWED_CALL
    )
    job = job.model_copy(update={"workload": job.workload.model_copy(update={"baseline": baseline})})
    assert ".direct" not in lower_by_rules(job.workload, comm)
    assert ".direct = false" in transform(job, comm)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("  round.wait(", "  if (n < 0) round.wait(", "race"),
        ("round.close(ncclCoopCta());", "round.close(ncclCoopCta(), cuco_ray::Ranks());", "race"),
        ("channel(ctx, 2)", "channel(ctx, 0)", "hang"),
    ],
    ids=["no wait", "close without the senders", "too few slots"],
)
def test_a_misused_channel_is_rejected(old, new, cause):
    assert old in KERNEL
    with Cascade(trials.job_for(trials.HERE / "channel")) as cascade:
        assert cascade.judge(KERNEL.replace(old, new), "quick").cause == cause


def test_the_manuals_example_is_accepted():
    manual = (trials.EXAMPLES.parent / "docs" / "channel.md").read_text()
    source = manual.split("```cuda\n")[1].split("```")[0]
    assert trials.Group(trials.job_for(trials.EXAMPLES / "scale_allgather"), {"manual": source}).failures() == {}


@pytest.mark.nvcc
@pytest.mark.sweep
def test_the_collectives_compile_with_nvcc():
    job = trials.job_for(trials.HERE / "every_call", "cuda")
    for comm in ("lsa", "hybrid"):
        built = compile_kernel(job, "sm_90a", lower_by_rules(job.workload, comm), native_gin=False)
        assert isinstance(built, Build), built.message
