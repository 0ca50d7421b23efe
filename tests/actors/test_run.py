"""Whole runs on one real Ray of two nodes with logical GPUs. The cascade is a stand-in; all else is the product."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import ray
from ray.cluster_utils import Cluster

import cuco_ray
from benchmarks.faults import wait_for
from cuco_ray import parts
from cuco_ray.actors.connection import loopback
from cuco_ray.errors import BaselineError, InputError, SetupError
from cuco_ray.judge import JUDGE_VERSION
from cuco_ray.store import folder
from tests import llm_server
from tests.actors import standin
from tests.actors.standin import StandIn
from tests.llm_server import LlmServer

pytestmark = pytest.mark.ray

NOTICE_LOSSES_SOON = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
NODE = {"num_cpus": 3, "num_gpus": 2, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def cluster(_workers_import_the_stand_in, tmp_path_factory):
    program = tmp_path_factory.mktemp("bin") / "cuco-ray"  # what a submitted job finds under that name
    program.write_text(f'#!/bin/sh\nexec {shlex.join(standin.command({}))} "$@"\n')
    program.chmod(0o755)
    with loopback(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{program.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}")
        cluster = Cluster(
            True,
            head_node_args=NODE
            | {"dashboard_port": 0, "dashboard_agent_listen_port": 0}
            | {"_system_config": NOTICE_LOSSES_SOON, "resources": {"ampere": 1}},
        )
        try:
            cluster.add_node(**NODE)
            cluster.dashboard = ray.init(cluster.address, log_to_driver=False).dashboard_url
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture(autouse=True)
def _everything_is_released(cluster):
    yield
    wait_for("every actor and bundle to be released", lambda: not _held())


def _held():
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    actors = [actor["ActorClassName"] for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
    return groups + [name for name in actors if name != "JobSupervisor"]


def optimize(out, cascade=None, workload=standin.WORKLOAD, *, search=None, cluster=None, settings=None, **keywords):
    config = {"search": {"fast_path": False, "islands": 1} | (search or {}), "cluster": cluster or {}}
    with (cascade or StandIn()).installed():
        return cuco_ray.optimize(workload, out=out, config=config | (settings or {}), **keywords)


def resume(out, cascade=None, **keywords):
    with (cascade or StandIn()).installed():
        return cuco_ray.resume(out, **keywords)


def trials(out):
    with folder.read(out) as run:
        return list(run.trials())


def test_a_run_says_which_paths_it_leaves_out(tmp_path):
    hardware = {"timing": "measured", "gin": "native", "left_out": {"gin": "It hangs."}}
    with folder.read(optimize(tmp_path / "run", StandIn(hardware=hardware), candidates=1).out) as run:
        assert [text for _, text in run.events() if text.startswith("Left out")] == [
            "Left out, since it does not work here: gin. It hangs.",
            "Left out, since NCCL finds no NVLink switch that sums: multimem.",
        ]


def test_a_search_with_an_llm_writes_every_file_and_reports_the_fresh_figure(tmp_path, monkeypatch):
    out, seen = tmp_path / "a run", []
    monkeypatch.setenv("OPENAI_API_KEY", "very-secret-key")

    async def as_in_jupyter():
        return optimize(out, candidates=40, islands=2, llm=server.url, settings=settings, on_progress=seen.append)

    settings = {"llm": {"extra_body": {"user": "very-secret-key"}, "vllm": {"args": ["--hf-token", "very-secret-key"]}}}
    with LlmServer(key="very-secret-key") as server:
        result = asyncio.run(as_in_jupyter())

    rows = pq.read_table(out / "candidates.parquet").to_pylist()
    assert sorted(row["id"] for row in rows) == list(range(40))
    assert {row["origin"] for row in rows} == {"baseline", "seed", "knobs", "llm"}
    assert {row["island"] for row in rows} == {None, 0, 1}
    (winner,) = (row for row in rows if row["id"] == result.best.id)
    assert winner["speedup"] == max(row["speedup"] or 0 for row in rows)
    assert result.best.speedup == winner["final_speedup"] == winner["speedup"] - 0.001
    assert (out / "best.cu").read_text() == result.best.source == winner["source"]
    assert json.loads((out / "summary.json").read_text()) == result.summary()
    assert (result.candidates, result.accepted) == (40, sum(row["status"] == "ok" for row in rows))
    assert b"best_speedup" in next((out / "tensorboard").iterdir()).read_bytes()
    assert (out / "report.html").is_file()

    with folder.read(out) as run:
        recorded = [list(exchange.messages) for exchange in run.exchanges()]
    assert sorted(map(json.dumps, recorded)) == sorted(json.dumps(request["messages"]) for request in server.requests)
    assert result.usage.prompt_tokens == 1000 * len(server.requests)
    assert not any(b"very-secret-key" in file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert not any(path.stat().st_mode & 0o077 for path in (out, *out.iterdir()))
    assert (seen[0].phase, seen[-1].phase, seen[-1].best_speedup) == ("starting", "done", result.best.speedup)
    assert cuco_ray.status(out) == seen[-1].model_copy(update={"news": ()})
    assert ray.is_initialized()

    again = optimize(tmp_path / "again", candidates=1, ranks=2, from_run=out, search={"shipped_seeds": False})
    assert (again.best.source, again.best.origin, again.candidates) == (result.best.source, "seed", 5)

    replayed = optimize(tmp_path / "replay", candidates=100, llm=f"replay:{out}", search={"tuning_trials": 0})
    written = {trial.candidate.source for trial in trials(replayed.out) if trial.candidate.origin == "llm"}
    assert written == {row["source"] for row in rows if row["origin"] == "llm"}


def test_a_champion_that_the_simulator_rejects_gives_its_place_back(tmp_path):
    result = optimize(tmp_path, StandIn(racy=True), candidates=80, cluster={"in_flight": 1})
    assert (result.backend, result.best.origin) == ("cuda", "seed")
    verdicts = [trial.verdict for trial in trials(tmp_path)]
    assert sum(verdict.cause == "race" for verdict in verdicts) > 2
    # Had one of those stayed champion, a kernel between it and the seed would have passed on the quick check.
    assert max(verdict.speedup or 0 for verdict in verdicts) - 0.001 == result.best.speedup


def test_a_lowering_that_fails_its_put_off_check_gives_way_to_the_careful_one(tmp_path):
    cascade = StandIn(racy=True, cure=".direct = false", log=str(tmp_path / "log"))
    optimize(tmp_path / "run", cascade, candidates=12, search={"fast_path": True, "shipped_seeds": False})
    lowered = [trial for trial in trials(tmp_path / "run") if trial.candidate.origin == "fast-path"]
    assert [trial.verdict.ok for trial in lowered if cascade.cure in trial.candidate.source] == [True]
    assert "race" in {trial.verdict.cause for trial in lowered}
    assert [note["screened"] for note in cascade.notes("build")][:3] == [False] * 3
    finals = [note for note in cascade.notes("judge") if note["depth"] == "final"]
    assert sum(not note["tuning"] for note in cascade.notes("build")) == len(finals) > 0


def test_resume_goes_on_to_the_new_total_and_notices_changes(tmp_path):
    workload = shutil.copytree(standin.WORKLOAD, tmp_path / "workload")
    out = tmp_path / "run"
    optimize(out, workload=workload, candidates=10)
    before = trials(out)
    with pytest.raises(InputError, match="already holds a run"):
        optimize(out)
    with pytest.raises(InputError, match="gpu was stand-in and is other"):
        resume(out, StandIn(gpu="other"), candidates=20)
    with (workload / "baseline.cu").open("a") as baseline:
        baseline.write("int changed;\n")
    with pytest.raises(InputError, match=r"has changed since the run began \(baseline\)"):
        resume(out, candidates=20)
    assert cuco_ray.status(out).phase == "done"

    (out / "best.cu").write_text("// my own edit")
    phases = []
    result = resume(
        out,
        StandIn(gpu="other"),
        candidates=20,
        force=True,
        on_progress=lambda _: phases.append(cuco_ray.status(out).phase),
    )
    assert phases[0] == "starting"
    assert [file.read_text() for file in out.glob("*.kept-*")] == ["// my own edit"]
    assert (out / "best.cu").read_text() == result.best.source
    assert result.arguments == (str(workload), "--candidates", "10")
    after = trials(out)
    assert [trial.candidate for trial in after[:10]] == [trial.candidate for trial in before]
    assert sorted(trial.candidate.id for trial in after) == list(range(20))
    assert "other" in result.topology


def test_a_run_of_format_1_resumes_and_its_winner_is_judged_again(tmp_path):
    out = shutil.copytree(standin.ROOT / "examples/replay/run", tmp_path / "run")
    with folder.read(out) as run:
        before, replies = list(run.trials()), list(run.exchanges())
        finals = run.db.execute("SELECT * FROM finals").fetchall()

    seen, no_llm = [], {"llm": {"url": [], "model": []}}
    result = resume(out, config=no_llm, candidates=len(before) + 2, force=True, on_progress=seen.append)
    assert {
        progress.timing for progress in seen if progress.best_id == seen[0].best_id and progress.phase != "done"
    } == {"measured"}
    assert seen[-1].timing == "modelled"
    with folder.read(out) as run:
        assert (run.version, run.job().parts) == (2, parts.installed())
        assert [(t.candidate, t.verdict) for t in run.trials()][:-2] == [(t.candidate, t.verdict) for t in before]
        assert list(run.exchanges()) == replies
        assert run.db.execute("SELECT * FROM finals").fetchall()[: len(finals)] == finals
        assert run.trial(result.best.id).final.judge_version == JUDGE_VERSION
    assert not list(out.glob("*.kept-*"))
    assert "stand-in" in cuco_ray.write_report(out).read_text()
    assert any(result.best.source == path.read_text() for path in cuco_ray.export_winner(out).rglob("*.cu"))


def test_a_winner_that_a_weaker_judge_passed_is_judged_again(tmp_path):
    winner = optimize(tmp_path, candidates=2).best.id
    with contextlib.closing(sqlite3.connect(tmp_path / "run.db")) as db, db:
        db.execute("UPDATE finals SET verdict = json_set(verdict, '$.judge_version', 1)")
    resume(tmp_path)
    with folder.read(tmp_path) as run:
        versions = run.db.execute("SELECT id, json_extract(verdict, '$.judge_version') FROM finals").fetchall()
    assert versions == [(winner, 1), (winner, JUDGE_VERSION)]


def test_candidates_that_the_machine_failed_are_judged_on_resume(tmp_path):
    out = (tmp_path / "run").as_uri()
    with LlmServer() as server:
        result = optimize(out, StandIn(full_disk=True), candidates=4, llm=server.url, search={"tuning_trials": 0})
        assert [trial.verdict.status for trial in trials(out)] == ["ok", "ok", "error", "error"]
        assert any("failed 2 candidates" in note for note in result.notes)
        asked = len(server.requests)
        assert resume(out).accepted == 4
        assert len(server.requests) == asked
    assert [trial.verdict.status for trial in trials(out)] == ["ok"] * 4


def test_a_kernel_that_was_too_dear_to_check_wins_once_a_resume_allows_more_work(tmp_path):
    dear = StandIn(sim_seconds=100, hardware={"timing": "measured"})
    before = optimize(tmp_path, dear, candidates=12, backend="cuda")
    unchecked = {trial.candidate.id for trial in trials(tmp_path) if trial.verdict.cause == "budget"}
    assert any("sim.seconds above 60" in note for note in before.notes)
    for refused in ({"seconds": 30}, {"seconds": 100, "seed": 1}):
        with pytest.raises(InputError, match="cannot change"):
            resume(tmp_path, dear, config={"sim": refused})

    after = resume(tmp_path, dear, config={"sim": {"seconds": 100}})
    assert after.best.id in unchecked
    assert after.best.speedup > before.best.speedup
    assert after.candidates == 12
    assert not any("sim.seconds" in note for note in after.notes)


def test_a_run_whose_folder_is_moved_stops_and_says_where_it_is(tmp_path):
    def move(progress):
        if progress.candidates > 2 and (tmp_path / "here").exists():
            (tmp_path / "here").rename(tmp_path / "there")

    with pytest.raises(SetupError, match=f"was moved.*resume {tmp_path}/there") as stop:
        optimize(tmp_path / "here", StandIn(judge_seconds=0.2), candidates=3000, on_progress=move)
    assert not hasattr(stop.value, "__notes__")
    assert 2 < len(trials(tmp_path / "there")) < 100
    assert not (tmp_path / "here").exists()


def test_a_run_named_like_its_built_in_workload_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    optimize("kv_transfer", workload="kv_transfer", candidates=3)
    assert resume("kv_transfer", candidates=4).candidates == 4


def test_a_mailbox_stops_the_run_and_a_moved_folder_goes_on(tmp_path):
    first, second = tmp_path / "here", tmp_path / "there"
    settings = {"llm": {"batch": 3}}
    result = optimize(first, candidates=8, llm=f"dir:{first / 'mail'}", search={"tuning_trials": 0}, settings=settings)
    assert (result.ended, result.candidates) == ("mailbox", 2)
    assert "cuco-ray resume" in result.notes[-1]

    first.rename(second)
    prompts = sorted((second / "mail").glob("*.prompt.md"))
    assert len(prompts) == 3
    for prompt in prompts:
        Path(str(prompt).replace(".prompt.", ".reply.")).write_text(llm_server.harmless_edit(prompt.read_text()))
    result = resume(second, llm=f"dir:{second / 'mail'}", config={"search": {"replies": 5}})
    assert (result.ended, result.accepted, result.usage.replies) == ("mailbox", 5, 3)
    assert len(list((second / "mail").glob("*.prompt.md"))) == 5  # and not a whole round more, for its budget


def test_with_a_reply_folder_the_full_check_goes_to_the_fastest_kernels_until_one_passes(tmp_path):
    cascade, search = StandIn(racy=True, log=str(tmp_path / "log")), {"tuning_trials": 80}
    result = optimize(tmp_path / "run", cascade, backend="cuda", llm=f"dir:{tmp_path / 'mail'}", search=search)
    checked = [note["hash"] for note in cascade.notes("judge") if note["depth"] == "full"]
    by_hash = {trial.verdict.source_hash: trial for trial in trials(tmp_path / "run")}
    timed = [note["hash"] for note in cascade.notes("judge") if note["depth"] == "quick"]
    assert 1 < len(checked) < len(timed)
    assert checked == sorted(timed, key=lambda one: one[:4], reverse=True)[: len(checked)]  # that sets its speed
    assert [by_hash[one].verdict.ok for one in checked] == [False] * (len(checked) - 1) + [True]
    assert result.best.id == by_hash[checked[-1]].candidate.id
    assert result.accepted == sum(trial.verdict.ok for trial in by_hash.values())


def test_replies_that_came_before_an_interrupt_are_not_asked_for_again(tmp_path):
    def interrupt(progress):
        if progress.usage.replies >= 6 and progress.phase != "stopped":
            raise KeyboardInterrupt

    out = f"file://{tmp_path}/bucket/run"
    with LlmServer() as server:
        with pytest.raises(KeyboardInterrupt):
            optimize(out, StandIn(judge_seconds=0.3), candidates=30, llm=server.url, on_progress=interrupt)
        summary = json.loads((tmp_path / "bucket/run/summary.json").read_text())
        assert (summary["ended"], summary["best"]["origin"]) == ("interrupted", "baseline")  # nothing was confirmed
        with folder.read(out) as run:
            unjudged = [made for plan in run.plans(pending=True) for made in run.exchanges(plan.id)]
        assert cuco_ray.status(out).phase == "stopped"
        asked_before = len(server.requests)
        result = resume(out)
    with folder.read(out) as run:
        paid = len(list(run.exchanges()))
    assert unjudged
    assert paid - summary["usage"]["replies"] == len(server.requests) - asked_before
    assert (result.candidates, result.out) == (30, out)
    assert (tmp_path / "bucket/run/best.cu").read_text() == result.best.source


def test_budgets_of_money_and_time_end_a_search(tmp_path):
    with LlmServer() as server:
        prices = {"llm": {"prices": {"test-model": {"prompt": 1000}}}}  # 1 a request
        result = optimize(tmp_path / "run", llm=server.url, search={"cost": 10}, settings=prices)
    assert result.ended == "cost"
    assert 10 <= result.usage.cost <= 12

    written = sum(trial.candidate.origin == "llm" for trial in trials(tmp_path / "run"))
    with LlmServer() as server:
        result = resume(tmp_path / "run", llm=server.url, config={"search": {"cost": None, "replies": written + 2}})
    assert result.ended == "replies"
    assert sum(trial.candidate.origin == "llm" for trial in trials(tmp_path / "run")) == written + 2

    limit = {"llm": {"url": []}, "search": {"replies": None, "seconds": result.elapsed + 3, "candidates": 10_000}}
    result = resume(tmp_path / "run", StandIn(judge_seconds=0.2), config=limit)
    assert result.ended == "time"
    assert result.best.id != 0


def test_a_search_stops_by_itself_unless_it_was_given_a_number(tmp_path):
    result = optimize(tmp_path, search={"patience": 5}, cluster={"in_flight": 1})
    speedups = [trial.verdict.speedup or 0 for trial in trials(tmp_path)]
    assert result.ended == "stalled" and max(speedups) < 1.02 * max(speedups[:-5])
    assert resume(tmp_path, candidates=result.candidates + 7).candidates == result.candidates + 7


def test_an_llm_that_turns_us_away_stops_the_run_and_spends_no_budget(tmp_path):
    with LlmServer(lambda request: llm_server.error(401, "revoked")) as server, pytest.raises(SetupError, match="401"):
        optimize(tmp_path, llm=server.url, search={"tuning_trials": 0})
    with folder.read(tmp_path) as run:
        assert (run.result().ended, run.result().candidates) == ("failed", 2)
        assert 1 <= len(list(run.plans(pending=True))) <= 16


def test_a_run_that_cannot_start_says_why_and_leaves_no_folder(tmp_path):
    out = tmp_path / "run"
    with pytest.raises(SetupError, match=r"needs 1 CPU and 4 GPU on one node.*2 nodes with 3 CPU and 2 GPU"):
        optimize(out, ranks=4)
    with pytest.raises(SetupError, match="no room for the vLLM server"):
        optimize(out, llm="vllm:some/model", cluster={"groups": 2})
    with pytest.raises(BaselineError, match="fails its own reference"):
        optimize(out, StandIn(bad_baseline=True))
    with LlmServer(key="other") as server, pytest.raises(SetupError, match="OPENAI_API_KEY"):
        optimize(out, llm=server.url)
    assert not out.exists()


def test_an_autoscaling_cluster_is_waited_for_visibly_up_to_a_limit(tmp_path):
    seen = []
    with pytest.raises(SetupError, match=r"did not provide 1 CPU and 4 GPU on one node .* within 1 s"):
        optimize(tmp_path / "run", ranks=4, cluster={"autoscaling": True, "wait_seconds": 1}, on_progress=seen.append)
    assert any(progress.phase == "waiting" for progress in seen)
    assert any("Waiting for 1 CPU and 4 GPU" in line for progress in seen for line in progress.news)


def test_each_group_has_its_own_gpus_baseline_and_architecture(tmp_path):
    cascade = StandIn(arch_by_resource={"ampere": "sm_80"}, groups=2, judge_seconds=0.05, log=str(tmp_path / "log"))
    result = optimize(tmp_path / "run", cascade, candidates=60, cluster={"groups": 2})
    starts = cascade.notes("start")
    assert len({start["node"] for start in starts}) == 2
    assert [sorted(start["gpus"].split(",")) for start in starts] == [["0", "1"]] * 2
    verdicts = [trial.verdict for trial in trials(result.out)]
    assert not any(verdict.cause == "crash" for verdict in verdicts)
    assert len({verdict.topology for verdict in verdicts if verdict.ok}) == 2


def test_vllm_gets_gpus_of_its_own_and_is_replaced_when_killed(tmp_path):
    servers = {}

    def kill_the_first(progress):
        for process in psutil.Process().children(recursive=True) if progress.usage.replies else ():
            with contextlib.suppress(psutil.Error):
                serves = process.cmdline()[1:3] == [llm_server.__file__, "serve"]
                if serves and process.pid not in servers:
                    actor = next(one for one in process.parents() if one.cmdline()[0].startswith("ray::"))
                    servers[process.pid] = (process, process.environ(), str(actor.ppid()))
                    if len(servers) == 1:
                        actor.kill()

    cascade = StandIn(judge_seconds=0.1, log=str(tmp_path / "log"))
    settings = {"llm": {"vllm": {"gpus": 2, "command": [sys.executable, llm_server.__file__]}}}
    result = optimize(
        tmp_path / "run", cascade, candidates=40, llm="vllm:some/model", settings=settings, on_progress=kill_the_first
    )
    assert (result.candidates, len(servers)) == (40, 2)
    assert not any(trial.verdict.status == "error" for trial in trials(result.out))
    for process, environment, _ in servers.values():
        assert sorted(environment["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
        assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    assert {raylet for *_, raylet in servers.values()}.isdisjoint(start["raylet"] for start in cascade.notes("start"))


def test_eval_on_a_cluster_gives_a_final_verdict():
    with StandIn().installed():
        verdict = cuco_ray.evaluate(standin.WORKLOAD, standin.WORKLOAD / "seeds/push.cu")
    assert (verdict.status, verdict.depth) == ("ok", "final")


@pytest.mark.parametrize("sign", [signal.SIGHUP, signal.SIGKILL])
def test_a_driver_that_is_ended_leaves_nothing_on_a_shared_cluster(cluster, tmp_path, sign):
    out, config = tmp_path / "run", tmp_path / "config.yaml"
    config.write_text(json.dumps(standin.CONFIG))
    flags = ["--out", out, "--config", config, "--islands", 1, "--address", cluster.address]
    command = standin.command({"judge_seconds": 0.5}, "run", standin.WORKLOAD, *flags)
    with subprocess.Popen(command, stderr=subprocess.PIPE) as driver:
        driver.stderr.close()  # as after `2>&1 | head`, which must not stop the search
        wait_for("a verdict", lambda: folder.has_run(out) and len(trials(out)) > 2)
        assert _held()
        driver.send_signal(sign)
    assert driver.returncode == (130 if sign == signal.SIGHUP else -sign)
    assert (out / "summary.json").exists() == (sign == signal.SIGHUP)
    assert cuco_ray.status(out).phase == "stopped"


def test_a_lost_node_is_done_without(cluster, tmp_path):
    node, news = cluster.add_node(**NODE), []
    cascade = StandIn(judge_seconds=0.1, log=str(tmp_path / "log"))

    def remove_the_node(progress):
        news.extend(progress.news)
        if progress.groups == 3 and node in cluster.worker_nodes:
            cluster.remove_node(node, allow_graceful=False)
        if any("Going on without" in line for line in news) and progress.phase != "stopped":
            raise KeyboardInterrupt

    settings = {"groups": 3, "wait_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        optimize(tmp_path / "run", cascade, candidates=3000, cluster=settings, on_progress=remove_the_node)
    assert not any(trial.verdict.status == "error" for trial in trials(tmp_path / "run"))
    assert any(line.startswith("Replacing evaluator group") for line in news)


@pytest.mark.sweep
def test_ray_job_submit_spreads_a_group_over_two_nodes(cluster, tmp_path):
    """The workload is only in the job's working folder, and the results only at the URI."""
    work = shutil.copytree(standin.WORKLOAD, tmp_path / "work")
    config = standin.CONFIG | {"cluster": {"nodes_per_group": 2, "gpus_per_node": 2}}
    (work / "config.yaml").write_text(json.dumps(config))
    out = f"file://{tmp_path}/bucket"
    before = set(ray.util.placement_group_table())
    submit = [standin.ROOT / "examples/cluster/submit.sh", f"http://{cluster.dashboard}", work, out]
    flags = ["--config", "config.yaml", "--ranks", "4", "--candidates", "20"]
    job = subprocess.run([*submit, *flags], capture_output=True, text=True, timeout=200)

    assert job.returncode == 0, job.stdout + job.stderr
    assert "Started evaluator group 1" in job.stdout
    assert json.loads((tmp_path / "bucket/summary.json").read_text())["candidates"] == 20
    (group,) = (group for key, group in ray.util.placement_group_table().items() if key not in before)
    assert group["strategy"] == "STRICT_SPREAD"
    assert [bundle["GPU"] for bundle in group["bundles"].values()] == [2, 2]
    with folder.read(out) as journal:
        (started,) = (text for _, text in journal.events() if text.startswith("Started"))
    assert all(node["NodeID"][:8] in started for node in ray.nodes() if node["Alive"])
