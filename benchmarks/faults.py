"""Injects seeded faults into real runs on the simulator, and checks that they cost nothing.

    python -m benchmarks.faults --runs 10 --faults 20 --seed 0

The replies are scripted, so each kernel's right verdict is known. The full disk is a small tmpfs, which needs
user namespaces. Only this program's own descendants are ever signalled.
"""

import argparse
import contextlib
import ctypes
import errno
import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from cuco_ray.backends import cache
from cuco_ray.errors import InputError
from cuco_ray.store import folder
from tests import llm_server

ROOT = Path(__file__).parents[1]
WORKLOAD = ROOT / "tests/actors/workload"
REPLY_SECONDS = 4  # after which a stalled request is given up
CONFIG = {
    "search": {"fast_path": False, "tuning_trials": 0, "islands": 1, "repairs": 0},
    "llm": {"declare": "inline", "reply_seconds": REPLY_SECONDS},
    "cluster": {"in_flight": 3},
    "judge": {"long_run_steps": 16, "finalists": 1},
}

# The start of each victim's program name.
PROCESSES = {
    "island": "ray::IslandActor",
    "evaluator": "ray::EvaluatorActor",
    "builder": "ray::builder",
    "compiler": "cc1plus",
    "runner": "simulator",
}
TO_DRIVER = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM}
TO_GROUP = {"Ctrl-C": signal.SIGINT, "hang-up": signal.SIGHUP}  # as from a terminal
STOPS = (*TO_DRIVER, *TO_GROUP, "raylet")
WEIGHTS = {"island": 6, "evaluator": 6, "builder": 8, "compiler": 10, "runner": 10, "stalled server": 4, "full disk": 2}
WEIGHTS |= dict.fromkeys(STOPS, 1) | {"SIGKILL": 2}

_PR_SET_CHILD_SUBREAPER = 36
_IN_FLIGHT_SECONDS = 2  # from the server's answer to the journal, on a busy machine


def wait_for(what: str, condition: Callable[[], Any], seconds: float = 200) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return value


def descendants(name: str = "") -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            if process.status() != psutil.STATUS_ZOMBIE and Path(process.cmdline()[0]).name.startswith(name):
                found.append(process)
    return found


class Model:
    """Each reply is the seed with a serial number. Every fifth does not compile, and every fifth has a wrong sum."""

    def __init__(self) -> None:
        self.stall = threading.Event()
        self.paid: dict[int, tuple[float, float]] = {}  # by serial number: when it was asked for, and answered
        self._serials = itertools.count()
        self._seed = (WORKLOAD / "seeds/push.cu").read_text()

    def __call__(self, request: Any) -> Any:
        if self.stall.is_set():
            self.stall.clear()
            time.sleep(REPLY_SECONDS + 1)
            return llm_server.error(503, "too late")
        serial, asked = next(self._serials), time.monotonic()
        block = re.findall(r"(?s)// EVOLVE-BLOCK-START.*END\n", self._seed)[0]
        unseen = f"constexpr long uncached = {time.time_ns()};"  # or there would be no compiler to kill
        block = block.replace("__global__", f"constexpr int serial = {serial};\n{unseen}\n__global__")
        dawdle = "for (volatile int i = 0; i < 5'000'000;) i = i + 1;"  # or a runner ends before it is found
        block = block.replace("needs.lsaBarrierCount", f"{dawdle}\n    needs.lsaBarrierCount")
        block = block.replace("x[i] + 1", {3: "x[i] + undeclared", 4: "x[i] + 2"}.get(serial % 5, "x[i] + 1"))
        self.paid[serial] = (asked, time.monotonic())
        return f"```json\n{json.dumps(llm_server.DECLARATION)}\n```\n```cuda\n{block}```\n"


def serial_of(text: str) -> int | None:
    return int(found[1]) if (found := re.search(r"int serial = (\d+)", text)) else None


