"""Reading a run's journal, during the run or after it."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from cuco_ray.errors import InputError
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.plan import Plan
from cuco_ray.model.result import Exchange, Progress, Recheck, Result, Trial, Usage
from cuco_ray.model.verdict import Verdict
from cuco_ray.store import secrets

FILE = "run.db"
VERSION = 2  # format 1 has the same tables. Its job kept no headers, and its config may hold secrets
PLAN_TEXTS = ("source", "system", "task")  # stored as hashes

FINAL = "(SELECT f.verdict FROM finals f WHERE f.id = t.id ORDER BY f.seq DESC)"
_TRIALS = f"SELECT candidate, verdict, {FINAL}, elapsed FROM trials t"


class Reader:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    @classmethod
    def open(cls, folder: Path) -> Self:
        """A snapshot: what the run writes later is not seen."""
        reader = cls(connect(folder, "ro"))
        reader.db.execute("BEGIN")
        return reader

    def fact(self, name: str) -> Any:
        row = self.db.execute("SELECT value FROM facts WHERE name = ? ORDER BY seq DESC", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def history(self, name: str) -> list[Any]:
        """Every value that a fact has had, the oldest first."""
        rows = self.db.execute("SELECT value FROM facts WHERE name = ? ORDER BY seq", (name,))
        return [json.loads(text) for (text,) in rows]

    @property
    def version(self) -> int:
        return self.db.execute("PRAGMA user_version").fetchone()[0]

    def job(self) -> Job:
        return Job.model_validate(self.fact("job"))

    def config(self) -> dict[str, Any]:
        return secrets.hide(self.stored_config())

    def stored_config(self) -> dict[str, Any]:
        """With the secrets that format 1 may hold."""
        config = self.fact("config")
        if self.version == 1 and config and config["llm"]["api_key_env"] == "OPENAI_API_KEY":
            config["llm"]["api_key_env"] = None  # it was the default, and naming it now sends the key to any host
        return config

    def hardware(self) -> Hardware | None:
        """None until an evaluator has started."""
        value = self.fact("hardware")
        return Hardware.model_validate(value) if value else None

    def result(self) -> Result | None:
        """None while the run goes on, and after it was killed."""
        value = self.fact("result")
        return Result.model_validate(value) if value else None

    def recheck(self, candidate: int) -> Recheck | None:
        """The latest of this candidate."""
        found = [value for value in self.history("recheck") if value["id"] == candidate]
        return Recheck.model_validate(found[-1]) if found else None

    def progress(self, *, running: bool = False) -> Progress:
        """The last that the run wrote, with the counts as they are now. While it is `running`, a result is past."""
        row = self.db.execute("SELECT value FROM progress").fetchone()
        last = (
            Progress.model_validate_json(row[0])
            if row
            else Progress(workload=self.job().workload.name, phase="starting")
        )
        failed = dict(self.db.execute("SELECT stage, count(*) FROM trials WHERE status != 'ok' GROUP BY stage"))
        (total,) = self.db.execute("SELECT count(*) FROM trials").fetchone()
        counts = {"candidates": total, "accepted": total - sum(failed.values()), "failed": failed}
        now, result = last.model_copy(update=counts | {"usage": self.usage()}), self.result()
        return result.overlay(now) if result and not running else now

    def trials(self) -> Iterator[Trial]:
        """In the order of their verdicts."""
        return map(_trial, self.db.execute(f"{_TRIALS} ORDER BY t.seq"))

    def trial(self, candidate: int) -> Trial | None:
        row = self.db.execute(f"{_TRIALS} WHERE id = ?", (candidate,)).fetchone()
        return _trial(row) if row else None

    def leaders(self, *, quick: bool = False) -> Iterator[Trial]:
        """The timed kernels, the fastest first. Without `quick`, only those that passed the full check."""
        condition = "speedup IS NOT NULL AND id != 0" + ("" if quick else " AND depth != 'quick'")
        return map(_trial, self.db.execute(f"{_TRIALS} WHERE {condition} ORDER BY speedup DESC, id"))

    def exchanges(self, candidate: int | None = None) -> Iterator[Exchange]:
        """The prompts and replies of one candidate, or all of them."""
        return self._exchanges("", ()) if candidate is None else self._exchanges("WHERE candidate = ?", (candidate,))

    def _exchanges(self, where: str, values: tuple[object, ...]) -> Iterator[Exchange]:
        names = list(Exchange.model_fields)
        for row in self.db.execute(f"SELECT {', '.join(names)} FROM exchanges {where} ORDER BY seq", values):
            fields = dict(zip(names, row, strict=True))
            messages = [{"role": role, "content": self._text(key)} for role, key in json.loads(fields["messages"])]
            yield Exchange.model_validate(fields | {"messages": messages})

    def plans(self, *, pending: bool = False) -> Iterator[Plan]:
        """What islands asked for. `pending`: only what has no verdict yet."""
        where = "WHERE id NOT IN (SELECT id FROM trials)" if pending else ""
        for (text,) in self.db.execute(f"SELECT plan FROM plans {where} ORDER BY seq"):
            fields = json.loads(text)
            yield Plan.model_validate(fields | {name: self._text(fields[name]) for name in PLAN_TEXTS})

    def _text(self, key: str) -> str:
        return self.db.execute("SELECT text FROM texts WHERE hash = ?", (key,)).fetchone()[0]

    def usage(self) -> Usage:
        sums = "count(*), total(prompt_tokens), total(reply_tokens), total(cost), total(seconds)"
        row = self.db.execute(f"SELECT {sums} FROM exchanges").fetchone()
        return Usage.model_validate(dict(zip(Usage.model_fields, row, strict=True)))

    def events(self) -> list[tuple[float, str]]:
        """All that the run told its user, with the seconds into the run."""
        return self.db.execute("SELECT elapsed, text FROM events ORDER BY seq").fetchall()

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def connect(folder: Path, mode: str) -> sqlite3.Connection:
    path = folder.absolute() / FILE
    if not path.is_file():
        raise InputError(f"{folder} is not the folder of a run: it has no {FILE}. Name the folder that --out named.")
    try:
        db = sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, isolation_level=None, check_same_thread=False)
        (version,) = db.execute("PRAGMA user_version").fetchone()
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    if not 1 <= version <= VERSION:
        db.close()
        cure = "Upgrade cuco-ray." if version > VERSION else "It is not a journal of cuco-ray."
        raise InputError(f"{path} has format {version}, and this cuco-ray reads formats 1 to {VERSION}. {cure}")
    return db


def _trial(row: tuple[str, str, str | None, float]) -> Trial:
    candidate, verdict, final, elapsed = row
    return Trial(
        candidate=Candidate.model_validate_json(candidate),
        verdict=Verdict.model_validate_json(verdict),
        final=Verdict.model_validate_json(final) if final else None,
        elapsed=elapsed,
    )
