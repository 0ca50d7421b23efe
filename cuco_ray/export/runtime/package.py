"""What NAME's functions do."""

import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _any_requires_grad, _len_torch_dispatch_stack, is_autocast_enabled, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.distributed import distributed_c10d as c10d

from . import choice, fallback
from .engines import Options, Weights
from .operators import Operators, needs_gradient, with_gradient
from .spec import Numbers, Spec, Tensors
from .team import Plan, Team

_traits = operator.attrgetter("shape", "dtype", "device", "__class__")


class Package:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.options = spec, Options()
        self.counts = {"kernel": 0, "fallback": 0}
        self._teams: dict[int, Team] = {}  # by the process group's id, so that it can end
        self._constants = [place for place, kind in enumerate(spec.inputs) if kind.constant]
        self._weights: dict[tuple[int, ...], Weights] = {}  # by their addresses
        self._told: set[str] = set()
        self._operators = Operators(spec, self._run, self._gradients)
        self.eager_call: Callable = self.call  # the library's faster form of it, once a kernel has run
        objections = [_len_torch_dispatch_stack, is_autocast_enabled, self._weights.__len__]
        objections += [] if spec.graph else [torch.cuda.is_current_stream_capturing]
        gradients = is_grad_enabled, _any_requires_grad, forward_ad
        self._settings = self.call, tuple(objections), *gradients, c10d, self._teams, self.counts

    def call(self, tensors: tuple[torch.Tensor, ...], numbers: Numbers, group: Any) -> Sequence[torch.Tensor] | None:
        """The new outputs, or None if the caller is to run the user's function.

        Where nothing watches the dispatcher this goes round it, as its way through Python costs more than all the rest.
        """
        if is_dynamo_compiling() or _len_torch_dispatch_stack():
            if self.spec.function and choice.autocast_changes(tensors):
                return None
            return self._operators.call(tensors, numbers, group)
        plan = self._plan(tensors, numbers, group)
        if plan.run is None and self.spec.function:
            return None
        if not needs_gradient(tensors):
            return self._carry_out(plan, tensors, numbers, group)
        return with_gradient(
            self.spec,
            tensors,
            lambda inputs: self._carry_out(plan, inputs, numbers, group),
            lambda inputs, *rest: self._gradients(inputs, numbers, group, *rest),
        )

    def decline(self, group: Any) -> None:
        """For arguments of another form than the operator takes."""
        if self.spec.function is None:
            names = ", ".join(kind.name for kind in self.spec.inputs)
            raise TypeError(f"{self.spec.name}.step takes a tensor for each of {names}, and integers for sizes.")
        if not is_dynamo_compiling():
            self.team(group).agreement.note("a call with other constants than the kernel's")
            self.counts["fallback"] += 1
            self.say("form", "falls back on the original function: the kernel was made for other constant arguments")

    def buffer(self, name: str, group: Any, sizes: dict[str, int]) -> torch.Tensor:
        spec, names = self.spec, [kind.name for kind in self.spec.inputs]
        if name not in names or not set(sizes) <= set(spec.dims):
            raise ValueError(f"{spec.name} has the inputs {names} and the dimensions {list(spec.dims)}.")
        dims = tuple((spec.named(spec.shapes[0].largest) | sizes).values())
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        return self.team(group).buffer(names.index(name), dims, device)

    def prepare(self, given: dict[str, torch.Tensor]) -> None:
        names = [self.spec.inputs[place].name for place in self._constants]
        if set(given) != set(names):
            raise TypeError(f"{self.spec.name}.prepare takes the constant inputs: {names}.")
        tensors = {place: given[name] for place, name in zip(self._constants, names, strict=True)}
        if self.spec.prepares and all(
            t.is_cuda and t.is_contiguous() and t.data_ptr() % 256 == 0 for t in given.values()
        ):
            addresses = tuple(tensor.data_ptr() for tensor in tensors.values())
            self._weights.setdefault(addresses, Weights(len(self._weights), tensors)).prepare()

    def close(self) -> None:
        for team in list(self._teams.values()):
            team.close()
        self._weights.clear()

    def configure(self, options: Options) -> None:
        if self._teams and options != self.options:
            raise RuntimeError(f"Call {self.spec.name}.configure before the first step.")
        if options.sms < 0 or not options.timeout_seconds > 0:
            raise ValueError("sms cannot be negative, and timeout_seconds must be above 0.")
        self.options = options

    def say(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            warnings.warn_explicit(f"{self.spec.name} {text}.", UserWarning, self.spec.name, 0)

    def team(self, group: Any) -> Team:
        if group is None and (group := dist.group.WORLD) is None:
            raise RuntimeError(f"{self.spec.name} needs a process group: call torch.distributed.init_process_group.")
        if (team := self._teams.get(id(group))) is None:
            if not isinstance(group, dist.ProcessGroup):
                raise TypeError(f"{self.spec.name} needs a process group that this rank belongs to, not {group!r}.")
            team = self._teams[id(group)] = Team(self.spec, group, self.options, self.say)
            weakref.finalize(group, lambda key: self._teams.pop(key).agreement.stop(), id(group))
        return team

    def _plan(self, tensors: Tensors, numbers: Numbers, group: Any) -> Plan:
        team = self._teams.get(id(group or c10d._world.default_pg)) or self.team(group)
        weights = self._weights_of(tensors) if self._weights else None
        captured = not self.spec.graph and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
        key = team.describe(tensors) or tuple(map(_traits, tensors)), numbers, weights, captured, is_autocast_enabled()
        if plan := team.shortcuts.get(key):
            team.agreement.note(plan.statement)
        else:
            plan = team.plan(key, tensors, numbers, weights)
            if plan.quick and plan.run:
                self.eager_call = partial(plan.run.engine.link.native.shortcut, self._settings)
        self.counts[plan.counter] += 1
        return plan

    def _weights_of(self, tensors: Tensors) -> Weights | None:
        given = [tensors[place] for place in self._constants]
        weights = self._weights.get(tuple(tensor.data_ptr() for tensor in given))
        if weights is None or not all(map(torch.Tensor.is_set_to, given, weights.tensors.values())):
            return None
        if weights.versions != weights.current_versions():
            weights.prepare()
        return weights

    def _run(self, tensors: Tensors, numbers: Numbers, group: Any) -> Sequence[torch.Tensor]:
        return self._carry_out(self._plan(tuple(tensors), numbers, group), tensors, numbers, group)

    def _gradients(
        self, tensors: Tensors, numbers: Numbers, group: Any, upstream: Tensors, wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        found = self.team(group).backward.gradients(tensors, numbers, group, upstream, wanted)
        for kind, grad, want in zip(self.spec.inputs, found, wanted, strict=True):
            if want and grad is None and not kind.output:
                self.say(
                    f"gradient of {kind.name}", f"gives {kind.name} no gradient, since the original function does not"
                )
        return found

    def _carry_out(self, plan: Plan, tensors: Tensors, numbers: Numbers, group: Any) -> Sequence[torch.Tensor]:
        if plan.run:
            return plan.run(tensors)
        if self.spec.function:
            outputs = fallback.run_function(self.spec, tensors, numbers, group)
        else:
            assert plan.dims is not None
            outputs = fallback.run_reference(self.spec, plan.dims, tensors, group)
        torch.autograd.graph.increment_version([tensors[place] for place in self.spec.in_place])
        return outputs
