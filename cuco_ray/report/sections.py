"""What the page's summaries show: the winner, the directives tried, failures and spending."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import product
from typing import get_args

from cuco_ray.model.directive import CommBackend, Issuer, Placement, SyncScope
from cuco_ray.model.profile import Profile
from cuco_ray.model.result import Best, Exchange, Result, Trial
from cuco_ray.model.verdict import ShapeTime
from cuco_ray.store.reader import Reader

_ACTIVITIES = {"build": "compiling", "simulate": "looking for races", "evaluate": "checking and timing"}


def concluded(result: Result | None) -> Result | None:
    """A run that was cut short names the baseline only for want of a final measurement, which is no conclusion."""
    return None if result and result.ended in ("interrupted", "failed") and result.best.origin == "baseline" else result


def winner(run: Reader, result: Result | None) -> Best | None:
    """The result's winner, or the leader of a run in progress. None while that is the baseline."""
    if result:
        return None if result.best.origin == "baseline" else result.best
    leader = next((trial for trial in map(standing, run.leaders()) if trial.verdict.beats_baseline), None)
    if leader is None:
        return None
    candidate = leader.candidate.model_dump(include={"id", "directive", "origin", "source"})
    times = leader.verdict.model_dump(
        include={"speedup", "ci", "baseline_us", "candidate_us", "shapes", "checks", "verified"}
    )
    return Best(**candidate, **times, projection=leader.verdict.projection)


def profile(run: Reader, winner: Best | None) -> Profile | None:
    trial = run.trial(winner.id) if winner else None
    return (trial.final or trial.verdict).profile if trial else None


def standing(trial: Trial) -> Trial:
    """A finalist that the last check rejected is a failure, and loses the score that the search gave it."""
    if trial.final and trial.final.status == "rejected":
        return trial.model_copy(update={"verdict": trial.final, "final": None})
    return trial


@dataclass
class Cell:
    """The candidates that share a directive, whatever its granularity."""

    tried: int = 0
    accepted: int = 0
    best: float | None = None


class Tally:
    columns = tuple(product(get_args(Issuer), get_args(SyncScope)))

    def __init__(self) -> None:
        self.cells: dict[tuple[str, str, str, str], Cell] = defaultdict(Cell)
        self.shapes: tuple[ShapeTime, ...] = ()  # of the last kernel that was timed
        self.failures: Counter[tuple[str, str]] = Counter()  # by stage and cause
        self.seconds: dict[str, float] = defaultdict(float)  # by activity
        self.tokens: dict[str, list[int]] = defaultdict(lambda: [0, 0])  # by purpose: prompts' and replies'

    def add_trial(self, trial: Trial) -> None:
        verdict = trial.verdict
        self.shapes = verdict.shapes or self.shapes
        if not verdict.ok:
            self.failures[verdict.stage, verdict.cause] += 1
        for name, seconds in verdict.seconds.items():
            self.seconds[_ACTIVITIES.get(name, name)] += seconds
        if trial.final:
            self.seconds["timing the finalists"] += trial.final.seconds.get("evaluate", 0)
        if directive := trial.candidate.directive:
            cell = self.cells[directive.backend, directive.placement, directive.issuer, directive.sync_scope]
            cell.tried += 1
            cell.accepted += verdict.ok
            if verdict.speedup is not None:
                cell.best = max(cell.best or 0, verdict.speedup)

    def add_exchange(self, exchange: Exchange) -> None:
        self.seconds["waiting for the model"] += exchange.seconds
        self.tokens[exchange.purpose][0] += exchange.prompt_tokens
        self.tokens[exchange.purpose][1] += exchange.reply_tokens

    @property
    def rows(self) -> list[tuple[str, str]]:
        """Every placement of each backend that was tried."""
        tried = {key[0] for key in self.cells}
        return list(product([name for name in get_args(CommBackend) if name in tried], get_args(Placement)))

    def heat(self, speedup: float) -> float:
        """0 without a gain. Gains are spread from the smallest cell's to 1, at the best cell's."""
        if speedup <= 1:
            return 0
        gains = [cell.best for cell in self.cells.values() if cell.best and cell.best > 1]
        return max(0.01, (speedup - min(gains)) / (max(gains) - min(gains))) if speedup < max(gains) else 1
