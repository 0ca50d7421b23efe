"""Finding a workload and reading its files."""

import ast
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from cuco_ray.errors import InputError
from cuco_ray.model.blocks import BlockError, read_blocks
from cuco_ray.model.source import MAX_SOURCE_BYTES, code_only, line_at
from cuco_ray.model.workload import Workload
from cuco_ray.reading.document import Document, canonical, read_document
from cuco_ray.reading.text import closest, read_text, similar_file
from cuco_ray.workloads import c_types, includes
from cuco_ray.workloads.manifest import read_manifest

BUILT_IN = Path(__file__).parent
MAX_FILES = 64  # seeds, and headers

_UNFILLED = re.compile(r"/\* TODO: ([\w.]+)(?: -- ([^\n]*?))? \*/")  # the name, and why it is unknown
_TRACE = "trace.json"  # only a PyTorch workload has one
_MANIFESTS = ("workload.yaml", "workload.yml")
_REFERENCE_FUNCTIONS = ("reference", "make_inputs", "check")


def builtin_names() -> list[str]:
    return sorted(path.parent.name for path in BUILT_IN.glob("*/workload.yaml"))


def read_source(path: str | os.PathLike[str]) -> str:
    """A source file's text, with LF line ends, whatever its encoding. Raises InputError."""
    return read_text(Path(path).expanduser(), MAX_SOURCE_BYTES)


def python_step(workload: str | os.PathLike[str]) -> tuple[Path, str] | None:
    """The file and the function that `FILE.py` or `FILE.py:NAME` means."""
    found = re.fullmatch(r"(?is)(.*\.py)(?::(\w+))?", str(workload))
    return (Path(found[1]).expanduser(), found[2] or "step") if found else None


def load(workload: str | os.PathLike[str] | Workload, ranks: int | None = None) -> Workload:
    """Load a built-in by name, a folder, its workload.yaml, a PyTorch step or an MPI program. Raises InputError.

    A PyTorch step is traced for `ranks`, if given.
    """
    if isinstance(workload, Workload):
        return workload
    path = Path(workload).expanduser()
    try:
        if step := python_step(workload):
            return _load_python(*step, ranks)
        entry = _entry(path)
        return _load_folder(entry) if _is_manifest(entry) else _load_program(entry)
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {error.strerror}.") from None


def require_filled(workload: Workload) -> None:
    """Raise InputError while a line still has a value that `init --from` could not know."""
    lines = [
        f"  baseline.cu:{line_at(workload.baseline, mark.start())}: {mark[1]}"
        + (f" ({mark[2].strip()})" if mark[2] else "")
        for mark in _UNFILLED.finditer(workload.baseline)
    ]
    if lines:
        raise InputError(
            f"{workload.name} still has placeholders, so a kernel would be built and checked for values that are not "
            "yours. Put the real value on each of these lines, and delete its TODO comment:\n" + "\n".join(lines)
        )


def input_files(workload: str | os.PathLike[str] | Workload) -> list[Path]:
    """The files that `load` reads. Raises InputError."""
    if isinstance(workload, Workload):
        return []
    if step := python_step(workload):
        return [step[0]]
    loaded, entry = load(workload), _entry(Path(workload).expanduser())
    folder = entry.parent
    paths: list[Path | None] = [entry, *(folder / name for name in loaded.headers)]
    if _is_manifest(entry):
        paths += [_find(folder, "baseline.cu"), _find(folder, "reference.py"), _find(folder, _TRACE)]
        if loaded.function:
            paths += [folder / name for name in (loaded.function.file, *loaded.function.modules)]
        if seeds := _find(folder, "seeds"):
            paths += [seeds / name for name in loaded.seeds | loaded.headers]
    return [path for path in paths if path and path.is_file()]


def _is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _entry(path: Path) -> Path:
    """The workload's manifest, or its MPI program."""
    if path.is_file():
        return path
    if path.is_dir() and (manifest := _find(path, *_MANIFESTS)):
        return manifest
    names = builtin_names()
    for name in names:
        if canonical(path) == canonical(name):
            return BUILT_IN / name / _MANIFESTS[0]
    if path.is_dir():
        raise InputError(f"{path}: this folder has no workload.yaml. `cuco-ray init FOLDER` writes one to start from.")
    match = closest(str(path), names)
    hint = f" Did you mean {match!r}?" if match else similar_file(path)
    raise InputError(f"{path}: no such workload, folder or file.{hint} Built in: {', '.join(names)}.")


def _find(folder: Path, *names: str) -> Path | None:
    """The first of `names` in `folder`, in any letter case."""
    entries = {entry.name.lower(): entry for entry in sorted(folder.iterdir())}
    return next((entries[name] for name in names if name in entries), None)


