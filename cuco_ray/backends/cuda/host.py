"""One node of an evaluator group. Arguments and results are picklable, so a Ray actor can stand in for it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, TypeVar

from cuco_ray.backends import cache
from cuco_ray.backends.cuda import devices, toolchain
from cuco_ray.backends.cuda.plans import Batch, Setting
from cuco_ray.backends.cuda.session import Results, Session
from cuco_ray.backends.cuda.team import Team
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.backends.cuda.turns import turn_on
from cuco_ray.errors import SetupError
from cuco_ray.judge.oracle import Oracle
from cuco_ray.model.job import Job

T = TypeVar("T")


class HostLost(Exception):
    """Raised by a stand-in whose node is gone."""


@dataclass(frozen=True)
class Inventory:
    gpus: list[devices.Gpu]
    links: list[str]
    nccl: str


class Host:
    """Holds a session for each team. A method that fails returns its Trouble, which then crosses Ray unchanged."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._sessions: dict[Team, Session] = {}

    def inventory(self) -> Inventory:
        gpus = devices.visible_gpus()
        if not gpus:
            raise SetupError("No NVIDIA GPU is visible here. Check nvidia-smi, or use --backend sim.")
        return Inventory(gpus, devices.describe_links(gpus), toolchain.find().nccl_version)

    def spawn(self, team: Team, arch: str, baseline: bytes, node: int) -> str | Trouble:
        """Start this node's runners. Node 0 returns the NCCL id that all then `join` with."""

        def spawn() -> str:
            session = self._sessions[team] = Session(self._job, team, node, arch, baseline)
            _ = self._cupy  # its import takes about as long as the runners' start
            try:
                session.crew.wait_until_up()
                return "" if node else session.crew.new_nccl_id()
            except Trouble as trouble:
                raise Trouble.machine(f"The runner does not start. {trouble}") from None

        return self._attempt(spawn)

    def join(self, team: Team, nccl_id: str) -> dict[str, Any] | Trouble:
        return self._attempt(lambda: self._sessions[team].join(nccl_id))

    def measure_link(self, team: Team) -> dict[str, float] | Trouble:
        return self._attempt(lambda: self._sessions[team].crew.arrange("link")[0])

    def load(self, team: Team, binary: bytes, setting: Setting) -> Trouble | None:
        return self._attempt(lambda: self._sessions[team].load(binary, setting))

    def unload(self, team: Team) -> Trouble | None:
        return self._attempt(lambda: self._sessions[team].unload())

    def stock(self, team: Team, batch: Batch) -> Trouble | None:
        return self._attempt(lambda: self._sessions[team].stock(batch, self._cupy))

    def run(self, team: Team, batch: Batch, stocked: bool) -> Results | Trouble:
        def run() -> Results:
            # The nodes of a group wait for each other, so they must not wait for a turn as well.
            with turn_on(self._uuids if team.nodes == 1 else ()):
                if not stocked:
                    self._sessions[team].stock(batch, self._cupy)
                return self._sessions[team].run(batch, self._cupy, self._oracle)

        return self._attempt(run)

    def close(self, team: Team | None = None) -> None:
        for key in list(self._sessions) if team is None else [team]:
            if session := self._sessions.pop(key, None):
                session.close()
        self.release_memory()

    def release_memory(self) -> None:
        """CuPy keeps what it has freed, and the runners may need it."""
        if "_cupy" in vars(self):
            self._cupy.get_default_memory_pool().free_all_blocks()

    @cached_property
    def _cupy(self) -> ModuleType:
        os.environ.setdefault("CUPY_CACHE_DIR", str(cache.root() / "cupy"))
        try:
            import cupy
        except ImportError as error:
            raise SetupError(
                f"CuPy does not load ({error}). Install the `cuda` extra: pip install '.[cuda]'."
            ) from None
        return cupy

    @cached_property
    def _uuids(self) -> list[str]:
        return [gpu.uuid for gpu in devices.visible_gpus()]

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self._job.workload, self._cupy)

    def _attempt(self, work: Callable[[], T]) -> T | Trouble:
        try:
            return work()
        except Trouble as trouble:
            return Trouble(*trouble.args)  # without the traceback, which would keep GPU arrays alive
        except (MemoryError, OSError, RuntimeError) as error:  # CuPy's and CUDA's errors are of the first and last kind
            return Trouble.machine(f"{type(error).__name__}: {error}")
