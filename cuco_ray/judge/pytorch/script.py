"""The user's .py file: importing it, calling it, and blaming faults on its lines."""

import collections
import contextlib
import importlib
import inspect
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # PyTorch imports it late, and it must not see the stand-ins below

from cuco_ray.errors import InputError
from cuco_ray.judge.pytorch.devices import CPU, Placed, cuda_imitated
from cuco_ray.judge.pytorch.faults import FOR_A_MODULE, Unsupported
from cuco_ray.judge.pytorch.files import MAIN, Files, Modules
from cuco_ray.judge.pytorch.group import here
from cuco_ray.judge.pytorch.nested import leaves, mapped
from cuco_ray.judge.pytorch.world import Rank, World
from cuco_ray.model.function import Function
from cuco_ray.reading.text import suggestion

Result = TypeVar("Result")

GROUP_PARAMETERS = ("group", "pg", "process_group")
_NAMES_A_GROUP = re.compile(r"([cdepst]p|fsdp|comm|device|\w*parallel)_(group|pg)\b|\w+:.*ProcessGroup")

_ALONE = threading.RLock()  # sys.modules and PyTorch's generators belong to the whole process
_USES_A_RESULT = re.compile(r"(=|return) (torch\.)?dist\w*\.(all_|reduce|broadcast)(?!.*async_op)")
_DEFINES_OPERATORS = re.compile(r"torch\.library|import[ (].*\blibrary\b")


def script_of(function: Function, ranks: int) -> "Script":
    return _script(function.file, function.source, function.name, tuple(function.modules.items()), ranks)


@lru_cache(maxsize=8)
def _script(file: str, source: str, name: str, modules: tuple[tuple[str, str], ...], ranks: int) -> "Script":
    return Script(Function(file=file, source=source, name=name, modules=dict(modules)), ranks)


@dataclass
class _Copy:
    """The user's files as one rank's process would have them, with the defaults that they set on import."""

    modules: Modules = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    gradients: bool = True


