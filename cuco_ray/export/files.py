"""Writes the files of an export."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import cuco_ray
from cuco_ray import backends, templating, wording
from cuco_ray.backends import headers
from cuco_ray.errors import InputError
from cuco_ray.export import interface, original, samples, sizes
from cuco_ray.export.call import Call
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.source import code_only, uses_gin
from cuco_ray.model.verdict import Verdict

_HERE = Path(__file__).parent
_SIMULATED_ARCH = "sm_90a"


def doubt(job: Job, verdict: Verdict) -> str:
    """Why the kernel may not be called verified, if so."""
    if not backends.of(job).uses_gpus:
        return "it has never run on a GPU, only on the simulator"
    return "" if verdict.verified else "the simulator has not checked it for races"


def render(job: Job, hardware: Hardware, source: str, verdict: Verdict, name: str) -> dict[str, bytes]:
    workload, package = job.workload, f"python/{name}"
    sources = {"kernel.cu": source, "baseline.cu": workload.baseline}
    kernel = sources | headers.included("\n".join([*sources.values(), "#include <cuco_ray/context.cuh>"]), job)
    api = interface.describe(job, verdict)
    data, tables = samples.make(workload, [dim.name for dim in api.dims], api.shapes)

    environment = templating.environment(_HERE / "templates")
    environment.globals.update(_facts(job, hardware, source, verdict, kernel), api=api, name=name, samples=tables)
    texts = {f"kernel/{path}": text for path, text in kernel.items()}
    for template in environment.list_templates():
        path = template.removesuffix(".j2").replace("NAME", name)
        is_template = template.endswith(".j2")
        texts[path] = environment.get_template(template).render() if is_template else _read("templates", template)
    texts |= {f"{package}/_runtime/{path.name}": _read(path) for path in _HERE.glob("runtime/*.py")}
    if workload.function:
        own = original.files(workload.function, f"{name}._original")
        texts |= {f"{package}/_original/{path}": text for path, text in own.items()}
    elif workload.reference:
        texts[f"{package}/_reference.py"] = workload.reference
    texts["verified.json"] = json.dumps(_statement(job, hardware, verdict), indent=2, ensure_ascii=False) + "\n"
    return {path: text.encode(errors="replace") for path, text in texts.items()} | {f"{package}/samples.bin": data}


def _read(*path: str | Path) -> str:
    return _HERE.joinpath(*path).read_text(encoding="utf-8")


def _facts(job: Job, hardware: Hardware, source: str, verdict: Verdict, kernel: dict[str, str]) -> dict[str, Any]:
    workload, on_gpu = job.workload, backends.of(job).uses_gpus
    arch = hardware.arch if on_gpu else _SIMULATED_ARCH
    users_code = [source, *(text for path, text in headers.included(source, job).items() if path in workload.headers)]
    constants = [spec for spec in workload.inputs.values() if spec.constant]
    has_prepare = any(re.search(r"\bprepare\s*\(", code_only(text)) for text in users_code)
    dims = list(workload.shapes[job.shapes[0]])
    return {
        "job": job,
        "workload": workload,
        "function": workload.function,
        "call": Call(workload, job.shapes[0]),
        "hardware": hardware,
        "verdict": verdict,
        "wording": wording,
        "python": lambda expression: sizes.as_code(expression, dims),
        "version": f"1+{verdict.source_hash[:12]}",
        "on_gpu": on_gpu,
        "doubt": doubt(job, verdict),
        "arch": arch,
        "capability": int(re.sub(r"\D", "", arch)),
        "nccl_requirement": f"=={hardware.nccl}" if on_gpu and hardware.nccl else ">=2.30",
        "gin": any(map(uses_gin, users_code)),
        "cublas": any("cublas" in text for text in kernel.values()),
        "prepares": any(has_prepare or not spec.ordinary for spec in constants),
    }


def _statement(job: Job, hardware: Hardware, verdict: Verdict) -> dict[str, Any]:
    return {
        "cuco_ray": cuco_ray.__version__,
        "workload": job.workload.name,
        "verified": not doubt(job, verdict),
        "on_gpu": backends.of(job).uses_gpus,
        "graph": job.workload.graph,
        "sm_budget": job.sms,
        "hardware": hardware.model_dump(mode="json"),
        "shapes": job.workload.model_dump(mode="json", include={"shapes"})["shapes"],
        "verdict": verdict.model_dump(mode="json"),
    }


def require_empty(target: Path) -> Path:
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} exists and is not an empty folder. Remove it, or name another with --out.")
    except OSError as error:
        raise _unwritable(target, error) from None
    return target


def write(files: dict[str, bytes], target: Path) -> None:
    """Overwrites nothing, and leaves no half of an export if the disk fills up."""
    require_empty(target)
    if outside := [name for name in files if ".." in Path(name).parts]:
        raise InputError(f"{outside[0]} would lie outside the export. Move that file into the workload's folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=".draft-") as draft:
            for name, data in files.items():
                path = Path(draft, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            for path in Path(draft).iterdir():
                shutil.move(path, target)
    except OSError as error:
        raise _unwritable(target, error) from None


def _unwritable(target: Path, error: OSError) -> InputError:
    return InputError(f"{target}: cannot be written: {error.strerror}. Name another folder with --out.")
