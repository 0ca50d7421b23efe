"""The API's records as text for people."""

import shlex
from collections.abc import Iterable

from cuco_ray import wording
from cuco_ray.model.hardware import Timing
from cuco_ray.model.places import within
from cuco_ray.model.result import Best, Result
from cuco_ray.model.verdict import Verdict

_ENDINGS = {
    "time": "the time budget ran out",
    "cost": "the cost budget ran out",
    "replies": "the budget of replies ran out",
    "tokens": "the token budget ran out",
    "stalled": "nothing had improved for long",
    "bound": "the bound was near",
    "exhausted": "nothing was left to try",
    "mailbox": "waiting for replies",
    "interrupted": "interrupted",
    "failed": "stopped by an error",
}


def table(rows: Iterable[tuple[str, str]]) -> str:
    shown = [(name, value) for name, value in rows if value]
    width = max((len(name) for name, _ in shown), default=0)
    indent = "\n" + " " * (width + 4)
    return "\n".join(f"  {name:<{width}}  {indent.join(value.splitlines())}" for name, value in shown)


def _step(baseline_us: float | None, candidate_us: float | None) -> str:
    if baseline_us is None or candidate_us is None:
        return ""
    return f"{wording.step_time(candidate_us)} against the baseline's {wording.step_time(baseline_us)}"


def _times(timed: Verdict | Best, timing: Timing | None, topology: str) -> list[tuple[str, str]]:
    if timed.speedup is None:
        return [("speed-up", "not timed"), ("on", topology)]
    several = len(timed.shapes) > 1
    labels = [wording.speedup(timed.speedup, timed.ci), "geometric mean" * several, wording.TIMINGS.get(timing or "")]
    rows = [("speed-up", ", ".join(filter(None, labels)))]
    if several:
        worst = min(timed.shapes, key=lambda shape: shape.speedup)
        lines = (
            f"{shape.shape}: {wording.speedup(shape.speedup, shape.ci)}, {_step(shape.baseline_us, shape.candidate_us)}"
            + (" (worst)" if shape is worst else "")
            for shape in timed.shapes
        )
        rows.append(("shapes", "\n".join(lines)))
    else:
        shape = f", at shape {timed.shapes[0].shape}" if timed.shapes else ""
        step = _step(timed.baseline_us, timed.candidate_us)
        rows.append(("step", step and step + shape))
    return [*rows, ("projected", wording.projected(timed.projection) if timed.projection else ""), ("on", topology)]


def verdict(judged: Verdict, name: str) -> str:
    if not judged.ok:
        word = "rejected" if judged.status == "rejected" else "could not be judged"
        cause = f" ({judged.cause})" if judged.cause not in ("", judged.stage) else ""
        where = f"\nOn {judged.topology}." if judged.topology else ""
        return f"{name}: {word} at {judged.stage}{cause}\n{judged.message}{where}"
    rows = _times(judged, judged.timing, judged.topology)
    rows += [("checks", "\n".join(judged.checks)), ("note", judged.message)]
    return f"{name}: accepted\n{table(rows)}"


def result(run: Result) -> str:
    best, out = run.best, run.out.rstrip("/")
    won = best.origin != "baseline"
    ending = f"; {_ENDINGS[run.ended]}" if run.ended in _ENDINGS else ""
    rows = [
        *(_times(best, run.timing, run.topology) if won else [("on", run.topology)]),
        ("origin", wording.ORIGINS[best.origin] if won else ""),
        ("directive", str(best.directive or "")),
        ("search", f"{wording.count(run.candidates, 'candidate')} in {wording.duration(run.elapsed)}, "
                   f"{run.accepted} accepted{ending}"),
        ("kernel", within(out, "best.cu") + (", verified" * best.verified if won else ", which is the baseline")),
        ("report", within(out, "report.html")),
    ]  # fmt: skip
    head = f"candidate {best.id} wins" if won else "nothing beat the baseline"
    if run.ended == "mailbox":
        head = f"paused, and {f'candidate {best.id}' if won else 'the baseline'} leads"
    lines = ["", f"{run.workload}: {head}", table(rows), *run.notes]
    if run.timing == "modelled":
        command = shlex.join(["cuco-ray", "run", *run.arguments, "--backend", "cuda"])
        lines.append(f"For measured figures, run `{command}` on a machine with an NVIDIA GPU.")
    elif won and run.timing == "measured":
        lines.append(f"To use it in your application: cuco-ray export {shlex.quote(out)}")
    return "\n".join(lines)
