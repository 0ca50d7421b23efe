"""What a run asks of the machines that work for it. actors/ provides it on Ray."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from cuco_ray.llm import Source
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.plan import Plan
from cuco_ray.model.served import Served
from cuco_ray.model.settings.search import SearchSettings
from cuco_ray.store.journal import Journal

Say = Callable[[str], None]  # tells the user
Call = Callable[..., Awaitable[Any]]  # runs a function with its arguments elsewhere. Raises Fault
World = tuple[Job, Hardware, SearchSettings, Served | None]  # what an island is made of
Ask = Callable[[range, float, bool, World], Awaitable[list[Plan]]]  # an island's plans for the first of these ids

# Groups that agree in these can run the same build, and their times can be compared.
KIND = ("gpu", "arch", "timing", "ranks", "nodes", "sms", "shared_gpu", "lsa_team_size", "gin", "multimem", "nccl")


def kind_of(hardware: Hardware) -> tuple[object, ...]:
    return tuple(getattr(hardware, name) for name in KIND)


class Pool(Protocol):
    builders: int  # how many can work at once
    arch: Awaitable[str]  # known well before the first group has started

    @property
    def at_work(self) -> list[Hardware]:
        """An entry for each evaluator group that has started."""

    @property
    def busy_seconds(self) -> float:
        """Summed over the groups."""

    @property
    def waiting(self) -> bool:
        """For nodes that the cluster lacks."""

    async def open(self, job: Job, say: Say) -> None:
        """Begin to start the groups, which are replaced whenever they fail."""

    async def hardware(self, like: Hardware | None = None) -> list[Hardware]:
        """`at_work` once it has an entry, and only the kind of `like` if that comes. Raises if no group will start."""

    def builder(self) -> AbstractAsyncContextManager[Call]:
        """A free CPU. The function gets the job as its first argument."""

    def group(self, like: Hardware) -> AbstractAsyncContextManager[Call]:
        """A free group. The function gets its evaluator as its first argument. A Fault in the block replaces it."""

    def island(self, index: int, journal: Journal) -> Ask:
        """It hears every verdict from the journal."""

    def server(self) -> Source | None:
        """The source of replies, if that needs GPUs of the pool."""

    def check(self) -> None:
        """Raises SetupError if the pool itself is gone."""

    async def close(self) -> None: ...
