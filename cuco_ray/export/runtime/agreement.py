"""Makes sure that all ranks make the same calls, through the process group's store.

A call of a new kind is a meeting: every rank says what it was asked, and waits for the others. A repeated call cannot
afford that, so it is only noted, and a thread compares the ranks' notes.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
import zlib
from collections import deque
from typing import Any, NamedTuple

import torch.distributed as dist

_TICK_SECONDS = 0.5
_GRACE_SECONDS = 5
_HISTORY = 1 << 16  # notes that a rank may be ahead of another, and still compare them
_MEETING = "a call of a new kind"
_CURE = "Every rank must make the same calls, in the same order, with the same sizes and dtypes."


class DisagreementError(RuntimeError):
    """The ranks did not all make the same call."""


class _Note(NamedTuple):
    call: int  # the first of a row of equal calls
    digest: int  # of this note and all before it
    statement: str


class Agreement:
    def __init__(self, name: str, store: dist.Store, rank: int, ranks: int) -> None:
        self._name, self._rank, self._ranks = name, rank, ranks
        # A store may outlive its process group, and serve the next.
        prefix = f"{name}/{store.add(f'{name}/lives/{rank}', 1)}"
        self._store = dist.PrefixStore(prefix, store)
        self._calls = self._compared = self._exchanges = 0
        self._statement = ""
        self._notes = deque([_Note(-1, 0, "")], maxlen=_HISTORY)
        self._error = ""
        self._stopped = threading.Event()
        # A connection of its own, since a rank that waits for its peers may hold the group's.
        watched = dist.PrefixStore(prefix, store.clone())
        self._thread = threading.Thread(target=self._watch, args=(watched,), name=f"{name} agreement", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def note(self, statement: str) -> None:
        if statement != self._statement or self._error:
            self._raise_if_failed()
            digest = zlib.crc32(f"{self._calls} {statement}".encode(), self._notes[-1].digest)
            self._notes.append(_Note(self._calls, digest, statement))
            self._statement = statement
        self._calls += 1

    def meet(self, statement: str, value: Any, seconds: float) -> list[Any]:
        """Every rank's `value`. Raises on all ranks, with nothing begun, unless they make the same statement."""
        self.note(_MEETING)
        past = [self._calls, self._notes[-1].digest]
        pasts, statements, values = zip(*self.exchange([past, statement, value], seconds), strict=True)
        if any(other != past for other in pasts):
            self._error = f"{self._name}: the ranks' earlier calls differ. {_CURE}"
            self._raise_if_failed()
        self._compared = self._calls
        for rank, other in enumerate(statements):
            if other != statements[0]:
                raise DisagreementError(self._quarrel((0, statements[0]), (rank, other)))
        return list(values)

    def exchange(self, value: Any, seconds: float) -> list[Any]:
        """Every rank's `value`, for use after a meeting."""
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self._ranks)]
        self._store.set(keys[self._rank], json.dumps(value))
        start = time.monotonic()
        while not self._store.check(keys):
            self._raise_if_failed()
            if (waited := time.monotonic() - start) > seconds:
                absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                self._error = f"{self._name}: ranks {absent} did not make this call within {seconds:g} s. {_CURE}"
                self._raise_if_failed()
            time.sleep(min(waited / 8, 0.01))
        values = [json.loads(text) for text in self._store.multi_get(keys)]
        self._store.delete_key(f"{self._exchanges - 1}/{self._rank}")  # all have read it, or they would not be here
        return values

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_GRACE_SECONDS)

    def _raise_if_failed(self) -> None:
        if self._error:
            self._stopped.set()
            raise DisagreementError(self._error)

    def _quarrel(self, *sides: tuple[int, str]) -> str:
        told = "; ".join(f"rank {rank} made {statement}" for rank, statement in sorted(sides))
        return f"{self._name}: the ranks disagree: {told}. {_CURE}"

    def _watch(self, store: dist.Store) -> None:
        with contextlib.suppress(dist.DistError):  # the rank that holds the store has left
            while not self._error and not self._stopped.wait(_TICK_SECONDS):
                if self._calls != self._compared:
                    self._compare(store)
        # A rank that waits in a collective cannot be reached by an exception, so it ends as by NCCL's own watchdog.
        if self._error and not self._stopped.wait(_GRACE_SECONDS):
            print(
                f"{self._error} Rank {self._rank} ends, since it may be waiting for ever.", file=sys.stderr, flush=True
            )
            os._exit(1)

    def _compare(self, store: dist.Store) -> None:
        """Of two ranks, the one that is ahead compares."""
        calls, notes = self._calls, self._notes.copy()

        def note_before(call: int) -> _Note | None:
            return next((note for note in reversed(notes) if note.call < call), None)

        keys = [f"state/{rank}" for rank in range(self._ranks)]
        store.set(keys[self._rank], json.dumps([calls, note_before(calls)]))
        present = range(self._ranks) if store.check(keys) else [r for r, key in enumerate(keys) if store.check([key])]
        states = dict(zip(present, map(json.loads, store.multi_get([keys[rank] for rank in present])), strict=True))
        for rank, (count, (_, digest, statement)) in states.items():
            own = note_before(count) if count <= calls else None
            if own and own.digest != digest:
                if own.statement == statement:
                    store.set("error", f"{self._name}: the calls of ranks {self._rank} and {rank} differ. {_CURE}")
                else:
                    store.set("error", self._quarrel((self._rank, own.statement), (rank, statement)))
        if store.check(["error"]):
            self._error = store.get("error").decode()
        elif [count for count, _ in states.values()] == [calls] * self._ranks:
            self._compared = calls
