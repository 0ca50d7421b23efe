"""Checks that need neither Ray nor a GPU: a kernel on the simulator, and the model's server."""

import asyncio

from cuco_ray.backends.cascade import Cascade
from cuco_ray.config import Config
from cuco_ray.doctor import paths
from cuco_ray.doctor.check import Check
from cuco_ray.errors import CucoError
from cuco_ray.llm import open_source
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.search.protocols import PromptRefused

LLM_SECONDS = 90
_LLM_CURE = "Check --llm, --model and the `llm` settings: see docs/llms.md."


def simulator(config: Config) -> Check:
    cure = "It needs g++ 11 or later, on Linux."
    job = paths.probe_job(Config(sandbox=config.sandbox), "sim", 2)
    try:
        with Cascade(job) as cascade:
            verdict = cascade.judge(paths.LSA.source(job), "quick")
    except CucoError as error:
        return Check(name="simulator", status="failed", detail=str(error), cure=cure)
    if not verdict.ok:
        return Check(name="simulator", status="failed", detail=verdict.message, cure=cure)
    return Check(name="simulator", status="ok", detail="built and checked a kernel")


def language_model(settings: LlmSettings, *, full: bool = False) -> Check:
    """With `full`, a server is asked for one short reply from each model."""

    async def check() -> str:
        brief = {"retry_seconds": min(settings.retry_seconds, 5), "max_tokens": min(settings.max_tokens, 512)}
        source = open_source(settings.model_copy(update=brief))
        assert source
        try:
            return await asyncio.wait_for(source.rehearse() if full else source.check(), LLM_SECONDS)
        finally:
            await source.close()

    if not settings.url:
        cure = "Runs then tune directives and knobs only. To check a server, add --llm http://HOST:PORT/v1."
        return Check(name="LLM", status="absent", detail="none is named", cure=cure)
    try:
        return Check(name="LLM", status="ok", detail=asyncio.run(check()))
    except (CucoError, PromptRefused, TimeoutError) as error:
        problem, _, cure = (str(error) or f"No reply within {LLM_SECONDS:g} s.").partition("\n")
        return Check(name="LLM", status="failed", detail=problem, cure=cure or _LLM_CURE)
