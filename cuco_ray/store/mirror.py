"""A run's copy at a URI: the journal in append-only segments, so that the run outlives its cluster."""

import contextlib
import gzip
import json
import math
import posixpath
import re
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from cuco_ray.errors import InputError, SetupError
from cuco_ray.model.places import within
from cuco_ray.model.result import Progress
from cuco_ray.store import files, reader
from cuco_ray.store.journal import Journal

TABLES = ("facts", "texts", "plans", "exchanges", "trials", "finals", "events")
MISSED_BEATS = 4  # after which a writer counts as dead

_LEASE = "journal/writer.json"
_PROGRESS = "journal/progress.json"
# A writer that was taken for dead may still finish an upload. So each has names of its own, which count the writers
# and then the segments, and each segment names the one before it. The last name ends the run's true chain.
_SEGMENT = re.compile(r"(\d{6})-\d{8}-[0-9a-f]+\.json\.gz")
_CREDENTIAL = re.compile(r"://[^/@]*:[^@]*@|[?&]sig=")


class TakenOver(SetupError):
    """Another run writes to the URI."""


class Mirror:
    def __init__(self, uri: str) -> None:
        if _CREDENTIAL.search(uri):
            raise InputError("A run's URI is saved and shown, so give the store's credentials in the environment.")
        self.uri = uri
        try:
            self.files, self.root = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"Cannot use {uri}: {error}. Give a path, or a URI such as s3://BUCKET/RUN.") from None
        self._token = uuid.uuid4().hex[:12]
        self._sent = dict.fromkeys(TABLES, 0)
        self._writers_before = self._segments = 0
        self._last_segment: str | None = None

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"Cannot reach {self.uri}: {error}. Check the URI and this node's access.") from None

    def read(self, name: str) -> bytes | None:
        path = posixpath.join(self.root, name)
        with self._reaching(), contextlib.suppress(FileNotFoundError), self.files.open_input_stream(path, None) as file:
            return file.read()
        return None

    def write(self, name: str, data: bytes) -> None:
        """Readers see all of a file or none of it."""
        path = posixpath.join(self.root, name)
        atomic = self.files.type_name in ("s3", "gcs", "abfs")
        draft = path if atomic else f"{path}.{self._token}.tmp"
        with self._reaching():
            if self.files.type_name == "local":
                Path(self.root).mkdir(0o700, parents=True, exist_ok=True)
                Path(path).parent.mkdir(0o700, exist_ok=True)
                Path(draft).touch(files.PRIVATE)
            elif not atomic:
                self.files.create_dir(posixpath.dirname(path))
            with self.files.open_output_stream(draft, None) as file:
                file.write(data)
            if not atomic:
                self.files.move(draft, path)

    def existing(self, names: Iterable[str]) -> list[str]:
        with self._reaching():
            found = self.files.get_file_info([posixpath.join(self.root, name) for name in names])
        return [info.base_name for info in found if info.type != fs.FileType.NotFound]

    def _listing(self) -> list[str]:
        with self._reaching():
            found = self.files.get_file_info(fs.FileSelector(f"{self.root}/journal", allow_not_found=True))
        return [info.base_name for info in found]

    def _newest_segment(self) -> re.Match[str] | None:
        return max(filter(None, map(_SEGMENT.fullmatch, self._listing())), key=lambda name: name[0], default=None)

    def has_run(self) -> bool:
        return self._newest_segment() is not None

    def _lease(self) -> dict[str, Any] | None:
        """Empty if it is damaged, and so nobody's."""
        if (data := self.read(_LEASE)) is None:
            return None
        try:
            lease = json.loads(data)
            return {"writer": lease["writer"], "time": float(lease["time"]), "seconds": float(lease["seconds"])}
        except (ValueError, KeyError, TypeError):
            return {}

    def has_writer(self) -> bool:
        """Going by the clocks, which is good enough for a status line."""
        lease = self._lease()
        return bool(lease and time.time() - lease["time"] < 10 + MISSED_BEATS * lease["seconds"])

    def claim(self, seconds: float) -> None:
        """Object stores have no locks, so a writer renews a lease. One that stands still was left by a dead run."""
        if lease := self._lease():
            # Counted in looks, not by the clock: a pause of this machine may have stopped the writer too.
            pause = min(0.5, lease["seconds"])
            for _ in range(math.ceil(MISSED_BEATS * lease["seconds"] / pause) if pause > 0 else 0):
                time.sleep(pause)
                if not (now := self._lease()):
                    break
                if now != lease:
                    raise InputError(f"Another run is writing to {self.uri}. Wait for it, or stop it.")
        self._write_lease(seconds)

    def renew(self, seconds: float) -> None:
        self._check_lease()
        self._write_lease(seconds)

    def _write_lease(self, seconds: float) -> None:
        self.write(_LEASE, json.dumps({"writer": self._token, "time": time.time(), "seconds": seconds}).encode())

    def _check_lease(self) -> None:
        lease = self._lease()
        if lease is None and not self._listing():
            raise SetupError(f"Cannot reach {self.uri}: its files are not there.")  # as when it is unmounted
        if lease is None and (lease := self._lease()) is None:  # it may have come back meanwhile
            raise TakenOver(f"Another run has taken over {self.uri} and ended, so this one stops.")
        if lease and lease["writer"] != self._token:
            raise TakenOver(f"Another run has taken over {self.uri}, so this one stops.")

    def confirm_chain(self) -> None:
        """A renewal that was long under way can win a lease back from a writer that has gone on meanwhile."""
        if (newest := self._newest_segment()) and newest[0] != self._last_segment:
            raise TakenOver(f"Another run has gone on in {self.uri}, so this one stops.")

    def release(self) -> None:
        if (self._lease() or {}).get("writer") == self._token:
            with self._reaching():
                self.files.delete_file(posixpath.join(self.root, _LEASE))

    def send(self, folder: Path) -> None:
        """Upload the rows that are new since the last segment."""
        self._check_lease()
        with reader.Reader.open(folder) as run:
            if run.trial(0) is None:
                return  # a run that cannot even start leaves nothing behind
            tables = {
                table: run.db.execute(f"SELECT * FROM {table} WHERE seq > ? ORDER BY seq", (sent,)).fetchall()
                for table, sent in self._sent.items()
            }
            version = run.version
            progress = run.db.execute("SELECT value FROM progress").fetchone()
        if new := {table: rows for table, rows in tables.items() if rows}:
            name = f"{self._writers_before:06}-{self._segments:08}-{self._token}.json.gz"
            content = json.dumps({"version": version, "after": self._last_segment, "tables": new}).encode()
            self.write(f"journal/{name}", gzip.compress(content, compresslevel=3))
            self._sent |= {table: rows[-1][0] for table, rows in new.items()}
            self._segments, self._last_segment = self._segments + 1, name
            self._check_lease()  # after a slow upload, the segment may be in no chain
        if progress:
            self.write(_PROGRESS, progress[0].encode())

    def restore(self, folder: Path) -> Journal:
        """Rebuild the journal in a local folder."""
        if (newest := self._newest_segment()) is None:
            raise InputError(self._why_no_run())
        self._writers_before, self._last_segment = int(newest[1]) + 1, newest[0]
        journal = Journal.create(folder, self._segment(newest[0])["version"])
        with journal.transaction():
            name: str | None = newest[0]
            while name:
                content = self._segment(name)
                name = content["after"]
                for table in filter(content["tables"].get, TABLES):
                    rows = content["tables"][table]
                    marks = ", ".join("?" * len(rows[0]))
                    # The newest rows come first, and a trial that was judged again keeps its later one.
                    journal.db.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", rows)
                    self._sent[table] = max(self._sent[table], rows[-1][0])
            with contextlib.suppress(ValueError):  # nothing depends on it
                progress = Progress.model_validate_json(self.read(_PROGRESS) or b"")
                journal.insert("progress", seq=1, value=progress.model_dump_json())
        return journal

    def _why_no_run(self) -> str:
        if self.existing([reader.FILE]):
            return f"{self.uri} holds a local run. Name its folder by a path, without the scheme."
        if self.has_writer() and (self._lease() or {}).get("writer") != self._token:
            return f"The run in {self.uri} has not begun yet: it is starting, or waiting for nodes."
        return f"{self.uri} holds no run. Name the URI that --out named."

    def _segment(self, name: str) -> dict[str, Any]:
        where = within(self.uri, f"journal/{name}")
        try:
            content = json.loads(gzip.decompress(self.read(f"journal/{name}") or b""))
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
            raise InputError(
                f"{where} is missing or damaged. Restore it, or delete it and all later segments to go on without them."
            ) from None
        if content["version"] > reader.VERSION:
            raise InputError(f"{where} has format {content['version']}, not {reader.VERSION}. Upgrade cuco-ray.")
        return content
