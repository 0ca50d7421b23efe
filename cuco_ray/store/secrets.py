"""The settings that may hold a secret, which a run's folder never gets.

Nobody can list the names under which a secret may come, so text is hidden unless it is known to be none.
"""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

HIDDEN = "***"

_PUBLIC_SEGMENT = re.compile(r"|v\d+((alpha|beta)\d*)?|api|openai|inference|compat|compatible-mode|serving-endpoints")
_PUBLIC_NAME = re.compile(
    r"(.*_)?(effort|verbosity|tier|type|dtype|format|mode|parser|backend|quantization|policy|impl|revision|stop|summary)"
)
_SECRET_NAME = re.compile(r"(.*)(key|token|secret|password|passwd|auth|pin)")  # so not even as a number
_NUMBER = re.compile(r"-?\d{1,9}(\.\d+)?[kKmMgG]?")
_SHORTEST = 6  # shorter text would match all over a message

Hide = Callable[[Any], str]


def _value(name: str, value: Any, hide: Hide) -> Any:
    if isinstance(value, dict):
        return {key: _value(key, item, hide) for key, item in value.items()}
    if isinstance(value, list):
        return [_value(name, item, hide) for item in value]
    name = name.lower().replace("-", "_")
    plain = _PUBLIC_NAME.fullmatch(name) or (_NUMBER.fullmatch(str(value)) and not _SECRET_NAME.fullmatch(name))
    return value if plain or value is None or isinstance(value, bool) else hide(value)


def _words(words: list[str], hide: Hide) -> Iterator[str]:
    flag = ""
    for word in words:
        if match := re.fullmatch(r"(--[\w.-]+|-[a-zA-Z]{1,2})(?:=(.*))?", word, re.DOTALL):
            flag = match[1]
            yield word if match[2] is None else f"{flag}={_value(flag, match[2], hide)}"
        else:
            yield _value(flag, word, hide)


def _url(url: str, hide: Hide) -> str:
    if not url.startswith(("http:", "https:")):
        return url
    parts = url.split("/")
    return "/".join([*parts[:3], *(part if _PUBLIC_SEGMENT.fullmatch(part) else hide(part) for part in parts[3:])])


_FIELDS: dict[str, Callable[[Any, Hide], Any]] = {
    "llm.url": lambda urls, hide: [_url(url, hide) for url in urls],
    "llm.extra_body": lambda body, hide: _value("", body, hide),
    "llm.vllm.command": lambda words, hide: [words[0], *_words(words[1:], hide)],
    "llm.vllm.args": lambda words, hide: list(_words(words, hide)),
}


def _slots(config: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    for field in _FIELDS:
        *sections, key = field.split(".")
        holder = config or {}
        for section in sections:
            holder = holder.get(section, {})
        if key in holder:
            yield field, holder, key


def hide(config: Any, each: Hide = lambda _: HIDDEN) -> Any:
    """Takes and gives a config as JSON has it."""
    config = copy.deepcopy(config)
    for field, holder, key in _slots(config):
        holder[key] = _FIELDS[field](holder[key], each)
    return config


def find(config: Any) -> list[str]:
    """The texts that `hide` would hide, to take them out of messages."""
    found: list[str] = []

    def note(value: Any) -> str:
        found.append(str(value))
        return HIDDEN

    hide(config, note)
    return [text for text in found if len(text) >= _SHORTEST]


def missing(config: Any) -> list[str]:
    """The fields in which something is hidden."""
    return [field for field, holder, key in _slots(config) if HIDDEN in str(holder[key])]


def restore(config: Any, original: Any) -> Any:
    """Take from `original` each field that was hidden, if nothing else differs in it."""
    config = copy.deepcopy(config)
    for (_, holder, key), (_, given, _), (_, hidden, _) in zip(
        _slots(config), _slots(original), _slots(hide(original)), strict=True
    ):
        if holder[key] == hidden[key]:
            holder[key] = given[key]
    return config
