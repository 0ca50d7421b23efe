"""A complex tensor as two real ones, with the operations that rotary embeddings use."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from cuco_ray.judge.pytorch.faults import Unsupported
from cuco_ray.judge.pytorch.nested import leaves, mapped

# These treat both parts alike.
_PARTWISE = (
    "alias detach clone expand repeat permute transpose t squeeze unsqueeze slice select split split_with_sizes unbind "
    "cat stack index index_select gather flip roll neg"
)


class Complex(Tensor):
    parts: tuple[Tensor, ...]  # real and imaginary
    pairs: Tensor | None  # its view_as_real, if the parts are views of one

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real: Tensor, imaginary: Tensor, pairs: Tensor | None = None) -> Self:
        real, imaginary = torch.broadcast_tensors(real, imaginary)
        self: Any = Tensor._make_wrapper_subclass(cls, real.shape, dtype=real.dtype.to_complex(), device=real.device)
        self.parts, self.pairs = (real, imaginary), pairs
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:
        raise Unsupported("keeps a complex tensor from one call for the next. Pass torch.view_as_real of it.")


def _parts(z: Any) -> tuple[Any, ...]:
    if isinstance(z, Tensor):
        return z.parts if isinstance(z, Complex) else (z, 0)
    return z.real, z.imag


def _as_real(z: Complex) -> Tensor:
    if z.pairs is None:
        z.pairs = torch.stack(z.parts, -1)
        z.parts = z.pairs.unbind(-1)
    return z.pairs.view_as(z.pairs)


def _multiplied(left: Any, right: Any) -> Complex:
    (a, b), (c, d) = _parts(left), _parts(right)
    return Complex(a * c - b * d, a * d + b * c)


def _added(left: Any, right: Any, alpha: float = 1) -> Complex:
    (a, b), (c, d) = _parts(left), _parts(right)
    return Complex(a + alpha * c, b + alpha * d)


def _converted(z: Complex, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    real, imaginary = (part.to((dtype or z.dtype).to_real(), copy=True) for part in z.parts)
    return Complex(real, imaginary) if (dtype or z.dtype).is_complex else real


MAKERS: dict[str, Callable[..., Tensor]] = {
    "view_as_complex": lambda pairs: Complex(pairs.select(-1, 0), pairs.select(-1, 1), pairs),
    "complex": Complex,
    "polar": lambda length, angle: Complex(length * angle.cos(), length * angle.sin()),
}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **MAKERS,
    **dict.fromkeys(("view", "_unsafe_view"), lambda z, shape: Complex(*(part.reshape(shape) for part in z.parts))),
    "view_as_real": _as_real,
    "mul": _multiplied,
    "add": _added,
    "sub": lambda left, right, alpha=1: _added(left, right, -alpha),
    "_to_copy": _converted,
    "_conj": lambda z: Complex(z.parts[0], -z.parts[1]),
}


def operate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    if name in _OPERATIONS and not func._schema.is_mutable:
        return _OPERATIONS[name](*args, **kwargs)
    if name not in _PARTWISE.split() or not all(isinstance(z, Complex) for _, z in leaves(args[0])):
        raise Unsupported(f"uses {name} on complex numbers. Work on the two parts of torch.view_as_real.")
    real, imaginary = (func(mapped(lambda z, at=at: z.parts[at], args[0]), *args[1:], **kwargs) for at in (0, 1))  # type: ignore[misc]
    return Complex(real, imaginary) if isinstance(real, Tensor) else list(map(Complex, real, imaginary))
