"""Measures the built-in workloads against their baselines and ceilings, and prints the table.

    python benchmarks/workloads.py --out results.json --candidates 40
    python benchmarks/workloads_report.py results.json --plot speedups.svg

Every time is paired with the baseline's by the same judge that the search uses. Results are added to --out after
each workload, so a long measurement can be split over several commands.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import sys
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads_report import PARTS, Row, read_rows, report, write_rows

import cuco_ray
from cuco_ray import workloads
from cuco_ray.actors.connection import lone_machine_gpus
from cuco_ray.backends.cascade import Cascade
from cuco_ray.backends.cuda import compiler
from cuco_ray.backends.cuda.evaluator import CudaEvaluator
from cuco_ray.errors import CucoError, InputError
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.job import Job
from cuco_ray.model.legality import missing_feature
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.source import read_directive
from cuco_ray.model.verdict import Depth, Verdict
from cuco_ray.model.workload import Range, Workload
from cuco_ray.search import design_space
from cuco_ray.search.fast_path import fusing, lower
from cuco_ray.search.fast_path.members import Unlowerable
from cuco_ray.search.fast_path.rules import lower_by_rules

VARIANTS = Path(__file__).parent / "variants"
TIMED_RANKS = (2, 4)  # eight on one GPU have too few SMs for their times to count
HUGE_BYTES = 8 << 30  # of all ranks' tensors; the judge needs about seven times as much


def fixed_shapes(workload: Workload) -> list[str]:
    shapes = workload.shapes.items()
    return [name for name, dims in shapes if name != "sim" and not any(isinstance(d, Range) for d in dims.values())]


def make_jobs(options: argparse.Namespace) -> list[Job]:
    """One for each workload and rank count: its shapes share a runner. A huge shape, which may not fit, fails alone."""
    jobs = []
    for name in options.workloads or workloads.builtin_names():
        workload = workloads.load(name)
        shared = [*VARIANTS.glob("*.cuh"), *(VARIANTS / workload.name).glob("*.cuh")]
        headers = {path.name: path.read_text() for path in shared} | {"baseline.cu": workload.baseline}
        workload = workload.model_copy(update={"headers": headers | workload.headers})
        shapes = tuple(shape for shape in options.shape or fixed_shapes(workload) if shape in workload.shapes)
        judge = JudgeSettings(simulate=False, max_samples=options.samples)
        for ranks in sorted(set(workload.ranks).intersection(options.ranks or TIMED_RANKS)):
            huge = [shape for shape in shapes if ranks * workload.bytes_per_rank(shape, ranks) > HUGE_BYTES]
            for own in filter(None, [tuple(shape for shape in shapes if shape not in huge), *zip(huge)]):
                jobs.append(Job(workload=workload, backend=options.backend, shapes=own, ranks=ranks, judge=judge))
    if not jobs:
        raise InputError("None of these workloads has that --shape and --ranks. Their workload.yaml lists both.")
    return jobs


def variants(job: Job, skip: Container[str] = ()) -> dict[str, str]:
    paths = sorted((VARIANTS / job.workload.name).glob("*.cu"))
    return {path.stem: path.read_text() for path in paths if path.stem not in skip}


def seeds(job: Job, backends: tuple[CommBackend, ...]) -> dict[str, str]:
    """A workload that ships none has the fusion rules' kernels."""
    designs = ((each, design) for each in backends for design in fusing.planned(job, each).designs[:1])
    found = job.workload.seeds or {f"rules_{each}.cu": design.source for each, design in designs}
    return {name: text for name, text in found.items() if not (d := read_directive(text)) or d.backend in backends}


def run_folder(job: Job, runs: Path) -> Path:
    return runs / f"{job.workload.name}-{job.ranks}"


def winner(job: Job, runs: Path) -> dict[str, str]:
    best = run_folder(job, runs) / "best.cu"
    return {"winner": best.read_text()} if best.exists() else {}


def compile_ahead(jobs: list[Job], runs: Path, skip: list[str], arch: str) -> None:
    """Fills the compile cache on all cores, so that the GPU does not wait for nvcc."""
    sources: dict[str, Job] = {}
    for job in jobs:
        own = [job.workload.baseline, *(variants(job, skip) | seeds(job, ("lsa",)) | winner(job, runs)).values()]
        if "fast_path" not in skip:
            with contextlib.suppress(Unlowerable):
                own.append(lower_by_rules(job.workload, "lsa"))
        sources |= dict.fromkeys(own, job)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runner = pool.submit(compiler.build_runner, arch)
        list(pool.map(lambda source: compiler.compile_kernel(sources[source], arch, source), sources))
        runner.result()


