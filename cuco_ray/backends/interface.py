"""The seam between the search and whatever judges kernels."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from cuco_ray.judge import contract
from cuco_ray.model.candidate import source_hash
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.profile import Profile
from cuco_ray.model.trace import Trace
from cuco_ray.model.verdict import Depth, Verdict


@dataclass(frozen=True)
class Build:
    """A compiled kernel. It holds bytes, not a path, so that it can travel between nodes."""

    source: str
    binary: bytes
    notes: tuple[str, ...] = ()  # such as the compiler's warnings about spills
    resources: tuple[str, ...] = ()  # each CUDA kernel's registers, shared memory and spills
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def source_hash(self) -> str:
        return source_hash(self.source)

    @property
    def identity(self) -> str:
        """One source may have several binaries."""
        return hashlib.sha256(self.source_hash.encode() + self.binary).hexdigest()


class Evaluator(Protocol):
    """Owns a group of ranks and judges one build at a time."""

    def arch(self) -> str:
        """What to build for. Cheap, and works before `start`."""

    def prepare(self) -> None:
        """Get ahead with what `start` will need, while the baseline compiles. `start` reports any trouble."""
        return

    def start(self, baseline: Build) -> Hardware:
        """Check and time the baseline. Raises BaselineError or SetupError."""

    def judge(self, build: Build, depth: Depth = "quick", to_beat: float | None = None) -> Verdict:
        """Check and time a build. Sampling may stop early for one that cannot reach the speed-up `to_beat`."""

    def profile(self, build: Build | None, verdict: Verdict | None) -> tuple[Profile, Trace]:
        """Of the baseline, or of a build with the verdict that timed it. Raises InputError if it has none."""

    def close(self) -> None:
        """End every child process. Safe to call twice."""


class Backend:
    """A way to build and judge. A new one is a subclass, and its row in `backends.BACKENDS`."""

    uses_gpus = False  # its evaluators reserve them
    spans_nodes = True
    exports = True

    def __init__(self, job: Job) -> None:
        self.job = job

    def refusal(self, hardware: Hardware, source: str) -> Verdict | None:
        """From the text alone."""
        return contract.check_source(source, hardware)

    def compile(self, arch: str, source: str, *, native_gin: bool = False, tuning: bool = False) -> Build | Verdict:
        """A build for `tuning` may be one that serves many knob settings. It guides a search, and proves nothing."""
        raise NotImplementedError

    def compile_baseline(self, arch: str) -> Build | Verdict:
        return self.compile(arch, self.job.workload.baseline, native_gin=True)

    def precompile(self, arch: str, source: str, *, tuning: bool) -> None:
        """Into the cache, while nothing is being timed yet."""
        self.compile(arch, source, tuning=tuning)

    def evaluator(self, hosts: Sequence[Any] | None = None) -> Evaluator:
        """`hosts` has one entry for each node of a group that spans nodes."""
        raise NotImplementedError

    @property
    def wants_simulator(self) -> bool:
        """Whether the simulator looks for races in what this back end times."""
        return False
