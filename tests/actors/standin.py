"""A cascade that compiles and runs nothing, for testing and timing what lies around it. Its speed-ups are made up.

`python -m tests.actors.standin OPTIONS_JSON ARGUMENT...` is the command line with this cascade.
"""

import contextlib
import json
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from cuco_ray.backends import cascade
from cuco_ray.backends.interface import Build
from cuco_ray.errors import BaselineError
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.source import read_knobs
from cuco_ray.model.verdict import Verdict

ROOT = Path(__file__).parents[2]
WORKLOAD = Path(__file__).with_name("workload")
CONFIG = {"search": {"fast_path": False}}


@dataclass(frozen=True)
class StandIn:
    build_seconds: float = 0.0
    judge_seconds: float = 0.0
    gpu: str = "stand-in"
    arch_by_resource: dict = field(default_factory=dict)  # a node that has this Ray resource has that architecture
    bad_baseline: bool = False
    racy: bool = False  # the simulator's part of the full check rejects all but the seeds
    cure: str = "no race"  # and the sources that have this text
    sim_seconds: float = 0.0  # the work that it needs for them
    log: str | None = None  # a file that gets a line of JSON for each build and verdict
    groups: int = 1  # no evaluator is ready before so many have logged their start
    full_disk: bool = False  # only the seeds can be built
    hardware: dict = field(default_factory=dict)  # further facts of it

    @contextlib.contextmanager
    def installed(self):
        steps = ("open_evaluator", "build_baseline", "precompile", "build", "confirm")
        with mock.patch.multiple(cascade, create=True, **{step: getattr(self, step) for step in steps}):
            yield self

    def note(self, **fields):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(json.dumps(fields | {"pid": os.getpid()}) + "\n")

    def notes(self, event):
        return [line for line in map(json.loads, Path(self.log).read_text().splitlines()) if line["event"] == event]

    def open_evaluator(self, job, hosts=None):
        return Evaluator(self, job)

    def build_baseline(self, job, arch):
        return Build(job.workload.baseline, arch.encode())

    def precompile(self, job, arch, source):
        pass

    def build(self, job, hardware, source, screened=True, tuning=False):
        self.note(event="build", screened=screened, tuning=tuning)
        time.sleep(self.build_seconds)
        if self.full_disk and source not in job.workload.seeds.values():
            return Verdict.error("build", "machine", "the cache's disk is full", retry=True)
        if any(knob.name == "unroll" and knob.value == 3 for knob in read_knobs(source)):
            return Verdict.rejected("build", "compile error", "line 1: unroll must be a power of two")
        return Build(source, hardware.arch.encode())

    def confirm(self, job, hardware, source, verdict):
        new = source not in job.workload.seeds.values()
        if new and job.sim.seconds < self.sim_seconds:
            return Verdict.error("simulate", "budget", "too much work")
        racy = self.racy and new and self.cure not in source
        race = Verdict.rejected("simulate", "race", "late in the run")
        return race.model_copy(update={"source_hash": verdict.source_hash}) if racy else verdict


class Evaluator:
    def __init__(self, options, job):
        import ray

        self.options, self.job = options, job
        self.node = ray.get_runtime_context().get_node_id()
        (resources,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == self.node)
        self._arch = next((arch for name, arch in options.arch_by_resource.items() if name in resources), "sm_90a")

    def arch(self):
        return self._arch

    def prepare(self):
        pass

    def start(self, baseline):
        if self.options.bad_baseline:
            raise BaselineError("The baseline fails its own reference.")
        assert baseline.binary.decode() == self._arch
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self.options.note(event="start", node=self.node, gpus=gpus, raylet=os.environ["RAY_RAYLET_PID"])
        while self.options.groups > 1 and len(self.options.notes("start")) < self.options.groups:
            time.sleep(0.05)
        self.hardware = Hardware(
            topology=f"{self.job.ranks} ranks on {self.options.gpu} ({self._arch})",
            timing="modelled",
            gpu=self.options.gpu,
            arch=self._arch,
            ranks=self.job.ranks,
            sms=32,
            lsa_team_size=self.job.ranks,
        ).model_copy(update=self.options.hardware)
        return self.hardware

    def judge(self, build, depth="quick", to_beat=None):
        began = time.time()
        time.sleep(self.options.judge_seconds if depth != "full" else 0)  # that follows a quick one
        if build.binary.decode() != self._arch:
            return Verdict.rejected("check", "crash", "built for another architecture")
        speedup = 0.9 + int(build.source_hash[:4], 16) / 0x10000
        if depth == "final":
            speedup -= 0.001  # so that a test can tell which figure was reported
        self.options.note(event="judge", hash=build.source_hash, depth=depth, began=began, ended=time.time())
        return Verdict(
            status="ok",
            stage="time",
            depth=depth,
            source_hash=build.source_hash,
            speedup=speedup,
            ci=(speedup - 0.002, speedup + 0.002),
            baseline_us=100.0,
            candidate_us=100.0 / speedup,
            timing="modelled",
            topology=self.hardware.topology,
        )

    def close(self):
        pass


def command(options, *arguments):
    return [sys.executable, "-m", "tests.actors.standin", json.dumps(options), *map(str, arguments)]


if __name__ == "__main__":
    from cuco_ray.cli import main
    from tests.actors import standin  # under its own name, by which Ray's workers can import it

    with standin.StandIn(**json.loads(sys.argv.pop(1))).installed():
        sys.exit(main())
