"""One node's runner processes. runner/main.cpp is the other end."""

import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Mapping, Sequence
from ctypes import Structure
from pathlib import Path
from typing import Any

from cuco_ray.backends import process
from cuco_ray.backends.cuda import messages
from cuco_ray.backends.cuda.trouble import MACHINE, Trouble, root_cause
from cuco_ray.backends.sandbox import Sandbox
from cuco_ray.judge.finding import Finding

_LOG_TAIL = 600
_POLL_SECONDS = 0.2


class Runner:
    def __init__(self, program: Path, scratch: Path, environment: Mapping[str, str], box: Sandbox) -> None:
        their_requests, requests = os.pipe()
        replies, their_replies = os.pipe()
        self._requests, self.replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        # What a kernel prints is kept only to explain a crash. Replies have a pipe of their own.
        pipes = (their_requests, their_replies)
        try:
            command: list[str | Path] = [program, *map(str, pipes)]
            self._child = process.Child(command, cwd=scratch, env=environment, box=box, pass_fds=pipes)
        finally:
            os.close(their_requests)
            os.close(their_replies)

    def send(self, request: Structure, patience: float) -> None:
        self._child.forget_output()
        with contextlib.suppress(BrokenPipeError):  # `receive` finds out why
            self._requests.write(messages.pack(request, patience))
            self._requests.flush()

    def receive(self) -> list[Any]:
        """One result for each of its ranks."""
        line = self.replies.readline()
        if not line.endswith(b"\n"):
            raise self._death()
        reply = json.loads(line)
        if "results" in reply:
            return list(reply["results"])
        printed = self._printed() if reply["cause"] in ("crash", "call failed", MACHINE) else ""
        raise Trouble(Finding(reply["cause"], reply["message"] + printed, reply["step"]), starved=reply["starved"])

    def close(self) -> None:
        self._child.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self.replies.close()

    def _printed(self) -> str:
        tail = self._child.tail(_LOG_TAIL).strip()
        return f"\nIt printed: {tail}" if tail else ""

    def _death(self) -> Trouble:
        self._child.has_ended(within=30)  # a process takes a while to let go of a GPU
        ended = self._child.stop()
        if ended.from_outside or ended.limit == "time":
            return Trouble.machine(f"The runner {ended.problem}.")
        if ended.code is None:
            return Trouble(Finding("too large", f"It {ended.problem}."))
        how = f"crashed: {signal.strsignal(-ended.code)}" if ended.code < 0 else "ended the process"
        status = "" if ended.code < 0 else f", with status {ended.code}"
        return Trouble(Finding("crash", f"Its host code {how}{status}.{self._printed()}"))


def gather(runners: Sequence[Runner], seconds: float) -> list[Any]:
    """The results of all their ranks, in order. `seconds` is a backstop for a runner that cannot even report a hang."""
    waiting = {runner.replies: runner for runner in runners}
    results: dict[Runner, list[Any]] = {}
    troubles: list[Trouble] = []
    deadline = time.monotonic() + seconds
    while waiting and (left := deadline - time.monotonic()) > 0:
        for ready in select.select(list(waiting), [], [], left)[0]:
            runner = waiting.pop(ready)
            try:
                results[runner] = runner.receive()
            except Trouble as trouble:
                troubles.append(trouble)
                deadline = min(deadline, time.monotonic() + _POLL_SECONDS)
    if troubles:
        raise root_cause(troubles)
    if waiting:
        raise Trouble(Finding("hang", f"It hangs: the runner gave no answer within {seconds:.0f} s."), starved=True)
    return [result for runner in runners for result in results[runner]]
