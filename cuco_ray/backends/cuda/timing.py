"""The paired samples of one kernel at one shape: how many to take, what they come to, and what limits the kernel."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cuco_ray.backends.cuda.batches import Side
from cuco_ray.judge.statistics import AFTER_OUTLIER, has_outlier, paired, slow_steps_count
from cuco_ray.model.verdict import ShapeTime

FIRST_SAMPLES = 12  # a 99% interval needs eight
MORE_SAMPLES = 32
# Slow steps get fewer samples. Both budgets are spent on the baseline's time, which is known beforehand.
CONTENDER_SECONDS = 0.5
FINAL_SECONDS = 2.0
MAX_KERNELS = 4


@dataclass
class Samples:
    shape: str
    step_us: float
    take: Callable[["Samples", int], None]  # adds up to so many pairs
    excess_us: float = 0  # of the baseline's compute over the user's own, which is not there to be won
    device_us: dict[Side, list[float]] = field(default_factory=lambda: {"kernel": [], "baseline": []})
    host_us: dict[Side, list[float]] = field(default_factory=lambda: {"kernel": [], "baseline": []})

    def race(self, bar: float, most: int) -> None:
        """Sample for as long as the kernel might still reach `bar`."""
        most = self._affordable(most, CONTENDER_SECONDS)
        self._fill(FIRST_SAMPLES)
        while self.time.ci[1] >= bar and self._count < most:
            self._fill(min(most, self._count + MORE_SAMPLES))
        if self.time.ci[1] >= bar:
            self._settle()

    def measure(self, count: int) -> None:
        """The sample's size does not depend on the ratio that it shows, so its interval holds."""
        self._fill(self._affordable(count, FINAL_SECONDS))
        self._settle()

    @property
    def time(self) -> ShapeTime:
        """The lower of two: with launches hidden, as in a deep queue or a graph, and with the host setting the pace.

        Ranks that are threads of one process launch more slowly than users' processes. So host time can take from a
        speed-up but never add to it.
        """
        host = {side: self._launch_us(side) for side in self.host_us}
        kept = 1 - self.excess_us / max(self.step_us, 1e-9)
        device: dict[Side, list[float]] = self.device_us | {
            "baseline": [kept * us for us in self.device_us["baseline"]]
        }
        paced = {side: [max(us, host[side]) for us in times] for side, times in device.items()}
        both = (paired(self.shape, times["baseline"], times["kernel"]) for times in (device, paced))
        return min(both, key=lambda time: time.speedup)

    def describe(self) -> list[str]:
        lines = []
        for side, times in self.device_us.items():
            host, device = self._launch_us(side), statistics.median(times)
            bound = ", so its launches set the pace unless they are captured in a graph" if host > device else ""
            lines.append(f"The {side} takes {device:.1f} µs on the GPU and {host:.1f} µs on the host{bound}.")
        if slow_steps_count(self.device_us["baseline"], self.device_us["kernel"]):
            slowest = sorted(self.device_us["kernel"])[-2]  # the one that shows it to recur
            lines.append(f"Some of the kernel's steps are slower, up to {slowest:.1f} µs, and they lower its speed-up.")
        return lines

    @property
    def _count(self) -> int:
        return len(self.device_us["kernel"])

    def _fill(self, total: int) -> None:
        while self._count < total:
            self.take(self, total - self._count)

    def _settle(self) -> None:
        if has_outlier(self.device_us["baseline"], self.device_us["kernel"]):
            self._fill(AFTER_OUTLIER * self._count)

    def _launch_us(self, side: Side) -> float:
        """The lower quartile of its host times: the machine's noise only adds to them."""
        return sorted(self.host_us[side])[len(self.host_us[side]) // 4]

    def _affordable(self, samples: int, seconds: float) -> int:
        return max(FIRST_SAMPLES, min(samples, int(seconds * 1e6 / max(self.step_us, 1))))


def describe_kernels(kernels: Sequence[dict[str, Any]], sms: int) -> list[str]:
    def describe(kernel: dict[str, Any]) -> str:
        local = f", {kernel['local_bytes']} bytes of stack or spills" if kernel["local_bytes"] else ""
        return (
            f"{kernel['name']}: {kernel['blocks']} blocks of {kernel['threads']} threads on {sms} SMs, "
            f"{kernel['registers']} registers{local}, {kernel['shared_bytes']} bytes of shared memory; "
            f"{kernel['blocks_per_sm']} blocks fit on an SM."
        )

    return [describe(kernel) for kernel in kernels[:MAX_KERNELS]]
