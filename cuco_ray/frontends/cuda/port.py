"""Making a workload of the user's own NCCL code."""

import re
from pathlib import Path

from cuco_ray import templating, workloads
from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.signature import Signature
from cuco_ray.frontends.cuda.step import find_step
from cuco_ray.frontends.cuda.syntax import Program
from cuco_ray.workloads import includes

_TEMPLATES = templating.environment(Path(__file__).with_name("templates"))
_MPI_INCLUDE = re.compile(r'^[ \t]*#\s*include\s*[<"]mpi\.h[>"].*\n', re.MULTILINE)


def port(path: Path) -> tuple[dict[str, str], list[str]]:
    """The workload's files, and notes on what the user must check."""
    source, headers = includes.flattened(workloads.read_source(path), path.parent)
    program = Program(source)
    step = find_step(program)
    if step is None:
        raise InputError(f"{path}: no host NCCL call moves data here. Name the file that calls, say, ncclAllReduce.")

    if not (step.is_kernel or step.is_callable):
        if "main" not in program.named:
            raise InputError(
                f"{path}:{program.line(step.function.syntax.start)}: {step.function.name} cannot be called as a step. "
                "Move its launches and NCCL calls into a plain function that takes device pointers, sizes, "
                "an ncclComm_t and a cudaStream_t."
            )
        manifest = _TEMPLATES.get_template("program.yaml.j2").render(origin=path.name)
        return {"workload.yaml": manifest, "baseline.cu": source, **headers}, _program_notes(source)

    signature = Signature(program, step)
    if not signature.outputs:
        raise InputError(
            f"{path}: {step.function.name} writes none of its pointer parameters. Pass its result's buffer."
        )
    if not step.is_kernel:
        code = _MPI_INCLUDE.sub("", step.code).strip()
        source = _TEMPLATES.get_template("baseline.cu.j2").render(code=code, name=step.qualified_name, of=signature)
    manifest = _TEMPLATES.get_template("workload.yaml.j2").render(origin=path.name, of=signature)
    files = {"workload.yaml": manifest, "baseline.cu": source, **headers}
    notes = [f"The step is {step.function.name}(), from line {program.line(step.function.syntax.start)}."]
    notes += [
        f"{tensor.name} became private scratch, which is not checked and which a winner need not fill. "
        "If your caller reads it, make it an output."
        for tensor in signature.scratch
    ]
    notes += [f"Check what is marked TODO in {name}." for name, text in files.items() if "TODO" in text]
    return files, [*notes, "There is no reference.py, so the baseline's outputs count as right."]


def _program_notes(source: str) -> list[str]:
    notes = [
        "It stays a standalone MPI program, which checks and times itself. For the full judge, move the step into a "
        "function that takes device pointers, sizes, an ncclComm_t and a cudaStream_t, and run init again."
    ]
    if not ("Verification" in source and "Time" in source):
        notes.append("Make baseline.cu print `Verification: PASS` and `Time: 12.3 ms`.")
    return notes
