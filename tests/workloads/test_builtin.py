"""Every built-in workload's baseline and seeds: they pass the judge on the simulator, and compile for both GPUs."""

import itertools
import re
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda.compiler import compile_kernel
from cuco_ray.backends.interface import Build
from cuco_ray.model.job import Job
from cuco_ray.model.legality import missing_feature
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.source import read_directive, read_knobs, with_knobs
from cuco_ray.search.blocks import read_blocks
from cuco_ray.search.fast_path import fusion
from cuco_ray.search.fast_path.rules import lower_by_rules
from tests.sweeps import sweep

NAMES = workloads.builtin_names()
SIMULATED = [(name, 2) for name in NAMES]
SIMULATED += [(name, max(workloads.load(name).ranks)) for name in NAMES if "attention" not in name]  # too slow
ONE_OF_EACH_KIND = ("allgather_gemm", "gemm_allgather", "gemm_allreduce", "flash_attention", "kv_transfer")
COMPILED = [("allreduce_rmsnorm", "sm_90a"), ("kv_transfer", "sm_80")]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "kv_transfer"])
def test_it_lists_the_rank_counts_of_real_nodes(name):
    assert sorted(workloads.load(name).ranks) == [2, 4, 8]


def job_for(name, backend, ranks=2):
    return Job(workload=workloads.load(name), backend=backend, shapes=("sim",), ranks=ranks)


def seeds_of(workload):
    """For a back end that has no shipped seed, what the fusion rules write."""
    missing = sorted({"lsa", "gin"} - {read_directive(seed).backend for seed in workload.seeds.values()})
    return workload.seeds | {f"rules_{each}.cu": fusion.plan(workload, each).designs[0].source for each in missing}


@pytest.mark.parametrize("name", NAMES)
def test_seeds_cover_both_backends_and_can_be_mutated(name):
    seeds = seeds_of(workloads.load(name)).values()
    assert {read_directive(seed).backend for seed in seeds} >= {"lsa", "gin"}
    assert all(read_knobs(seed) and read_blocks(seed) for seed in seeds)


@pytest.mark.parametrize(
    ("name", "ranks"), sweep(SIMULATED, always=[("allreduce_rmsnorm", 8), *((name, 2) for name in ONE_OF_EACH_KIND)])
)
def test_the_simulator_accepts_the_baseline_and_every_seed(name, ranks):
    job = job_for(name, "sim", ranks)
    with Cascade(job) as cascade:  # which checks the baseline
        for file, seed in seeds_of(job.workload).items():
            verdict = cascade.judge(seed, "quick")
            assert verdict.ok, f"{file}: {verdict.message}"


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_accepts_every_seed_and_the_lowered_baseline(name):
    job = job_for(name, "cuda")
    with Cascade(job.model_copy(update={"judge": JudgeSettings(simulate=False)})) as cascade:
        usable = {file: text for file, text in gpu_sources(job).items() if not missing_feature(text, cascade.hardware)}
        verdicts = {file: cascade.judge(text, "quick") for file, text in usable.items()}
    assert {file: verdict.message for file, verdict in verdicts.items() if not verdict.ok} == {}


def gpu_sources(job):
    return seeds_of(job.workload) | {"lowered": lower_by_rules(job.workload, "lsa")}


@pytest.mark.parametrize(
    ("zero_first", "needed"),
    [(0, "round.wait(tile, owner, tile.index);"), (1, "round.await(tile, channel.others());")],
)
def test_atomic_sums_are_right_only_after_the_owners_values_are_in_place(zero_first, needed):
    job = job_for("gemm_reduce_scatter", "sim", 4)
    seed = with_knobs(job.workload.seeds["atomic_lsa.cu"], {"zero_first": zero_first})
    with Cascade(job) as cascade:
        right, wrong = (cascade.judge(source, "quick") for source in (seed, seed.replace(needed, "")))
    assert right.ok, right.message
    assert wrong.cause == "race"


# Each is a way to be faster than the seed that the workload's reference and tolerances must not let through.
@pytest.mark.parametrize(
    ("name", "right", "wrong", "cause"),
    [
        ("flash_attention", "round.wait(ncclCoopThread(), sender, head / exchange.batch_heads)", "", "race"),
        ("flash_attention", ".first = ctx.rank,", ".first = ctx.rank, .visits = ctx.ranks - 1,", "wrong values"),
        ("moe", "round.wait(crew, sender, first_expert_slot + local)", "", "race"),
        (
            "moe",
            "layer.keep<batch>(slot, memory.rows + row * layer.hidden)",
            "cuco_ray::copy(ncclCoopWarp(), memory.rows + row * layer.hidden,"
            " layer.x + slot / layer.top_k * layer.hidden, layer.hidden)",
            "imprecise",
        ),
        ("allreduce_rmsnorm", "round.wait(ncclCoopCta(), channel.others(), blockIdx.x)", "", "race"),
        (
            "allreduce_rmsnorm",
            "sums.on(piece / share)[int64_t(row) * share + piece % share]",
            "sums.on(piece / share)[int64_t(row) * share]",
            "wrong values",
        ),
    ],
)
def test_a_seed_that_cuts_a_corner_is_rejected(name, right, wrong, cause):
    job = job_for(name, "sim", 4 if name == "allreduce_rmsnorm" else 2)
    seed = job.workload.seeds["fused_lsa.cu"]
    assert seed.count(right) == 1
    with Cascade(job) as cascade:
        verdict = cascade.judge(seed.replace(right, wrong), "quick")
    assert (verdict.status, verdict.cause) == ("rejected", cause), verdict.message


def in_one_file(workload):
    """Each kernel in a namespace, since half of nvcc's time goes to the headers that they share."""
    sources = {"baseline.cu": workload.baseline, **seeds_of(workload)}
    includes = re.findall(r"^#include .*", "\n".join(sources.values()), re.MULTILINE)
    parts = [f'namespace {Path(file).stem} {{\n#line 1 "{file}"\n{source}}}' for file, source in sources.items()]
    return "\n".join([*includes, "#undef CUCO_EXPORT", "#define CUCO_EXPORT", *parts])


@pytest.mark.nvcc
@pytest.mark.parametrize(("name", "arch"), sweep(itertools.product(NAMES, ("sm_80", "sm_90a")), always=COMPILED))
def test_every_kernel_compiles(name, arch):
    job = job_for(name, "cuda")
    build = compile_kernel(job, arch, in_one_file(job.workload))
    assert isinstance(build, Build), build.message
    assert not any("Performance Loss" in note for note in build.notes), build.notes
