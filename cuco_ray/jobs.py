"""From what a user asks for to a Job, and whether a recorded Job is still what they have."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cuco_ray import parts, workloads
from cuco_ray.actors.connection import lone_machine_gpus
from cuco_ray.config import Config
from cuco_ray.errors import InputError
from cuco_ray.model.job import Job
from cuco_ray.model.workload import Workload
from cuco_ray.reading.text import suggestion

WorkloadSource = str | Path | Workload
Names = str | Sequence[str] | None

_BACKENDS = ("auto", "cuda", "sim")


def make_job(
    workload: WorkloadSource,
    config: Config,
    *,
    backend: str = "auto",
    shape: Names = None,
    ranks: int | None = None,
    sms: int | None = None,
    address: str | None = None,
) -> Job:
    loaded = workloads.load(workload)
    if backend not in _BACKENDS:
        raise InputError(f"There is no back end {backend!r}. {suggestion(str(backend), _BACKENDS)}")
    if backend == "auto":
        backend = "sim" if lone_machine_gpus(address) == 0 else "cuda"

    shapes = tuple(dict.fromkeys([shape] if isinstance(shape, str) else shape or ()))
    for name in shapes:
        if name not in loaded.shapes:
            raise InputError(f"{loaded.name} has no shape {name!r}. {suggestion(str(name), loaded.shapes)}")
    if ranks is not None and ranks not in loaded.ranks:
        counts = ", ".join(map(str, sorted(loaded.ranks)))
        raise InputError(
            f"{loaded.name} does not support {ranks!r} ranks. Choose from {counts}, or add to its `ranks`."
        )
    if sms is not None and not (isinstance(sms, int) and sms >= 1):
        raise InputError(f"--sms is {sms!r}. Give a number of SMs, 1 or more.")

    sim = config.sim
    if backend == "sim" and sim.nodes == 1:
        sim = sim.model_copy(update={"nodes": config.cluster.nodes_per_group})
    fields: dict[str, Any] = {
        "backend": backend,
        "shapes": shapes or ("sim" if backend == "sim" else "default",),
        "ranks": ranks or loaded.ranks[0],
        "sandbox": config.sandbox,
        "parts": parts.installed(),
    }
    return Job(workload=loaded, sms=sms, judge=config.judge, sim=sim, nccl_env=config.cluster.nccl_env, **fields)


def location(workload: WorkloadSource) -> str | None:
    """Where to look for a workload's files later. None for one that is built in, or was made in Python."""
    if isinstance(workload, Workload) or not (path := Path(workload).expanduser()).exists():
        return None
    return str(path.absolute())


def changes(recorded: Workload, where: str | None) -> list[str]:
    """The parts that differ at `where`. A run needs only its own copy, so files that are gone are no change."""
    if where is None or not Path(where).exists():
        return []
    try:
        now = workloads.load(where)
    except InputError:
        return ["it no longer loads"]
    return [name for name, value in recorded if name != "description" and getattr(now, name) != value]
