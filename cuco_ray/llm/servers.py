"""Replies from OpenAI-compatible servers: spread over replicas, retried, and adapted to what each model accepts."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import tenacity

from cuco_ray.errors import SetupError
from cuco_ray.llm.replica import KeyRefused, Rejected, Replica, Unavailable, Unreachable
from cuco_ray.llm.replies import Source, concluded, make_reply
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.reading.text import suggestion
from cuco_ray.search.protocols import Prompt, PromptRefused, Reply

T = TypeVar("T")

_CONTEXT_TOKENS = 65_536  # of a server that does not say
_URL_CURE = "Start the server, or correct --llm (llm.url); it usually looks like http://HOST:PORT/v1."
_TOO_LONG = re.compile(r"context[ _](length|size|window)|input_tokens|too long|too large|max_model_len", re.IGNORECASE)
_OPTIONAL = {  # what a request can do without, and how servers name it
    "temperature": "temperature",
    "top_p": "top_p",
    "response_format": "response_format|json_schema|structured output",
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_completion_tokens",
}
_READY = {
    "type": "object",
    "properties": {"ready": {"type": "boolean"}},
    "required": ["ready"],
    "additionalProperties": False,
}


class Servers(Source):
    def __init__(
        self, settings: LlmSettings, *, key: str | None = None, revive: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """`revive` is awaited after each failure, and may restart the server."""
        super().__init__(settings)
        self._revive = revive
        self._replicas = [Replica(url, settings, key) for url in settings.url]
        self._serving: dict[str, list[Replica]] = {}
        self._omitted: dict[str, set[str]] = {}
        self._answered: set[str] = set()

    async def start(self) -> Served:
        cards = [await self._cards(replica) for replica in self._replicas]
        listed = list(dict.fromkeys(name for card in cards for name in card))
        names = ", ".join(listed[:12]) + (", ..." if len(listed) > 12 else "")
        if not self.settings.model and len(listed) > 1:
            raise SetupError(f"{self._replicas[0].url} serves {names}. Choose with --model (llm.model).")
        contexts = []
        for model in self.settings.model or listed:
            found = [(replica, _card_for(model, card)) for replica, card in zip(self._replicas, cards, strict=True)]
            if all(card is None for _, card in found):  # some servers list only a few of their models
                found = [(replica, {}) for replica in self._replicas if await self._knows(replica, model)]
            self._serving[model] = [replica for replica, card in found if card is not None]
            if not self._serving[model]:
                hint = suggestion(model, listed)
                raise SetupError(
                    f"{self._replicas[0].url} has no model {model!r}. {hint} Set --model to one of: {names}"
                )
            self._omitted[model] = {"max_completion_tokens", *self.settings.omit}
            contexts += [_context(card) for _, card in found if card is not None]
        context = self.settings.context_tokens or min(contexts)
        return Served(
            models=tuple(self._serving),
            context_tokens=context,
            reply_tokens=min(self.settings.max_tokens, context // 3),
            structured=self.settings.declare == "structured",
        )

    async def complete(self, prompt: Prompt) -> Reply:
        # A resumed run may hold a plan for a model that is no longer listed.
        model = prompt.model if prompt.model in self._serving else next(iter(self._serving))
        body, start = self._body(prompt, model), time.monotonic()
        while True:
            sent = {name: value for name, value in body.items() if name not in self._omitted[model]}
            try:
                answer = await self._patiently(self._serving[model], lambda replica: replica.chat(sent))  # noqa: B023
            except Rejected as rejection:
                self._adapt(model, body, sent, rejection)
            else:
                self._answered.add(model)
                return self._reply(prompt, model, answer, time.monotonic() - start)

    async def rehearse(self) -> str:
        lines = [await self.check()]
        question = ({"role": "user", "content": 'Answer with the JSON object {"ready": true}.'},)
        schema = _READY if self.settings.declare == "structured" else None
        for model in self._serving:
            reply = await self.complete(Prompt("directive", question, model=model, schema=schema))
            refused = ", ".join(sorted(self._omitted[model] - {"max_completion_tokens", *self.settings.omit}))
            lines.append(f"{model} replied in {reply.seconds:.1f} s" + f"; it takes no {refused}" * bool(refused))
        return "\n".join(lines)

    async def close(self) -> None:
        for replica in self._replicas:
            await replica.close()

    async def _cards(self, replica: Replica) -> dict[str, dict[str, Any]]:
        try:
            return await self._patiently([replica], Replica.models, starting=True)
        except KeyRefused as refusal:  # a restricted key may still get completions
            if not self.settings.model:
                raise SetupError(f"{refusal}\nIf the key may not list models, name one with --model.") from None
            said = str(refusal)
        except Rejected as rejection:
            said = f"{replica.url}/models answered {rejection.status}: {rejection.message}"
        # Some gateways list no models, and can only be asked whether they know the named ones.
        if known := [model for model in self.settings.model if await self._knows(replica, model)]:
            return {model: {"id": model} for model in known}
        raise SetupError(f"{said}\n{_URL_CURE} If it lists no models, name one that it has with --model.")

    async def _knows(self, replica: Replica, model: str) -> bool:
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        try:
            await self._patiently([replica], lambda one: one.chat(body), starting=True)
        except Rejected as rejection:
            return "max_tokens" in rejection.message
        return True

    async def _patiently(
        self, replicas: Sequence[Replica], send: Callable[[Replica], Awaitable[T]], *, starting: bool = False
    ) -> T:
        first_failure = None

        async def attempt() -> T:
            nonlocal first_failure
            while (pause := min(one.paused_until for one in replicas) - time.monotonic()) > 0:
                await asyncio.sleep(min(pause, 1))  # another replica may recover first
            now = time.monotonic()
            try:
                return await send(min(replicas, key=lambda one: (max(one.paused_until, now), one.in_flight)))
            except Unavailable as failure:
                if starting and isinstance(failure, Unreachable):
                    raise SetupError(f"{failure}\n{_URL_CURE}") from None
                if self._revive and not starting:
                    await self._revive()
                first_failure = first_failure or time.monotonic()
                raise

        def is_over(_: object) -> bool:
            return min(one.paused_until for one in replicas) > (first_failure or 0) + self.settings.retry_seconds

        try:
            return await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(Unavailable), stop=is_over, reraise=True
            )(attempt)
        except Unavailable as failure:
            raise SetupError(
                f"{failure}\nGiving up after {self.settings.retry_seconds:g} s (llm.retry_seconds). "
                "Resume the run once the server works."
            ) from None

    def _body(self, prompt: Prompt, model: str) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": model,
            "messages": list(prompt.messages),
            "temperature": prompt.temperature,
            "top_p": self.settings.top_p,
            "max_tokens": self.settings.max_tokens,
            "max_completion_tokens": self.settings.max_tokens,
        }
        if prompt.schema:
            schema = {"name": prompt.purpose, "strict": True, "schema": prompt.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return {name: value for name, value in (body | self.settings.extra_body).items() if value is not None}

    def _adapt(self, model: str, body: dict[str, Any], sent: dict[str, Any], rejection: Rejected) -> None:
        """Make the next request a different one, or raise."""
        said = f"{rejection.param} {rejection.message}"
        if rejection.status == 413 or _TOO_LONG.search(said):
            limits = sent.keys() & {"max_tokens", "max_completion_tokens"}
            if not limits:
                raise PromptRefused(f"{rejection.message} Set llm.context_tokens lower, and prompts will be shorter.")
            for name in limits:  # the reply then gets whatever room the prompt leaves
                del body[name]
            return
        for name, words in _OPTIONAL.items():
            if name in sent and re.search(words, said):
                self._omitted[model].add(name)
                if name == "max_tokens" and "max_completion_tokens" in said:
                    self._omitted[model].discard("max_completion_tokens")
                return
        if rejection.status == 404 or model not in self._answered:
            raise SetupError(
                f"The server answered {rejection.status} for model {model!r}: {rejection.message}\n"
                "Check --llm, --model and llm.extra_body, then resume the run."
            )
        raise PromptRefused(rejection.message)

    def _reply(self, prompt: Prompt, model: str, answer: dict[str, Any], seconds: float) -> Reply:
        choice = answer["choices"][0]
        message, usage = _object(choice.get("message")), _object(answer.get("usage"))
        text, truncated = _text(message.get("content")), choice.get("finish_reason") == "length"
        if not text.strip() and not truncated:
            text = concluded(_text(message.get("reasoning")) or _text(message.get("reasoning_content")))
        counts = {name: count for name, count in usage.items() if isinstance(count, int)}
        prompt_tokens, reply_tokens = counts.get("prompt_tokens"), counts.get("completion_tokens")
        if prompt_tokens is not None and "total_tokens" in counts:  # only Gemini's total has its thinking
            reply_tokens = max(reply_tokens or 0, counts["total_tokens"] - prompt_tokens)
        return make_reply(
            self.settings,
            prompt,
            model,
            text,
            truncated=truncated,
            prompt_tokens=prompt_tokens,
            reply_tokens=reply_tokens,
            seconds=seconds,
        )


def _card_for(model: str, cards: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    only = next(iter(cards.values())) if len(cards) == 1 else {}
    if only.get("owned_by") == "llamacpp":  # it answers to any name
        return only
    return cards.get(model) or cards.get(f"{model}:latest") or cards.get(f"models/{model}")  # Ollama; Gemini


def _context(card: dict[str, Any]) -> int:
    sizes = card.get("max_model_len"), card.get("context_length"), _object(card.get("meta")).get("n_ctx")
    return next((size for size in sizes if isinstance(size, int) and size > 0), _CONTEXT_TOKENS)


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(content: object) -> str:
    if isinstance(content, list):  # of parts
        return "".join(_text(_object(part).get("text")) for part in content)
    return content if isinstance(content, str) else ""
