"""The file that a user can attach to a report. Secrets are kept out of it, and out of what is printed."""

import json
import os
import platform
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import cuco_ray
from cuco_ray.config import Config
from cuco_ray.doctor.check import Diagnosis
from cuco_ray.errors import InputError
from cuco_ray.store import files, secrets

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(?<![A-Z])(API)?KEY(?![A-Z])", re.IGNORECASE)
_OF_INTEREST = re.compile(r"(NCCL|CUDA|FI|UCX|CUCO_RAY)_\w+")
_SHORTEST = 6  # shorter text would match all over a message


class Scrubber:
    def __init__(self, config: Config) -> None:
        variables = [*os.environ.items(), *config.cluster.nccl_env.items()]
        values = [
            value.strip() for name, value in variables if _SECRET_NAME.search(name) or name == config.llm.api_key_env
        ]
        values += secrets.find(config.model_dump(mode="json"))
        self._secrets = sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)

    def __call__(self, data: Any) -> Any:
        """Takes and gives data as JSON has it."""
        if isinstance(data, dict):
            return {key: self(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self, data))
        for secret in self._secrets if isinstance(data, str) else ():
            data = data.replace(secret, secrets.HIDDEN)
        return data


def choose(out: str | Path | None) -> Path:
    """Raises InputError, before any time is spent."""
    name = time.strftime("cuco-ray-doctor-%Y%m%d-%H%M%S.json")
    if out is None:
        return Path(name) if os.access(".", os.W_OK) else Path(tempfile.gettempdir(), name)
    path = Path(out).expanduser()
    path = path / name if path.is_dir() else path
    if path.exists() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Give --out a new file, in a folder that exists and that you may write.")
    return path


def write(path: Path, diagnosis: Diagnosis, config: Config) -> None:
    def shown(variables: dict[str, str]) -> dict[str, str]:
        return {name: secrets.HIDDEN if _SECRET_NAME.search(name) else value for name, value in variables.items()}

    settings = secrets.hide(config.model_dump(mode="json"))
    settings["cluster"]["nccl_env"] = shown(config.cluster.nccl_env)
    contents = {
        "cuco_ray": cuco_ray.__version__,
        "platform": platform.platform(),
        **diagnosis.model_dump(mode="json", exclude={"out"}),
        "config": settings,
        "environment": shown({name: value for name, value in os.environ.items() if _OF_INTEREST.fullmatch(name)}),
    }
    try:
        with path.open("x", encoding="utf-8") as file:
            json.dump(Scrubber(config)(contents), file, indent=1)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {files.trouble(error)}. Name another file with --out.") from None
