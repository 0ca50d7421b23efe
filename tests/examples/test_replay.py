"""The recorded searches. They are also run folders of formats 1 and 2, which every release must open whole.

tests/actors resumes the first, and tests/export exports it.
"""

import json
import re
import shutil

import pytest

import cuco_ray
from cuco_ray.store import folder
from tests.examples.test_user_examples import EXAMPLES, run


def written(out):
    with folder.read(out) as journal:
        return [trial for trial in journal.trials() if trial.candidate.origin == "llm"]


@pytest.mark.parametrize(("name", "replies"), [("replay", 24), ("replay_pytorch", 15)])
def test_a_recorded_run_opens_whole(tmp_path, name, replies):
    out = shutil.copytree(EXAMPLES / name / "run", tmp_path / "run")
    summary = json.loads((out / "summary.json").read_text())
    progress = cuco_ray.status(out)
    assert (progress.phase, progress.candidates, progress.usage.replies) == ("done", summary["candidates"], replies)
    best = next(trial for trial in written(out) if trial.candidate.id == summary["best"]["id"])
    assert (best.candidate.source, best.final.speedup) == ((out / "best.cu").read_text(), summary["best"]["speedup"])

    assert run("cuco-ray", "report", out)[0] == 0
    assert "{:.3f} to {:.3f}".format(*best.final.ci) in (out / "report.html").read_text()


@pytest.mark.ray
@pytest.mark.timeout(900)
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "out", "failures"), [("replay", "runs/replay", set()), ("replay_pytorch", "runs/mamba", {"race"})]
)
def test_the_replay_as_written_gives_the_recorded_kernels(tmp_path, name, out, failures):
    example = shutil.copytree(EXAMPLES / name, tmp_path / "examples" / name)
    (tmp_path / "benchmarks").symlink_to(EXAMPLES.parent / "benchmarks")
    command = re.search(r"(?s)```sh\n(.*?)\n```", (example / "README.md").read_text())[1]
    assert run("sh", "-ec", command, cwd=tmp_path)[0] == 0

    recorded, again = (
        {trial.candidate.source: trial.verdict for trial in written(one)} for one in (example / "run", tmp_path / out)
    )
    assert again.keys() == recorded.keys()
    assert len(written(tmp_path / out)) == len(written(example / "run"))
    assert {verdict.cause for verdict in again.values() if not verdict.ok} == failures
    assert again[(example / "run/best.cu").read_text()].ok
    for source, verdict in again.items():  # the full check may find more in one that had only the quick check
        assert verdict.cause == recorded[source].cause or (recorded[source].depth, verdict.depth) == ("quick", "full")
