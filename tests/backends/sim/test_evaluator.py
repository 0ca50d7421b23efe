"""Verdicts, the model of time, and the race check of a GPU run."""

import subprocess
import sys

import pytest

from cuco_ray.backends import cascade
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator, race_check
from cuco_ray.config import Config
from cuco_ray.doctor import paths
from cuco_ray.errors import BaselineError, InputError, SetupError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.verdict import Verdict

GPU = Hardware(topology="a GPU", timing="measured", gpu="H100", arch="sm_90a", ranks=2, sms=24, lsa_team_size=2)


def changed(job, **fields):
    return job.model_copy(update={"workload": job.workload.model_copy(update=fields)})


def test_the_baseline_ties_with_itself_and_says_modelled(simulator):
    baseline, listed = simulator.job().workload.baseline, {"default": 1 << 20, "odd": 262147}
    verdict = simulator.judge(baseline, "final", listed=listed, judge={"long_run_steps": 300})
    assert verdict.verified
    assert (verdict.speedup, verdict.timing, verdict.beats_baseline) == (1, "modelled", False)
    assert verdict.covered == (("sim", 2), ("sim", 4))
    assert int(verdict.checks[0].split()[0]) > 300
    assert "left out: default, odd" in verdict.checks[-1]


def test_only_a_shape_that_is_too_large_is_replaced(simulator):
    verdict = simulator.judge(simulator.blank(), shapes=("odd", "default"), listed={"default": 1 << 20, "odd": 2001})
    assert not verdict.verified
    assert [time.shape for time in verdict.shapes] == ["odd", "sim"]
    assert verdict.checks[-2:] == (
        "shape sim is timed in place of default",
        "left out: default; the simulator runs shapes of up to twice the bytes of sim",
    )


def test_only_a_would_be_champion_gets_the_full_check(simulator):
    with cascade.Cascade(simulator.job(judge={"long_run_steps": 16})) as judge:
        build = cascade.build(judge.job, judge.hardware, simulator.blank())
        speedup = judge.evaluator.judge(build).speedup
        depths = [cascade.evaluate(judge.evaluator, build, "quick", speedup * factor).depth for factor in (0.9, 1.1)]
    assert depths == ["full", "quick"]


@pytest.mark.parametrize(
    ("kernel", "slower", "indifferent"),
    [
        ("ordered/shared_tiles.cu", {"lsa_gb_per_s": 5}, {"gin_gb_per_s": 1}),
        ("ordered/shared_tiles.cu", {"lsa_latency_us": 20}, {"gin_latency_us": 50}),
        ("ordered/gin_puts.cu", {"gin_gb_per_s": 2}, {"lsa_gb_per_s": 1}),
        ("ordered/gin_puts.cu", {"gin_latency_us": 50}, {"lsa_latency_us": 1e-3}),
    ],
)
def test_a_transfer_pays_for_its_own_link(simulator, kernel, slower, indifferent):
    usual, slowed, same = (
        simulator.judge(simulator.read(kernel), sim=link).candidate_us for link in ({}, slower, indifferent)
    )
    assert slowed > 2 * usual
    assert same == pytest.approx(usual, rel=0.01)


def test_blocks_share_their_sms(simulator):
    source = simulator.blank(device="cuco_work(s);").replace(
        "__global__",
        "__device__ void cuco_work(Step s) { for (int i = 0; i < 1000; ++i) assert(s.value(i) < 1e9); }\n__global__",
    )
    source = source.replace("extra<<<2, 64", "extra<<<8, 512")
    one, four = (simulator.judge(source, sms=sms).candidate_us for sms in (1, 4))
    assert one > 3 * four


def test_without_a_reference_the_baseline_is_one(simulator):
    with cascade.Cascade(changed(simulator.job(), reference=None)) as judge:
        assert judge.judge(simulator.blank(), "quick").ok
        assert (
            judge.judge(simulator.read("idioms/relaxed_pull.cu").replace("+ 1", "+ 2"), "quick").cause == "wrong values"
        )


