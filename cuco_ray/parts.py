"""The headers that kernels include as <cuco_ray/NAME>."""

import functools
from pathlib import Path

FOLDER = Path(__file__).parent / "include"


@functools.cache
def installed() -> dict[str, str]:
    """This release's headers: include name to text."""
    files = sorted(path for path in FOLDER.rglob("*") if path.suffix in (".cuh", ".h"))
    return {path.relative_to(FOLDER).as_posix(): path.read_text(encoding="utf-8") for path in files}
