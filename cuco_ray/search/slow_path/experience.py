"""What all islands' verdicts have taught, in bounded space, for later prompts."""

from collections import Counter, deque
from dataclasses import dataclass

from cuco_ray.model.profile import Profile
from cuco_ray.model.source import read_knobs
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.slow_path.population import Cell, Member, cell_of

_ATTEMPTS_KEPT = 16
_FAILURES_KEPT = 4
_DIRECTIVES_SHOWN = 12
_MESSAGE_CHARACTERS = 500
_SETTINGS_KEPT, _STRUCTURES_KEPT = 12, 32


@dataclass(frozen=True)
class Attempt:
    id: int
    parent: int | None
    idea: str
    speedup: float | None
    cause: str  # empty if it was accepted
    message: str


class Experience:
    def __init__(self) -> None:
        self.attempts: deque[Attempt] = deque(maxlen=_ATTEMPTS_KEPT)  # the latest accepted ideas
        self.failures: deque[Attempt] = deque(maxlen=_FAILURES_KEPT)  # the latest, each with another message
        self.causes: Counter[str] = Counter()
        self.directives: dict[Cell, float] = {}  # the best speed-up of each that was tried; 0 if none was timed
        self.lessons = ""
        self.since_lessons = 0
        self.bound_us: float | None = None
        self._settings: dict[str, deque[Member]] = {}  # by structure: its latest knob trials
        self._profiles: dict[str, Profile] = {}  # by structure: the latest

    @property
    def best_directives(self) -> list[tuple[Cell, float]]:
        return sorted(self.directives.items(), key=lambda item: -item[1])[:_DIRECTIVES_SHOWN]

    def learn(self, member: Member) -> None:
        candidate, verdict = member.candidate, member.verdict
        if candidate.directive:
            cell = cell_of(candidate.directive)
            self.directives[cell] = max(self.directives.get(cell, 0), member.score)
        if verdict.profile:
            self.bound_us = verdict.profile.bound.us
            self._profiles = dict([*self._profiles.items(), (member.structure, verdict.profile)][-_STRUCTURES_KEPT:])
        if candidate.origin == "knobs" and verdict.cause != "duplicate":
            self._note_setting(member)
        if candidate.origin != "llm":
            return
        self.since_lessons += 1
        if candidate.lessons:
            self.lessons, self.since_lessons = candidate.lessons, 0
        cause = "" if verdict.ok else verdict.cause or verdict.stage
        message = verdict.message[:_MESSAGE_CHARACTERS]
        attempt = Attempt(candidate.id, candidate.parent, candidate.idea, verdict.score, cause, message)
        if verdict.ok:
            self.attempts.append(attempt)
        else:
            self.causes[cause] += 1
            if all(failure.message != message for failure in self.failures):
                self.failures.append(attempt)

    def profile_of(self, parent: Member) -> Profile | None:
        """Only the full check gives one, and a setting that leads its twin by noise is spared that check."""
        return parent.verdict.profile or self._profiles.get(parent.structure)

    def knob_trials(self, parent: Member) -> list[tuple[str, Verdict]]:
        """The other settings of its structure that were tried: how each differs from it, and what it gave."""
        own, trials = _setting(parent), self._settings.get(parent.structure, ())
        changes = ((_setting(trial).items() - own.items(), trial.verdict) for trial in trials)
        return [
            (", ".join(f"{name} = {to}" for name, to in sorted(change)), gave) for change, gave in changes if change
        ]

    def _note_setting(self, member: Member) -> None:
        trials = self._settings.pop(member.structure, None) or deque(maxlen=_SETTINGS_KEPT)
        trials.append(member)
        self._settings[member.structure] = trials
        if len(self._settings) > _STRUCTURES_KEPT:
            del self._settings[next(iter(self._settings))]

    def forget(self, candidate_id: int) -> None:
        """A deeper check has overturned its verdict."""
        self.attempts = deque((one for one in self.attempts if one.id != candidate_id), _ATTEMPTS_KEPT)


def _setting(member: Member) -> dict[str, object]:
    knobs = {knob.name: knob.value for knob in read_knobs(member.candidate.source)}
    return {**dict(member.candidate.directive or {}), **knobs}
