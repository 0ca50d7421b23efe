"""The Tune examples as they are shipped, on the simulator."""

import json
import os
import re
import subprocess
import sys

import pytest

import cuco_ray
from cuco_ray.errors import InputError
from cuco_ray.store import folder
from tests.actors.standin import ROOT, WORKLOAD

CONFIG = {"search": {"fast_path": False, "islands": 1}, "judge": {"long_run_steps": 16, "finalists": 1}}


def run_example(name, out, *flags):
    (out / "config.yaml").write_text(json.dumps(CONFIG))
    command = [
        sys.executable,
        ROOT / "examples/tune" / name,
        WORKLOAD,
        "--out",
        out,
        "--config",
        out / "config.yaml",
        *flags,
    ]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert not list(out.glob("tune/*/error.txt"))
    figure, best = re.search(r"gave (\d\.\d+)x; see (.*)", done.stdout).groups()
    with folder.read(best) as run:
        result = run.result()
    assert (f"{result.best.speedup:.3f}", result.timing) == (figure, "modelled")
    return [list(map(json.loads, file.read_text().splitlines())) for file in out.glob("tune/*/result.json")]


@pytest.mark.ray
@pytest.mark.sweep
def test_asha_compares_schedules(tmp_path):
    trials = run_example("asha.py", tmp_path, "--candidates", 5, "--step", 4, "--explore", 0, 1)
    assert [reports[0]["candidates"] for reports in trials] == [4, 4]
    assert len({reports[0]["out"] for reports in trials}) == 2
    for reports in trials:
        with folder.read(reports[0]["out"]) as run:
            assert run.config()["search"]["schedule"].items() >= reports[0]["config"]["search"]["schedule"].items()
            assert run.result().candidates == reports[-1]["candidates"]


@pytest.mark.ray
@pytest.mark.sweep
def test_pbt_goes_on_from_checkpoints(tmp_path):
    trials = run_example("pbt.py", tmp_path, "--candidates", 5, "--step", 4, "--trials", 2)
    # Only the last report is sure to be there: restoring a trial, Tune puts an older copy of result.json over its own.
    last = [reports[-1] for reports in trials]
    assert [(report["training_iteration"], report["candidates"]) for report in last] == [(2, 5), (2, 5)]

    def sources(out):
        with folder.read(out) as run:
            return [trial.candidate.source for trial in run.trials()]

    first = [sources(tmp_path / report["trial_id"]) for report in last]
    second = [sources(report["out"]) for report in last]
    assert [len(run) for run in first + second] == [4, 4, 5, 5]
    assert second[0][:4] == second[1][:4]  # the one behind took over the leader's journal
    assert second[0][:4] in first


def test_a_trial_declares_all_its_bundles(tmp_path):
    settings = {"cluster": {"nodes_per_group": 2, "gpus_per_node": 2, "builders": 4}}
    search = cuco_ray.tune.trainable(WORKLOAD, out=tmp_path, backend="cuda", ranks=4, llm="vllm:m", config=settings)
    request = search.default_resource_request({"search": {"islands": 3}})
    assert request.strategy == "STRICT_SPREAD"
    assert request.bundles == [{"CPU": 3, "GPU": 2}, {"CPU": 3, "GPU": 2}, {"GPU": 1}]
    with pytest.raises(InputError, match="islands"):
        search.default_resource_request({"search": {"ilands": 3}})
