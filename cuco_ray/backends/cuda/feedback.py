"""What limits an accepted kernel's speed, in words that a model can act on."""

import statistics
from collections.abc import Sequence
from typing import Any

from cuco_ray.backends.cuda.trial import Trial
from cuco_ray.backends.interface import Build
from cuco_ray.judge.statistics import slow_steps_count
from cuco_ray.model.verdict import ShapeTime

MAX_KERNELS = 4


def describe(build: Build, trials: Sequence[Trial], times: Sequence[ShapeTime], sms: int) -> str:
    lines = []
    if len(times) > 1:
        worst = min(times, key=lambda time: time.speedup)
        lines.append(f"Its worst shape is {worst.shape}, at {worst.speedup:.3f}×.")
    trial = trials[0]
    lines += [_kernel(kernel, sms) for kernel in trial.kernels[:MAX_KERNELS]]
    lines += build.notes
    for side in trial.host_us if times else ():
        host, device = trial.launch_us(side), statistics.median(trial.device_us[side])
        bound = ", so its launches set the pace unless they are captured in a graph" if host > device else ""
        lines.append(f"The {side} takes {device:.1f} µs on the GPU and {host:.1f} µs on the host{bound}.")
    if times and slow_steps_count(trial.device_us["baseline"], trial.device_us["kernel"]):
        slowest = sorted(trial.device_us["kernel"])[-2]  # one is forgiven
        lines.append(f"Some of the kernel's steps are slower, up to {slowest:.1f} µs, and they lower its speed-up.")
    return "\n".join(lines)


def _kernel(kernel: dict[str, Any], sms: int) -> str:
    local = f", {kernel['local_bytes']} bytes of stack or spills" if kernel["local_bytes"] else ""
    return (
        f"{kernel['name']}: {kernel['blocks']} blocks of {kernel['threads']} threads on {sms} SMs, "
        f"{kernel['registers']} registers{local}, {kernel['shared_bytes']} bytes of shared memory; "
        f"{kernel['blocks_per_sm']} blocks fit on an SM."
    )
