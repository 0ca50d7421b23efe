"""What an island asks of the LLM next: which parent, which mutation, which model, and in which direction."""

import itertools
from collections.abc import Collection
from random import Random

from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.plan import Plan
from cuco_ray.model.served import Served
from cuco_ray.model.settings.search import ExplorePhase, Phase, SearchSettings
from cuco_ray.search import design_space
from cuco_ray.search.slow_path.bandit import Bandit
from cuco_ray.search.slow_path.experience import Experience
from cuco_ray.search.slow_path.operators import OPERATORS
from cuco_ray.search.slow_path.operators.repair import REPAIR
from cuco_ray.search.slow_path.operators.rewrite import REWRITE
from cuco_ray.search.slow_path.population import Cell, Member, Population, draw
from cuco_ray.search.slow_path.prompts import Brief, Prompter, editable
from cuco_ray.search.slow_path.returns import Returns

_REPAIRS_WAITING = 4  # older failures are dropped
_REPAIRS_IN_FLIGHT = 2
_OVERLAP = {"after": 1, "pipelined": 2, "fused": 4}  # how often each placement is suggested


class Breeder:
    def __init__(
        self,
        island: int,
        job: Job,
        hardware: Hardware,
        settings: SearchSettings,
        served: Served,
        population: Population,
    ) -> None:
        self._island, self._settings, self._served, self._population = island, settings, served, population
        self._prompter = Prompter(job, hardware, served)
        self._bandit = Bandit(served.models)
        self._experience, self._returns = Experience(), Returns()
        self._broken: dict[int, tuple[Member, int]] = {}  # by id, with the repairs that led to it
        self._best = 0.0
        self._standalone = job.workload.standalone
        choices = design_space.choices(hardware)
        self._backends = tuple(map(str, choices["backend"])) or ("lsa",)
        names = ("backend", "issuer", "placement", "sync_scope")
        cells = itertools.product(*(map(str, choices[name]) for name in names))
        self._cells: list[Cell] = [(b, i, p, s) for b, i, p, s in cells] if not self._standalone else []
        if hardware.lsa_team_size >= hardware.ranks:  # a NIC is no match for loads and stores
            self._cells = [cell for cell in self._cells if cell[0] == "lsa"]

    def learn(self, member: Member, *, again: bool) -> None:
        """`again`: a deeper verdict on a candidate that was told before."""
        candidate, verdict = member.candidate, member.verdict
        repairs = 0
        if candidate.operator == REPAIR.name:
            _, before = self._broken.pop(candidate.parent or 0, (None, self._settings.repairs))
            repairs = before + 1
        # To the simulator, a misspelt name looks like CUDA that it lacks. Either way the model can mend it.
        judged = verdict.status != "error" or verdict.cause == "unsupported"
        if candidate.origin == "llm" and not again and (judged or verdict.stage == "propose"):
            self._bandit.reward(candidate.model, self._reward(member))  # a refused prompt counts against its model
            self._returns.add(candidate.operator, max(0, member.score / (self._best or 1) - 1), candidate.tokens)
        if not judged or (again and verdict.ok):
            return
        if again:
            self._experience.forget(member.id)
        self._experience.learn(member)
        self._best = max(self._best, member.score)

        failed_here = candidate.origin == "llm" and candidate.island == self._island and not verdict.ok
        if failed_here and verdict.stage != "propose" and repairs < self._settings.repairs:
            self._broken[member.id] = member, repairs
            if len(self._broken) > _REPAIRS_WAITING:
                del self._broken[next(iter(self._broken))]

    def plan(self, candidate_id: int, phase: Phase, rng: Random, in_flight: Collection[Plan]) -> Plan | None:
        parents = self._population.distinct()
        if not parents:
            return None
        if self._settings.strategy == "best-of-n":
            start = next((member for member in parents if member.candidate.island is None), parents[0])
            brief, phase = Brief(REWRITE, start, focus=candidate_id), self._settings.schedule.explore
        else:
            brief = self._repair(in_flight) or self._mutation(candidate_id, parents, phase, rng, in_flight)
        due = 0 < self._settings.lessons_interval <= self._experience.since_lessons and brief.experience is not None
        return Plan(
            id=candidate_id,
            island=self._island,
            parent=brief.parent.id,
            mate=brief.mate.id if brief.mate else None,
            operator=brief.operator.name,
            source=editable(brief.parent.candidate.source, standalone=self._standalone),
            standalone=self._standalone,
            model=self._bandit.choose(plan.model for plan in in_flight),
            temperature=rng.choice(phase.temperatures),
            system=self._prompter.system,
            task=self._prompter.task(brief),
            structured=self._served.structured,
            backends=self._backends,
            wants_lessons=due and not any(plan.wants_lessons for plan in in_flight),
        )

    def _repair(self, in_flight: Collection[Plan]) -> Brief | None:
        busy = {plan.parent for plan in in_flight if plan.operator == REPAIR.name}
        waiting = [member for member, _ in self._broken.values() if member.id not in busy]
        return Brief(REPAIR, waiting[-1]) if waiting and len(busy) < _REPAIRS_IN_FLIGHT else None

    def _mutation(
        self, candidate_id: int, parents: list[Member], phase: Phase, rng: Random, in_flight: Collection[Plan]
    ) -> Brief:
        def select(members: list[Member]) -> Member:
            return members.pop(draw([member.score for member in members], phase.selection, rng))

        others = list(parents)
        parent = select(others)
        possible = (one for one in OPERATORS.values() if others or not one.mates)
        weights = {one: one.weight_in(phase) * self._returns.factor(one.name) for one in possible}
        operator = rng.choices(list(weights), list(weights.values()))[0] if any(weights.values()) else REWRITE
        mate = select(others) if operator.mates else None

        # The fastest other kernel inspires first, then the best of other directives.
        elites = [member for member in self._population.archive().values() if any(member is o for o in others[1:])]
        shown = max(0, self._settings.inspirations - bool(mate))
        inspirations = [*others[:1], *rng.sample(elites, len(elites))][:shown]
        steer = self._untried(rng) if operator.steered and rng.random() < phase.novelty else None
        # Exploiting aims at the first diagnosis. Prompts that are out at once take the others, or an angle.
        experience, measured = self._experience, self._settings.diagnoses
        profile = experience.profile_of(parent) if measured else None
        busy = sum(plan.parent == parent.id for plan in in_flight)
        if self._served.batch:  # islands write a round together, often on one parent. Its own island goes first
            islands = self._settings.islands
            busy = busy * islands + (self._island - (parent.candidate.island or 0)) % islands
        aims = profile.diagnoses if profile and not (steer or mate) else ()
        aim = aims[busy] if busy < len(aims) and not isinstance(phase, ExplorePhase) else None
        return Brief(
            operator, parent, candidate_id, mate, tuple(inspirations), steer, experience, measured, aim, profile
        )

    def _untried(self, rng: Random) -> Cell | None:
        cells = [cell for cell in self._cells if cell not in self._experience.directives]
        if (leaders := self._experience.best_directives) and leaders[0][1] > 1 and leaders[0][0][2] != "after":
            cells = [cell for cell in cells if cell[2] != "after"]  # overlap has paid, and these have none
        return rng.choices(cells, [_OVERLAP[placement] for _, _, placement, _ in cells])[0] if cells else None

    def _reward(self, member: Member) -> float:
        """Half for coming close to the best so far, half for beating it."""
        if member.score > self._best:
            return 1.0
        return (member.score / self._best) ** 2 / 2 if self._best else float(member.verdict.ok) / 2