def _read_all(folder: Path | None, suffixes: tuple[str, ...]) -> dict[str, str]:
    if folder is None or not folder.is_dir():
        return {}
    # Hidden files are editors' locks and macOS's resource forks.
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in suffixes and path.name[0] != ".")
    if len(paths) > MAX_FILES:
        raise InputError(f"{folder}: {len(paths)} {'/'.join(suffixes)} files; the limit is {MAX_FILES}.")
    return {path.name: read_source(path) for path in paths}


def _load_python(path: Path, name: str, ranks: int | None) -> Workload:
    from cuco_ray.frontends.torch import translate

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / path.stem  # it names the workload
        for file, text in translate(path, name, ranks).files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")
        return _load_folder(folder / _MANIFESTS[0])


def _load_folder(manifest: Path) -> Workload:
    folder = manifest.parent
    document = read_document(manifest)
    fields = read_manifest(document, default_name=folder.resolve().name)
    baseline, seeds = _find(folder, "baseline.cu") or folder / "baseline.cu", _find(folder, "seeds")
    if trace := _find(folder, _TRACE):
        from cuco_ray.frontends.torch.stored import read_trace

        fields |= read_trace(trace)
    workload = Workload(
        **fields,
        baseline=_read_baseline(baseline),
        reference=None if trace and not _find(folder, "reference.py") else _read_reference(folder),
        seeds=_read_all(seeds, (".cu",)),
        headers=_read_all(seeds, includes.SUFFIXES) | _read_all(folder, includes.SUFFIXES),
    )
    sources = {baseline: workload.baseline} | {(seeds or folder) / name: seed for name, seed in workload.seeds.items()}
    for path, source in sources.items():
        includes.check_flat(path, source, workload.headers, folder)
        _check_markers(path, source)
    _check_dtypes(workload, document)
    return workload


def _check_markers(path: Path, source: str) -> None:
    try:
        read_blocks(source)
    except BlockError as error:
        raise InputError(f"{path}:{str(error).removeprefix('line ')}. Markers must pair up, and do not nest.") from None


def _check_dtypes(workload: Workload, document: Document) -> None:
    """Outputs that are decoded as another type can be close where the true values are not."""
    sources = [workload.baseline, *includes.reached(workload.baseline, workload.headers.get).values()]
    views = c_types.views("\n".join(code_only(source, keep_strings=True) for source in sources))
    for name, spec in workload.tensors.items():
        if name in views and all(c_types.contradicts(c_type, spec.dtype) for c_type in views[name]):
            c_type = min(views[name])
            raise document.error(
                ("inputs" if name in workload.inputs else "outputs", name, "dtype"),
                f"{spec.dtype}, but baseline.cu uses this tensor as {c_type}. "
                f"Write {c_types.dtype_of(c_type)} here, or correct the baseline.",
            )


def _read_baseline(path: Path) -> str:
    source = read_source(path)
    if not source.strip():
        raise InputError(f"{path}: empty. It must hold the step that you run today.")
    return source


def _read_reference(folder: Path) -> str | None:
    path = _find(folder, "reference.py")
    if path is None:
        if misspelt := _misspelt_reference(file.stem for file in folder.glob("*.py")):
            raise InputError(f"{folder / misspelt}.py: not a file of a workload. Did you mean 'reference.py'?")
        return None
    source = read_source(path)
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}.") from None
    except (RecursionError, MemoryError):
        raise InputError(f"{path}: nested too deeply for Python to parse.") from None
    names = {name for node in ast.walk(tree) if (name := _bound_name(node))}
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    if "reference" not in names and (misspelt := _misspelt_reference(functions)):
        raise InputError(f"{path}: defines {misspelt!r}. Did you mean 'reference'?")
    if names.isdisjoint(_REFERENCE_FUNCTIONS):
        raise InputError(f"{path}: must define reference(xp, inputs, dims).")
    return source


def _misspelt_reference(names: Iterable[str]) -> str | None:
    """Passing over such a name would silently grade the baseline against itself."""
    return closest("reference", (name for name in names if len(name) <= len("references")))


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.alias(name=name, asname=renamed):
            return renamed or name
    return None


def _load_program(path: Path) -> Workload:
    source = read_source(path)
    if not re.search(r"\bmain\s*\(", code_only(source)):
        cure = f"Name its folder, {path.parent}" if _find(path.parent, *_MANIFESTS) else "Make a workload of it"
        raise InputError(
            f"{path}: not a workload, which is a folder with a workload.yaml, or an MPI program with main(). "
            f"{cure}, or see `cuco-ray init --help`."
        )
    fields = read_manifest(Document(str(path), {"kind": "mpi"}), default_name=path.stem)
    headers = _headers_beside(source, path.parent)
    includes.check_flat(path, source, headers, path.parent)
    _check_markers(path, source)
    return Workload(**fields, baseline=source, headers=headers)


def _headers_beside(source: str, folder: Path) -> dict[str, str]:
    """The files directly in `folder` that `source` includes with quotes, directly or not."""

    def text_of(name: str) -> str | None:
        return read_source(folder / name) if "/" not in name and (folder / name).is_file() else None

    return includes.reached(source, text_of)