def test_a_wrong_baseline_stops_the_job(simulator):
    job = simulator.job()
    with pytest.raises(BaselineError, match="values are wrong"):
        cascade.Cascade(changed(job, baseline=job.workload.baseline.replace("+ 1", "+ 2")))


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"sim": {"nodes": 3}}, "sim.nodes"), ({"n": 1 << 26}, "shape `sim`")],
)
def test_what_it_cannot_model_is_refused(simulator, fields, words):
    with pytest.raises(InputError, match=words):
        SimEvaluator(simulator.job(**fields))


def test_more_than_eight_ranks_are_checked_at_eight(simulator):
    source = simulator.blank(host="assert(ctx.ranks == 8 && ctx.local_ranks == LOCAL);")
    verdict = simulator.judge(source.replace("LOCAL", "8"), ranks=16, n=99)
    assert verdict.covered == (("sim", 8),)
    assert "8 simulated ranks stand in for 16" in verdict.checks

    hardware = GPU.model_copy(update={"ranks": 16, "nodes": 2, "lsa_team_size": 8, "gin": "native"})
    job, hybrid = simulator.job(ranks=16, n=99, backend="cuda"), simulator.read("hybrid.cu")
    assert race_check(job, hardware, hybrid, "quick").ok
    assert "outside this rank's LSA team" in race_check(job, hardware, simulator.blank(), "quick").message


def checked(simulator, source, depth, hardware=GPU, **fields):
    job = simulator.job(backend="cuda", n=300, judge={"long_run_steps": 100}, **fields)
    return race_check(job, hardware, source, depth)


def test_without_a_compiler_nothing_is_checked(simulator, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert checked(simulator, simulator.blank(), "quick").cause == "setup"
    with pytest.raises(SetupError, match=r"g\+\+"):
        compile_kernel(simulator.job(), simulator.blank())


def test_a_race_stops_a_kernel_before_the_gpu(simulator):
    source = simulator.read("ordered/shared_tiles.cu")
    assert checked(simulator, source, "quick").ok
    verdict = checked(simulator, source.replace("s.barrier();", "", 1), "quick")
    assert (verdict.status, verdict.stage, verdict.cause, verdict.speedup) == ("rejected", "simulate", "race", None)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("__unknown(s.rank);", "unsupported"), ("for (;;) atomicAdd(s.flags.as<int>(), 1);", "budget")],
)
def test_what_the_simulator_cannot_run_is_an_error_and_not_verified(simulator, statement, cause):
    verdict = checked(simulator, simulator.blank(device=statement), "full", sim={"seconds": 0.1})
    assert (verdict.status, verdict.cause, verdict.verified) == ("error", cause, False)


def test_only_a_line_that_the_baseline_has_too_is_excused(simulator):
    job, source = simulator.job(backend="cuda"), simulator.blank(device="__unknown(s.rank);")
    job = changed(job, baseline=source)
    verdict = race_check(job, GPU, f"{source}// another kernel", "full")
    assert (verdict.status, verdict.verified) == ("ok", False)
    assert race_check(job, GPU, simulator.blank(device="__unknown(s.ranks);"), "full").cause == "unsupported"


def test_a_kernel_may_count_on_the_gpus_sms(simulator):
    all_meet = """
        if (threadIdx.x == 0) atomicAdd(s.flags.as<int>(), 1);
        while (threadIdx.x == 0 && *s.flags.as<volatile int>() < (s.number + 1) * gridDim.x) {}
    """
    source = simulator.blank(device=all_meet).replace("extra<<<2, 64", "extra<<<20, 1024")
    assert checked(simulator, source, "quick").ok
    verdict = checked(simulator, source, "quick", GPU.model_copy(update={"sms": 8}))
    assert verdict.cause == "hang"
    assert "must all be resident" in verdict.message


def test_a_gpus_champion_is_rejected_for_a_race_late_in_the_long_run(simulator):
    source = simulator.read("ordered/shared_tiles.cu").replace("s.barrier();", "if (s.number % 45) s.barrier();", 1)
    assert checked(simulator, source, "quick").ok
    verdict = checked(simulator, source, "full")
    assert (verdict.status, verdict.stage, verdict.cause) == ("rejected", "simulate", "race")
    assert "in step 45" in verdict.message


