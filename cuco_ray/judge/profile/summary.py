"""Puts a profile together."""

from collections import Counter
from typing import Any

from cuco_ray.judge.profile import periods, timeline
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.profile import BaselineTimes, Bound, Matrix, Profile, Traffic
from cuco_ray.model.trace import Trace

_WORTH = 1.1  # the least speed-up that pays for a search


def traffic_of(trace: Trace) -> Traffic:
    if not trace.path:
        return Traffic()
    sizes, messages, signals = (Counter[tuple[int, int]]() for _ in range(3))
    for flow in trace.flows:
        sizes[flow.source, flow.target] += flow.bytes
        signals[flow.source, flow.target] += flow.signals
    for event in trace.events:
        if event.kind in ("send", "fetch"):
            messages[(event.rank, event.peer) if event.kind == "send" else (event.peer, event.rank)] += event.count
    messages |= Counter(dict.fromkeys(+sizes, 1))

    def matrix(counts: Counter[tuple[int, int]]) -> Matrix:
        return tuple(tuple(counts[source, target] for target in range(trace.ranks)) for source in range(trace.ranks))

    return Traffic(link_bytes=matrix(sizes), link_messages=matrix(messages), link_signals=matrix(signals))


def padding(trace: Trace) -> int:
    """The bytes that tiles move only at small sizes, where they read a last row many times to fill themselves."""
    moved, repeated, twice = (sum(getattr(f, name) for f in trace.flows) for name in ("bytes", "repeated", "twice"))
    tiled = any(task.tensor_flops and task.kind == "launch" for task in trace.tasks)
    return repeated if tiled and twice < 0.1 * (moved - repeated) else 0


def of_baseline(
    hardware: Hardware, shape: str, trace: Trace, bound: Bound, total_us: float, excess_us: float = 0
) -> Profile:
    """`total_us` is the judged time. It leaves out `excess_us` of the traced step's compute."""
    share = min(_compute_us(trace) / trace.total_us, 1)
    compute = max((total_us + excess_us) * share - excess_us, 0) if trace.tasks else None
    traffic = dict(traffic_of(trace))
    times = BaselineTimes(
        total_us=total_us, compute_us=compute, comm_us=None if compute is None else total_us - compute, **traffic
    )
    where = {"timing": hardware.timing, "topology": hardware.topology, "shape": shape}
    return changed(Profile(**where, baseline=times, bound=bound, timeline=timeline.spans(trace), **traffic))


def of_kernel(baseline: Profile, trace: Trace, **fields: Any) -> Profile:
    own: dict[str, Any] = {"total_us": trace.total_us, "speedup": baseline.baseline.total_us / trace.total_us}
    own |= {"timeline": timeline.spans(trace), **dict(traffic_of(trace))}
    return changed(baseline, **own | fields)


def changed(profile: Profile, **fields: Any) -> Profile:
    """With all that follows from the new fields."""
    profile = profile.model_copy(update=fields)
    bound_us, total_us = min(profile.bound.us, profile.baseline.total_us), profile.total_us
    worth, advice = _advice(profile.baseline.total_us, profile.baseline.comm_us, bound_us)
    share = bound_us / total_us if total_us and total_us >= bound_us else None
    derived = {"bound_us": min(bound_us, total_us or bound_us), "share_of_bound": share}
    return profile.model_copy(update=derived | {"worth_searching": worth, "advice": advice})


def _compute_us(trace: Trace) -> float:
    """The gap before a task counts with it."""
    sending = {event.task for event in trace.events if event.kind in ("send", "fetch")}
    busy, ends = [], dict[int, float]()
    for number, task in sorted(enumerate(trace.tasks), key=lambda item: item[1].start):
        if task.kind != "collective" and not (task.kind == "copy" and number in sending):
            busy.append((min(ends.get(task.rank, 0), task.start), task.end))
        ends[task.rank] = max(ends.get(task.rank, 0), task.end)
    return periods.length(busy)


def _advice(total_us: float, comm_us: float | None, bound_us: float) -> tuple[bool, str]:
    most = f"a perfect kernel would be {total_us / bound_us:.2f}× as fast as the baseline"
    if total_us / bound_us < _WORTH:
        return False, f"Not worth a search: {most}."
    if comm_us is None:
        return True, f"Probably worth a search: {most}, if its arithmetic took no time."
    if total_us < _WORTH * (total_us - comm_us):
        return False, (
            f"Not worth a search: communication is only {comm_us / total_us:.0%} of the step, so hiding all of it "
            f"gains {total_us / (total_us - comm_us):.2f}×. Any more would have to come from faster compute."
        )
    return True, f"Worth a search: communication is {comm_us / total_us:.0%} of the step, and {most}."
