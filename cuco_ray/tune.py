"""The search as a trainable of Ray Tune, to compare schedules or to change them as they run."""

from pathlib import Path

from cuco_ray import config as configs
from cuco_ray import workloads
from cuco_ray.actors.connection import connect, lone_machine_gpus
from cuco_ray.actors.trainable import Search
from cuco_ray.errors import InputError
from cuco_ray.jobs import Names, WorkloadSource, make_job
from cuco_ray.model.places import is_uri

__all__ = ["connect", "trainable"]


def trainable(
    workload: WorkloadSource,
    *,
    out: str | Path,
    step: int = 20,
    config: configs.Source = None,
    backend: str = "auto",
    shape: Names = None,
    ranks: int | None = None,
    sms: int | None = None,
    candidates: int | None = None,
    islands: int | None = None,
    llm: Names = None,
    model: Names = None,
    seed: int | None = None,
) -> type[Search]:
    """What to give `ray.tune.Tuner`, whose `param_space` then has the layout of a config file.

    An iteration judges `step` candidates and reports `best_speedup`. A trial that spends its budget also reports
    `final_speedup`, which is measured afresh. Each trial writes a run's folder under `out`, and reports it as `out`.
    """
    if step < 1:
        raise InputError(f"step is {step}. Give the number of candidates in an iteration, 1 or more.")
    search = {"candidates": candidates, "islands": islands, "seed": seed}
    base = configs.load(config, {"search": search, "llm": {"url": llm, "model": model}}, workload=workload)
    if base.llm.scheme.by_hand:
        raise InputError("Tune cannot wait for a reply folder. Give llm a server's URL, or vllm:MODEL.")
    job = make_job(workload, base, backend=backend, shape=shape, ranks=ranks, sms=sms)
    workloads.require_filled(job.workload)
    attributes = {
        "job": job,
        "base": base,
        "lone_gpus": lone_machine_gpus(None),
        "out": str(out).rstrip("/") if is_uri(str(out)) else str(Path(out).expanduser().absolute()),
        "step_size": step,
    }
    return type("cuco_ray", (Search,), attributes)
