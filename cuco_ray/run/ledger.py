"""The driver's books: what the journal holds so far, counted against the budgets, and what the user is told."""

import textwrap
import time
from collections import Counter
from typing import Any

from cuco_ray import wording
from cuco_ray.config import Config
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.result import Ending, Exchange, Phase, Progress, Usage
from cuco_ray.model.verdict import Verdict
from cuco_ray.store.journal import Journal

_GAIN = 1.01  # less is within the noise of most timings


class Ledger:
    def __init__(self, journal: Journal, config: Config) -> None:
        self.journal, self.search = journal, config.search
        self.phase: Phase = "starting"
        self._before = journal.progress()
        self.candidates, self.usage = self._before.candidates, self._before.usage
        self._failed = Counter(self._before.failed)
        self.written = 0  # candidates, by a model
        self._level, self._since_gain = 1.0, 0
        self._tries = "llm" if config.llm.url else "knobs"  # the origin that patience counts
        for trial in journal.trials():
            self.written += trial.candidate.origin == "llm"
            self._watch_gains(trial.candidate, trial.verdict)
        if (last := journal.result()) and last.ended == "stalled":  # and the user wants more
            self._since_gain = 0
        self._best: dict[str, Any] = {}
        self._best_score, self._share = 1.0, 0.0
        self._news: list[str] = []
        self._began = time.monotonic()
        self._search_began: tuple[float, float] | None = None  # the time, and the share of the budget, then
        for trial in journal.leaders():
            if trial.final is None or trial.final.beats_baseline:
                self._consider(trial.candidate, trial.verdict)
                break
        if last and last.ended == "bound":
            self._share = 0

    @property
    def elapsed(self) -> float:
        return self._before.elapsed + time.monotonic() - self._began

    def say(self, text: str) -> None:
        self.journal.add_event(self.elapsed, text)
        self._news.append(text)

    def add(self, candidate: Candidate, verdict: Verdict, fingerprint: str) -> None:
        self.journal.add_trial(candidate, verdict, self.elapsed, fingerprint)
        self.count(candidate, verdict)

    def count(self, candidate: Candidate, verdict: Verdict, *, instead_of: Verdict | None = None) -> None:
        if instead_of:
            self._failed -= Counter([] if instead_of.ok else [instead_of.stage])
            self._since_gain -= not instead_of.retry and candidate.origin == self._tries  # it has been counted once
        else:
            self.candidates += 1
            self.written += candidate.origin == "llm"
        if not verdict.ok:
            self._failed[verdict.stage] += 1
        self._watch_gains(candidate, verdict)
        is_best = self._consider(candidate, verdict)
        if candidate.id and (is_best or candidate.island is None):
            self.say(_headline(candidate, verdict) + (", the best so far." if is_best else "."))

    def _watch_gains(self, candidate: Candidate, verdict: Verdict) -> None:
        if verdict.depth != "quick" and verdict.score and verdict.score >= self._level * _GAIN:
            self._level, self._since_gain = verdict.score, 0
        elif candidate.origin == self._tries and not verdict.retry:
            self._since_gain += 1

    @property
    def stalled(self) -> bool:
        return self.search.patience is not None and self._since_gain >= self.search.patience

    @property
    def near_bound(self) -> bool:
        return self.search.near_bound is not None and self._share >= self.search.near_bound

    def _consider(self, candidate: Candidate, verdict: Verdict) -> bool:
        is_best = verdict.depth != "quick" and (verdict.score or 0) > self._best_score
        if is_best:
            self._best_score, self._share = verdict.score or 0, _share_of_bound(verdict)
            self._best = {"best_id": candidate.id, "best_speedup": verdict.speedup, "best_ci": verdict.ci}
            self._best |= {"timing": verdict.timing} if verdict.timing else {}  # the run may have moved since
        return is_best

    def spend(self, exchange: Exchange) -> None:
        added = {"replies": 1, **dict(exchange)}
        self.usage = Usage(**{name: total + added[name] for name, total in self.usage})

    def shares(self) -> dict[Ending, float]:
        """How much of each budget is spent, from 0 to 1."""
        budgets: dict[Ending, tuple[float, float | None]] = {
            "candidates": (self.candidates, self.search.candidates),
            "replies": (self.written, self.search.replies),
            "time": (self.elapsed, self.search.seconds),
            "tokens": (self.usage.prompt_tokens + self.usage.reply_tokens, self.search.tokens),
            "cost": (self.usage.cost, self.search.cost),
        }
        return {name: min(1.0, spent / budget) for name, (spent, budget) in budgets.items() if budget}

    def spent_budget(self) -> Ending | None:
        return next((name for name, share in self.shares().items() if share >= 1), None)

    def affordable(self, room: int, paying: int, parked: int = 0) -> int:
        """How many of `room` more candidates the budgets allow, while `paying` others may still cost replies and
        `parked` ones wait in a reply folder."""
        if self.spent_budget():
            return 0
        if self.search.replies:
            room = min(room, self.search.replies - self.written - paying - parked)
        money = [share for name, share in self.shares().items() if name in ("tokens", "cost")]
        if not money:
            return room
        # Replies that are under way will cost about what earlier ones did.
        fits = not paying or (self.written and max(money) * (1 + paying / self.written) < 1)
        return min(room, 1) if fits else 0

    def progress(self, **more: Any) -> Progress:
        """Hands over the news, which no later call repeats."""
        news, self._news = tuple(self._news), []
        state = {
            "workload": self._before.workload,
            "phase": self.phase,
            "candidates": self.candidates,
            "budget": self.search.candidates,
            "accepted": self.candidates - self._failed.total(),
            "failed": dict(self._failed),
            "usage": self.usage,
            "elapsed": self.elapsed,
            "seconds_left": self._seconds_left(),
            "news": news,
        }
        return Progress.model_validate(state | more | self._best)

    def _seconds_left(self) -> float | None:
        if self.phase not in ("explore", "exploit"):
            return None
        now, share = time.monotonic(), max(self.shares().values())
        then, share_then = self._search_began = self._search_began or (now, share)
        return (now - then) * (1 - share) / (share - share_then) if share > share_then else None


def _share_of_bound(verdict: Verdict) -> float:
    """0 where the bound does not say all: with several shapes, or for a kernel that the link holds back."""
    telling = verdict.profile and len(verdict.shapes) == 1 and verdict.score == verdict.speedup
    return (verdict.profile.share_of_bound or 0) if telling and verdict.profile else 0


def _headline(candidate: Candidate, verdict: Verdict) -> str:
    backend = candidate.directive.backend if candidate.directive and candidate.origin == "fast-path" else ""
    detail = candidate.operator if candidate.origin != "knobs" else ""
    name = f"Candidate {candidate.id} ({' '.join(filter(None, [candidate.origin, backend, detail]))})"
    if verdict.speedup:
        held = f", but its traffic allows only {verdict.score:.3f}× (modelled)" * (verdict.score != verdict.speedup)
        return f"{name}: {wording.speedup(verdict.speedup)}{held}"
    if verdict.ok:
        return f"{name} is correct, but was not timed"
    return f"{name} is left out ({verdict.cause}): {textwrap.shorten(verdict.message, 300).rstrip('.')}"
