"""Plants one mechanical fault at a time in right kernels and header parts, and counts those that the simulator finds.

python benchmarks/mutation.py RESULTS.jsonl   goes on where RESULTS.jsonl ends, and prints the tables

A part gets faults only in lines that one of the kernels runs. mutation_survivors.yaml accounts for faults that pass
the quick check, and these count as survivors. Any other goes on to the other kernels that run its line, and
to the deeper checks. If it passes those too, the exit status is 1.
"""

import argparse
import functools
import itertools
import json
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from mutation_faults import KINDS, Fault, faults

from cuco_ray import parts, workloads
from cuco_ray.backends import headers
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim.compiler import compile_kernel
from cuco_ray.backends.sim.evaluator import SimEvaluator
from cuco_ray.backends.sim.inspection import Inspection, Setup
from cuco_ray.backends.sim.lines import inlined_at
from cuco_ray.backends.sim.machine import Machine
from cuco_ray.judge import plan
from cuco_ray.model.job import Job
from cuco_ray.model.source import with_knobs
from cuco_ray.model.verdict import Depth
from cuco_ray.search.fast_path.rules import lower_by_rules

HERE = Path(__file__).parent
# The workloads of the folders of model_kernels/. The first kernel that runs a part's line tests it, so cheap ones lead.
MODEL_WRITTEN = ["scale_allgather", "own_workload", "collectives/all_to_all", "collectives/all_reduce"]
SEEDED = ["allreduce_rmsnorm", "gemm_allgather", "allgather_gemm", "moe", "ulysses_attention"]
EVERY_CALL = str(HERE.parent / "tests/search/fast_path/every_call")
OUTCOMES = ("rejected", "cannot win", "survived")  # the second: the simulator could not check it

Row = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    workload: str  # a name or a folder
    name: str
    source: str

    def __str__(self) -> str:
        return f"{Path(self.workload).name}/{self.name}"


@dataclass(frozen=True)
class Mutant:
    key: str
    part: str | None  # None: the kernel's own file
    fault: Fault
    subjects: list[Subject]  # those that run it

    def attempts(self) -> list[tuple[Subject, Depth]]:
        """One kernel may not need what a part does for another, so each tries it."""
        first, *others = self.subjects
        quick: list[tuple[Subject, Depth]] = [(subject, "quick") for subject in others]
        return [(first, "quick"), (first, "final"), *quick, *((subject, "final") for subject in others[::-1][:2])]


def model_written() -> Iterator[Subject]:
    for name in MODEL_WRITTEN:
        for path in sorted((HERE / "model_kernels" / Path(name).name).glob("*.cu")):
            yield Subject(str(HERE.parent / "examples" / name), path.name, path.read_text())


def seeds() -> Iterator[Subject]:
    for name in SEEDED:
        yield from (Subject(name, *seed) for seed in sorted(job_of(name).workload.seeds.items(), reverse=True))


def collectives() -> Subject:
    """Every NCCL call as the rules lower it, with limits so low that the sim shape takes each way of sending."""
    source = lower_by_rules(job_of(EVERY_CALL).workload, "lsa")
    limits = ".staging_kib = 4, .piece_kib = 1, .one_shot_kib = 24,"
    source = source.replace("= comm_early_launch,", f"= comm_early_launch, {limits}")
    return Subject(EVERY_CALL, "lowered.cu", with_knobs(source, {"comm_threads": 128, "comm_bytes_per_thread": 16}))


@functools.cache
def job_of(workload: str) -> Job:
    loaded = workloads.load(workload)
    ranks = 3 if workload == EVERY_CALL else loaded.ranks[0]  # two never need two shots
    return Job(workload=loaded, backend="sim", shapes=("sim",), ranks=ranks)


def built(job: Job, source: str) -> Build:
    build = compile_kernel(job, source)
    assert isinstance(build, Build), build.message
    return build


def judge_of(job: Job, workload: str) -> SimEvaluator:
    """Its baseline has no fault, even if it uses the part that has."""
    judge = SimEvaluator(job)
    judge.start(built(job_of(workload), job.workload.baseline))
    return judge


@functools.cache
def lasting_judge_of(workload: str) -> SimEvaluator:
    return judge_of(job_of(workload), workload)


def lines_run(subject: Subject) -> set[tuple[str, int]]:
    job = job_of(subject.workload)
    build = built(job, subject.source)
    inspection = Inspection(Setup(job, Machine.of(job), built(job, job.workload.baseline)), build, job.sim.seconds)
    inspection.require(inspection.run("sim", job.ranks, plan.quick(job.ranks)))
    chains = inlined_at(job, build, sorted(inspection.blocks | inspection.shared_sites))
    return {line for chain in chains.values() for line in chain}


def in_kernels(subjects: Iterable[Subject]) -> list[Mutant]:
    return [Mutant(f"{one}: {fault.change}", None, fault, [one]) for one in subjects for fault in faults(one.source)]


