"""The run's LLM: every reply goes into the journal, and one that is there already is not paid for again."""

import asyncio
import contextlib
import dataclasses
from typing import Any

import ray

from cuco_ray.actors.connection import return_home
from cuco_ray.actors.faults import ATTEMPTS, Fault, Say, outcome
from cuco_ray.actors.ledger import Ledger
from cuco_ray.actors.placement import Options, Waiting
from cuco_ray.errors import SetupError
from cuco_ray.llm import Source, open_source
from cuco_ray.llm.replay import Recording
from cuco_ray.model.result import Exchange
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.search.protocols import LanguageModel, Prompt, Reply
from cuco_ray.store import folder

_CLOSE_SECONDS = 5


class Recorded:
    def __init__(self, source: LanguageModel, ledger: Ledger) -> None:
        self._source, self._ledger = source, ledger

    async def complete(self, prompt: Prompt) -> Reply:
        key = f"{prompt.candidate}:{prompt.digest}"
        exchange = self._ledger.journal.recorded_reply(key)
        if exchange is None:
            fields = dataclasses.asdict(await self._source.complete(prompt))
            exchange = Exchange(
                candidate=prompt.candidate,
                purpose=prompt.purpose,
                temperature=prompt.temperature,
                messages=prompt.messages,
                reply=fields.pop("text").encode(errors="replace").decode(),  # JSON can carry half a character
                **fields,
            )
            if earlier := self._ledger.journal.recorded_reply(key):  # the same prompt was under way twice
                return _reply(earlier)
            self._ledger.add_exchange(key, exchange)
        return _reply(exchange)


def _reply(exchange: Exchange) -> Reply:
    names = (field.name for field in dataclasses.fields(Reply) if field.name != "text")
    return Reply(exchange.reply, **{name: getattr(exchange, name) for name in names})


def local_source(settings: LlmSettings) -> Source | None:
    """A source in this process, which keeps API keys and the mailbox on the driver's node."""
    return open_source(settings, recording=_recording(settings.target) if settings.kind == "replay" else ())


def _recording(out: str) -> Recording:
    with folder.read(out) as run:
        plans = (plan for plan in run.plans() if plan.needs_llm)
        return [(plan, {made.purpose: _reply(made) for made in run.exchanges(plan.id)}) for plan in plans]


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


class RemoteVllm:
    def __init__(self, settings: LlmSettings, seat: Options, wait_seconds: float, say: Say) -> None:
        self._settings, self._seat, self._say = settings, seat, say
        self._waiting = Waiting(seat, f"{settings.vllm.gpus} GPU on one node for the vLLM server", wait_seconds, say)
        self._actor: Any = None
        self._replacing = asyncio.Lock()

    async def start(self) -> Served:
        for _ in range(ATTEMPTS):
            try:
                self._say(f"Starting vLLM with {self._settings.target}.")
                self._actor = vllm_actor.options(**self._seat).remote()
                return await self._waiting.until(outcome(self._actor.start.remote(self._settings)))
            except Fault as error:
                fault = error
                await self.close()
        raise SetupError(f"Could not start the vLLM server in {ATTEMPTS} attempts: {fault}")

    async def complete(self, prompt: Prompt) -> Reply:
        for _ in range(ATTEMPTS):
            async with self._replacing:
                if self._actor is None:
                    await self.start()
                actor = self._actor
            try:
                return await outcome(actor.complete.remote(prompt))
            except Fault as error:
                fault = error
                if self._actor is actor:
                    self._say(f"Replacing the vLLM server: {fault}")
                    self._actor = None
                    ray.kill(actor)
        raise SetupError(f"The vLLM server was lost {ATTEMPTS} times over one prompt: {fault}")

    async def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            with contextlib.suppress(Fault, TimeoutError):
                await asyncio.wait_for(outcome(actor.close.remote()), _CLOSE_SECONDS)
            ray.kill(actor)
