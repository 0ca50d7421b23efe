"""The step as PyTorch's dispatcher, compiler and autograd see it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _any_requires_grad, is_grad_enabled
from torch.autograd import forward_ad
from torch.distributed.distributed_c10d import _resolve_process_group

from . import fallback
from .spec import Numbers, Spec, Tensors

Run = Callable[[Tensors, Numbers, Any], Sequence[torch.Tensor]]  # inputs and process group to the new outputs


def needs_gradient(tensors: Tensors) -> bool:
    return (is_grad_enabled() and _any_requires_grad(*tensors)) or forward_ad._current_level >= 0


class _Differentiable(torch.autograd.Function):
    """Changes no argument: it gives the new outputs, and then the new values of those that are updated in place."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, run: Callable, backward: Callable, *tensors: torch.Tensor) -> Any:
        def copies() -> list[torch.Tensor]:
            return [
                tensor.clone(memory_format=torch.contiguous_format) if place in spec.in_place else tensor
                for place, tensor in enumerate(tensors)
            ]

        ctx.find_gradients = backward
        ctx.save_for_backward(*(copies() if spec.function else tensors[:0]))
        ctx.like = None if spec.function else [(tensor.shape, tensor.dtype) for tensor in tensors]
        inputs = copies()
        outputs = (*run(inputs), *(inputs[place] for place in spec.in_place))
        ctx.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        # A step without gradients saves nothing, but a traced backward needs shapes until it runs and raises.
        tensors = ctx.saved_tensors or [upstream[0].new_empty(shape, dtype=dtype) for shape, dtype in ctx.like]
        return None, None, None, *ctx.find_gradients(tensors, upstream, ctx.needs_input_grad[3:])


def with_gradient(spec: Spec, tensors: Tensors, run: Callable, backward: Callable) -> Sequence[torch.Tensor]:
    """`run` takes the inputs; `backward` takes them, the gradients of the outputs, and which gradients are wanted."""
    outputs = _Differentiable.apply(spec, run, backward, *tensors)
    for place, new in zip(spec.in_place, outputs[len(spec.fresh) :], strict=True):
        # A function can update a parameter only out of autograd's sight, as an optimizer does.
        is_parameter = tensors[place].is_leaf and tensors[place].requires_grad
        with torch.set_grad_enabled(not (is_parameter and spec.function)):
            tensors[place].copy_(new)
    return outputs[: len(spec.fresh)]


