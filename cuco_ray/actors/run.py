"""A run, from its first reservation to its last file."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from cuco_ray import report
from cuco_ray.actors import finals
from cuco_ray.actors.conclusion import conclude
from cuco_ray.actors.evolution import Evolution
from cuco_ray.actors.faults import cancel, together
from cuco_ray.actors.islands import RemoteIsland
from cuco_ray.actors.judging import KIND, Judging, kind_of
from cuco_ray.actors.ledger import Ledger
from cuco_ray.actors.loop import Loop
from cuco_ray.actors.placement import Seats
from cuco_ray.actors.replies import Recorded, RemoteVllm, local_source
from cuco_ray.actors.starting import StartingPoints
from cuco_ray.actors.watch import Watch
from cuco_ray.config import Config
from cuco_ray.errors import CucoError, InputError
from cuco_ray.llm import Source
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.result import Ending, Progress, Result, Trial
from cuco_ray.model.served import Served
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.protocols import ReplyPending
from cuco_ray.store import outputs
from cuco_ray.store.folder import RunFolder
from cuco_ray.store.journal import writing

T = TypeVar("T")


class Run:
    """In a `with` block, call `start`, then `search` once or more, then `finish`."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        on_progress: Callable[[Progress], None] | None = None,
        *,
        any_hardware: bool = False,
    ) -> None:
        self.folder, self.journal, self.job = folder, folder.journal, folder.journal.job()
        self.ledger = Ledger(self.journal, config.search)
        self._config, self._on_progress, self._any_hardware = config, on_progress, any_hardware
        self._watch = Watch(folder, self.job, self.ledger)
        self._loop = Loop()
        self._resources = contextlib.ExitStack()
        self._seats: Seats | None = None
        self._source: Source | None = None
        self._served: Served | None = None
        self._evolution: Evolution | None = None
        self._begun = False
        self._result: Result | None = None

    def start(self, place: contextlib.AbstractContextManager[Seats]) -> None:
        """Start the LLM and the evaluators, and judge the starting points."""
        self.ledger.say(f"Writing to {self.folder.out}.")
        if self._config.llm.kind == "none":
            self.ledger.say("No LLM is set (--llm), so the search mutates directives and knobs only.")
        self.tick()
        if self._config.llm.kind != "vllm":  # a wrong URL or key shows before anything is reserved
            self._run(self._start_llm(local_source(self._config.llm)))
        self._seats = self._resources.enter_context(place)
        self._run(self._start(self._seats))

    async def _start(self, seats: Seats) -> None:
        settings, say = self._config.cluster, self.ledger.say
        self._judging = self._watch.judging = Judging(self.job, seats, settings.wait_seconds, say)
        self._resources.callback(lambda: self._loop.run(self._judging.close()))
        islands = [RemoteIsland(i, seats.island, self.journal, say) for i in range(self._config.search.islands)]
        for island in islands:
            self._resources.callback(island.close)
        starting = StartingPoints(self.job, self.ledger, self._judging)
        fresh = not self.journal.fact("started")
        precompiling = [asyncio.create_task(starting.precompile())] if fresh else []
        try:
            vllm = RemoteVllm(self._config.llm, seats.llm, settings.wait_seconds, say) if seats.llm else None
            await together(self._accept_hardware(), self._start_llm(vllm))
            llm = Recorded(self._source, self.ledger) if self._source else None
            if fresh:
                self.ledger.phase = "fast path"
                await starting.judge_all(self._hardware, llm, self._served)
                self.journal.add_facts(started=True)
        except ReplyPending:
            return
        finally:
            await cancel(precompiling)
        world = (self.job, self._hardware, self._config.search, self._served)
        self._evolution = Evolution(self.ledger, self._judging, islands, world, llm, settings.in_flight)

    async def _start_llm(self, source: Source | None) -> None:
        if source:
            self._resources.callback(lambda: self._loop.run(source.close()))
            self._source, self._served = source, await source.start()

    async def _accept_hardware(self) -> None:
        before = self.journal.hardware()
        found = await self._judging.hardware()
        if before and kind_of(found) != kind_of(before):
            found = await self._judging.look_for(before) or self._moved(before, found)
        self._hardware = found
        self.journal.add_facts(hardware=found, config=self._config, result=None)
        self._begun = True
        self.ledger.say(f"Judging on {found.topology}. Times are {found.timing}.")
        for trial in self.journal.leaders():
            self._judging.crown(trial.final or trial.verdict)

    def _moved(self, before: Hardware, found: Hardware) -> Hardware:
        changed = (name for name in KIND if getattr(before, name) != getattr(found, name))
        changes = "; ".join(f"{name} was {getattr(before, name)} and is {getattr(found, name)}" for name in changed)
        if not self._any_hardware:
            raise InputError(
                f"The hardware has changed since {self.folder.out} began: {changes}. Its times cannot be compared "
                "with new ones. Start a new run, or add --force to go on and measure the winner here."
            )
        self.journal.add_move()
        self.ledger.say(f"The hardware has changed: {changes}. Earlier times only guide the search.")
        return found

    def search(self, until: int | None = None) -> Ending:
        if self._evolution is None:
            return "mailbox"
        return self._run(self._evolution.run(until or self._config.search.candidates))

    def finish(self, ended: Ending) -> Result:
        self.ledger.phase = "final"
        self._result = self._run(self._conclude(ended, self._measure))
        return self._result

    async def _measure(self, trial: Trial) -> Verdict:
        if final := await self._measured_before(trial):
            return final
        final = await self._judging.judge(trial.candidate.source, "final", self._hardware)
        if final.status != "error":
            self.journal.add_final(trial.candidate.id, final)
        return final

    async def _measured_before(self, trial: Trial) -> Verdict | None:
        """A finalist gets one chance on each kind of hardware: measuring it until it wins would prove nothing."""
        return self.journal.final_since_move(trial.candidate.id)

    async def _conclude(self, ended: Ending, measure: finals.Measure) -> Result:
        choice = await finals.choose(self.journal, measure, self._config.judge.finalists)
        return conclude(self.journal, choice, ended, self._config, self.ledger.elapsed, self.folder.out)

    def copy_journal(self, folder: Path) -> None:
        self._loop.call(lambda: self.journal.copy_to(folder))

    def tick(self) -> Progress:
        if self._seats:
            self._seats.check()
        progress = self._loop.call(self._watch.look)
        if self._on_progress:
            self._on_progress(progress)
        return progress

    def _run(self, job: Coroutine[Any, Any, T]) -> T:
        return self._loop.run(job, self.tick)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Release everything and write the files, of a run that was not finished too."""
        ended: Ending = "failed" if isinstance(error, Exception) else "interrupted"
        with contextlib.closing(self._loop), contextlib.closing(self._watch):
            self._resources.close()
            if self._result:
                self._publish(self._result)
            elif self._begun and self.ledger.candidates:
                with contextlib.suppress(CucoError):  # whatever stopped the run matters more, and may be a full disk
                    self._publish(self._loop.run(self._conclude(ended, self._measured_before)))

    def _publish(self, result: Result) -> None:
        self.journal.add_facts(result=result)
        outputs.write(self.journal, result, self.folder.path)
        progress = result.overlay(self._watch.look())
        with writing(self.folder.path):
            report.write(self.journal, self.folder.path / "report.html")
        if self._on_progress:
            self._on_progress(progress)
