"""Knows what a step should produce. It lives in the evaluator, never beside a kernel."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from weakref import WeakKeyDictionary

import numpy as np

from cuco_ray.errors import BaselineError, InputError
from cuco_ray.judge.arrays import Array, anywhere, checksum, count, decode, encode, sample
from cuco_ray.judge.cases import POISONS, Case, Tensors
from cuco_ray.judge.diagnosis import Comparison
from cuco_ray.judge.finding import Finding
from cuco_ray.judge.invariance import compare_rows
from cuco_ray.judge.plan import Values
from cuco_ray.judge.reference import Reference
from cuco_ray.judge.tolerance import Memory, Tolerance, Tolerances
from cuco_ray.model.dtypes import ITEM_SIZES, is_float
from cuco_ray.model.workload import OutputSpec, Workload

Outputs = Mapping[int, Tensors]  # rank: its outputs as flat uint8 arrays, at least as long as the step's sizes
Checksums = dict[tuple[int, str], int]  # (rank, output): checksum

# With fewer values, the RMS errors of two honest kernels often differ by half. A shape that varies has larger steps.
STEADY_VALUES = 4096

_RANGE = "give that input a `range: [low, high]` in workload.yaml"


@dataclass(frozen=True)
class Observed:
    """One step of a kernel, as seen on some of the ranks."""

    case: Case
    outputs: Outputs
    poison: int | None = None  # the byte that filled the outputs before it
    baseline: Outputs | None = None  # for the same case; needed when the oracle `wants_baseline`
    previous: Case | None = None  # these two only sharpen the diagnosis
    following: Case | None = None


class Oracle:
    """For one run of one check: it must see the steps in order."""

    def __init__(self, workload: Workload, xp: ModuleType, *, remembers: bool = False) -> None:
        """One that `remembers` keeps a copy of each case's accepted outputs, and passes the same bits at a glance."""
        self._workload, self._xp, self._remembers = workload, xp, remembers
        self._accepted = WeakKeyDictionary[Case, dict[int, tuple[Tensors, Memory]]]()  # by rank
        self._reference = Reference(workload)
        self._baseline_is_reference = not self._reference.has("reference")
        self._tolerances = Tolerances(workload, xp)
        self._whole: dict[str, tuple[Case, dict[int, Array]]] = {}  # batch-invariant outputs of the last uncut case
        self._notes: dict[str, None] = {}
        self._tried_zeros = False
        self._nonzero: dict[str, bool] = {}  # by output: whether any expected value has been

    def wants_baseline(self, case: Case) -> bool:
        relative = any(spec.error_vs_baseline is not None for spec in self._workload.outputs.values())
        return self._baseline_is_reference or relative or case.draw.values is not Values.PLAIN

    @property
    def notes(self) -> list[str]:
        """Where the check was empty, or had to be tightened. They belong in the verdict's `checks`."""
        empty = [
            f"zeros would pass for {name}: these inputs give it nothing else"
            for name, seen in self._nonzero.items()
            if not seen
        ]
        return [*self._tolerances.notes.values(), *self._notes, *empty]

    def compare(self, step: Observed) -> Finding | None:
        for rank in step.outputs:
            if finding := (self._compare_once if self._remembers else self._compare_rank)(step, rank):
                if step.case.draw.values is Values.PLAIN:
                    return finding
                return Finding(finding.cause, f"{finding.message} If an input never holds such values, {_RANGE}.")
        return self._compare_rows(step)

    def checksums(self, step: Observed) -> Checksums:
        """Of the outputs that must repeat bit for bit. `compare_bits` judges them."""
        return {
            (rank, name): checksum(self._xp, self._valid_bytes(step.case, outputs, name))
            for rank, outputs in step.outputs.items()
            for name, spec in self._outputs_of(step.case, rank)
            if spec.same_on_all_ranks or spec.deterministic
        }

    def rehearse(self, case: Case) -> None:
        """Do all the work of a comparison, on outputs that stand in for a right kernel's."""
        outputs = {}
        for name, spec in self._outputs_of(case, 0):
            if (expected := self._from_reference(case, 0, name)) is None:
                outputs[name] = self._xp.zeros(spec.bytes(case.dims), "uint8")
            else:
                outputs[name] = encode(self._xp, expected, spec.dtype)
        step = Observed(case, {0: outputs}, POISONS[0], baseline={0: outputs})
        self.compare(step)
        self.checksums(step)

    def _compare_once(self, step: Observed, rank: int) -> Finding | None:
        case, accepted = step.case, self._accepted.setdefault(step.case, {})
        raws = {name: step.outputs[rank][name][: spec.bytes(case.dims)] for name, spec in self._outputs_of(case, rank)}
        if rank in accepted:
            before, memory = accepted[rank]
            if not any(anywhere(raw != before[name]) for name, raw in raws.items()):
                self._tolerances.recall(memory)
                return None
        finding = self._compare_rank(step, rank)
        if not finding and rank not in accepted:
            accepted[rank] = {name: raw.copy() for name, raw in raws.items()}, self._tolerances.memory(rank)
        return finding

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
            if rows is not None and self._baseline_is_reference and self._reference.has("check"):
                # Such rows come in order of arrival, which is what `check` is there to judge.
                order = self._xp.argsort(decode(self._xp, raw, spec.dtype))
                raw, expected = raw.view(f"u{ITEM_SIZES[spec.dtype]}")[order].view("uint8"), self._xp.sort(expected)
            if finding := self._compare_values(step, rank, name, raw, expected):
                return finding.during(f"rank {rank}, {name}")
        return self._compare_by_check(step, rank)

    def _compare_values(
        self, step: Observed, rank: int, name: str, raw: Array, expected: Array | None
    ) -> Finding | None:
        case, spec = step.case, self._workload.outputs[name]
        each = case.expected[rank].get(f"{name}.atol") if case.expected else None
        if each is not None:  # the reference's own allowance, value by value
            each = each + spec.atol
            spec = spec.model_copy(update={"atol": float(np.nanmedian(sample(self._xp, each))) if each.size else 0})
        plain, tolerance = case.draw.values is Values.PLAIN, Tolerance(spec.atol, spec.rtol)
        if expected is not None:
            if expected.size and not self._nonzero.get(name):
                self._nonzero[name] = anywhere(expected != 0)
            theirs = None
            if not (plain or self._baseline_is_reference or step.baseline is None):
                theirs = self._values(case, step.baseline[rank], name)
            tolerance = self._tolerances.of(case, rank, name, spec, expected, theirs)
        if each is not None:
            # The reference knows its own rounding on these very inputs, so at most half of that is taken away.
            tighter = min(max(tolerance.atol / spec.atol, 0.5), 1) if spec.atol else 1
            tolerance = replace(tolerance, each=each * tighter + max(tolerance.atol - spec.atol, 0))
        if case.draw.values is Values.NUDGED or (expected is None and not plain):
            return None
        comparison = Comparison(self._xp, spec, spec.dimensions(case.dims), raw, expected, tolerance)
        finding = comparison.explain(step.poison, partial(self._neighbours, step, rank, name))
        if not plain:
            return finding
        if finding and self._baseline_is_reference and finding.cause != "unwritten":
            if lost := count(~self._xp.isfinite(expected)):
                raise BaselineError(
                    f"The baseline of {self._workload.name} itself gives NaN or infinity on random inputs, in {lost} "
                    f"values of {name} on rank {rank}. If an input has a domain, as a variance is never negative, "
                    f"{_RANGE}, or draw it in make_inputs."
                )
            if self._reference.has("check"):
                hint = f"If {name} has several right values, define a `reference` in reference.py that leaves it out."
                return Finding(finding.cause, f"{finding.message} The baseline gave the expected values. {hint}")
        if not finding and tolerance.rms is not None:
            error = self._rms_error(case, step.outputs[rank], name, expected)
            if error > tolerance.rms:
                allowed = f"its `roundings` allow {tolerance.rms:.3g}"
                return Finding("imprecise", f"the RMS error is {error:.3g}, and {allowed}. Keep more bits.")
        return finding or self._compare_error(step, rank, name, expected)

    def _compare_by_check(self, step: Observed, rank: int) -> Finding | None:
        if not self._reference.has("check") or step.case.draw.values is Values.NUDGED:
            return None
        case, outputs = step.case, step.outputs[rank]
        if case.draw.values is not Values.PLAIN:
            # It was written for plain values, so here it counts only if it passes the baseline.
            with contextlib.suppress(InputError), np.errstate(all="ignore"):
                if step.baseline is not None and not self._run_check(case, rank, step.baseline[rank]):
                    return self._run_check(case, rank, outputs)
            return None
        finding = self._run_check(case, rank, outputs)
        if not finding and not self._tried_zeros:
            self._tried_zeros = True
            for name, _ in self._outputs_of(case, rank):
                if self._expected(step, rank, name) is None and anywhere(self._valid_bytes(case, outputs, name)):
                    with contextlib.suppress(InputError), np.errstate(all="ignore"):
                        if not self._run_check(case, rank, {**outputs, name: self._xp.zeros_like(outputs[name])}):
                            self._notes[f"zeros would pass for {name}, which only `check` judges"] = None
        return finding

    def _compare_rows(self, step: Observed) -> Finding | None:
        case = step.case
        for name, spec in self._workload.outputs.items():
            if not spec.batch_invariant:
                continue
            ranks = [rank for rank in step.outputs if name in dict(self._outputs_of(case, rank))]
            raws = {rank: step.outputs[rank][name][: spec.bytes(case.dims)].copy() for rank in ranks}
            if case.draw.cut is None:
                self._whole[name] = case, raws
            elif isinstance(result := compare_rows(self._xp, name, spec, self._whole[name], (case, raws)), Finding):
                return result
            elif ranks and case.draw.cut[1] and not result:
                self._notes[f"not checked: batch invariance of {name}, whose rows are not the batch's rows"] = None
        return None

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
        plain = case.draw.values is Values.PLAIN
        with np.errstate(all="ignore"):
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
                    if plain and is_float(spec.dtype) and anywhere(~self._xp.isfinite(values)):
                        raise fault(f"reference gave {name} NaN or infinity. If an input has a domain, {_RANGE}")
                    flattened[id(result[name])] = values.reshape(-1)
                expected[rank][name] = flattened[id(result[name])]
                if (more := result.get(f"{name}.atol")) is not None:
                    each = self._reference.guarded(partial(self._xp.broadcast_to, self._xp.asarray(more), values.shape))
                    expected[rank][f"{name}.atol"] = each.astype("float32").reshape(-1)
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
        own, baseline = (self._rms_error(case, side[rank], name, expected) for side in (step.outputs, step.baseline))
        if own <= bound * baseline:
            return None
        return Finding("imprecise", f"the RMS error is {own:.3g}, over {bound:g} times the baseline's {baseline:.3g}.")

    def _rms_error(self, case: Case, outputs: Tensors, name: str, expected: Array) -> float:
        values = self._values(case, outputs, name).astype(self._xp.float64)
        return math.sqrt(float(((values - expected[: values.size]) ** 2).sum()) / max(values.size, 1))

    def _run_check(self, case: Case, rank: int, outputs: Tensors) -> Finding | None:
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
    """`steps` pairs a case's number with the checksums of all ranks for a step that ran it. A finding's `step` is an
    index into them."""
    first_run: dict[tuple[int, int, str], int] = {}
    for index, (case, checksums) in enumerate(steps):
        first_rank: dict[str, tuple[int, int]] = {}
        for (rank, name), value in sorted(checksums.items()):
            spec = workload.outputs[name]
            other, other_value = first_rank.setdefault(name, (rank, value))
            if spec.same_on_all_ranks and value != other_value:
                return Finding(
                    "ranks differ",
                    f"{name} must be bitwise equal on all ranks, but ranks {other} and {rank} differ. "
                    "Add the ranks' terms in the same order everywhere.",
                    index,
                )
            if spec.deterministic and first_run.setdefault((case, rank, name), value) != value:
                return Finding(
                    "not deterministic",
                    f"rank {rank}, {name}: the same inputs gave different bits in two steps. "
                    "Add terms in a fixed order, not in order of arrival.",
                    index,
                )
    return None
