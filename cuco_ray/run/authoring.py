"""A PyTorch step that cannot be lowered gets its baseline from a model."""

import asyncio
import contextlib

from cuco_ray.backends.cascade import Cascade
from cuco_ray.errors import BaselineError, SetupError
from cuco_ray.llm import open_source
from cuco_ray.model.job import Job
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.model.verdict import Verdict
from cuco_ray.model.workload import Workload
from cuco_ray.run.thread import LoopThread
from cuco_ray.search.fast_path.authoring import Author
from cuco_ray.search.fast_path.repair import Attempt
from cuco_ray.search.protocols import ReplyPending


def with_baseline(job: Job, settings: LlmSettings, problem: str) -> Workload:
    """The job's workload, with a baseline that agrees with its function on the job's back end.

    `problem` is why the rules could not write one. Raises BaselineError or SetupError.
    """

    def written(source: str) -> Workload:
        return job.workload.model_copy(update={"baseline": source})

    def check(source: str) -> Verdict:
        try:
            with Cascade(job.model_copy(update={"workload": written(source)})) as cascade:
                return cascade.judge(source)
        except BaselineError as error:
            return Verdict.rejected("check", "baseline", str(error))

    async def write() -> Attempt:
        llm = open_source(settings)
        assert llm
        try:
            await llm.start()
            return await Author(job.workload).run(llm, lambda source: asyncio.to_thread(check, source), problem)
        except ReplyPending as pending:
            raise SetupError(f"The baseline needs a reply: {pending}. Write it, then run this again.") from None
        finally:
            await llm.close()

    with contextlib.closing(LoopThread()) as loop:
        attempt = loop.run(write())
    if not attempt.verdict.ok:
        raise BaselineError(f"{problem}\nThe model's baseline failed too: {attempt.verdict.message}")
    return written(attempt.source)
