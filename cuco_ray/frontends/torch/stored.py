"""trace.json: what a workload's folder keeps of the trace, so that loading it needs no PyTorch."""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cuco_ray.errors import InputError
from cuco_ray.model.base import Record
from cuco_ray.model.function import Function
from cuco_ray.model.graph import StepGraph
from cuco_ray.model.source import MAX_SOURCE_BYTES
from cuco_ray.reading.text import read_text

MAX_TRACE_BYTES = 8 << 20


class _Trace(Record):
    function: Function  # without the text of its files, which lie in the folder
    digest: str  # of that text, as it was traced
    step_graph: StepGraph | None = None


def _digest(function: Function) -> str:
    return hashlib.sha256("\0".join([function.source, *function.modules.values()]).encode()).hexdigest()[:16]


def trace_text(function: Function, graph: StepGraph | None) -> str:
    bare = function.model_copy(update={"source": "", "modules": dict.fromkeys(function.modules, "")})
    trace = _Trace(function=bare, digest=_digest(function), step_graph=graph)
    return trace.model_dump_json() + "\n"


def read_trace(path: Path) -> dict[str, Any]:
    """The fields `function` and `step_graph` of a Workload. Raises InputError."""
    again = "Write the folder afresh with `cuco-ray init DIR --from FILE.py`."
    try:
        trace = _Trace.model_validate_json(read_text(path, MAX_TRACE_BYTES))
    except ValidationError:
        raise InputError(f"{path}: damaged. {again}") from None
    files = [trace.function.file, *trace.function.modules]
    if any(Path(file).is_absolute() or ".." in Path(file).parts for file in files):
        raise InputError(f"{path}: names a file outside its folder. {again}")
    texts = {file: read_text(path.parent / file, MAX_SOURCE_BYTES) for file in files}
    function = trace.function.model_copy(update={"source": texts.pop(trace.function.file), "modules": texts})
    # After an edit the judge still holds the baseline to the new text, but rules must not trust the old graph.
    return {"function": function, "step_graph": trace.step_graph if _digest(function) == trace.digest else None}
