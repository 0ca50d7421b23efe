"""The starting points of a search: the baseline, what the fast path makes of it, and seeds."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Sequence

from cuco_ray.backends import cascade
from cuco_ray.errors import SetupError
from cuco_ray.model.candidate import Candidate, Origin, source_hash
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.served import Served
from cuco_ray.model.settings.search import SearchSettings
from cuco_ray.model.source import read_directive
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.faults import Fault, cancel, together
from cuco_ray.run.ledger import Ledger
from cuco_ray.run.loop import Judging
from cuco_ray.search import design_space
from cuco_ray.search.fast_path import fast_path, fusing
from cuco_ray.search.fast_path.fusion import Design, Plan
from cuco_ray.search.fast_path.lowering import attempts
from cuco_ray.search.fast_path.members import Unlowerable
from cuco_ray.search.protocols import LanguageModel, ReplyPending
from cuco_ray.search.slow_path import fingerprint
from cuco_ray.search.slow_path.fingerprint import structure


def starting_point(number: int, source: str, origin: Origin, operator: str = "") -> Candidate:
    directive = None
    with contextlib.suppress(ValueError):  # the contract check explains it
        directive = read_directive(source)
    parent = 0 if origin == "fast-path" else None
    return Candidate(id=number, parent=parent, origin=origin, operator=operator, directive=directive, source=source)


def by_rules(job: Job, search: SearchSettings, designs: Sequence[Design]) -> list[str]:
    """The kernels that the fast path will probably write first, given its fused designs for LSA."""
    if not search.fast_path or job.workload.standalone:
        return []
    sources = [design.source for design in designs]
    with contextlib.suppress(Unlowerable):
        sources += attempts(job, "lsa")[0]
    return sources


def add_baseline(ledger: Ledger, job: Job, hardware: Hardware) -> None:
    source = job.workload.baseline
    verdict = Verdict(
        status="ok",
        stage="time",
        depth="full",
        message="The baseline: the others are timed against it, so its speed-up is 1 by definition.",
        source_hash=source_hash(source),
        speedup=1.0,
        ci=(1.0, 1.0),
        topology=hardware.topology,
    )
    if ledger.journal.trial(0) is None:
        ledger.add(starting_point(0, source, "baseline"), verdict, fingerprint(source))


class StartingPoints:
    """A source that the journal has is not judged again, so a run that stopped half-way loses nothing."""

    def __init__(self, ledger: Ledger, judging: Judging) -> None:
        self._job, self._ledger, self._judging = judging.job, ledger, judging
        self._seeds = (self._job.workload.seeds if ledger.search.shipped_seeds else {}) | (
            ledger.journal.fact("seeds") or {}
        )
        self._plans: dict[CommBackend, asyncio.Task[Plan]] = {}
        self._under_way: dict[str, asyncio.Lock] = {}

    async def precompile(self) -> None:
        """Compile what will probably be judged first, while the evaluators start."""
        arch = await asyncio.shield(self._judging.pool.arch)
        sources = [*await self._by_rules(), *self._seeds.values()]
        await together(*(self._precompile(arch, source) for source in sources))

    async def _by_rules(self) -> list[str]:
        return by_rules(self._job, self._ledger.search, await self._designs("lsa"))

    async def _precompile(self, arch: str, source: str) -> None:
        with contextlib.suppress(Fault, SetupError):
            async with self._judging.pool.builder() as call:
                await call(cascade.precompile, arch, source)

    async def judge_all(self, hardware: Hardware, llm: LanguageModel | None, served: Served | None) -> None:
        """Raises ReplyPending, once all else is judged, if the fast path waits for a reply folder."""
        add_baseline(self._ledger, self._job, hardware)
        seeds = asyncio.ensure_future(
            together(*(self._judge(source, "seed", name) for name, source in self._seeds.items()))
        )
        try:
            if self._ledger.search.fast_path:
                await self._fast_path(hardware, llm, served)
        except ReplyPending:
            await seeds
            raise
        else:
            await seeds
            self._ledger.journal.add_facts(started=True)
        finally:
            await cancel([seeds])

    async def _fast_path(self, hardware: Hardware, llm: LanguageModel | None, served: Served | None) -> None:
        self._judging.unscreened.update(map(structure, await self._by_rules()))
        backends = design_space.backends(hardware)
        fused = set(itertools.compress(backends, await together(*map(self._fuse, backends))))
        judge = functools.partial(self._judge, origin="fast-path")
        for lowering in await fast_path(self._job, hardware, judge, None if fused else llm, served):
            if not lowering.ok and lowering.backend not in fused:
                self._ledger.say(f"The fast path has no {lowering.backend} kernel: {lowering.message}")

    async def _fuse(self, backend: CommBackend) -> bool:
        """Each design is a starting point. Returns whether the judge accepts any."""
        designs = await self._designs(backend)
        judges = [functools.partial(self._judge, origin="fast-path", operator=", ".join(d.rules)) for d in designs]
        made = await together(*map(fusing.judged, designs, [backend] * len(designs), judges))
        return any(lowering.ok for lowering in made)

    async def _designs(self, backend: CommBackend) -> Sequence[Design]:
        if not (self._ledger.search.fast_path and self._ledger.search.fusion):
            return ()
        if backend not in self._plans:
            self._plans[backend] = asyncio.create_task(asyncio.to_thread(fusing.planned, self._job, backend))
        return (await asyncio.shield(self._plans[backend])).designs

    async def _judge(self, source: str, origin: Origin, operator: str = "") -> Verdict:
        journal, code = self._ledger.journal, fingerprint(source)
        async with self._under_way.setdefault(code, asyncio.Lock()):
            if (known := journal.find(code)) is not None and (trial := journal.trial(known)):
                return trial.verdict
            verdict = await self._judging.judge(source)
            if verdict.ok:
                self._judging.unscreened.add(structure(source))
            self._ledger.add(starting_point(journal.next_id(), source, origin, operator), verdict, code)
            return verdict
