"""One OpenAI-compatible server: what it serves, and what its errors mean."""

import email.utils
import math
import random
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import openai

from cuco_ray.errors import SetupError
from cuco_ray.model.settings.llm import LlmSettings

_CONNECT_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


class Unavailable(Exception):
    """It may work later. The replica has already begun its pause."""


class Unreachable(Unavailable):
    """Nothing that speaks this protocol answered."""


@dataclass
class Rejected(Exception):
    """A 4xx that is about the request."""

    status: int
    message: str
    param: str


class Replica:
    def __init__(self, url: str, key: str, settings: LlmSettings) -> None:
        url = url.rstrip("/").removesuffix("/chat/completions")
        self.url = url if urlsplit(url).path else f"{url}/v1"
        self.in_flight = 0
        self.paused_until = 0.0
        self._failures = 0
        self._key, self._key_env = key, settings.api_key_env
        timeout = openai.Timeout(settings.reply_seconds, connect=_CONNECT_SECONDS)
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=key or "none",
            max_retries=0,
            timeout=timeout,
            http_client=openai.DefaultAioHttpClient(),  # half the CPU time of the default
        )

    async def models(self) -> dict[str, dict[str, Any]]:
        request = self._client.get("/models", cast_to=object, options={"timeout": _CONNECT_SECONDS})
        return {str(card["id"]): card for card in (await self._send(request, "data"))["data"] if "id" in card}

    async def chat(self, body: Mapping[str, Any]) -> dict[str, Any]:
        # Not chat.completions.create: it spends milliseconds on checking each request and reply.
        return await self._send(self._client.post("/chat/completions", body=body, cast_to=object), "choices")

    async def close(self) -> None:
        await self._client.close()

    async def _send(self, request: Awaitable[object], field: str) -> dict[str, Any]:
        """The answer, whose `field` is a list of objects."""
        self.in_flight += 1
        try:
            answer = await request
        except openai.APIStatusError as error:
            raise self._explain(error) from None
        except openai.APIConnectionError as error:
            reason = self._clean(error.__cause__ or "") or error.message
            raise self._pause(Unreachable(f"No answer from {self.url}: {reason}")) from None
        except ValueError:  # it claims to be JSON, and is not
            answer = "broken JSON"
        finally:
            self.in_flight -= 1
        items = answer.get(field) if isinstance(answer, dict) else None
        if isinstance(answer, dict) and items and isinstance(items, list) and all(isinstance(i, dict) for i in items):
            self._failures = 0
            return answer
        raise self._pause(Unreachable(f"{self.url} answered without `{field}`: {self._clean(answer)[:200]}"))

    def _explain(self, error: openai.APIStatusError) -> Exception:
        status, body = error.status_code, error.body
        message = self._clean(body.get("message") or body.get("detail") or body if isinstance(body, dict) else body)
        said = f"{self.url} answered {status}: {message}"
        if status in (401, 403):
            state = "was refused" if self._key else "is not set"
            return SetupError(
                f"{said}\nThe key in ${self._key_env} {state}. Set it, or name another in llm.api_key_env."
            )
        if status == 402 or error.code == "insufficient_quota":
            return SetupError(f"{said}\nAdd credit to the account, then resume the run.")
        if status in (408, 409, 429) or status >= 500:
            return self._pause(Unavailable(said), _retry_after(error.response.headers.get("retry-after", "")))
        return Rejected(status, message, error.param or "")

    def _pause(self, failure: Unavailable, asked: float = 0.0) -> Unavailable:
        now = time.monotonic()
        if now >= self.paused_until:  # requests that fail together are one failure
            self.paused_until = now + min(_FIRST_PAUSE * 2**self._failures, _LONGEST_PAUSE) * random.uniform(0.75, 1)
            self._failures = min(self._failures + 1, 16)
        self.paused_until = max(self.paused_until, now + asked)
        return failure

    def _clean(self, said: object) -> str:
        """Some servers quote the key back, and messages are saved."""
        text = str(said).replace(self._key, "[key]") if len(self._key) >= 8 else str(said)
        return " ".join(text.split())[:600]


def _retry_after(header: str) -> float:
    """It holds seconds, or a date."""
    try:
        seconds = float(header)
    except ValueError:
        date = email.utils.parsedate_tz(header)
        seconds = email.utils.mktime_tz(date) - time.time() if date else 0.0
    return seconds if math.isfinite(seconds) else 0.0