@pytest.mark.parametrize("host", ["", "assert(ctx.sms == 6);"])
def test_a_gpus_champion_is_verified_on_as_many_sms_as_it_needs(simulator, host):
    verdict = checked(simulator, simulator.blank(host=host), "full", GPU.model_copy(update={"sms": 6}))
    assert (verdict.status, verdict.verified, verdict.speedup) == ("ok", True, None), verdict.message
    assert int(verdict.checks[0].split()[0]) > 100


def test_a_gpus_champion_is_rejected_for_a_race_that_needs_the_gpus_sms(simulator):
    source = simulator.blank(device="if (threadIdx.x == 0) *s.flags.as<int>() = blockIdx.x;")
    source = source.replace("extra<<<2,", "extra<<<1 + ctx.sms / 16,")
    assert checked(simulator, source, "quick").ok
    assert checked(simulator, source, "full").cause == "race"


def test_a_gpu_run_derives_a_small_shape_if_none_is_listed(simulator):
    job = changed(simulator.job(backend="cuda", shapes=("default",)), shapes={"default": {"n": 1 << 24}})
    source = simulator.read("ordered/shared_tiles.cu")
    assert race_check(job, GPU, source, "quick").ok
    assert race_check(job, GPU, source.replace("s.barrier();", "", 1), "quick").cause == "race"
    verdict = race_check(job, GPU, simulator.blank(host="assert(s.n == 1 << 24);"), "quick")
    assert verdict.status == "error"
    assert "list a small shape `sim`" in verdict.message


def test_a_gpu_without_atomics_between_peers_refuses_them(simulator):
    source = simulator.blank(device="atomicAdd_system(s.on<int>(1 - s.rank, s.flags), 1);")
    assert checked(simulator, source, "quick").ok
    verdict = checked(simulator, source, "quick", GPU.model_copy(update={"peer_atomics": False}))
    assert "no atomics on a peer's memory" in verdict.message


def test_a_channel_needs_no_atomics_between_peers():
    job = paths.probe_job(Config(), "cuda", 2)
    verdict = race_check(job, GPU.model_copy(update={"peer_atomics": False}), paths.LSA.source(job), "quick")
    assert verdict.ok, verdict.message


def test_a_race_within_a_block_counts_with_any_number_of_sms(simulator):
    # With 4 SMs no block goes round the loop twice.
    source = simulator.read("ordered/shared_tiles.cu").replace("__syncthreads();  // needed\n  }", "}")
    assert simulator.judge(source, n=250).ok
    for verdict in (
        simulator.judge(source, "full", n=250),
        race_check(simulator.job(backend="cuda"), GPU, source, "quick"),
    ):
        assert verdict.cause == "race"
        assert "Both are in one block" in verdict.message


def test_a_kernel_may_need_more_sms_than_the_long_run_has(simulator):
    source = simulator.blank(host="assert(ctx.sms > 2);")
    verdict = simulator.judge(source, "full", judge={"long_run_steps": 16})
    assert verdict.ok, verdict.message
    assert "not counted: a failure with only 2 SMs (crash)" in verdict.checks


@pytest.mark.parametrize("spelling", ['"factor.cuh"', '"./factor.cuh"'])
def test_an_edited_header_is_compiled_again(simulator, spelling):
    source = f"#include {spelling}\n" + simulator.blank(host="static_assert(factor == 2);")
    job = simulator.job()
    jobs = (changed(job, headers=job.workload.headers | {"factor.cuh": f"const int factor = {n};"}) for n in (2, 3))
    assert [isinstance(compile_kernel(job, source), Verdict) for job in jobs] == [False, True]


def test_threads_may_be_the_first_to_import_different_parts():
    """As a build and a race check are. A package that imports its own modules gives one of them half a module."""
    code = """if True:
        import concurrent.futures, cuco_ray.backends.cascade
        names = [f"cuco_ray.backends.sim.{name}" for name in ("compiler", "compiler", "evaluator")]
        list(concurrent.futures.ThreadPoolExecutor(3).map(__import__, names))"""
    subprocess.run([sys.executable, "-c", code], check=True)
