"""The Python API. Keywords match the flags of the commands. Whatever stops a job is a CucoError."""

import contextlib
import dataclasses
import json
import logging
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from cuco_ray import backends, jobs, workloads
from cuco_ray import config as configs
from cuco_ray.actors import connection
from cuco_ray.backends import cache, process
from cuco_ray.backends.cascade import Cascade
from cuco_ray.config import Config
from cuco_ray.errors import CucoError, InputError
from cuco_ray.jobs import Names, WorkloadSource, job_with_baseline, make_job
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.places import is_uri
from cuco_ray.model.profile import Profile
from cuco_ray.model.result import Built, Progress, Result, Transformed
from cuco_ray.model.verdict import Verdict
from cuco_ray.reading.text import suggestion
from cuco_ray.run.layout import Layout
from cuco_ray.run.thread import signals_interrupt
from cuco_ray.store import files, folder, secrets

if TYPE_CHECKING:
    from cuco_ray.search.fast_path.advice import Advice

_log = logging.getLogger("cuco_ray")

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
    from_run: str | Path | None = None,
    address: str | None = None,
    on_progress: OnProgress = None,
) -> Result:
    """Run the fast path and then the search, and measure the winner afresh.

    `out` is a new folder or a URI; the default is runs/NAME-TIME. The best kernels of the run `from_run` are seeds.
    `on_progress` is called in this thread, about twice a second. A Ray that the caller has started is joined and left
    running. On Ctrl-C, SIGTERM or SIGHUP the run's files are written, and KeyboardInterrupt is raised.
    """
    search = {"candidates": candidates, "islands": islands, "seed": seed}
    settings = configs.load(config, {"search": search, "llm": {"url": llm, "model": model}}, workload=workload)
    if out:
        folder.refuse_second_run(out)  # before a model is paid for a baseline
    job = job_with_baseline(workload, settings, backend=backend, shape=shape, ranks=ranks, sms=sms, address=address)
    workloads.require_filled(job.workload)
    seeds = jobs.best_of(from_run, job) if from_run else {}
    layout = Layout.of(job, settings, connection.lone_machine_gpus(address))
    out = out or jobs.default_folder(job)
    notes = _advice(job, backend, out)
    source, file = jobs.location(workload), jobs.file_of(config)  # before `out` exists: it may be named like a built-in
    urls = secrets.hide(settings.model_dump(mode="json"))["llm"]["url"]
    flags: dict[str, Any] = {"shape": [name for name in job.shapes if shape and name != "sim"], "ranks": ranks}
    flags |= {"sms": sms, "config": file, **search, "llm": ",".join(urls) if llm else None}
    flags |= {"model": ",".join(settings.llm.model) if model else None}
    flags |= {"from": from_run}
    arguments = [source or job.workload.name, *_as_flags(flags)]
    with _writing_run(out, "new", settings.cluster.upload_seconds) as run:
        run.journal.add_facts(
            job=job, source=source, arguments=arguments, config=settings, config_file=file, seeds=seeds
        )
        return _carry_out(run, job, settings, layout, address, on_progress, notes)


def _as_flags(flags: dict[str, Any]) -> Iterator[str]:
    for name, given in flags.items():
        for value in given if isinstance(given, list) else [given] * (given is not None):
            yield from (f"--{name}", str(value))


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
    with _writing_run(out, "resume") as run:
        if run.journal.fact("job") is None:
            raise InputError(
                f"The journal in {run.out} is empty. If this is a copy, bring run.db-wal along. "
                "Otherwise the run was killed before it began: start it again in another folder."
            )
        flags = {"search": {"candidates": candidates}, "llm": {"url": llm, "model": model}}
        settings, gpus = jobs.resumed_config(run.journal, config, flags), connection.lone_machine_gpus(address)
        run.upload_seconds = settings.cluster.upload_seconds
        notes = []
        if changed := jobs.changes(
            Job.model_validate(run.journal.history("job")[0]), where := run.journal.fact("source")
        ):
            notes.append(f"The workload in {where} has changed since the run began ({', '.join(changed)}).")
            if not force:
                raise InputError(f"{notes[0]} Start a new run, or add --force to go on with the run's own copy.")
        job = jobs.resumed(run.journal, settings, gpus, force=force)
        layout = Layout.of(job, settings, gpus)
        if file := jobs.file_of(config):
            run.journal.add_facts(config_file=file)
        return _carry_out(run, job, settings, layout, address, on_progress, notes, any_hardware=force)


@contextlib.contextmanager
def _writing_run(out: str | Path, mode: folder.Mode, upload_seconds: float = 2) -> Iterator[folder.RunFolder]:
    """Whatever stops the run gets a note on how to go on, if there is something to go on with."""
    with signals_interrupt(), contextlib.closing(folder.RunFolder(out, mode, upload_seconds=upload_seconds)) as run:
        try:
            yield run
        except (KeyboardInterrupt, CucoError) as stop:
            if not isinstance(stop, InputError) and run.journal.in_place and run.journal.trial(0):
                stop.add_note(f"What was recorded is safe. To go on: cuco-ray resume {shlex.quote(run.out)}")
            raise


