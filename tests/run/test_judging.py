"""Who gets the full check, over a pool whose verdicts are scripted."""

import asyncio
import contextlib

import pytest

from cuco_ray.backends import cascade
from cuco_ray.backends.interface import Build
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.loop import Judging
from tests.search.slow_path.world import HARDWARE, JOB


class Pool:
    """A source is its speed-up. The simulator takes long over 2.0, and then says `found`."""

    def __init__(self, found):
        self.found, self.passed_over = found, asyncio.Event()

    async def hardware(self, like):
        return [HARDWARE]

    def builder(self):
        return contextlib.nullcontext(self.call)

    def group(self, like):
        return contextlib.nullcontext(self.call)

    async def call(self, step, *arguments):
        if step is cascade.build:
            return Build(arguments[1], b"")
        if step is cascade.evaluate:
            speedup, to_beat = float(arguments[0].source), arguments[2]
            if speedup <= to_beat:
                self.passed_over.set()
            depth = "full" if speedup > to_beat else "quick"
            return Verdict(status="ok", stage="time", speedup=speedup, depth=depth, topology=HARDWARE.topology)
        await self.passed_over.wait()
        return (arguments[1] == "2.0" and self.found) or arguments[2]


@pytest.mark.parametrize("found", [None, Verdict.rejected("simulate", "race", "")])
def test_a_runner_up_is_owed_the_full_check_only_if_the_faster_kernel_falls(found):
    judging = Judging(JOB.model_copy(update={"backend": "cuda"}), Pool(found))

    async def both():
        return await asyncio.gather(judging.judge("2.0"), judging.judge("1.5"))

    runner_up = asyncio.run(both())[1]
    assert (runner_up.depth, judging.would_lead(runner_up)) == ("quick", bool(found))


def test_a_lead_that_no_measurement_could_confirm_gets_no_full_check():
    async def in_turn():
        judging = Judging(JOB.model_copy(update={"backend": "sim"}), Pool(None))
        return [(await judging.judge(source)).depth for source in ("2.0", "2.001", "2.01")]

    assert asyncio.run(in_turn()) == ["full", "quick", "full"]
