"""The fast path in the caller's own process, with no Ray and no journal."""

import asyncio
import concurrent.futures
import contextlib

from cuco_ray.actors.loop import Loop
from cuco_ray.backends.cascade import Cascade
from cuco_ray.errors import SetupError
from cuco_ray.llm import open_source
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.result import Trial
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.model.source import read_directive
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.fast_path import Lowering, lower
from cuco_ray.search.protocols import ReplyPending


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

    with contextlib.closing(Loop()) as loop:
        lowering = loop.run(job())
    source = lowering.source or ""
    candidate = Candidate(id=1, parent=0, origin="fast-path", directive=read_directive(source), source=source)
    verdict = lowering.verdict if lowering.ok else lowering.verdict.model_copy(update={"message": lowering.message})
    return Trial(candidate=candidate, verdict=verdict)