def _carry_out(
    run_folder: folder.RunFolder,
    job: Job,
    settings: Config,
    layout: Layout,
    address: str | None,
    on_progress: OnProgress,
    notes: Sequence[str],
    *,
    any_hardware: bool = False,
) -> Result:
    from cuco_ray.run.head_start import head_start

    on_own_gpus = backends.of(job).uses_gpus and connection.lone_machine_gpus(address)
    with head_start(job, settings.search) if on_own_gpus else contextlib.nullcontext():
        from cuco_ray.run.run import Run

        with Run(run_folder, job, settings, on_progress, any_hardware=any_hardware) as run:
            from cuco_ray.actors.pool import place

            for note in notes:
                run.ledger.say(note)
            run.start(place(run.job, settings, layout, address))
            return run.finish(run.search())


def _advice(job: Job, backend: str, out: str | Path) -> list[str]:
    notes = []
    if backend == "auto" and job.backend == "sim":
        notes.append("This machine has no GPU, so kernels run on the simulator.")
    if jobs.in_ray_job() and not is_uri(str(out)) and not str(out).startswith(("/", "~")):
        notes.append(f"{out} lies in this job's working folder, which Ray deletes. Give --out a full path or a URI.")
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
    settings = configs.load(config, workload=workload)
    job = make_job(workload, settings, backend=backend, shape=shape, ranks=ranks, sms=sms, address=address)
    return _judge(job, settings, workloads.read_source(Path(file)), address)[0]


def _judge(job: Job, settings: Config, source: str, address: str | None) -> tuple[Verdict, Hardware]:
    with signals_interrupt():
        if connection.lone_machine_gpus(address) is None:
            from cuco_ray.actors.pool import place
            from cuco_ray.run.single import judge_on

            layout = dataclasses.replace(Layout.of(job, settings, None), groups=1, llm=None)
            with place(job, settings, layout, address) as pool:
                return judge_on(pool, job, source)
        with _local_cascade(job, settings) as cascade:
            verdict = cascade.judge(source)
            return cascade.judge(source) if verdict.retry else verdict, cascade.hardware


def profile(
    workload: WorkloadSource,
    file: str | Path | None = None,
    *,
    out: str | Path | None = None,
    backend: str = "auto",
    shape: Names = None,
    ranks: int | None = None,
    sms: int | None = None,
    config: configs.Source = None,
) -> Profile:
    """Where the baseline's time goes, or that of a kernel which passes the quick check, on this machine.

    `out` gets a trace that Perfetto opens.
    """
    from cuco_ray.judge.profile.timeline import perfetto

    settings = configs.load(config, workload=workload)
    job = make_job(workload, settings, backend=backend, shape=shape, ranks=ranks, sms=sms, address="local")
    if len(job.shapes) > 1:
        raise InputError("A profile is of one shape. Give --shape once.")
    workloads.require_filled(job.workload)
    source, target = workloads.read_source(Path(file)) if file else None, _trace_file(out) if out else None
    with signals_interrupt(), _local_cascade(job, settings) as cascade:
        found = cascade.profile(source)
    if isinstance(found, Verdict):
        raise Rejected(found)
    if target:
        with files.writing(target):
            target.write_text(json.dumps(perfetto(found[1])))
    return found[0]


def _trace_file(out: str | Path) -> Path:
    path = Path(out).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
    with files.writing(path):
        if path.is_file() and (old := path.read_bytes()) and not old.startswith(b'{"traceEvents"'):
            raise InputError(f"{path} exists, and is not a trace. Name another file, or remove this one.")
    return path


