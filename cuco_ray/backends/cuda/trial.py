"""What is done with one loaded kernel at one shape: the check, and the paired timing."""

from dataclasses import dataclass, field
from typing import Any

from cuco_ray.backends.cuda import plans
from cuco_ray.backends.cuda.bank import Shelves
from cuco_ray.backends.cuda.group import Group
from cuco_ray.backends.cuda.team import Team
from cuco_ray.backends.cuda.trouble import Trouble
from cuco_ray.judge.oracle import compare_bits
from cuco_ray.judge.statistics import paired
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import ShapeTime

FIRST_SAMPLES = 12  # a 99% interval needs eight
# Slow steps get fewer samples. Both budgets are spent on the baseline's time, which is known beforehand.
CONTENDER_SECONDS = 0.5
FINAL_SECONDS = 2.0
CHECKED_BYTES = 512 << 20  # of each timed batch's outputs, and at least one step's


@dataclass
class Trial:
    job: Job
    group: Group
    team: Team
    setting: plans.Setting
    kernels: list[dict[str, Any]] = field(default_factory=list)
    device_us: dict[plans.Side, list[float]] = field(default_factory=lambda: {"kernel": [], "baseline": []})
    host_us: dict[plans.Side, list[float]] = field(default_factory=lambda: {"kernel": [], "baseline": []})

    @property
    def _shelves(self) -> Shelves:
        return Shelves(self.job.workload, self.setting.shape, self.team.ranks, self.team.bank_bytes)

    def check(self, at_least: int = 0) -> int:
        """Returns how many steps it ran. Raises Trouble."""
        batches = plans.check(self.team.ranks, self._shelves.room, at_least=at_least)
        checksums = []
        for batch in batches:
            results = self.group.run(self.team, batch)
            checksums += results.checksums
            self.kernels = results.kernels
        if finding := compare_bits(self.job.workload, checksums):
            raise Trouble(finding)
        return len(checksums)

    def race(self, bar: float, *, checked: bool = True) -> ShapeTime:
        """Sample for as long as the kernel might still reach `bar`."""
        most = self._affordable(self.job.judge.max_samples, CONTENDER_SECONDS)
        time = self._sample(FIRST_SAMPLES, checked)
        while time.ci[1] >= bar and time.samples < most:
            time = self._sample(min(most, time.samples + self._shelves.room), checked)
        return time

    def measure(self, *, checked: bool = True) -> ShapeTime:
        """The sample's size does not depend on what it shows, so its interval holds."""
        return self._sample(self._affordable(self.job.judge.final_samples, FINAL_SECONDS), checked)

    def launch_us(self, side: plans.Side) -> float:
        """The lower quartile of its host times: the machine's noise only adds to them."""
        return sorted(self.host_us[side])[len(self.host_us[side]) // 4]

    def _affordable(self, samples: int, seconds: float) -> int:
        return max(FIRST_SAMPLES, min(samples, int(seconds * 1e6 / max(self.setting.step_us, 1))))

    def _sample(self, total: int, checked: bool) -> ShapeTime:
        shelves = self._shelves
        checks = max(1, CHECKED_BYTES // max(shelves.snapshot_bytes * self.team.ranks, 1)) if checked else 0
        while (done := len(self.device_us["kernel"])) < total:
            batch = plans.timing(min(total - done, shelves.room), checks)
            results = self.group.run(self.team, batch)
            if finding := compare_bits(self.job.workload, results.checksums):
                raise Trouble(finding)
            for step, device_us, host_us in zip(batch.steps, results.device_us, results.host_us, strict=True):
                if step.timed:
                    self.device_us[step.side].append(device_us)
                    self.host_us[step.side].append(host_us)
        return self._speedup()

    def _speedup(self) -> ShapeTime:
        """The lower of two: with launches hidden, as in a deep queue or a graph, and with the host setting the pace.

        Ranks that are threads of one process launch more slowly than users' processes. So host time can take from a
        speed-up but never add to it.
        """
        host = {side: self.launch_us(side) for side in self.host_us}
        paced = {side: [max(us, host[side]) for us in times] for side, times in self.device_us.items()}
        both = (paired(self.setting.shape, times["baseline"], times["kernel"]) for times in (self.device_us, paced))
        return min(both, key=lambda time: time.speedup)
