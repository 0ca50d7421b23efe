"""From what a user asks for to a Job, for a new run or from a recorded one."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from cuco_ray import backends, parts, workloads
from cuco_ray import config as configs
from cuco_ray.actors.connection import lone_machine_gpus
from cuco_ray.backends import process
from cuco_ray.config import Config
from cuco_ray.errors import InputError
from cuco_ray.frontends.torch import Unlowerable, without_baseline
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.job import Job
from cuco_ray.model.workload import Workload
from cuco_ray.reading.text import suggestion
from cuco_ray.store import folder, secrets
from cuco_ray.store.reader import Reader

WorkloadSource = str | Path | Workload
Names = str | Sequence[str] | None

_EARLIER_SEEDS = 4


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
    kinds = get_args(Workload.model_fields["kind"].annotation)
    if backend not in (known := ["auto", *(name for name in backends.BACKENDS if name not in kinds)]):
        raise InputError(f"There is no back end {backend!r}. {suggestion(str(backend), known)}")
    loaded = workloads.load(workload, ranks)
    if backend == "auto":
        backend = "sim" if lone_machine_gpus(address) == 0 else "cuda"

    names = []
    for wanted in [shape] if isinstance(shape, str) else shape or ():
        loaded, name = workloads.with_shape(loaded, str(wanted))
        names.append(name)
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
        "shapes": tuple(dict.fromkeys(names)) or ("sim" if backend == "sim" else "default",),
        "ranks": ranks or loaded.ranks[0],
        "sandbox": config.sandbox,
        "parts": parts.installed(),
    }
    return Job(workload=loaded, sms=sms, judge=config.judge, sim=sim, nccl_env=config.cluster.nccl_env, **fields)


def job_with_baseline(
    workload: WorkloadSource, config: Config, *, backend: str, ranks: int | None, address: str | None, **rest: Any
) -> Job:
    """As `make_job`, but a PyTorch step that rules cannot lower gets its baseline from the model, if there is one."""
    try:
        return make_job(workload, config, backend=backend, ranks=ranks, address=address, **rest)
    except Unlowerable as refusal:
        if not config.llm.url or not (step := workloads.python_step(str(workload))):
            raise
        from cuco_ray.run.authoring import with_baseline

        process.require(config.sandbox)
        here = backend if lone_machine_gpus(address) else "sim"  # a cluster's GPUs check it again later
        job = make_job(without_baseline(*step, ranks), config, backend=here, ranks=ranks, address="local")
        written = with_baseline(job, config.llm, refusal.problem)
    return make_job(written, config, backend=backend, ranks=ranks, address=address, **rest)


def resumed(run: Reader, config: Config, gpus: int | None, *, force: bool) -> Job:
    """A recorded run's job under today's settings. `gpus` is None on a cluster."""
    first = Job.model_validate(run.history("job")[0])
    job = run.job().model_copy(update={"backend": first.backend, "shapes": first.shapes})
    now = {"nccl_env": config.cluster.nccl_env, "sandbox": config.sandbox, "parts": job.parts or parts.installed()}
    now["sim"] = job.sim.model_copy(update={"seconds": config.sim.seconds})
    if backends.of(job).uses_gpus and gpus == 0:
        if not force and run.job().backend == job.backend:
            raise InputError(
                "The run began on GPUs, and this machine has none. Resume it where there are some, or add --force "
                "to go on with the simulator, whose modelled times then replace the result."
            )
        now |= {"backend": "sim", "shapes": ("sim",)}
    return job.model_copy(update=now)


def resumed_config(run: Reader, source: configs.Source, flags: dict[str, Any]) -> Config:
    """The journal holds no secrets. They come from `source` and `flags`, or from the files that first gave them."""
    before = Config.model_validate(run.stored_config())
    settings = configs.load(source, flags, base=before)
    with_more_time = before.sim.model_copy(update={"seconds": max(before.sim.seconds, settings.sim.seconds)})
    if (settings.judge, settings.sim) != (before.judge, with_more_time):
        raise InputError(
            "The `judge` and `sim` sections cannot change during a run, except that sim.seconds may rise. "
            "Start a new run for that."
        )
    values = settings.model_dump(mode="json")
    for file in reversed(run.history("config_file")):
        if secrets.missing(values):
            with contextlib.suppress(InputError):
                original = configs.load(file, base=before, workload=run.fact("source"))
                values = secrets.restore(values, original.model_dump(mode="json"))
    if settings.llm.url and (missing := secrets.missing(values)):
        raise InputError(
            f"{' and '.join(missing)} may hold a secret, so the run did not save all of it. "
            f"Give it again with {'--llm or ' * ('llm.url' in missing)}--config."
        )
    return Config.model_validate(values)


def file_of(config: configs.Source) -> str | None:
    return str(Path(config).expanduser().absolute()) if isinstance(config, str | os.PathLike) else None


def location(workload: WorkloadSource) -> str | None:
    """Where to look for a workload's files later. None for one that is built in, or was made in Python."""
    if not isinstance(workload, Workload) and (step := workloads.python_step(workload)):
        return f"{step[0].absolute()}:{step[1]}"
    if isinstance(workload, Workload) or not (path := Path(workload).expanduser()).exists():
        return None
    return str(path.absolute())


def changes(job: Job, where: str | None) -> list[str]:
    """The parts that differ at `where`. A run needs only its own copy, so files that are gone are no change."""
    step = workloads.python_step(where or "")
    if where is None or not (step[0] if step else Path(where)).exists():
        return []
    try:
        if step and (function := job.workload.function):  # tracing it again would be slow
            texts = {step[0].name: function.source} | function.modules
            return [name for name, text in texts.items() if workloads.read_source(step[0].parent / name) != text]
        now = workloads.load(where)
        for shape in job.shapes:
            now, _ = workloads.with_shape(now, shape)
    except InputError:
        return ["it no longer loads"]
    return [name for name, value in job.workload if name != "description" and getattr(now, name) != value]


def in_ray_job() -> bool:
    """Ray deletes the working folder that it gives a job or a task."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ or "runtime_resources" in Path.cwd().parts


def default_folder(job: Job) -> Path:
    runs = Path.home() / "cuco-ray" / "runs" if in_ray_job() else Path("runs")
    stem = re.sub(r"[^\w.+-]", "_", job.workload.name) + time.strftime("-%Y%m%d-%H%M%S")
    names = (runs / (stem + f"-{number}" * (number > 1)) for number in range(1, 1000))
    return next(name for name in names if not name.exists())


def best_of(out: str | Path, job: Job) -> dict[str, str]:
    """An earlier run's winner and fastest other kernels, as seeds by name. Each differs in more than its knobs."""
    with folder.read(out) as run:
        theirs, result = run.job().workload, run.result()
        if theirs.tensors.keys() != job.workload.tensors.keys():
            raise InputError(
                f"{out} is a run of {theirs.name}, whose tensors ({', '.join(theirs.tensors)}) are not those of "
                f"{job.workload.name}. Give --from a run of the same step."
            )
        winner = run.trial(result.best.id) if result and result.best.id else None
        designs: dict[str, Candidate] = {}
        for trial in itertools.chain([winner] if winner else [], run.leaders(quick=True)):
            if not (trial.final and trial.final.status == "rejected"):
                designs.setdefault(re.sub(r"CUCO_KNOB\(.*?\)", "", trial.candidate.source), trial.candidate)
            if len(designs) == _EARLIER_SEEDS:
                break
    if not designs:
        raise InputError(f"{out} has no kernel that was accepted and timed. Leave out --from.")
    return {f"{Path(out).name}#{candidate.id}": candidate.source for candidate in designs.values()}
