"""The ranks of one process group: they settle once how each kind of call is run, and set up what it needs."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import choice, trials
from .agreement import Agreement
from .backward import Backward
from .choice import Opinion, Way
from .engines import Engine, Link, Options, Runner, Weights
from .spec import Dims, Numbers, Spec, Tensors

_MOST_SPARE_ENGINES = 8  # for sizes that were not judged
_MOST_SHORTCUTS = 1 << 14
T = TypeVar("T")


class _SetUpError(Exception):
    """Raised on all ranks alike."""


@dataclass(frozen=True)
class Plan:
    statement: str
    counter: str  # kernel or fallback
    dims: Dims | None
    run: Runner | None  # None: Python runs it
    quick: tuple[Callable, Callable, Runner] | None = None  # for src/shortcut.h: what notes the call, and what runs it


class Team:
    def __init__(self, spec: Spec, group: Any, options: Options, say: Callable[[str, str], None]) -> None:
        self.spec, self.options, self.say = spec, options, say
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.agreement = Agreement(spec.name, group.get_group_store(), self.rank, self.ranks)
        self.backward = Backward(spec, self.agreement, options.timeout_seconds)
        self.shortcuts: dict[Hashable, Plan] = {}  # by whatever the caller can look up fastest
        self.describe: Callable[[Tensors], bytes | None] = lambda _: None  # the library's, once it is loaded
        self._plans: dict[tuple[str, int], Plan] = {}
        self._link: Link | None = None
        self._engines: dict[tuple[int, Weights | None], Engine] = {}  # by the place of their shape
        self._spares: list[tuple[bool, Engine]] = []  # with whether it is the winner's
        self._failures: dict[Hashable, str] = {}  # set-ups that are not tried again
        self._lenders: dict[Dims, Engine | None] = {}  # of buffers
        self._subgroup = None if group is dist.group.WORLD else weakref.ref(group)

    def plan(self, key: Hashable, tensors: Tensors, numbers: Numbers, weights: Weights | None) -> Plan:
        """Counts as a call. `key` becomes its shortcut."""
        spec, device = self.spec, tensors[0].device
        dims = spec.fit(tensors, numbers, self.rank, self.ranks)
        opinion = choice.on_tensors(spec, tensors, dims)
        if opinion is None:
            assert dims is not None
            opinion = choice.on_sizes(spec, dims, numbers, self.rank, self.ranks, self.options)
        statement = f"a call with {choice.signature(spec, tensors)}"
        if dims is not None:
            statement += f" ({spec.describe(dims)})"
        if weights:
            statement += f" and prepared weights number {weights.number}"
        if plan := self._plans.get((statement, opinion.way)):
            self.agreement.note(plan.statement)
        else:
            plan = self._settle(statement, opinion, dims, device, weights)
            # A collective on the CPU waits for the peers anyway, so there every call is a meeting.
            if device.type != "cuda":
                return plan
            self._plans[statement, opinion.way] = plan
        if plan.run and (own := plan.run.engine.link.device) != device:
            raise RuntimeError(f"{spec.name} runs on {own} in this process group, not on {device}.")
        if len(self.shortcuts) > _MOST_SHORTCUTS:  # a number that is new in every call
            self.shortcuts.clear()
        self.shortcuts[key] = plan
        return plan

    def buffer(self, place: int, dims: Dims, device: torch.device) -> torch.Tensor:
        kind, symmetric = self.spec.tensors[place], device.type == "cuda" and not self.spec.tensors[place].ordinary
        if symmetric and dims not in self._lenders:
            opinion = choice.on_sizes(self.spec, dims, None, self.rank, self.ranks, self.options)
            agreed = self._meet(f"a request for a buffer with {self.spec.describe(dims)}", opinion).way == Way.KERNEL
            self._lenders[dims] = self._attempt(lambda: self._judged_engine(dims, device, None))[0] if agreed else None
        if symmetric and (engine := self._lenders[dims]):
            return engine.lend(place, dims)
        return torch.empty(kind.shape(dims, self.ranks), dtype=kind.dtype, device=device)

    def baseline(self, dims: Dims, device: torch.device) -> Runner | None:
        """For comparisons."""
        if device.type != "cuda":
            return None
        self._meet(f"a request for the baseline with {self.spec.describe(dims)}", Opinion(Way.BASELINE))
        engine = self._attempt(lambda: self._spare(dims, device, winner=False))[0]
        return Runner(engine, dims, self.say) if engine else None

    def close(self) -> None:
        """Collective. A later call sets everything up again."""
        self._meet("a call of close()", Opinion(Way.PYTHON))
        for engine in [*(engine for _, engine in self._spares), *reversed(self._engines.values())]:
            engine.close()
        if self._link:
            self._link.close()
        self._link = None
        for table in (self.shortcuts, self._plans, self._engines, self._spares, self._failures, self._lenders):
            table.clear()

    def _meet(self, statement: str, own: Opinion) -> Opinion:
        opinions = [Opinion(*told) for told in self.agreement.meet(statement, own, self.options.timeout_seconds)]
        rank = max(range(self.ranks), key=lambda rank: opinions[rank].way)
        worst = opinions[rank]
        return own if own.way == worst.way else worst._replace(reason=f"on rank {rank}, {worst.reason}")

    def _settle(
        self, statement: str, own: Opinion, dims: Dims | None, device: torch.device, weights: Weights | None
    ) -> Plan:
        spec, opinion, engine = self.spec, self._meet(statement, own), None
        if dims is None and not spec.function:
            shapes = ", ".join(f"{k.name}: {list(k.shape(spec.shapes[0].largest, self.ranks))}" for k in spec.inputs)
            raise ValueError(f"{spec.name}.step takes shapes such as {shapes}, and got {statement}.")
        if dims is not None and opinion.way == Way.KERNEL:
            engine, reason = self._attempt(lambda: self._winner(dims, device, weights))
            if engine:
                statement, run = f"{statement} (kernel)", Runner(engine, dims, self.say)
                quick = partial(self.agreement.note, statement), run.direct or run, run
                return Plan(statement, "kernel", dims, run, quick)
            opinion = Opinion(Way.BASELINE, "set-up", reason)
        if dims is not None and opinion.way == Way.BASELINE and not spec.function:
            if torch.cuda.is_current_stream_capturing() and not spec.graph:
                raise RuntimeError(f"{spec.name}.step cannot be captured: {opinion.reason}.")
            engine, reason = self._attempt(lambda: self._spare(dims, device, winner=False))
            opinion = opinion if engine else Opinion(Way.PYTHON, "set-up", reason)
        if not (engine or spec.function or spec.has_reference):
            raise RuntimeError(f"{spec.name} cannot run, since {opinion.reason}. It has no reference to fall back on.")
        what = "baseline" if engine else "original function" if spec.function else "reference, which is slow"
        self.say(opinion.topic, f"falls back on the {what}: {opinion.reason}")
        runner = Runner(engine, dims, self.say) if engine and dims is not None else None
        return Plan(f"{statement} (fall-back)", "fallback", dims, runner)

    @staticmethod
    def _attempt(set_up: Callable[[], Engine]) -> tuple[Engine | None, str]:
        try:
            return set_up(), ""
        except _SetUpError as failure:
            return None, str(failure)

    def _together(self, what: Hashable, work: Callable[[], T]) -> T:
        """A step of the set-up. If it fails on one rank, it fails on all, now and later."""
        if what not in self._failures:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{self.spec.name} cannot set itself up in a CUDA graph. Call it once before that.")
            try:
                result, failure = work(), ""
            except (ImportError, RuntimeError, ValueError, TypeError) as error:
                failure = f"on rank {self.rank}, {error}"
            if not any(failures := self.agreement.exchange(failure, self.options.timeout_seconds)):
                return result
            self._failures[what] = failure or next(filter(None, failures))
        raise _SetUpError(self._failures[what])

    def _connected(self, device: torch.device) -> Link:
        if self._link is None:
            link = self._together("link", lambda: Link(self.spec, device))
            own = self._together("link", lambda: link.native.unique_id().hex() if self.rank == 0 else "")
            unique_id = bytes.fromhex(self.agreement.exchange(own, self.options.timeout_seconds)[0])
            self._together("link", lambda: link.connect(unique_id, self.rank, self.ranks))
            link.difference = max(self.agreement.exchange(link.difference, self.options.timeout_seconds))
            self._link, self.describe = link, link.native.describe
        return self._link

    def _winner(self, dims: Dims, device: torch.device, weights: Weights | None) -> Engine:
        if choice.widest_shape(self.spec, dims, self.ranks) < 0:  # with allow_unverified
            return self._spare(dims, device, winner=True)
        engine = self._judged_engine(dims, device, weights)
        if self.spec.prepares and not weights:
            self.say("prepare", f"prepares its weights in every step. Spare that with {self.spec.name}.prepare")
        return engine

    def _judged_engine(self, dims: Dims, device: torch.device, weights: Weights | None) -> Engine:
        link, place = self._connected(device), choice.widest_shape(self.spec, dims, self.ranks)
        if place < 0:
            raise _SetUpError(f"it was not verified with {self.spec.describe(dims)}")
        if link.difference and not self.options.allow_unverified:
            raise _SetUpError(f"it was not verified {link.difference}")
        if (place, weights) not in self._engines:
            largest = self.spec.shapes[place].largest
            share = self._judged_engine(dims, device, None) if weights else None
            engine = self._together(
                place, lambda: Engine.create(link, largest, self.options, winner=True, checked=place, share=share)
            )
            if self.spec.function and self._subgroup and not weights:
                self._together(place, partial(self._compare_with_function, engine, self._subgroup()))
            self._engines[place, weights] = engine
            if weights:
                weights.engines.append(engine)
                weights.prepare()
        return self._engines[place, weights]

    def _compare_with_function(self, engine: Engine, group: Any) -> None:
        """It was traced on all ranks. On some of them, a function that names global ranks means something else."""
        if found := trials.difference_from_function(self.spec, engine, group):
            raise RuntimeError(f"the kernel differs from the function in this process group: {found}")

    def _spare(self, dims: Dims, device: torch.device, *, winner: bool) -> Engine:
        link = self._connected(device)
        own = [engine for is_winner, engine in self._spares if is_winner == winner]
        if engine := next((engine for engine in own if engine.has_room(dims)), None):
            return engine
        # Sizes that have grown once may well grow again.
        grow = [2 if varies and own else 1 for varies in self.spec.varying]
        largest = tuple(size * factor for size, factor in zip(dims, grow, strict=True))
        engine = self._together((winner, dims), lambda: Engine.create(link, largest, self.options, winner=winner))
        engine.may_end = not winner
        self._drop_a_spare()
        self._spares.append((winner, engine))
        return engine

    def _drop_a_spare(self) -> None:
        held = [engine.captured or not engine.may_end for _, engine in self._spares]
        by_rank = self.agreement.exchange(held, self.options.timeout_seconds)
        free = [spare for spare, *holds in zip(self._spares, *by_rank, strict=True) if not any(holds)]
        if len(free) >= _MOST_SPARE_ENGINES:
            self._spares.remove(free[0])
            ending = free[0][1]
            self._plans = {
                key: plan for key, plan in self._plans.items() if not plan.run or plan.run.engine is not ending
            }
            self.shortcuts.clear()
            ending.close()
