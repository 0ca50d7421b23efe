"""A run's folder, local or at a URI: one writer at a time, and nothing overwritten."""

import contextlib
import fcntl
import json
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import filelock
from pydantic import ValidationError

from cuco_ray.backends.process import on_exit
from cuco_ray.errors import InputError, SetupError
from cuco_ray.model.places import is_uri
from cuco_ray.model.result import Recheck
from cuco_ray.store import files
from cuco_ray.store.files import writing
from cuco_ray.store.journal import Journal
from cuco_ray.store.reader import FILE, VERSION, Reader, connect

if TYPE_CHECKING:
    from cuco_ray.store.mirror import Mirror

REPORT = "report.html"
_FILES = ("best.cu", "summary.json", "candidates.parquet", REPORT)
OUTPUTS = (*_FILES, "tensorboard")
_LOCK = ".lock"
_EXPENDABLE = ".uploads-work"

Mode = Literal["new", "resume"]


def _mirror(out: str | Path) -> "Mirror | None":
    if not is_uri(str(out)):
        path = Path(out).expanduser().absolute()
        uploaded = any(path.glob("journal/*.json.gz")) or (path / "journal/writer.json").exists()
        if not uploaded or (path / FILE).exists():
            return None
        out = path.as_uri()  # it was written to file://, or downloaded from a store
    from cuco_ray.store.mirror import Mirror  # pyarrow takes a while to import

    return Mirror(str(out).rstrip("/"))


@contextlib.contextmanager
def read(out: str | Path) -> Iterator[Reader]:
    """A snapshot of the run at a path or URI."""
    with _naming_damage(out):
        if mirror := _mirror(out):
            with tempfile.TemporaryDirectory(prefix="cuco-ray-") as local, mirror.restore(Path(local)) as run:
                yield run
        else:
            with Reader.open(Path(out).expanduser()) as snapshot:
                yield snapshot


@contextlib.contextmanager
def _naming_damage(out: str | Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, ValidationError, json.JSONDecodeError) as error:
        raise InputError(f"The journal in {out} is damaged. Restore it from a copy. {error}") from None


