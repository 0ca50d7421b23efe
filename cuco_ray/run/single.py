"""Work with no search and no journal around it: a verdict from a pool, or a build or the fast path in this process."""

import asyncio
import concurrent.futures
import contextlib
import logging
import re
from functools import partial

from cuco_ray import backends
from cuco_ray.backends.cascade import Cascade, precompile
from cuco_ray.errors import InputError, SetupError
from cuco_ray.llm import open_source
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.result import Built, Transformed
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.model.source import read_directive, uses_gin
from cuco_ray.model.verdict import Depth, Verdict
from cuco_ray.run.loop import Judging
from cuco_ray.run.pool import Pool
from cuco_ray.run.thread import LoopThread
from cuco_ray.search.fast_path import Lowering, fusing, lower
from cuco_ray.search.protocols import ReplyPending


def judge_on(pool: Pool, job: Job, source: str) -> tuple[Verdict, Hardware]:
    async def judge() -> tuple[Verdict, Hardware]:
        try:
            await pool.open(job, logging.getLogger("cuco_ray").warning)
            hardware = (await pool.hardware())[0]
            return await Judging(job, pool).judge(source, "final", hardware), hardware
        finally:
            await pool.close()

    with contextlib.closing(LoopThread()) as loop:
        return loop.run(judge())


def build_here(job: Job, source: str, arch: str) -> Built:
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise InputError(f"The architecture is {arch!r}. Name one as nvcc does, such as sm_80, sm_90a or sm_100a.")
    backend = backends.of(job.model_copy(update={"backend": "cuda"}))
    built = backend.compile(arch, source, native_gin=uses_gin(source))
    if not isinstance(built, Verdict):
        return Built(status="ok", arch=arch, resources=built.resources, notes=built.notes)
    if "Unsupported gpu architecture" in built.message:
        raise InputError(f"This nvcc cannot build for {arch}. `nvcc --list-gpu-code` lists what it can.")
    return Built(status=built.status, arch=arch, message=built.message)


def lower_here(cascade: Cascade, settings: LlmSettings, comm: CommBackend, *, plain: bool = False) -> Transformed:
    judging = concurrent.futures.ThreadPoolExecutor(1)  # an evaluator takes one kernel at a time
    building = concurrent.futures.ThreadPoolExecutor()

    async def judge(source: str, depth: Depth = "final") -> Verdict:
        return await asyncio.wrap_future(judging.submit(cascade.judge, source, depth))

    def ahead(source: str) -> None:
        """Where times are measured each design is timed, and the GPU should not wait for its build."""
        building.submit(precompile, cascade.job, cascade.hardware.arch, source, tuning=False)

    timing_all = partial(fusing.best, quick=partial(judge, depth="quick"), ahead=ahead)
    choose = lower if plain else timing_all if cascade.hardware.timing == "measured" else fusing.best

    async def job() -> Lowering:
        llm = open_source(settings)
        try:
            served = await llm.start() if llm else None
            return await choose(cascade.job, cascade.hardware, judge, llm, comm, served)
        except ReplyPending as pending:
            raise SetupError(f"The fast path needs a reply: {pending}. Write it, then run this again.") from None
        finally:
            for pool in (judging, building):
                pool.shutdown(wait=False, cancel_futures=True)
            if llm:
                await llm.close()

    with contextlib.closing(LoopThread()) as loop:
        lowering = loop.run(job())
    source = lowering.source or ""
    candidate = Candidate(id=1, parent=0, origin="fast-path", directive=read_directive(source), source=source)
    verdict = lowering.verdict if lowering.ok else lowering.verdict.model_copy(update={"message": lowering.message})
    return Transformed(candidate=candidate, verdict=verdict, rules=lowering.rules, not_fused=lowering.not_fused)
