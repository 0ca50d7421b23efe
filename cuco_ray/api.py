"""The Python API. Keywords match the flags of the commands. Whatever stops a job is a CucoError."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from cuco_ray import config as configs
from cuco_ray import jobs, workloads
from cuco_ray.actors import connection
from cuco_ray.actors.layout import Layout
from cuco_ray.actors.loop import sigterm_interrupts
from cuco_ray.backends.cascade import Cascade
from cuco_ray.config import Config
from cuco_ray.errors import InputError
from cuco_ray.jobs import Names, WorkloadSource, make_job
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.job import Job
from cuco_ray.model.places import is_uri
from cuco_ray.model.result import Progress, Result, Trial
from cuco_ray.model.verdict import Verdict
from cuco_ray.reading.text import suggestion
from cuco_ray.store import folder

if TYPE_CHECKING:
    from cuco_ray.search.fast_path import Analysis

OnProgress = Callable[[Progress], None] | None


def optimize(
    workload: WorkloadSource,
    *,
    out: str | Path | None = None,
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
    address: str | None = None,
    on_progress: OnProgress = None,
) -> Result:
    """Run the fast path and then the search, and measure the winner afresh.

    `out` is a new folder or a URI; the default is runs/NAME-TIME. `on_progress` is called in this thread, about twice
    a second. A Ray that the caller has started is joined and left running. On Ctrl-C or SIGTERM the run's files are
    written, and KeyboardInterrupt is raised.
    """
    search = {"candidates": candidates, "islands": islands, "seed": seed}
    settings = configs.load(config, {"search": search, "llm": {"url": llm, "model": model}})
    job = make_job(workload, settings, backend=backend, shape=shape, ranks=ranks, sms=sms, address=address)
    layout = Layout.of(job, settings, connection.lone_machine_gpus(address))
    out = out or _default_folder(job)
    notes = _advice(job, backend, out)
    location = jobs.location(workload)  # before `out` exists: it may be named like a built-in workload
    with (
        sigterm_interrupts(),
        contextlib.closing(folder.RunFolder(out, "new", upload_seconds=settings.cluster.upload_seconds)) as run,
    ):
        run.journal.add_facts(job=job, source=location, config=settings)
        return _carry_out(run, settings, layout, address, on_progress, notes)


def resume(
    out: str | Path,
    *,
    candidates: int | None = None,
    llm: Names = None,
    model: Names = None,
    config: configs.Source = None,
    address: str | None = None,
    force: bool = False,
    on_progress: OnProgress = None,
) -> Result:
    """Go on with a run. `candidates` is the new total, and `config` changes only what it sets.

    A run whose workload folder or hardware has changed is refused. With `force` it goes on, with its own copy of the
    workload, and the winner is measured on the hardware that is there now.
    """
    with sigterm_interrupts(), contextlib.closing(folder.RunFolder(out, "resume")) as run:
        if run.journal.fact("job") is None:
            raise InputError(
                f"The journal in {run.out} is empty. If this is a copy, bring run.db-wal along. "
                "Otherwise the run was killed before it began: start it again in another folder."
            )
        job, before = run.journal.job(), Config.model_validate(run.journal.config())
        flags = {"search": {"candidates": candidates}, "llm": {"url": llm, "model": model}}
        settings = configs.load(config, flags, base=before)
        run.upload_seconds = settings.cluster.upload_seconds
        if (settings.judge, settings.sim) != (before.judge, before.sim):
            raise InputError("The `judge` and `sim` sections cannot change during a run. Start a new run for that.")
        notes = []
        if changed := jobs.changes(job.workload, where := run.journal.fact("source")):
            notes.append(f"The workload in {where} has changed since the run began ({', '.join(changed)}).")
            if not force:
                raise InputError(f"{notes[0]} Start a new run, or add --force to go on with the run's own copy.")
        job = job.model_copy(update={"nccl_env": settings.cluster.nccl_env})
        layout = Layout.of(job, settings, connection.lone_machine_gpus(address))
        run.journal.add_facts(job=job)
        return _carry_out(run, settings, layout, address, on_progress, notes, any_hardware=force)


def _carry_out(
    run_folder: folder.RunFolder,
    settings: Config,
    layout: Layout,
    address: str | None,
    on_progress: OnProgress,
    notes: Sequence[str],
    *,
    any_hardware: bool = False,
) -> Result:
    from cuco_ray.actors.placement import place
    from cuco_ray.actors.run import Run

    with Run(run_folder, settings, on_progress, any_hardware=any_hardware) as run:
        for note in notes:
            run.ledger.say(note)
        run.start(place(run.job, settings, layout, address))
        return run.finish(run.search())


def _default_folder(job: Job) -> Path:
    stem = re.sub(r"[^\w.+-]", "_", job.workload.name) + time.strftime("-%Y%m%d-%H%M%S")
    names = (Path("runs", stem + f"-{number}" * (number > 1)) for number in range(1, 1000))
    return next(name for name in names if not name.exists())


def _advice(job: Job, backend: str, out: str | Path) -> list[str]:
    notes = []
    if backend == "auto" and job.backend == "sim":
        notes.append("This machine has no GPU, so kernels run on the simulator.")
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not is_uri(str(out)) and not str(out).startswith(("/", "~")):
        notes.append(f"{out} lies in this job's working folder, which Ray deletes. Give --out a full path or a URI.")
    if warning := workloads.placeholder_warning(job.workload):
        notes.append(f"Warning: {warning}")
    return notes


def evaluate(
    workload: WorkloadSource,
    file: str | Path,
    *,
    backend: str = "auto",
    shape: Names = None,
    ranks: int | None = None,
    sms: int | None = None,
    config: configs.Source = None,
    address: str | None = None,
) -> Verdict:
    """Take one kernel through the whole cascade. Ray is used only on a cluster, and never started."""
    settings = configs.load(config)
    job = make_job(workload, settings, backend=backend, shape=shape, ranks=ranks, sms=sms, address=address)
    source = workloads.read_source(Path(file))
    with sigterm_interrupts():
        if connection.lone_machine_gpus(address) is None:
            from cuco_ray.actors import single

            return single.judge(job, settings, source, address)
        with _local_cascade(job, settings) as cascade:
            verdict = cascade.judge(source)
            return cascade.judge(source) if verdict.retry else verdict


def _local_cascade(job: Job, settings: Config) -> Cascade:
    if job.backend == "cuda" and settings.cluster.nodes_per_group > 1:
        raise InputError("cluster.nodes_per_group asks for several nodes. Name their Ray cluster with --address.")
    return Cascade(job)


def analyze(file: str | Path) -> "Analysis":
    """Find the host NCCL calls that move data, and what feeds and consumes them."""
    from cuco_ray.search import fast_path

    return fast_path.analyze(workloads.read_source(Path(file)))


def transform(
    workload: WorkloadSource,
    *,
    comm: str,
    out: str | Path | None = None,
    backend: str = "auto",
    shape: Names = None,
    ranks: int | None = None,
    config: configs.Source = None,
    llm: Names = None,
    model: Names = None,
) -> Trial:
    """The fast path alone, on this machine. `out` is written only if the result passes the judge."""
    from cuco_ray.actors.inline import lower_here

    if comm not in (known := get_args(CommBackend)):
        raise InputError(f"--comm cannot be {comm!r}. {suggestion(str(comm), known)}")
    target = Path(out).expanduser() if out else None
    if target and (target.is_dir() or not target.parent.is_dir()):
        raise InputError(f"Cannot write {target}. Name a file in a folder that exists.")
    if target and target.exists() and any(map(target.samefile, workloads.input_files(workload))):
        raise InputError(f"{target} is one of the workload's own files. Name a new one, which may lie under seeds/.")
    settings = configs.load(config, {"llm": {"url": llm, "model": model}})
    job = make_job(workload, settings, backend=backend, shape=shape, ranks=ranks, address="local")
    with sigterm_interrupts(), _local_cascade(job, settings) as cascade:
        trial = lower_here(cascade, settings.llm, cast(CommBackend, comm))
    if target and trial.verdict.ok:
        try:
            target.write_text(trial.candidate.source, encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    return trial


def status(out: str | Path) -> Progress:
    """How a run stands, from any process. Its phase is "stopped" if it ended without finishing."""
    running = folder.has_writer(out)
    with folder.read(out) as run:
        if run.fact("job") is None:
            raise InputError(f"The run in {out} has not begun yet.")
        progress = run.progress()
    if running or progress.phase == "done":
        return progress
    return progress.model_copy(update={"phase": "stopped", "groups": 0, "seconds_left": None})
