"""A trace's spans in lanes: a few for each rank, to draw, or one for each block too, for Perfetto."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from cuco_ray import wording
from cuco_ray.judge.profile import periods
from cuco_ray.model.profile import Span
from cuco_ray.model.trace import Event, Trace

_RESOLUTION = 100  # events that are nearer than this share of the step become one span
_TASKS = {"launch": "kernel", "library": "kernel", "collective": "collective", "copy": "copy"}
_EVENTS = {"work": "work", "send": "transfer", "fetch": "transfer", "wait": "wait", "sleep": "wait"}
_LANES = {"work": "work", "transfer": "transfers", "wait": "waits"}


def spans(trace: Trace) -> tuple[Span, ...]:
    found = list(_tasks(trace))
    groups = defaultdict[tuple[int, str], list[Event]](list)
    for event in trace.events:
        if kind := _EVENTS.get(event.kind):
            groups[event.rank, kind].append(event)
    for rank in range(trace.ranks):
        for kind, lane in _LANES.items():
            events = sorted(groups[rank, kind], key=lambda event: -event.start)
            for start, end in periods.union(events, trace.total_us / _RESOLUTION):
                within = [events.pop()]
                while events and events[-1].start <= end:
                    within.append(events.pop())
                found.append(_span(rank, lane, kind, _name(trace, within), start, end))
    return tuple(sorted(found, key=lambda span: span.rank))


def perfetto(trace: Trace) -> dict[str, Any]:
    """In Chrome's trace event format: a process for each rank, and a thread for each lane."""
    blocks = [
        _span(one.rank, f"block {one.block} {_LANES[kind]}", kind, _name(trace, [one]), one.start, one.end)
        for one in sorted(trace.events, key=lambda event: (event.block, event.start))
        if one.block >= 0 and (kind := _EVENTS.get(one.kind))
    ]
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank, "tid": 0, "args": {"name": f"rank {rank}"}}
        for rank in range(trace.ranks)
    ]
    threads: dict[tuple[int, str, int], tuple[int, float]] = {}  # each with its number, and its last span's end
    for span in (*spans(trace), *blocks):
        row = 0  # Perfetto drops a span that overlaps another of its thread
        while threads.get((span.rank, span.lane, row), (0, span.start_us))[1] > span.start_us:
            row += 1
        if (key := (span.rank, span.lane, row)) not in threads:
            threads[key] = (trace.ranks + len(threads), 0)
            where = {"ph": "M", "pid": span.rank, "tid": threads[key][0]}
            events.append(where | {"name": "thread_name", "args": {"name": span.lane}})
            events.append(where | {"name": "thread_sort_index", "args": {"sort_index": threads[key][0]}})
        threads[key] = (threads[key][0], span.end_us)
        times = {"ts": span.start_us, "dur": round(span.end_us - span.start_us, 3)}
        events.append(
            {"ph": "X", "name": span.name, "cat": span.kind, "pid": span.rank, "tid": threads[key][0]} | times
        )
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _tasks(trace: Trace) -> Iterator[Span]:
    for rank in range(trace.ranks):
        tasks = [task for task in trace.tasks if task.rank == rank]
        if tasks and (first := min(tasks, key=lambda task: task.start)).start > 0:
            yield _span(rank, first.stream, "wait", "the first launch", 0, first.start)
        for task in tasks:
            grid = f", {wording.count(task.blocks, 'block')} of {task.threads}" if task.blocks else ""
            yield _span(rank, task.stream, _TASKS[task.kind], task.name + grid, task.start, task.end)


def _span(rank: int, lane: str, kind: Any, name: str, start: float, end: float) -> Span:
    return Span(rank=rank, lane=lane, kind=kind, name=name, start_us=round(start, 3), end_us=round(max(start, end), 3))


def _name(trace: Trace, events: list[Event]) -> str:
    longest = max(events, key=lambda event: event.us)
    place = f", {trace.places[longest.site]}" if longest.site in trace.places else ""
    if longest.kind == "work":
        return f"work in {wording.count(len({event.block for event in events}), 'block')}"
    if longest.kind == "sleep":
        return f"sleep{place}"
    if longest.kind == "wait":
        whom = (
            ""
            if longest.peer < 0
            else " of its own rank"
            if longest.peer == longest.rank
            else f" of rank {longest.peer}"
        )
        return f"wait for {longest.label or 'a flag'}{whom}{place}"
    peers = ", ".join(map(str, sorted({event.peer for event in events if event.peer >= 0})))
    way = " and ".join(
        word for kind, word in (("send", "to"), ("fetch", "from")) if any(e.kind == kind for e in events)
    )
    return wording.size(sum(event.bytes for event in events)) + (f" {way} rank {peers}" if peers else "") + place
