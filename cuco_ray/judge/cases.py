"""Makes the inputs that a plan's draws describe."""

import random
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from cuco_ray.judge.arrays import Array, encode
from cuco_ray.judge.plan import LARGEST, SMALLEST, Draw, Values
from cuco_ray.judge.reference import Reference
from cuco_ray.judge.values import alter, inner_bounds
from cuco_ray.model.dtypes import ITEM_SIZES, is_float
from cuco_ray.model.workload import Dims, InputSpec, Range, Workload

Tensors = dict[str, Array]

# Outputs are filled with one of these bytes before a step. Each is NaN or huge in every float type. The byte
# varies, or a kernel could wait for "no longer poison" in place of a signal.
POISONS = (0xFF, *range(0x70, 0x7C), *range(0xF0, 0xFC))
_WIDEST_UNIFORM = 1e4  # a wider range only bounds the values, and says nothing of their scale
_MOST_NUDGE = 2**-6


@dataclass(eq=False)
class Case:
    """The inputs of one step."""

    number: int
    shape: str
    dims: Dims
    inputs: list[Tensors]  # per rank, as flat uint8 arrays; a rank outside a tensor's role lacks it
    draw: Draw
    first_row: int = 0  # where a cut case begins in the whole one
    expected: list[Tensors] | None = field(default=None, repr=False)  # kept by the oracle


