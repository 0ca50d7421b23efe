"""Filling the page's template from a journal."""

import base64
import hashlib
import os
import tempfile
from pathlib import Path

import yaml

import cuco_ray
from cuco_ray import templating, wording
from cuco_ray.errors import InputError
from cuco_ray.judge.statistics import CONFIDENCE
from cuco_ray.model.places import is_uri
from cuco_ray.report import sections
from cuco_ray.report.payload import Payload
from cuco_ray.store import folder
from cuco_ray.store.reader import Reader

FILE = "report.html"

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("dom.js", "diff.js", "charts.js", "candidate.js", "table.js", "main.js")
_MOST_EVENTS = 300


def write_report(run: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write the report of a run, finished or not, and return its path.

    The default is report.html in the run's folder, or in the current one when `run` is a URI.
    """
    home = Path() if is_uri(str(run)) else Path(run).expanduser()
    path = Path(out) if out else home
    if not out or path.is_dir():
        path /= FILE
    with folder.read(str(run)) as reader:
        try:
            write(reader, path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Name another place with --out.") from None
    return path


def write(run: Reader, path: Path) -> None:
    page = render(run).encode(errors="replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".report-") as drafts:  # a reader never sees half a page
        draft = Path(drafts) / FILE
        draft.write_bytes(page)
        draft.replace(path)


def render(run: Reader) -> str:
    payload, tally = Payload(), sections.Tally()
    for trial in map(sections.standing, run.trials()):
        payload.add_trial(trial)
        tally.add_trial(trial)
    for exchange in run.exchanges():
        payload.add_exchange(exchange)
        tally.add_exchange(exchange)

    progress, result = run.progress(), sections.concluded(run.result())
    job, winner = run.job(), sections.winner(run, result)
    # The simulator times `sim` in place of a shape that is too large for it.
    if timed := (winner.shapes if winner else tally.shapes):
        job = job.model_copy(update={"shapes": tuple(time.shape for time in timed)})
    lineage = payload.lineage(winner.id) if winner else []
    script = "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    environment = templating.environment(_ASSETS, html=True)
    return environment.get_template("page.html.j2").render(
        version=cuco_ray.__version__,
        wording=wording,
        confidence=f"{CONFIDENCE:.0%}",
        job=job,
        hardware=run.hardware(),
        progress=progress,
        result=result,
        winner=winner,
        lineage=lineage,
        tally=tally,
        events=run.events()[-_MOST_EVENTS:],
        config=yaml.safe_dump(run.config(), sort_keys=False, allow_unicode=True),
        payload=payload.packed(lineage),
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
