"""Flaws in how much work a kernel does, and how it is spread over the SMs."""

from collections import Counter, defaultdict

from cuco_ray.judge.profile import periods
from cuco_ray.judge.profile.evidence import WORK, Evidence
from cuco_ray.model.profile import Diagnosis
from cuco_ray.model.trace import Event
from cuco_ray.wording import count, size

_ENOUGH_THREADS = 128  # on an SM
_HANDSHAKE_THREADS = 64  # a kernel of no more only meets its peers


def few_blocks(step: Evidence) -> Diagnosis | None:
    found, sms = [], step.trace.sms
    for number, task in step.long_tasks:
        # A grid that grows with the sizes is small only because these are.
        blocks, threads = map(max, (task.blocks, task.threads), step.trace.widest_grids.get(task.site, (0, 0)))
        used = min(blocks / sms, blocks * threads / (sms * _ENOUGH_THREADS))
        beside = [other for other in step.tasks(task.rank) if other is not task and other.kind != "collective"]
        if not step.trace.path:
            if task.blocks * task.threads <= _HANDSHAKE_THREADS:
                continue  # its waits may have no probes
            waits = step.events("wait", task=number)
            busy = periods.length([task], without=[*waits, *beside]) - 2 * step.rates.launch_us
        elif task.tensor_flops or (task.longest_loop > 2 and step.computes(task)):
            busy = periods.length(step.events("work", task=number), without=beside)
        else:
            continue
        if used > 0.5 or (cost := busy * (1 - used)) < step.least(task):
            continue
        idle = 2 * blocks <= sms
        found.append(
            Diagnosis(
                flaw="too few blocks" if idle else "too few threads",
                finding=f"{task.name} has too few blocks, so most SMs are idle."
                if idle
                else f"{task.name} has too few threads to hide the latency of its loads: occupancy is low.",
                evidence=f"It runs {count(task.blocks, 'block')} of {task.threads} threads on {sms} SMs, and works "
                f"for {step.share(busy)}.",
                suggestion="Launch at least ctx.sms blocks of 256 threads or more, and spread the work over all of "
                "them.",
                cost_us=cost,
            )
        )
    return max(found, key=lambda one: one.cost_us, default=None)


def uneven_blocks(step: Evidence) -> Diagnosis | None:
    found = []
    for number, task in step.long_tasks:
        # With few tiles, some blocks of a product have none.
        if task.tensor_flops or task.blocks < 2 or task.longest_loop <= 8:
            continue
        blocks = defaultdict[int, list[Event]](list)
        for event in step.events("work", task=number):
            blocks[event.block].append(event)
        times = {block: periods.length(events) for block, events in blocks.items()}
        slowest = max(times, key=times.__getitem__, default=0)
        most, mean = times.get(slowest, 0), sum(times.values()) / min(task.blocks, step.trace.sms)
        fetched = Counter[int]()
        for event in step.events("fetch", task=number):
            fetched[event.block] += event.bytes
        if 0 < fetched[slowest] <= 1.25 * fetched.total() / task.blocks:
            continue  # it has its fair share, and only comes last in the link's queue
        others = max((us for block, us in times.items() if block != slowest), default=0)
        least = step.least(task) if most > 2 * others else 0.12 * step.total
        if most >= min(1.8 * mean, 2 * others) and (cost := most - mean) >= least:
            found.append(
                Diagnosis(
                    flaw="uneven blocks",
                    finding=f"Too few blocks of {task.name} do the work: it is unbalanced, and the other SMs are idle.",
                    evidence=f"Block {slowest} of rank {task.rank} works for {step.share(most)}, and the mean of its "
                    f"{task.blocks} blocks is {mean:.1f} µs.",
                    suggestion="Give every block an equal share, with a grid-stride loop or a shared counter of tiles.",
                    cost_us=cost,
                )
            )
    return max(found, key=lambda one: one.cost_us, default=None)


def extra_work(step: Evidence) -> Diagnosis | None:
    ours, theirs = step.trace.tasks, step.baseline.tasks
    if any(task.tensor_flops for task in (*ours, *theirs)):  # tiles pad small sizes, and read their operands again
        return None
    moved, needed = (sum(task.memory_bytes for task in tasks) for tasks in (ours, theirs))
    if needed and moved > 2 * needed and (cost := step.path_us(*WORK) * (1 - needed / moved)) >= 0.1 * step.total:
        return Diagnosis(
            flaw="extra work",
            finding="The kernel makes redundant passes over its own memory.",
            evidence=f"The ranks load and store {size(moved)} of their own memory, and the baseline {size(needed)}.",
            suggestion="Read each input once and store each result once, where it belongs, with no staging copy.",
            cost_us=cost,
        )
    run, needs = (sum(task.instructions for task in tasks) for tasks in (ours, theirs))
    computes = sum(event.us for event in step.baseline.path if event.kind in WORK) > 0.1 * step.baseline.total_us
    if (
        computes
        and needs
        and run > 4 * needs
        and (cost := step.path_us("compute") * (1 - needs / run)) >= 0.25 * step.total
    ):
        return Diagnosis(
            flaw="extra work",
            finding="The kernel does redundant computation.",
            evidence=f"It runs {run / needs:.1f} times the baseline's instructions, and computing takes "
            f"{step.share(step.path_us('compute'))}.",
            suggestion="Compute each value once, on one rank, and take divisions and repeated work out of the loops.",
            cost_us=cost,
        )
    return None
