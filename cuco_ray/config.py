"""All settings of a run: a YAML file, with flags on top."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuco_ray.model.base import Record
from cuco_ray.model.places import is_uri
from cuco_ray.model.settings.cluster import ClusterSettings
from cuco_ray.model.settings.judge import JudgeSettings
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.model.settings.sandbox import SandboxSettings
from cuco_ray.model.settings.search import SearchSettings
from cuco_ray.model.settings.sim import SimSettings
from cuco_ray.reading.document import Document, read_document
from cuco_ray.reading.records import conform, validate


class Config(Record):
    search: SearchSettings = SearchSettings()
    llm: LlmSettings = LlmSettings()
    cluster: ClusterSettings = ClusterSettings()
    judge: JudgeSettings = JudgeSettings()
    sim: SimSettings = SimSettings()
    sandbox: SandboxSettings = SandboxSettings()


Source = str | os.PathLike[str] | Mapping[str, Any] | Config | None


def load(source: Source = None, overrides: Mapping[str, Any] | None = None, *, base: Config | None = None) -> Config:
    """`base`, changed by what `source` sets, then by `overrides`, in which None means "not given".

    Raises InputError.
    """
    document = _document(source)
    flags = Document("", _given(overrides or {}))
    values = base.model_dump() if base else {}
    for layer in (document, flags):
        values = _merged(values, conform(Config, layer.data or {}, layer))
    return _anchored(validate(Config, values, document, overriding=flags))


def _anchored(config: Config) -> Config:
    """A run may be resumed from another directory, and must find the same mailbox or recording."""
    llm = config.llm
    if llm.kind not in ("dir", "replay") or is_uri(llm.target):
        return config
    url = f"{llm.kind}:{Path(llm.target).expanduser().absolute()}"
    return config.model_copy(update={"llm": llm.model_copy(update={"url": (url,)})})


def _document(source: Source) -> Document:
    if isinstance(source, str | os.PathLike):
        document = read_document(Path(source).expanduser())
    else:
        document = Document("config", source.model_dump() if isinstance(source, Config) else source)
    if not isinstance(document.data, Mapping | None):
        raise document.error((), f"must hold sections, such as `search:`. There are {', '.join(Config.model_fields)}.")
    return document


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _given(value) if isinstance(value, Mapping) else value for key, value in values.items()}
    return {key: value for key, value in nested.items() if value is not None and value != {}}


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, Mapping) and isinstance(over, Mapping):
        return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}
    return over
