"""Island actors. All that an island knows it has heard from the journal, so a lost one is simply told again."""

from collections.abc import Iterable
from typing import Any

import ray

from cuco_ray.actors.placement import Options, outcome
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.plan import Plan
from cuco_ray.model.verdict import Verdict
from cuco_ray.run.faults import Fault, insist
from cuco_ray.run.pool import Say, World
from cuco_ray.search.slow_path import Island
from cuco_ray.store.journal import Journal

_NEWS_AT_ONCE = 256

Rows = list[tuple[str, str]]


class IslandActor:
    def settle(self, index: int, world: World) -> None:
        """Not the constructor, so that the process can start before the hardware is known."""
        self._island = Island(index, *world)

    def tell(self, news: Rows, expected: Iterable[Plan] = ()) -> None:
        for candidate, verdict in news:
            self._island.tell(Candidate.model_validate_json(candidate), Verdict.model_validate_json(verdict))
        for plan in expected:
            self._island.expect(plan)

    def ask(self, news: Rows, ids: range, progress: float, quiet: bool) -> list[Plan]:
        """Plans for as many of the first ids as the island has."""
        self.tell(news)
        plans: list[Plan] = []
        while len(plans) < len(ids) and (plan := self._island.ask(ids[len(plans)], progress, quiet=quiet)):
            plans.append(plan)
        return plans


island_actor = ray.remote(IslandActor)


class RemoteIsland:
    def __init__(self, index: int, seat: Options, journal: Journal, say: Say) -> None:
        self.index = index
        self._seat, self._journal, self._say = seat, journal, say
        self._launch()

    def _launch(self) -> None:
        self._actor: Any = island_actor.options(**self._seat).remote()
        self._heard: int | None = None  # its position in the journal; None until it has settled

    async def ask(self, ids: range, progress: float, quiet: bool, world: World) -> list[Plan]:
        return await insist(f"Island {self.index}", self._ask, ids, progress, quiet, world)

    async def _ask(self, ids: range, progress: float, quiet: bool, world: World) -> list[Plan]:
        try:
            if self._heard is None:
                await outcome(self._actor.settle.remote(self.index, world))
                self._heard = 0
                news = await self._catch_up()
                mine = [plan for plan in self._journal.plans(pending=True) if plan.island == self.index]
                await outcome(self._actor.tell.remote(news, mine))
            return await outcome(self._actor.ask.remote(await self._catch_up(), ids, progress, quiet))
        except Fault as fault:
            self._say(f"Rebuilding island {self.index} from the journal: {fault}")
            self.close()
            self._launch()
            raise

    async def _catch_up(self) -> Rows:
        """Tell the island all but the latest news, and return those."""
        while True:
            news = self._journal.news(self._heard or 0, _NEWS_AT_ONCE)
            self._heard = news.last
            if len(news.rows) < _NEWS_AT_ONCE:
                return news.rows
            await outcome(self._actor.tell.remote(news.rows))

    def close(self) -> None:
        ray.kill(self._actor)
