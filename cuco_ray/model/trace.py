"""The record of one step, from the simulator or a GPU. Times are microseconds since the ranks' common start.

A site is a place in the kernel's code. The simulator's runtime has a struct for `Task`, `Event` and `Flow`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Task:
    """An operation on a stream."""

    kind: str  # launch (a CUDA kernel), collective, copy or library
    name: str
    rank: int
    stream: str
    site: int
    start: float
    end: float
    blocks: int = 0
    threads: int = 0  # of each block
    # Only the simulator counts the rest.
    entry: int = 0  # the site where its CUDA kernel begins, if it was launched by address
    tensor_flops: float = 0  # scaled to bfloat16's rate
    instructions: float = 0
    memory_bytes: int = 0  # loaded from and stored to the rank's own memory
    longest_loop: int = 0  # the most loads and stores of one thread
    fences: int = 0  # the most of one thread that each follow a store of its own
    shares_memory: bool = False  # its blocks use shared memory


@dataclass(frozen=True)
class Event:
    """What a block does for a while: work, sleep, wait, send, fetch, or a barrier that is needless.

    A backoff is from any step: the shortest sleep at one site after a poll, from 0 to `end`.

    On the critical path it is the sum of some time at one site, from 0 to `end`. Its kind is then one of:

    host, launch               the host's calls; the gap before a kernel
    compute, memory, library   instructions; loads and stores; cuBLAS and the like
    fetch, link, put           loads from a peer; stores that queue for the link; GIN
    collective, copy           host NCCL; a copy engine
    fence, signal, flag        a fence's round trip; a signal on its way to a peer; setting and polling flags
    barrier, sleep             __syncthreads(), which is only counted; __nanosleep() or reading the clock
    """

    kind: str
    rank: int
    task: int  # an index, or -1
    block: int  # -1 outside a kernel
    peer: int  # or -1
    site: int
    start: float
    end: float
    count: int = 1  # how many it stands for; of a transfer, its messages
    bytes: int = 0
    accesses: int = 0  # the loads or stores that move them; none for a put or a copy
    threads: int = 0  # that make those
    scattered: int = 0  # of those, the ones whose first access leaves a gap to that of the thread before
    label: str = ""  # what a wait is for

    @property
    def us(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Flow:
    """What one site moves from one rank's memory to another's."""

    source: int
    target: int
    site: int
    bytes: int = 0
    repeated: int = 0  # of those, the bytes that had been moved from or to the same address before
    twice: int = 0  # and how many different addresses those have
    signals: int = 0
    reads: bool = False  # the target fetches them


@dataclass(frozen=True)
class Trace:
    ranks: int
    sms: int
    total_us: float
    tasks: Sequence[Task]
    events: Sequence[Event] = ()
    path: Sequence[Event] = ()  # the critical path, which only the simulator knows
    flows: Sequence[Flow] = ()  # likewise
    places: Mapping[int, str] = field(default_factory=dict)  # by site: such as "line 12"
    # By site: a launch's blocks and their threads at the workload's real sizes.
    widest_grids: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    chunks: Mapping[int, int] = field(default_factory=dict)  # by site: the bytes that a block moves at a time in put()