class CaseMaker:
    """The same seed and the same draws in the same order give the same cases, so each node makes its own copy."""

    def __init__(self, workload: Workload, shape: str, ranks: int, xp: ModuleType, seed: int) -> None:
        self._workload, self._shape, self._ranks, self._xp, self._seed = workload, shape, ranks, xp, seed
        self._reference = Reference(workload)
        self._sizes = random.Random(seed)
        self._rng = xp.random.default_rng(seed)
        self._count = 0
        self._plain: Case | None = None  # the last draw's, before any special values or cut
        self._weights: tuple[int, list[Tensors]] | None = None
        self._made: set[str] = set()  # the inputs that make_inputs gives

    def case(self, draw: Draw) -> Case:
        plain = replace(draw, values=Values.PLAIN, cut=None)
        new_weights = self._weights is None or self._weights[0] != draw.weights
        if self._plain is None or self._plain.draw != plain:
            self._plain = self._random(plain, None if new_weights or not self._weights else self._weights[1])
        self._count += 1
        case = replace(self._plain, number=self._count, draw=draw, inputs=[*map(dict, self._plain.inputs)])
        if draw.values is not Values.PLAIN:
            self._alter(case, new_weights)
        if new_weights:
            constant = [name for name, spec in self._workload.inputs.items() if spec.constant]
            self._weights = draw.weights, [{n: own[n] for n in constant if n in own} for own in case.inputs]
        return self._cut(case, *draw.cut) if draw.cut else case

    def _random(self, draw: Draw, weights: list[Tensors] | None) -> Case:
        dims = {name: self._size(size, draw.edge) for name, size in self._workload.shapes[self._shape].items()}
        dims |= dict(draw.sizes) | {"ranks": self._ranks}
        inputs = [self._rank_inputs(rank, dims, draw.edge, weights) for rank in range(self._ranks)]
        return Case(0, self._shape, dims, inputs, draw)

    def _size(self, size: int | Range, edge: int) -> int:
        if isinstance(size, int):
            return size
        values = size.values
        if edge in (SMALLEST, LARGEST):
            return values[0 if edge == SMALLEST else -1]
        # Uniform in the logarithm: small sizes matter as much as large ones.
        return values[int((len(values) + 1) ** self._sizes.random()) - 1]

    def _rank_inputs(self, rank: int, dims: Dims, edge: int, weights: list[Tensors] | None) -> Tensors:
        given = {}
        if self._reference.has("make_inputs"):
            given = self._reference.call("make_inputs", self._xp, self._rng, rank, {"edge": edge, **dims})
            if not isinstance(given, dict) or not set(given) <= set(self._workload.inputs):
                raise self._reference.fault(f"make_inputs must return a dict with keys from {[*self._workload.inputs]}")
            self._made |= set(given)
        inputs = {}
        for name, spec in self._workload.inputs.items():
            if not self._workload.has_role(spec.role, rank, self._ranks):
                continue
            if spec.constant and weights is not None:
                inputs[name] = weights[rank][name]
            else:
                shape = spec.dimensions(dims)
                values = self._given(name, shape, given[name]) if name in given else self._default(spec, shape)
                inputs[name] = encode(self._xp, values, spec.dtype)
        return inputs

    def _default(self, spec: InputSpec, shape: tuple[int, ...]) -> Array:
        if not is_float(spec.dtype):
            usual = (0, 1) if spec.dtype == "bool" else (0, 199) if spec.dtype[0] == "u" else (-100, 99)
            low, high = map(int, spec.range or usual)
            return self._rng.integers(max(low, -(2**62)), min(high, 2**62) + 1, shape)
        dtype = "float64" if spec.dtype == "float64" else "float32"
        if spec.range is None:
            return self._rng.standard_normal(shape, dtype=dtype)
        least, most = inner_bounds(spec)
        if most - least <= _WIDEST_UNIFORM:
            values = least + (most - least) * self._rng.random(shape, dtype=dtype)
        else:
            values = self._rng.standard_normal(shape, dtype=dtype)
            if least >= 0 or most <= 0:
                end = least if least >= 0 else most
                values = end + abs(values) * (max(end, 1) if least >= 0 else min(end, -1))
        return self._xp.clip(values, least, most)

    def _given(self, name: str, shape: tuple[int, ...], given: Any) -> Array:
        # A function in place of an array spares making weights that this step keeps.
        values = self._reference.guarded(lambda: self._xp.asarray(given() if callable(given) else given))
        if values.shape != shape:
            raise self._reference.fault(f"make_inputs gave {name} the shape {values.shape}; workload.yaml says {shape}")
        return values

    def _alter(self, case: Case, new_weights: bool) -> None:
        # What the tolerance allows a kernel to do to its inputs, such as rounding them to TF32.
        outputs = [spec for spec in self._workload.outputs.values() if is_float(spec.dtype)]
        nudge = min(max((spec.rtol or spec.atol for spec in outputs), default=0), _MOST_NUDGE)
        for index, (name, spec) in enumerate(self._workload.inputs.items()):
            if (spec.constant and not new_weights) or name in self._reference.as_made:
                continue
            raws = {rank: own[name] for rank, own in enumerate(case.inputs) if name in own}
            shape, seed, made = spec.dimensions(case.dims), [self._seed, case.draw.number, index], name in self._made
            altered = alter(
                self._xp, spec, shape, raws, case.draw.values, made=made, seed=seed, ranks=self._ranks, nudge=nudge
            )
            for rank, raw in altered.items():
                case.inputs[rank][name] = raw

    def _cut(self, whole: Case, dim: str, size: int) -> Case:
        """Rows from the middle, so that they move within the batch; the leading ones if an axis is not just `dim`."""
        dims, specs = {**whole.dims, dim: size}, self._workload.inputs
        axes = {name: [*zip(s.dimensions(whole.dims), s.dimensions(dims), strict=True)] for name, s in specs.items()}
        varying = [axis for pairs in axes.values() for axis in pairs if axis[0] != axis[1]]
        first = (whole.dims[dim] - size + 1) // 2 if set(varying) <= {(whole.dims[dim], size)} else 0

        def part(name: str, raw: Array) -> Array:
            items = raw.view(f"u{ITEM_SIZES[specs[name].dtype]}").reshape([old for old, _ in axes[name]])
            kept = items[tuple(slice(first, first + new) if new != old else slice(None) for old, new in axes[name])]
            return raw if kept.size == items.size else kept.copy().reshape(-1).view("uint8")

        inputs = [{name: part(name, raw) for name, raw in own.items()} for own in whole.inputs]
        return replace(whole, dims=dims, inputs=inputs, first_row=first)
