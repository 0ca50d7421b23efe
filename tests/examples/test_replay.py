"""The recorded search. It is also a run folder of format 1, which every release must open whole.

tests/actors resumes it, and tests/export exports it.
"""

import json
import re
import shutil

import pytest

import cuco_ray
from cuco_ray.store import folder
from tests.examples.test_user_examples import EXAMPLES, run

EXAMPLE = EXAMPLES / "replay"


def written(out):
    with folder.read(out) as journal:
        return [trial for trial in journal.trials() if trial.candidate.origin == "llm"]


def test_a_run_of_format_1_opens_whole(tmp_path):
    out = shutil.copytree(EXAMPLE / "run", tmp_path / "run")
    summary = json.loads((out / "summary.json").read_text())
    progress = cuco_ray.status(out)
    assert (progress.phase, progress.candidates, progress.usage.replies) == ("done", summary["candidates"], 24)
    best = next(trial for trial in written(out) if trial.candidate.id == summary["best"]["id"])
    assert (best.candidate.source, best.final.speedup) == ((out / "best.cu").read_text(), summary["best"]["speedup"])

    assert run("cuco-ray", "report", out)[0] == 0
    assert "{:.3f} to {:.3f}".format(*best.final.ci) in (out / "report.html").read_text()


@pytest.mark.ray
@pytest.mark.timeout(900)
@pytest.mark.sweep
def test_the_replay_as_written_gives_the_recorded_kernels(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples" / "replay")
    command = re.search(r"(?s)```sh\n(.*?)\n```", (EXAMPLE / "README.md").read_text())[1]
    assert run("sh", "-ec", command, cwd=tmp_path)[0] == 0

    recorded, again = written(tmp_path / "examples/replay/run"), written(tmp_path / "runs/replay")
    assert sorted(trial.candidate.source for trial in again) == sorted(trial.candidate.source for trial in recorded)
    assert [trial.verdict.message for trial in again if not trial.verdict.ok] == []
