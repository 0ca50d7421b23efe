"""A diagnosis, and its lines."""

from collections.abc import Callable
from typing import Literal

from cuco_ray.model.base import Record
from cuco_ray.model.hardware import Hardware


class Check(Record):
    name: str
    status: Literal["ok", "absent", "failed"]  # absent: a run can do without it
    detail: str
    cure: str = ""
    where: str = ""  # the node or nodes, on a cluster

    @property
    def label(self) -> str:
        return f"{self.name} ({self.where})" if self.where else self.name


class Diagnosis(Record):
    ready: bool  # no check failed
    conclusion: str
    checks: tuple[Check, ...]
    hardware: tuple[Hardware, ...] = ()  # of each group of ranks that started
    out: str | None = None  # the file to attach to a report


Tell = Callable[[Check], None]