class Operators:
    """Registers NAME::step and NAME::step_backward. A process group goes by its name; the default one's is empty."""

    def __init__(self, spec: Spec, run: Run, gradients: Callable) -> None:
        self._spec, self._run, self._gradients = spec, run, gradients
        self._tensor_places = list(spec.tensor_places)
        self._number_places = [place for place in range(len(spec.parameters) - 1) if place not in self._tensor_places]

        listed = [f"{kind} {name}{default and '=' + default}" for kind, name, default in spec.parameters]
        unchanged = [f"{kind.partition('(')[0]} {name}" for kind, name, _ in spec.parameters]
        results = ", ".join(["Tensor"] * len(spec.fresh))
        library = self._library = torch.library.Library(spec.name, "FRAGMENT")
        tags = (torch.Tag.pt2_compliant_tag,)
        library.define(f"step({', '.join(listed)}) -> {results if len(spec.fresh) == 1 else f'({results})'}", tags=tags)
        library.define(
            f"step_backward(Tensor[] _upstream, bool[] _wanted, {', '.join(unchanged)}) -> Tensor[]", tags=tags
        )
        namespace = getattr(torch.ops, spec.name)
        self.step, self._backward = namespace.step.default, namespace.step_backward.default
        self._defaults = [argument.default_value for argument in self.step._schema.arguments]

        library.impl("step", self._step, "CompositeExplicitAutograd")
        library.impl("step", self._step_with_autograd, "Autograd")
        library.impl("step_backward", self._step_backward, "CompositeExplicitAutograd")
        torch.library.register_fake(self.step, self._fake_step, lib=library)
        torch.library.register_fake(self._backward, self._fake_backward, lib=library)
        torch.fx.node.has_side_effect(self.step)  # peers wait for it, also where its result is not used

    def call(self, tensors: Tensors, numbers: Numbers, group: Any) -> Sequence[torch.Tensor]:
        result = self.step(*self._join(tensors, numbers, group))
        return (result,) if isinstance(result, torch.Tensor) else result or ()

    def _join(self, tensors: Tensors, numbers: Numbers, group: Any) -> list[Any]:
        arguments = [None] * (len(tensors) + len(numbers)) + ["" if group is None else group.group_name]
        for place, value in zip(self._tensor_places + self._number_places, [*tensors, *numbers], strict=True):
            arguments[place] = value
        return arguments

    def _split(self, given: Sequence[Any]) -> tuple[Tensors, Numbers, Any]:
        arguments = [*given, *self._defaults[len(given) :]]  # the dispatcher leaves out what has its default
        tensors = [arguments[place] for place in self._tensor_places]
        group = _resolve_process_group(arguments[-1]) if arguments[-1] else None
        return tensors, tuple(arguments[place] for place in self._number_places), group

    @staticmethod
    def _result(outputs: Sequence[torch.Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _step(self, *arguments: Any) -> Any:
        return self._result(self._run(*self._split(arguments)))

    def _step_with_autograd(self, *arguments: Any) -> Any:
        if not needs_gradient(arguments):
            with torch._C._AutoDispatchBelowAutograd():
                return self.step(*arguments)
        tensors, numbers, group = self._split(arguments)

        def run(inputs: Tensors) -> Sequence[torch.Tensor]:
            with torch._C._AutoDispatchBelowAutograd():
                return self.call(inputs, numbers, group)

        def backward(inputs: Tensors, upstream: Tensors, wanted: Sequence[bool]) -> list[torch.Tensor | None]:
            found = iter(self._backward(upstream, wanted, *self._join(inputs, numbers, group)))
            return [next(found) if want else None for want in wanted]

        return self._result(with_gradient(self._spec, tensors, run, backward))

    def _step_backward(self, upstream: Tensors, wanted: Sequence[bool], *arguments: Any) -> list[torch.Tensor]:
        tensors, numbers, group = self._split(arguments)
        keys, guard = torch.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        # Inside an operator, the dispatcher may have turned autograd off.
        with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False):
            found = self._gradients(tensors, numbers, group, upstream, wanted)
        grads: list[torch.Tensor] = []
        for tensor, grad, want in zip(tensors, found, wanted, strict=True):
            if want:
                taken = [*tensors, *upstream, *grads]
                grads.append(tensor.new_zeros(tensor.shape) if grad is None else fallback.owned(grad, taken))
        return grads

    def _fake_step(self, *arguments: Any) -> Any:
        spec, (tensors, numbers, group) = self._spec, self._split(arguments)
        ranks = dist.get_world_size(group)
        dims = spec.fit(tensors, numbers, dist.get_rank(group), ranks)
        if spec.function and (dims is None or not spec.has_dtypes(tensors)):
            return self._result(fallback.run_function(spec, tensors, numbers, group))
        if dims is None:
            raise ValueError(f"{spec.name}.step does not take the shapes {[list(t.shape) for t in tensors]}.")
        pairs = zip(spec.fresh, fallback.output_dtypes(spec, tensors), strict=True)
        return self._result([tensors[0].new_empty(kind.shape(dims, ranks), dtype=dtype) for kind, dtype in pairs])

    def _fake_backward(self, upstream: Tensors, wanted: Sequence[bool], *arguments: Any) -> list[torch.Tensor]:
        tensors = self._split(arguments)[0]
        return [tensor.new_empty(tensor.shape) for tensor, want in zip(tensors, wanted, strict=True) if want]
