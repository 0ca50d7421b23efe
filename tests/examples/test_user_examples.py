"""The examples for a workload of one's own, the Python API, and an agent or CI."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray import config, workloads

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}


def run(*command, cwd=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, check=False
    )
    return done.returncode, done.stdout


def test_own_workload_is_what_init_makes_of_my_code(tmp_path):
    cuco_ray.init_workload(tmp_path, source=EXAMPLES / "own_workload" / "my_code.cu")
    assert workloads.load(tmp_path).baseline == workloads.load(EXAMPLES / "own_workload").baseline


@pytest.mark.ray
@pytest.mark.sweep
def test_embedding_searches_own_workload(tmp_path):
    code, output = run(sys.executable, EXAMPLES / "embed.py", "--candidates", 4, "--out", tmp_path / "run")
    assert code == 0
    assert re.search(r"Best of 4: \d\.\d\dx, modelled", output)
    assert "Worth shipping" not in output
    assert cuco_ray.status(tmp_path / "run").accepted == 4


@pytest.mark.sweep
def test_the_gates_commands_as_written(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    commands = re.search(r"(?s)```sh\n(.*?)```", (EXAMPLES / "agent" / "README.md").read_text())[1]
    code, output = run("sh", "-ec", commands, cwd=tmp_path)
    assert (code, output.splitlines()[-1].split(",")[0]) == (0, "RIGHT")


@pytest.mark.parametrize(
    ("kernel", "flags", "code", "line"),
    [
        ("reject/no_exit_barrier.cu", [], 1, "WRONG, at stage"),
        ("accept/lsa_push.cu", ["--at-least", "0.1"], 2, "RIGHT, but its speed was not measured"),
        ("accept/missing.cu", [], 2, "NOT JUDGED"),
    ],
)
def test_the_gate_stays_shut(kernel, flags, code, line):
    gate = [sys.executable, EXAMPLES / "agent" / "gate.py", EXAMPLES / "scale_allgather"]
    status, output = run(*gate, ROOT / "tests" / "gallery" / kernel, *flags)
    assert status == code and output.startswith(line)


def test_the_manuals_examples_load(tmp_path):
    def first_block(page, language):
        return re.search(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())[1]

    (tmp_path / "workload.yaml").write_text(first_block("workloads.md", "yaml"))
    (tmp_path / "reference.py").write_text(first_block("workloads.md", "python"))
    (tmp_path / "baseline.cu").write_text("// not built here")
    assert workloads.load(tmp_path).shapes["wide"]["hidden"] == 8192
    (tmp_path / "config.yaml").write_text(first_block("configuration.md", "yaml"))
    assert config.load(tmp_path / "config.yaml").search.schedule.explore_fraction == 0.25
