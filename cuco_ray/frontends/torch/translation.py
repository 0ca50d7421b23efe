"""From the user's function to the files of a workload."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cuco_ray.codegen.baseline import baseline_source
from cuco_ray.errors import InputError
from cuco_ray.frontends.torch import Translation
from cuco_ray.frontends.torch.fitting import Unfit
from cuco_ray.frontends.torch.lowering import lower
from cuco_ray.frontends.torch.manifest import declared, manifest_text, workload_of
from cuco_ray.frontends.torch.operations import Sample, Unlowered
from cuco_ray.frontends.torch.signature import Signature
from cuco_ray.frontends.torch.source import Text
from cuco_ray.frontends.torch.stored import trace_text
from cuco_ray.frontends.torch.survey import Plan, Survey, given_shapes
from cuco_ray.frontends.torch.tracing import Tracer
from cuco_ray.frontends.torch.variants import Symbolic, generalize
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.model.function import Function
from cuco_ray.model.graph import StepGraph
from cuco_ray.model.source import MAX_SOURCE_BYTES
from cuco_ray.model.workload import Workload

USUAL_RANKS = (2, 4)
_RANGE_TRIES = 5


@dataclass(frozen=True)
class _Fit:
    plan: Plan
    signature: Signature
    variants: list[Symbolic]


def translate_function(function: Function, folder: Path, ranks: int | None) -> Translation:
    script, text = Script(function, folder), Text(function)
    survey = Survey(script, Tracer(script), given_shapes(script))
    fit = _best_fit(script, survey, (ranks,) if ranks else USUAL_RANKS)
    tensors = fit.signature.inputs | fit.signature.outputs
    try:
        variants = tuple(
            lower(each.operations, each.domain, each.when, tensors, text.variables) for each in fit.variants
        )
    except Unlowered as error:
        raise InputError(f"{script.place(error.line)}: {error}") from None
    workload = workload_of(script, fit.plan, fit.signature, StepGraph(variants=variants))
    baseline = baseline_source(workload)
    if len(baseline.encode()) > MAX_SOURCE_BYTES * 7 // 8:  # the fast path adds to it
        raise InputError(
            f"{script.place()}: its baseline would have {len(baseline) >> 10} KiB, and the limit is "
            f"{MAX_SOURCE_BYTES >> 10}. Split the step, or write its loops as operations on tensors."
        )
    return Translation(files_of(workload.model_copy(update={"baseline": baseline})), _notes(fit.plan))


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
            errors.append(error)
            continue
        if fit := fitted(survey.widened(named)) or fitted(named):
            weights = declared(script, "WEIGHTS", fit.signature.inputs)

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


def _notes(plan: Plan) -> list[str]:
    notes = []
    first = next(iter(plan.shapes["default"]), None)
    if first and first not in plan.ranged:
        notes.append(f"{first} does not vary: at other sizes the step fails, or takes another way through its code.")
    if pinned := [name for name in plan.pinned if name != first]:
        notes.append(f"baseline.cu holds only for these values of {', '.join(pinned)}. To add a shape, use SHAPES.")
    return notes
