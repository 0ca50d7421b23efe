"""Work with no search and no journal around it: one verdict from a pool, or the fast path in this process."""

import asyncio
import concurrent.futures
import contextlib
import logging

from cuco_ray.backends.cascade import Cascade
from cuco_ray.errors import SetupError
from cuco_ray.llm import open_source
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.result import Trial
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.model.source import read_directive
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.loop import Judging
from cuco_ray.run.pool import Pool
from cuco_ray.run.thread import LoopThread
from cuco_ray.search.fast_path import Lowering, lower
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


def lower_here(cascade: Cascade, settings: LlmSettings, comm: CommBackend) -> Trial:
    judging = concurrent.futures.ThreadPoolExecutor(1)  # an evaluator takes one kernel at a time

    async def judge(source: str) -> Verdict:
        return await asyncio.wrap_future(judging.submit(cascade.judge, source))

    async def job() -> Lowering:
        llm = open_source(settings)
        try:
            served = await llm.start() if llm else None
            return await lower(cascade.job, cascade.hardware, judge, llm, comm, served)
        except ReplyPending as pending:
            raise SetupError(f"The fast path needs a reply: {pending}. Write it, then run this again.") from None
        finally:
            judging.shutdown(wait=False, cancel_futures=True)
            if llm:
                await llm.close()

    with contextlib.closing(LoopThread()) as loop:
        lowering = loop.run(job())
    source = lowering.source or ""
    candidate = Candidate(id=1, parent=0, origin="fast-path", directive=read_directive(source), source=source)
    verdict = lowering.verdict if lowering.ok else lowering.verdict.model_copy(update={"message": lowering.message})
    return Trial(candidate=candidate, verdict=verdict)
