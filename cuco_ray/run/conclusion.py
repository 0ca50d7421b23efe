"""A run's result, with what its user should know about it, and its files."""

import shlex
from collections.abc import Iterator

from cuco_ray import wording
from cuco_ray.config import Config
from cuco_ray.model.links import aimed_at
from cuco_ray.model.result import Ending, Result
from cuco_ray.report.page import render
from cuco_ray.run.finals import Choice
from cuco_ray.run.pool import Say
from cuco_ray.store import files, outputs
from cuco_ray.store.folder import REPORT, RunFolder
from cuco_ray.store.journal import Journal


def conclude(run: Journal, choice: Choice, ended: Ending, config: Config, elapsed: float, out: str) -> Result:
    job, hardware, progress = run.job(), run.hardware(), run.progress()
    assert hardware is not None
    # The baseline has no times of its own: if it wins, those of its closest rival say how it was compared.
    timed = choice.verdict if choice.best.id else next((trial.verdict for trial in run.leaders(quick=True)), None)
    shapes = tuple(time.shape for time in timed.shapes) if timed and timed.shapes else job.shapes

    notes = list(choice.notes)
    if replaced := [shape for shape in job.shapes if shape not in shapes]:
        notes.append(f"Times are for shape {', '.join(shapes)}: {', '.join(replaced)} is too large to time here.")
    if choice.best.id == 0 and ended not in ("interrupted", "failed"):
        notes.append(f"{'Nothing beat the baseline' if timed else 'No kernel was timed'}, so best.cu is the baseline.")
    if choice.verdict.profile and not choice.verdict.projection and (link := aimed_at(job.judge, hardware)):
        notes.append(f"The winner's traffic was not counted, so its speed-up may not hold on {link}.")
    if unjudged := len(run.unjudged()):
        notes.append(f"The machine failed {wording.count(unjudged, 'candidate')}, which a resume judges again.")
    if unchecked := len(run.unchecked()):
        notes.append(
            f"The simulator could not check {wording.count(unchecked, 'candidate')}, which therefore cannot win. "
            f"Where a verdict blames too much work, resume with sim.seconds above {job.sim.seconds:g}."
        )
    return Result(
        workload=job.workload.name,
        backend=job.backend,
        timing=timed.timing if timed else None,
        topology=timed.topology if timed else hardware.topology,
        ranks=job.ranks,
        shapes=shapes,
        candidates=progress.candidates,
        accepted=progress.accepted,
        best=choice.best,
        ended=ended,
        notes=(*notes, *_why_it_ended(ended, config, out)),
        usage=progress.usage,
        elapsed=elapsed,
        out=out,
        arguments=run.fact("arguments") or (run.fact("source") or job.workload.name, "--ranks", str(job.ranks)),
    )


def publish(folder: RunFolder, result: Result, say: Say) -> None:
    folder.journal.check_place()
    folder.journal.add_facts(result=result)
    kept = folder.publish(outputs.render(folder.journal, result))
    kept |= folder.publish({REPORT: files.stamped(render(folder.journal).encode(errors="replace"))})
    for name, aside in kept.items():
        say(f"{name} was not as this run had written it, so it is kept as {aside}.")


def _why_it_ended(ended: Ending, config: Config, out: str) -> Iterator[str]:
    resume = f"`cuco-ray resume {shlex.quote(out)}`"
    match ended:
        case "interrupted" | "failed":
            yield f"The run stopped before its final measurement, so best.cu may not be its best. Go on with {resume}."
        case "mailbox":
            yield f"Prompts are waiting in {config.llm.target}. Put each reply beside its prompt, then run {resume}."
        case "stalled":
            yield f"The search ended since its last {config.search.patience} tries gained under 1%. {resume} goes on."
        case "bound":
            near = f"{config.search.near_bound or 1:.0%} of the speed of a perfect kernel"
            yield f"The search ended since its best kernel is near the bound, with at least {near}. {resume} goes on."
        case "exhausted":
            cure = " An LLM (--llm) can write new kernels." * (not config.llm.url)
            yield f"The search ended early, with nothing left to try.{cure}"
        case "replies" | "time" | "tokens" | "cost":
            yield f"The search ended when its budget of {ended} was spent."
