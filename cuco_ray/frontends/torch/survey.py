"""Chooses the sizes to trace at: the shapes, a small one, the range that varies, and more to fit formulas on."""

import dataclasses
import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cuco_ray.errors import InputError
from cuco_ray.frontends.torch.operations import FUSED_HEAD_DIMS, Sample
from cuco_ray.frontends.torch.source import Text
from cuco_ray.judge.pytorch.nested import mapped
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.model.workload import Range
from cuco_ray.reading.document import Document
from cuco_ray.workloads.manifest import read_manifest

MAX_SIM_ELEMENTS = 1 << 19  # of one tensor
_TELLING_TENSOR, _SMALL_TENSOR = 256, 2048  # a derived shape aims for a largest tensor between these

Dims = Mapping[str, int]
Shapes = dict[str, dict[str, int | Range]]


@dataclass(frozen=True)
class Plan:
    """What a baseline is to serve, with the traces that it must agree with."""

    shapes: Shapes
    counts: tuple[int, ...]
    samples: tuple[Sample, ...]  # the default's come first
    pinned: tuple[str, ...]  # dimensions that change the step's way, or that no formula follows

    @property
    def ranged(self) -> set[str]:
        return {name for shape in self.shapes.values() for name, size in shape.items() if isinstance(size, Range)}


