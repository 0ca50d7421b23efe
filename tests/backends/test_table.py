import re
from pathlib import Path

import cuco_ray
from cuco_ray import backends
from cuco_ray.backends import cascade
from cuco_ray.backends.interface import Backend, Build, Evaluator
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.verdict import Verdict

ROOT = Path(__file__).parents[2]
WORKLOAD, KERNEL = ROOT / "examples/scale_allgather", ROOT / "tests/gallery/accept/lsa_push.cu"


class Shortest(Backend, Evaluator):
    """A toy for which the shorter source is the faster one. It is its own evaluator."""

    def compile(self, arch, source, *, native_gin=False, tuning=False):
        return Build(source, source.encode())

    def evaluator(self, hosts=None):
        return self

    def arch(self):
        return "text"

    def start(self, baseline):
        self.baseline, self.depths = baseline, []
        return Hardware(topology="paper", timing="modelled", gpu="none", arch="text", ranks=2, sms=1, lsa_team_size=2)

    def judge(self, build, depth="quick", to_beat=None):
        self.depths.append(depth)
        return Verdict(status="ok", stage="time", speedup=len(self.baseline.binary) / len(build.binary))

    def close(self):
        pass


def test_a_new_back_end_is_a_class_and_a_row(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "shortest", f"{__name__}:Shortest")
    verdict = cuco_ray.evaluate(WORKLOAD, KERNEL, backend="shortest")
    assert verdict.speedup == len((WORKLOAD / "baseline.cu").read_bytes()) / len(KERNEL.read_bytes())
    assert not verdict.verified


def test_only_a_would_be_champion_gets_the_full_check():
    toy, half = Shortest(None), Build("a", b"a")
    toy.start(Build("aa", b"aa"))
    assert [cascade.evaluate(toy, half, "quick", to_beat).depth for to_beat in (2.1, 1.9)] == ["quick", "full"]
    assert toy.depths == ["quick", "quick", "full"]


def test_every_module_of_actors_needs_ray():
    for path in (ROOT / "cuco_ray/actors").glob("[!_]*.py"):
        assert re.search(r"^\s*(import|from) ray\b", path.read_text(), re.MULTILINE), path
