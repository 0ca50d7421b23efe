"""The search: ask an island for a plan, make a kernel of it, judge that, and commit the verdict for the islands.

There are no generations. An island is asked whenever there is room for one more candidate.
"""

import asyncio
import dataclasses
import math
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence

from cuco_ray import backends
from cuco_ray.backends import cascade
from cuco_ray.backends.interface import Build
from cuco_ray.errors import SetupError
from cuco_ray.model.candidate import source_hash
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.plan import Plan
from cuco_ray.model.result import Ending, Exchange, Trial
from cuco_ray.model.verdict import Depth, Verdict
from cuco_ray.run.faults import ATTEMPTS, Fault, cancel, retrying
from cuco_ray.run.finals import LEAD
from cuco_ray.run.ledger import Ledger
from cuco_ray.run.pacing import Pace
from cuco_ray.run.pool import Ask, Pool, World, kind_of
from cuco_ray.search.protocols import LanguageModel, Prompt, Reply, ReplyPending
from cuco_ray.search.slow_path import fingerprint, realise
from cuco_ray.search.slow_path.fingerprint import structure

_POLL_SECONDS = 0.1


class Evolution:
    def __init__(
        self,
        ledger: Ledger,
        judging: "Judging",
        islands: Sequence[Ask],
        world: World,
        llm: LanguageModel | None,
        start: Callable[[], Awaitable[None]],
    ) -> None:
        """`start` judges whatever starting points the journal's verdicts call for."""
        self._start, self._start_again = start, False
        self._ledger, self._journal, self._judging, self._pace = ledger, ledger.journal, judging, judging.pace
        self._islands, self._world, self._llm = deque(islands), world, llm
        self._unfinished = deque(self._journal.plans(pending=True))
        self._next_id = self._journal.next_id()
        self._tasks: dict[asyncio.Task[None], Plan | None] = {}  # None is the leader's full check
        self._being_judged: dict[str, int] = {}  # by fingerprint
        self._parked = 0  # plans whose prompts lie in the reply folder
        self._idle_at: tuple[int, int] | None = None  # the state in which every island last had nothing to offer

    async def run(self, until: int) -> Ending:
        """Go on until `until` candidates are judged, another budget is spent, or nothing more can be tried."""
        try:
            self._begin_leaders_check()
            if self._tasks and self._llm:  # its prompts should have the diagnoses; knob trials need not wait for them
                await asyncio.wait(self._tasks)
            while self._ledger.shares().get("time", 0) < 1:
                for task in [task for task in self._tasks if task.done()]:
                    del self._tasks[task]
                    task.result()
                    self._begin_leaders_check()
                if self._start_again:
                    await self._replace_starting_point()
                elif (room := self._room(until)) > 0 and (plans := await self._next_plans(room)):
                    self._begin(plans)
                elif self._tasks:
                    await asyncio.wait(self._tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                elif self._unchecked_leader():
                    await self._check_leaders()
                elif room > 0 and (plans := await self._ask_islands(room, quiet=True)):
                    self._begin(plans)  # all is known, so a reply folder's round may be written
                elif self._ledger.candidates >= until:
                    return "candidates"
                elif ending := self._no_more_to_gain():
                    return ending
                else:
                    return self._ledger.spent_budget() or ("mailbox" if self._parked else "exhausted")
        finally:
            await cancel(self._tasks)  # their plans and replies are in the journal
        await self._check_leaders()
        return "time"

    def _begin(self, plans: Sequence[Plan]) -> None:
        self._tasks |= {asyncio.create_task(self._try(plan)): plan for plan in plans}

    def _begin_leaders_check(self) -> None:
        if not self._judging.in_rounds and None not in self._tasks.values() and self._unchecked_leader():
            self._tasks[asyncio.create_task(self._check_leaders())] = None

    def _unchecked_leader(self) -> Trial | None:
        """The fastest kernel, if its full check was put off, or spared for the sake of one that then fell."""
        topology = self._world[1].topology
        here = (trial for trial in self._journal.leaders(quick=True) if trial.verdict.topology == topology)
        leader = next((trial for trial in here if not trial.final or trial.final.beats_baseline), None)
        unchecked = leader and not leader.final and leader.verdict.depth == "quick"
        return leader if leader and unchecked and self._judging.would_lead(leader.verdict) else None

    async def _check_leaders(self) -> None:
        while leader := self._unchecked_leader():
            candidate = leader.candidate
            verdict = await self._judging.judge(candidate.source, "full", self._world[1])
            code = fingerprint(candidate.source)
            self._journal.add_trial(candidate, verdict, self._ledger.elapsed, code, deeper=True)
            self._ledger.count(candidate, verdict, instead_of=leader.verdict)
            if candidate.origin == "fast-path" and verdict.status == "rejected":
                self._journal.add_facts(started=False)
                self._start_again = True

    async def _replace_starting_point(self) -> None:
        """The fast path may have a more careful kernel. Islands are not asked meanwhile, since both take numbers."""
        self._start_again = False
        try:
            await self._start()
        except ReplyPending:
            self._parked += 1
        self._next_id = self._journal.next_id()

    async def _try(self, plan: Plan) -> None:
        """One candidate, from its prompt to the journal."""
        try:
            with self._pace.propose.timing():
                candidate, verdict = await realise(plan, self._llm)
        except ReplyPending:
            self._parked += 1
            return
        code = fingerprint(candidate.source)
        if refusal := verdict or self._duplicate(code):
            self._pace.skip()
            self._journal.add_trial(candidate, refusal, self._ledger.elapsed)
            self._ledger.count(candidate, refusal)
        else:
            self._being_judged[code] = plan.id
            verdict = await self._judging.judge(candidate.source)
            self._journal.add_trial(candidate, verdict, self._ledger.elapsed, code)
            self._ledger.count(candidate, verdict)
            del self._being_judged[code]

    def _duplicate(self, code: str) -> Verdict | None:
        twin = self._being_judged.get(code, self._journal.find(code))
        return None if twin is None else Verdict.rejected("propose", "duplicate", f"the same as candidate {twin}")

    def _no_more_to_gain(self) -> Ending | None:
        """Not while plans are unfinished, which may be paid for, and never in a replay, which has its own end."""
        served = self._world[-1]
        if self._unfinished or self._parked or (served and served.script):
            return None
        return "bound" if self._ledger.near_bound else "stalled" if self._ledger.stalled else None

    def _room(self, until: int) -> int:
        """How many more candidates may be under way."""
        if self._no_more_to_gain():
            return 0
        room = min(until - self._ledger.candidates - self._parked, self._pace.window()) - len(self._tasks)
        paying = sum(plan.needs_llm for plan in self._tasks.values() if plan)
        return self._ledger.affordable(room, paying, self._parked)

    async def _next_plans(self, room: int) -> list[Plan]:
        return [self._unfinished.popleft()] if self._unfinished else await self._ask_islands(room, quiet=False)

    async def _ask_islands(self, room: int, *, quiet: bool) -> list[Plan]:
        """They take turns, each for its share of the room."""
        state = (self._ledger.candidates, self._next_id)
        if state == self._idle_at and not quiet:
            return []
        shares = self._ledger.shares() | {"candidates": self._next_id / self._ledger.search.candidates}
        progress = min(1.0, max(shares.values()))
        self._ledger.phase = "explore" if progress < self._ledger.search.schedule.explore_fraction else "exploit"
        ids = range(self._next_id, self._next_id + math.ceil(room / len(self._islands)))
        for _ in range(len(self._islands)):
            self._islands.rotate(-1)
            if plans := await self._islands[-1](ids, progress, quiet, self._world):
                self._journal.add_plans(plans)
                self._next_id += len(plans)
                return plans
        self._idle_at = state
        return []


class Recorded:
    """Every reply goes into the journal, and one that is there already is not paid for again."""

    def __init__(self, source: LanguageModel, ledger: Ledger) -> None:
        self._source, self._ledger, self._journal = source, ledger, ledger.journal

    async def complete(self, prompt: Prompt) -> Reply:
        key = f"{prompt.candidate}:{prompt.digest}"
        if recorded := self._journal.recorded_reply(key):
            return _reply(recorded)
        fields = dataclasses.asdict(await self._source.complete(prompt))
        if recorded := self._journal.recorded_reply(key):  # the same prompt was under way twice
            return _reply(recorded)
        text = fields.pop("text").encode(errors="replace").decode()  # JSON can carry half a character
        asked = {name: getattr(prompt, name) for name in ("candidate", "purpose", "temperature", "messages")}
        exchange = Exchange(reply=text, **asked, **fields)
        self._journal.add_exchange(key, exchange)
        self._ledger.spend(exchange)
        return _reply(exchange)


def _reply(exchange: Exchange) -> Reply:
    names = (field.name for field in dataclasses.fields(Reply) if field.name != "text")
    return Reply(exchange.reply, **{name: getattr(exchange, name) for name in names})


class Judging:
    """The cascade on a pool. A group is held only while it judges, so a GPU waits for no compiler or simulator."""

    def __init__(self, job: Job, pool: Pool, in_flight: int = 1) -> None:
        self.job, self.pool, self.pace = job, pool, Pace(pool, in_flight)
        # By topology: the score to beat, and those of would-be champions that the simulator is looking at.
        self._best: dict[str, float] = defaultdict(lambda: 1.0)
        self._claims: dict[str, list[float]] = defaultdict(list)
        self.in_rounds = False  # then only a round's fastest kernel gets the full check, when the round is over
        self.starting = False  # the same goes for starting points beside the simulator, which need not hold up a search
        self.unscreened: set[str] = set()  # the structures of starting points, which are seldom wrong at any setting
        self._fastest: dict[str, float] = defaultdict(float)  # of this round, by topology
        self._load: Counter[tuple[object, ...]] = Counter()  # by kind of group
        self._unjudged_in_a_row = 0

    async def judge(self, source: str, depth: Depth = "quick", on: Hardware | None = None) -> Verdict:
        """Raises SetupError once the machine has failed several kernels in a row."""
        verdict = await self.try_to_judge(source, depth, on)
        self._unjudged_in_a_row = self._unjudged_in_a_row + 1 if verdict.retry else 0
        if self._unjudged_in_a_row >= ATTEMPTS:
            raise SetupError(f"{ATTEMPTS} kernels in a row could not be judged. The last time: {verdict.message}")
        return verdict

    async def try_to_judge(self, source: str, depth: Depth = "quick", on: Hardware | None = None) -> Verdict:
        """A fault that outlasts its retries is an `error` verdict."""
        try:
            return await retrying()(self._on_least_loaded, source, depth, on)
        except Fault as fault:
            return fault.verdict.model_copy(update={"source_hash": source_hash(source)})

    async def _on_least_loaded(self, source: str, depth: Depth, on: Hardware | None) -> Verdict:
        at_work = await self.pool.hardware(on)
        kinds = list(map(kind_of, at_work))
        hardware = min(at_work, key=lambda one: self._load[kind_of(one)] / kinds.count(kind_of(one)))
        self._load[kind_of(hardware)] += 1
        try:
            return await self._cascade(source, depth, hardware)
        finally:
            self._load[kind_of(hardware)] -= 1

    async def _cascade(self, source: str, depth: Depth, hardware: Hardware) -> Verdict:
        screened, tuning = structure(source) not in self.unscreened, depth != "final"
        async with self.pool.builder() as call:
            with self.pace.build.timing():
                built = await call(cascade.build, hardware, source, screened, tuning)
        if isinstance(built, Verdict):
            self.pace.evaluate.add(0)
            return _sound(built)

        verdict = await self._evaluate(built, depth, hardware)
        if cascade.needs_confirming(self.job, verdict):
            claims = self._claims[verdict.topology]
            claims.append(claim := (verdict.score or 0) * LEAD)
            try:
                async with self.pool.builder() as call:
                    verdict = _sound(await call(cascade.confirm, hardware, source, verdict))
            finally:
                claims.remove(claim)
        self.crown(verdict)
        return verdict

    async def _evaluate(self, built: Build, depth: Depth, hardware: Hardware) -> Verdict:
        """A would-be champion goes on to the full check, unless that is put off."""
        topology = hardware.topology
        put_off = self.in_rounds or (self.starting and backends.of(self.job).wants_simulator)
        async with self.pool.group(hardware) as call:
            fastest = max(self._best[topology], self._fastest[topology] if depth == "quick" else 0)
            step, to_beat = (cascade.evaluate_at, fastest) if put_off else (cascade.evaluate, self._to_beat(topology))
            with self.pace.evaluate.timing():
                verdict = _sound(await call(step, built, depth, to_beat))
        if put_off:
            self._fastest[topology] = max(fastest, verdict.score or 0) if depth == "quick" else 0
        return verdict

    def would_lead(self, verdict: Verdict) -> bool:
        return (verdict.score or 0) > self._to_beat(verdict.topology)

    def _to_beat(self, topology: str) -> float:
        """A claim spares slower kernels the full check, unless a race or its traffic undoes it."""
        return max([self._best[topology], *self._claims[topology]])

    def crown(self, verdict: Verdict) -> None:
        if verdict.depth != "quick" and verdict.score:
            self._best[verdict.topology] = max(self._best[verdict.topology], verdict.score * LEAD)


def _sound(verdict: Verdict) -> Verdict:
    if verdict.retry:
        raise Fault(verdict.message, verdict)
    return verdict
