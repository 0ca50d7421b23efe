"""The GPU evaluator's decisions, over a scripted runner. test_on_gpu.py and the gallery use the real one."""

import contextlib
import dataclasses
import os
import re
import signal

import psutil
import pytest

from cuco_ray.backends import cascade
from cuco_ray.backends.cuda import devices, messages, node
from cuco_ray.backends.cuda.evaluator import CudaEvaluator
from cuco_ray.backends.cuda.pytorch_compute import ComputeTimes
from cuco_ray.errors import BaselineError, InputError, SetupError
from cuco_ray.judge import reference
from cuco_ray.model.workload import Range
from tests.backends.cuda.scripted import install, job_on, kernel, plant


@pytest.fixture
def start(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path)
    evaluators = []

    def start(baseline=None, nodes=1, gpus=1, **changes):
        job = job_on(monkeypatch, gpus, **changes)
        evaluators.append(CudaEvaluator(job, [node.Node(job) for _ in range(nodes)]))
        evaluators[-1].prepare()
        return evaluators[-1], evaluators[-1].start(baseline or kernel(100))

    yield start
    for evaluator in evaluators:
        evaluator.close()
    assert not runners()


def runners():
    return {child.pid for child in psutil.Process().children() if "warden" in child.name()}


def test_times_against_the_baselines_fastest_form(start):
    evaluator, hardware = start(kernel(100, 80, 90))
    assert hardware.baseline_form == "plain buffers"
    assert hardware.topology == "2 ranks sharing one GPU, 24 SMs each"
    verdict = evaluator.judge(kernel(40))
    assert verdict.ci[0] < 2 < verdict.ci[1]
    assert (verdict.timing, verdict.source_hash) == ("measured", kernel(40).source_hash)


def test_a_verdict_that_comes_after_the_close_starts_no_runner(start):
    evaluator, _ = start()
    evaluator.close()
    assert evaluator.judge(kernel(40)).status == "error"
    assert not runners()


def test_preparing_starts_the_runner_and_leaves_its_troubles_to_the_start(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path)
    fails = "def reference(xp, inputs, dims):\n    raise ValueError('no such luck')\n"
    with contextlib.closing(CudaEvaluator(job_on(monkeypatch, reference=fails))) as evaluator:
        evaluator.prepare()
        assert runners()
        with pytest.raises(InputError, match="no such luck"):
            evaluator.start(kernel(100))


def test_losers_stop_early_and_only_a_would_be_champion_is_checked_in_full(start):
    evaluator, _ = start()
    loser, contender = (cascade.evaluate(evaluator, kernel(us), "quick", 1.5) for us in (90, 50))
    assert (loser.depth, loser.shapes[0].samples) == ("quick", 12)
    assert (contender.depth, contender.shapes[0].samples) == ("full", 96)


def test_another_binary_of_one_source_is_checked_anew(start):
    evaluator, _ = start()
    assert evaluator.judge(right := kernel(50), "full").ok
    assert not evaluator.judge(dataclasses.replace(kernel(50, when={"ranks": 4}), source=right.source), "final").ok


def test_host_time_counts_when_it_is_the_longer(start):
    evaluator, _ = start()
    verdict = evaluator.judge(kernel(10, host_us=200))
    assert verdict.speedup == pytest.approx(0.5, rel=0.02)
    assert "launches set the pace" in verdict.message


def test_a_baselines_host_time_adds_nothing_to_a_speedup(start):
    evaluator, _ = start(kernel(100, host_us=300))
    assert evaluator.judge(kernel(80)).speedup == pytest.approx(1.25, rel=0.02)
    assert evaluator.judge(kernel(80, host_us=300)).speedup == pytest.approx(1)


def test_the_final_figure_comes_from_a_fresh_process(start):
    evaluator, _ = start()
    before = runners()
    evaluator.judge(kernel(50))
    assert runners() == before  # warm between candidates
    verdict = evaluator.judge(kernel(50), "final")
    assert not before & runners()
    assert verdict.shapes[0].samples == 200


@pytest.mark.parametrize(
    "when", [{"n": 67}, {"ranks": 4}, {"step": 513}, {"processes": 2}, {"zeros": True}, {"object": 1}]
)
def test_the_full_check_finds_what_the_quick_one_cannot(start, when):
    evaluator, _ = start()
    assert evaluator.judge(kernel(50, when=when)).ok
    verdict = evaluator.judge(kernel(50, when=when), "full")
    assert (verdict.status, verdict.speedup) == ("rejected", None)