class Ordeal:
    """One run, through all its faults and resumes."""

    def __init__(self, work: Path, disk: Path, generator: random.Random) -> None:
        self.work, self.disk, self.random = work, disk, generator
        self.out, self.temp, self.log = disk / "run", disk / ("as long as Slurm's " * 4), work / "output.txt"
        self.temp.mkdir()
        (work / "fractions.py").write_text("raise ImportError('not the standard one')")
        (work / "settings.yaml").write_text(json.dumps(CONFIG))
        self.model = Model()
        self.verdicts: dict[int, str] = {}
        self.replies: set[str] = set()
        self.outages: list[tuple[float, float]] = []  # when no driver could record a reply
        self.ray_folders: set[Path] = set()
        self.linger = 0.0  # the longest that a process outlived its driver

    def start(self, *arguments: object) -> None:
        self.driver = subprocess.Popen(
            [sys.executable, "-m", "cuco_ray", *map(str, arguments)],
            cwd=self.work,
            env=os.environ | {"TMPDIR": str(self.temp), "PYTHONPATH": str(ROOT)},
            stdout=(log := os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)),
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: [signal.signal(sign, signal.SIG_DFL) for sign in TO_GROUP.values()],  # nohup, or &
        )
        os.close(log)

    def audit(self) -> int:
        """Check that each verdict is right, and that none has gone or changed. Returns their number."""
        try:
            with folder.read(self.out) as run:
                trials = [trial for trial in run.trials() if not trial.verdict.retry]
                replies = {exchange.reply for exchange in run.exchanges()}
        except InputError:
            assert not self.verdicts
            return 0
        for trial in trials:
            serial = serial_of(trial.candidate.source) or 0
            right = {3: ("rejected", "compile error"), 4: ("rejected", "wrong values")}.get(serial % 5, ("ok", ""))
            for verdict in filter(None, (trial.verdict, trial.final)):
                assert (verdict.status, verdict.cause) == right, f"candidate {trial.candidate.id} has {verdict!r}"
        verdicts = {trial.candidate.id: trial.verdict.model_dump_json() for trial in trials}
        assert self.verdicts.items() <= verdicts.items(), "a verdict was lost or changed"
        assert self.replies <= replies, "a reply was lost or changed"
        self.verdicts, self.replies = verdicts, replies
        return len(verdicts)

    def while_running(self, what: str, condition: Callable[[], Any]) -> Any:
        def holds() -> Any:
            assert self.driver.poll() is None, "the driver has stopped"
            return condition()

        return wait_for(what, holds)

    def see_a_verdict(self) -> None:
        known = max(self.audit(), 2)  # the baseline and the seed
        self.while_running("a verdict", lambda: time.sleep(0.3) or self.audit() > known)

    def see_loopback_only(self) -> None:
        hosts = set()
        for process in descendants():
            with contextlib.suppress(psutil.Error):
                hosts |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
        assert "127.0.0.1" in hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, hosts

    def see_nothing_left(self) -> None:
        self.driver.wait(200)
        ended = time.monotonic()
        wait_for("every process to end", lambda: not descendants(), 20)
        self.linger = max(self.linger, time.monotonic() - ended)
        drafts = [*self.out.glob(".*draft*"), *self.disk.glob("cache/*draft-*")]
        left = [*self.temp.iterdir(), *drafts, *filter(Path.exists, self.ray_folders)]
        assert not left, f"temporary files are left: {left}"

    def inject(self, fault: str) -> None:
        time.sleep(self.random.uniform(0, 0.5))
        for raylet in descendants("raylet"):
            self.ray_folders |= {Path(word[11:]) for word in raylet.cmdline() if word.startswith("--temp_dir=")}
        began = time.monotonic()
        if fault in PROCESSES:
            self.while_running(fault, lambda: self.kill_one(PROCESSES[fault]))
        elif fault == "stalled server":
            self.model.stall.set()
            self.while_running("a request", lambda: not self.model.stall.is_set())
        elif fault == "full disk":
            self.fill_disk()
        else:
            self.stop(fault)
        if fault in (*STOPS, "full disk"):
            self.outages.append((began, time.monotonic()))
        if self.driver.poll() is not None:
            self.see_nothing_left()
            self.start("resume", self.out)
        self.see_a_verdict()

    def kill_one(self, name: str) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            self.random.choice(descendants(name)).kill()
            return True
        return False

    def fill_disk(self) -> None:
        """Under the run's folder, its temporary files and its builds, until the run stops."""
        ballast, said = self.disk / "ballast", self.log.stat().st_size
        with ballast.open("wb", buffering=0) as file:
            while self.driver.poll() is None:
                try:
                    file.write(bytes(1 << 20))
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    time.sleep(0.01)
        ballast.unlink()
        assert self.driver.returncode == 2
        assert re.search(rb"disk is full|No space left|disk I/O", self.log.read_bytes()[said:]), (
            "the cause is not named"
        )

    def stop(self, fault: str) -> None:
        (self.out / "summary.json").unlink(missing_ok=True)
        if fault == "raylet":
            self.kill_one("raylet")
        elif fault in TO_GROUP:
            os.killpg(self.driver.pid, TO_GROUP[fault])
        else:
            self.driver.send_signal(TO_DRIVER[fault])
        assert self.driver.wait(200) == {"raylet": 2, "SIGKILL": -9}.get(fault, 130), self.driver.returncode
        assert fault == "SIGKILL" or (self.out / "summary.json").exists(), "the run's files were not written"

    def run(self, faults: list[str]) -> Counter[str]:
        with llm_server.LlmServer(self.model) as server:
            flags = ["--out", self.out, "--config", "settings.yaml", "--llm", server.url, "--candidates", 100_000]
            self.start("run", WORKLOAD, "--backend", "sim", *flags)
            self.see_a_verdict()
            self.see_loopback_only()
            for fault in faults[:-1]:
                print(f"  {fault}", flush=True)
                self.inject(fault)
            began = time.monotonic()
            self.stop(faults[-1])
            self.outages.append((began, time.monotonic()))
            self.see_nothing_left()
            with folder.read(self.out) as run:
                total = max(plan.id for plan in run.plans()) + 1
            self.start("resume", self.out, "--candidates", total)
            self.see_nothing_left()
        assert self.driver.returncode == 0
        self.audit()
        assert sorted(self.verdicts) == list(range(total)), "a candidate has no verdict"
        assert "Traceback" not in self.log.read_text()

        recorded = set(map(serial_of, self.replies))
        lost = [times for serial, times in self.model.paid.items() if serial not in recorded]
        for asked, answered in lost:
            in_flight = any(asked <= end and start <= answered + _IN_FLIGHT_SECONDS for start, end in self.outages)
            assert in_flight, "a reply was paid for twice"
        return Counter({"verdicts": total, "replies": len(self.model.paid), "replies lost in flight": len(lost)})


