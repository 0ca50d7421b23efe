"""Runs checks of one kernel on the simulator, each on as few SMs as will do, and keeps what they have covered."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.ladder import MINIATURE_BYTES
from cuco_ray.backends.sim.lines import files_of, inlined_at, name_lines
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.backends.sim.session import Outcome, simulate
from cuco_ray.backends.sim.simulation import UNCHECKED, Cued, Result, Simulation
from cuco_ray.errors import BaselineError
from cuco_ray.judge import plan, sizes
from cuco_ray.judge.cases import Case
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.plan import Draw, Step, Values
from cuco_ray.judge.sizes import Sizes
from cuco_ray.model.job import Job
from cuco_ray.model.workload import Range

MAX_BYTES_PER_RANK = 32 << 20
FEWEST_SMS = 2

# A GPU rounds otherwise, and its own judge knows.
_ROUNDING = ("imprecise", "ranks differ", "not deterministic", "not batch invariant")

Steps = tuple[Step, ...]
_Loaded = tuple[str, bytes]  # a build's source and binary


class Failed(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Request(NamedTuple):
    """The arguments of Inspection.run."""

    shape: str
    ranks: int
    steps: Sequence[Step]
    how: wire.Mode | None = None
    sms: int | None = None


class _Run:
    """One process of the simulator. It may start early, on another core; all else stays in the caller's thread."""

    def __init__(self, simulation: Simulation, build: _Loaded, machine: Machine, steps: Steps, how: wire.Mode) -> None:
        self._simulate = partial(simulation.simulate, Build(*build), machine, steps)
        self._judge, self._how = partial(simulation.result, machine, steps), how
        self._started: dict[float, Future[Outcome]] = {}  # by the limit on work, like the next
        self._results: dict[float, Result] = {}

    def start(self, pool: Executor, limit: float) -> None:
        if not self._known(limit) and limit not in self._started:
            self._started[limit] = pool.submit(self._within, limit)

    def result(self, limit: float, ignored: Sequence[str]) -> Result:
        if not (result := self._known(limit)):
            started = self._started.pop(limit, None)
            result = self._judge(started.result() if started and not started.cancel() else self._within(limit), ignored)
            if result.finding and result.finding.cause == "machine":
                raise Failed(result.finding)
            self._results[limit] = result
        return result

    def _within(self, limit: float) -> Outcome:
        return self._simulate(replace(self._how, work_limit=limit))

    def _known(self, limit: float) -> Result | None:
        """A limit that a run has not reached makes no difference to it."""
        passed = (one for one in self._results.values() if not one.report.cause and one.report.work <= limit)
        return self._results.get(limit) or next(passed, None)


