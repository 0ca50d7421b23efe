"""The benchmark of the built-in workloads, run as its users run it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends.cuda.compiler import compile_kernel
from cuco_ray.backends.interface import Build
from cuco_ray.store import folder
from tests.sweeps import sweep

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def row(shape, failures=None, **speedups):
    times = {
        column: {"shape": shape, "speedup": x, "ci": [x - 0.01, x + 0.01], "samples": 20}
        | {"baseline_us": 100, "candidate_us": 100 / x}
        for column, x in speedups.items()
    }
    setting = {"workload": "w", "ranks": 2, "topology": "2 made-up ranks", "timing": "modelled", "depth": "full"}
    return setting | {"shape": shape, "baseline_us": 100, "times": times, "failures": failures or {}}


def report(tmp_path, rows, *arguments):
    (tmp_path / "results.json").write_text(json.dumps(rows))
    done = run("workloads_report.py", tmp_path / "results.json", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_table_and_plot_show_ceiling_hidden_share_and_losses(tmp_path):
    rows = [
        row("gain", compute=1.6, communication=2.5, tiles=2, seed=1.5, winner=1.25),
        row("loss", compute=4, communication=1.25, tiles=5, seed=0.8),
    ]
    text = report(tmp_path, rows, "--plot", tmp_path / "plot.svg")
    assert (
        "| gain | 2 | 62.5 | 40.0 | 50.0 | 100.0 | 1.60 | – | – | 1.50 (1.49–1.51) | 1.25 (1.24–1.26) | 25% |" in text
    )
    assert "| loss | 2 | 25.0 | 80.0 | 20.0 | 100.0 | 1.25 | – | – | 0.80 (0.79–0.81) | – | -125% |" in text
    assert "| w | 2 | winner and seed | 1.41 | 1.00 | 0.80 | 1.25 | 0.0% | -50% |" in text
    assert "modelled, full check: 2 made-up ranks" in text
    assert "loss, 2 ranks" in (tmp_path / "plot.svg").read_text()


def test_a_failed_shape_leaves_no_mean_and_says_why(tmp_path):
    text = report(tmp_path, [row("good", seed=2), row("bad", {"fused.cu": "It hangs.\nDetails"}, compute=2)])
    assert "| w | 2 | seed | – | – | 2.00 | 2.00 | – | – |" in text
    assert "fused.cu has no time: It hangs." in text


@pytest.mark.sweep
def test_measuring_again_replaces_its_own_rows_and_keeps_the_others(tmp_path):
    out, runs = tmp_path / "my results.json", tmp_path / "runs"
    out.write_text(json.dumps([row("old", seed=2), row("sim", seed=99) | {"workload": "kv_transfer"}]))
    (runs / "kv_transfer-2").mkdir(parents=True)
    (runs / "kv_transfer-2" / "best.cu").write_text(workloads.load("kv_transfer").seeds["fused_gin.cu"])
    options = ["--backend", "sim", "--shape", "sim", "--ranks", "2", "--depth", "quick", "--runs", runs, "--out", out]
    done = run("workloads.py", "kv_transfer", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    old, new = json.loads(out.read_text())
    assert old["shape"] == "old"
    assert new["timing"] == "modelled"
    assert new["times"].keys() == {"two_streams", "fast_path", "seed", "winner"}


@pytest.mark.ray
@pytest.mark.sweep
def test_a_missing_winner_is_searched_for_with_the_given_settings(tmp_path):
    (tmp_path / "short.yaml").write_text("search: {fast_path: false}\njudge: {long_run_steps: 16, finalists: 1}\n")
    search = ["--candidates", "3", "--config", tmp_path / "short.yaml", "--runs", tmp_path]
    only = ["kv_transfer", "--backend", "sim", "--shape", "sim", "--skip", "fast_path", "--skip", "two_streams"]
    done = run("workloads.py", *only, *search, "--depth", "quick", "--out", tmp_path / "results.json")
    assert done.returncode == 0, done.stderr
    with folder.read(tmp_path / "kv_transfer-2") as found:
        assert [trial.candidate.origin for trial in found.trials()] == ["baseline", "seed", "seed"]
    assert json.loads((tmp_path / "results.json").read_text())[0]["times"].keys() == {"seed", "winner"}


def test_a_file_that_holds_something_else_is_not_overwritten(tmp_path):
    (tmp_path / "notes.json").write_text("mine")
    done = run("workloads.py", "kv_transfer", "--out", tmp_path / "notes.json")
    assert done.returncode == 2
    assert "notes.json is not a file of results" in done.stderr
    assert (tmp_path / "notes.json").read_text() == "mine"


def test_a_shape_that_may_not_fit_is_measured_apart(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import workloads as benchmark

    jobs = benchmark.make_jobs(benchmark.parse(["gemm_allgather", "--shape", "s16384", "--shape", "default"]))
    expected = [(2, ("s16384", "default")), (4, ("default",)), (4, ("s16384",))]
    assert [(job.ranks, job.shapes) for job in jobs] == expected


@pytest.mark.nvcc
@pytest.mark.parametrize("name", sweep(workloads.builtin_names(), always=["gemm_allgather"]))
def test_every_workload_has_its_parts_and_its_overlap_compiles(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import workloads as benchmark

    job = benchmark.make_jobs(benchmark.parse([name]))[0]
    variants = benchmark.variants(job)
    assert {"compute", "communication"} <= variants.keys()
    built = compile_kernel(job, "sm_90a", variants.get("two_streams", variants["compute"]))
    assert isinstance(built, Build), built.message
