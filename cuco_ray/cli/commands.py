"""One function for each command: call the API, and say what came of it."""

import dataclasses
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cuco_ray
from cuco_ray.cli import describe
from cuco_ray.cli.outcome import DONE, FAILED, REJECTED, Outcome, printable
from cuco_ray.errors import InputError
from cuco_ray.model.verdict import Verdict

if TYPE_CHECKING:
    from cuco_ray.doctor.check import Check

_EXIT_CODES = {"ok": DONE, "rejected": REJECTED, "error": FAILED}


def _run(workload: str, **flags: Any) -> Outcome:
    from cuco_ray.cli import progress

    with progress.display() as show:
        result = cuco_ray.optimize(workload, on_progress=show, **flags)
    return Outcome(result.summary(), describe.result(result))


def _resume(run: str, **flags: Any) -> Outcome:
    from cuco_ray.cli import progress

    with progress.display() as show:
        result = cuco_ray.resume(run, on_progress=show, **flags)
    return Outcome(result.summary(), describe.result(result))


def _judged(verdict: Verdict, name: str, **more: Any) -> Outcome:
    return Outcome(verdict.model_dump(mode="json") | more, describe.verdict(verdict, name), _EXIT_CODES[verdict.status])


def _eval(workload: str, file: str, **flags: Any) -> Outcome:
    return _judged(cuco_ray.evaluate(workload, file, **flags), file)


def _profile(workload: str, file: str | None, **flags: Any) -> Outcome:
    from cuco_ray.api import Rejected
    from cuco_ray.cli import profiles

    try:
        found = cuco_ray.profile(workload, file, **flags)
    except Rejected as refusal:
        return _judged(refusal.verdict, f"{file} was not profiled")
    trace = f"\nWrote {flags['out']}. Open it at ui.perfetto.dev." if flags["out"] else ""
    return Outcome(found.model_dump(mode="json"), profiles.profile(found, file or workload) + trace)


def _build(workload: str, file: str, **flags: Any) -> Outcome:
    built = cuco_ray.build(workload, file, **flags)
    word = {"ok": "builds", "rejected": "does not build", "error": "could not be built"}[built.status]
    lines = [
        f"{file}: {word} for {built.arch}",
        built.message,
        *(f"  {line}" for line in built.resources + built.notes),
    ]
    return Outcome(built.model_dump(mode="json"), "\n".join(filter(None, lines)), _EXIT_CODES[built.status])


def _analyze(file_or_workload: str, ranks: int | None) -> Outcome:
    analysis = cuco_ray.analyze(file_or_workload, ranks=ranks)
    return Outcome(analysis.model_dump(mode="json"), str(analysis))


def _transform(workload: str, out: str, **flags: Any) -> Outcome:
    made = cuco_ray.transform(workload, out=out, **flags)
    more = made.model_dump(mode="json", include={"rules", "not_fused"}) | {"out": out if made.verdict.ok else None}
    judged = _judged(made.verdict, out if made.verdict.ok else f"{out} was not written", **more)
    notes = [f"Fused by {', '.join(made.rules)}."] if made.rules else []
    notes += ["It is not fused:", *(f"  {reason}" for reason in made.not_fused)] if made.not_fused else []
    return dataclasses.replace(judged, text="\n".join([judged.text, *notes]))


def _status(run: str) -> Outcome:
    from cuco_ray.cli import progress

    now = cuco_ray.status(run)
    cure = f"\nTo go on: cuco-ray resume {shlex.quote(run)}" if now.phase == "stopped" else ""
    return Outcome(
        now.model_dump(mode="json", exclude={"news"}), f"{now.workload}\n{describe.table(progress.rows(now))}{cure}"
    )


def _report(run: str, out: str | None) -> Outcome:
    page = cuco_ray.write_report(run, out)
    return Outcome({"out": str(page)}, str(page))


def _export(run_or_workload: str, file: str | None, out: str | None, name: str | None, **judging: Any) -> Outcome:
    from cuco_ray.api import Rejected

    def say(line: str) -> None:
        print(printable(line), file=sys.stderr)

    if file:
        try:
            folder = cuco_ray.export_file(run_or_workload, file, out=out, name=name, say=say, **judging)
        except Rejected as refusal:
            return _judged(refusal.verdict, f"{file} was not exported", out=None)
    elif given := [flag for flag, value in judging.items() if value not in (None, "auto")]:
        raise InputError(f"--{given[0]} is for `export WORKLOAD FILE`. A run's winner is exported as it was judged.")
    else:
        folder = cuco_ray.export_winner(run_or_workload, out, name=name, say=say)
    # pip takes a bare name for a package of its index.
    install = shlex.join(["pip", "install", str(folder) if folder.is_absolute() else f"./{folder}"])
    return Outcome({"out": str(folder)}, f"Wrote {folder}. Install it with: {install}")


def _init(folder: str, **flags: Any) -> Outcome:
    written = cuco_ray.init_workload(folder, **flags)
    baseline = shlex.quote(str(Path(folder) / "baseline.cu"))
    lines = [
        f"Wrote {', '.join(written.files)} in {folder}.",
        *(f"  - {note}" for note in written.notes),
        "Check the baseline, then search:",
        f"  cuco-ray eval {shlex.quote(folder)} {baseline}",
        f"  cuco-ray run {shlex.quote(folder)}",
    ]
    return Outcome(written.model_dump(mode="json"), "\n".join(lines))


def _mcp(workload: str, **flags: Any) -> Outcome:
    cuco_ray.serve_mcp(workload, **flags)
    return Outcome({})


def _doctor(**flags: Any) -> Outcome:
    def show(check: "Check") -> None:
        print(printable(f"{check.status:<7} {check.label}"), file=sys.stderr)

    diagnosis = cuco_ray.diagnose(on_check=show if flags["full"] else None, **flags)
    rows = ((f"{check.status:<7} {check.label}", f"{check.detail}\n{check.cure}") for check in diagnosis.checks)
    text = f"{describe.table(rows)}\n\n{diagnosis.conclusion}"
    text += f"\nWrote {diagnosis.out}, which holds no keys and can go with a report." if diagnosis.out else ""
    return Outcome(diagnosis.model_dump(mode="json"), text, DONE if diagnosis.ready else FAILED)


BY_NAME: dict[str, Callable[..., Outcome]] = {
    "run": _run,
    "resume": _resume,
    "eval": _eval,
    "profile": _profile,
    "build": _build,
    "analyze": _analyze,
    "transform": _transform,
    "status": _status,
    "report": _report,
    "export": _export,
    "init": _init,
    "mcp": _mcp,
    "doctor": _doctor,
}
