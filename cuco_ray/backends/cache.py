"""A content-addressed cache of compiled files, shared by all processes of a user on one node."""

import fcntl
import hashlib
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

INCLUDE = Path(__file__).parents[1] / "include"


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


def included(source: str, headers: Mapping[str, str]) -> dict[str, str]:
    """Each of our headers, and of the workload's `headers`, that `source` may include at any depth, by its name.

    A header that is missed would leave a stale build in the cache, so an include counts even in a comment.
    """
    found: dict[str, str] = {}
    texts = [source]
    for text in texts:
        for name in map(posixpath.normpath, re.findall(r'#\s*include\s*[<"]([^>"\n]+)', text)):
            if name not in found and (name in headers or name in _own_headers()):
                found[name] = headers[name] if name in headers else _own_headers()[name].read_text()
                texts.append(found[name])
    return found


@cache
def _own_headers() -> dict[str, Path]:
    return {f"cuco_ray/{path.name}": path for path in (INCLUDE / "cuco_ray").iterdir()}


def entry(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`. The first caller fills it while the others wait; if `fill` raises, nothing is kept."""
    folder = root() / kind / key
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock_path = folder.with_suffix(".lock")
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="draft-"))
            try:
                fill(draft)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        lock_path.unlink(missing_ok=True)
    return folder
