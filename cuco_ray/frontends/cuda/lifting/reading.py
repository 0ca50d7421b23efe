"""Gathering a program from the file that the user names: its headers, its other files, and its macros."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.interpreter.declarations import Declarations
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.frontends.cuda.preprocessor import MAX_BYTES, Source
from cuco_ray.model.source import code_only
from cuco_ray.reading.text import read_text

MAX_NEIGHBOURS = 200  # files that are searched for a function

_CALL = re.compile(rf"\b({'|'.join(OPERATIONS)})\b")
_SOURCES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_BUILD_FILES = ("Makefile", "makefile", "GNUmakefile", "CMakeLists.txt")
_ROUNDING_FLAG = re.compile(r"(?<![\w-])--?(?:use_fast_math|ftz[= ]true|(?:fmad|prec-div|prec-sqrt)[= ]false)\b")


def read_program(path: Path, defines: Mapping[str, str]) -> tuple[Declarations, list[str]]:
    """With notes on what was added. Raises InputError."""
    source, notes = _preprocessed(path, defines), []
    while macro := _switch_for_nccl(source):
        notes.append(f"{macro} is taken to be defined, since NCCL is used only then.")
        source = _preprocessed(path, {**source.defines, macro: "1"})
    declared = Declarations(source)
    while other := _defining_more(declared):
        notes.append(f"{other.name} defines functions that {path.name} calls.")
        source.add(other)
        declared = Declarations(source)
    for name, text in _build_files(source):
        if flags := ", ".join(dict.fromkeys(_ROUNDING_FLAG.findall(re.sub(r"#.*", "", text)))):
            notes.append(f"{name} has {flags}. Kernels and exports keep nvcc's defaults, so last bits may differ.")
    return declared, notes


def built_with(source: Source, macro: str) -> str | None:
    """The build file nearby that may define `macro`."""
    named = re.compile(rf"(-D\s*|_definitions\s*\([^)]*\b){macro}\b")
    return next((name for name, text in _build_files(source) if named.search(text)), None)


def _build_files(source: Source) -> Iterator[tuple[str, str]]:
    folders = source.files[0].resolve().parents[:2]
    return ((name, _text(folder / name)) for folder in folders for name in _BUILD_FILES)


def _preprocessed(path: Path, defines: Mapping[str, str]) -> Source:
    source = Source(defines)
    source.add(path)
    return source


def _switch_for_nccl(source: Source) -> str | None:
    wanted = (
        re.compile(r"\bnccl\.h\b") if _CALL.search(source.expanded) else re.compile(rf"\bnccl\.h\b|{_CALL.pattern}")
    )
    if _CALL.search(source.expanded) and any(directive.name == "nccl.h" for directive in source.directives):
        return None
    guards = (group for group in source.conditions if wanted.search(group.skipped))
    votes = Counter(name for group in guards for name in sorted(group.undefined) if name not in source.defines)
    return next((name for name, _ in votes.most_common() if not name.startswith("_")), None)


def _defining_more(declared: Declarations) -> Path | None:
    """A file beside the program's that defines a function of which it has only the prototype."""
    routines = declared.routines
    called = set().union(*(routine.words for alike in routines.values() for routine in alike if routine.body))
    missing = [name for name, alike in routines.items() if name in called and not any(each.body for each in alike)]
    if not missing:
        return None
    defined = re.compile(rf"\b({'|'.join(map(re.escape, missing))})\s*\([^;{{}}]*\)\s*(const\s*)?\{{")
    for path, _ in zip(_neighbours(declared.source), range(MAX_NEIGHBOURS), strict=False):
        code = code_only(_text(path))
        if defined.search(code) and not re.search(r"\bmain\s*\(", code):
            return path
    return None


def _neighbours(source: Source) -> Iterator[Path]:
    read = [path.resolve() for path in source.files]
    folders = [folder for path in read for folder in (path.parent, path.parent / "src", path.parent.parent / "src")]
    for folder in dict.fromkeys(folders):
        yield from (path for path in sorted(folder.glob("*")) if path.suffix.lower() in _SOURCES and path not in read)


def _text(path: Path) -> str:
    """The user did not name this file, so its faults stop nothing."""
    try:
        return read_text(path, MAX_BYTES) if path.is_file() else ""
    except InputError:
        return ""
