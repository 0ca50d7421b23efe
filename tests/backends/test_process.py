import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from cuco_ray.backends import process
from cuco_ray.backends.sandbox import Sandbox
from cuco_ray.model.settings.sandbox import SandboxSettings

BOX = Sandbox(SandboxSettings(required=False, memory_gib=0.1))


def ends(pid):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_all_that_a_child_started_ends_on_time():
    with process.Child(["sh", "-c", "setsid sleep 600 & echo $!; wait"]) as child:
        while not child.tail(20):
            assert not child.has_ended(0.05)
        done = child.stop()
    assert (done.code, done.limit) == (None, "time")
    assert not psutil.pid_exists(int(done.output))


@pytest.mark.parametrize(
    ("script", "code", "from_outside"),
    [("exit 3", 3, False), ("kill -SEGV $$", -signal.SIGSEGV, False), ("kill -KILL $$", -signal.SIGKILL, True)],
)
def test_it_says_how_a_child_ended(script, code, from_outside):
    done = process.run(["sh", "-c", script], seconds=60)
    assert (done.code, done.from_outside) == (code, from_outside)


def test_a_killed_launcher_leaves_no_child_and_no_scratch_folder(tmp_path):
    code = (
        "from pathlib import Path; from tests.backends.test_process import BOX, process;"
        f"process.run(['sh', '-c', 'touch up; sleep 600'], seconds=600, cwd=Path({str(tmp_path / 'a')!r}), box=BOX)"
    )
    (tmp_path / "a").mkdir()
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": ":".join(sys.path)}) as parent:
        while not (tmp_path / "a/up").exists():
            assert parent.poll() is None
            time.sleep(0.05)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert children and all(ends(child.pid) for child in children)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("while :; do :; done", "cpu"),
        ("sleep 600", "idle"),
        ("yes >&2", "output"),
        ("tail /dev/zero", "memory"),
        ("for i in 1 2 3 4 5 6 7 8 9; do sleep 600 & done; while :; do :; done", "tasks"),
    ],
)
def test_limits(tmp_path, monkeypatch, script, limit):
    monkeypatch.setattr(process, "MAX_TASKS", 8)
    done = process.run(["sh", "-c", script], seconds=100, cwd=tmp_path, box=BOX, cpu_seconds=1, idle_seconds=0.5)
    assert (done.code, done.limit) == (None, limit)
    assert done.problem


def test_a_child_that_the_machine_holds_up_is_neither_idle_nor_over_its_time(tmp_path):
    with process.Child(["sleep", "600"], cwd=tmp_path, box=BOX, cpu_seconds=0.5, idle_seconds=1.5) as child:
        while not (found := [one for one in psutil.Process().children(recursive=True) if one.name() == "sleep"]):
            assert not child.has_ended(0.01)
        found[0].suspend()
        assert not child.has_ended(2.5)


def test_a_limit_on_file_sizes_is_the_machines_doing(tmp_path):
    done = process.run(["sh", "-c", "ulimit -f 1; exec head -c 9999 /dev/zero >big"], seconds=60, cwd=tmp_path, box=BOX)
    assert done.from_outside
