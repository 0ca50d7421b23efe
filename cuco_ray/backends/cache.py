"""A content-addressed cache of compiled files, shared by all processes of a user on one node."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import filelock

from cuco_ray.errors import SetupError

DEFAULT_GIB = 4

_CONTENTS = "contents.json"  # of an entry. Its time is that of the entry's last use
_IN_USE_SECONDS = 600
_PRUNE_EVERY_SECONDS = 60
_CHECKED_BYTES = 1 << 18  # at the start of each file


class Unwritable(SetupError):
    pass


def unwritable(reason: object) -> Unwritable:
    return Unwritable(
        f"Cannot write to the compile cache in {root()}: {reason}. "
        "Make room on that disk, or set CUCO_RAY_CACHE to another folder."
    )


def root() -> Path:
    if chosen := os.environ.get("CUCO_RAY_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cuco-ray"


def digest(parts: Iterable[str | bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode(errors="replace")).digest())
    return total.hexdigest()[:32]


@cache
def folder_digest(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return digest(part for path in files for part in (str(path.relative_to(folder)), path.read_bytes()))


def entry(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, made afresh if it is missing or damaged. If `fill` raises, nothing is kept.

    Ask again for each use: that heals it, and keeps it from being pruned. Raises Unwritable.
    """
    folder = root() / kind / key
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{key}.draft-") as draft:
                    fill(Path(draft))
                    Path(draft, _CONTENTS).write_text(json.dumps(_contents(Path(draft))))
                    shutil.rmtree(folder, ignore_errors=True)
                    Path(draft).rename(folder)
        _prune()
    except OSError as error:
        raise unwritable(error.strerror or error) from None
    return folder


def _contents(folder: Path) -> dict[str, list[int]]:
    found = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.name != _CONTENTS:
            with path.open("rb") as file:
                found[str(path.relative_to(folder))] = [path.stat().st_size, zlib.crc32(file.read(_CHECKED_BYTES))]
    return found


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        os.utime(folder / _CONTENTS)
    try:
        return bool(json.loads((folder / _CONTENTS).read_text()).items() <= _contents(folder).items())
    except (OSError, ValueError):
        return False


def _prune() -> None:
    """Remove the entries that were used longest ago, down to the limit, and what killed processes have left."""
    stamp, now = root() / "pruned", time.time()
    if stamp.exists() and now - stamp.stat().st_mtime < _PRUNE_EVERY_SECONDS:
        return
    stamp.touch()
    try:
        room = float(limit := os.environ.get("CUCO_RAY_CACHE_GIB", DEFAULT_GIB)) * 2**30
    except ValueError:
        raise SetupError(f"CUCO_RAY_CACHE_GIB is {limit!r}. Give a number of GiB.") from None
    entries = []
    # Other processes' folders come and go here, and Path.glob raises if one goes while it is listed.
    for folder in map(Path, glob.glob(f"{glob.escape(str(root()))}/*/*/")):  # noqa: PTH207
        with contextlib.suppress(OSError, ValueError):  # another process prunes too
            if (listing := folder / _CONTENTS).exists():
                size = sum(size for size, _ in json.loads(listing.read_text()).values())
                entries.append((listing.stat().st_mtime, size, folder))
            elif re.fullmatch(r"[0-9a-f]{32}(\.draft-\w+)?", folder.name):
                with filelock.FileLock(folder.with_suffix(".lock"), timeout=0):  # nobody is filling it
                    if not listing.exists():
                        shutil.rmtree(folder)
    for used, size, folder in sorted(entries, reverse=True):
        room -= size
        if room < 0 and now - used > _IN_USE_SECONDS and re.fullmatch(r"[0-9a-f]{32}", folder.name):
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink(missing_ok=True)
