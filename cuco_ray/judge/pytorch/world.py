"""A process group whose ranks are threads that take turns. It needs no GPU, and opens no socket."""

import collections
import contextlib
import copy
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.cuda import set_device  # the real one: `cuda_imitated` hides it from the step
from torch.distributed import c10d_logger
from torch.distributed import distributed_c10d as c10d

from cuco_ray.judge.pytorch.calls import Call, check_agreement, outcome
from cuco_ray.judge.pytorch.faults import Unrunnable
from cuco_ray.judge.pytorch.group import Group, Work, here
from cuco_ray.judge.pytorch.nested import leaves

Result = TypeVar("Result")

_LAUNCHERS = {"RANK": "rank", "LOCAL_RANK": "rank", "WORLD_SIZE": "ranks", "LOCAL_WORLD_SIZE": "ranks"}


class _Abandoned(BaseException):
    """Another rank has failed."""


class Rank:
    """Carries out one rank's calls on real tensors."""

    def __init__(self, world: "World", rank: int) -> None:
        self.world, self.rank, self.ranks = world, rank, world.ranks
        self._meetings = 0
        self._received: collections.Counter[int] = collections.Counter()
        self._pending: list[Work] = []
        self.is_starting = False

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """While it imports the user's file, which it may do alone."""
        self.is_starting = True
        try:
            yield
        finally:
            self.is_starting = False

    def call(self, call: Call) -> Work:
        call = dataclasses.replace(call, inputs=[self.snapshot(tensor) for tensor in call.inputs])
        if call.op == "send":
            self.world.messages[self.rank, call.peer].append(call)
        elif call.op == "recv":
            turn = self._received[call.peer]
            self._received[call.peer] += 1
            self._pending.append(Work(lambda: self._receive(call, turn)))
            return self._pending[-1]
        else:
            calls = self.meet(call)
            check_agreement(calls, self.rank)
            self.deliver(call, calls)
        return Work()

    def meet(self, call: Call) -> list[Call]:
        """The calls of all ranks, once they have made them."""
        calls = self.world.meetings[self._meetings]
        self._meetings += 1
        calls[self.rank] = call
        self.world.wait(lambda: len(calls) == self.ranks, f"for the other ranks' {call.op}")
        return [calls[rank] for rank in range(self.ranks)]

    def _receive(self, call: Call, turn: int) -> None:
        messages = self.world.messages[call.peer, self.rank]
        self.world.wait(lambda: len(messages) > turn, f"for a send from rank {call.peer}")
        check_agreement([messages[turn], call], 1)
        self.deliver(call, [messages[turn]])

    def finish(self) -> None:
        for work in self._pending:
            work.wait()

    def check_awaited(self) -> None:
        if not all(work.is_done for work in self._pending):
            raise Unrunnable("never waits for a receive, so what it reads there is a race. Call wait() on each handle.")

    def snapshot(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def deliver(self, call: Call, calls: Sequence[Call]) -> None:
        """`calls` are those of all ranks, or for a receive the matching send."""
        for output, values in zip(call.outputs, outcome(call, calls, self.rank), strict=False):
            output.data.copy_(values.reshape(output.shape))


class World:
    def __init__(self, ranks: int) -> None:
        self.ranks, self.group = ranks, _group(ranks)
        self.meetings: dict[int, dict[int, Call]] = collections.defaultdict(dict)
        self.messages: dict[tuple[int, int], list[Call]] = collections.defaultdict(list)
        self._turn = threading.Condition()
        self._waiting: dict[int, Callable[[], bool]] = {}
        self._alive = 0
        self._failures: list[BaseException] = []

    def run(
        self, members: Sequence[Rank], body: Callable[[Any], Result], on_turn: Callable[[Rank], None]
    ) -> list[Result]:
        """Call body(member) for each, with torch.distributed as it would be there. Raises the first failure."""
        results: dict[int, Result] = {}
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def live(member: Rank) -> None:
            with self._turn, torch.autograd.set_multithreading_enabled(False), torch.enable_grad():
                here.member, here.state, here.on_turn = member, _state(self.group), on_turn
                try:
                    if gpu is not None:  # each thread has its own current one
                        set_device(gpu)
                    on_turn(member)
                    results[member.rank] = body(member)
                except BaseException as error:  # noqa: BLE001 - raised again below
                    self._failures.append(error)
                vars(here).clear()
                self._alive -= 1
                self._turn.notify_all()

        self._alive = len(members)
        threads = [threading.Thread(target=live, args=(member,), daemon=True) for member in members[1:]]
        with _installed():
            for thread in threads:
                thread.start()
            live(members[0])
            for thread in threads:
                thread.join()
        if self._failures:
            raise self._failures[0]
        return [results[member.rank] for member in members]

    def wait(self, ready: Callable[[], bool], what: str) -> None:
        rank = here.member.rank
        self._waiting[rank] = ready
        while not ready():
            if self._failures:
                raise _Abandoned
            if len(self._waiting) == self._alive and not any(other() for other in self._waiting.values()):
                raise RuntimeError(f"with {self.ranks} ranks, rank {rank} waits for ever {what}.")
            self._turn.notify_all()
            self._turn.wait()
            here.on_turn(here.member)
        del self._waiting[rank]


@cache
def _group(ranks: int) -> Group:
    group = Group(ranks)
    torch._C._distributed_c10d._register_process_group(group.group_name, group)  # functional collectives look it up
    return group


def _state(group: Group) -> dict[str, Any]:
    """What torch.distributed knows once `group` is its default."""
    return {
        "default_pg": group,
        "pg_map": {group: ("nccl", None)},
        "pg_names": {group: group.group_name},
        "pg_group_ranks": {group: {rank: rank for rank in range(group.size())}},
        "pg_backend_config": {group: "cuda:nccl"},
        "tags_to_pg": {"": [group]},
        "pg_to_tag": {group: ""},
        "pg_coalesce_state": {},
    }


class _ByThread:
    """Stands in for torch.distributed's state. The caller's own threads keep the real one."""

    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        state = getattr(here, "state", {})
        return state[name] if name in state else getattr(self._real, name)


def _new_group(ranks: Sequence[int] | None = None, *_: Any, **__: Any) -> dist.ProcessGroup:
    group = here.state["default_pg"]
    if ranks is not None and sorted(ranks) != list(range(group.size())):
        raise Unrunnable(
            f"makes a second group, of ranks {list(ranks)}, and a step has one. Write a step for each group, and give "
            "that group's size as --ranks."
        )
    return group


def _objects(own: Any) -> list[Any]:
    if any(isinstance(leaf, Tensor) for _, leaf in leaves(own)):
        raise Unrunnable("sends a tensor as a Python object. Use the collective for tensors.")
    return [copy.deepcopy(call.payload) for call in here.member.meet(Call("objects", payload=copy.deepcopy(own)))]


def _all_gather_object(object_list: list[Any], obj: Any, group: object = None) -> None:
    object_list[:] = _objects(obj)


def _broadcast_object_list(
    object_list: list[Any], src: int | None = None, *_: Any, group_src: int = 0, **__: Any
) -> None:
    object_list[:] = _objects(object_list)[group_src if src is None else src]


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    real, start_mesh = os._Environ.__getitem__, dist.DeviceMesh.__init__

    def variable(environment: Any, name: Any) -> Any:
        """Those that torchrun sets."""
        if name in _LAUNCHERS and hasattr(here, "member"):
            return str(getattr(here.member, _LAUNCHERS[name]))
        return real(environment, name)

    def own_mesh(mesh: Any, *args: Any, **kwargs: Any) -> None:
        """DTensor caches by mesh, and would give one rank another's coordinates."""
        start_mesh(mesh, *args, **kwargs)
        if hasattr(here, "member"):
            mesh._thread_id, mesh._hash = here.member.rank, None

    with (
        mock.patch.object(os._Environ, "__getitem__", variable),
        mock.patch.object(dist.DeviceMesh, "__init__", own_mesh),
        mock.patch.object(c10d, "_world", _ByThread(c10d._world)),
        mock.patch.object(c10d, "_new_group_with_tag", _new_group),
        mock.patch.object(c10d_logger, "_get_msg_dict", lambda *_, **__: {}),  # it would ask NCCL, and hide the error
        mock.patch.multiple(dist, all_gather_object=_all_gather_object, broadcast_object_list=_broadcast_object_list),
        # Functional collectives then give plain tensors, on which callers may still call wait().
        mock.patch.object(functional, "_maybe_wrap_tensor", lambda tensor: tensor),
        mock.patch.object(Tensor, "wait", lambda tensor: tensor, create=True),
    ):
        yield
