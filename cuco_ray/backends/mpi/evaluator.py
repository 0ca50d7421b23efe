"""Runs a program and the baseline in turns, and compares the times that they report."""

import time
from typing import NoReturn

from cuco_ray.backends.cuda import devices, toolchain
from cuco_ray.backends.interface import Build, Evaluator
from cuco_ray.backends.mpi.launch import run_program
from cuco_ray.backends.mpi.output import reported_microseconds
from cuco_ray.errors import BaselineError, InputError, SetupError
from cuco_ray.judge import statistics
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Depth, Verdict

QUICK_SAMPLES = 3
PATIENCE = 10  # a candidate may take this many times as long as the baseline, start-up included

_SHARED_GPU = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}


class MpiEvaluator(Evaluator):
    _baseline: Build
    _hardware: Hardware

    def __init__(self, job: Job) -> None:
        self._job, self._gpus = job, devices.visible_gpus()[: job.ranks]
        self._shared = 0 < len(self._gpus) < job.ranks
        self._seconds = job.judge.program_seconds

    def arch(self) -> str:
        return self._gpus[0].arch if self._gpus else "sm_90a"

    def start(self, baseline: Build) -> Hardware:
        began = time.monotonic()
        if isinstance(failure := self._run(baseline), Verdict):
            problem = f"The program {self._job.workload.name} fails as it is. {failure.message}"
            if self._gpus:
                raise BaselineError(problem)
            raise SetupError(
                f"{problem}\nThis machine has no GPU, and the simulator does not run standalone programs. "
                "Use a machine with GPUs, or port the program to the kernel contract (docs/mpi.md)."
            )
        self._seconds = min(self._seconds, self._job.judge.stall_seconds + PATIENCE * (time.monotonic() - began))
        self._baseline, self._hardware = baseline, self._describe()
        return self._hardware

    def profile(self, build: Build | None, verdict: Verdict | None) -> NoReturn:
        raise InputError("An MPI program times itself, so it cannot be profiled.")

    def close(self) -> None:
        """No process outlives a call."""

    def judge(self, build: Build, depth: Depth = "quick", to_beat: float | None = None) -> Verdict:
        samples = QUICK_SAMPLES if depth == "quick" else self._job.judge.program_samples
        candidate_us: list[float] = []
        baseline_us: list[float] = []
        pair = [(build, candidate_us), (self._baseline, baseline_us)]
        for sample in range(samples):
            for program, times in pair if sample % 2 == 0 else reversed(pair):
                result = self._run(program)
                if not isinstance(result, Verdict):
                    times.append(result)
                    continue
                # On a machine that is too busy for the baseline, a hang says nothing.
                control = self._run(self._baseline) if program is build and result.cause == "hang" else None
                if times is baseline_us or isinstance(control, Verdict):
                    return Verdict.error("time", "machine", f"The baseline failed. {result.message}", retry=True)
                return result
        figures = statistics.combined([statistics.paired("default", baseline_us, candidate_us)])
        checks = (f"its own check, in {samples} runs", "not checked or timed by the judge")
        figures |= {"timing": "self-reported", "topology": self._hardware.topology}
        return Verdict(status="ok", stage="time", checks=checks, **figures)

    def _run(self, program: Build) -> float | Verdict:
        env = toolchain.find().environment() | (_SHARED_GPU if self._shared else {}) | self._job.nccl_env
        return reported_microseconds(run_program(self._job, program.binary, self._seconds, env), self._seconds)

    def _describe(self) -> Hardware:
        gpus, ranks = self._gpus, self._job.ranks
        where = f"on {len(gpus)} {gpus[0].name}" if gpus else "on the CPU, with no GPU"
        links = devices.describe_links(gpus) if gpus else []
        # Only the program opens a communicator, so what NCCL offers is inferred from the devices.
        return Hardware(
            topology=f"{ranks} MPI processes {where}" + (", taking turns on it" if self._shared else ""),
            timing="self-reported",
            gpu=gpus[0].name if gpus else "none",
            arch=self.arch(),
            ranks=ranks,
            sms=0,
            shared_gpu=self._shared,
            lsa_team_size=ranks if gpus else 0,
            gin="native" if any(link.startswith("NIC") for link in links) else "none",
            nccl=toolchain.find().nccl_version,
            memory_bytes=gpus[0].memory_bytes if gpus else 0,
            links=tuple(links),
        )
