"""What works on this machine or cluster, and the cure for what does not."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cuco_ray import config as configuration
from cuco_ray.actors.connection import lone_machine_gpus
from cuco_ray.backends.cuda import devices
from cuco_ray.doctor import machine, report, services
from cuco_ray.doctor.check import Check, Diagnosis, Tell
from cuco_ray.errors import InputError
from cuco_ray.model.hardware import Hardware
from cuco_ray.run.thread import signals_interrupt

SECONDS = 280  # which leaves time to clear up within five minutes


def diagnose(
    *,
    config: configuration.Source = None,
    llm: Any = None,
    model: Any = None,
    address: str | None = None,
    full: bool = False,
    out: str | Path | None = None,
    on_check: Tell | None = None,
) -> Diagnosis:
    """Look for each tool, then judge small kernels on the simulator, and on any GPUs or cluster.

    With `full`, try every path that a run would take, on all GPUs and nodes, and write a file without secrets to `out`,
    by default in the current folder. `on_check` gets each check as it ends, in any thread.
    """
    deadline = time.monotonic() + SECONDS
    settings = configuration.load(config, {"llm": {"url": llm, "model": model}})
    if out and not full:
        raise InputError("--out names the file that --full writes. Add --full.")
    file, scrub = report.choose(out) if full else None, report.Scrubber(settings)
    checks, hardware = list[Check](), list[Hardware]()

    def tell(*ended: Check) -> None:
        for check in ended:
            checks.append(clean := Check.model_validate(scrub(check.model_dump())))
            if on_check:
                on_check(clean)

    cluster, gpus = lone_machine_gpus(address) is None, devices.visible_gpus()
    with signals_interrupt(), ThreadPoolExecutor(1) as aside:
        answer = aside.submit(services.language_model, settings.llm, full=full)
        tell(machine.ray(), machine.cache_folder(), machine.compiler())
        if can_build := all(check.status == "ok" for check in checks):
            tell(machine.sandbox(settings.sandbox))
        if can_build and not full:  # the tour has it
            tell(services.simulator(settings))
        tell(*machine.gpus(gpus), *machine.cuda(needed=bool(gpus) and not cluster))
        if gpus and not cluster:
            tell(machine.cupy(trial=not full), *machine.limits(len(gpus)))
        if cluster or ((gpus or full) and all(check.status != "failed" for check in checks)):
            from cuco_ray.doctor.tour import Tour

            tour = Tour(settings, address, tell, deadline)
            tour.take(full=full)
            hardware = tour.hardware
        tell(machine.mpi(), machine.pytorch(on_gpus=bool(gpus)), answer.result())

    failed = ", ".join(dict.fromkeys(check.name for check in checks if check.status == "failed"))
    conclusion = f"Not ready: see {failed}." if failed else _readiness(hardware, cluster=cluster)
    diagnosis = Diagnosis(
        ready=not failed, conclusion=conclusion, checks=tuple(checks), hardware=tuple(hardware), out=file and str(file)
    )
    if file:
        report.write(file, diagnosis, settings)
    return diagnosis


def _readiness(hardware: list[Hardware], *, cluster: bool) -> str:
    if any(one.timing == "measured" for one in hardware):
        where = "the cluster" if cluster else "this machine's GPUs"
        return f"Ready: runs use {where}, with measured times."
    if cluster:
        return "Ready: the cluster has no GPU now, so runs need --backend sim, and have modelled times."
    return "Ready: runs use the simulator, with modelled times."
