"""Tries paths on one evaluator group, as a run would take them, each under a time-out."""

import asyncio
import contextlib
import logging
import textwrap
from collections.abc import Awaitable, Callable, Sequence
from operator import methodcaller
from typing import Any

from cuco_ray import backends, wording
from cuco_ray.backends import cascade
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim.evaluator import race_check
from cuco_ray.doctor import cures, links, paths
from cuco_ray.doctor.check import Check, Tell
from cuco_ray.doctor.paths import Probe
from cuco_ray.errors import CucoError
from cuco_ray.model import legality
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.faults import Fault, cancel
from cuco_ray.run.pool import Pool

START_SECONDS = 150  # with the runner to compile
PATH_SECONDS = 45
_LONGEST_REASON = 300


class Trial:
    """The first of `probes` is the baseline, which a group checks as it starts.

    A `thorough` one also measures the links and tries the race check. One that `remembers` tells later runs on these
    nodes which paths to leave out.
    """

    def __init__(
        self,
        job: Job,
        probes: Sequence[Probe],
        tell: Tell,
        *,
        nodes: int = 1,
        thorough: bool = False,
        remembers: bool = False,
    ) -> None:
        self.job, self._probes, self._tell, self._nodes = job, probes, tell, nodes
        on_gpus = backends.of(job).uses_gpus
        self._thorough, self._remembers = thorough and on_gpus, remembers and on_gpus
        self.hardware: Hardware | None = None  # once the group has started
        self.untried = [probe.name for probe in probes] + ["links", "race check"] * self._thorough

    async def run(self, pool: Pool) -> None:
        self._pool = pool
        try:
            await pool.open(self.job, logging.getLogger("cuco_ray").debug)
            if hardware := await self._start(self._probes[0]):
                await self._try_all(hardware)
            self.untried.clear()
        finally:
            await pool.close()

    async def _start(self, probe: Probe) -> Hardware | None:
        try:
            found = (await asyncio.wait_for(self._pool.hardware(), START_SECONDS))[0]
        except (CucoError, TimeoutError) as error:
            late = "The cluster did not provide the nodes" if self._pool.waiting else "The ranks did not start"
            problem = str(error) or f"{late} within {START_SECONDS:g} s."
            silent = not isinstance(error, CucoError) and self._nodes > 1
            cure = cures.for_message(problem, cures.NETWORK if silent else probe.cure)
            self._say(Check(name=probe.name, status="failed", detail=problem, cure=cure))
            return None
        self.hardware = found.model_copy(update={"left_out": {}})  # each path gets another chance
        form = f"; the fastest form: {found.baseline_form}" * (self._thorough and bool(found.baseline_form))
        self._say(Check(name=probe.name, status="ok", detail=f"a right all-gather on {found.topology}{form}"))
        return self.hardware

    async def _try_all(self, hardware: Hardware) -> None:
        lacking = legality.not_offered(hardware)
        builds = {
            probe: asyncio.create_task(self._on_builder(cascade.build, hardware, probe.source(self.job)))
            for probe in self._probes[1:]
            if probe.path not in lacking
        }
        racing = [asyncio.create_task(self._race_check(hardware))] if self._thorough else []
        try:
            if self._thorough:
                await self._links()
            for probe in self._probes[1:]:
                if probe in builds:
                    await self._try(probe, await builds[probe])
                else:
                    needed = self._nodes == 1 or probe.path not in ("lsa", "multimem")  # those end with the node
                    self._say(
                        Check(name=probe.name, status="absent", detail=lacking[probe.path], cure=probe.cure * needed)
                    )
            await asyncio.gather(*racing)
        finally:
            await cancel([*builds.values(), *racing])

    async def _try(self, probe: Probe, built: Build | Verdict) -> None:
        verdict = await self._judge(built, probe)
        if verdict.ok:
            time = f" in {wording.step_time(verdict.candidate_us)}, {verdict.timing}" if verdict.candidate_us else ""
            untimed = "" if time else f". {verdict.message.splitlines()[0]}"
            await self._remember(probe, None)
            self._say(Check(name=probe.name, status="ok", detail=f"a right all-gather{time}{untimed}"))
            return
        cure = cures.for_message(verdict.message, probe.cure)
        if self._remembers and probe.path and cure != cures.BUSY and await self._is_to_blame(probe, built, verdict):
            reason = textwrap.shorten(verdict.message, _LONGEST_REASON)
            if await self._remember(probe, f"`cuco-ray doctor --full` found, and can try again: {reason}"):
                cure += " Runs leave it out until `doctor --full` finds that it works."
        self._say(Check(name=probe.name, status="failed", detail=verdict.message, cure=cure))

    async def _is_to_blame(self, probe: Probe, built: Build | Verdict, verdict: Verdict) -> bool:
        """The path, and not a trouble of the whole machine that may pass, such as another job's turn on the GPU."""
        if verdict.stage == "build":
            return verdict.status == "rejected"
        baseline = await self._on_builder(cascade.build, self.hardware, self.job.workload.baseline)
        if not (await self._judge(baseline, paths.HOST_NCCL)).ok:
            return False
        return verdict.status == "rejected" or not (await self._judge(built, probe)).ok

    async def _remember(self, probe: Probe, reason: str | None) -> bool:
        if self._remembers and probe.path:
            with contextlib.suppress(Fault):
                await self._on_group(methodcaller("remember", {probe.path: reason}))
                return True
        return False

    async def _links(self) -> None:
        try:
            measured: Hardware = await self._on_group(methodcaller("measure_links"))
        except Fault as fault:
            cure = cures.for_message(str(fault), cures.NETWORK if self._nodes > 1 else paths.LSA.cure)
            self._say(Check(name="links", status="failed", detail=str(fault), cure=cure))
            return
        self.hardware = measured.model_copy(update={"left_out": {}, "baseline_form": self._like.baseline_form})
        absent = Check(name="links", status="absent", detail="the loopback transport has no figures")
        self._say(links.check(measured) if measured.pairs else absent)

    async def _race_check(self, hardware: Hardware) -> None:
        """On a builder, which may be on any node."""
        verdict = await self._on_builder(race_check, hardware, self.job.workload.baseline, "quick")
        if verdict.ok:
            self._say(Check(name="race check", status="ok", detail="the simulator follows a kernel for these GPUs"))
        else:
            cure = "It needs g++ 11 or later on every node. To go on without it, set judge.simulate: false."
            self._say(Check(name="race check", status="failed", detail=verdict.message, cure=cure))

    async def _judge(self, built: Build | Verdict, probe: Probe) -> Verdict:
        try:
            return built if isinstance(built, Verdict) else await self._on_group(cascade.evaluate, built, probe.depth)
        except Fault as fault:
            return fault.verdict

    async def _on_builder(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            async with self._pool.builder() as call:
                return await call(step, *arguments)
        except (Fault, CucoError) as error:
            return Verdict.error("build", "machine", str(error))

    async def _on_group(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Raises Fault, upon which the pool replaces the group."""
        async with self._pool.group(self._like) as call:
            return await _in_time(call(step, *arguments))

    @property
    def _like(self) -> Hardware:
        assert self.hardware
        return self.hardware

    def _say(self, check: Check) -> None:
        self.untried.remove(check.name)
        self._tell(check)


async def _in_time(answer: Awaitable[Any]) -> Any:
    try:
        return await asyncio.wait_for(answer, PATH_SECONDS)
    except TimeoutError:
        raise Fault(f"It hangs: no answer within {PATH_SECONDS:g} s.") from None
