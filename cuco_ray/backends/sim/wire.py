"""The records that travel to and from the simulator's process. The runtime's structs are generated from them.

Times are in microseconds, and rates per microsecond. A site is an address in the kernel's library.
"""

import dataclasses
import itertools
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cuco_ray import templating
from cuco_ray.model.trace import Event, Flow, Task


@dataclass(frozen=True)
class MachineModel:
    ranks: int
    team_size: int
    sms: int
    gin: bool
    multimem: bool
    peer_atomics: bool
    graph: bool
    seed: int
    scratch_bytes: float
    # Of one SM
    clock: float
    lanes: float
    tensor_flops: float
    memory_bandwidth: float
    cache_bandwidth: float
    memory_latency: float
    # Of one rank
    lsa_latency: float
    lsa_bandwidth: float
    gin_latency: float
    gin_bandwidth: float
    host_launch: float
    host_call: float
    launch_gap: float
    collective_latency: float


@dataclass(frozen=True)
class TensorLayout:
    name: str
    capacity: int
    ordinary: bool
    constant: bool
    input_on: int  # a bit for each rank
    output_on: int


@dataclass(frozen=True)
class Feed:
    """The sizes and inputs of a step."""

    poison: int
    dims: dict[str, int]
    bytes: list[int]  # by tensor
    offsets: list[int]  # into the file of inputs, by rank and tensor


@dataclass(frozen=True)
class Cue:
    """What the runtime does in a step."""

    number: int
    feed: int
    instance: int = 0
    aligned: bool = False  # all ranks first come to rest
    timed: bool = False  # aligned after the inputs are in place
    optional: bool = False  # left out once `optional_work` is used up
    new_weights: bool = False  # the constant inputs change, and ordinary ones move
    prepare: bool = False  # this instance has yet to see them
    keep_outputs: bool = False  # from the last step, in place of poison
    jitter: bool = False  # blocks, warps and transfers are delayed at random
    late: int = -1  # these four are a rank, or none: delayed before the step,
    slow: int = -1  # during it,
    lagging: int = -1  # after it,
    paused: int = -1  # or at its synchronising accesses
    pause_site: int = 0  # only at this one
    pause_block: int = -1  # only in its first block (0) or its last (1)
    ageing: bool = False  # the kernel's counters are watched, and moved forward afterwards


@dataclass(frozen=True)
class Ageing:
    horizon: int = 0  # in steps
    edges: Sequence[int] = ()  # values at which a counter may turn over, besides powers of two
    every_bit: bool = False  # no jump passes a power of two
    until: int = 0  # if given, the ageing steps end at this age


@dataclass(frozen=True)
class Mode:
    work_limit: float  # work is roughly the nanoseconds of CPU time, but the same on every run
    optional_work: float = 0
    ageing: Ageing = field(default_factory=Ageing)
    scouting: bool = False  # it only notes which code is reached: no inputs, no race check, no library calls
    skipped_launches: int = 0  # of each rank, when scouting
    counting: bool = False  # no race check, since only the trace is wanted
    tracing: bool = False  # the first timed step is recorded, which changes no result


@dataclass(frozen=True)
class Plan:
    machine: MachineModel
    mode: Mode
    tensors: list[TensorLayout]
    roles: dict[str, int]  # a bit for each rank
    largest_dims: dict[str, int]
    feeds: list[Feed]
    steps: list[Cue]


@dataclass(frozen=True)
class Output:
    step: int
    rank: int
    tensor: int
    offset: int  # into the file of outputs


@dataclass(frozen=True)
class PausePoint:
    feed: int
    rank: int
    site: int
    in_blocks: bool  # a kernel of several blocks reaches it


@dataclass(frozen=True)
class Jump:
    step: int  # the first after it
    skipped: int  # steps, by this jump and the earlier ones


@dataclass(frozen=True)
class Launched:
    site: int
    entry: int
    blocks: int
    threads: int


@dataclass(frozen=True)
class Report:
    cause: str = ""  # of the finding, if any
    message: str = ""
    failed_step: int = -1
    in_one_block: bool = False  # the finding is a race between threads of one block
    refused: bool = False  # the finding is the kernel's own: an exception or an assertion
    outputs: Sequence[Output] = ()
    microseconds: float = 0  # of the timed step, on the slowest rank
    work: int = 0
    blocks: Sequence[int] = ()  # the sites of the basic blocks that ran
    shared_sites: Sequence[int] = ()  # those that ran and that synchronise or touch a peer
    pause_points: Sequence[PausePoint] = ()
    unfinished_launch: int = -1  # the first one, when scouting
    launches: int = 0  # the most of any rank, if its host has enqueued all its steps
    counters: int = 0  # words of the kernel's state that grow with each step
    narrow_paces: Sequence[int] = ()  # what those of up to 32 bits grow by in a step, rounded up; each value once
    jumps: Sequence[Jump] = ()
    turnovers: Sequence[int] = ()  # the ages at which a counter wrapped, changed its sign or left its course
    aged: bool = False  # every counter has been taken to the horizon
    opaque: str = ""  # work that was not carried out, so that the outputs mean nothing
    grids: Sequence[Launched] = ()  # when scouting
    tasks: Sequence[Task] = ()  # these four are the trace
    events: Sequence[Event] = ()
    path: Sequence[Event] = ()
    flows: Sequence[Flow] = ()


_RECORDS: tuple[type, ...] = (MachineModel, TensorLayout, Feed, Cue, Ageing, Mode, Plan, Output, PausePoint, Jump)
_RECORDS += (Launched, Task, Event, Flow, Report)
_SCALARS = {int: "int64_t", float: "double", bool: "bool", str: "std::string"}
_CONTAINERS = {list: "std::vector", Sequence: "std::vector", dict: "std::map"}

decode = TypeAdapter(Report).validate_json


def header() -> str:
    """The text of records.h."""

    def spelt(kind: Any) -> str:
        if container := typing.get_origin(kind):
            return f"{_CONTAINERS[container]}<{', '.join(map(spelt, typing.get_args(kind)))}>"
        return _SCALARS.get(kind, kind.__name__)

    records = {kind.__name__: {one.name: spelt(one.type) for one in dataclasses.fields(kind)} for kind in _RECORDS}
    return (
        templating.environment(Path(__file__).with_name("runtime")).get_template("records.h.j2").render(records=records)
    )


def encode(plan: Plan) -> str:
    """What `read` in runtime/wire.h takes."""

    def words(value: Any) -> Iterator[object]:
        if isinstance(value, str | int | float):
            yield int(value) if isinstance(value, bool) else value
            return
        if isinstance(value, list | tuple | dict):
            yield len(value)
        parts = vars(value).values() if dataclasses.is_dataclass(value) else value
        for part in itertools.chain(*parts.items()) if isinstance(parts, dict) else parts:
            yield from words(part)

    return " ".join(map(str, words(plan)))
