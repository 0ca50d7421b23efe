"""A run as a trial of Ray Tune. A step judges some candidates, and a checkpoint is the journal."""

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune

from cuco_ray import backends
from cuco_ray import config as configs
from cuco_ray.actors.connection import return_home
from cuco_ray.actors.placement import Seats, seat
from cuco_ray.actors.pool import RayPool
from cuco_ray.config import Config
from cuco_ray.errors import InputError
from cuco_ray.model.job import Job
from cuco_ray.model.places import within
from cuco_ray.run.layout import Bundle, Layout
from cuco_ray.run.run import Run
from cuco_ray.store import folder
from cuco_ray.store.metrics import scalars


class Search(tune.Trainable):
    """`cuco_ray.tune.trainable` makes a subclass that sets these."""

    job: ClassVar[Job]
    base: ClassVar[Config]  # a trial's config is laid over it
    lone_gpus: ClassVar[int | None]
    out: ClassVar[str]
    step_size: ClassVar[int]

    @classmethod
    def _settings(cls, config: Mapping[str, Any]) -> tuple[Config, Layout, int]:
        settings = configs.load(config, base=cls.base)
        if (settings.judge, settings.sim) != (cls.base.judge, cls.base.sim):
            raise InputError("Trials must share the `judge` and `sim` sections, or their speed-ups cannot be compared.")
        layout = Layout.of(cls.job, settings, cls.lone_gpus)
        return settings, layout, settings.cluster.builders or (4 if backends.of(cls.job).uses_gpus else 1)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Tune confines a trial to the bundles that it declares, so the builders' CPUs are among them."""
        _, layout, builders = cls._settings(config)
        bundles: list[Bundle] = [dict(bundle) for bundle in layout.group * layout.groups]
        for index in range(builders):
            bundles[index % len(bundles)]["CPU"] += 1
        strategy = "STRICT_SPREAD" if len(layout.group) > 1 else "PACK"
        return tune.PlacementGroupFactory([{}, *bundles, *([layout.llm] if layout.llm else [])], strategy)

    def setup(self, config: dict[str, Any]) -> None:
        return_home()
        self._config, layout, builders = self._settings(config)
        group = ray.util.get_current_placement_group()
        assert group is not None
        index = itertools.count()
        self._seats = Seats(
            layout,
            groups=[[seat(group, next(index), bundle) for bundle in layout.group] for _ in range(layout.groups)],
            llm=seat(group, next(index), layout.llm) if layout.llm else None,
            island=seat(group, -1, {}),
            builders=lambda: (seat(group, -1, {"CPU": 1}), builders),
        )
        self._open = contextlib.ExitStack()
        self._run: Run | None = None
        self._started = False

    def _begin(self, checkpoint: Path | None = None) -> Run:
        """A trial that Tune restores takes a new folder: its history may now be another trial's."""
        self._open.close()
        names = (within(self.out, self.trial_id + f".{number}" * (number > 1)) for number in itertools.count(1))
        out = next(name for name in names if not folder.has_run(name))
        opened = folder.RunFolder(out, "new", upload_seconds=self._config.cluster.upload_seconds, copy_of=checkpoint)
        self._open.callback(opened.close)
        opened.journal.add_facts(job=self.job, config=self._config)
        self._run, self._started = self._open.enter_context(Run(opened, self.job, self._config)), False
        return self._run

    def step(self) -> dict[str, Any]:
        run, budget = self._run or self._begin(), self._config.search.candidates
        if not self._started:
            run.start(contextlib.nullcontext(RayPool(self._seats, self._config)))
            self._started = True
        ended = run.search(min(budget, (run.ledger.candidates // self.step_size + 1) * self.step_size))
        progress = run.tick()
        metrics = scalars(progress) | {"candidates": progress.candidates, "out": run.folder.out}
        if ended == "candidates" and progress.candidates < budget:
            return metrics
        return metrics | {"final_speedup": run.finish(ended).best.speedup, "done": True}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        (self._run or self._begin()).copy_journal(Path(checkpoint_dir))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._begin(Path(checkpoint))

    def cleanup(self) -> None:
        self._open.close()
