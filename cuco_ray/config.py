"""All settings of a run: the workload's own file, the user's file, and flags on top."""

import functools
import logging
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
from cuco_ray.model.settings.search import EARLY_STOPS, SearchSettings
from cuco_ray.model.settings.sim import SimSettings
from cuco_ray.reading.document import Document, read_document
from cuco_ray.reading.records import conform, validate

_log = logging.getLogger("cuco_ray")


class Config(Record):
    search: SearchSettings = SearchSettings()
    llm: LlmSettings = LlmSettings()
    cluster: ClusterSettings = ClusterSettings()
    judge: JudgeSettings = JudgeSettings()
    sim: SimSettings = SimSettings()
    sandbox: SandboxSettings = SandboxSettings()


Source = str | os.PathLike[str] | Mapping[str, Any] | Config | None


# A workload may come from anyone, so its own file cannot send a key, run a program or leave the sandbox.
_USERS_ONLY = ("llm.url", "llm.api_key_env", "llm.vllm.command", "llm.vllm.args", "cluster.nccl_env", "sandbox")


def load(
    source: Source = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    base: Config | None = None,
    workload: object = None,
) -> Config:
    """`base`, changed by the config.yaml in the folder `workload`, then by `source`, then by `overrides`.

    In `overrides`, None means "not given". Raises InputError.
    """
    document = _document(source)
    flags = Document("", _given(overrides or {}))
    layers = [conform(Config, layer.data or {}, layer) for layer in (document, flags)]
    if (own := _file_of(workload)) and not (isinstance(source, str | os.PathLike) and own.samefile(document.name)):
        layers.insert(0, _safe_part(_document(own), functools.reduce(_merged, layers)))
    given = functools.reduce(_merged, layers)
    for early in EARLY_STOPS:
        if _holder(given, "search.candidates") and not _holder(given, f"search.{early}"):
            layers.append({"search": {early: None}})  # as SearchSettings would, but `base` has a value for everything
    values = functools.reduce(_merged, layers, base.model_dump() if base else {})
    return _anchored(validate(Config, values, document, overriding=flags))


def _file_of(workload: object) -> Path | None:
    """Only a workload's folder has one: beside a lone source file, config.yaml is some other program's."""
    if not isinstance(workload, str | os.PathLike):
        return None
    path = Path(workload).expanduser()
    folder = path.parent if _is_yaml(path) and path.is_file() else path
    found = {file.stem.lower(): file for file in sorted(folder.glob("*"), reverse=True) if _is_yaml(file)}
    return found.get("config") if "workload" in found or folder != path else None


def _is_yaml(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def _safe_part(document: Document, users: Mapping[str, Any]) -> dict[str, Any]:
    values = conform(Config, document.data or {}, document)
    validate(Config, _merged(values, {"llm": {"url": "vllm:"}}) if _holder(values, "llm.model") else values, document)
    # A model's name means nothing without a source.
    for field in (*_USERS_ONLY, *(() if _holder(users, "llm.url") else ["llm.model"])):
        if holder := _holder(values, field):
            del holder[field.rpartition(".")[2]]
            if not _holder(users, field):
                _log.warning(f"{field} in {document.name} is not used. If you trust the file, name it with --config.")
    return values


def _holder(values: Any, field: str) -> Any:
    """The section that sets this field, if one does."""
    *sections, key = field.split(".")
    for section in sections:
        values = values.get(section) if isinstance(values, Mapping) else None
    return values if isinstance(values, Mapping) and key in values else None


def _anchored(config: Config) -> Config:
    """A run may be resumed from another directory, and must find the same reply folder or recording."""
    llm = config.llm
    if not llm.scheme.is_path or is_uri(llm.target):
        return config
    url = f"{llm.url[0].partition(':')[0]}:{Path(llm.target).expanduser().absolute()}"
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
