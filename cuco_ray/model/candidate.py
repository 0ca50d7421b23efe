"""A kernel under judgement, and where it came from."""

import hashlib
from typing import Literal

from cuco_ray.model.base import Record
from cuco_ray.model.directive import Directive

Origin = Literal["baseline", "fast-path", "seed", "knobs", "llm"]


def source_hash(source: str) -> str:
    return hashlib.sha256(source.encode(errors="replace")).hexdigest()


class Candidate(Record):
    id: int
    island: int | None = None  # None for starting points, which every island gets
    parent: int | None = None
    origin: Origin
    operator: str = ""  # the mutation, a seed's file name, or the fusion rules
    model: str = ""
    directive: Directive | None = None
    source: str
    mate: int | None = None  # the other side of a crossover
    idea: str = ""  # what the model said that it would try, or the knobs that changed
    lessons: str = ""  # the model's running summary, when it was asked to renew it
    tokens: int = 0  # of its prompts and replies
