"""Judges the GPU judge, on gemm_allgather at S=2048: its false wins, its sensitivity, its cost and its memory.

python benchmarks/judge.py [--ranks N] [--trials N] [--compile-only ARCH]
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pynvml

from cuco_ray import workloads
from cuco_ray.backends import cascade
from cuco_ray.model.job import Job
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.verdict import Verdict

KERNELS = Path(__file__).with_name("judge_kernels")
PLANTED = 0.03
LAUNCH_US = 2  # about what the pause's launch adds to both sides


def paused(source: str, how: str) -> str:
    return source.replace("CUCO_KERNEL(Kernel)", f'#include "paused.cuh"\nCUCO_KERNEL({how}<Kernel>)')


def memory_mib() -> tuple[float, float]:
    """On the whole GPUs, since NVML cannot match processes in a container; and of this process and its runners."""
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    on_gpus = sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return on_gpus / 2**20, sum(process.memory_info().rss for process in processes) / 2**20


def show_memory(when: str) -> None:
    print("  memory {}: {:.0f} MiB on the GPU, {:.0f} MiB on the host".format(when, *memory_mib()))


def accepted(judge: cascade.Cascade, source: str) -> Verdict:
    verdict = judge.judge(source, "quick")
    if not verdict.ok:
        raise SystemExit(f"A correct kernel was not accepted: {verdict.message}")
    return verdict


def show_ratios(title: str, verdicts: list[Verdict], truth: float) -> None:
    ratios = sorted(verdict.speedup or 0 for verdict in verdicts)
    wins = sum(verdict.beats_baseline for verdict in verdicts)
    close = sum(abs(ratio / truth - 1) <= 0.02 for ratio in ratios)
    print(f"{title}: a win claimed {wins} times in {len(ratios)}; {close} ratios within 2% of {truth:g}")
    print(f"  ratios from {ratios[0]:.4f} to {ratios[-1]:.4f}, median {statistics.median(ratios):.4f}")


def against_itself_and_in_a_row(job: Job, seed: str, trials: int) -> float:
    """Returns the baseline's time."""
    with cascade.Cascade(job) as judge:
        print(f"{judge.hardware.topology}; NCCL {judge.hardware.nccl}; baseline on {judge.hardware.baseline_form}")
        verdicts, in_a_row = [], trials * 5 // 2
        for number in range(1, in_a_row + 1):
            itself = number % 5 in (1, 3)  # two in five
            verdicts.append((itself, accepted(judge, job.workload.baseline if itself else seed)))
            if number in (10, in_a_row // 2, in_a_row):
                show_memory(f"after {number} accepted in a row")
        show_ratios("The baseline against itself", [verdict for itself, verdict in verdicts if itself], 1)
        seconds = [verdict.seconds["evaluate"] for _, verdict in verdicts]
        print(f"GPU time a candidate: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")
    return statistics.median(verdict.baseline_us or 0 for _, verdict in verdicts)


def after_faults(job: Job, seed: str, faulty: list[str]) -> None:
    with cascade.Cascade(job) as judge:
        for source in faulty:
            verdict = judge.judge(source, "quick")
            after = accepted(judge, seed)
            costs = f"{verdict.seconds['evaluate']:.1f} s, then {after.seconds['evaluate']:.1f} s"
            show_memory(f"after a {verdict.cause} and one accepted ({costs})")


def planted(job: Job, baseline_us: float, trials: int) -> None:
    pause_ns = round(1000 * PLANTED * (baseline_us + LAUNCH_US) / (1 - PLANTED))
    workload = job.workload
    changes = {
        "baseline": paused(workload.baseline, "PausedTwice"),
        "shapes": {name: dims | {"pause_ns": pause_ns} for name, dims in workload.shapes.items()},
    }
    with cascade.Cascade(job.model_copy(update={"workload": workload.model_copy(update=changes)})) as judge:
        verdicts = [accepted(judge, paused(workload.baseline, "PausedOnce")) for _ in range(trials)]
    show_ratios(f"A planted {PLANTED:.0%} ({pause_ns} ns)", verdicts, 1 + PLANTED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--compile-only", metavar="ARCH", help="fill the compile cache, which needs no GPU")
    arguments = parser.parse_args()
    workload = workloads.load("gemm_allgather")
    workload = workload.model_copy(update={"headers": {"paused.cuh": (KERNELS / "paused.cuh").read_text()}})
    settings = JudgeSettings(simulate=False)
    job = Job(workload=workload, backend="cuda", shapes=("default",), ranks=arguments.ranks, judge=settings)
    seed = workload.seeds["fused_lsa.cu"]
    faulty = [(KERNELS / name).read_text() for name in ("hangs.cu", "crashes.cu")]
    baselines = [workload.baseline, *(paused(workload.baseline, how) for how in ("PausedOnce", "PausedTwice"))]

    arch = arguments.compile_only or cascade.open_evaluator(job).arch()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: cascade.precompile(job, arch, source, tuning=False), [seed, *faulty, *baselines]))
    if not arguments.compile_only:
        pynvml.nvmlInit()
        planted(job, against_itself_and_in_a_row(job, seed, arguments.trials), arguments.trials)
        after_faults(job, seed, faulty)


if __name__ == "__main__":
    main()
