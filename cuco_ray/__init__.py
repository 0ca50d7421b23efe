"""Search for multi-GPU kernels that communicate from the device. Importing this starts nothing."""

# ruff: noqa: F401
import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Each public name, with the module that is imported when the name is first used.
_EXPORTS = {
    "optimize": "cuco_ray.api",
    "resume": "cuco_ray.api",
    "evaluate": "cuco_ray.api",
    "profile": "cuco_ray.api",
    "build": "cuco_ray.api",
    "analyze": "cuco_ray.api",
    "transform": "cuco_ray.api",
    "status": "cuco_ray.api",
    "write_report": "cuco_ray.api",
    "export_winner": "cuco_ray.export",
    "export_file": "cuco_ray.api",
    "init_workload": "cuco_ray.frontends.cuda",
    "serve_mcp": "cuco_ray.agent",
    "diagnose": "cuco_ray.doctor",
    "Config": "cuco_ray.config",
    "CucoError": "cuco_ray.errors",
    "Profile": "cuco_ray.model.profile",
    "Progress": "cuco_ray.model.result",
    "Result": "cuco_ray.model.result",
    "Verdict": "cuco_ray.model.verdict",
}
__all__ = list(_EXPORTS)

if TYPE_CHECKING:
    from cuco_ray.agent import serve_mcp
    from cuco_ray.api import (
        analyze,
        build,
        evaluate,
        export_file,
        optimize,
        profile,
        resume,
        status,
        transform,
        write_report,
    )
    from cuco_ray.config import Config
    from cuco_ray.doctor import diagnose
    from cuco_ray.errors import CucoError
    from cuco_ray.export import export_winner
    from cuco_ray.frontends.cuda import init_workload
    from cuco_ray.model.profile import Profile
    from cuco_ray.model.result import Progress, Result
    from cuco_ray.model.verdict import Verdict


def __getattr__(name: str) -> Any:
    if name == "tune":
        return importlib.import_module("cuco_ray.tune")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'cuco_ray' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_EXPORTS])
