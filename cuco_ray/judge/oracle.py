"""Knows what a step should produce. It lives in the evaluator, never beside a kernel."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from cuco_ray.judge.arrays import Array, anywhere, checksum, decode
from cuco_ray.judge.cases import Case, Tensors
from cuco_ray.judge.diagnosis import Comparison
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.reference import Reference
from cuco_ray.model.dtypes import is_float
from cuco_ray.model.workload import OutputSpec, Workload

Outputs = Mapping[int, Tensors]  # rank: its outputs as flat uint8 arrays, at least as long as the step's sizes
Checksums = dict[tuple[int, str], int]  # (rank, output): checksum

# With fewer values, the RMS errors of two honest kernels often differ by half. A shape that varies has larger steps.
STEADY_VALUES = 4096


@dataclass(frozen=True)
class Observed:
    """One step of a kernel, as seen on some of the ranks."""

    case: Case
    outputs: Outputs
    poison: int | None = None  # the byte that filled the outputs before it
    baseline: Outputs | None = None  # for the same case; needed when the oracle `needs_baseline`
    previous: Case | None = None  # these two only sharpen the diagnosis
    following: Case | None = None


class Oracle:
    def __init__(self, workload: Workload, xp: ModuleType) -> None:
        self._workload, self._xp = workload, xp
        self._reference = Reference(workload)
        self._baseline_is_reference = not (self._reference.has("reference") or self._reference.has("check"))

    @property
    def needs_baseline(self) -> bool:
        relative = any(spec.error_vs_baseline is not None for spec in self._workload.outputs.values())
        return self._baseline_is_reference or relative

    def compare(self, step: Observed) -> Finding | None:
        for rank in step.outputs:
            if finding := self._compare_rank(step, rank):
                return finding
        return None

    def checksums(self, step: Observed) -> Checksums:
        """Of the outputs that must repeat bit for bit. `compare_bits` judges them."""
        return {
            (rank, name): checksum(self._xp, self._valid_bytes(step.case, outputs, name))
            for rank, outputs in step.outputs.items()
            for name, spec in self._outputs_of(step.case, rank)
            if spec.same_on_all_ranks or spec.deterministic
        }

    def _compare_rank(self, step: Observed, rank: int) -> Finding | None:
        case, outputs = step.case, step.outputs[rank]
        # Row counts first: they say how much of the others is valid.
        for name, spec in sorted(self._outputs_of(case, rank), key=lambda item: item[1].valid_rows is not None):
            shape = spec.dimensions(case.dims)
            rows = self._valid_rows(case, outputs, spec)
            if rows is not None and not 0 <= rows <= shape[0]:
                return Finding("wrong values", f"rank {rank}: {spec.valid_rows} is {rows}; {name} has {shape[0]} rows.")
            raw = self._valid_bytes(case, outputs, name)
            expected = self._expected(step, rank, name)
            if expected is not None and expected.size * spec.bytes(case.dims) < raw.size * math.prod(shape):
                return Finding("wrong values", f"rank {rank}: {spec.valid_rows} is {rows}, which is too many.")
            comparison = Comparison(self._xp, spec, shape, raw, expected)
            finding = comparison.explain(step.poison, partial(self._neighbours, step, rank, name))
            if finding := finding or self._compare_error(step, rank, name, expected):
                return finding.during(f"rank {rank}, {name}")
        return self._run_check(case, rank, outputs)

    def _outputs_of(self, case: Case, rank: int) -> Iterator[tuple[str, OutputSpec]]:
        for name, spec in self._workload.outputs.items():
            if self._workload.has_role(spec.role, rank, case.dims["ranks"]):
                yield name, spec

    def _valid_rows(self, case: Case, outputs: Tensors, spec: OutputSpec) -> int | None:
        return None if spec.valid_rows is None else int(self._values(case, outputs, spec.valid_rows)[0])

    def _valid_bytes(self, case: Case, outputs: Tensors, name: str) -> Array:
        spec = self._workload.outputs[name]
        size, rows = spec.bytes(case.dims), self._valid_rows(case, outputs, spec)
        return outputs[name][: size if rows is None or not size else size // spec.dimensions(case.dims)[0] * rows]

    def _values(self, case: Case, outputs: Tensors, name: str) -> Array:
        return decode(self._xp, self._valid_bytes(case, outputs, name), self._workload.outputs[name].dtype)

    def _inputs(self, case: Case) -> list[Tensors]:
        specs = self._workload.inputs

        def array(name: str, raw: Array) -> Array:
            # A copy, since a reference may work in place.
            return decode(self._xp, raw.copy(), specs[name].dtype).reshape(specs[name].dimensions(case.dims))

        return [{name: array(name, raw) for name, raw in inputs.items()} for inputs in case.inputs]

    def _expected(self, step: Observed, rank: int, name: str) -> Array | None:
        if not self._baseline_is_reference:
            return self._from_reference(step.case, rank, name)
        assert step.baseline is not None
        return self._values(step.case, step.baseline[rank], name)

    def _from_reference(self, case: Case, rank: int, name: str) -> Array | None:
        if not self._reference.has("reference"):
            return None
        if case.expected is None:
            case.expected = self._run_reference(case)
        return case.expected[rank].get(name)

    def _run_reference(self, case: Case) -> list[Tensors]:
        fault = self._reference.fault
        results = self._reference.call("reference", self._xp, self._inputs(case), dict(case.dims))
        listed = isinstance(results, list | tuple) and all(isinstance(result, dict) for result in results)
        if not listed or len(results) != len(case.inputs):
            raise fault("reference must return a list with one dict of arrays for each rank")
        expected: list[Tensors] = [{} for _ in results]
        flattened: dict[int, Array] = {}  # ranks often share one array
        for rank, result in enumerate(results):
            for name, spec in self._outputs_of(case, rank):
                if name not in result:
                    if self._reference.has("check"):
                        continue
                    raise fault(f"reference gave rank {rank} no {name}; return it, or judge it in a `check` function")
                values, shape = self._xp.asarray(result[name]), spec.dimensions(case.dims)
                ragged = spec.valid_rows is not None and values.shape[1:] == shape[1:]
                if values.size != math.prod(shape) and not ragged:
                    raise fault(f"reference gave {name} the shape {values.shape}; workload.yaml says {shape}")
                if id(result[name]) not in flattened:
                    if is_float(spec.dtype) and anywhere(~self._xp.isfinite(values)):
                        raise fault(f"reference gave {name} NaN or infinity; scale the inputs in make_inputs")
                    flattened[id(result[name])] = values.reshape(-1)
                expected[rank][name] = flattened[id(result[name])]
        return expected

    def _neighbours(self, step: Observed, rank: int, name: str) -> dict[str, Array]:
        cases = {"stale": step.previous, "overwritten": step.following}
        found = {cause: self._from_reference(case, rank, name) for cause, case in cases.items() if case is not None}
        return {cause: values for cause, values in found.items() if values is not None}

    def _compare_error(self, step: Observed, rank: int, name: str, expected: Array | None) -> Finding | None:
        spec, case = self._workload.outputs[name], step.case
        bound = spec.error_vs_baseline
        if bound is None or expected is None or step.baseline is None:
            return None
        largest = self._workload.largest_dims(case.shape, case.dims["ranks"])
        if math.prod(spec.dimensions(case.dims)) < min(STEADY_VALUES, math.prod(spec.dimensions(largest)) / 2):
            return None

        def error(outputs: Tensors) -> float:
            values = self._values(step.case, outputs, name).astype(self._xp.float64)
            return math.sqrt(float(((values - expected[: values.size]) ** 2).sum()) / max(values.size, 1))

        own, baseline = error(step.outputs[rank]), error(step.baseline[rank])
        if own <= bound * baseline:
            return None
        return Finding("imprecise", f"the RMS error is {own:.3g}, over {bound:g} times the baseline's {baseline:.3g}.")

    def _run_check(self, case: Case, rank: int, outputs: Tensors) -> Finding | None:
        if not self._reference.has("check"):
            return None
        arrays = {}
        for name, spec in self._outputs_of(case, rank):
            shape, rows = spec.dimensions(case.dims), self._valid_rows(case, outputs, spec)
            arrays[name] = self._values(case, outputs, name).reshape(shape if rows is None else (rows, *shape[1:]))
        result = self._reference.call("check", self._xp, self._inputs(case), arrays, rank, dict(case.dims))
        if isinstance(result, str):
            return Finding("wrong values", f"rank {rank}: {result}")
        if result is None or bool(result):
            return None
        return Finding("wrong values", f"rank {rank}: the workload's `check` returned False.")


def compare_bits(workload: Workload, steps: list[tuple[int, Checksums]]) -> Finding | None:
    """`steps` pairs a case's number with the checksums of all ranks for a step that ran it."""
    first_run: dict[tuple[int, int, str], int] = {}
    for case, checksums in steps:
        first_rank: dict[str, tuple[int, int]] = {}
        for (rank, name), value in sorted(checksums.items()):
            spec = workload.outputs[name]
            other, other_value = first_rank.setdefault(name, (rank, value))
            if spec.same_on_all_ranks and value != other_value:
                return Finding(
                    "ranks differ",
                    f"{name} must be bitwise equal on all ranks, but ranks {other} and {rank} differ. "
                    "Add the ranks' terms in the same order everywhere.",
                )
            if spec.deterministic and first_run.setdefault((case, rank, name), value) != value:
                return Finding(
                    "not deterministic",
                    f"rank {rank}, {name}: the same inputs gave different bits in two steps. "
                    "Add terms in a fixed order, not in order of arrival.",
                )
    return None
