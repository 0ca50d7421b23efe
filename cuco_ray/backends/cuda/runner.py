"""The native runner as a child process. runner/main.cpp is the other end."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cuco_ray.backends import process
from cuco_ray.backends.cuda.trouble import MACHINE, Trouble, root_cause
from cuco_ray.judge.finding import Finding

MAX_HOST_BYTES = 32 << 30
MAX_LOG_BYTES = 64 << 20
_LOG_TAIL = 600
_POLL_SECONDS = 0.2


class Runner:
    def __init__(self, program: Path, environment: Mapping[str, str]) -> None:
        their_requests, requests = os.pipe()
        replies, their_replies = os.pipe()
        self._requests, self.replies = os.fdopen(requests, "w"), os.fdopen(replies, "rb")
        # What a kernel prints is kept only to explain a crash. Replies have a pipe of their own.
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            [program, str(their_requests), str(their_replies)],
            env=process.clean_environment(environment),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=(their_requests, their_replies),
            start_new_session=True,
        )
        os.close(their_requests)
        os.close(their_replies)

    def send(self, command: str, patience: float, words: Iterable[int | str]) -> None:
        """The runner reports a hang after `patience` seconds without progress."""
        self._log.truncate(0)
        quoted = (json.dumps(word, ensure_ascii=False) if isinstance(word, str) else str(int(word)) for word in words)
        with contextlib.suppress(BrokenPipeError):  # `receive` finds out why
            print(command, round(patience * 1000), *quoted, file=self._requests, flush=True)

    def receive(self) -> list[Any]:
        """One result for each of its ranks."""
        line = self.replies.readline()
        if not line:
            raise self._death()
        reply = json.loads(line)
        if "results" in reply:
            return list(reply["results"])
        printed = self._printed() if reply["cause"] in ("crash", "call failed", MACHINE) else ""
        raise Trouble(Finding(reply["cause"], reply["message"] + printed), reply["step"])

    def check_limits(self) -> None:
        if os.fstat(self._log.fileno()).st_size > MAX_LOG_BYTES:
            raise Trouble(Finding("too large", f"It printed more than {MAX_LOG_BYTES >> 20} MiB."))
        with contextlib.suppress(OSError):
            pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
            if pages * os.sysconf("SC_PAGE_SIZE") > MAX_HOST_BYTES:
                raise Trouble(Finding("too large", f"It uses more than {MAX_HOST_BYTES >> 30} GiB of host memory."))

    def close(self) -> None:
        process.kill_group(self._process)
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self.replies.close()
        self._log.close()

    def _printed(self) -> str:
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL))
        tail = self._log.read().decode(errors="replace").strip()
        return f"\nIt printed: {tail}" if tail else ""

    def _death(self) -> Trouble:
        code = self._process.wait()
        if code >= 0:
            return Trouble(Finding("crash", f"Its host code ended the process, with status {code}.{self._printed()}"))
        if -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            return Trouble.machine(f"The runner was ended from outside ({signal.strsignal(-code)}).")
        return Trouble(Finding("crash", f"Its host code crashed: {signal.strsignal(-code)}.{self._printed()}"))


def gather(runners: Sequence[Runner], seconds: float) -> list[Any]:
    """The results of all their ranks, in order. `seconds` is a backstop for a runner that cannot even report a hang."""
    waiting = {runner.replies: runner for runner in runners}
    results: dict[Runner, list[Any]] = {}
    troubles: list[Trouble] = []
    deadline = time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        for ready in select.select(list(waiting), [], [], _POLL_SECONDS)[0]:
            runner = waiting.pop(ready)
            try:
                results[runner] = runner.receive()
            except Trouble as trouble:
                troubles.append(trouble)
                deadline = min(deadline, time.monotonic() + _POLL_SECONDS)
        for runner in waiting.values():
            runner.check_limits()
    if troubles:
        raise root_cause(troubles)
    if waiting:
        raise Trouble(Finding("hang", f"It hangs: the runner gave no answer within {seconds:.0f} s."))
    return [result for runner in runners for result in results[runner]]
