"""A GPU's profiles, over the scripted runner and the real simulator, and on a real GPU."""

import asyncio
import dataclasses
import itertools
from pathlib import Path

import pytest

from cuco_ray.backends import cascade
from cuco_ray.backends.cuda import compiler, node, profiler
from cuco_ray.backends.cuda.evaluator import CudaEvaluator
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import counting
from cuco_ray.config import Config
from cuco_ray.judge.profile.bound import Rates
from cuco_ray.judge.profile.diagnoses import diagnose
from cuco_ray.judge.profile.evidence import Evidence
from cuco_ray.judge.profile.projection import projected
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.served import Served
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.workload import Workload
from cuco_ray.run import finals
from cuco_ray.run.ledger import Ledger
from cuco_ray.run.starting import add_baseline
from cuco_ray.search.fast_path.rules import lower_by_rules
from cuco_ray.search.slow_path.island import Island
from cuco_ray.store.journal import Journal
from tests.backends.cuda.scripted import install, job_on, kernel


@pytest.fixture
def start(monkeypatch, tmp_path, flaws):
    install(monkeypatch, tmp_path)
    evaluators = []

    def start(flaw=None):
        fields = dict(flaws.workload(flaw, default=1 << 17)) | {"ranks": (2,)} if flaw else {}
        job = job_on(monkeypatch, **fields)
        job = job.model_copy(update={"judge": JudgeSettings(long_run_steps=16, max_samples=16, final_samples=16)})
        evaluators.append(CudaEvaluator(job, [node.Node(job)]))
        return job, evaluators[-1], evaluators[-1].start(kernel(60, comm=0.6))

    yield start
    for evaluator in evaluators:
        evaluator.close()


def test_the_timeline_splits_the_baseline_and_shows_the_flaws_that_a_gpu_can_see(start):
    _, evaluator, _ = start()
    baseline = evaluator.profile(None, None)[0].baseline
    assert (baseline.compute_us, baseline.comm_us) == pytest.approx((24, 36), rel=0.03)
    for behaviour, named in [({}, []), ({"blocks": 2}, ["too few blocks"]), ({"waits": 0.5}, ["late rank"])]:
        profile = evaluator.judge(kernel(50, **behaviour), "full").profile
        assert [one.flaw for one in profile.diagnoses] == named
        assert max(span.end_us for span in profile.timeline) == pytest.approx(50, rel=0.03)


def traced(*ranks):
    """Each rank is its calls, as (name, blocks, threads, microseconds), and how long its blocks wait for rank 1."""
    replies = []
    for calls, waited in ranks:
        starts = [0, *itertools.accumulate(us for *_, us in calls)]
        marks = [[0, start, *call[:3]] for start, call in zip(starts, [*calls, ("", 0, 0)], strict=True)]
        probes = [[0, 1000 * waited, block, 1, 0, "a signal"] for block in range(24) if waited]
        replies.append({"marks": marks, "stamps_ns": 1000 * starts[-1], "probes": probes})
    return profiler.read(replies, sms=24)


def flaws_in(trace, baseline):
    return [one.flaw for one in diagnose(Evidence(trace, baseline, Rates(1, 1, 1, 3, 2)))]


@pytest.mark.parametrize(("work", "gather", "named"), [(50, 52, ["late rank"]), (80, 20, [])])
def test_a_rank_is_late_unless_the_baseline_gives_it_more_work_too(work, gather, named):
    def baseline(work, gather):
        return [("work", 24, 256, work), ("ncclAllGather", 0, 0, gather)], 0

    fused = [("fused", 24, 256, 80)]
    assert flaws_in(traced((fused, 30), (fused, 0)), traced(baseline(50, 50), baseline(work, gather))) == named


def test_a_warp_that_only_meets_its_peers_is_not_too_few_blocks():
    step = traced(*[([("work", 24, 256, 60), ("close_round", 1, 32, 20)], 0)] * 2)
    assert flaws_in(step, step) == []


def test_a_timeline_that_fails_changes_no_verdict(start):
    _, evaluator, _ = start()
    verdict = evaluator.judge(kernel(30, untraceable=True), "full")
    assert verdict.speedup == pytest.approx(2, rel=0.03) and not verdict.profile.timeline
    assert "The GPU gave no timeline" in verdict.profile.notes[0]
    assert evaluator.judge(kernel(20), "full").speedup == pytest.approx(3, rel=0.03)


def test_a_kernel_that_reads_its_peers_twice_loses_to_a_slower_one_that_sends_once(start, flaws, tmp_path):
    verdicts = {}
    for flaw, us in [("read_twice", 30), ("none", 40)]:
        job, evaluator, hardware = start(flaw)
        verdict = cascade.evaluate(evaluator, dataclasses.replace(kernel(us), source=flaws.source), "full")
        profile = counting.completed(verdict.profile, job, hardware, flaws.source)
        verdicts[flaw] = verdict.model_copy(update={"profile": profile})
        row = 4 * job.workload.shapes["default"]["n"]
        assert profile.link_bytes[0][1] == row * (1 + (flaw != "none")) and "scaled up" in profile.notes[-1]
    twice, once = verdicts.values()
    assert twice.speedup > once.speedup == once.score > twice.score

    journal, config = Journal.create(tmp_path), Config()
    journal.add_facts(job=job, hardware=hardware)
    add_baseline(ledger := Ledger(journal, config), job, hardware)
    island = Island(0, job, hardware, config.search, Served(models=("m",), context_tokens=1 << 20, reply_tokens=0))
    for number, verdict in enumerate([twice, once], 1):
        ledger.add(Candidate(id=number, origin="seed", source=flaws.source), verdict, str(number))

    async def measure(trial):
        return trial.verdict

    best = asyncio.run(finals.choose(journal, measure, 3)).best
    assert (best.id, best.speedup, best.projection.speedup) == (2, once.speedup, once.speedup)

    island.tell(Candidate(id=1, origin="seed", source=flaws.source), twice)
    plan = island.ask(3, 1.0)
    assert "ranks by the lower of its speed-up here" in plan.system and "PCIe 4" in plan.system
    assert "of the bound's speed" in plan.task and f"but it ranks as {twice.score:.3f}" in plan.task
    assert "Aim your change at this diagnosis: The same data is sent twice" in plan.task


