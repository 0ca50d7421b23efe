"""Paired ratios and their intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from cuco_ray.model.verdict import ShapeTime

CONFIDENCE = 0.99
# Two builds of one source differ by a little, steadily (addresses, code placement), and more samples do not
# average that away. Every measured interval is widened by this factor to cover it.
SYSTEMATIC = 1.005
SKEW = 1.02  # a median further above the ratio of the totals than this hides slow steps
_HICCUP = 1.5  # times its median: the most that a baseline's step counts, lest one stall cover for a kernel's many
_RECURS = 2  # the worst pair may count as this many times the excess of the second worst
AFTER_OUTLIER = 4  # times the sample, once `has_outlier`
_TWO_SPEEDS = 1.05  # the least step between a baseline's faster and slower times
_STUDENT = 3.2  # Student's t at CONFIDENCE, for the smallest sample


def median_interval(values: Sequence[float], confidence: float = CONFIDENCE) -> tuple[float, float]:
    """The order statistics that enclose the true median with that confidence; with too few values, their range."""
    ordered, n = sorted(values), len(values)
    outside, tail = 0, 1  # tail / 2**n: the chance that at most `outside` values lie below the median
    while 2 * (tail + math.comb(n, outside + 1)) / 2**n <= 1 - confidence:
        outside += 1
        tail += math.comb(n, outside)
    return ordered[outside], ordered[n - 1 - outside]


def _by_cost(baseline_us: Sequence[float], candidate_us: Sequence[float]) -> list[tuple[float, float]]:
    longest = _HICCUP * statistics.median(baseline_us)
    capped = (min(us, longest) for us in baseline_us)
    return sorted(zip(capped, candidate_us, strict=True), key=lambda pair: pair[1] / pair[0])


def _sustained(baseline_us: Sequence[float], candidate_us: Sequence[float]) -> tuple[float, float, float]:
    """The speed-up of many steps in a row, and its interval.

    It is a ratio of totals. A mean of the pairs' ratios would charge the candidate for noise that both sides have.
    The worst pair counts as far as it recurs: alone, it is the machine's hiccup.
    """
    pairs = _by_cost(baseline_us, candidate_us)
    usual, second = (candidate / baseline for baseline, candidate in (pairs[len(pairs) // 2], pairs[-2]))
    pairs[-1] = pairs[-1][0], min(pairs[-1][1], pairs[-1][0] * (usual + _RECURS * (second - usual)))
    baseline, candidate = map(statistics.fmean, zip(*pairs, strict=True))
    cost, lowest = candidate / baseline, pairs[0][1] / pairs[0][0]
    margin = _STUDENT * statistics.stdev(c - cost * b for b, c in pairs) / baseline / math.sqrt(len(pairs))
    return 1 / cost, 1 / (cost + margin), 1 / max(cost - margin, lowest)


def _ratios(baseline_us: Sequence[float], candidate_us: Sequence[float]) -> list[float]:
    return [baseline / candidate for baseline, candidate in zip(baseline_us, candidate_us, strict=True)]


def slow_steps_count(baseline_us: Sequence[float], candidate_us: Sequence[float]) -> bool:
    """Whether the median ratio would hide steps of the candidate that are slow now and then."""
    ratios = _ratios(baseline_us, candidate_us)
    return len(ratios) > 2 and _sustained(baseline_us, candidate_us)[0] * SKEW < statistics.median(ratios)


def has_outlier(baseline_us: Sequence[float], candidate_us: Sequence[float]) -> bool:
    """Whether the figure hangs on forgiving one pair. Only more samples can tell whether that one recurs."""
    pairs = _by_cost(baseline_us, candidate_us)
    whole = sum(baseline for baseline, _ in pairs) / sum(candidate for _, candidate in pairs)
    return len(pairs) > 2 and whole * SKEW < _sustained(baseline_us, candidate_us)[0]


def _at_faster_speed(baseline_us: Sequence[float], candidate_us: Sequence[float]) -> Sequence[float]:
    """A baseline with two distinct step times, with the slower ones scaled down as far as the candidate's are not."""
    pairs = sorted(zip(baseline_us, candidate_us, strict=True))
    logs, least = [math.log(baseline) for baseline, _ in pairs], max(2, len(pairs) // 20)

    def clearance(split: int) -> float:
        """The gap between the two groups, less twice their widths. The outer tenths may be strays."""
        fast, slow = logs[:split], logs[split:]
        gap = slow[len(slow) // 10] - fast[-1 - len(fast) // 10]
        widths = (group[len(group) * 3 // 4] - group[len(group) // 4] for group in (fast, slow))
        return gap - 2 * max(widths) if gap > math.log(_TWO_SPEEDS) else 0

    splits = [split for split in range(least, len(pairs) - least + 1) if clearance(split) > 0]
    if not splits:
        return baseline_us
    split = max(splits, key=lambda split: logs[split] - logs[split - 1])
    fast, slow = (statistics.median(b / c for b, c in group) for group in (pairs[:split], pairs[split:]))
    floor = statistics.median(baseline for baseline, _ in pairs[:split])
    return [max(us * min(fast / slow, 1), floor) if us >= pairs[split][0] else us for us in baseline_us]


def paired(shape: str, baseline_us: Sequence[float], candidate_us: Sequence[float]) -> ShapeTime:
    """Sample i of both sides ran next to each other, so drift in clocks cancels in their ratio.

    The figure is the median ratio, unless the ratio of the total times is clearly lower.
    """
    baseline_us = _at_faster_speed(baseline_us, candidate_us)
    ratios = _ratios(baseline_us, candidate_us)
    speedup, (low, high) = statistics.median(ratios), median_interval(ratios)
    baseline, candidate = statistics.median(baseline_us), statistics.median(candidate_us)
    if slow_steps_count(baseline_us, candidate_us):
        speedup, lower, upper = _sustained(baseline_us, candidate_us)
        low, high, candidate = min(low, lower), min(high, upper), baseline / speedup
    return ShapeTime(
        shape=shape,
        speedup=speedup,
        ci=(low / SYSTEMATIC, high * SYSTEMATIC),
        baseline_us=baseline,
        candidate_us=candidate,
        samples=len(ratios),
    )


def combined(times: Sequence[ShapeTime]) -> dict[str, Any]:
    """A verdict's figures: geometric means over the shapes. Averaging the intervals' ends errs on the wide side."""
    mean = statistics.geometric_mean
    return {
        "speedup": mean(time.speedup for time in times),
        "ci": (mean(time.ci[0] for time in times), mean(time.ci[1] for time in times)),
        "baseline_us": mean(time.baseline_us for time in times),
        "candidate_us": mean(time.candidate_us for time in times),
        "shapes": tuple(times),
    }
