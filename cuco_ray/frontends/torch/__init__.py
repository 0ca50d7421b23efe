"""A PyTorch function becomes a workload: traced at many sizes, fitted with formulas, and lowered to a step graph."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from cuco_ray.errors import InputError
from cuco_ray.frontends.torch.source import read_function
from cuco_ray.judge.pytorch import require_torch
from cuco_ray.model.function import Function
from cuco_ray.model.workload import Workload

MAX_RANKS = 64


class Unlowerable(InputError):
    """No baseline can be generated for the step, but a model could write one."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}\nOr let a model write the baseline: give --llm to `run` or `transform`.")
        self.problem = problem


@dataclass(frozen=True)
class Translation:
    files: dict[str, str]  # of the workload's folder, by relative path
    notes: list[str]  # for the user to check


def translate(path: Path, name: str = "step", ranks: int | None = None) -> Translation:
    """For that many ranks, or else for 2 and 4. Raises InputError, and SetupError without PyTorch."""
    if ranks is not None and not (isinstance(ranks, int) and 1 <= ranks <= MAX_RANKS):
        raise InputError(f"--ranks is {ranks!r}. A PyTorch step is traced for 1 to {MAX_RANKS} ranks.")
    function = read_function(path, name)
    require_torch()
    return _translate(function.model_dump_json(), path.parent, ranks)


def without_baseline(path: Path, name: str = "step", ranks: int | None = None) -> Workload:
    """The workload of a step that is Unlowerable. Raises InputError."""
    from cuco_ray.frontends.torch.translation import outline_function

    return outline_function(read_function(path, name), path.parent, ranks)


@lru_cache(maxsize=8)
def _translate(function: str, folder: Path, ranks: int | None) -> Translation:
    from cuco_ray.frontends.torch.translation import translate_function

    return translate_function(Function.model_validate_json(function), folder, ranks)