@pytest.mark.parametrize("reference", [{}, {"reference": None}])
def test_timed_and_disturbed_steps_are_checked(start, reference):
    evaluator, _ = start(**reference)
    assert "a timed one" in evaluator.judge(kernel(50, when={"timed": 1})).message
    assert "starting late" in evaluator.judge(kernel(50, when={"delay": 1})).message
    assert evaluator.judge(kernel(50)).ok


@pytest.mark.parametrize(
    ("behaviour", "status", "cause"),
    [
        ({"dies": signal.SIGSEGV}, "rejected", "crash"),
        ({"reports": "hang"}, "rejected", "hang"),
        ({"dies": signal.SIGKILL}, "error", "machine"),
        ({"dies": signal.SIGXFSZ}, "error", "machine"),
        ({"reports": "machine"}, "error", "machine"),
    ],
)
def test_a_fault_costs_the_runner_and_is_blamed_on_the_right_party(start, behaviour, status, cause):
    evaluator, _ = start()
    before = runners()
    verdict = evaluator.judge(kernel(50, when={"step": 3}, **behaviour))
    assert (verdict.status, verdict.cause, verdict.retry) == (status, cause, status == "error")
    assert not before & runners()
    assert evaluator.judge(kernel(50)).ok


def test_a_hang_that_the_baseline_shares_is_the_machines(start, tmp_path):
    evaluator, _ = start()
    (tmp_path / "link down").touch()
    verdict = evaluator.judge(kernel(50))
    assert (verdict.status, verdict.cause, verdict.retry) == ("error", "machine", True)


def test_a_form_of_the_baseline_is_never_left_out_silently(start):
    _, hardware = start(kernel(100, 80, when={"form": 1}, reports="crash"))
    assert hardware.baseline_form == "symmetric windows; it does not run with plain buffers"
    with pytest.raises(SetupError, match="scripted"):
        start(kernel(100, 80, when={"form": 1}, reports="machine"))


def test_a_few_slow_steps_or_quick_launches_hide_nothing(start):
    evaluator, _ = start()
    stalling = evaluator.judge(kernel(80, tenth_us=1000), "final")
    assert stalling.speedup < 0.7
    assert "they lower its speed-up" in stalling.message
    assert evaluator.judge(kernel(80, host_us=400, tenth_host_us=5)).speedup == pytest.approx(0.25, rel=0.02)


def test_a_baselines_slow_steps_add_nothing_to_a_speedup(start):
    evaluator, _ = start(kernel(100, tenth_us=1000))
    verdict = evaluator.judge(kernel(50), "final")
    assert verdict.speedup == pytest.approx(2, rel=0.02)
    assert "slower" not in verdict.message


def test_only_the_baseline_has_met_a_timed_steps_inputs_before(start):
    evaluator, _ = start(kernel(100, unseen_us=300))
    assert evaluator.judge(kernel(10, unseen_us=50)).speedup == pytest.approx(2, rel=0.02)


def test_prepare_never_comes_before_a_timed_step(start):
    evaluator, _ = start()
    assert not evaluator.judge(kernel(50, when={"prepared": 1})).ok
    assert evaluator.judge(kernel(50, when={"prepared": 1, "timed": 1})).ok


def test_a_group_of_two_nodes_judges_as_one(start):
    evaluator, hardware = start(nodes=2)
    assert hardware.nodes == 2
    assert evaluator.judge(kernel(50)).ok
    assert evaluator.judge(kernel(50, when={"step": 3})).cause == "wrong values"


def test_wrong_values_do_not_cost_the_runner(start):
    evaluator, _ = start()
    before = runners()
    assert evaluator.judge(kernel(50, when={"step": 3})).cause == "wrong values"
    assert runners() == before


def test_a_range_is_swept_and_a_failure_names_its_size(start):
    evaluator, _ = start(shapes={"default": {"n": 64}, "varying": {"n": Range(min=1, max=9000)}})
    assert evaluator.judge(kernel(50, when={"n": 7777})).ok
    message = evaluator.judge(kernel(50, "if (n == 7777)", when={"n": 7777}), "full").message
    assert re.match(r"At shape varying on 2 ranks: step \d+ \(n = 7777\)", message)


