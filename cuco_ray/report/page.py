"""Filling the page's template from a journal."""

import base64
import hashlib
from pathlib import Path

import yaml

import cuco_ray
from cuco_ray import templating, wording
from cuco_ray.judge.statistics import CONFIDENCE
from cuco_ray.report import sections
from cuco_ray.report.payload import Payload
from cuco_ray.store.reader import Reader

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("dom.js", "diff.js", "charts.js", "candidate.js", "table.js", "main.js")
_MOST_EVENTS = 300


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
        profile=sections.profile(run, winner),
        lineage=lineage,
        tally=tally,
        events=run.events()[-_MOST_EVENTS:],
        config=yaml.safe_dump(run.config(), sort_keys=False, allow_unicode=True),
        payload=payload.packed(lineage),
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
