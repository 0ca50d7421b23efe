"""The loader, and one folder for each built-in workload."""

from cuco_ray.workloads.loader import (
    builtin_names,
    input_files,
    load,
    python_step,
    read_source,
    require_filled,
)
from cuco_ray.workloads.manifest import with_shape

__all__ = [
    "builtin_names",
    "input_files",
    "load",
    "python_step",
    "read_source",
    "require_filled",
    "with_shape",
]
