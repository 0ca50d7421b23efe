"""A profile as text for people."""

import textwrap
from itertools import groupby

from cuco_ray import wording
from cuco_ray.cli.describe import table
from cuco_ray.model.profile import Profile, Span, Traffic
from cuco_ray.wording import step_time

_COLUMNS, _MOST_RANKS = 72, 8
_MARKS = {"kernel": "#", "collective": "N", "copy": "C", "work": "=", "transfer": ">", "wait": "."}
_LEGEND = "# kernel  N host NCCL  C copy  = blocks at work  > transfer  . wait"


def profile(found: Profile, name: str) -> str:
    baseline, bound = found.baseline, found.bound
    split = ""
    if baseline.compute_us is not None and baseline.comm_us is not None:
        split = f": compute {step_time(baseline.compute_us)}, communication {step_time(baseline.comm_us)}"
    rows = [
        ("baseline", step_time(baseline.total_us) + split),
        ("bound", f"{step_time(found.bound_us)}: the most of arithmetic {bound.arithmetic_us:,.1f}, memory "
                  f"{bound.memory_us:,.1f} and links {bound.link_us:,.1f} µs, plus latency {bound.latency_us:.1f}"),
        ("kernel", _kernel(found)),
        ("projected", wording.projected(found.projection) if found.projection else ""),
        ("traffic", _traffic(found)),
        ("times", f"{wording.TIMINGS[found.timing]}, at shape {found.shape}"),
        ("on", found.topology),
        ("note", "\n".join(textwrap.fill(note, 100) for note in found.notes)),
    ]  # fmt: skip
    ending = found.advice if found.total_us is None else _diagnoses(found)
    return "\n\n".join(filter(None, [f"{name}\n{table(rows)}", _timeline(found), ending]))


def _kernel(found: Profile) -> str:
    if found.total_us is None or found.speedup is None:
        return ""
    share = wording.share_of_bound(found.share_of_bound)
    return f"{step_time(found.total_us)}, {wording.speedup(found.speedup)}: {share}"


def _traffic(found: Profile) -> str:
    def cell(traffic: Traffic, source: int, target: int) -> str:
        size, messages = traffic.link_bytes[source][target], traffic.link_messages[source][target]
        return f"{wording.size(size)} in {wording.count(messages, 'message')}" if size else "nothing"

    if not found.link_bytes:
        return ""
    pairs: dict[str, list[str]] = {}
    ranks, baseline = range(len(found.link_bytes)), found.baseline
    for source, target in ((source, target) for source in ranks for target in ranks if source != target):
        text = cell(found, source, target)
        if signals := found.link_signals[source][target]:
            text += f" and {wording.count(signals, 'signal')}"
        if found.total_us is not None and baseline.link_bytes:
            text += f" (baseline: {cell(baseline, source, target)})"
        pairs.setdefault(text, []).append(f"{source}→{target}")
    if len(pairs) == 1:
        return f"from each rank to each other: {next(iter(pairs))}"
    return "\n".join(f"{' '.join(names)}: {text}" for text, names in pairs.items())


def _timeline(found: Profile) -> str:
    if not (end := max((span.end_us for span in found.timeline), default=0)):
        return ""
    rows = []
    for (rank, lane), spans in groupby(_by_lane(found), key=lambda span: (span.rank, span.lane)):
        cells = [" "] * _COLUMNS
        for span in spans:
            first = min(round(span.start_us / end * _COLUMNS), _COLUMNS - 1)
            last = max(round(span.end_us / end * _COLUMNS), first + 1)
            cells[first:last] = _MARKS[span.kind] * (last - first)
        if rank < _MOST_RANKS:
            rows.append((f"rank {rank} {lane}", f"|{''.join(cells)}|"))
    scale = step_time(end)
    return table([*rows, ("", f"0{scale:>{_COLUMNS + 1}}\n{_LEGEND}")])


def _by_lane(found: Profile) -> list[Span]:
    lanes = list(dict.fromkeys((span.rank, span.lane) for span in found.timeline))
    return sorted(found.timeline, key=lambda span: lanes.index((span.rank, span.lane)))


def _diagnoses(found: Profile) -> str:
    def paragraph(head: str, text: str) -> str:
        return textwrap.fill(text, 110, initial_indent=head, subsequent_indent="   ")

    lines = [
        line
        for number, one in enumerate(found.diagnoses, 1)
        for line in (
            paragraph(f"{number}. ", one.finding),
            paragraph("   Evidence: ", one.evidence),
            paragraph("   Change: ", one.suggestion),
        )
    ]
    return "\n".join(lines) or "No flaw stands out."
