"""From the user's function to the files of a workload."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cuco_ray.codegen.baseline import baseline_source
from cuco_ray.errors import InputError
from cuco_ray.frontends.torch import Translation, Unlowerable
from cuco_ray.frontends.torch.fitting import Unfit
from cuco_ray.frontends.torch.lowering import lower
from cuco_ray.frontends.torch.manifest import manifest_text, workload_of
from cuco_ray.frontends.torch.observing import Observer
from cuco_ray.frontends.torch.operations import Sample, Unlowered
from cuco_ray.frontends.torch.signature import Signature
from cuco_ray.frontends.torch.source import Text
from cuco_ray.frontends.torch.stored import trace_text
from cuco_ray.frontends.torch.survey import Plan, Survey, given_shapes, largest
from cuco_ray.frontends.torch.tracing import Tracer
from cuco_ray.frontends.torch.variants import Symbolic, generalize
from cuco_ray.judge.pytorch.faults import Unrunnable, Unsupported
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.model.function import Function
from cuco_ray.model.graph import StepGraph
from cuco_ray.model.size import Size
from cuco_ray.model.source import MAX_SOURCE_BYTES
from cuco_ray.model.workload import Range, Workload

USUAL_RANKS = (2, 4)
_RANGE_TRIES = 5
_TRITON = "launches a Triton kernel, which cannot be traced. Write it with PyTorch's operations."


@dataclass(frozen=True)
class _Fit:
    plan: Plan
    signature: Signature
    variants: list[Symbolic]


def translate_function(function: Function, folder: Path, ranks: int | None) -> Translation:
    text, counts = Text(function), (ranks,) if ranks else USUAL_RANKS
    try:
        script = Script(function, counts[0], folder)
        fit = _best_fit(script, Survey(script, Tracer(script), given_shapes(script)), counts)
    except InputError as error:
        if text.triton_launch and not isinstance(error.__cause__, Unrunnable):
            raise Unlowerable(f"{folder / function.file}:{text.triton_launch}: {_TRITON}") from None
        if type(error.__cause__) is Unsupported:
            raise Unlowerable(str(error)) from error.__cause__
        raise
    tensors = fit.signature.inputs | fit.signature.outputs
    try:
        variants = tuple(lower(one.operations, one.domain, one.when, tensors, text.variables) for one in fit.variants)
    except Unlowered as error:
        raise Unlowerable(f"{script.place(error.line)}: {error}") from None
    workload = workload_of(script, fit.plan, fit.signature, StepGraph(variants=variants))
    baseline = baseline_source(workload)
    if len(baseline.encode()) > MAX_SOURCE_BYTES * 7 // 8:  # the fast path adds to it
        raise Unlowerable(
            f"{script.place()}: its baseline would have {len(baseline) >> 10} KiB, and the limit is "
            f"{MAX_SOURCE_BYTES >> 10}. Split the step, or write its loops as operations on tensors."
        )
    return Translation(files_of(workload.model_copy(update={"baseline": baseline})), _notes(fit.plan, counts))


def outline_function(function: Function, folder: Path, ranks: int | None) -> Workload:
    """It is run around a small shape only, and the formulas found there must give the inputs of the others."""
    counts = (ranks,) if ranks else USUAL_RANKS
    script = Script(function, counts[0], folder)
    observer, given = Observer(script), given_shapes(script)
    cheap = Survey(script, observer.inputs, given)
    shapes = cheap.named(counts[:1] if "sim" in given else counts).shapes
    fit = _best_fit(script, Survey(script, observer, dict.fromkeys(("default", "sim"), shapes["sim"])), counts)
    shapes["sim"] = fit.plan.shapes["sim"]
    for name, span in fit.plan.shapes["default"].items():
        top = shapes["default"][name]
        if isinstance(span, Range) and isinstance(top, int) and top > span.min and top % span.step == 0:
            shapes["default"] = {**shapes["default"], name: span.model_copy(update={"max": top})}
    for (name, shape), count in itertools.product(shapes.items(), fit.plan.counts):
        dims = largest(shape)
        for rank, trace in enumerate(cheap.required(name, dims, count).traces):
            for each in trace.operations:
                spec = fit.signature.inputs.get(fit.signature.names[count, rank].get(each.args[0], ""))
                if spec is None or [Size.parse(text).evaluate(dims | {"ranks": count}) for text in spec.shape] != list(
                    each.outs[0][1]
                ):
                    raise _unfit(script)
    return workload_of(script, dataclasses.replace(fit.plan, shapes=shapes), fit.signature, None)


def files_of(workload: Workload) -> dict[str, str]:
    function = workload.function
    assert function
    return {
        "workload.yaml": manifest_text(workload),
        "baseline.cu": workload.baseline,
        function.file: function.source,
        **function.modules,
        "trace.json": trace_text(function, workload.step_graph),
    }


def _best_fit(script: Script, survey: Survey, counts: Sequence[int]) -> _Fit:
    """For all the counts that the function accepts, and as many sizes as formulas can be found for."""
    returned = Text(script.function).returned

    def fitted(plan: Plan | None) -> _Fit | None:
        with contextlib.suppress(Unfit):
            if plan:
                signature = Signature(plan, returned)
                return _Fit(plan, signature, generalize(plan, signature.names))
        return None

    errors = []
    for some in dict.fromkeys([tuple(counts), *((count,) for count in counts)]):
        try:
            named = survey.named(some)
        except InputError as error:
            if isinstance(error.__cause__, Unsupported):
                raise
            errors.append(error)
            continue
        if fit := fitted(survey.widened(named)) or fitted(named):
            weights = script.declared("WEIGHTS", fit.signature.inputs)

            def of_weights(sample: Sample, fit: _Fit = fit, weights: set[str] = weights) -> object:
                names = fit.signature.names[sample.dims["ranks"], 0]
                inputs = (each for each in sample.traces[0].operations if each.name == "input")
                return [each.outs for each in inputs if names[each.args[0]] in weights]

            ranges = itertools.islice(survey.ranges(fit.plan, of_weights), _RANGE_TRIES)
            fit = next(filter(None, map(fitted, ranges)), fit)
            return fitted(survey.with_other_count(fit.plan)) or fit
    raise (errors or [_unfit(script)])[0]


def _unfit(script: Script) -> InputError:
    return InputError(
        f"{script.place()}: the step's arguments or results change their number or type between the shapes, or no "
        "formula gives its sizes over a range. Give SHAPES plain sizes, at which the step has the same tensors."
    )


def _notes(plan: Plan, counts: Sequence[int]) -> list[str]:
    notes = []
    if len(plan.counts) < len(counts):
        notes.append(f"The workload is for {plan.counts[0]} ranks only. For another number, give --ranks.")
    first = next(iter(plan.shapes["default"]), None)
    if first and first not in plan.ranged:
        notes.append(f"{first} does not vary: at other sizes the step fails, or takes another way through its code.")
    if pinned := [name for name in plan.pinned if name != first]:
        notes.append(f"baseline.cu holds only for these values of {', '.join(pinned)}. To add a shape, use SHAPES.")
    return notes
