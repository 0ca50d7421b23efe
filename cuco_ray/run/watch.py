"""A look at a run, for its caller, for `status` and for TensorBoard."""

import time
from typing import Any

from cuco_ray.errors import SetupError
from cuco_ray.model.job import Job
from cuco_ray.model.result import Progress
from cuco_ray.run.ledger import Ledger
from cuco_ray.run.pool import Pool
from cuco_ray.store.folder import RunFolder
from cuco_ray.store.metrics import Metrics, scalars
from cuco_ray.store.mirror import TakenOver


class Watch:
    def __init__(self, folder: RunFolder, job: Job, ledger: Ledger) -> None:
        self.pool: Pool | None = None
        self._folder, self._job, self._ledger = folder, job, ledger
        self._metrics: Metrics | None = None
        self._charted = ledger.candidates
        self._trouble: SetupError | None = None
        self._looked = time.monotonic()
        self._available = 0.0  # seconds, summed over the groups at work

    def look(self) -> Progress:
        self._folder.journal.check_place()
        self._check_uploads()
        hardware = self._folder.journal.hardware()
        where = {"timing": hardware.timing, "topology": hardware.topology} if hardware else {}
        progress = self._ledger.progress(backend=self._job.backend, **where | self._groups())
        self._folder.journal.set_progress(progress)
        if progress.candidates > self._charted:
            self._charted = progress.candidates
            self._metrics = self._metrics or Metrics(self._folder.path)
            self._metrics.add(progress.candidates, scalars(progress))
        return progress

    def _groups(self) -> dict[str, Any]:
        if self.pool is None:
            return {}
        groups, now = len(self.pool.at_work), time.monotonic()
        self._available += groups * (now - self._looked)
        self._looked = now
        busy = min(1.0, self.pool.busy_seconds / self._available) if self._available else 0.0
        return {"groups": groups, "gpu_busy": busy} | ({"phase": "waiting"} if not groups and self.pool.waiting else {})

    def _check_uploads(self) -> None:
        trouble = self._folder.trouble
        if isinstance(trouble, TakenOver):
            raise trouble
        if bool(trouble) != bool(self._trouble):
            self._ledger.say(f"{trouble} The upload is tried again." if trouble else "Uploads work again.")
        self._trouble = trouble

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
