"""Reserving a layout's bundles in placement groups, and waiting for what runs in them."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cuco_ray.actors.connection import Connection
from cuco_ray.errors import CucoError, SetupError
from cuco_ray.model.settings.cluster import ClusterSettings
from cuco_ray.run.faults import Fault, cancel
from cuco_ray.run.layout import Bundle, Layout
from cuco_ray.run.pool import Say
from cuco_ray.search.protocols import PromptRefused

_PLACING_SECONDS = 2  # what Ray may need even when the nodes are there

T = TypeVar("T")
Options = dict[str, Any]  # for `.options()` of a task or an actor

_ANYWHERE: Options = {"scheduling_strategy": "DEFAULT"}  # and not in a placement group of our caller


@dataclass(frozen=True)
class Seats:
    """Where each part of a run is to be started."""

    layout: Layout
    groups: list[list[Options]]  # for each group, for each of its nodes
    llm: Options | None
    island: Options
    builders: Callable[[], tuple[Options, int]]  # and how many at once; asked again when nodes may have come
    is_alive: Callable[[], bool] = lambda: True  # Ray itself


def seat(group: PlacementGroup, index: int, bundle: Bundle) -> Options:
    return {
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
        "num_cpus": bundle.get("CPU", 0),
        "num_gpus": bundle.get("GPU", 0),
        "resources": {kind: amount for kind, amount in bundle.items() if kind not in ("CPU", "GPU")},
    }


async def outcome(reference: Awaitable[T]) -> T:
    """The value of a remote call. Our own errors arrive as themselves, and all else as a Fault."""
    try:
        return await reference
    except RayTaskError as error:
        if isinstance(error.cause, CucoError | PromptRefused):
            raise error.cause from None
        logging.getLogger("cuco_ray").debug("%s", error)  # the remote traceback
        raise Fault(f"{type(error.cause).__name__}: {error.cause}") from None
    except RayError as error:
        why = str(error).strip().rpartition("\n")[2][-300:]  # Ray ends with the worker's own exception, if it had one
        raise Fault(f"its process or node was lost ({type(error).__name__}: {why})") from None


class Waiting:
    """Waits for actors in a placement group: visibly and up to a limit, for as long as the group lacks a bundle."""

    def __init__(self, seat: Options, needs: str, seconds: float, say: Say) -> None:
        self.lacking = False
        self._group = seat["scheduling_strategy"].placement_group
        self._needs, self._seconds, self._say = needs, seconds, say

    async def until(self, answer: Awaitable[T]) -> T:
        task, waited = asyncio.ensure_future(answer), 0
        try:
            while not (await asyncio.wait([task], timeout=1))[0]:
                self.lacking = ray.util.placement_group_table(self._group).get("state") != "CREATED"
                waited += self.lacking
                if self.lacking and waited > self._seconds + _PLACING_SECONDS:
                    raise SetupError(
                        f"The cluster did not provide {self._needs} within {self._seconds:g} s. "
                        "`ray status` shows what is in use; cluster.wait_seconds sets the limit."
                    )
                if self.lacking and waited % 30 == _PLACING_SECONDS:
                    self._say(
                        f"Waiting for {self._needs}, for at most {self._seconds - waited + _PLACING_SECONDS:g} s."
                    )
            return task.result()
        finally:
            self.lacking = False
            await cancel([task])


@contextlib.contextmanager
def reserve(layout: Layout, settings: ClusterSettings, ranks: int, private: Connection | None) -> Iterator[Seats]:
    """Returns at once: an actor waits for its own bundle. Raises SetupError if the cluster can never hold them all."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if private or not (_has_node_groups(nodes) if settings.autoscaling is None else settings.autoscaling):
        layout.check_fit([node["Resources"] for node in nodes])

    def builders() -> tuple[Options, int]:
        spare = int(ray.cluster_resources().get("CPU", 0)) - layout.cpus
        # A runner has a thread per rank, and a compiler on its core would show in the times.
        quiet = layout.groups * (ranks + 1) if "GPU" in layout.group[0] else 0
        return _ANYWHERE | {"num_cpus": int(spare >= 1)}, settings.builders or max(spare - quiet, min(spare, 2), 1)

    def is_alive() -> bool:
        return private is None or private.is_alive()

    def release(group: PlacementGroup) -> None:
        # A private Ray ends with its last user, and a signal to our process group may be ending it already.
        if private is None or (private.users > 1 and private.is_alive()):
            ray.util.remove_placement_group(group)

    with contextlib.ExitStack() as stack:

        def place(bundles: Sequence[Bundle], on: Sequence[str] = ()) -> list[Options]:
            strategy = "STRICT_SPREAD" if len(bundles) > 1 else "STRICT_PACK"
            selectors: Any = [{"ray.io/node-id": node} for node in on] or None
            group = ray.util.placement_group(list(bundles), strategy, bundle_label_selector=selectors)
            stack.callback(release, group)
            return [seat(group, index, bundle) for index, bundle in enumerate(bundles)]

        groups = [place(layout.group, layout.nodes) for _ in range(layout.groups)]
        llm = place([layout.llm])[0] if layout.llm else None
        yield Seats(layout, groups, llm, island=_ANYWHERE | {"num_cpus": 0}, builders=builders, is_alive=is_alive)


def _has_node_groups(nodes: Sequence[dict[str, Any]]) -> bool:
    """Ray does not say whether an autoscaler runs, but the cluster launcher and KubeRay mark the nodes they start."""
    return "RAY_NODE_TYPE_NAME" in os.environ or any("ray.io/node-group" in node.get("Labels", {}) for node in nodes)
