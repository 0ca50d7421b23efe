"""A winner as a folder that builds, and runs in an application, without this package."""

from collections.abc import Callable
from pathlib import Path

from cuco_ray import backends, parts, workloads
from cuco_ray.backends import cascade
from cuco_ray.errors import CucoError, InputError
from cuco_ray.export import files, interface
from cuco_ray.export.call import Call
from cuco_ray.judge import JUDGE_VERSION
from cuco_ray.model.candidate import source_hash
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.places import is_uri
from cuco_ray.model.result import Recheck
from cuco_ray.model.verdict import Verdict
from cuco_ray.store import folder

__all__ = ["check_exportable", "export_kernel", "export_winner"]

Say = Callable[[str], None] | None  # takes a line for the user


def export_winner(out: str | Path, to: str | Path | None = None, *, name: str | None = None, say: Say = None) -> Path:
    """Write the winner of the run at `out` to the folder `to`, by default export/ in the run's. Raises InputError."""
    with folder.read(out) as run:
        job, hardware, result = run.job(), run.hardware(), run.result()
        if result is None or hardware is None:
            raise InputError(f"{out}: the run has no winner yet. Let it end, or finish it with `cuco-ray resume`.")
        winner, recheck = run.trial(result.best.id), run.recheck(result.best.id)
    if winner is None or result.best.origin == "baseline":
        raise InputError(f"{out}: no kernel beat the baseline, so there is nothing to export. Keep the code you have.")
    if to is None and is_uri(str(out)):
        raise InputError(f"{out} is not a local folder. Name one for the export with --out.")
    target = check_exportable(job, Path(out) / "export" if to is None else to, name)

    source, verdict = winner.candidate.source, winner.final or winner.verdict
    if not job.parts or verdict.judge_version < JUDGE_VERSION:
        # One that could not be checked gets another try: the simulator may have lacked its compiler.
        if not (recheck and recheck.verdict.verified and recheck.verdict.judge_version >= JUDGE_VERSION):
            headers = job.parts or parts.installed()
            recheck = Recheck(
                id=result.best.id, verdict=_judge_again(job, hardware, source, verdict, say), parts=headers
            )
            try:
                folder.add_recheck(out, recheck)
            except CucoError as error:
                if say:
                    say(f"The new verdict is not in the run's journal: {error}")
        job, verdict = job.model_copy(update={"parts": recheck.parts}), recheck.verdict
    return export_kernel(job, hardware, source, verdict, target, name=name, say=say)


def export_kernel(
    job: Job,
    hardware: Hardware,
    source: str,
    verdict: Verdict,
    to: str | Path | None = None,
    *,
    name: str | None = None,
    say: Say = None,
) -> Path:
    """Write `source`, which earned `verdict` in this job on this hardware, to a new folder. Raises InputError."""
    target = check_exportable(job, to, name)
    _refuse_unproven(source, verdict)
    if verdict.judge_version < JUDGE_VERSION:
        _refuse_unproven(source, verdict := _judge_again(job, hardware, source, verdict, say))
    if say and (doubt := files.doubt(job, verdict)):
        say(f"The kernel is not verified: {doubt}. The export runs it only with allow_unverified.")
    if say and (lost := [time.shape for time in verdict.shapes if verdict.timing == "measured" and time.speedup < 1]):
        say(f"The kernel lost at {', '.join(lost)}, so the Python package falls back there.")
    files.write(files.render(job, hardware, source, verdict, interface.package_name(job.workload, name)), target)
    return target


def check_exportable(job: Job, to: str | Path | None = None, name: str | None = None) -> Path:
    """All that can be refused before a kernel is judged. Returns the folder, by default NAME in the current one."""
    if not backends.of(job).exports:
        raise InputError("An MPI program has no step to call. Use best.cu as it is, or port it (docs/mpi.md).")
    workloads.require_filled(job.workload)
    Call(job.workload, job.shapes[0])
    name = interface.package_name(job.workload, name)
    return files.require_empty(Path(name if to is None else to).expanduser())


def _refuse_unproven(source: str, verdict: Verdict) -> None:
    if not verdict.ok:
        raise InputError(f"The judge did not accept this kernel: {verdict.message}")
    if verdict.source_hash != source_hash(source):
        raise InputError("The verdict is for another source. Evaluate this one first.")
    if verdict.depth == "quick":
        raise InputError("This kernel has passed only the quick check. Give it the full one first.")


def _judge_again(job: Job, hardware: Hardware, source: str, verdict: Verdict, say: Say) -> Verdict:
    """On the simulator, with the job's headers or else today's. What a GPU has measured stays."""
    why = "an earlier, weaker judge passed it" if job.parts else "its run did not keep the headers it was judged with"
    if say:
        say(f"Judging the kernel again on the simulator, since {why}.")
    if not backends.of(job).uses_gpus:
        with cascade.Cascade(job) as judge:
            return judge.judge(source)
    earlier = [*verdict.checks, f"all the above, and the times, are from judge version {verdict.judge_version}"]
    earlier[-1] += "" if job.parts else ", with headers that may differ from those in kernel/"
    verdict = verdict.model_copy(update={"checks": tuple(earlier), "judge_version": JUDGE_VERSION, "verified": False})
    return cascade.confirm(job, hardware, source, verdict)
