"""A run, from its first reservation to its last file."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from cuco_ray.backends import process
from cuco_ray.config import Config
from cuco_ray.errors import CucoError, InputError
from cuco_ray.llm import Source, open_source
from cuco_ray.model import legality
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.result import Ending, Progress, Result, Trial
from cuco_ray.model.served import Served
from cuco_ray.model.verdict import Verdict
from cuco_ray.run import finals
from cuco_ray.run.conclusion import conclude, publish
from cuco_ray.run.faults import cancel, together
from cuco_ray.run.ledger import Ledger
from cuco_ray.run.loop import Evolution, Judging, Recorded
from cuco_ray.run.pool import KIND, Pool, kind_of
from cuco_ray.run.starting import StartingPoints
from cuco_ray.run.thread import LoopThread
from cuco_ray.run.watch import Watch
from cuco_ray.search.protocols import ReplyPending
from cuco_ray.search.slow_path import fingerprint
from cuco_ray.store.folder import RunFolder

T = TypeVar("T")


class Run:
    """In a `with` block, call `start`, then `search` once or more, then `finish`."""

    def __init__(
        self,
        folder: RunFolder,
        job: Job,
        config: Config,
        on_progress: Callable[[Progress], None] | None = None,
        *,
        any_hardware: bool = False,
    ) -> None:
        self.folder, self.journal = folder, folder.journal
        self._config, self._on_progress, self._any_hardware = config, on_progress, any_hardware
        folder.upgrade()
        self._found = self.journal.progress(running=True)
        self.ledger = Ledger(self.journal, config)
        from_a_model = config.llm.url or self.ledger.usage.replies or self.ledger.written or self.journal.fact("seeds")
        self.job = job if from_a_model else job.without_model()
        self._watch = Watch(folder, self.job, self.ledger)
        self._watch.look()  # from now on `status` shows this start, and not the last stop
        self._thread = LoopThread()
        self._resources = contextlib.ExitStack()
        self._source: Source | None = None
        self._served: Served | None = None
        self._evolution: Evolution | None = None
        self._begun = False
        self._result: Result | None = None

    def start(self, place: contextlib.AbstractContextManager[Pool]) -> None:
        """Start the LLM and the evaluators, and judge the starting points."""
        llm = self._config.llm
        self.ledger.say(f"Writing to {self.folder.out}.")
        process.require(self.job.sandbox)
        self.ledger.say(f"Sandbox: {process.means() if self.job.sandbox.enabled else 'off'}.")
        if not llm.url:
            self.ledger.say("No LLM is set (--llm), so the search mutates directives and knobs only.")
        self.tick()
        # In this process, which keeps keys and replies on its node. A wrong URL shows before anything is reserved.
        if not llm.scheme.on_gpus:
            self._run(self._start_llm(open_source(llm)))
        pool = self._resources.enter_context(place)
        self._resources.callback(lambda: self._thread.run(pool.close()))
        self._run(self._start(pool))

    async def _start(self, pool: Pool) -> None:
        await pool.open(self.job, self.ledger.say)
        self._watch.pool = pool
        self._judging = Judging(self.job, pool, self._config.cluster.in_flight)
        islands = [pool.island(index, self.journal) for index in range(self._config.search.islands)]
        starting = StartingPoints(self.ledger, self._judging)
        fresh = not self.journal.fact("started")
        precompiling = [asyncio.create_task(starting.precompile())] if fresh else []
        try:
            await together(self._accept_hardware(pool), self._start_llm(pool.server()))
            self._judging.in_rounds = bool(self._served and self._served.batch)
            await self._retry_failures()
            llm = Recorded(self._source, self.ledger) if self._source else None
            start = functools.partial(starting.judge_all, self._hardware, llm, self._served)
            if fresh:
                self.ledger.phase, self._judging.starting = "fast path", True
                await start()
                self._judging.starting = False
        except ReplyPending:
            return
        finally:
            await cancel(precompiling)
        world = (self.job, self._hardware, self._config.search, self._served)
        self._evolution = Evolution(self.ledger, self._judging, islands, world, llm, start)

    def search(self, until: int | None = None) -> Ending:
        if self._evolution is None:
            return "mailbox"
        return self._run(self._evolution.run(until or self._config.search.candidates))

    def finish(self, ended: Ending) -> Result:
        self.ledger.phase = "final"
        self._result = self._run(self._conclude(ended, self._measure))
        return self._result

    async def _start_llm(self, source: Source | None) -> None:
        if source:
            self._resources.callback(lambda: self._thread.run(source.close()))
            self._source, self._served = source, await source.start()

    async def _accept_hardware(self, pool: Pool) -> None:
        before = self.journal.hardware()
        self._hardware = found = (await pool.hardware(before))[0]
        if before and kind_of(found) != kind_of(before):
            self._move(before, found)
        elif self.journal.job().parts != self.job.parts:
            self.journal.add_move()
            self.ledger.say("This run did not keep its headers, so its winner is judged again with today's.")
        changed = {"job": self.job} if self.job != self.journal.job() else {}
        self.journal.add_facts(hardware=found, config=self._config, result=None, **changed)
        self._begun = True
        self.ledger.say(f"Judging on {found.topology}. Times are {found.timing}.")
        for caveat in legality.caveats(found) if found.timing == "measured" else ():
            self.ledger.say(caveat)
        for trial in self.journal.leaders():
            self._judging.crown(trial.final or trial.verdict)

    def _move(self, before: Hardware, found: Hardware) -> None:
        changed = (name for name in KIND if getattr(before, name) != getattr(found, name))
        changes = "; ".join(f"{name} was {getattr(before, name)} and is {getattr(found, name)}" for name in changed)
        if not self._any_hardware:
            raise InputError(
                f"The hardware has changed since {self.folder.out} began: {changes}. Its times cannot be compared "
                "with new ones. Start a new run, or add --force to go on and measure the winner here."
            )
        self.journal.add_move()
        self.ledger.say(f"The hardware has changed: {changes}. Earlier times only guide the search.")

    async def _retry_failures(self) -> None:
        await together(*map(self._judge_again, self.journal.unjudged()))
        tried = self.journal.fact("retried_within") or self.journal.history("job")[0]["sim"]["seconds"]
        if self.job.sim.seconds > tried:
            await together(*map(self._judge_again, self.journal.unchecked()))
            self.journal.add_facts(retried_within=self.job.sim.seconds)  # only now, or an interruption would skip some

    async def _judge_again(self, trial: Trial) -> None:
        """It may be paid for, and what kept it from a verdict over."""
        verdict = await self._judging.try_to_judge(trial.candidate.source)
        if not verdict.retry:
            self.journal.add_trial(trial.candidate, verdict, self.ledger.elapsed, fingerprint(trial.candidate.source))
            self.ledger.count(trial.candidate, verdict, instead_of=trial.verdict)

    async def _measure(self, trial: Trial) -> Verdict:
        if final := await self._measured_before(trial):
            return final
        final = await self._judging.judge(trial.candidate.source, "final", self._hardware)
        final = finals.with_traffic(final, trial.verdict)
        if final.status != "error":
            self.journal.add_final(trial.candidate.id, final)
        return final

    async def _measured_before(self, trial: Trial) -> Verdict | None:
        return finals.standing(self.journal, trial)

    async def _conclude(self, ended: Ending, measure: finals.Measure) -> Result:
        # Between rounds a tie is not worth settling, since the next round is likely to beat both.
        choice = await finals.choose(self.journal, measure, 1 if ended == "mailbox" else self._config.judge.finalists)
        return conclude(self.journal, choice, ended, self._config, self.ledger.elapsed, self.folder.out)

    def copy_journal(self, folder: Path) -> None:
        self._thread.call(lambda: self.journal.copy_to(folder))

    def tick(self) -> Progress:
        if self._watch.pool:
            self._watch.pool.check()
        progress = self._thread.call(self._watch.look)
        if self._on_progress:
            self._on_progress(progress)
        return progress

    def _run(self, job: Coroutine[Any, Any, T]) -> T:
        return self._thread.run(job, self.tick)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Release everything and write the files, of a run that was not finished too."""
        ended: Ending = "failed" if isinstance(error, Exception) else "interrupted"
        with contextlib.closing(self._thread), contextlib.closing(self._watch):
            try:
                self._resources.close()
            finally:
                if self._result:
                    self._publish(self._result)
                else:
                    self._leave_unfinished(ended)

    def _leave_unfinished(self, ended: Ending) -> None:
        with contextlib.suppress(CucoError):  # whatever stopped the run matters more, and may be a full disk
            if not self._begun:
                self.journal.set_progress(self._found)
            elif self.ledger.candidates:
                self._publish(self._thread.run(self._conclude(ended, self._measured_before)))

    def _publish(self, result: Result) -> None:
        progress = result.overlay(self._watch.look())
        publish(self.folder, result, self.ledger.say)
        if self._on_progress:
            self._on_progress(progress.model_copy(update={"news": progress.news + self.ledger.progress().news}))
