import runpy
import sys
from pathlib import Path

import pytest

from cuco_ray import config
from cuco_ray.store import folder
from tests.actors import standin
from tests.llm.test_folder import answer

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "ablations.py"


def test_every_arm_is_a_valid_config():
    script = runpy.run_path(SCRIPT)
    searches = [config.load({"search": script["WHOLE"] | arm}).search for arm in script["ARMS"].values()]
    assert len(set(searches)) == len(searches) - 1  # knobs-only differs from full in its source alone


@pytest.mark.ray
@pytest.mark.sweep
def test_the_benchmark_goes_on_after_a_round_of_the_mailbox(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.yaml").write_text("{search: {fast_path: false, islands: 1}, llm: {batch: 3}}")
    flags = {"llm": f"dir:{tmp_path}/mail", "out": tmp_path, "config": tmp_path / "config.yaml", "backend": "sim"}
    flags |= {"arms": "best-of-n", "seeds": 1, "replies": 3}
    monkeypatch.setattr(sys, "argv", ["", str(standin.WORKLOAD), *(f"--{name}={v}" for name, v in flags.items())])
    script = runpy.run_path(SCRIPT)
    with standin.StandIn().installed(), script["connect"]():
        script["main"]()
        assert "Not final: 1 runs wait" in capsys.readouterr().out
        prompts = list(tmp_path.glob("mail/*/*.prompt.md"))
        assert len(prompts) == 3
        answer(prompts)
        script["main"]()
    with folder.read(tmp_path / "best-of-n-0") as run:
        best, searched = run.result().best.speedup, max(trial.verdict.score or 0 for trial in run.trials())
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith(f"| best-of-n | {best:.3f} | {best:.3f} to {best:.3f} | 4 | 3 |")
    assert line.endswith(f"| {searched:.2f} |")
