"""Flaws in how data travels between ranks."""

import itertools
from collections import Counter

from cuco_ray.judge.profile import periods
from cuco_ray.judge.profile.bound import Rates, link_us
from cuco_ray.judge.profile.evidence import SYNC, TRANSFER, WORK, Evidence
from cuco_ray.judge.profile.summary import padding, traffic_of
from cuco_ray.model.profile import Diagnosis, Profile, Traffic
from cuco_ray.model.trace import Event
from cuco_ray.wording import count, size

_EXCESS = 1.4  # times the baseline's traffic
_TINY_BYTES = 1024
_BULK_BYTES = 32 << 10  # from a rank; with less, a step is bound by latency
_LARGEST_TILE_BYTES = 128 * 256 * 4


def sent_twice(step: Evidence) -> Diagnosis | None:
    flows = step.trace.flows
    moved, repeated = sum(flow.bytes for flow in flows), sum(flow.repeated for flow in flows)
    needed = sum(flow.bytes for flow in step.baseline.flows)
    busiest, least = (link_us(traffic_of(trace).link_bytes, step.rates) for trace in (step.trace, step.baseline))
    if padding(step.trace):
        busiest, moved, repeated = busiest * (moved - repeated) / moved, moved - repeated, 0
    if repeated > 0.2 * moved and (moved > 1.2 * needed or not step.tiled()):
        worst = max(flows, key=lambda flow: flow.repeated)
        times, cost = moved / (moved - repeated), busiest * repeated / moved
        how = f"{size(repeated)} of them {'are read from' if worst.reads else 'go to'} an address for a second time"
    # Flags inside the data, or one trip in place of two, are worth twice the bytes while those cost less than a trip.
    elif (
        not step.miniature
        and moved > 1.2 * needed > 0
        and busiest > _EXCESS * least
        and busiest - least > _price_of_a_trip(step)
    ):
        worst = max(flows, key=lambda flow: flow.bytes)
        times, cost = busiest / least, busiest - least
        how = f"the busiest link needs {busiest:.1f} µs where {least:.1f} would do"
    else:
        return None
    how += f", most at {place}" if (place := step.trace.places.get(worst.site)) else ""
    return _redundant(times, moved, needed, how, max(cost, step.path_us(*TRANSFER, "memory") * (1 - 1 / times)))


def excess_traffic(profile: Profile, rates: Rates) -> Diagnosis | None:
    """From the bytes alone. It costs what it takes on the link that was timed, or on the one that is aimed at."""
    ours, theirs = profile.link_bytes, profile.baseline.link_bytes
    moved, needed, total_us = sum(map(sum, ours)), sum(map(sum, theirs)), profile.total_us or 0
    cost, how = link_us(ours, rates) - link_us(theirs, rates), "the excess keeps the links busy"
    if found := profile.projection:
        cost = max(cost, profile.baseline.total_us / found.speedup - total_us)
        how = f"on {found.link} that allows at most {found.allowed:.2f}×"
    worth_saying = cost > max(0.05 * total_us, 4 * rates.link_latency_us) and moved > _EXCESS * needed > 0
    return _redundant(moved / needed, moved, needed, how, cost) if worth_saying else None


def read_by_tiles(shape: str, ours: Traffic, theirs: Traffic, total_us: float) -> Diagnosis | None:
    """From the traffic at a real shape, for a step whose own shape has a single tile in a row."""
    moved, needed = (sum(map(sum, traffic.link_bytes)) for traffic in (ours, theirs))
    if not moved > _EXCESS * needed > 0:
        return None
    how = f"that is at shape {shape}, scaled up from smaller ones, where many tiles read the same rows of a peer"
    return _redundant(moved / needed, moved, needed, how, total_us * (1 - needed / moved))


def _redundant(times: float, moved: int, needed: int, how: str, cost_us: float) -> Diagnosis:
    often = "twice" if round(times, 1) == 2 else f"{times:.1f} times"
    return Diagnosis(
        flaw="data sent twice",
        finding=f"The same data is sent {often} over the link: the traffic is redundant.",
        evidence=f"A step moves {size(moved)} between ranks, against the baseline's {size(needed)}; {how}.",
        suggestion="Move each byte once: store it where it is needed, or fetch it into local memory and reuse that "
        "copy. Sum on the owner before passing a result on.",
        cost_us=cost_us,
    )


