"""The workload of a step: what the user declared about its tensors, their tolerances, and workload.yaml."""

import inspect
import logging
import math
import re
from typing import Any

import numpy as np
import torch
import yaml

from cuco_ray.errors import InputError
from cuco_ray.frontends.torch.signature import Signature
from cuco_ray.frontends.torch.survey import Plan
from cuco_ray.judge.pytorch.devices import CPU
from cuco_ray.judge.pytorch.reference import FunctionReference
from cuco_ray.judge.pytorch.script import Script
from cuco_ray.model import graph
from cuco_ray.model.dtypes import ITEM_SIZES, is_float
from cuco_ray.model.workload import InputSpec, OutputSpec, Workload

# A few roundings of the result. The judge adds the function's own rounding error on each step's inputs.
_RTOL = {
    "float64": 1e-10,
    "float32": 1e-5,
    "float16": 0.002,
    "bfloat16": 0.016,
    "float8_e4m3fn": 0.07,
    "float8_e5m2": 0.13,
}
_ERROR_VS_BASELINE = 2
_STEADY_VALUES = 512  # with fewer, the errors of two honest kernels differ too much for that bound
_HEADER = """\
# Written from {file}, which is the reference.
# `ordinary: false` declares a tensor symmetric, and `constant: true` declares an input a weight.
# Beyond rtol, an output may err by a multiple of the function's own rounding error.
"""


def workload_of(script: Script, plan: Plan, signature: Signature, step_graph: graph.StepGraph | None) -> Workload:
    """It has no baseline yet. Raises InputError."""
    parameters = inspect.signature(script.step).parameters.values()
    bare = inspect.Signature([each.replace(default=each.empty, annotation=each.empty) for each in parameters])
    forms = {"signature": str(bare)[1:-1], "parameters": signature.parameters, "results": signature.results}
    habits = {"caches": bool(script.remembers), "rearranged": tuple(sorted(script.rearranged))}
    function = script.function.model_copy(update=forms | habits)
    if function.hindrance:
        logging.getLogger("cuco_ray").warning("%s As it is, no winner can be exported.", function.hindrance)
    if not signature.outputs:
        raise InputError(f"{script.place()}: {function.name} returns no new tensor and updates none of its arguments.")
    weights = script.declared("WEIGHTS", signature.inputs)
    symmetric = script.declared("SYMMETRIC", signature.inputs | signature.outputs)
    for name in weights & signature.outputs.keys():
        raise InputError(f"{script.place()}: WEIGHTS names {name!r}, which the step updates. Take it out.")
    fields = {
        name: dict(spec) | {"ordinary": name not in symmetric}
        for name, spec in (signature.inputs | signature.outputs).items()
    }
    stem = function.file.removesuffix(".py") + (f"_{function.name}" if function.name != "step" else "")
    workload = Workload(
        name=re.sub(r"\W", "_", stem)[:64],
        description=" ".join((inspect.getdoc(script.step) or inspect.getdoc(script.module) or "").split())[:2000],
        ranks=plan.counts,
        graph=True,
        shapes=plan.shapes,
        roles=signature.roles,
        inputs={name: InputSpec(**fields[name], constant=name in weights) for name in signature.inputs},
        outputs={name: OutputSpec(**fields[name]) for name in signature.outputs},
        baseline="",
        function=function,
        step_graph=step_graph,
    )
    for name, spec in workload.inputs.items():
        if not all(spec.dimensions(workload.largest_dims("default", plan.counts[0]))):
            raise InputError(f"{script.place()}: example_inputs gives {name} no elements. Pass None in its place.")
    return workload.model_copy(update={"outputs": _with_tolerances(script, workload)})


def _with_tolerances(script: Script, workload: Workload) -> dict[str, OutputSpec]:
    """Runs the function at the small shape, to see which outputs are exact and which are the same on all ranks."""
    reference, rng = FunctionReference(workload, script), np.random.default_rng(0)
    exact, alike = set(workload.outputs), {name for name, spec in workload.outputs.items() if spec.role is None}
    for ranks in (*workload.ranks, *workload.ranks, workload.ranks[-1]):
        dims = workload.largest_dims("sim", ranks)
        try:
            inputs = [reference.make_inputs(np, rng, rank, dims) for rank in range(ranks)]
            pairs = reference.outputs(inputs, dims, CPU)
        except InputError as error:  # values that only the default's sizes suit, such as indices
            shape = {name: size for name, size in dims.items() if name != "ranks"}
            raise InputError(f"{error}\nThat was at {shape}. SHAPES = {{'sim': ...}} sets other sizes.") from error
        for name, (own, precise) in (item for each in pairs for item in each.items()):
            if not torch.equal(own.double().nan_to_num(), precise.double().nan_to_num()):
                exact.discard(name)
            theirs = zip((own, precise), pairs[0].get(name, ()), strict=False)
            if not (precise.nan_to_num().any() and all(torch.equal(a.double(), b.double()) for a, b in theirs)):
                alike.discard(name)
    if script.remembers:  # a cache or a workspace does no harm
        script.forget()
        for later, first in zip(pairs, reference.outputs(inputs, dims, CPU), strict=True):
            if not all(torch.allclose(later[name][1], first[name][1], equal_nan=True) for name in first):
                raise InputError(script.remembers)

    nodes = (
        [node for variant in workload.step_graph.variants for node in variant.nodes] if workload.step_graph else None
    )
    in_any_order = nodes is None or any(store.adds for node in nodes for store in getattr(node, "stores", ()))
    narrowest = min((ITEM_SIZES[spec.dtype] for spec in workload.inputs.values() if is_float(spec.dtype)), default=0)
    outputs = {}
    for name, spec in workload.outputs.items():
        # A sum of narrow floats is often exact in a wider type, but not always.
        rounds = is_float(spec.dtype) and (name not in exact or ITEM_SIZES[spec.dtype] > min(narrowest, 4))
        sizes = (spec.dimensions(workload.largest_dims(s, ranks)) for s in workload.shapes for ranks in workload.ranks)
        steady = rounds and name not in exact and min(map(math.prod, sizes)) >= _STEADY_VALUES
        update = {
            "rtol": _RTOL[spec.dtype] if rounds else 0.0,
            "error_vs_baseline": _ERROR_VS_BASELINE if steady else None,
            "same_on_all_ranks": name in alike and is_float(spec.dtype) and rounds and not in_any_order,
        }
        outputs[name] = spec.model_copy(update=update)
    return outputs


def manifest_text(workload: Workload) -> str:
    def line(value: Any) -> str:
        return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1 << 20, allow_unicode=True)[
            1:-2
        ]

    keys = ("name", "description", "ranks", "graph", "shapes", "roles", "inputs", "outputs")
    fields = workload.model_dump(mode="json", include=set(keys), exclude_defaults=True)
    for spec in (*fields.get("inputs", {}).values(), *fields["outputs"].values()):
        spec["shape"] = [int(size) if size.isdigit() else size for size in spec["shape"]]
    assert workload.function
    text = _HEADER.format(file=workload.function.file)
    for key in (key for key in keys if key in fields):
        if isinstance(fields[key], dict):
            text += f"{key}:\n" + "".join(f"  {line(name)}: {line(value)}\n" for name, value in fields[key].items())
        else:
            text += f"{key}: {line(fields[key])}\n"
    return text