def test_noise_in_the_baseline_does_not_order_kernels_that_the_link_holds_to_one_figure(start, flaws):
    job, evaluator, hardware = start("read_twice")
    verdict = cascade.evaluate(evaluator, dataclasses.replace(kernel(30), source=flaws.source), "full")
    profile = counting.completed(verdict.profile, job, hardware, flaws.source)
    slower = profile.baseline.model_copy(update={"total_us": 1.01 * profile.baseline.total_us})
    again = projected(profile.model_copy(update={"baseline": slower}), job, hardware)
    assert again.projection.allowed == profile.projection.allowed < verdict.speedup

    counted = verdict.model_copy(update={"profile": profile})
    assert finals.with_traffic(verdict, counted).score == counted.score < verdict.score  # as when the last count fails


def test_traffic_is_counted_where_the_timed_shapes_own_kernels_run(start):
    """The lowered all-gather mails small data, with flags that double it."""
    job, evaluator, hardware = start("none")
    source = lower_by_rules(job.workload, "lsa", direct=True)
    profile = counting.completed(evaluator.judge(kernel(40), "full").profile, job, hardware, source)
    assert profile.link_bytes == profile.baseline.link_bytes == ((0, 4 << 17), (4 << 17, 0))


def test_traffic_is_spread_as_at_the_timed_shape_though_a_miniature_has_one_owner(start, flaws):
    job, evaluator, hardware = start("owners")
    (_, there), (back, _) = counting.completed(evaluator.profile(None, None)[0], job, hardware, flaws.source).link_bytes
    assert (there, back) == pytest.approx((6 << 17, 6 << 17), rel=0.01)


def test_what_one_rank_sends_again_is_not_spread_over_the_others(start, flaws):
    job, evaluator, hardware = start("none")
    fields = job.workload.model_dump()
    fields["inputs"]["x"]["shape"], fields["outputs"]["y"]["shape"] = ["n + m"], ["ranks", "n + m"]
    fields["shapes"] = {name: dict.fromkeys("nm", size) for name, size in (("default", 1 << 17), ("sim", 1024))}
    fields["baseline"] = fields["baseline"].replace('ctx.dim("n")', 'ctx.dim("n") + ctx.dim("m")')
    job = job.model_copy(update={"workload": Workload.model_validate(fields)})
    source = Path(__file__).with_name("two_parts.cu").read_text()
    profile = counting.completed(evaluator.profile(None, None)[0], job, hardware, source)
    assert profile.link_bytes[0][1] / profile.baseline.link_bytes[0][1] == pytest.approx(2, rel=0.05)


def test_traffic_that_is_padded_at_the_miniature_still_grows_with_the_shape(start, flaws):
    job, evaluator, hardware = start("none")
    job = job.model_copy(update={"workload": flaws.workload("none", default=1 << 24)})
    source = Path(__file__).with_name("padded.cu").read_text()
    profile = counting.completed(evaluator.profile(None, None)[0], job, hardware, source)
    assert profile.link_bytes[0][1] == pytest.approx(4 << 24, rel=0.05)


def test_the_miniature_shows_uncoalesced_stores(start, flaws):
    job, evaluator, hardware = start("strided")
    profile = counting.completed(evaluator.judge(kernel(40), "full").profile, job, hardware, flaws.source)
    assert profile.diagnoses[0].flaw == "uncoalesced"


@pytest.mark.parametrize("link", ["none", "auto"])
def test_the_simulator_models_its_own_links_and_projects_only_to_one_that_is_named(flaws, link):
    assert flaws.verdict("sent_twice", judge=JudgeSettings(link=link)).projection is None
    held = flaws.verdict("sent_twice", judge=JudgeSettings(link=0.01))
    assert held.score == pytest.approx(0.5, abs=0.02) and not held.beats_baseline


@pytest.mark.nvcc
def test_a_build_with_probes_compiles(flaws):
    job = flaws.job("none", backend="cuda")
    probed = compiler.compile_kernel(job, "sm_90a", profiler.PROBES.read_text() + flaws.source)
    assert isinstance(probed, Build), probed.message
    assert b"cuco_probes" in probed.binary


@pytest.mark.gpu
@pytest.mark.parametrize(("planted", "named"), [("more_work", "late rank"), ("one_block", "too few blocks")])
def test_on_a_gpu_the_timeline_spans_the_judged_time(flaws, planted, named):
    with cascade.Cascade(flaws.job(planted, backend="cuda", shapes=("default",))) as judge:
        profile, trace = judge.profile(flaws.source)
    assert profile.timing == "measured" and profile.diagnoses[0].flaw == named
    assert trace.total_us == pytest.approx(profile.total_us, rel=0.1)
    assert any(event.kind == "wait" for event in trace.events)
