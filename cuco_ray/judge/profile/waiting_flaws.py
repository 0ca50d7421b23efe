"""Flaws that make a step wait: for a rank, at barriers and fences, or for the host."""

import statistics
from collections import defaultdict

from cuco_ray.judge.profile import periods
from cuco_ray.judge.profile.evidence import SYNC, Evidence
from cuco_ray.model.profile import Diagnosis
from cuco_ray.model.trace import Event
from cuco_ray.wording import count

_JITTER_US = 12  # ranks that share a GPU drift up to 9 µs apart with the same work
_DOING = {"sleep": "sleeps", "compute": "computes", "memory": "loads and stores", "fetch": "reads from peers"}


def _lateness(stalls: list[float], rank: int) -> float:
    return statistics.mean(stalls[:rank] + stalls[rank + 1 :]) - stalls[rank]


def _untiled_excess(step: Evidence, late: int) -> float:
    """How much longer than any other rank's its work outside the products takes."""
    plain = [e for e in step.events("work") if not step.trace.tasks[e.task].tensor_flops]
    times = [periods.length(e for e in plain if e.rank == rank) for rank in range(step.trace.ranks)]
    return times.pop(late) - max(times)


def _busy(step: Evidence, rank: int) -> float:
    """Until its last task begins, and from then on at work or asleep."""
    before = (0.0, max((task.start for task in step.tasks(rank) if task.kind != "collective"), default=0))
    libraries = [task for task in step.tasks(rank) if task.kind == "library"]
    return periods.length([before, *step.events("work", "sleep", rank=rank), *libraries])


def extra_tasks(step: Evidence) -> Diagnosis | None:
    """One rank alone runs something before its last task."""
    if step.roles or step.trace.ranks < 2:
        return None
    ranks = range(step.trace.ranks)
    counts = [sum(task.kind in ("launch", "library") for task in step.tasks(rank)) for rank in ranks]
    theirs = {sum(task.rank == rank for task in step.baseline.tasks) for rank in ranks}
    late = max(ranks, key=counts.__getitem__)
    if len(theirs) > 1 or counts.count(counts[late]) > 1:
        return None
    common = {task.name for task in step.tasks() if task.rank != late}
    extra = [task for task in step.tasks(late)[:-1] if task.name not in common and task.kind in ("launch", "library")]
    waiter = max(ranks, key=step.stalls.__getitem__)
    if not extra or (cost := periods.length(extra) + len(extra) * step.rates.launch_us / 3) < 0.05 * step.total:
        return None
    names = ", ".join(dict.fromkeys(task.name for task in extra))
    waits = f" Rank {waiter} waits {step.share(step.stalls[waiter])}." * (waiter != late)
    return _late(late, f"It alone runs {names} first, which takes {step.share(cost)}.{waits}", cost)


def late_rank(step: Evidence) -> Diagnosis | None:
    if step.trace.ranks < 2:
        return None
    late = min(range(step.trace.ranks), key=step.stalls.__getitem__)
    cost = _lateness(step.stalls, late)
    usual = 0.01 * step.baseline.total_us if step.trace.path else cost / 3  # a GPU's ranks always differ by some µs
    if step.roles or _lateness(step.baseline_stalls, late) > usual:
        cost = min(cost, step.path_us("sleep", rank=late))  # its work is meant to be more
    elif step.tiled() and cost < 0.3 * step.total:
        cost = min(cost, step.path_us("sleep", rank=late) + _untiled_excess(step, late))
    if step.trace.path:  # the last to be served waits longest, but nobody is late
        cost = min(cost, -3 * _lateness([_busy(step, rank) for rank in range(step.trace.ranks)], late))
    jitter = 2 * step.rates.link_latency_us if step.trace.path else min(_JITTER_US, 0.3 * step.total)
    if cost < max(0.1 * step.total, jitter):
        return None
    waiter = max(range(step.trace.ranks), key=step.stalls.__getitem__)
    waits = [event for event in step.events("wait", rank=waiter) if event.peer in (late, -1)]
    label = max(waits, key=lambda event: event.us).label if waits else ""
    evidence = (
        f"Rank {waiter} waits {step.share(step.stalls[waiter])}{step.at(waits)}{f' for {label}' if label else ''}"
    )
    if busy := max(step.on_path(*_DOING, rank=late), key=lambda event: event.us, default=None):
        where = step.at([busy]) if busy.kind == "sleep" else f" in {step.trace.tasks[busy.task].name}"
        evidence += f", while rank {late} {_DOING[busy.kind]} for {busy.us:.1f} µs{where}"
    return _late(late, f"{evidence}. Rank {late} itself waits {step.stalls[late]:.1f} µs.", cost)


def _late(rank: int, evidence: str, cost_us: float) -> Diagnosis:
    return Diagnosis(
        flaw="late rank",
        finding=f"Rank {rank} is late, and the others wait for this straggler.",
        evidence=evidence,
        suggestion=f"Remove rank {rank}'s delay, or share its extra work among all ranks, or let it signal first.",
        cost_us=cost_us,
    )


