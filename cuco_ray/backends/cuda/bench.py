"""One kernel at a time beside the baseline: loading it, a check's steps, its times, and whose fault a failure is."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tenacity

from cuco_ray.backends.cuda import batches, reach
from cuco_ray.backends.cuda.bank import Shelves
from cuco_ray.backends.cuda.machine import Seating
from cuco_ray.backends.cuda.messages import Form
from cuco_ray.backends.cuda.node import Ranks, Results, Setting
from cuco_ray.backends.cuda.nodes import Nodes
from cuco_ray.backends.cuda.timing import Samples
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.backends.interface import Build
from cuco_ray.judge import plan
from cuco_ray.judge.oracle import compare_bits
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Depth
from cuco_ray.wording import count

T = TypeVar("T")

CHECKED_BYTES = 512 << 20  # of each timed batch's outputs, and at least one step's
SLOWEST_GB_PER_S = 200  # guesses a step's time from its tensors, at a shape that has not been timed
STALL_STEPS = 50  # baseline steps, on top of judge.stall_seconds
LONG_PATIENCE = 5  # times as long: over a network, for processes that take turns on a GPU, and on a busy machine
MAY_BE_THE_MACHINES = ("hang", "crash", "call failed")


@dataclass
class Passed:
    """What one build has passed so far."""

    checks: list[str] = field(default_factory=list)
    covered: list[tuple[str, int]] = field(default_factory=list)  # (shape, ranks)
    samples: list[Samples] = field(default_factory=list)
    kernels: list[dict[str, Any]] = field(default_factory=list)


class Bench:
    def __init__(self, job: Job, nodes: Nodes, baseline: Build) -> None:
        self._job, self._nodes, self._machine, self.baseline = job, nodes, nodes.machine, baseline
        self.baseline_us: dict[str, float] = {}  # by shape, as are its forms
        self.forms: dict[str, Form] = {}
        self.failed_forms: set[Form] = set()
        self.unfair = False
        self._patience = 1

    def check(self, seating: Seating, check: plan.Check, passed: Passed) -> Results:
        checksums = []
        for batch in batches.for_check(check.steps, self._shelves(seating, check.shape).room):
            results = self._nodes.run(seating, batch)
            checksums += results.checksums
        if finding := compare_bits(self._job.workload, checksums):
            raise Trouble(finding.during(f"step {finding.step + 1}"), fatal=False)
        shapes, where = self._job.workload.shapes, f"at shape {check.shape} on {count(check.ranks, 'rank')}"
        passed.checks += [f"{len(check.steps)} steps {where} {check.purpose}", *results.notes]
        passed.covered += [(name, check.ranks) for name, dims in shapes.items() if dims == shapes[check.shape]]
        return results

    def time(
        self,
        seating: Seating,
        shape: str,
        depth: Depth,
        *,
        bar: float,
        checked: bool = True,
        trusted: bool = False,
        excess_us: float = 0,
    ) -> Samples:
        """The baseline is `trusted` not to remember its inputs, so its batches share theirs, and one check each."""
        shelves = self._shelves(seating, shape)
        checks = max(1, CHECKED_BYTES // max(shelves.snapshot_bytes * seating.ranks, 1)) if checked else 0

        # A PyTorch step's range only says how far it is checked: the user gave the largest size.
        edge = plan.LARGEST if self._job.workload.function else 0

        def take(samples: Samples, pairs: int) -> None:
            done = 0 if trusted else len(samples.device_us["kernel"])
            batch = batches.for_timing(done, min(pairs, shelves.room), 1 if trusted else checks, edge)
            results = self._nodes.run(seating, batch)
            if finding := compare_bits(self._job.workload, results.checksums):
                raise Trouble(finding.during("a timed step"), fatal=False)
            for turn, device_us, host_us in zip(batch, results.device_us, results.host_us, strict=True):
                if turn.step.timed:
                    samples.device_us[turn.side].append(device_us)
                    samples.host_us[turn.side].append(host_us)

        samples = Samples(shape, self._step_us(seating, shape), take, excess_us)
        if depth == "final":
            samples.measure(self._job.judge.final_samples)
        else:
            samples.race(bar, self._job.judge.max_samples)
        return samples

    def _shelves(self, seating: Seating, shape: str) -> Shelves:
        return Shelves(self._job.workload, shape, seating.ranks, seating.bank_bytes)

    def _step_us(self, seating: Seating, shape: str) -> float:
        return self.baseline_us.get(shape, reach.size(self._job, shape, seating.ranks) / SLOWEST_GB_PER_S / 1000)

    @contextlib.contextmanager
    def loaded(self, build: Build, seating: Seating, shape: str, *, keep: bool = True, **how: Any) -> Iterator[None]:
        """Nothing that a failed kernel may have left behind is there for the next one. After wrong values the runners
        may `keep` going if the baseline still passes, which is ten times quicker than new ones."""
        self._nodes.open(seating)
        step_us = self._step_us(seating, shape)
        patience = self._job.judge.stall_seconds + STALL_STEPS * step_us / 1e6
        slow = seating.nodes > 1 or (seating.shared_gpu and not seating.threads)
        form = self.forms.get(shape, Form.SYMMETRIC) if seating == self._machine.main else Form.SYMMETRIC
        patience *= max(self._patience, LONG_PATIENCE if slow else 1)
        setting = Setting(shape, step_us, patience, secrets.randbits(62), baseline_form=form, **how)
        sound = False
        try:
            self._nodes.do(seating, Ranks.load, build.binary, self.baseline.binary, setting)
            yield
            self._nodes.do(seating, Ranks.unload)
            sound = True
        except Trouble as trouble:
            if keep and not trouble.fatal:
                with contextlib.suppress(Trouble):
                    self._nodes.do(seating, Ranks.unload)
                    self._check_baseline(seating, shape)
                    sound = True
            processes = ", a process each" if seating.shared_gpu and not seating.threads else ""
            raise trouble.during(f"At shape {shape} on {count(seating.ranks, 'rank')}{processes}") from None
        finally:
            if not sound:
                self._nodes.close(seating)

    def patiently(self, work: Callable[[], T], *, of_baseline: bool = False) -> T:
        """Keeps the machine's troubles from becoming a kernel's.

        A lost GPU or link fails the baseline too, on a new runner. A busy machine, another job on the GPU or a network
        fault may have passed by then, so where one is possible, a failure counts only if it comes again.
        """
        try:
            return work()
        except Trouble as trouble:
            if trouble.finding.cause not in MAY_BE_THE_MACHINES:
                raise
            networked = self._machine.main.nodes > 1
            busy = trouble.starved or networked or any(self._nodes.each(lambda node: node.is_busy()))
            self._patience = LONG_PATIENCE if busy else 1
            try:
                if not of_baseline:
                    self._check_baseline(self._machine.main, self._job.shapes[0])
                if busy and (trouble.finding.cause == "hang" or networked):
                    return work()
            finally:
                self._patience = 1
            raise

    # The baseline.

    def _check_baseline(self, seating: Seating, shape: str) -> None:
        check = plan.Check("", "quick", shape, seating.ranks, tuple(plan.quick(seating.ranks)))
        try:
            with self.loaded(self.baseline, seating, shape, keep=False):
                self.check(seating, check, Passed())
        except Trouble as trouble:
            raise Trouble.machine(f"The baseline fails now too. {trouble}") from None

    def find_fastest_form(self, check: plan.Check) -> None:
        main, shape = self._machine.main, check.shape
        with self.loaded(self.baseline, main, shape, keep=False):
            sends = self.check(main, check, Passed()).sends
            if self._machine.why_untimed(main):
                return
            self.baseline_us[shape] = self.time(main, shape, "quick", bar=float("inf"), trusted=True).time.baseline_us
            self.forms[shape] = Form.SYMMETRIC
        # NCCL's copy-engine collectives crash between ranks on one GPU.
        forms = [Form.PLAIN, *([Form.DIRECT_SENDS] * sends if main.shared_gpu else [Form.COPY_ENGINES])]
        for form in forms:
            try:
                time = self._time_form(check, form).time
            except Trouble as trouble:  # a baseline that needs windows, or a machine without this form
                if trouble.of_machine and form == Form.PLAIN:
                    raise  # every machine has it, and without it a speed-up may be false
                self.failed_forms.add(form)
                self.unfair |= form == Form.DIRECT_SENDS
            else:
                if time.speedup > 1:
                    self.baseline_us[shape], self.forms[shape] = time.candidate_us, form

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Trouble) and error.of_machine),
        stop=tenacity.stop_after_attempt(2),
        reraise=True,
    )
    def _time_form(self, check: plan.Check, form: Form) -> Samples:
        main = self._machine.main
        with self.loaded(self.baseline, main, check.shape, form=form):
            if form == Form.DIRECT_SENDS:  # they are the runner's own
                self.check(main, check, Passed())
            return self.time(main, check.shape, "quick", bar=1.02, trusted=True)
