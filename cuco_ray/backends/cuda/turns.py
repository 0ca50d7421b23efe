"""Processes that share a GPU, such as two Tune trials or an `eval` beside a run, take turns on it."""

import contextlib
from collections.abc import Iterable, Iterator

import filelock

from cuco_ray.backends.cuda.trouble import Trouble


@contextlib.contextmanager
def turn_on(uuids: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        for uuid in sorted(uuids):
            try:
                # Whoever is next holds the first lock, so that the last user cannot go again at once.
                with _lock(f"{uuid}.next"):
                    held.enter_context(_lock(uuid))
            except OSError as error:
                raise Trouble.machine(f"Cannot take a turn on the GPU: {error}") from None
        yield


def _lock(name: str) -> filelock.BaseFileLock:
    return filelock.FileLock(f"/tmp/cuco-ray-{name}.lock", mode=0o666)  # TMPDIR differs between users and jobs