class Rejected(InputError):
    """The kernel that was to be exported or profiled did not pass the judge."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(f"The judge did not accept this kernel: {verdict.message}")
        self.verdict = verdict


def export_file(
    workload: WorkloadSource,
    file: str | Path,
    *,
    out: str | Path | None = None,
    name: str | None = None,
    backend: str = "auto",
    shape: Names = None,
    ranks: int | None = None,
    sms: int | None = None,
    config: configs.Source = None,
    address: str | None = None,
    say: Callable[[str], None] | None = None,
) -> Path:
    """Judge one kernel as `evaluate` does, and write it as a package: by default to NAME in the current folder."""
    from cuco_ray import export

    settings = configs.load(config, workload=workload)
    job = make_job(workload, settings, backend=backend, shape=shape, ranks=ranks, sms=sms, address=address)
    target, source = export.check_exportable(job, out, name), workloads.read_source(Path(file))
    verdict, hardware = _judge(job, settings, source, address)
    if not verdict.ok:
        raise Rejected(verdict)
    return export.export_kernel(job, hardware, source, verdict, target, name=name, say=say)


def _local_cascade(job: Job, settings: Config) -> Cascade:
    if backends.of(job).uses_gpus and settings.cluster.nodes_per_group > 1:
        raise InputError("cluster.nodes_per_group asks for several nodes. Name their Ray cluster with --address.")
    process.require(job.sandbox)
    return Cascade(job)


def build(workload: WorkloadSource, file: str | Path, *, arch: str = "sm_90a", config: configs.Source = None) -> Built:
    """Compile one kernel for a GPU, which this machine need not have. Nothing of it is run."""
    from cuco_ray.run.single import build_here

    job = make_job(workload, configs.load(config, workload=workload), backend="cuda")
    with signals_interrupt():
        return build_here(job, workloads.read_source(Path(file)), arch)


def analyze(file: WorkloadSource, *, ranks: int | None = None) -> "Advice":
    """Find the host NCCL calls that move data, what feeds and consumes them, and the fusion rules that fit.

    `file` is any CUDA source, or a workload. A workload's baseline.cu is read with that workload's sizes.
    """
    from cuco_ray.search.fast_path import advice

    path = Path(file).expanduser() if isinstance(file, str | Path) else Path()
    names_a_built_in = not path.suffix and not path.exists()
    if path.is_dir() or names_a_built_in or path.suffix in (".yaml", ".yml") or workloads.python_step(path):
        job = make_job(file, configs.load(None), backend="sim", ranks=ranks)
        return advice.of_workload(job.workload, job.ranks)
    if path.name == "baseline.cu":
        with contextlib.suppress(InputError):  # a workload that is not ready yet leaves the source
            return analyze(workloads.load(path.parent), ranks=ranks)
    return advice.of_source(workloads.read_source(path))


def transform(
    workload: WorkloadSource,
    *,
    comm: str,
    plain: bool = False,
    out: str | Path | None = None,
    backend: str = "auto",
    shape: Names = None,
    ranks: int | None = None,
    config: configs.Source = None,
    llm: Names = None,
    model: Names = None,
) -> Transformed:
    """The fast path alone, on this machine: a fused kernel where a rule fits, unless `plain`.

    `out` is written only if the result passes the judge, and replaces only what an earlier call wrote there.
    """
    from cuco_ray.run.single import lower_here

    if comm not in (known := get_args(CommBackend)):
        raise InputError(f"--comm cannot be {comm!r}. {suggestion(str(comm), known)}")
    target = Path(out).expanduser() if out else None
    if target and (target.is_dir() or not target.parent.is_dir()):
        raise InputError(f"Cannot write {target}. Name a file in a folder that exists.")
    if target and target.exists() and any(map(target.samefile, workloads.input_files(workload))):
        raise InputError(f"{target} is one of the workload's own files. Name a new one, which may lie under seeds/.")
    if target:
        _refuse_to_replace(target)
    settings = configs.load(config, {"llm": {"url": llm, "model": model}}, workload=workload)
    job = job_with_baseline(workload, settings, backend=backend, shape=shape, ranks=ranks, address="local")
    with signals_interrupt(), _local_cascade(job if settings.llm.url else job.without_model(), settings) as cascade:
        trial = lower_here(cascade, settings.llm, cast(CommBackend, comm), plain=plain)
    if target and trial.verdict.ok:
        _refuse_to_replace(target)  # it may have been edited meanwhile
        kernel = trial.candidate.source.encode()
        with files.writing(target):
            target.write_bytes(kernel)
        with contextlib.suppress(OSError):
            _receipt(target, kernel).parent.mkdir(parents=True, exist_ok=True)
            _receipt(target, kernel).touch()
    return trial


def _receipt(path: Path, content: bytes) -> Path:
    """It exists if we wrote this there. A stamp in the file would make it differ from the text that was judged."""
    return cache.root() / "written" / files.digest(bytes(path.resolve()) + content)


def _refuse_to_replace(path: Path) -> None:
    if path.is_file() and (content := path.read_bytes()) and not _receipt(path, content).exists():
        raise InputError(f"{path} exists, and is not as cuco-ray wrote it. Name another file, or remove this one.")


def write_report(run: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write the report of a run, finished or not, and return its path.

    The default is report.html in the run's folder, or in the current one when `run` is a URI.
    """
    from cuco_ray.report.page import render

    usual = (Path() if is_uri(str(run)) else Path(run).expanduser()) / folder.REPORT
    path = Path(out).expanduser() if out else usual
    path = path / folder.REPORT if path.is_dir() else path
    with folder.read(str(run)) as reader:
        page = files.stamped(render(reader).encode(errors="replace"))
    try:
        if path.exists() and (not path.is_file() or ((old := path.read_bytes()) and not files.is_stamped(old))):
            if is_uri(str(run)) or path.resolve() != usual.resolve():
                raise InputError(f"{path} exists, and is no report as cuco-ray wrote it. Name another, or remove it.")
            _log.warning(f"{path} was not as cuco-ray had written it, so it is kept as {files.keep(path, old).name}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, page)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {files.trouble(error)}. Name another place with --out.") from None
    return path


def status(out: str | Path) -> Progress:
    """How a run stands, from any process. Its phase is "stopped" if it ended without finishing."""
    running = folder.has_writer(out)
    with folder.read(out) as run:
        if run.fact("job") is None:
            raise InputError(f"The run in {out} has not begun yet.")
        progress = run.progress(running=running)
    if running or progress.phase == "done":
        return progress
    return progress.model_copy(update={"phase": "stopped", "groups": 0, "seconds_left": None})
