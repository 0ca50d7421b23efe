"""Processes that share a GPU, such as two Tune trials or an `eval` beside a run, take turns on it."""

import contextlib
from collections.abc import Iterable, Iterator

import filelock

from cuco_ray.backends.cuda.trouble import Trouble


@contextlib.contextmanager
def turn_on(uuids: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for uuid in sorted(uuids):
            # Not in TMPDIR, which differs between users and jobs.
            try:
                held.enter_context(filelock.FileLock(f"/tmp/cuco-ray-{uuid}.lock", mode=0o666))
            except OSError as error:
                raise Trouble.machine(f"Cannot take a turn on the GPU: {error}") from None
        yield