@contextlib.contextmanager
def small_disk(disk: Path) -> Any:
    """Mounted in our own namespace, also over the cache's folder of candidates."""
    builds = cache.root() / "sim"
    builds.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", disk], check=True)
    (disk / "cache").mkdir()
    subprocess.run(["mount", "--bind", disk / "cache", builds], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", builds, disk], check=True)


def one_run(faults: list[str], generator: random.Random) -> tuple[Counter[str], float]:
    with tempfile.TemporaryDirectory(prefix="faults-") as name, contextlib.ExitStack() as stack:
        (disk := Path(name, "disk")).mkdir()
        if "full disk" in faults:
            stack.enter_context(small_disk(disk))
        ordeal = Ordeal(Path(name), disk, generator)
        try:
            return ordeal.run(faults), ordeal.linger
        except BaseException:
            print(ordeal.log.read_text()[-5000:], file=sys.stderr)
            for process in descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for path in ordeal.ray_folders:
                shutil.rmtree(path, ignore_errors=True)
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--faults", type=int, default=20, help="in each run; the last one stops its driver")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each further run takes the next")
    parser.add_argument("--only", nargs="+", choices=WEIGHTS, help="these faults, in this order")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "full disk" in (options.only or WEIGHTS) and not options.unshared:
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", *sys.orig_argv, "--unshared"])
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants

    injected, totals, linger = Counter[str](), Counter[str](), 0.0
    for seed in range(options.seed, options.seed + options.runs):
        generator = random.Random(seed)
        drawn = generator.choices(list(WEIGHTS), list(WEIGHTS.values()), k=options.faults - 1)
        faults = options.only or [*drawn, generator.choice(STOPS)]
        print(f"seed {seed}", flush=True)
        counts, seconds = one_run(faults, generator)
        injected, totals, linger = injected + Counter(faults), totals + counts, max(linger, seconds)
    print(f"{injected.total()} faults: {dict(injected)}\n{dict(totals)}")
    print(f"No verdict lost or wrong, and no file left. The last process ended {linger:.1f} s after its driver.")


if __name__ == "__main__":
    main()
