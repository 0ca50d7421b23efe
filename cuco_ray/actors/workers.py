"""What runs in Ray's workers to judge a kernel: the actors that own GPUs."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from cuco_ray import backends
from cuco_ray.actors.connection import return_home
from cuco_ray.backends.interface import Build, Evaluator
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job


def _open_node(job: Job) -> Any:
    from cuco_ray.backends.cuda.node import Node

    # NCCL tells nodes apart by host name, which several Ray nodes may share.
    os.environ["NCCL_HOSTID"] = ray.get_runtime_context().get_node_id()
    return Node(job)


class HostActor:
    """Owns a further node's GPUs, for the evaluator of a group that spans nodes."""

    def __init__(self, job: Job) -> None:
        return_home()
        self._host = _open_node(job) if backends.of(job).uses_gpus else None

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._host, method)(*arguments, **keywords)


class RemoteNode:
    """Has the methods of `backends.cuda.node.Node`, and runs them in a HostActor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        from cuco_ray.backends.cuda.trouble import Trouble

        try:
            return ray.get(self._actor.call.remote(method, *arguments, **keywords))
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise Trouble.machine(f"A node of the evaluator group is gone: {error}") from None


class EvaluatorActor:
    """Owns the GPUs of a group's first node, and judges for the whole group."""

    def __init__(self, job: Job, others: Sequence[Any]) -> None:
        return_home()
        self._job, self._others = job, others

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def open(self, open_evaluator: Callable[[Job, Any], Evaluator]) -> str:
        """Returns the architecture to build for."""
        spans_nodes = self._others and backends.of(self._job).uses_gpus
        hosts = [_open_node(self._job), *map(RemoteNode, self._others)] if spans_nodes else None
        self._evaluator = open_evaluator(self._job, hosts)
        return self._evaluator.arch()

    def prepare(self) -> None:
        self._evaluator.prepare()

    def start(self, baseline: Build) -> Hardware:
        return self._evaluator.start(baseline)

    def call(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return step(self._evaluator, *arguments)

    def close(self) -> None:
        self._evaluator.close()


evaluator_actor = ray.remote(EvaluatorActor)
host_actor = ray.remote(HostActor)