def needless_barriers(step: Evidence) -> Diagnosis | None:
    blocks = defaultdict[tuple[int, int], list[Event]](list)
    for event in step.events("needless"):
        blocks[event.rank, event.block].append(event)
    if not blocks:
        return None
    # A rank that comes early waits for more than the barrier, so the cheapest rank says what the barriers cost.
    ranks = {rank: own for (rank, _), own in sorted(blocks.items(), key=lambda item: periods.length(item[1]))}
    events = min(ranks.values(), key=periods.length)
    number = max(sum(event.peer == peer for event in events) for peer in {event.peer for event in events})
    # The first barrier after a transfer waits for it, which is not the barrier's cost.
    trip = number * step.rates.link_latency_us
    cost = min(max(periods.length(events), trip), 4 * trip)
    if cost < 0.03 * step.total:
        return None
    return Diagnosis(
        flaw="needless barrier",
        finding=f"{'A barrier' if number == 1 else f'{number} barriers'} between the ranks "
        f"{'is' if number == 1 else 'are'} needless.",
        evidence=f"Besides its first and its last, block {events[0].block} of rank {events[0].rank} stops at "
        f"{count(number, 'barrier')}{step.at(events)} after which it uses nothing that a peer has written or read. "
        "That "
        f"takes {step.share(cost)}.",
        suggestion="Remove the extra barriers. Wait once before touching a peer's memory, and once for the data "
        "that arrives.",
        cost_us=cost,
    )


def local_barriers(step: Evidence) -> Diagnosis | None:
    for number, task in step.long_tasks:
        if task.tensor_flops:
            continue
        waits = [event for event in step.events("wait", task=number) if event.peer == task.rank]
        meetings, cost = len(periods.union(waits)), step.path_us(*SYNC, task=number)
        meetings = max(meetings, sum(e.count for e in step.on_path("fence", task=number)) // 2 if waits else 0)
        if meetings >= 4 and cost >= 0.2 * step.total and len({event.block for event in waits}) > 1:
            return Diagnosis(
                flaw="local barriers",
                finding="The blocks of a rank stop at needless grid-wide barriers.",
                evidence=f"In {task.name} they wait for each other {meetings} times{step.at(waits)}, and "
                f"synchronising takes {step.share(cost)}.",
                suggestion="Give each block its own data from start to end, so that it need not wait for the others.",
                cost_us=cost,
            )
        barriers = step.on_path("barrier", task=number)
        stops, cost = sum(event.count for event in barriers), step.path_us("memory", "flag", task=number)
        if stops >= 32 and not task.shares_memory and cost >= 0.2 * step.total:
            return Diagnosis(
                flaw="local barriers",
                finding="A block stops at needless barriers, which keep its loads from overlapping.",
                evidence=f"{task.name} uses no shared memory, yet passes {stops} block barriers"
                f"{step.at([max(barriers, key=lambda event: event.count)])} in {step.share(cost)}.",
                suggestion="Take __syncthreads() out of the loop: only a signal needs one before it.",
                cost_us=cost / 2,
            )
    return None


def many_fences(step: Evidence) -> Diagnosis | None:
    task = max(step.tasks(), key=lambda task: task.fences, default=None)
    if not task or task.fences < 3 or task.longest_loop > 8 * task.fences:
        return None
    # The clock model lets fences in a row overlap, which a GPU does not.
    cost = min(max(step.path_us("fence"), task.fences * step.rates.link_latency_us), task.end - task.start)
    return Diagnosis(
        flaw="many fences",
        finding="Needless fences stall the threads: there is one after nearly every store.",
        evidence=f"A thread of {task.name} runs {task.fences} fences for {task.longest_loop} loads and stores"
        f"{step.at(step.on_path('fence'))}, and each waits for a round trip.",
        suggestion="Store everything first, synchronise the block, and let one thread fence and signal.",
        cost_us=cost,
    )


def sleeps(step: Evidence) -> Diagnosis | None:
    if (cost := step.path_us("sleep")) < 0.08 * step.total:
        return None
    return Diagnosis(
        flaw="sleep",
        finding="The step waits in a sleep or a timed loop when it could go on.",
        evidence=f"It sleeps for {step.share(cost)} on the critical path{step.at(step.on_path('sleep'))}.",
        suggestion="Remove the delay, and poll flags with a pause of at most 100 ns.",
        cost_us=cost,
    )


def sleepy_polls(step: Evidence) -> Diagnosis | None:
    """Modelled ranks are so punctual that a first poll succeeds. On GPUs it fails about every other time."""
    always = {event.site for event in step.events("sleep")}
    longest = max((e for e in step.events("backoff") if e.site not in always), key=lambda e: e.us, default=None)
    if not longest or longest.us < max(2, 0.2 * step.total):
        return None
    return Diagnosis(
        flaw="sleep",
        finding="A wait sleeps far too long between its polls, so it notices the peer's signal late.",
        evidence=f"Each poll that fails is followed by a sleep of {longest.us:.1f} µs{step.at([longest])}. Without "
        f"one, the whole step takes {step.total:.1f} µs.",
        suggestion="Poll with no sleep, or with one of at most 100 ns.",
        cost_us=min(longest.us / 2, step.total),
    )


def many_launches(step: Evidence) -> Diagnosis | None:
    rank = max(range(step.trace.ranks), key=lambda rank: len(step.tasks(rank)))
    tasks = step.tasks(rank)
    start, end = periods.extent(tasks)
    gaps = max(end - start - periods.length(tasks), step.path_us("host", "launch") - step.rates.launch_us)
    if not step.trace.path:  # a GPU's spans include their launches
        gaps += (len(tasks) - 1) * step.rates.launch_us
    if not tasks or gaps < 0.2 * step.total:
        return None
    names = ", ".join(list(dict.fromkeys(task.name for task in tasks))[:4])
    cause = f"The step is split into {len(tasks)} launches" if len(tasks) > 1 else "The host waits for the GPU"
    return Diagnosis(
        flaw="many launches" if len(tasks) > 1 else "host waits",
        finding=f"{cause}, so the GPU is often idle.",
        evidence=f"Rank {rank} runs {names}. Beyond one launch, the host and the gaps take {step.share(gaps)}.",
        suggestion="Do it all in one kernel that waits on the device, and never make the host wait for a stream.",
        cost_us=gaps / 2 if 1 < len(tasks) <= 4 else gaps,  # a few launches are mostly a sign of something else
    )
