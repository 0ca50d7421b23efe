"""Runs a workload's reference.py, and blames its faults on it."""

import traceback
from collections.abc import Callable, Collection
from typing import Any

from cuco_ray.errors import CucoError, InputError
from cuco_ray.judge.pytorch import require_torch
from cuco_ray.model.workload import Workload

_FILE = "reference.py"


class Reference:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload.name
        self._file = workload.function.file if workload.function and workload.reference is None else _FILE
        self._names: dict[str, Any] = {"__name__": "reference"}
        if workload.function:
            require_torch()
            from cuco_ray.judge.pytorch.reference import FunctionReference

            own = FunctionReference(workload)
            self._names |= {"reference": own.reference, "make_inputs": own.make_inputs, "AS_MADE": own.as_made}
        if workload.reference is not None:
            text = workload.reference
            self.guarded(lambda: exec(compile(text, _FILE, "exec"), self._names))

    @property
    def as_made(self) -> Collection[str]:
        """The inputs that get no special values, since they have a structure that those would break."""
        return tuple(self._names.get("AS_MADE", ()))

    def has(self, function: str) -> bool:
        return callable(self._names.get(function))

    def call(self, function: str, *arguments: object) -> Any:
        return self.guarded(lambda: self._names[function](*arguments))

    def guarded(self, code: Callable[[], Any]) -> Any:
        try:
            return code()
        except (MemoryError, CucoError):
            raise  # the machine's fault, or one that is explained already
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE]
            where = f"line {lines[-1]}: " if lines else ""
            raise self.fault(f"{where}{type(error).__name__}: {error}") from error

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self._file} of {self._workload}: {problem}")