def in_parts(subjects: Iterable[Subject]) -> dict[str, Mutant]:
    found: dict[str, Mutant] = {}
    for subject in subjects:
        run = lines_run(subject)
        for part, text in headers.included(subject.source, job_of(subject.workload)).items():
            for fault in faults(text) if part in parts.installed() else ():
                if (Path(part).name, fault.line) in run:
                    key = f"{part}: {fault.change}"
                    found.setdefault(key, Mutant(key, part, fault, [])).subjects.append(subject)
    return found


@functools.cache
def in_parts_by_user() -> tuple[list[Mutant], list[Mutant]]:
    """Those that a model-written kernel runs, and those that only seeds run."""
    common, seeded = in_parts(model_written()), in_parts(seeds())
    for key in common.keys() & seeded.keys():
        common[key].subjects.extend(seeded.pop(key).subjects)
    return list(common.values()), list(seeded.values())


# How many faults that build go into each kind of file, and from which they are drawn.
SAMPLES: dict[str, tuple[int, Callable[[], list[Mutant]]]] = {
    "model-written kernels": (130, lambda: in_kernels(model_written())),
    "parts that they run": (50, lambda: in_parts_by_user()[0]),
    "seeds": (55, lambda: in_kernels(seeds())),
    "parts that only seeds run": (75, lambda: in_parts_by_user()[1]),
    "collectives": (30, lambda: [one for one in in_parts([collectives()]).values() if "/collectives" in one.key]),
}


def shuffled(mutants: Iterable[Mutant]) -> list[Mutant]:
    """The kinds take turns, so that the rare ones are all tried."""
    ordered = sorted(mutants, key=lambda mutant: random.Random(mutant.key).random())
    by_kind = [[mutant for mutant in ordered if mutant.fault.kind == kind] for kind in KINDS]
    return [mutant for turn in itertools.zip_longest(*by_kind) for mutant in turn if mutant]


def judge(mutant: Mutant, attempt: int) -> Row:
    subject, depth = mutant.attempts()[attempt]
    job, source = job_of(subject.workload), mutant.fault.text
    if mutant.part:
        job = job.model_copy(update={"parts": parts.installed() | {mutant.part: source}})
        source = subject.source
    row = {"key": mutant.key, "kind": mutant.fault.kind, "line": mutant.fault.line, "kernel": str(subject)}
    row |= {"depth": depth, "attempt": attempt}
    build = compile_kernel(job, source)
    # The final check compiles once more, with the parts of its own job.
    evaluator = judge_of(job, subject.workload) if depth == "final" else lasting_judge_of(subject.workload)
    verdict = evaluator.judge(build, depth) if isinstance(build, Build) else build
    if verdict.retry:
        sys.exit(verdict.message)
    outcome = OUTCOMES[("rejected", "error", "ok").index(verdict.status)]
    row |= {"cause": verdict.cause, "message": verdict.message[:400]}
    return row | {"outcome": outcome if isinstance(build, Build) else "does not build"}


def report(rows: list[Row]) -> bool:
    """Whether every survivor is accounted for."""
    for column, names in (("sample", SAMPLES), ("kind", KINDS)):
        counts = Counter((name, row["outcome"]) for row in rows for name in (row[column], "all"))
        print(f"| {column} | planted | {' | '.join(OUTCOMES)} |\n|---|---|---|---|---|")
        for name in (*names, "all"):
            cells = [counts[name, outcome] for outcome in OUTCOMES]
            print(f"| {name} | {sum(cells)} | {' | '.join(map(str, cells))} |")
        print()
    at_once = sum(row["outcome"] == "rejected" and not row["attempt"] for row in rows)
    print(f"{at_once} were rejected by their first quick check.")
    print(f"{sum(row['outcome'] not in OUTCOMES for row in rows)} more did not build.")
    for row in filter(is_unexplained, rows):
        print(f"Not accounted for, in {row['kernel']}, line {row['line']} of {row['key']}")
    return not any(map(is_unexplained, rows))


def is_unexplained(row: Row) -> bool:
    return row["outcome"] == "survived" and row["key"] not in harmless()


@functools.cache
def harmless() -> set[str]:
    return {key for keys in yaml.safe_load((HERE / "mutation_survivors.yaml").read_text()).values() for key in keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--attempts", type=int, default=99, help="most for each fault; 1 stops after the quick check")
    parser.add_argument("--sample", action="append", choices=SAMPLES, help="only this one; may be repeated")
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    latest = {row["key"]: row for row in map(json.loads, lines)}

    def outcome(mutant: Mutant) -> Row:
        for attempt in range(min(args.attempts, len(mutant.attempts()))):
            if not (row := latest.get(mutant.key)) or (is_unexplained(row) and row["attempt"] < attempt):
                latest[mutant.key] = judge(mutant, attempt)
                with args.results.open("a") as file:
                    print(json.dumps(latest[mutant.key]), file=file)
        return latest[mutant.key]

    rows: list[Row] = []
    for sample in args.sample or SAMPLES:
        wanted, population = SAMPLES[sample]
        for mutant in shuffled(population()):
            rows.append(outcome(mutant) | {"sample": sample})
            if not (wanted := wanted - (rows[-1]["outcome"] in OUTCOMES)):
                break
    sys.exit(not report(rows))


if __name__ == "__main__":
    main()
