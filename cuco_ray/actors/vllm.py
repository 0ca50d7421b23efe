"""A model's server on GPUs of the pool."""

import asyncio
import contextlib
from typing import Any

import ray

from cuco_ray.actors.connection import return_home
from cuco_ray.actors.placement import Options, Waiting, outcome
from cuco_ray.llm import Source, open_source
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.run.faults import Fault, insist
from cuco_ray.run.pool import Say
from cuco_ray.search.protocols import Prompt, Reply

_CLOSE_SECONDS = 5


class VllmActor:
    """Owns the server's GPUs. The server listens on loopback, so its client lives here too."""

    async def start(self, settings: LlmSettings) -> Served:
        return_home()
        source = open_source(settings)
        assert source is not None
        self._source = source
        return await source.start()

    async def complete(self, prompt: Prompt) -> Reply:
        return await self._source.complete(prompt)

    async def close(self) -> None:
        await self._source.close()


vllm_actor = ray.remote(VllmActor)


class RemoteVllm(Source):
    def __init__(self, settings: LlmSettings, seat: Options, wait_seconds: float, say: Say) -> None:
        self.settings, self._seat, self._say = settings, seat, say
        self._waiting = Waiting(seat, f"{settings.vllm.gpus} GPU on one node for the vLLM server", wait_seconds, say)
        self._actor: Any = None
        self._replacing = asyncio.Lock()

    async def start(self) -> Served:
        return await insist("Starting the vLLM server", self._start)

    async def _start(self) -> Served:
        await self.close()
        self._say(f"Starting vLLM with {self.settings.target}.")
        self._actor = vllm_actor.options(**self._seat).remote()
        return await self._waiting.until(outcome(self._actor.start.remote(self.settings)))

    async def complete(self, prompt: Prompt) -> Reply:
        return await insist("The vLLM server", self._complete, prompt)

    async def _complete(self, prompt: Prompt) -> Reply:
        async with self._replacing:
            if self._actor is None:
                await self.start()
            actor = self._actor
        try:
            return await outcome(actor.complete.remote(prompt))
        except Fault as fault:
            if self._actor is actor:
                self._say(f"Replacing the vLLM server: {fault}")
                self._actor = None
                ray.kill(actor)
            raise

    async def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            with contextlib.suppress(Fault, TimeoutError):
                await asyncio.wait_for(outcome(actor.close.remote()), _CLOSE_SECONDS)
            ray.kill(actor)
