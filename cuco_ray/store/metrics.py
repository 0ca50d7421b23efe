"""A run's curves for TensorBoard, over the number of candidates."""

import os
import sys
import time
from pathlib import Path

from cuco_ray.model.result import Progress
from cuco_ray.store.files import writing

# tensorboardX would import PyTorch, which takes seconds, only to name one of its types. It does without.
_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
try:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
finally:
    if _hidden:
        del sys.modules["torch"]


def scalars(progress: Progress) -> dict[str, float]:
    return {
        "best_speedup": progress.best_speedup,
        "accepted": progress.accepted,
        "gpu_busy": progress.gpu_busy,
        "tokens/prompt": progress.usage.prompt_tokens,
        "tokens/reply": progress.usage.reply_tokens,
        "cost": progress.usage.cost,
        **{f"failed/{stage}": count for stage, count in progress.failed.items()},
    }


class Metrics:
    """Writes in the caller's thread: SummaryWriter's own dies on a full disk, and then its queue blocks for ever."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"
        with writing(self._folder):
            self._folder.mkdir(0o700, exist_ok=True)
            self._writer = EventsWriter(str(self._folder / "events"), f".{os.getpid()}.{time.monotonic_ns()}")

    def add(self, step: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        with writing(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
            self._writer.flush()

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()
