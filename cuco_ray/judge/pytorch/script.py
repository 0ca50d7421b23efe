"""The user's .py file: importing it, calling it, and blaming faults on its lines."""

import contextlib
import importlib
import inspect
import itertools
import linecache
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # PyTorch imports it late, and it must not see the stand-ins below

from cuco_ray.errors import InputError
from cuco_ray.model.function import Function

GROUP_PARAMETERS = ("group", "pg", "process_group")

_MODULE = "cuco_ray_step"
_ALONE = threading.RLock()  # sys.modules and PyTorch's generators belong to the whole process


class Unsupported(Exception):
    """The function does what no baseline can be generated for. The message says what, and the way forward."""


class Unrunnable(Unsupported):
    """Nor can it be a reference, so a model cannot help."""


def script_of(function: Function) -> "Script":
    return _script(function.file, function.source, function.name, tuple(function.modules.items()))


@lru_cache(maxsize=8)
def _script(file: str, source: str, name: str, modules: tuple[tuple[str, str], ...]) -> "Script":
    return Script(Function(file=file, source=source, name=name, modules=dict(modules)))


class _Files:
    """Imports the user's files from their text, so nothing is left on a disk."""

    _numbers = itertools.count()

    def __init__(self, texts: Mapping[str, str], main: str) -> None:
        self.folder, self._texts, self._main = Path(f"/cuco-ray-step-{next(self._numbers)}"), texts, main

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        file = self._main if name == _MODULE else f"{stem}.py"
        is_package = any(other.startswith(f"{stem}/") for other in self._texts)
        if not is_package and (file not in self._texts or (file == self._main and name != _MODULE)):
            return None
        file = f"{stem}/__init__.py" if is_package else file
        return ModuleSpec(name, self, loader_state=file, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        text = self._texts.get(module.__spec__.loader_state, "")
        path = module.__file__ = str(self.folder / module.__spec__.loader_state)
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        vars(module)["print"] = _ignored  # it would print for every rank of every checked step
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))


class Script:
    def __init__(self, function: Function, shown_folder: Path = Path()) -> None:
        """Messages name the files as lying in `shown_folder`. Raises InputError."""
        self.function, self._shown_folder = function, shown_folder
        self._files = _Files({**function.modules, function.file: function.source}, function.file)
        self._folder, self._main = self._files.folder, str(self._files.folder / function.file)
        self._modules: dict[str, ModuleType] = {}
        with self.running():
            before = torch.get_rng_state()
            self.module = importlib.import_module(_MODULE)
            self.has_random_globals = not torch.equal(before, torch.get_rng_state())
        self.step = self._defined(function.name, f"Name the step as {function.file}:NAME")
        self.example_inputs = self._defined(
            "example_inputs",
            "Add `def example_inputs(rank, ranks, *, tokens=4096)`, which returns one rank's arguments",
        )

    def _defined(self, name: str, cure: str) -> Callable[..., Any]:
        found = getattr(self.module, name, None)
        if not callable(found) or isinstance(found, type):
            raise InputError(f"{self.place()}: defines no function `{name}`. {cure}.")
        return found

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The user's code runs inside this. Whatever it raises becomes an InputError, whose cause it is."""
        with (
            _ALONE,
            self._importable(),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            mock.patch.object(torch.distributed, "init_process_group", _ignored),
            # Compiled code would hide its operations.
            mock.patch.object(torch, "compile", _undecorated),
            mock.patch.object(torch.jit, "script", _undecorated),
            mock.patch.object(torch, "inference_mode", _without_gradients),
        ):
            try:
                yield
            except (MemoryError, InputError):
                raise
            except (Exception, SystemExit) as error:
                raise InputError(self._explain(error)) from error

    @contextlib.contextmanager
    def _importable(self) -> Iterator[None]:
        own = {_MODULE} | {Path(file).parts[0].removesuffix(".py") for file in self.function.modules}

        def take() -> dict[str, ModuleType]:
            names = [name for name in list(sys.modules) if name.partition(".")[0] in own] if own != {_MODULE} else own
            return {name: sys.modules.pop(name) for name in names if name in sys.modules}

        others = take()
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self._files)
        try:
            yield
        finally:
            sys.meta_path.remove(self._files)
            self._modules = take()
            sys.modules.update(others)

    def _explain(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename.startswith(f"{self._folder}/")]
        where = self.place(theirs[-1].lineno, Path(theirs[-1].filename).relative_to(self._folder)) if theirs else None
        if isinstance(error, Unsupported):
            return f"{where or self.place()}: {error}"
        text = str(error).strip().partition("\n")[0][:400]
        if isinstance(error, ModuleNotFoundError):
            text += ". Install it, or put it beside this file."
        elif theirs and theirs[-1].name == "<module>" and "process group" in text.lower():
            text += " The file is imported with no process group: move this line into a function."
        return f"{where or self.place()}: {type(error).__name__}: {text}"

    def place(self, line: int | None = None, file: Path | None = None) -> str:
        return f"{self._shown_folder / (file or self.function.file)}" + (f":{line}" if line else "")

    def current_line(self) -> int:
        """The innermost line of the main file that this thread is in."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename != self._main:
            frame = frame.f_back
        return frame.f_lineno if frame else 0

    def arguments(self, rank: int, dims: Mapping[str, int], group: object) -> inspect.BoundArguments:
        """What `example_inputs` gives for one rank, with the group and the defaults."""
        given = self.example_inputs(rank, dims["ranks"], **{name: dims[name] for name in dims if name != "ranks"})
        signature = inspect.signature(self.step)
        try:
            if isinstance(given, dict):
                bound = signature.bind_partial(**given)
            else:
                bound = signature.bind_partial(*(given if isinstance(given, tuple | list) else (given,)))
            for name in GROUP_PARAMETERS:
                if name in signature.parameters and bound.arguments.get(name) is None:
                    bound.arguments[name] = group
            bound.apply_defaults()
            signature.bind(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise InputError(
                f"{self.place()}: what example_inputs returns does not fit {self.function.name}{signature}: {error}."
            ) from None
        return bound


def _ignored(*_: Any, **__: Any) -> None:
    pass


def _undecorated(function: Any = None, *_: Any, **__: Any) -> Any:
    return _undecorated if function is None else function


def _without_gradients(mode: Any = True) -> Any:
    return torch.no_grad()(mode) if callable(mode) else torch.no_grad() if mode else torch.enable_grad()


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """What nested tuples, lists and dicts hold, each with the keys that lead to it."""
    if isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key)))
    else:
        yield path, value


def mapped(change: Callable[[Any], Any], value: Any, kind: type | tuple[type, ...] = torch.Tensor) -> Any:
    """`value`, with every leaf of that kind changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, item, kind) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(change, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
