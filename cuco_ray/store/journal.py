"""The journal's one writer. Every method has committed when it returns."""

import contextlib
import dataclasses
import json
import os
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from shlex import quote
from typing import Any, Self

from cuco_ray.errors import SetupError
from cuco_ray.model.base import Record
from cuco_ray.model.candidate import Candidate, source_hash
from cuco_ray.model.plan import Plan
from cuco_ray.model.result import Exchange, Progress, Trial
from cuco_ray.model.verdict import Verdict
from cuco_ray.store import files, reader, secrets
from cuco_ray.store.files import writing

SCHEMA = Path(__file__).with_name("schema.sql")

_UNJUDGED = "status = 'error' AND json_extract(verdict, '$.retry')"
_UNCHECKED = "status = 'error' AND json_extract(verdict, '$.cause') IN ('budget', 'unchecked')"


@dataclasses.dataclass(frozen=True)
class News:
    """Trials that follow one another in the journal, as JSON: whoever hears them does the parsing."""

    rows: list[tuple[str, str]]  # candidate, verdict
    last: int  # the position to go on from


class Journal(reader.Reader):
    def __init__(self, folder: Path) -> None:
        super().__init__(reader.connect(folder, "rw"))
        self.folder = folder
        self._secrets: list[str] = []
        self._place = os.open(folder, os.O_RDONLY)  # follows the folder if it moves
        self._leave = weakref.finalize(self, os.close, self._place)
        self._file = (folder / reader.FILE).stat()
        with writing(folder):
            self.db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")

    @classmethod
    def create(cls, folder: Path, version: int = reader.VERSION) -> Self:
        draft = folder / f".{reader.FILE}.new"
        with writing(folder):
            draft.unlink(missing_ok=True)
            draft.touch(files.PRIVATE)  # SQLite gives its side files the same mode
            with contextlib.closing(sqlite3.connect(draft)) as db:
                db.executescript(f"BEGIN; {SCHEMA.read_text()} PRAGMA user_version = {version}; COMMIT")
            draft.rename(folder / reader.FILE)
        return cls(folder)

    def upgrade(self, written: list[str]) -> None:
        """From format 1. `written` has the digests of the files that the run is taken to have written."""
        with writing(self.folder):
            for file in self.folder.glob(f"{reader.FILE}*"):
                file.chmod(files.PRIVATE)
            self.db.execute("PRAGMA secure_delete = ON")
        with self.transaction():
            for seq, text in self.db.execute("SELECT seq, value FROM facts WHERE name = 'config'").fetchall():
                hidden = json.dumps(secrets.hide(json.loads(text)))
                self.db.execute("UPDATE facts SET value = ? WHERE seq = ?", (hidden, seq))
            self.insert("facts", name="config", value=json.dumps(self.config()))
            self.insert("facts", name="written", value=json.dumps(written))
            self.db.execute(f"PRAGMA user_version = {reader.VERSION}")

    @property
    def in_place(self) -> bool:
        """SQLite goes on writing to a file that was removed or moved."""
        try:
            return os.path.samestat(self._file, (self.folder / reader.FILE).stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def check_place(self) -> None:
        if self.in_place:
            return
        now = Path(f"/proc/self/fd/{self._place}").resolve()
        if now != self.folder.resolve() and (now / reader.FILE).exists():
            raise SetupError(f"{self.folder} was moved, so the run stops. To go on: cuco-ray resume {quote(str(now))}")
        raise SetupError(f"{self.folder / reader.FILE} was removed with all its verdicts, so the run stops.")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with writing(self.folder), self.db:
            self.db.execute("BEGIN IMMEDIATE")
            yield

    def insert(self, table: str, verb: str = "INSERT", /, **values: Any) -> None:
        marks = ", ".join("?" * len(values))
        self.db.execute(f"{verb} INTO {table} ({', '.join(values)}) VALUES ({marks})", tuple(values.values()))

    def add_facts(self, **facts: Any) -> None:
        with self.transaction():
            for name, value in facts.items():
                plain = value.model_dump(mode="json") if isinstance(value, Record) else value
                if name == "config":
                    self._secrets += secrets.find(plain)
                    plain = secrets.hide(plain)
                self.insert("facts", name=name, value=json.dumps(plain))

    def add_plans(self, plans: Iterable[Plan]) -> None:
        with self.transaction():
            for plan in plans:
                hashes = {name: self._intern(getattr(plan, name)) for name in reader.PLAN_TEXTS}
                self.insert("plans", id=plan.id, plan=plan.model_copy(update=hashes).model_dump_json())

    def add_exchange(self, key: str, exchange: Exchange) -> None:
        with self.transaction():
            messages = [(message["role"], self._intern(message["content"])) for message in exchange.messages]
            self.insert("exchanges", key=key, **dict(exchange) | {"messages": json.dumps(messages)})

    def add_trial(
        self,
        candidate: Candidate,
        verdict: Verdict,
        elapsed: float,
        fingerprint: str | None = None,
        *,
        deeper: bool = False,
    ) -> None:
        """A candidate has one row. It is replaced only if it could not be judged, or by that of a deeper check."""
        if verdict.status == "error":  # it may quote a server. Its code may be proposed again
            verdict, fingerprint = verdict.model_copy(update={"message": self._scrubbed(verdict.message)}), None
        with self.transaction():
            replaceable = f"{_UNJUDGED} OR {_UNCHECKED} OR ? AND status = 'ok' AND depth = 'quick'"
            query = f"SELECT 1 FROM trials WHERE id = ? AND ({replaceable})"
            passing = self.db.execute(query, (candidate.id, deeper)).fetchone()
            self.insert(
                "trials",
                "REPLACE" if passing else "INSERT",
                id=candidate.id,
                elapsed=elapsed,
                status=verdict.status,
                stage=verdict.stage,
                depth=verdict.depth,
                speedup=verdict.score,  # only to order by
                fingerprint=fingerprint,
                verdict=verdict.model_dump_json(),
                candidate=candidate.model_dump_json(),
            )

    def unjudged(self) -> list[Trial]:
        """The candidates whose verdict is only the machine's trouble."""
        return self._trials_where(_UNJUDGED)

    def unchecked(self) -> list[Trial]:
        """The candidates that the simulator gave up on."""
        return self._trials_where(_UNCHECKED)

    def _trials_where(self, condition: str) -> list[Trial]:
        ids = self.db.execute(f"SELECT id FROM trials WHERE {condition} ORDER BY seq").fetchall()
        return [trial for (number,) in ids if (trial := self.trial(number))]

    def add_final(self, candidate: int, verdict: Verdict) -> None:
        with self.transaction():
            self.insert("finals", id=candidate, verdict=verdict.model_dump_json())

    def add_move(self) -> None:
        """The run goes on with other hardware or headers, where the final verdicts so far do not hold."""
        self.add_facts(moved_after=self.db.execute("SELECT max(seq) FROM finals").fetchone()[0])

    def final_since_move(self, candidate: int) -> Verdict | None:
        query = "SELECT verdict FROM finals WHERE id = ? AND seq > ?"
        row = self.db.execute(query, (candidate, self.fact("moved_after") or 0)).fetchone()
        return Verdict.model_validate_json(row[0]) if row else None

    def add_event(self, elapsed: float, text: str) -> None:
        with self.transaction():
            self.insert("events", elapsed=elapsed, text=self._scrubbed(text).encode(errors="replace").decode())

    def set_progress(self, progress: Progress) -> None:
        with self.transaction():
            self.db.execute("REPLACE INTO progress VALUES (1, ?)", (progress.model_dump_json(exclude={"news"}),))

    def _scrubbed(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, secrets.HIDDEN)
        return text

    def _intern(self, text: str) -> str:
        key = source_hash(text)[:32]
        self.db.execute("INSERT OR IGNORE INTO texts (hash, text) VALUES (?, ?)", (key, text))
        return key

    def recorded_reply(self, key: str) -> Exchange | None:
        return next(self._exchanges("WHERE key = ?", (key,)), None)

    def find(self, fingerprint: str) -> int | None:
        """The first candidate that was judged with this code."""
        return self.db.execute("SELECT min(id) FROM trials WHERE fingerprint = ?", (fingerprint,)).fetchone()[0]

    def next_id(self) -> int:
        highest = "SELECT max(id) AS id FROM trials UNION ALL SELECT max(id) FROM plans"
        return self.db.execute(f"SELECT coalesce(max(id), -1) + 1 FROM ({highest})").fetchone()[0]

    def news(self, after: int, limit: int) -> News:
        query = f"SELECT seq, candidate, coalesce({reader.FINAL}, verdict) FROM trials t WHERE seq > ? ORDER BY seq"
        rows = self.db.execute(f"{query} LIMIT ?", (after, limit)).fetchall()
        return News([row[1:] for row in rows], rows[-1][0] if rows else after)

    def copy_to(self, folder: Path) -> None:
        with writing(folder):
            (folder / reader.FILE).touch(files.PRIVATE)
            self.db.execute("VACUUM INTO ?", (str(folder / reader.FILE),))

    def close(self) -> None:
        # One plain file can be copied, and read in a read-only folder. An open reader prevents this; no harm is done.
        with contextlib.suppress(sqlite3.Error, OSError):
            if self.in_place:
                self.db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")
        self._leave()
        super().close()
