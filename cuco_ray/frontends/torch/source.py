"""What the text of the user's file says: the files that it imports, and the names and numbers in it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from cuco_ray.errors import InputError
from cuco_ray.model.function import Function
from cuco_ray.model.source import MAX_SOURCE_BYTES
from cuco_ray.reading.text import read_text, similar_file

MAX_MODULES = 64
_TAKEN = ("reference.py",)  # by a workload's folder


def read_function(path: Path, name: str) -> Function:
    """With the files beside it that it imports, directly or not. Raises InputError."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.{similar_file(path)}")
    texts: dict[Path, str] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()) not in texts:
            if len(texts) > MAX_MODULES:
                raise InputError(f"{path}: imports over {MAX_MODULES} files beside it. Install them as a package.")
            texts[file] = read_text(file, MAX_SOURCE_BYTES)
            pending += _imported(_parse(texts[file], file), file, path.parent)
    source = texts.pop(path)
    modules = {file.relative_to(path.parent).as_posix(): text for file, text in texts.items()}
    if taken := [file for file in modules if file.lower() in _TAKEN]:
        raise InputError(f"{path}: imports {taken[0]}, which means something else in a workload. Rename that file.")
    file_name = "step.py" if path.name.lower() in _TAKEN else f"{path.stem}.py"
    return Function(file=file_name, source=source, name=name, modules=modules)


def _parse(text: str, path: Path) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', None) or 1}: {getattr(error, 'msg', error)}.") from None
    except (RecursionError, MemoryError):
        raise InputError(f"{path}: nested too deeply for Python to parse.") from None


def _imported(tree: ast.Module, file: Path, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            start, names = folder, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.relative_to(folder).parts) - 1:
            start = file.parents[node.level - 1] if node.level else folder
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            for place in (start.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)):
                yield from (found for found in (place / "__init__.py", place.with_suffix(".py")) if found.is_file())


class Text:
    def __init__(self, function: Function) -> None:
        self._function, self._tree = function, ast.parse(function.source)

    @property
    def variables(self) -> dict[int, str]:
        """The name that each line assigns."""
        found: dict[int, str] = {}
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Assign | ast.AugAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                target = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target
                target = target.value if isinstance(target, ast.Subscript) else target
                if isinstance(target, ast.Name) and target.id.isascii() and target.id[0].isalpha():
                    found |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), target.id[:40])
        return found

    @property
    def returned(self) -> dict[tuple[str, ...], str]:
        """The variables in the step's last `return`, by their place in the result."""
        steps = [node for node in self._tree.body if getattr(node, "name", "") == self._function.name]
        match getattr(steps[-1], "body", [None])[-1] if steps else None:
            case ast.Return(value=ast.Name(id=name)):
                return {(): name}
            case ast.Return(value=ast.Tuple(elts=items)):
                return {(str(at),): item.id for at, item in enumerate(items) if isinstance(item, ast.Name)}
        return {}

    @property
    def thresholds(self) -> set[int]:
        """The integers at which the code may take another way."""
        trees = [self._tree, *map(ast.parse, self._function.modules.values())]
        tests: list[ast.AST] = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Compare)]
        tests += [node for tree in trees for node in tree.body if isinstance(node, ast.Assign)]
        constants = (node for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant))
        return {node.value for node in constants if type(node.value) is int and node.value > 2}

    @property
    def triton_launch(self) -> int | None:
        """The line of the first `kernel[grid](...)` on a function that Triton compiles."""
        functions = (node for node in ast.walk(self._tree) if isinstance(node, ast.FunctionDef))
        kernels = {
            each.name
            for each in functions
            if any("jit" in ast.dump(d) and "triton" in ast.dump(d) for d in each.decorator_list)
        }
        for node in ast.walk(self._tree):
            match node:
                case ast.Call(func=ast.Subscript(value=ast.Name(id=name))) if name in kernels:
                    return node.lineno
        return None
