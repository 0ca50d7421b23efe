"""The `llm` section: where replies come from."""

import re
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from cuco_ray.model.base import Record

DEFAULT_VLLM_MODEL = "openai/gpt-oss-120b"


class Scheme(NamedTuple):
    """A source of replies, as the start of `llm.url` names it."""

    source: str  # its class, which takes the settings
    form: str = ""  # for messages
    is_path: bool = False  # so it may hold commas, and is relative to the current folder
    on_gpus: bool = False  # it runs in an actor that reserves `vllm.gpus`
    by_hand: bool = False  # replies come between runs


SCHEMES = {
    "http": Scheme("cuco_ray.llm.servers:Servers", "http://HOST:PORT/v1"),
    "https": Scheme("cuco_ray.llm.servers:Servers"),
    "vllm": Scheme("cuco_ray.llm.managed:ManagedVllm", "vllm:MODEL", on_gpus=True),
    "dir": Scheme("cuco_ray.llm.folder:ReplyFolder", "dir:PATH", is_path=True, by_hand=True),
    "replay": Scheme("cuco_ray.llm.replay:Replay", "replay:PATH", is_path=True),
}

_FORMS = " or ".join(scheme.form for scheme in SCHEMES.values() if scheme.form)
_NONE = Scheme("")


def _scheme(url: str) -> Scheme:
    return SCHEMES.get(url.partition(":")[0], _NONE)


class Price(Record):
    prompt: float = Field(0, ge=0, description="of a million prompt tokens")
    reply: float = Field(0, ge=0, description="of a million reply tokens")


class VllmSettings(Record):
    gpus: int = Field(1, ge=1, le=16, description="GPUs reserved for the server: its tensor-parallel size")
    command: tuple[str, ...] = Field(("vllm",), min_length=1, description="the program, if it is not on the PATH")
    args: tuple[str, ...] = Field((), description="further arguments of `vllm serve`")
    start_seconds: float = Field(1800, gt=0, description="longest wait for the model to download and load")


class LlmSettings(Record):
    url: tuple[str, ...] = Field((), description=f"{_FORMS}; several http URLs are replicas; none: tune knobs only")
    model: tuple[str, ...] = Field((), description="model names, among which a bandit chooses; none: the one served")
    api_key_env: str | None = Field(
        None,
        pattern=r"^[A-Za-z_][A-Za-z0-9_]*$",
        description="the variable that holds the key; none: OPENAI_API_KEY, for OpenAI and this machine only",
    )
    prices: dict[str, Price] = Field({}, description="by model name, for the cost budget")
    max_tokens: int = Field(16384, ge=16, description="longest reply, thinking included; cut to fit the context")
    context_tokens: int | None = Field(None, ge=512, description="the model's context; none: ask the server")
    top_p: float | None = Field(None, gt=0, le=1, description="nucleus sampling; none: the server's default")
    omit: tuple[Literal["temperature", "top_p", "max_tokens", "response_format"], ...] = Field(
        (), description="parameters never to send; one that the server rejects is left out from then on anyway"
    )
    extra_body: dict[str, Any] = Field({}, description="added to each request, such as {reasoning_effort: high}")
    declare: Literal["structured", "inline"] = Field(
        "structured", description="the directive comes from a request of its own, or at the top of the code's reply"
    )
    reply_seconds: float = Field(900, gt=0, description="deadline for the whole of one reply")
    retry_seconds: float = Field(600, ge=0, description="how long the servers may keep failing before the run stops")
    batch: int = Field(8, ge=1, le=1024, description="prompts that a reply folder gets in each round")
    vllm: VllmSettings = Field(VllmSettings(), description="the server that vllm:MODEL starts")

    @field_validator("url", "model", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        """A flag gives one string, with commas between its items. A path may hold commas itself."""
        if value is None or isinstance(value, str):
            value = [value or ""]
        if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
            return value
        items = (item for text in value for item in ([text] if _scheme(text).is_path else text.split(",")))
        return tuple(dict.fromkeys(item.strip() for item in items if item.strip()))

    @field_validator("url")
    @classmethod
    def _known_form(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        for url in urls:
            scheme, _, rest = url.partition(":")
            if scheme in ("http", "https"):
                parts = urlsplit(url)
                if parts.username or parts.password or parts.query:
                    raise ValueError("a URL is saved with the run: put the key in the variable that api_key_env names")
                if not parts.hostname or parts.port == 0:
                    raise ValueError(f"{url!r} names no server; write http://HOST:PORT/v1")
            elif scheme not in SCHEMES or (SCHEMES[scheme].is_path and not rest):
                raise ValueError(f"{url!r} must be {_FORMS}")
            elif len(urls) > 1:
                raise ValueError("only http URLs can be combined")
        return urls

    @field_validator("extra_body")
    @classmethod
    def _no_key(cls, body: dict[str, Any]) -> dict[str, Any]:
        if re.search(r"api[_-]?key|access[_-]?token|secret|password|authorization", " ".join(body), re.IGNORECASE):
            raise ValueError("it is saved with the run: put the key in the variable that api_key_env names")
        return body

    @model_validator(mode="after")
    def _model_needs_a_source(self) -> Self:
        if self.model and not self.url:
            raise ValueError(f"a model name needs a source too: set --llm (llm.url) to {_FORMS}")
        return self

    @property
    def scheme(self) -> Scheme:
        return _scheme(self.url[0]) if self.url else _NONE

    @property
    def target(self) -> str:
        """What follows `vllm:`, `dir:` or `replay:`."""
        rest = self.url[0].partition(":")[2]
        return rest or (self.model[0] if self.model else DEFAULT_VLLM_MODEL)
