"""The questions that diagnoses ask of a trace."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from cuco_ray.judge.profile import periods
from cuco_ray.judge.profile.bound import Rates
from cuco_ray.model.trace import Event, Task, Trace

WORK = ("compute", "memory", "fetch")
TRANSFER = ("link", "put", "collective", "copy", "fetch")
SYNC = ("fence", "signal", "flag")


@dataclass(frozen=True)
class Evidence:
    trace: Trace
    baseline: Trace
    rates: Rates
    roles: bool = False  # ranks are meant to do different things
    miniature: bool = False  # it stands for a larger step, whose bytes and trips weigh otherwise

    @property
    def total(self) -> float:
        return self.trace.total_us

    def on_path(self, *kinds: str, rank: int | None = None, task: int | None = None) -> list[Event]:
        return [e for e in self.trace.path if e.kind in kinds and rank in (None, e.rank) and task in (None, e.task)]

    def path_us(self, *kinds: str, rank: int | None = None, task: int | None = None) -> float:
        return sum(event.us for event in self.on_path(*kinds, rank=rank, task=task))

    def events(self, *kinds: str, rank: int | None = None, task: int | None = None) -> list[Event]:
        return [
            e for kind in kinds for e in self._kinds.get(kind, ()) if rank in (None, e.rank) and task in (None, e.task)
        ]

    def transfers(self, rank: int | None = None, task: int | None = None) -> list[Event]:
        return self.events("send", "fetch", rank=rank, task=task)

    def tasks(self, rank: int | None = None) -> list[Task]:
        return [task for task in self.trace.tasks if rank in (None, task.rank)]

    @cached_property
    def long_tasks(self) -> list[tuple[int, Task]]:
        """The kernels that are long enough to have a flaw worth naming, with their indices."""
        kernels = ((number, task) for number, task in enumerate(self.trace.tasks) if task.kind == "launch")
        return [(number, task) for number, task in kernels if task.end - task.start >= 0.03 * self.total]

    def computes(self, task: Task) -> bool:
        """It does more than meet its peers."""
        if task.kind != "launch":
            return task.kind == "library"
        return task.memory_bytes > 32 * task.blocks + 1024 if self.trace.path else task.blocks > 1

    def least(self, task: Task) -> float:
        """The cost below which a task's poor spread is not worth a word."""
        own = periods.length(self.tasks(task.rank))
        return self.total * (0.03 if task.end - task.start > own / 2 else 0.1)

    def tiled(self, rank: int | None = None) -> bool:
        """Its own kernels use the tensor cores. At small sizes, tiles are few, padded and unevenly shared out."""
        return any(task.tensor_flops and task.kind == "launch" for task in self.tasks(rank))

    def at(self, events: Iterable[Event]) -> str:
        """Where the most of their time is spent, to follow a verb."""
        times = Counter[str]()
        for event in events:
            if place := self.trace.places.get(event.site):
                times[place] += round(1000 * event.us) + 1
        return f" at {times.most_common(1)[0][0]}" if times else ""

    def share(self, us: float) -> str:
        return f"{us:.1f} µs ({us / self.total:.0%} of the step)"

    @cached_property
    def senders(self) -> list[int]:
        return sorted({event.rank for event in self.transfers()})

    @cached_property
    def stalls(self) -> list[float]:
        return [_stall(self.trace, rank) for rank in range(self.trace.ranks)]

    @cached_property
    def baseline_stalls(self) -> list[float]:
        return [_stall(self.baseline, rank) for rank in range(self.baseline.ranks)]

    @cached_property
    def _kinds(self) -> dict[str, list[Event]]:
        kinds: dict[str, list[Event]] = {}
        for event in self.trace.events:
            kinds.setdefault(event.kind, []).append(event)
        return kinds


def _stall(trace: Trace, rank: int) -> float:
    """How long a rank only waits for its peers, or has finished before them."""
    events = [event for event in trace.events if event.rank == rank]
    tasks = [task for task in trace.tasks if task.rank == rank]
    waits = [event for event in events if event.kind == "wait" and event.peer != rank]
    if not trace.path:  # a GPU does not say when blocks work, and one that waits holds up only itself
        blocks = {(event.task, event.block) for event in waits}
        each = [
            (task, periods.length(e for e in waits if (e.task, e.block) == (task, block))) for task, block in blocks
        ]
        stall = sum(us / min(trace.tasks[task].blocks or 1, trace.sms) for task, us in each)
        in_nccl = periods.length(task for task in tasks if task.kind == "collective")
        return min(stall, periods.length(waits)) + in_nccl + trace.total_us - periods.extent(tasks)[1]
    busy: list[Event | Task] = [event for event in events if event.kind in ("work", "sleep")]
    busy += [task for task in tasks if task.kind == "library"]
    return periods.length(waits, without=busy) + trace.total_us - periods.extent(tasks)[1]
