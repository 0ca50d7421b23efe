"""What works on this machine or cluster, and the cure for what does not."""

from typing import Any

from cuco_ray import config as configuration
from cuco_ray.actors.connection import named_address
from cuco_ray.backends.cuda import devices
from cuco_ray.doctor import machine, probes
from cuco_ray.doctor.check import Check
from cuco_ray.model.base import Record


class Diagnosis(Record):
    ready: bool  # no check failed
    conclusion: str
    checks: tuple[Check, ...]


def diagnose(
    *, config: configuration.Source = None, llm: Any = None, model: Any = None, address: str | None = None
) -> Diagnosis:
    """Look for each tool, then judge small kernels on the simulator, and on any GPUs or cluster."""
    settings = configuration.load(config, {"llm": {"url": llm, "model": model}})
    cluster = named_address(address)
    gpus = devices.visible_gpus()
    cuda = machine.cuda(needed=bool(gpus) and not cluster)
    checks = [machine.ray(), machine.cache_folder(), machine.compiler()]
    if all(check.status == "ok" for check in checks):
        checks += [machine.sandbox(settings.sandbox), probes.simulator(settings)]
    checks += [*machine.gpus(gpus), *cuda]
    if cluster or (gpus and all(check.status != "failed" for check in checks)):
        checks += probes.device_api(settings, address)
    checks += [machine.mpi(), probes.language_model(settings.llm)]

    if failed := [check.name for check in checks if check.status == "failed"]:
        return Diagnosis(ready=False, conclusion=f"Not ready: see {', '.join(failed)}.", checks=tuple(checks))
    where = "the cluster" if cluster else "this machine's GPUs" if gpus else "the simulator"
    times = "measured" if cluster or gpus else "modelled"
    return Diagnosis(ready=True, conclusion=f"Ready: runs use {where}, with {times} times.", checks=tuple(checks))
