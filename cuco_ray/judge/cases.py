"""Fresh random inputs, a set for each step."""

import random
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from cuco_ray.judge.arrays import Array, encode
from cuco_ray.judge.reference import Reference
from cuco_ray.model.dtypes import is_float
from cuco_ray.model.workload import Dims, InputSpec, Range, Workload

Tensors = dict[str, Array]

# Outputs are filled with one of these bytes before a step. Each is NaN or huge in every float type. The byte
# varies, or a kernel could wait for "no longer poison" in place of a signal.
POISONS = (0xFF, *range(0x70, 0x7C), *range(0xF0, 0xFC))


@dataclass(eq=False)
class Case:
    """The inputs of one step."""

    number: int
    shape: str
    dims: Dims
    inputs: list[Tensors]  # per rank, as flat uint8 arrays; a rank outside a tensor's role lacks it
    expected: list[Tensors] | None = field(default=None, repr=False)  # kept by the oracle


class CaseMaker:
    """The same seed gives the same cases, so each node of a group makes its own copy."""

    def __init__(self, workload: Workload, shape: str, ranks: int, xp: ModuleType, seed: int) -> None:
        self._workload, self._shape, self._ranks, self._xp = workload, shape, ranks, xp
        self._reference = Reference(workload)
        self._sizes = random.Random(seed)
        self._rng = xp.random.default_rng(seed)
        self._made = 0

    def make(self, *, constants_of: Case | None = None, edge: int = 0) -> Case:
        """`edge` above 0 asks for a corner case: the ends of each range, and whatever make_inputs makes of it."""
        dims = {name: self._size(size, edge) for name, size in self._workload.shapes[self._shape].items()}
        dims["ranks"] = self._ranks
        inputs = [self._rank_inputs(rank, dims, edge, constants_of) for rank in range(self._ranks)]
        self._made += 1
        return Case(self._made, self._shape, dims, inputs)

    def _size(self, size: int | Range, edge: int) -> int:
        if isinstance(size, int):
            return size
        values = size.values
        if edge in (1, 2):
            return values[0 if edge == 1 else -1]
        # Uniform in the logarithm: small sizes matter as much as large ones.
        return values[int((len(values) + 1) ** self._sizes.random()) - 1]

    def _rank_inputs(self, rank: int, dims: Dims, edge: int, constants_of: Case | None) -> Tensors:
        given = {}
        if self._reference.has("make_inputs"):
            given = self._reference.call("make_inputs", self._xp, self._rng, rank, {"edge": edge, **dims})
            if not isinstance(given, dict) or not set(given) <= set(self._workload.inputs):
                raise self._reference.fault(f"make_inputs must return a dict with keys from {[*self._workload.inputs]}")
        inputs = {}
        for name, spec in self._workload.inputs.items():
            if not self._workload.has_role(spec.role, rank, self._ranks):
                continue
            if spec.constant and constants_of is not None:
                inputs[name] = constants_of.inputs[rank][name]
            else:
                inputs[name] = encode(self._xp, self._values(name, spec, dims, given.get(name)), spec.dtype)
        return inputs

    def _values(self, name: str, spec: InputSpec, dims: Dims, given: Any) -> Array:
        shape = spec.dimensions(dims)
        if given is None and is_float(spec.dtype):
            return self._rng.standard_normal(shape, dtype="float64" if spec.dtype == "float64" else "float32")
        if given is None:
            low, high = (0, 2) if spec.dtype == "bool" else (0, 200) if spec.dtype[0] == "u" else (-100, 100)
            return self._rng.integers(low, high, shape)
        # A function in place of an array spares making weights that this step keeps.
        values = self._reference.guarded(lambda: self._xp.asarray(given() if callable(given) else given))
        if values.shape != shape:
            raise self._reference.fault(f"make_inputs gave {name} the shape {values.shape}; workload.yaml says {shape}")
        return values
