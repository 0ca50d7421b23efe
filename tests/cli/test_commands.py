"""Each command, in a process of its own, on the simulator."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cuco_ray import api
from cuco_ray.errors import InputError

ROOT = Path(__file__).parents[2]
WORKLOAD = ROOT / "examples" / "scale_allgather"
GALLERY = ROOT / "tests" / "gallery"
VERDICT_KEYS = {"status", "stage", "message", "speedup", "ci", "baseline_us", "candidate_us", "timing", "topology"}
SIM = ("--backend", "sim", "--config", Path(__file__).with_name("brief.yaml"))


def test_eval_prints_one_object_whatever_the_reference_prints(cli, tmp_path):
    noisy = Path(shutil.copytree(WORKLOAD, tmp_path / "a noisy step"))
    with (noisy / "reference.py").open("a") as reference:
        reference.write("import os\nprint('from Python')\nos.write(1, b'from C')\n")
    done = cli("eval", noisy, GALLERY / "accept" / "lsa_push.cu", *SIM, "--json")
    assert (done.returncode, done.json["status"], done.json["timing"]) == (0, "ok", "modelled")
    assert done.json.keys() >= VERDICT_KEYS
    assert "from Python" in done.stderr and "from C" in done.stderr


def test_eval_in_words_on_a_terminal_that_knows_only_ascii(cli):
    done = cli("eval", WORKLOAD, WORKLOAD / "baseline.cu", *SIM, "--ranks", 4, PYTHONIOENCODING="ascii")
    assert done.returncode == 0
    assert "accepted" in done.stdout and "modelled by the CPU simulator, not measured" in done.stdout


def test_a_rejection_exits_with_1_and_sends_no_escape_sequence(cli, tmp_path):
    (tmp_path / "bad.cu").write_text('#include "/\x1b[2J"\n')
    done = cli("eval", WORKLOAD, tmp_path / "bad.cu", *SIM)
    assert done.returncode == 1
    assert "rejected at contract" in done.stdout and "[2J" in done.stdout and "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "gemm_algather", "x.cu"], "Did you mean 'gemm_allgather'?"),
        (["eval", WORKLOAD, "missing.cu"], "missing.cu: no such file"),
        (["eval", WORKLOAD, "x.cu", "--shape", "od"], "Did you mean 'odd'?"),
        (["eval", WORKLOAD], "FILE"),
        (["run", WORKLOAD, "--candidates", "0"], "search.candidates"),
        (["run", WORKLOAD, "--config", "none.yaml"], "none.yaml: no such file"),
        (["status", "."], "not the folder of a run"),
        (["export", "."], "not the folder of a run"),
        (["export", ".", "--ranks", "4"], "--ranks is for `export WORKLOAD FILE`"),
    ],
)
def test_what_cannot_be_done_is_one_object_and_exits_with_2(cli, tmp_path, words, message):
    done = cli(*words, "--json", cwd=tmp_path)
    assert (done.returncode, done.json["status"]) == (2, "error")
    assert message in done.json["message"] and message in done.stderr
    assert words[0] != "eval" or done.json.keys() == VERDICT_KEYS
    assert not list(tmp_path.iterdir())


def test_export_of_a_file_needs_it_to_pass(cli, tmp_path):
    (tmp_path / "bad.cu").write_text("int main() {}")
    done = cli("export", WORKLOAD, "bad.cu", *SIM, cwd=tmp_path)
    assert done.returncode == 1 and "was not exported: rejected" in done.stdout
    done = cli("export", WORKLOAD, GALLERY / "accept" / "lsa_push.cu", "--name", "mine", *SIM, cwd=tmp_path)
    assert done.stdout.endswith("pip install ./mine\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.cu", "mine"]


def test_analyze(cli):
    calls = cli("analyze", WORKLOAD / "baseline.cu", "--json").json["calls"]
    assert [(call["op"], call["line"]) for call in calls] == [("ncclAllGather", 15)]


def test_transform_writes_a_kernel_without_host_calls(cli, tmp_path):
    done = cli("transform", WORKLOAD, "--comm", "LSA", "-o", "lowered.cu", *SIM, "--json", cwd=tmp_path)
    assert (done.returncode, done.json["status"], done.json["out"]) == (0, "ok", "lowered.cu")
    assert api.analyze(tmp_path / "lowered.cu").calls == ()

    with pytest.raises(InputError, match="3 ranks"):  # a later check: our own file may be replaced
        api.transform(WORKLOAD, comm="lsa", out=tmp_path / "lowered.cu", ranks=3)
    with (tmp_path / "lowered.cu").open("a") as kernel:
        kernel.write("// my own edit\n")
    with pytest.raises(InputError, match="not as cuco-ray wrote it"):
        api.transform(WORKLOAD, comm="lsa", out=tmp_path / "lowered.cu")


@pytest.mark.nvcc
def test_build_gives_registers_or_errors_without_a_gpu(cli, tmp_path):
    done = cli("build", WORKLOAD, GALLERY / "accept" / "lsa_push.cu", "--arch", "SM_90a")
    assert done.returncode == 0 and "builds for sm_90a" in done.stdout and "registers" in done.stdout
    (tmp_path / "bad.cu").write_text("\n#error not yet\n")
    done = cli("build", WORKLOAD, tmp_path / "bad.cu", "--json")
    assert (done.returncode, done.json["status"]) == (1, "rejected") and "not yet" in done.json["message"]
    with pytest.raises(InputError, match="such as sm_80"):
        api.build(WORKLOAD, tmp_path / "bad.cu", arch="hopper")


def test_a_full_stdout_does_not_read_as_a_rejection():
    command = [sys.executable, "-m", "cuco_ray", "analyze", WORKLOAD / "baseline.cu"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    assert done.returncode == 2
    assert done.stderr == "cuco-ray: cannot write the result to stdout: No space left on device.\n"


def on_a_terminal(*words):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "cuco_ray", *map(str, words)]
    screen = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PTH123
            while True:  # a closed terminal reads as an error
                screen += terminal.read(65536)
    return process.returncode, screen.decode()


@pytest.mark.ray
def test_a_run_from_start_to_export(cli, tmp_path):
    out = tmp_path / "my run"
    done = cli("run", WORKLOAD, *SIM, "--candidates", 5, "--islands", 1, "--seed", 3, "--out", out, "--json")
    assert done.returncode == 0
    assert done.json == json.loads((out / "summary.json").read_text())
    assert re.search(r"^\[(\d+ min )?\d+ s\] done, 5 of 5 candidates \| best: ", done.stderr, re.MULTILINE)
    assert "\x1b" not in done.stderr

    code, screen = on_a_terminal("resume", out, "--candidates", 7)
    assert code == 0
    for shown in ("\x1b[", "verdicts", "of 7 candidates", "best.cu", "For measured figures"):
        assert shown in screen

    assert "done, 7 of 7 candidates" in cli("status", out).stdout
    assert cli("report", out, "-o", tmp_path, "--json").json == {"out": str(tmp_path / "report.html")}
    assert (Path(cli("export", out, "--json").json["out"]) / "CMakeLists.txt").is_file()
