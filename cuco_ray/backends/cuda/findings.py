"""The paths that `doctor --full` found not to work on this node. Runs leave them out until it finds otherwise."""

import json
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from cuco_ray.backends import cache

_OF_NO_EFFECT = ("NCCL_DEBUG", "NCCL_HOSTID", "NCCL_HOME")


def recall(scope: Mapping[str, str]) -> dict[str, str]:
    """Each path with its reason. They hold only for the same `scope` and the same variables of NCCL."""
    try:
        return {str(path): str(reason) for path, reason in dict(json.loads(_file(scope).read_bytes())).items()}
    except (OSError, TypeError, ValueError):
        return {}


def remember(scope: Mapping[str, str], outcomes: Mapping[str, str | None]) -> None:
    """None is for a path that works. What is known of other paths stays."""
    broken = {path: reason for path, reason in (recall(scope) | dict(outcomes)).items() if reason}
    file = _file(scope)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(broken))
    except OSError as error:
        raise cache.unwritable(error.strerror) from None


def _file(scope: Mapping[str, str]) -> Path:
    inherited = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    settings = sorted(item for item in (inherited | dict(scope)).items() if not item[0].startswith(_OF_NO_EFFECT))
    # Nodes may share a home, and the cache in it.
    return cache.root() / "findings" / f"{cache.digest([socket.gethostname(), json.dumps(settings)])}.json"
