"""Writing a new workload: a starter, or one made from the user's own NCCL code."""

import os
from collections.abc import Sequence
from pathlib import Path

from cuco_ray import workloads
from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.settings import commented_config
from cuco_ray.model.base import Record

STARTER = Path(__file__).parent / "starter"


class NewWorkload(Record):
    out: str
    files: tuple[str, ...]
    notes: tuple[str, ...] = ()  # what was guessed, for the user to check


def init_workload(
    folder: str | os.PathLike[str],
    *,
    source: str | os.PathLike[str] | None = None,
    ranks: int | None = None,
    defines: Sequence[str] = (),
) -> NewWorkload:
    """Write a workload and a commented config into `folder`. No file is overwritten. Raises InputError."""
    notes: list[str] = []
    if source is None:
        files = {
            name: workloads.read_source(STARTER / name) for name in ("workload.yaml", "baseline.cu", "reference.py")
        }
    elif step := workloads.python_step(source):
        from cuco_ray.frontends.torch import translate

        translation = translate(*step, ranks)
        files, notes = dict(translation.files), translation.notes
    else:
        from cuco_ray.frontends.cuda.lifting.port import port

        files, notes = port(os.fspath(source), ranks, defines)
    files["config.yaml"] = commented_config()

    target = Path(folder).expanduser()
    if taken := [name for name in files if os.path.lexists(target / name)]:
        raise InputError(f"{target} already has {', '.join(taken)}. Choose a new folder.")
    try:
        for name, text in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {target}: {error.strerror}. Choose another folder.") from None
    return NewWorkload(out=str(target), files=tuple(files), notes=tuple(notes))