def _price_of_a_trip(step: Evidence) -> float:
    """What extra bytes may cost. Nothing, if the kernel pays for fences all the same."""
    return 0 if step.path_us("fence") else 4 * step.rates.link_latency_us


def tiny_chunks(step: Evidence) -> Diagnosis | None:
    def messages(event: Event) -> int:
        chunk = step.trace.chunks.get(event.site)
        return max(event.count, event.bytes // chunk) if chunk and event.accesses else event.count

    if not (transfers := step.transfers()):
        return None
    rank = max(step.senders, key=lambda rank: sum(map(messages, step.transfers(rank))))
    transfers = [event for event in transfers if event.rank == rank]
    number, moved = sum(map(messages, transfers)), sum(event.bytes for event in transfers)
    peers = len({event.peer for event in transfers})
    # Blocks work side by side, so only what one block or stream sends in a row adds up.
    rows = Counter[tuple[int, int, str]]()
    for event in transfers:
        rows[event.block, event.peer, event.kind] += messages(event)
    in_a_row, signals = max(rows.values()), sum(flow.signals for flow in step.trace.flows if flow.source == rank)
    if signals >= 64 * peers and moved / signals < 64 and signals > number:
        number, in_a_row = signals, signals
    if in_a_row < 4 or moved / number > _TINY_BYTES:
        return None
    start, end = periods.extent(transfers)
    cost = min(end - start, step.total) - moved / step.rates.link - 2 * step.rates.link_latency_us
    if step.tiled(rank):  # the time between messages may be well spent
        cost = min(cost, step.path_us(*SYNC, *TRANSFER, "host", "launch") * (1 - 4 / in_a_row))
        if cost < 0.25 * step.total:
            return None
    return Diagnosis(
        flaw="tiny chunks",
        finding=f"Data travels in tiny chunks of {size(moved / number)}, and each small message pays a fixed cost.",
        evidence=f"Rank {rank} moves {size(moved)} in {count(number, 'message')}{step.at(transfers)}, over "
        f"{step.share(end - start)}. The link would carry those bytes in {moved / step.rates.link:.1f} µs.",
        suggestion="Send fewer and larger chunks: raise the granularity to some KiB, and fence and signal once for "
        "each.",
        cost_us=max(cost, min(in_a_row * step.rates.link_latency_us / 4, step.total / 2)),
    )


def narrow_accesses(step: Evidence) -> Diagnosis | None:
    transfers = [event for event in step.transfers() if event.accesses]
    moved, accesses = sum(event.bytes for event in transfers), sum(event.accesses for event in transfers)
    if not accesses or moved / accesses > 2.5 or accesses < 4 * sum(event.threads for event in transfers):
        return None
    cost = sum(step.path_us(*WORK, task=task) for task in {event.task for event in transfers}) / 2
    if cost < 0.1 * step.total:
        return None
    return Diagnosis(
        flaw="narrow accesses",
        finding=f"Data travels in tiny pieces: each load or store to a peer moves only {moved / accesses:.0f} bytes.",
        evidence=f"{size(moved)} take {count(accesses, 'access', 'accesses')}{step.at(transfers)}.",
        suggestion="Move 16 bytes in each access (uint4, float4), with neighbouring threads at neighbouring addresses.",
        cost_us=cost,
    )


def scattered_accesses(step: Evidence) -> Diagnosis | None:
    transfers = [event for event in step.transfers() if event.accesses and 4 * event.scattered > 3 * event.threads]
    moved, accesses = sum(event.bytes for event in transfers), sum(event.accesses for event in transfers)
    if moved < max(_BULK_BYTES * step.trace.ranks, sum(event.bytes for event in step.transfers()) / 2):
        return None
    cost = sum(step.path_us(*WORK, "link", task=task) for task in {event.task for event in transfers}) / 2
    if cost < 0.1 * step.total:
        return None
    return Diagnosis(
        flaw="uncoalesced",
        finding="The loads or stores to peers are uncoalesced: neighbouring threads use addresses that lie far apart.",
        evidence=f"{size(moved)} move{step.at(transfers)} in pieces of {moved / accesses:.0f} bytes, each in a "
        "32-byte sector of its own, so a warp's access becomes up to 32 transactions.",
        suggestion="Let thread t of a warp take element t, and stride by the block's width. Transpose through shared "
        "memory if the layout demands it.",
        cost_us=cost,
    )


def few_senders(step: Evidence) -> Diagnosis | None:
    found = []
    for number, task in step.long_tasks:
        if not (transfers := [event for event in step.transfers(task=number) if event.accesses]):
            continue
        threads = {e.block: e.threads for e in sorted(transfers, key=lambda event: event.threads)}
        start, end = periods.extent(transfers)
        moved, each = sum(e.bytes for e in transfers), sum(e.accesses for e in transfers) / sum(threads.values())
        if task.tensor_flops and sum(threads.values()) > max(task.blocks, 32):
            continue  # spare warps send beside the product
        if 4 * sum(threads.values()) > task.blocks * task.threads or each < 4 or moved < _TINY_BYTES:
            continue
        cost = min(step.path_us(*WORK, task=number), end - start - moved / step.rates.link)
        if cost >= 0.08 * step.total:
            found.append(
                Diagnosis(
                    flaw="few senders",
                    finding=f"The transfer is serialised: only {count(sum(threads.values()), 'thread')} in "
                    f"{count(len(threads), 'block')} move the data, one piece after another, while the rest are idle.",
                    evidence=f"In {task.name}, of {task.blocks * task.threads} threads, rank {task.rank} moves "
                    f"{size(moved)}{step.at(transfers)} in {step.share(end - start)}. The link would need "
                    f"{moved / step.rates.link:.1f} µs.",
                    suggestion="Spread the transfer over all blocks and warps, each with several 16-byte accesses "
                    "in flight.",
                    cost_us=cost,
                )
            )
    return max(found, key=lambda one: one.cost_us, default=None)


def _in_turn(windows: list[periods.Period], slack: float) -> bool:
    return len(windows) > 1 and all(first[1] - slack <= then[0] for first, then in itertools.pairwise(sorted(windows)))


def ranks_take_turns(step: Evidence) -> Diagnosis | None:
    windows = {rank: periods.extent(step.transfers(rank)) for rank in step.senders}
    if step.roles or not _in_turn(list(windows.values()), step.rates.link_latency_us):
        return None
    order = sorted(windows, key=windows.__getitem__)
    # Each has waited for the one before, and none was merely late.
    for before, rank in itertools.pairwise(order):
        waits = [event for event in step.events("wait", rank=rank) if event.peer != rank]
        if periods.length([windows[before]], without=waits) > (windows[before][1] - windows[before][0]) / 2:
            return None
    times = ", ".join(f"rank {rank} from {windows[rank][0]:.1f} to {windows[rank][1]:.1f} µs" for rank in order[:4])
    return Diagnosis(
        flaw="ranks take turns",
        finding="The transfers are serialised: the ranks send one after another, each waiting for the one before.",
        evidence=f"No two ranks move data at once: {times}.",
        suggestion="Let all ranks send at the same time, and wait only for data that a rank needs next.",
        cost_us=windows[order[-1]][1] - windows[order[0]][1],
    )


def peers_in_turn(step: Evidence) -> Diagnosis | None:
    for rank in step.senders:
        transfers = step.transfers(rank)
        peers = sorted({event.peer for event in transfers})
        # Blocks drift apart, so one block's order is what shows.
        first = [event for event in transfers if event.block == transfers[0].block]
        windows = [periods.extent(own) for peer in peers if (own := [e for e in first if e.peer == peer])]
        if not _in_turn(windows, 0) or step.tiled(rank):
            continue
        start, end = periods.extent(transfers)
        moved = sum(event.bytes for event in transfers)
        cost = end - start - moved / step.rates.link - step.rates.link_latency_us
        if cost >= 0.04 * step.total:
            return Diagnosis(
                flaw="peers in turn",
                finding="The transfers are serialised: a rank serves one peer at a time, and waits before the next.",
                evidence=f"Rank {rank}'s transfers with {count(len(peers), 'peer')}{step.at(transfers)} never overlap, "
                f"and take {step.share(end - start)}. The link would need {moved / step.rates.link:.1f} µs.",
                suggestion="Start the transfers to all peers before any fence, signal or wait, and wait once at "
                "the end.",
                cost_us=cost,
            )
    return None


def no_overlap(step: Evidence) -> Diagnosis | None:
    senders = {step.trace.tasks[event.task].site for event in step.transfers() if event.task >= 0}
    found, fused = [], senders & {task.site for task in step.tasks() if task.tensor_flops}
    for rank in range(step.trace.ranks):
        own = step.transfers(rank)
        tasks = {number: task for number, task in enumerate(step.trace.tasks) if task.rank == rank}
        moving = {event.task for event in own} & tasks.keys()
        sending = periods.union([*own, *(task for task in tasks.values() if task.kind == "collective")])
        # Tasks that only compute, and what the others do before their first transfer or after their last.
        apart = [task for number, task in tasks.items() if number not in moving and step.computes(task)]
        within = [e for number in moving if _could_interleave(step, number) for e in step.events("work", task=number)]
        alone, exposed = periods.length([*apart, *within], without=sending), periods.length(sending)
        hidden = periods.length([*apart, *within]) - alone
        if fused:  # small kernels come with that, and a rank may have nothing to send
            apart = [task for task in apart if (task.tensor_flops or task.kind == "library") and task.site not in fused]
            alone = min(alone, periods.length([*apart, *within]))
        if apart and periods.length(apart, without=sending) > 0.9 * periods.length(apart):
            cost = min(alone + step.rates.launch_us / 3, exposed)  # with the gap between two tasks
            least = 0.04
        else:
            # To start on data before all of it has arrived takes more signals, which must be worth their price.
            first = periods.length([*apart, *within], without=[(sending[0][0], step.total)]) if sending else 0
            cost, least = min(alone, exposed) * (alone > hidden), 0.15 if 2 * first > alone else 0.33
        if cost >= least * step.total:
            found.append(
                Diagnosis(
                    flaw="no overlap",
                    finding="Computation and communication are serialised: the transfer does not overlap the compute.",
                    evidence=f"Rank {rank} computes for {step.share(alone)} with its link idle, and transfers"
                    f"{step.at(own)} for {step.share(exposed)}.",
                    suggestion="Fuse them: send each piece as soon as it is computed, and use each as soon as it "
                    "arrives.",
                    cost_us=cost,
                )
            )
    return max(found, key=lambda one: one.cost_us, default=None)


def host_collectives(step: Evidence) -> Diagnosis | None:
    def exposed(rank: int) -> float:
        calls = [task for task in step.tasks(rank) if task.kind == "collective"]
        return periods.length(calls, without=[task for task in step.tasks(rank) if task.kind != "collective"])

    rank = min(range(step.trace.ranks), key=exposed)  # the others also wait for it
    names = [task.name for task in step.tasks(rank) if task.kind == "collective"]
    cost = min(
        exposed(rank) - link_us(traffic_of(step.trace).link_bytes, step.rates), len(names) * step.rates.launch_us
    )
    if cost < 0.1 * step.total:
        return None
    return Diagnosis(
        flaw="host collective",
        finding="The step stops for host NCCL: the transfer is serialised with all else, and pays NCCL's own latency.",
        evidence=f"Rank {rank} runs nothing but {count(len(names), 'call')} of {', '.join(dict.fromkeys(names))} for "
        f"{step.share(exposed(rank))}.",
        suggestion="Move the transfer into the kernel that makes or uses its data. `cuco-ray transform` gives a start.",
        cost_us=cost,
    )


def _could_interleave(step: Evidence, number: int) -> bool:
    """A block that has a single tile must compute it before it can send it."""
    task, sent = step.trace.tasks[number], Counter[tuple[int, int]]()
    if not task.tensor_flops:
        return task.kind == "launch"
    for event in step.transfers(task=number):
        sent[event.block, event.peer] += event.bytes
    return max(sent.values()) > 2 * _LARGEST_TILE_BYTES
