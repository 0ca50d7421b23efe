"""Writing files whole and for their owner alone, and telling ours from those that someone has edited."""

import contextlib
import errno
import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cuco_ray.errors import SetupError

PRIVATE = 0o600

_STAMP = b"\n<!-- cuco-ray replaces this page only while the rest of it has the SHA-256 "


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def stamped(page: bytes) -> bytes:
    """An HTML page that shows, wherever it is moved, whether it is still as we wrote it."""
    return page + _STAMP + f"{digest(page)} -->\n".encode()


def is_stamped(data: bytes) -> bool:
    return data == stamped(data.rpartition(_STAMP)[0])


def replace(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, and a full disk leaves the old one."""
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.draft-")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those that a kill has left."""
    for draft in path.parent.glob(f".{path.name}.draft-*"):
        draft.unlink(missing_ok=True)


def keep(path: Path, data: bytes) -> Path:
    """Save what `path` holds beside it, under a name that nothing else will get."""
    aside = path.with_stem(f"{path.stem}.kept-{digest(data)[:8]}")
    replace(aside, data)
    return aside


def trouble(error: OSError) -> str:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"the disk is full ({error.strerror})" if full else error.strerror or str(error)


@contextlib.contextmanager
def writing(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        why = trouble(error) if isinstance(error, OSError) else error
        raise SetupError(f"Cannot write to {folder}: {why}. Check its free space, quota and permissions.") from None