def search(job: Job, options: argparse.Namespace) -> None:
    workload = workloads.load(job.workload.name)
    if job.backend == "cuda" and (lone_machine_gpus(None) or job.ranks) < job.ranks:
        workload = workload.model_copy(update={"seeds": seeds(job, ("lsa",))})  # a shared GPU cannot time GIN
    cuco_ray.optimize(
        workload,
        out=run_folder(job, options.runs),
        config=options.config,
        backend=job.backend,
        shape=job.shapes,
        ranks=job.ranks,
        candidates=options.candidates,
    )


def measure(job: Job, runs: Path, depth: Depth, skip: list[str]) -> list[Row]:
    verdicts: dict[str, Verdict] = {}
    found = winner(job, runs)
    lesser: Depth = "quick" if depth == "full" else depth  # for the kernels that the result is compared with
    with Cascade(job) as cascade:
        hardware, evaluator = cascade.hardware, cascade.evaluator
        backends = design_space.backends(hardware)

        async def judge(source: str) -> Verdict:
            return cascade.judge(source, lesser)

        for column, source in (variants(job, skip) | found).items():
            if column not in PARTS:
                verdicts[column] = cascade.judge(source, depth if column in found else lesser)
            elif isinstance(evaluator, CudaEvaluator):
                built = compiler.compile_kernel(job, hardware.arch, source)  # a part need not keep the contract
                verdicts[column] = built if isinstance(built, Verdict) else evaluator.time(built, depth)
        if backends and "fast_path" not in skip:
            verdicts["fast_path"] = asyncio.run(lower(job, hardware, judge, None, backends[0])).verdict
        usable = {name: text for name, text in seeds(job, backends).items() if not missing_feature(text, hardware)}
        shipped = {name: cascade.judge(source, lesser if found else depth) for name, source in usable.items()}

    # One seed stands for all shapes, as it would in use.
    seed = max(shipped, key=lambda name: shipped[name].speedup or 0, default="")
    verdicts |= {"seed": shipped[seed]} if seed else {}
    failed = (verdicts | shipped).items()
    failures = {column: v.message for column, v in failed if not v.shapes and column != "seed"}
    rows = []
    for shape in job.shapes:
        times = {column: t for column, verdict in verdicts.items() for t in verdict.shapes if t.shape == shape}
        rows.append(
            Row(
                workload=job.workload.name,
                ranks=job.ranks,
                shape=shape,
                topology=hardware.topology,
                timing=hardware.timing,
                depth=depth,
                baseline_us=statistics.median(time.baseline_us for time in times.values()) if times else None,
                times=times,
                seed=seed,
                failures=failures,
            )
        )
    return rows


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="default: all built-in ones")
    parser.add_argument("--shape", action="append", help="may be repeated; default: every fixed shape")
    parser.add_argument("--ranks", action="append", type=int, help="may be repeated; default: 2 and 4")
    parser.add_argument("--depth", choices=["quick", "full", "final"], default="full", help="of the result's check")
    parser.add_argument(
        "--samples", type=int, default=96, choices=[24, 48, 96], help="most pairs, unless depth is final"
    )
    parser.add_argument("--skip", action="append", default=[], choices=[*PARTS, "two_streams", "fast_path"])
    parser.add_argument("--backend", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"), help="holds WORKLOAD-RANKS/best.cu")
    parser.add_argument("--candidates", type=int, help="search with this budget where --runs has no winner yet")
    parser.add_argument("--config", type=Path, help="settings for those searches")
    parser.add_argument("--out", type=Path, help="a JSON file; rows measured again are replaced, others kept")
    parser.add_argument("--compile-only", metavar="ARCH", help="fill the compile cache, say for sm_90a; needs no GPU")
    return parser.parse_args(arguments)


def run(options: argparse.Namespace) -> int:
    jobs = make_jobs(options)
    if options.compile_only:
        compile_ahead(jobs, options.runs, options.skip, options.compile_only)
        return 0
    rows = {row.key: row for row in read_rows(options.out)} if options.out and options.out.exists() else {}
    if options.backend == "cuda":
        with contextlib.closing(CudaEvaluator(jobs[0])) as evaluator:
            compile_ahead(jobs, options.runs, options.skip, evaluator.arch())
    failed = False
    for job in jobs:
        title = f"{job.workload.name}, {job.ranks} ranks, at {', '.join(job.shapes)}"
        print(title, file=sys.stderr, flush=True)
        try:
            if options.candidates and not winner(job, options.runs):
                search(job, options)
            measured = measure(job, options.runs, options.depth, options.skip)
        except CucoError as error:
            print(f"{title}, could not be measured: {error}", file=sys.stderr)
            failed = True
            continue
        failed |= any(row.failures for row in measured)
        rows |= {row.key: row for row in measured}
        if options.out:
            write_rows(options.out, list(rows.values()))
    print(report(list(rows.values())))
    return int(failed)


def main(arguments: list[str] | None = None) -> int:
    try:
        return run(parse(arguments))
    except CucoError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