@contextlib.contextmanager
def _repeating(work: Callable[[], None], seconds: Callable[[], float]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds()):
            work()

    thread = threading.Thread(target=repeat, name="cuco-ray upload", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def has_run(out: str | Path) -> bool:
    mirror = _mirror(out)
    return mirror.has_run() if mirror else (Path(out).expanduser() / FILE).exists()


def refuse_second_run(out: str | Path) -> None:
    if has_run(out):
        raise InputError(f"{out} already holds a run. Go on with `cuco-ray resume`, or choose another --out.")


def has_writer(out: str | Path) -> bool:
    if mirror := _mirror(out):
        return mirror.has_writer()
    try:  # filelock would write to the folder
        with (Path(out).expanduser() / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def add_recheck(out: str | Path, recheck: Recheck) -> None:
    with contextlib.closing(RunFolder(out, "resume")) as run:
        run.journal.add_facts(recheck=recheck)


class RunFolder:
    """Holds the right to write until it is closed. For a URI, `path` is a local copy."""

    def __init__(self, out: str | Path, mode: Mode, *, upload_seconds: float = 2, copy_of: Path | None = None) -> None:
        """A new run starts empty, or from the journal in the folder `copy_of`."""
        self.mirror = _mirror(out)
        self.trouble: SetupError | None = None  # why the last upload failed
        self.upload_seconds = upload_seconds
        self._new = mode == "new"
        self._unsent: list[str] = []  # files for the URI
        self._only_here = False  # the local copy may hold rows that the URI lacks
        with contextlib.ExitStack() as undo:
            if self.mirror:
                self.out = self.mirror.uri
                self.path = Path(tempfile.mkdtemp(prefix="cuco-ray-"))
                self._expendable(True)
                undo.enter_context(on_exit(f'[ -e "$1/{_EXPENDABLE}" ] && rm -rf "$1"', str(self.path)))
                self._refuse_to_overwrite()
                self.mirror.claim(upload_seconds)
                undo.callback(self._release, self.mirror)
                # On a thread of its own, so that a slow transfer does not cost the lease.
                undo.enter_context(_repeating(self._renew, lambda: self.upload_seconds))
            else:
                self.path = Path(out).expanduser().absolute()
                self.out = str(self.path)
                self._lock(undo)
            self._refuse_to_overwrite()
            with _naming_damage(self.out):
                self.journal = self._open_journal(copy_of)
            undo.callback(self._close_journal)
            if self.mirror:
                undo.enter_context(self._uploading(self.mirror))
            self._undo = undo.pop_all()

    def _lock(self, undo: contextlib.ExitStack) -> None:
        if not self._new:
            connect(self.path, "ro").close()
        try:
            if not self.path.is_dir():
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                undo.callback(self._remove_if_unused)
            # `status` holds the lock for an instant.
            undo.enter_context(filelock.FileLock(self.path / _LOCK, 0.5, files.PRIVATE, thread_local=False))
            for name in _FILES:
                files.remove_drafts(self.path / name)
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from None

    def _refuse_to_overwrite(self) -> None:
        if not self._new:
            return
        refuse_second_run(self.out)
        names = (FILE, *OUTPUTS)
        if taken := self.mirror.existing(names) if self.mirror else [n for n in names if (self.path / n).exists()]:
            raise InputError(f"A run would overwrite {', '.join(taken)} in {self.out}. Choose another --out.")

    def _open_journal(self, copy_of: Path | None) -> Journal:
        if copy_of:
            with writing(self.path):
                files.replace(self.path / FILE, (copy_of / FILE).read_bytes())
            return Journal(self.path)
        if self._new:
            return Journal.create(self.path)
        if self.mirror:
            return self.mirror.restore(self.path)
        with Reader.open(self.path) as run:  # writing to a damaged file would spread the damage
            if (finding := run.db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(finding)
        return Journal(self.path)

    def upgrade(self) -> None:
        """To this release's format. Of format 1's files, only best.cu can be told from an edited one."""
        if self.journal.version < VERSION:
            written = [result["best"]["source"].encode() for result in self.journal.history("result") if result]
            written += filter(None, map(self._published, ("summary.json", "candidates.parquet")))
            self.journal.upgrade(list(map(files.digest, written)))

    def _published(self, name: str) -> bytes | None:
        if self.mirror:
            return self.mirror.read(name)
        return (self.path / name).read_bytes() if (self.path / name).is_file() else None

    def publish(self, contents: dict[str, bytes]) -> dict[str, str]:
        """Write output files. One that someone else has written or edited is moved aside: returns its new name."""
        ours = {digest for digests in self.journal.history("written") for digest in digests}
        self.journal.add_facts(written=list(map(files.digest, contents.values())))  # first, as a kill may come between
        kept = {}
        with writing(self.path):
            for name, data in contents.items():
                old = self._published(name)
                if old and old != data and files.digest(old) not in ours and not files.is_stamped(old):
                    kept[name] = files.keep(self.path / name, old).name
                files.replace(self.path / name, data)
        self._unsent = [*kept.values(), *self._unsent, *contents]
        return kept

    def _close_journal(self) -> None:
        never_started = self._new and self.journal.in_place and self.journal.trial(0) is None
        self.journal.close()
        if never_started:  # so the same command can be given again once its fault is cured
            for suffix in ("", "-wal", "-shm", "-journal"):
                (self.path / f"{FILE}{suffix}").unlink(missing_ok=True)

    def _remove_if_unused(self) -> None:
        if [file.name for file in self.path.glob("*")] == [_LOCK] and not has_writer(self.path):
            shutil.rmtree(self.path)

    def _renew(self) -> None:
        assert self.mirror
        with contextlib.suppress(SetupError):  # the next upload meets the same trouble, and reports it
            self.mirror.renew(self.upload_seconds)

    @contextlib.contextmanager
    def _uploading(self, mirror: "Mirror") -> Iterator[None]:
        def upload(last: bool = False) -> None:
            try:
                mirror.send(self.path)
                if last:
                    mirror.confirm_chain()
                self.trouble = None
            except SetupError as error:
                self.trouble = error
            except Exception as error:  # noqa: BLE001 - whatever it is, uploads must not end unnoticed
                self.trouble = SetupError(f"Cannot upload to {self.out}: {error!r}.")
            self._expendable(not self.trouble)

        self._only_here = True
        try:
            with _repeating(upload, lambda: self.upload_seconds):
                yield
        finally:
            self._expendable(False)
            upload(last=True)
            if self.trouble:
                raise SetupError(f"{self.trouble} The whole run is kept on this node in {self.path}.")
            self._only_here = False
            curves = (file.relative_to(self.path).as_posix() for file in self.path.glob("tensorboard/*"))
            for name in (*self._unsent, *curves):
                mirror.write(name, (self.path / name).read_bytes())

    def _release(self, mirror: "Mirror") -> None:
        if not self._only_here:
            mirror.release()

    def _expendable(self, it_is: bool) -> None:
        """The local copy goes however we end, unless uploads are failing."""
        with contextlib.suppress(OSError):
            (self.path / _EXPENDABLE).touch() if it_is else (self.path / _EXPENDABLE).unlink()

    def close(self) -> None:
        self._undo.close()