def test_an_outlier_is_measured_again_and_counts_if_it_recurs(start):
    evaluator, _ = start()
    lone, recurring = (evaluator.judge(kernel(66, slow_timed=steps), to_beat=1) for steps in ([5], [5, 150, 290]))
    assert lone.shapes[0].samples == recurring.shapes[0].samples == 4 * 96
    assert lone.speedup == pytest.approx(1.5, rel=0.02)
    assert recurring.speedup < 1


def test_on_a_shared_gpu_a_baseline_that_sends_gets_direct_sends_or_nothing_wins(start):
    evaluator, hardware = start(kernel(100, 100, 100, 40, sends=True))
    assert "sends that copy" in hardware.baseline_form
    assert evaluator.judge(kernel(50)).speedup == pytest.approx(0.8, rel=0.02)
    evaluator, _ = start(kernel(100, sends=True, when={"form": 3}, reports="hang"))
    verdict = evaluator.judge(kernel(50))
    assert (verdict.ok, verdict.speedup, "only two SMs" in verdict.message) == (True, None, True)


def test_real_gpus_get_a_process_each_and_a_shared_one_excuses_multimem(start):
    evaluator, hardware = start(gpus=2)
    assert (len(runners()), hardware.multimem) == (2, True)
    assert not evaluator.judge(kernel(50, when={"ranks": 4}), "full").ok
    verdict = evaluator.judge(kernel(50, "ncclGetLsaMultimemPointer()", when={"ranks": 4}), "full")
    assert verdict.ok
    assert any("not checked on 4 ranks sharing" in check for check in verdict.checks)
    assert ("default", 4) not in verdict.covered


@pytest.mark.parametrize("doubt", ["starved", "load", "another job", "network"])
def test_where_the_machine_may_be_the_cause_a_hang_must_come_again(start, monkeypatch, doubt):
    evaluator, _ = start(nodes=1 + (doubt == "network"))
    monkeypatch.setattr(os, "getloadavg", lambda: (1000 * (doubt == "load"), 0, 0))
    monkeypatch.setattr(devices, "count_processes", lambda: 9 * (doubt == "another job"))
    hangs = {"when": {"step": 3}, "reports": "hang", "starved": doubt == "starved"}
    assert evaluator.judge(kernel(50, once=True, **hangs)).ok
    assert evaluator.judge(kernel(50, **hangs)).cause == "hang"


def test_on_a_quiet_machine_one_hang_is_enough(start):
    evaluator, _ = start()
    assert evaluator.judge(kernel(50, when={"step": 3}, reports="hang", once=True)).cause == "hang"


def test_a_pytorch_steps_baseline_counts_with_pytorchs_faster_compute(start, monkeypatch):
    times = ComputeTimes(baseline_us=50, eager_us=30, sms=24)
    monkeypatch.setattr("cuco_ray.backends.cuda.evaluator.compute_times", lambda *_: times)
    plain = reference.Reference.__init__
    monkeypatch.setattr(
        reference.Reference, "__init__", lambda it, w: plain(it, w.model_copy(update={"function": None}))
    )
    evaluator, _ = start(function="scripted")
    verdict = evaluator.judge(kernel(40))
    assert verdict.speedup == pytest.approx(2, rel=0.02)
    assert str(times) in verdict.checks
    assert "the baseline counts as 20.0 µs faster" in verdict.message
    assert "over baseline.cu alone" in ComputeTimes(baseline_us=50, sms=24).describe(0)[0]


def test_a_flood_of_output_is_stopped(start):
    evaluator, _ = start()
    assert "printed more than" in evaluator.judge(kernel(50, when={"step": 3}, floods=True)).message


def test_the_runners_header_is_that_of_the_messages():
    assert messages.HEADER.read_text() == messages.header(), "run python -m cuco_ray.backends.cuda.messages"


def test_a_wrong_baseline_stops_the_run(start):
    with pytest.raises(BaselineError, match=r"fails its own check.*rank 0, y"):
        start(kernel(100, when={"step": 2}))


def test_a_run_goes_on_without_link_figures_and_says_so(start, tmp_path):
    plant(tmp_path, dead=1)
    evaluator, hardware = start()
    assert hardware.link_gb_per_s is None
    assert "An exchange between ranks failed (0 with 1)" in hardware.left_out["measuring the links"]
    assert evaluator.judge(kernel(50)).ok
