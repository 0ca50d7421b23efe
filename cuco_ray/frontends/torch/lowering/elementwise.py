"""Element-wise operators. Each rounds its result as eager PyTorch does, so that ties and thresholds fall alike."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cuco_ray.frontends.torch.lowering.builder import Builder, Out, Tensor, lowers
from cuco_ray.frontends.torch.lowering.terms import Expr, Formula, working
from cuco_ray.judge.pytorch.faults import Unsupported
from cuco_ray.model.dtypes import is_float
from cuco_ray.model.size import Size

_AS_IN_C = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh erf erfc"
_INFIX = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_INFIX |= dict.fromkeys(("bitwise_left_shift", "__lshift__"), "shl")
_INFIX |= dict.fromkeys(("bitwise_right_shift", "__rshift__"), "shr")


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if is_float(a.dtype):
        return a / b if rounding_mode is None else (a / b)(rounding_mode)
    return a("floor_div", b) if rounding_mode == "floor" else a / b


def _power(base: Expr, exponent: Expr) -> Expr:
    number = float(exponent.text) if exponent.op == "const" and not isinstance(exponent.text, Formula) else None
    if number in range(1, 9):
        return functools.reduce(Expr.__mul__, [base] * int(number or 1))
    if not is_float(base.dtype):
        return base.to("float64")("pow", exponent.to("float64"))("rint")
    return base("sqrt") if number == 0.5 else base("rsqrt") if number == -0.5 else base("pow", exponent)


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x("maximum", low) if low else x
    return x("minimum", high) if high else x


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5))("erf") + 1)


def _whole(op: str) -> Callable[..., Expr]:
    def rounded(x: Expr, decimals: int = 0) -> Expr:
        if not isinstance(decimals, int) or (decimals and not is_float(x.dtype)):
            raise Unsupported("rounds to a number of decimals that cannot be followed. Scale, round and scale back.")
        return x if not is_float(x.dtype) else (x * 10.0**decimals)(op) / 10.0**decimals if decimals else x(op)

    return rounded


def _plain(op: str) -> Callable[..., Expr]:
    return lambda x, *others: x(op, *others)


# Each gets its operands in the type that the result is computed in.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: _plain(name) for name in (*_AS_IN_C.split(), "neg", "atan2", "maximum", "minimum")},
    **{name: _plain(op) for name, op in _INFIX.items()},
    **{name: _whole(op) for name, op in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items()},
    "abs": lambda x: x if x.dtype in ("bool", "uint8") else x("abs"),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, scale=1, alpha=1: b - a * scale * alpha,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": lambda a, b: a("floor_mod", b),
    "fmod": lambda a, b: a("fmod", b) if is_float(a.dtype) else a - a / b * b,
    "pow": _power,
    "reciprocal": lambda x: x.like(1) / x,
    "sign": lambda x: x("gt", 0).to(x.dtype) - x("lt", 0).to(x.dtype),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: x("maximum", 0),
    "sigmoid": lambda x: x.like(1) / ((-x)("exp") + 1),
    "silu": lambda x: x / ((-x)("exp") + 1),
    "gelu": _gelu,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "bitwise_not": lambda x: x("eq", 0) if x.dtype == "bool" else x("xor", -1),
    "logical_not": lambda x: x("eq", 0),
    "logical_and": _plain("and"),
    "logical_or": _plain("or"),
    "logical_xor": _plain("xor"),
}
_FORMULAS["sgn"] = _FORMULAS["sign"]


def _pointwise(formula: Callable[..., Expr], b: Builder, out: Out, *args: Any, **options: Any) -> Tensor:
    operands = [None if arg is None else b.operand(arg, out.shape, working(out.dtype)) for arg in args]
    return b.fresh(out, formula(*operands, **options))


def _common_type(*args: Any) -> str:
    def stand_in(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            dtype = "bfloat16" if arg.dtype.startswith("float8") else arg.dtype
            return torch.empty([0][: len(arg.shape)], dtype=getattr(torch, dtype))
        return 0 if isinstance(arg, Size) else 0.0 if isinstance(arg, Formula) else arg

    return str(torch.result_type(*map(stand_in, args))).removeprefix("torch.")


def _compare(op: str, b: Builder, out: Out, left: Any, right: Any) -> Tensor:
    common = _common_type(left, right)
    first, second = (b.operand(arg, out.shape, common).to(working(common)) for arg in (left, right))
    return b.fresh(out, first(op, second))


for _name, _formula in _FORMULAS.items():
    lowers(_name)(functools.partial(_pointwise, _formula))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(_name)(functools.partial(_compare, _name))


@lowers("isnan")
def _is_nan(b: Builder, out: Out, x: Tensor) -> Tensor:
    return _compare("ne", b, out, x, x)


@lowers("where")
def _where(b: Builder, out: Out, condition: Tensor, yes: Any, no: Any) -> Tensor:
    chosen = (b.operand(arg, out.shape, out.dtype) for arg in (yes, no))
    return b.fresh(out, b.operand(condition, out.shape, "bool").where(*chosen))


@lowers("masked_fill")
def _masked_fill(b: Builder, out: Out, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(b, out, mask, value, x)


@lowers("clone", "_to_copy")
def _convert(b: Builder, out: Out, x: Tensor) -> Tensor:
    return b.fresh(out, x.cell.value and b.read(x))


@lowers("copy", "fill")
def _copy(b: Builder, out: Out, _: Tensor, source: Any) -> Tensor:
    return b.fresh(out, b.operand(source, out.shape, out.dtype))


@lowers("copy_")
def _copy_into(b: Builder, out: Any, target: Tensor, source: Tensor) -> None:
    b.write(target, b.operand(source, target.shape, target.dtype))


@lowers("empty")
def _empty(b: Builder, out: Out) -> Tensor:
    return b.fresh(out, None)


@lowers("full")
def _full(b: Builder, out: Out, value: Any) -> Tensor:
    return b.fresh(out, b.terms.scalar(value, out.dtype))


@lowers("arange")
def _arange(b: Builder, out: Out, start: Any, step: Any) -> Tensor:
    (axis,) = b.domain.axes(out.shape)
    if all(isinstance(each, int | Size) for each in (start, step)):
        return _full(b, out, axis * step + start)
    return b.fresh(out, b.terms.scalar(axis, working(out.dtype)) * step + start)


@lowers("literal")
def _literal(b: Builder, out: Out, values: list[Any]) -> Tensor:
    position = b.position(out.shape)

    def among(start: int, end: int) -> Expr:
        if end - start <= 1:
            return b.terms.scalar(values[start] if values else 0, out.dtype)
        middle = (start + end) // 2
        early = b.terms.scalar(b.domain.less(position, Size.of(middle)), "bool")
        return early.where(among(start, middle), among(middle, end))

    return b.fresh(out, among(0, len(values)))
