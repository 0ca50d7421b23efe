"""One OpenAI-compatible server: what it serves, and what its errors mean."""

import contextlib
import email.utils
import ipaddress
import json
import math
import os
import random
import re
import socket
import time
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from cuco_ray.errors import SetupError
from cuco_ray.llm.replies import MAX_REPLY_BYTES, too_large
from cuco_ray.model.settings.llm import LlmSettings

_CONNECT_SECONDS = 10
_KEEPALIVE_SECONDS = 60
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_MAX_BODY_BYTES = 16 * MAX_REPLY_BYTES  # with thinking, and JSON's escapes
_ACCOUNT = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}
# Anthropic and Gemini send these with the status of a bad request.
_NO_CREDIT = re.compile(r"insufficient[_ ](quota|credit|balance|funds)|credit balance|billing_|usage limits", re.I)
_BAD_KEY = re.compile(r"API key (not valid|expired)|(valid|incorrect) API key", re.IGNORECASE)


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


class KeyRefused(SetupError):
    pass


class Replica:
    def __init__(self, url: str, settings: LlmSettings, key: str | None = None) -> None:
        url = url.rstrip("/").removesuffix("/chat/completions")
        self.url = url if urlsplit(url).path else f"{url}/v1"
        self.in_flight = 0
        self.paused_until = 0.0
        self._failures = 0
        self._settings, self._variable = settings, settings.api_key_env or "OPENAI_API_KEY"
        trusted = _is_this_machine(url) or _is_openai(url)
        self._withheld = not (trusted or settings.api_key_env)
        self._key = key or ("" if self._withheld else os.environ.get(self._variable, "").strip())
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError(f"${self._variable} holds characters that no API key has. Set it again.")
        self._headers = {"Authorization": f"Bearer {self._key or 'none'}"}
        if trusted and not key:
            self._headers |= {header: os.environ[name] for name, header in _ACCOUNT.items() if os.environ.get(name)}
        direct = _is_this_machine(url) or urllib.request.proxy_bypass(urlsplit(url).netloc)
        self._proxy = None if direct else urllib.request.getproxies().get(urlsplit(url).scheme)
        self._session: aiohttp.ClientSession | None = None

    async def models(self) -> dict[str, dict[str, Any]]:
        answer = await self._send("/models", None, _CONNECT_SECONDS, "data")
        return {str(card["id"]): card for card in answer["data"] if "id" in card}

    async def chat(self, body: Mapping[str, Any]) -> dict[str, Any]:
        return await self._send("/chat/completions", body, self._settings.reply_seconds, "choices")

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _send(self, path: str, body: Mapping[str, Any] | None, seconds: float, field: str) -> dict[str, Any]:
        """The answer, whose `field` is a list of objects."""
        if self._session is None:
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, socket_factory=_kept_alive))
        self.in_flight += 1
        try:
            async with self._session.request(
                "POST" if body else "GET",
                self.url + path,
                json=body,
                headers=self._headers,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
            ) as response:
                data = bytearray()
                async for piece in response.content.iter_any():
                    data += piece
                    if len(data) > _MAX_BODY_BYTES:
                        raise too_large()
        except TimeoutError:
            raise self._pause(Unreachable(f"No answer from {self.url} in time ({seconds:g} s).")) from None
        except aiohttp.ClientError as error:
            raise self._pause(Unreachable(f"No answer from {self.url}: {self._clean(error)}")) from None
        finally:
            self.in_flight -= 1
        answer: Any = data.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            answer = json.loads(answer)
        if not response.ok:
            raise self._explain(response, answer)
        answer = {field: answer} if isinstance(answer, list) and not body else answer  # as Together lists its models
        items = answer.get(field) if isinstance(answer, dict) else None
        if items and isinstance(items, list) and all(isinstance(item, dict) for item in items):
            self._failures = 0
            return dict(answer)
        raise self._pause(Unreachable(f"{self.url} answered without `{field}`: {self._clean(answer)[:200]}"))

    def _explain(self, response: aiohttp.ClientResponse, body: Any) -> Exception:
        body = body[0] if isinstance(body, list) and body else body  # as Gemini sends it
        body = body.get("error", body) if isinstance(body, dict) else body
        fields = body if isinstance(body, dict) else {}
        status, message = response.status, self._clean(fields.get("message") or fields.get("detail") or body)
        said = f"{self.url} answered {status}: {message}"
        if status == 402 or _NO_CREDIT.search(f"{fields.get('code')} {message}"):
            return SetupError(f"{said}\nAdd credit to the account, then resume the run.")
        if status in (401, 403) or _BAD_KEY.search(message):
            state = "was refused" if self._key else "is not set"
            cure = f"The key in ${self._variable} {state}. Set it, or name another in llm.api_key_env."
            if self._withheld:
                cure = (
                    "No key was sent: by default $OPENAI_API_KEY goes only to OpenAI and to this machine. "
                    "To send one here, name its variable in llm.api_key_env, in a --config file."
                )
            return KeyRefused(f"{said}\n{cure}")
        if status == 429 and message.startswith("Request too large"):  # for a minute's quota, so waiting cannot help
            return SetupError(f"{said}\nSet llm.context_tokens below that limit, then resume the run.")
        if status in (408, 409, 429) or status >= 500:
            return self._pause(Unavailable(said), _retry_after(response.headers.get("retry-after", "")))
        return Rejected(status, message, str(fields.get("param") or ""))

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


def _kept_alive(address: aiohttp.AddrInfoType) -> socket.socket:
    """A model may think in silence for longer than a NAT gateway remembers an idle connection."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        made.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_SECONDS)
    return made


def _is_openai(url: str) -> bool:
    return url.startswith("https:") and f".{urlsplit(url).hostname}".endswith(".api.openai.com")


def _is_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


def _retry_after(header: str) -> float:
    """It holds seconds, or a date."""
    try:
        seconds = float(header)
    except ValueError:
        date = email.utils.parsedate_tz(header)
        seconds = email.utils.mktime_tz(date) - time.time() if date else 0.0
    return seconds if math.isfinite(seconds) else 0.0
