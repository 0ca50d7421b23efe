"""How figures are written, on the terminal and in the report alike."""

from cuco_ray.model.profile import Projection

ORIGINS = {
    "baseline": "the baseline itself",
    "fast-path": "the fast path's lowering of the baseline",
    "seed": "a seed, from the workload or an earlier run",
    "knobs": "knob tuning",
    "llm": "written by a model",
}

TIMINGS = {
    "measured": "measured on GPUs",
    "modelled": "modelled by the CPU simulator, not measured",
    "self-reported": "self-reported by the program, not timed by the judge",
}


def speedup(value: float, interval: tuple[float, float] | None = None) -> str:
    """With the interval, unless it is a point."""
    if interval is None or f"{interval[0]:.3f}" == f"{interval[1]:.3f}":
        return f"{value:.3f}×"
    return f"{value:.3f}× ({interval[0]:.3f} to {interval[1]:.3f})"


def projected(projection: Projection) -> str:
    moved = "" if projection.traffic is None else f", {projection.traffic:.2f} times the baseline's,"
    return (
        f"{speedup(projection.speedup)} on {projection.link}, modelled: its traffic{moved} allows at most "
        f"{projection.allowed:.2f}×"
    )


def share_of_bound(share: float | None) -> str:
    if share is None:
        return "it beats the bound, which assumes the baseline's arithmetic and traffic"
    return f"{share:.0%} of the bound's speed"


def step_time(microseconds: float) -> str:
    return f"{microseconds / 1000:,.2f} ms" if microseconds >= 10_000 else f"{microseconds:,.1f} µs"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(count: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count:.0f} bytes"