class Script:
    """Each rank imports the files for itself, since globals and caches often hold the rank."""

    def __init__(self, function: Function, ranks: int, shown_folder: Path = Path()) -> None:
        """`module` is that of the first of `ranks`. Messages place the files in `shown_folder`. Raises InputError."""
        self.function, self._shown_folder = function, shown_folder
        texts = {**function.modules, function.file: function.source}
        self._files = Files(texts, function.file)
        self._folder, self._main = self._files.folder, str(self._files.folder / function.file)
        self._copies: dict[object, _Copy] = collections.defaultdict(_Copy)
        self._shared = any(map(_DEFINES_OPERATORS.search, texts.values()))  # a process can define those only once
        self.has_random_globals = False
        self.remembers = ""  # if the step keeps something between calls: what to say should its results depend on that
        self.rearranged: set[str] = set()  # the parameters whose lists or dicts it has changed
        if self._shared:
            with self.running(), cuda_imitated(CPU):
                self._files.show(self._copies[None].modules)
                self._import(self._copies[None], CPU)
        self.module = self.run([Rank(World(ranks), 0)], lambda _: sys.modules[MAIN])[0]
        self.step = self._defined(function.name, f"Name the step as {function.file}:NAME")
        self.example_inputs = self._defined(
            "example_inputs",
            "Add `def example_inputs(rank, ranks, *, tokens=4096)`, which returns one rank's arguments",
        )

    def _defined(self, name: str, cure: str) -> Callable[..., Any]:
        found = getattr(self.module, name, None)
        if isinstance(found, torch.nn.Module) or (isinstance(found, type) and issubclass(found, torch.nn.Module)):
            raise InputError(f"{self.place()}: `{name}` is a module, and must be a function. {FOR_A_MODULE}")
        if not callable(found) or isinstance(found, type):
            raise InputError(f"{self.place()}: defines no function `{name}`. {cure}.")
        return found

    def run(self, members: Sequence[Rank], body: Callable[[Any], Result], device: torch.device = CPU) -> list[Result]:
        """Calls body(member) as each of them. Only there do `arguments` and `call` work. Raises InputError."""

        def copy_of(member: Rank) -> _Copy:
            return self._copies[None if self._shared else (member.rank, member.ranks, device)]

        def as_rank(member: Rank) -> Result:
            copy = copy_of(member)
            if MAIN not in sys.modules:
                with member.starting():
                    self._import(copy, device)
            torch.set_default_dtype(copy.dtype)
            with torch.set_grad_enabled(copy.gradients):
                return body(member)

        with self.running(), cuda_imitated(device):
            return members[0].world.run(members, as_rank, lambda member: self._files.show(copy_of(member).modules))

    def forget(self) -> None:
        """Each rank imports the files afresh, where that is possible."""
        if not self._shared:
            self._copies.clear()

    def _import(self, copy: _Copy, device: torch.device) -> None:
        before = torch.get_rng_state()
        torch.set_default_dtype(copy.dtype)
        with Placed(device), torch.enable_grad():
            importlib.import_module(MAIN)
            copy.dtype, copy.gradients = torch.get_default_dtype(), torch.is_grad_enabled()
        self.has_random_globals |= not torch.equal(before, torch.get_rng_state())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The user's code runs inside this. Whatever it raises becomes an InputError, whose cause it is."""
        with (
            _ALONE,
            self._files.importable(),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            mock.patch.multiple(torch.distributed, init_process_group=_ignored, destroy_process_group=_ignored),
            # Compiled code would hide its operations.
            mock.patch.object(torch, "compile", _undecorated),
            mock.patch.object(torch.jit, "script", _undecorated),
            mock.patch.multiple(torch, inference_mode=_without_gradients, set_default_device=_ignored),
        ):
            dtype = torch.get_default_dtype()
            try:
                yield
            except (MemoryError, InputError):
                raise
            except (Exception, SystemExit) as error:
                raise InputError(self._explain(error)) from error
            finally:
                torch.set_default_dtype(dtype)

    def _explain(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename.startswith(f"{self._folder}/")]
        where = self.place(theirs[-1].lineno, Path(theirs[-1].filename).relative_to(self._folder)) if theirs else None
        if isinstance(error, Unsupported):
            return f"{where or self.place()}: {error}"
        text = str(error).strip().partition("\n")[0][:400]
        if isinstance(error, ModuleNotFoundError):
            text += ". Install it, or put it beside this file."
        elif theirs and theirs[0].name == "<module>" and re.search("process group|waits for ever", text.lower()):
            text += " The file is imported on one rank alone: move this line into a function."
        elif "NoneType" in text and _USES_A_RESULT.search(self.function.source):
            text += ". The collectives of torch.distributed work in place, and return None."
        elif isinstance(error, SystemExit):
            text += '. The file is imported: put what makes it a program under `if __name__ == "__main__":`.'
        return f"{where or self.place()}: {type(error).__name__}: {text}"

    def declared(self, key: str, names: Collection[str]) -> set[str]:
        """The tensors that a list such as WEIGHTS names. A parameter's name stands for all that it holds."""
        listed = getattr(self.module, key, ())
        listed = [listed] if isinstance(listed, str) else listed
        if not isinstance(listed, list | tuple | set) or not all(isinstance(each, str) for each in listed):
            raise InputError(f"{self.place()}: {key} must be a list of names, such as {[*names][:1]}.")
        found = {each: [name for name in names if re.fullmatch(rf"{re.escape(each)}(_\d+)*", name)] for each in listed}
        for each in (each for each in listed if not found[each]):
            hint = suggestion(each, names)
            raise InputError(f"{self.place()}: {key} names {each!r}, which is no such tensor. {hint}")
        return {name for each in listed for name in ([each] if each in names else found[each])}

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
        sizes = {name: dims[name] for name in dims if name != "ranks"}
        given = mapped(np.generic.item, sys.modules[MAIN].example_inputs(rank, dims["ranks"], **sizes), np.generic)
        signature = inspect.signature(getattr(sys.modules[MAIN], self.function.name))
        try:
            if isinstance(given, dict) and given.keys() & signature.parameters.keys():
                bound = signature.bind_partial(**given)
            else:
                bound = signature.bind_partial(*(given if isinstance(given, tuple | list) else (given,)))
            for name in GROUP_PARAMETERS:
                if name in signature.parameters and bound.arguments.get(name) is None:
                    bound.arguments[name] = group
            named = [name for name, each in signature.parameters.items() if _NAMES_A_GROUP.match(str(each))]
            if len(named) == 1 and not signature.parameters.keys() & GROUP_PARAMETERS:
                bound.arguments.setdefault(named[0], group)
            bound.apply_defaults()
            signature.bind(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise InputError(
                f"{self.place()}: what example_inputs returns does not fit {self.function.name}{signature}: {error}."
            ) from None
        return bound

    def call(self, arguments: inspect.BoundArguments) -> Any:
        """The step, as the calling thread's rank has it."""
        before = {name: list(leaves(value)) for name, value in arguments.arguments.items()}
        result = getattr(sys.modules[MAIN], self.function.name)(*arguments.args, **arguments.kwargs)
        for name, old in before.items():
            if [(path, id(x)) for path, x in old] != [(path, id(x)) for path, x in leaves(arguments.arguments[name])]:
                self.rearranged.add(name)
        here.member.check_awaited()
        return result


def _ignored(*_: Any, **__: Any) -> None:
    pass


def _undecorated(function: Any = None, *_: Any, **__: Any) -> Any:
    return _undecorated if function is None else function


def _without_gradients(mode: Any = True) -> Any:
    return torch.no_grad()(mode) if callable(mode) else torch.no_grad() if mode else torch.enable_grad()
