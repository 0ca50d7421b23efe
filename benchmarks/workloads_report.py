"""Prints the table, and draws the plot, of what benchmarks/workloads.py has measured."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean

from pydantic import TypeAdapter, ValidationError

from cuco_ray.errors import InputError
from cuco_ray.model.base import Record
from cuco_ray.model.hardware import Timing
from cuco_ray.model.verdict import Depth, ShapeTime

# Parts of a step give no right output, so they are only timed. `tiles` is the seeds' tile loop with no transfer.
PARTS = ("compute", "communication", "tiles")
SAME_COMPUTE = ("flash_attention", "ulysses_attention")  # their seeds compute as their baselines do
KERNELS = {"two_streams": "two streams", "fast_path": "fast path", "seed": "shipped seed", "winner": "winner"}


class Row(Record):
    workload: str
    ranks: int
    shape: str
    topology: str
    timing: Timing
    depth: Depth
    baseline_us: float | None
    times: dict[str, ShapeTime]  # by the names in PARTS and KERNELS
    seed: str = ""  # the file behind times["seed"]
    failures: dict[str, str]

    @property
    def key(self) -> tuple[str, int, str]:
        return self.workload, self.ranks, self.shape

    @property
    def ceiling(self) -> float | None:
        """The speed-up if the shorter of the baseline's two parts were hidden completely behind the longer."""
        parts = [self.times.get("compute"), self.times.get("communication")]
        return min(part.speedup for part in parts if part) if all(parts) else None

    @property
    def result(self) -> ShapeTime | None:
        """The winner, or the seed where no search ran. Never the better of the two, which would reward noise."""
        return self.times.get("winner") or self.times.get("seed")

    @property
    def hidden(self) -> float | None:
        """The share of what can be hidden that the result hides, against its own time with no transfer."""
        own = self.times.get("tiles") or (self.times.get("compute") if self.workload in SAME_COMPUTE else None)
        result, communication = self.result, self.times.get("communication")
        if not (own and result and communication):
            return None
        shorter, longer = sorted(1 / time.speedup for time in (own, communication))
        return (shorter + longer - 1 / result.speedup) / shorter


_ROWS = TypeAdapter(list[Row])


def read_rows(path: Path) -> list[Row]:
    try:
        return _ROWS.validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(f"{path} is not a file of results. Name another, or measure again.\n{error}") from None


def write_rows(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text("[\n" + ",\n".join(row.model_dump_json() for row in rows) + "\n]\n")
    draft.replace(path)


def by_workload(rows: Iterable[Row]) -> dict[str, list[Row]]:
    ordered = sorted(rows, key=lambda row: (row.workload, row.ranks))
    return {name: list(own) for name, own in itertools.groupby(ordered, lambda row: row.workload)}


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))


def _number(value: float | None, pattern: str) -> str:
    return "–" if value is None else pattern.format(value)


def _speedup(time: ShapeTime | None) -> str:
    return f"{time.speedup:.2f} ({time.ci[0]:.2f}–{time.ci[1]:.2f})" if time else "–"


def _mean(values: Sequence[float | None]) -> float | None:
    """None if any is missing: a mean that left out a failed shape would flatter."""
    return geometric_mean(value for value in values if value) if values and all(values) else None


def _details(name: str, rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        parts = [row.times[part].candidate_us if part in row.times else None for part in PARTS]
        micros = [_number(us, "{:.1f}") for us in (*parts, row.baseline_us)]
        speedups = [_speedup(row.times.get(column)) for column in KERNELS]
        ceiling, hidden = _number(row.ceiling, "{:.2f}"), _number(row.hidden, "{:.0%}")
        return [row.shape, str(row.ranks), *micros, ceiling, *speedups, hidden]

    head = ["shape", "ranks", *(f"{part} µs" for part in (*PARTS, "baseline")), "ceiling", *KERNELS.values(), "hidden"]
    failures = dict.fromkeys(
        f"- With {row.ranks} ranks, {column} has no time: {message.strip().partition(chr(10))[0]}"
        for row in rows
        for column, message in row.failures.items()
    )
    return "\n\n".join(filter(None, [f"### {name}", _table(head, map(cells, rows)), "\n".join(failures)]))


def _summary(groups: dict[str, list[Row]]) -> str:
    def cells(name: str, rows: list[Row]) -> list[str]:
        results = [row.result.speedup if row.result else None for row in rows]
        known = [result for result in results if result]
        mean = _mean(results)
        figures = (_mean([row.ceiling for row in rows]), mean, min(known, default=None), max(known, default=None))
        sources = " and ".join(dict.fromkeys("winner" if "winner" in row.times else "seed" for row in rows))
        cut = _number(mean and 1 - 1 / mean, "{:.1%}")
        shares = [row.hidden for row in rows if row.hidden is not None]
        hidden = _number(fmean(shares) if len(shares) == len(rows) else None, "{:.0%}")
        return [name, str(len(rows)), sources, *(_number(figure, "{:.2f}") for figure in figures), cut, hidden]

    head = ["workload", "rows", "kernel", "mean ceiling", "mean speed-up", "worst", "best", "cut in latency", "hidden"]
    return _table(head, itertools.starmap(cells, groups.items()))


def report(rows: list[Row]) -> str:
    if not rows:
        return "Nothing was measured."
    groups = by_workload(rows)
    settings = "\n".join(dict.fromkeys(f"- {row.timing}, {row.depth} check: {row.topology}" for row in rows))
    legend = "Speed-ups are over the baseline, with 99% intervals. Means of ratios are geometric."
    sections = [settings, legend, _summary(groups), *itertools.starmap(_details, groups.items())]
    return "\n\n".join(sections)


def plot(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    groups = by_workload(rows)
    figure = Figure(figsize=(8, 1.2 + 0.7 * len(groups) + 0.19 * len(rows)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=[len(own) for own in groups.values()])[:, 0]
    styles = {"two_streams": "C7s", "fast_path": "C1^", "seed": "C0o", "winner": "C2D"}
    for panel, (name, own) in zip(panels, groups.items(), strict=True):
        panel.axvline(1, color="black", linewidth=0.8)
        for y, row in enumerate(own):
            if row.ceiling:
                panel.barh(y, row.ceiling - 1, left=1, color="0.88", label="up to the ceiling")
            for column, time in row.times.items():
                if column in KERNELS:
                    spread = [[time.speedup - time.ci[0]], [time.ci[1] - time.speedup]]
                    panel.errorbar(time.speedup, y, xerr=spread, fmt=styles[column], ms=4, label=KERNELS[column])
        panel.set_yticks(range(len(own)), [f"{row.shape}, {row.ranks} ranks" for row in own], fontsize=8)
        panel.set_ylim(len(own) - 0.5, -0.5)
        panel.set_title(name, loc="left", fontsize=10)
    panels[-1].set_xlabel("speed-up over the baseline")
    labels = {label: mark for p in panels for mark, label in zip(*p.get_legend_handles_labels(), strict=True)}
    figure.legend(labels.values(), labels, loc="outside lower center", ncols=5, frameon=False, fontsize=8)
    figure.suptitle("\n".join(dict.fromkeys(f"{row.timing}: {row.topology}" for row in rows)), fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cuco-ray"}):
        figure.savefig(path, metadata={"Date": None})


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the --out of benchmarks/workloads.py")
    parser.add_argument("--plot", type=Path, help="an .svg or .png file to write; needs matplotlib")
    options = parser.parse_args(arguments)
    try:
        rows = read_rows(options.results)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    print(report(rows))
    if options.plot and rows:
        plot(rows, options.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
