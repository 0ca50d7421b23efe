import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray import workloads
from cuco_ray.cli import main, parser

MANUAL = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
FUNCTIONS = dict(re.findall(r"(?m)^\| `([a-z]+)[^`]*` \|.*\| `(\w+)` \|$", MANUAL))


def flags(command):
    _, names, output = parser.COMMANDS[command]
    return {name.partition(":")[0] for name in names.split() if name.startswith("--")} | (
        {"--out"} if output else set()
    )


def test_help_imports_nothing_heavy_and_lists_the_workloads():
    command = [sys.executable, "-X", "importtime", "-m", "cuco_ray", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"(?m)\| +(\w+)$", done.stderr))
    assert "argparse" in imported and imported.isdisjoint({"ray", "numpy", "pydantic", "rich", "yaml"})
    assert all(name in done.stdout for name in workloads.builtin_names())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rnu"], "Did you mean run?"),
        (["run", "w", "--canddates=3"], "Did you mean --candidates?"),
        (["run", "w", "--backend", "cdua"], "Did you mean 'cuda'?"),
        (["run", "w", "--ranks", "two"], "--ranks"),
        (["status", "a", "b"], "status does not take b."),
        (["transform", "w", "--comm", "lsa"], "-o/--out"),
    ],
)
def test_a_wrong_command_line(capsys, words, message):
    assert main(words) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out


def test_shape_may_be_repeated():
    assert parser.parse(["eval", "w", "f", "--shape", "a", "--shape", "b", "--sms", "8"]).shape == ["a", "b"]


@pytest.mark.parametrize("command", parser.COMMANDS)
def test_flags_match_the_manual_and_the_api(command):
    rows = re.findall(r"(?m)^\| `(--\w+)` \| ([\w, ]+) \|", MANUAL)
    assert {flag for flag, commands in rows if command in commands.split(", ")} == flags(command)
    keywords = inspect.signature(getattr(cuco_ray, FUNCTIONS[command])).parameters
    assert {
        {"--from": "source" if command == "init" else "from_run", "--define": "defines"}.get(flag, flag[2:])
        for flag in flags(command)
    } <= keywords.keys()


def test_a_bug_does_not_read_as_a_rejection(capsys, monkeypatch):
    monkeypatch.setattr(cuco_ray, "analyze", lambda file, ranks: 1 / 0, raising=False)
    assert main(["analyze", "x.cu", "--json"]) == 2
    captured = capsys.readouterr()
    assert '"status": "error"' in captured.out and "ZeroDivisionError" in captured.err
