"""Choosing the winner. The best of many noisy times is too good to be true, so only a fresh one is reported."""

import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from cuco_ray import wording
from cuco_ray.judge import JUDGE_VERSION
from cuco_ray.model.result import Best, Trial
from cuco_ray.model.verdict import Verdict
from cuco_ray.store.journal import Journal
from cuco_ray.store.reader import Reader

LEAD = 1.002  # over the champion, to be worth the deeper checks: no measurement can confirm less
_MAX_FALLBACKS = 5  # each further try is another chance for a false win

Measure = Callable[[Trial], Awaitable[Verdict | None]]  # None: it cannot be measured now


@dataclass(frozen=True)
class Choice:
    best: Best
    verdict: Verdict  # the baseline's, or the winner's final one
    notes: tuple[str, ...]


def with_traffic(final: Verdict, earlier: Verdict) -> Verdict:
    """Counting a kernel's traffic can fail, and its link's limit must not go with it."""
    if not final.profile or final.projection or not (counted := earlier.projection):
        return final
    projection = counted.model_copy(update={"speedup": min(counted.allowed, final.shapes[0].speedup)})
    return final.model_copy(update={"profile": final.profile.model_copy(update={"projection": projection})})


async def choose(run: Reader, measure: Measure, finalists: int) -> Choice:
    notes: list[str] = []
    passed: list[tuple[Trial, Verdict]] = []
    failures = 0
    for trial in list(itertools.islice(_contenders(run), finalists + _MAX_FALLBACKS)):
        if len(passed) == finalists or failures == _MAX_FALLBACKS:
            break
        if passed and not _may_tie(trial, *passed[0]):
            continue
        final = await measure(trial)
        if final and final.beats_baseline:
            passed.append((trial, final))
        elif final:
            failures += 1
            notes.append(_why_not(trial, final))

    if not passed:
        baseline = run.trial(0)
        assert baseline is not None
        return Choice(_best(baseline, baseline.verdict, ()), baseline.verdict, tuple(notes))
    # A runner-up has to win clearly: taking the largest of several equal times would flatter it.
    winner, verdict = passed[0]
    for trial, final in passed[1:]:
        if _interval(final)[0] > _interval(verdict)[1]:
            winner, verdict = trial, final
    ties = tuple(
        t.candidate.id for t, final in passed if t is not winner and _interval(final)[1] >= _interval(verdict)[0]
    )
    if ties:
        notes.append(
            f"Candidate {winner.candidate.id} ties with {' and '.join(map(str, ties))}: the intervals overlap."
        )
    return Choice(_best(winner, verdict, ties), verdict, tuple(notes))


def standing(run: Journal, trial: Trial) -> Verdict | None:
    """Its final verdict, if that holds. It gets one for each kind of hardware: trying until it wins proves nothing."""
    final = run.final_since_move(trial.candidate.id)
    return None if final and final.beats_baseline and final.judge_version < JUDGE_VERSION else final


def _contenders(run: Reader) -> Iterator[Trial]:
    """The champion, then whatever else seemed faster than the baseline. The final check includes the full one."""
    champion = list(itertools.islice(run.leaders(), 1))
    others = (trial for trial in run.leaders(quick=True) if trial not in champion)
    for trials in (champion, others):
        yield from itertools.takewhile(lambda trial: (trial.verdict.score or 0) > 1, trials)


def _interval(verdict: Verdict) -> tuple[float, float]:
    """Of its score."""
    low, high = verdict.ci or (verdict.speedup or 0, verdict.speedup or 0)
    return verdict.scored(low), verdict.scored(high)


def _may_tie(trial: Trial, leader: Trial, final: Verdict) -> bool:
    """A time with no noise, as a modelled one, must lead: measuring it again would change nothing."""
    low, high = _interval(trial.verdict)
    return high > min(_interval(leader.verdict)[0], _interval(final)[0]) * (LEAD if low == high else 1)


def _why_not(trial: Trial, final: Verdict) -> str:
    start = f"Candidate {trial.candidate.id} had {trial.verdict.speedup:.3f}× in the search, but"
    if final.status == "error":
        return f"{start} could not be measured again: {final.message}"
    if not final.ok:
        return f"{start} failed the final check ({final.cause}): {final.message}"
    if final.projection and final.score != final.speedup:
        return f"{start} its projected speed-up is {wording.projected(final.projection)}."
    low, high = _interval(final)
    return f"{start} measured again, its interval of {low:.3f} to {high:.3f} is not above 1."


def _best(trial: Trial, verdict: Verdict, ties: tuple[int, ...]) -> Best:
    fields = dict(verdict) | dict(trial.candidate) | {"ties": ties, "projection": verdict.projection}
    return Best.model_validate({name: fields[name] for name in Best.model_fields})
