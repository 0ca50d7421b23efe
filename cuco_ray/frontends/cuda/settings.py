"""A config file that lists every setting, made from the settings themselves so that it cannot go stale."""

import json
from collections.abc import Iterator

from pydantic import BaseModel

from cuco_ray.config import Config

_HEAD = """\
# The settings for this workload. Flags override them.
# Each line shows a default: remove its first "# " to change it.
"""
_COMMENT_COLUMN = 38


def commented_config() -> str:
    return _HEAD + "".join(f"\n{name}:\n" + "".join(_lines(section, "  ")) for name, section in Config())


def _lines(section: BaseModel, indent: str) -> Iterator[str]:
    defaults = section.model_dump(mode="json")
    for name, value in section:
        nested = isinstance(value, BaseModel)
        setting = f"{indent}{name}:" if nested else f"{indent}# {name}: {json.dumps(defaults[name])}"
        yield f"{setting:<{_COMMENT_COLUMN}}  # {type(section).model_fields[name].description}\n"
        if nested:
            yield from _lines(value, indent + "  ")
