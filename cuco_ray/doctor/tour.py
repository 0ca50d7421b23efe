"""Takes the probes round Ray's nodes, within one time limit."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence

from cuco_ray.actors import connection, nodes, pool
from cuco_ray.backends.cuda import devices
from cuco_ray.config import Config
from cuco_ray.doctor import cures, machine, paths, places
from cuco_ray.doctor.check import Check, Tell
from cuco_ray.doctor.paths import Probe
from cuco_ray.doctor.places import Place, Site
from cuco_ray.doctor.trial import Trial
from cuco_ray.errors import CucoError
from cuco_ray.model import legality
from cuco_ray.model.hardware import Hardware
from cuco_ray.run.faults import Fault, together
from cuco_ray.run.layout import Layout
from cuco_ray.run.thread import LoopThread

SURVEY_SECONDS = 45
_WAIT_SECONDS = 20  # for GPUs that are in use
_ON_ONE_NODE = (paths.LSA, paths.MULTIMEM, paths.CUBLAS, paths.TILE_LOOP, paths.GIN, paths.FULL_CHECK)
_ACROSS_NODES = (paths.LSA, paths.GIN, paths.HYBRID, paths.MULTIMEM, paths.CUBLAS, paths.FULL_CHECK)


class Tour:
    def __init__(self, config: Config, address: str | None, tell: Tell, deadline: float) -> None:
        """`deadline` is on the clock of time.monotonic."""
        self._config, self._address, self._tell, self._deadline = config, address, tell, deadline
        self._on_cluster = connection.lone_machine_gpus(address) is None
        self._untried: list[str] = []
        self.hardware: list[Hardware] = []

    def take(self, *, full: bool) -> None:
        with contextlib.closing(LoopThread()) as self._loop:
            try:
                with connection.connect(self._address, cpus=connection.local_cpus() + 1):
                    self._everywhere() if full else self._on_one_group()
            except CucoError as error:
                self._tell(Check(name="placement", status="failed", detail=str(error)))
        if self._untried:
            detail = f"Time ran out before these: {', '.join(self._untried)}."
            cure = "Cure what has failed, end other jobs on the GPUs, and try again. What was compiled is kept."
            self._tell(Check(name="time limit", status="failed", detail=detail, cure=cure))

    def _on_one_group(self) -> None:
        """As the config lays it out."""
        count = self._config.cluster.nodes_per_group
        job = paths.probe_job(
            self._config, "cuda", max(2, count * (self._config.cluster.gpus_per_node or 1)), nodes=count
        )
        layout = Layout.of(job, self._config, connection.lone_machine_gpus(self._address))
        trial = Trial(job, (paths.HOST_NCCL, paths.LSA, paths.GIN), self._tell, nodes=count)
        self._run([(trial, dataclasses.replace(layout, groups=1, llm=None), "")], self._config)
        self.hardware += filter(None, [trial.hardware])

    def _everywhere(self) -> None:
        sites = self._loop.run(self._survey())
        own = {node: places.alone(site) for node, site in places.stand_ins(sites).items()}
        started = self._round([(place, _ON_ONE_NODE) for place in dict.fromkeys(own.values())])
        sound = [site for site in sites if own[site.id] in started]
        across = self._round([(place, _ACROSS_NODES) for place in places.together(sound)])
        self.hardware += [*started.values(), *across.values()]

        # A job has its graphs and its teams for life, so these need groups of their own.
        for groups in (started, across):
            self._round([(place, ()) for place in groups], graph=True)
        splittable = [place for place, found in started.items() if _has_two_teams_in_it(found)]
        self._round([(place, (paths.HYBRID,)) for place in splittable if not across], teams=True)

    async def _survey(self) -> list[Site]:
        """The nodes that can judge: those with GPUs, or all if none has any."""
        sites = [Site(*node) for node in nodes.working().items()]
        on_gpus = any(site.gpus for site in sites)
        if self._on_cluster:
            surveys = await together(*(self._survey_one(site, on_gpus) for site in sites))
            sound = {site.id: survey for site, survey in zip(sites, surveys, strict=True) if survey}
            self._tell(machine.alike({node[:8]: survey.versions for node, survey in sound.items()}))
            found = {node: survey.gpus for node, survey in sound.items()}
        else:  # it has been looked at
            found = {site.id: devices.visible_gpus() for site in sites}
        return [site.having(found[site.id]) for site in sites if site.id in found and (site.gpus or not on_gpus)]

    async def _survey_one(self, site: Site, on_gpus: bool) -> machine.Survey | None:
        """None for a node that lacks something."""
        tell = functools.partial(self._tell_of, f"node {site.id[:8]}")
        work = nodes.call_on(site.id, machine.survey, self._config.sandbox, on_gpus, site.gpus)
        try:
            survey: machine.Survey = await asyncio.wait_for(work, SURVEY_SECONDS)
        except (Fault, CucoError, TimeoutError) as error:
            detail = str(error) or f"No answer within {SURVEY_SECONDS:g} s."
            cure = cures.for_message(detail, "See `ray status`, and that node's raylet.out.")
            tell(Check(name="Ray", status="failed", detail=detail, cure=cure))
            return None
        fine = [f"{check.name}: {check.detail}" for check in survey.checks if check.status == "ok"]
        tell(Check(name="installed", status="ok", detail="\n".join(fine)))
        for check in survey.checks:
            if check.status != "ok":
                tell(check)
        return None if any(check.status == "failed" for check in survey.checks) else survey

    def _round(
        self, work: Sequence[tuple[Place, Sequence[Probe]]], *, graph: bool = False, teams: bool = False
    ) -> dict[Place, Hardware]:
        """The places share no node, and are tried at once. Returns those whose ranks started."""
        first, trials = paths.GRAPH if graph else paths.TEAMS if teams else paths.HOST_NCCL, []
        for place, probes in work:
            count, where = len(place.nodes), str(place) * self._on_cluster
            team = place.ranks // 2 * teams
            job = paths.probe_job(self._config, place.backend, place.ranks, nodes=count, graph=graph, team=team)
            tell = functools.partial(self._tell_of, where)
            trial = Trial(job, (first, *probes), tell, nodes=count, thorough=not (graph or teams), remembers=True)
            trials.append((trial, place.layout, where))
        wait = min(self._config.cluster.wait_seconds, _WAIT_SECONDS)
        cluster = self._config.cluster.model_copy(update={"wait_seconds": wait})
        self._run(trials, self._config.model_copy(update={"cluster": cluster}))
        return {place: trial.hardware for (place, _), (trial, *_) in zip(work, trials, strict=True) if trial.hardware}

    def _run(self, trials: Sequence[tuple[Trial, Layout, str]], config: Config) -> None:
        if (left := self._deadline - time.monotonic()) > 0:
            with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
                pools = [
                    stack.enter_context(pool.place(trial.job, config, at, self._address)) for trial, at, _ in trials
                ]
                runs = (trial.run(one) for (trial, *_), one in zip(trials, pools, strict=True))
                self._loop.run(asyncio.wait_for(together(*runs), left))
        self._untried += [
            f"{name} ({where})" if where else name for trial, _, where in trials for name in trial.untried
        ]

    def _tell_of(self, where: str, check: Check) -> None:
        self._tell(check.model_copy(update={"where": where}))


def _has_two_teams_in_it(hardware: Hardware) -> bool:
    return hardware.ranks >= 4 and hardware.ranks % 2 == 0 and "hybrid" not in legality.not_offered(hardware)