class Setup:
    """What the kernels of a job share: the machine that they are judged for, and the inputs of the latest checks."""

    def __init__(self, job: Job, home: Machine, baseline: Build | None) -> None:
        self.job, self.home, self.baseline = job, home, baseline
        self.beside_gpu = job.backend != "sim"
        self.listed = job.workload.shapes
        size = job.workload.bytes_per_rank("sim", home.ranks)
        self.small = [name for name in self.listed if job.workload.bytes_per_rank(name, home.ranks) <= 2 * size]
        # The final check repeats much of the full one.
        self.run, self.scout = lru_cache(128)(_Run), lru_cache(256)(self._scout)
        self.simulation = lru_cache(48)(self._simulation)

    def shape_of(self, dims: Mapping[str, int | Range]) -> str:
        """The name of a shape, which need not be a listed one."""
        shapes = self.job.workload.shapes
        name = next((name for name in shapes if shapes[name] == dims), None)
        if name is None:
            name = ",".join(f"{dim}={size}" for dim, size in dims.items())
            workload = self.job.workload.model_copy(update={"shapes": shapes | {name: dict(dims)}})
            self.job = self.job.model_copy(update={"workload": workload})
        return name

    def machine(self, ranks: int, sms: int) -> Machine:
        """With the home machine's nodes if they divide the ranks, else with one."""
        nodes = self.home.ranks // self.home.team_size
        return replace(self.home, ranks=ranks, team_size=ranks if ranks % nodes else ranks // nodes, sms=sms)

    def _scout(self, build: _Loaded, machine: Machine, shape: str, how: wire.Mode) -> wire.Report:
        ranks = machine.ranks
        case = Case(1, shape, self.job.workload.largest_dims(shape, ranks), [{}] * ranks, Draw(0))
        report = simulate(self.job, machine, shape, [case], [wire.Cue(0, 0, prepare=True)], Build(*build), how).report
        if report.cause == "machine":
            raise Failed(Finding(report.cause, report.message))
        return report

    def _simulation(self, shape: str, ranks: int, draws: tuple[Draw, ...], of_protocol: bool) -> Simulation:
        size = self.job.workload.bytes_per_rank
        small = size(shape, ranks) <= max(MINIATURE_BYTES, 2 * size("sim", ranks))
        made = Simulation(self.job, shape, ranks, draws, precise=small and not of_protocol and not self.beside_gpu)
        seconds = self.job.sim.seconds / (1 if shape in self.listed else 6)
        for sms in sorted({min(self.job.sim.sms, self.home.sms), self.home.sms}):
            if made.lacks_baseline and self.baseline:
                made.learn_from(self.baseline, self.machine(ranks, sms), seconds)
            if made.baseline_failure and made.baseline_failure.cause in UNCHECKED:
                break
        if made.lacks_baseline and made.baseline_failure and made.baseline_failure.cause == "machine":
            raise Failed(made.baseline_failure)
        return made


@dataclass
class Point:
    """Where a rank can be paused."""

    in_blocks: bool = False
    sizes: set[Sizes] = field(default_factory=set)  # of the steps that reach it


class Inspection:
    """Its methods raise Failed."""

    def __init__(self, setup: Setup, build: Build, seconds: float) -> None:
        self.setup, self.build, self._seconds = setup, build, seconds
        self.notes: dict[str, None] = {}  # in order, each once
        self.steps = Counter[tuple[str, int]]()  # by shape and ranks
        self.blocks, self.shared_sites = set[int](), set[int]()
        self.points = defaultdict[tuple[str, int], dict[tuple[int, int], Point]](dict)  # then by rank and site
        self.probe_seconds = setup.job.sim.probe_seconds
        self.work = 0.0  # in nominal seconds
        self.step_work: dict[tuple[str, int], float] = {}  # by shape and ranks
        self.timed = {"sim"}  # the shapes that stand for what is timed, whose checks no budget cuts out
        self._sms: dict[int, int] = {}  # by ranks: what the kernel has shown to need
        self._results: dict[object, Result] = {}

    @property
    def job(self) -> Job:
        return self.setup.job

    @cached_property
    def constants(self) -> tuple[list[int], list[int]]:
        """Those that the kernel compares with, and its others."""
        return sizes.constants("\n".join(files_of(self.job, self.build).values()))

    def note(self, text: str) -> None:
        self.notes[text] = None

    def named(self, message: str) -> str:
        return name_lines(self.job, self.build, message)

    def require(self, result: Result, cure: str = "") -> Result:
        if finding := result.finding:
            cure = "" if finding.cause in UNCHECKED else cure
            raise Failed(Finding(finding.cause, self.named(f"{finding.message}\n{cure}".strip())))
        return result

    def new_points(self) -> dict[tuple[str, int], dict[tuple[int, int], Point]]:
        """Less those whose lines an earlier shape has reached on as many ranks, as in a template."""
        sites = sorted({site for reached in self.points.values() for _, site in reached})
        chains = inlined_at(self.job, self.build, sites)
        seen, found = set[object](), {}
        for (shape, ranks), reached in self.points.items():
            places = {(rank, site): (ranks, rank, *(chains.get(site) or [("", site)])) for rank, site in reached}
            if new := {key: point for key, point in reached.items() if places[key] not in seen}:
                found[shape, ranks] = new
            seen.update(places.values())
        return found

    def usual_sms(self, ranks: int) -> int:
        return self._sms.get(ranks, min(self.job.sim.sms, self.setup.home.sms))

    def fewest_sms(self, ranks: int) -> int:
        """Fewer threads make room for more steps, if the kernel works with so few."""
        usual = self.usual_sms(ranks)
        if usual <= FEWEST_SMS:
            return usual
        probe = self.attempt("sim", ranks, plan.quick(ranks), FEWEST_SMS)
        if probe.finding and not probe.may_need_more_sms:
            self.require(probe)
        if probe.finding:
            self.note(f"not counted: a failure with only {FEWEST_SMS} SMs ({probe.finding.cause})")
        return usual if probe.finding else FEWEST_SMS

    def run(
        self, shape: str, ranks: int, steps: Sequence[Step], how: wire.Mode | None = None, sms: int | None = None
    ) -> Result:
        """A failure that may be for want of SMs must show again with all that the kernel is judged for."""
        sms, home = sms or self.usual_sms(ranks), self.setup.home.sms
        result = self.attempt(shape, ranks, steps, sms, how)
        # Once the quick steps have passed with few SMs, only a hang may still be for want of more.
        first = list(steps) in (plan.quick(ranks), plan.opening())
        if result.finding and result.may_need_more_sms and sms < home and (first or result.finding.cause == "hang"):
            cause, result = result.finding.cause, self.attempt(shape, ranks, steps, home, how)
            self.note(f"not counted: a failure with only {sms} SMs ({cause})")
            if first and shape in self.setup.small:
                self._sms[ranks] = home
        return result

    def attempt(self, shape: str, ranks: int, steps: Sequence[Step], sms: int, how: wire.Mode | None = None) -> Result:
        """On just so many SMs. It raises nothing for a finding."""
        how = how or self.mode()
        if (key := (shape, ranks, tuple(steps), sms, how)) in self._results:
            return self._results[key]
        simulation, run = self._run(*key)
        if simulation.lacks_baseline and not self._goes_without_baseline(simulation, shape, steps):
            return Result(wire.Report(), None, ())
        result = run.result(how.work_limit, _ROUNDING if self.setup.beside_gpu else ())
        self._results[key] = self._results[*key[:-1], replace(how, tracing=False)] = result
        self.work += result.report.work / 1e9
        if not result.finding:
            self._record(shape, ranks, result)
        return result

    def foresee(self, pool: Executor, run: Request) -> None:
        """Starts what `run` or `attempt` will ask for. That changes no result."""
        key = (run.shape, run.ranks, tuple(run.steps), run.sms or self.usual_sms(run.ranks), run.how or self.mode())
        if key not in self._results:
            self._run(*key)[1].start(pool, key[-1].work_limit)

    def scout(self, shape: str, ranks: int, sms: int, how: wire.Mode) -> wire.Report:
        report = self.setup.scout((self.build.source, self.build.binary), self.setup.machine(ranks, sms), shape, how)
        self.work += report.work / 1e9 + 0.01
        return report

    def mode(self, optional_seconds: float = 0, ageing: wire.Ageing | None = None) -> wire.Mode:
        return wire.Mode(self._seconds * 1e9, optional_seconds * 1e9, ageing or wire.Ageing())

    def _run(self, shape: str, ranks: int, steps: Steps, sms: int, how: wire.Mode) -> tuple[Simulation, _Run]:
        setup, build = self.setup, (self.build.source, self.build.binary)
        simulation = setup.simulation(shape, ranks, tuple(plan.draws_of(steps)), isinstance(steps[-1], Cued))
        return simulation, setup.run(simulation, build, setup.machine(ranks, sms), steps, replace(how, work_limit=0))

    def _goes_without_baseline(self, simulation: Simulation, shape: str, steps: Sequence[Step]) -> bool:
        failure, setup = simulation.baseline_failure, self.setup
        wrong = failure is not None and failure.cause not in UNCHECKED
        if failure and wrong and any(step.draw.values is not Values.PLAIN for step in steps):
            self.note(f"left out on the simulator: special values, on which the baseline fails ({failure.cause})")
            return False
        if shape not in setup.listed:
            return not wrong
        if setup.beside_gpu:
            self.note("the simulator compared no values where it needs the baseline's, which it cannot run")
            return True
        assert failure and setup.baseline
        message = name_lines(self.job, setup.baseline, failure.message)
        raise BaselineError(f"The baseline of {self.job.workload.name} fails on the simulator: {message}")

    def _record(self, shape: str, ranks: int, result: Result) -> None:
        report, ranges = result.report, self.job.workload.shapes[shape]
        self.steps[shape, ranks] += result.steps
        self.step_work.setdefault((shape, ranks), report.work / 1e9 / max(result.steps, 1))
        self.blocks.update(report.blocks)
        self.shared_sites.update(report.shared_sites)
        self.notes |= dict.fromkeys(result.notes)
        if report.opaque:
            self.note(f"the simulator compared no values, since it left out {report.opaque}")
        for seen in report.pause_points:
            point = self.points[shape, ranks].setdefault((seen.rank, seen.site), Point())
            dims = result.cases[seen.feed].dims
            point.sizes.add(tuple((name, dims[name]) for name in ranges if isinstance(ranges[name], Range)))
            point.in_blocks |= seen.in_blocks
