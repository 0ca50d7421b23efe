"""Imports the user's files from their text, so nothing is left on a disk, and each rank can have its own copy."""

import contextlib
import itertools
import linecache
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

MAIN = "cuco_ray_step"  # the name under which the step's file is imported
FOLDERS = "/cuco-ray-step-"  # how the paths of the user's files begin

Modules = dict[str, ModuleType]


class Files:
    """A finder and loader for sys.meta_path."""

    _numbers = itertools.count()

    def __init__(self, texts: Mapping[str, str], main: str) -> None:
        self.folder, self._texts, self._main = Path(f"{FOLDERS}{next(self._numbers)}"), texts, main
        self._names = {MAIN} | {Path(file).parts[0].removesuffix(".py") for file in texts if file != main}
        self._shown: Modules = {}

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """Modules of the same names that this process has are hidden meanwhile."""
        others: Modules = {}
        self._shown = others
        self.show({})
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self.show(others)

    def show(self, modules: Modules) -> None:
        """Puts these in sys.modules. Those that were there, with any imported since, go back to their own dict."""
        if modules is not self._shown:
            loaded = list(sys.modules) if len(self._names) > 1 else [MAIN]  # there are thousands
            names = [name for name in loaded if name.partition(".")[0] in self._names]
            self._shown.update({name: sys.modules.pop(name) for name in names if name in sys.modules})
            sys.modules.update(modules)
            self._shown = modules

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        file = self._main if name == MAIN else f"{stem}.py"
        is_package = any(other.startswith(f"{stem}/") for other in self._texts)
        if not is_package and (file not in self._texts or (file == self._main and name != MAIN)):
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
        vars(module)["print"] = lambda *_, **__: None  # it would print for every rank of every checked step
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