def given_shapes(script: Script) -> Shapes:
    """The default, from the keywords of example_inputs, and those of SHAPES."""
    parameters = list(inspect.signature(script.example_inputs).parameters.values())
    keywords = [each for each in parameters[2:] if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if len(parameters) < 2 or any(each.default is each.empty for each in keywords):
        raise InputError(
            f"{script.place()}: example_inputs must take the rank, the number of ranks, and keywords that have "
            "defaults: `def example_inputs(rank, ranks, *, tokens=4096)`."
        )
    default = {each.name: each.default for each in keywords if type(each.default) is int}
    written = getattr(script.module, "SHAPES", {})
    if not isinstance(written, dict) or not all(isinstance(shape, dict) for shape in written.values()):
        raise InputError(f'{script.place()}: SHAPES must be a dict of dicts, such as {{"sim": {{"tokens": 8}}}}.')
    written = mapped(lambda span: {"min": span.start, "max": max(span, default=0), "step": span.step}, written, range)
    for name in written.get("default", {}).keys() - default.keys():
        raise InputError(f"{script.place()}: SHAPES names {name!r}, which is no keyword of example_inputs.")
    shapes = {"default": {}, **written} | {"default": default | written.get("default", {})}
    manifest = {"ranks": [1], "shapes": shapes, "outputs": {"any": {"dtype": "bool", "shape": []}}}
    read = read_manifest(Document(script.place(), manifest), "any")["shapes"]
    return {name: shape for name, shape in read.items() if name != "sim" or "sim" in map(str.lower, written)}


def largest(shape: Mapping[str, int | Range]) -> dict[str, int]:
    return {name: size.max if isinstance(size, Range) else size for name, size in shape.items()}


class Survey:
    def __init__(self, script: Script, trace: Callable[[Dims], Sample], shapes: Shapes) -> None:
        self._script, self._trace, self._given = script, trace, shapes
        self._default = largest(shapes["default"])
        self._samples: dict[tuple[int, ...], Sample | InputError] = {}
        self._thresholds = Text(script.function).thresholds

    def attempt(self, dims: Dims, ranks: int) -> Sample | InputError:
        if (key := (*dims.values(), ranks)) not in self._samples:
            try:
                self._samples[key] = self._trace({**dims, "ranks": ranks})
            except InputError as error:
                self._samples[key] = error
        return self._samples[key]

    def required(self, name: str, dims: Dims, ranks: int) -> Sample:
        if isinstance(sample := self.attempt(dims, ranks), Sample):
            return sample
        if name == "default" and dims == self._default:
            raise sample
        sizes = ", ".join(f"{key}={size}" for key, size in dims.items())
        raise InputError(f"{sample}\nThat was at the shape {name!r} ({sizes}), with {ranks} ranks. Mend SHAPES.")

    def _like(self, dims: Dims, model: Dims, counts: Sequence[int]) -> list[Sample]:
        """A sample for each count, if the step takes the same way at `dims` as at `model`, and else none."""
        found = []
        for ranks in reversed(counts):
            sample, other = self.attempt(dims, ranks), self.attempt(model, ranks)
            if not (isinstance(sample, Sample) and isinstance(other, Sample) and sample.is_like(other)):
                return []
            if any(0 in shape for shape in sample.shapes) and not any(0 in shape for shape in other.shapes):
                return []
            found.append(sample)
        return found[::-1]

    def named(self, counts: Sequence[int]) -> Plan:
        """The shapes as the user gave them, and a small one. Raises InputError."""
        shapes = dict(self._given)
        samples = [self.required("default", self._default, ranks) for ranks in counts]
        if "sim" not in shapes:
            shapes["sim"] = dict(self._small(counts))
        for name, shape in shapes.items():
            top = largest(shape)
            spans = {key: size for key, size in shape.items() if isinstance(size, Range)}
            probes = [top | {key: size} for key, span in spans.items() for size in self._telling(span)]
            samples += [self.required(name, dims, ranks) for dims in (top, *probes) for ranks in counts]
        return Plan(shapes, tuple(counts), tuple(dict.fromkeys(samples)), tuple(self._default))

    def _small(self, counts: Sequence[int]) -> Dims:
        """Shrinks the largest dimensions first, while the step stays the same and its rows stay whole vectors."""
        dims, ranks = dict(self._default), counts[-1]
        model = current = self.required("default", dims, ranks)

        def keeps_form(sample: Sample) -> bool:
            if [trace.structure for trace in sample.traces] != [trace.structure for trace in model.traces]:
                return False
            if not sample.head_dims <= set(FUSED_HEAD_DIMS) or sample.largest < min(_TELLING_TENSOR, model.largest):
                return False
            pairs = zip(sample.shapes, model.shapes, strict=True)
            rows_fit = all(not (new[-1] % 8 and old[-1] % 8 == 0 and old[-1] > 64) for new, old in pairs if new)
            pairs = zip(sample.shapes, model.shapes, strict=True)
            return rows_fit and all(n >= min(o, 2) for new, old in pairs for n, o in zip(new, old, strict=True))

        for again in (False, True):
            for name in sorted(dims, key=lambda name: -dims[name]):
                if again and current.largest <= _SMALL_TENSOR:
                    break
                least = 4 * ranks if name == next(iter(dims)) else 32 if dims[name] >= 512 else ranks
                odd = dims[name] // (dims[name] & -dims[name] or 1)
                sizes = {unit << bits for unit in (1, odd if odd < 8 else 1, ranks) for bits in range(12)}
                for size in sorted(size for size in sizes if least <= size < dims[name] and size % ranks == 0)[:9]:
                    found = self._like(dims | {name: size}, self._default, [ranks])
                    if found and keeps_form(found[0]) and self._like(dims | {name: size}, self._default, counts):
                        dims[name], current = size, found[0]
                        break
        if current.largest > MAX_SIM_ELEMENTS:
            example = ", ".join(f'"{name}": {min(size, 32)}' for name, size in dims.items())
            cure = f'Add one, such as SHAPES = {{"sim": {{{example}}}}}.'
            raise InputError(
                f"{self._script.place()}: the simulator needs a small shape, and none was found. "
                + (cure if dims else "Give example_inputs a keyword for each size, such as `tokens=4096`.")
            )
        return dims

    def widened(self, plan: Plan) -> Plan:
        """With samples beyond the shapes, so that formulas follow every dimension that leaves the step's way alone."""
        default, last = self._default, plan.counts[-1:]
        if plan.samples[0].drawn and plan.samples[0].largest > MAX_SIM_ELEMENTS:
            return plan  # their inputs would have up to hundreds of times the default's size
        free = [name for name in default if default[name]]
        if not self._like(default | {name: 2 * default[name] for name in free}, default, last):
            free = [name for name in free if self._like(default | {name: 2 * default[name]}, default, last)]
        big = default | {name: 2 * default[name] for name in free}
        samples = [*plan.samples, *self._like(big, default, plan.counts)]
        chance = random.Random(0)
        for ranks in plan.counts:
            others = [big | {name: 3 * default[name]} for name in free]
            others += [
                big | {n: chance.choice((2, 3, 4, 5, 7)) * default[n] for n in free} for _ in range(2 * len(free))
            ]
            samples += [sample for dims in others for sample in self._like(dims, default, [ranks])]
        pinned = tuple(name for name in default if name not in free)
        return dataclasses.replace(plan, samples=tuple(dict.fromkeys(samples)), pinned=pinned)

    def with_other_count(self, plan: Plan) -> Plan | None:
        """Samples at a second number of ranks, if the step is the same there, let formulas say `hidden / ranks`."""
        structures = {trace.structure for trace in plan.samples[0].traces}
        other = 4 if plan.counts == (2,) else 2
        sample = self.attempt(self._default, other) if len(plan.counts) == len(structures) == 1 else None
        if not isinstance(sample, Sample) or {trace.structure for trace in sample.traces} != structures:
            return None
        sizes = [{name: each.dims[name] for name in self._default} for each in plan.samples]
        more = self._like(max(sizes, key=lambda dims: math.prod(dims.values())), self._default, [other])
        return dataclasses.replace(plan, samples=tuple(dict.fromkeys([*plan.samples, sample, *more])))

    def ranges(self, plan: Plan, constant: Callable[[Sample], object]) -> Iterator[Plan]:
        """With the first dimension as a range, from the finest step that the function accepts to coarser ones.

        `constant` gives what must not vary with it.
        """
        name = next(iter(self._default), None)
        if name is None or isinstance(plan.shapes["default"][name], Range):
            return
        top = self._default[name]
        small = [step for step in range(1, math.isqrt(top) + 1) if top % step == 0]
        for step in sorted({*small, *(top // step for step in small)} - {top}):
            shapes, samples = dict(plan.shapes), list(plan.samples)
            for key in ("default", "sim"):
                if found := self._range(plan.shapes[key], name, step, plan.counts):
                    shapes[key] = {**shapes[key], name: found[0]}
                    samples += found[1]
                elif key == "default":
                    break
                if found and len({repr(constant(each)) for each in found[1]}) > len(plan.counts):
                    return
            else:
                pinned = tuple(each for each in plan.pinned if each != name)
                yield Plan(shapes, plan.counts, tuple(dict.fromkeys(samples)), pinned)

    def _range(
        self, shape: Mapping[str, int | Range], name: str, step: int, counts: Sequence[int]
    ) -> tuple[Range, list[Sample]] | None:
        dims = largest(shape)
        if isinstance(shape[name], Range) or dims[name] % step or dims[name] <= step:
            return None

        def at(size: int, counts: Sequence[int] = counts) -> list[Sample]:
            return self._like(dims | {name: size}, dims, counts)

        nearest = [dims[name] - times * step for times in (1, 0, 2) if dims[name] > times * step]
        if not all(at(size, counts[-1:]) for size in nearest):
            return None
        inputs = [str(at(size, counts[-1:])[0].input_shapes) for size in nearest]
        if len(set(inputs)) < len(inputs):  # as with `tokens // ranks`, where a coarser step leaves nothing out
            return None
        sizes = self._telling(Range(min=step, max=dims[name], step=step))
        refused = [size for size in sizes if not at(size)]
        if refused != sizes[: len(refused)]:
            return None
        low, high = max(refused, default=0), sizes[len(refused)]
        while high - low > step:
            middle = (low + high) // step // 2 * step
            low, high = (low, middle) if at(middle) else (middle, high)
        samples = [sample for size in {high, *sizes[len(refused) :]} for sample in at(size)]
        return (Range(min=high, max=dims[name], step=step), samples) if high < dims[name] else None

    def _telling(self, span: Range) -> list[int]:
        """Both ends, some between, and those beside a number that the code compares with."""
        values = span.values
        places = {0, 1, 2, math.isqrt(len(values)) | 2, len(values) // 2 - 2, len(values) - 2, len(values) - 1}
        for threshold in sorted(each for each in self._thresholds if span.min <= each <= span.max)[:8]:
            places |= {(threshold - span.min) // span.step + beside for beside in (0, 1)}
        return [values[place] for place in sorted(places) if 0 <= place < len(values)]
