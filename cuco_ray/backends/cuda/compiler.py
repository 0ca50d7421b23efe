"""nvcc, with no GPU and a cache: kernels become shared objects, and the runner is built once."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from cuco_ray import parts
from cuco_ray.backends import building, cache, headers, process
from cuco_ray.backends.cuda import imports, toolchain
from cuco_ray.backends.cuda.host_knobs import HostKnobs
from cuco_ray.backends.cuda.passes import side_by_side
from cuco_ray.backends.interface import Build
from cuco_ray.errors import SetupError
from cuco_ray.judge.compile_errors import first_errors
from cuco_ray.model.job import Job
from cuco_ray.model.source import uses_gin
from cuco_ray.model.verdict import Verdict

# These GIN transports need a NIC, and leaving them out makes a GIN kernel compile three times faster.
_PROXY_GIN_ONLY = [f"-DNCCL_GIN_{transport}_ENABLE=0" for transport in ("GDAKI", "GPI", "EFA_GDA")]
# EFA's calls printf, and ptxas then serialises every wgmma in the kernel. A runner asks for the proxy there.
_NATIVE_GIN = ["-DNCCL_GIN_EFA_GDA_ENABLE=0"]
_WORTH_KNOWING = re.compile(r"\b[1-9]\d* bytes spill stores, \d+ bytes spill loads|Potential Performance Loss: .*")
_RESOURCES = re.compile(r"Compiling entry function '(\w+)'.*?(\d+ bytes spill stores).*?Used ([^\n]*)", re.DOTALL)


def compile_kernel(
    job: Job, arch: str, source: str, *, native_gin: bool = False, tuning: bool = False, urgent: bool = False
) -> Build | Verdict:
    """For `tuning`, host knobs become variables. Host code can tell, as by the order in which globals are set.

    An `urgent` build takes two cores, so it is not for a time at which kernels are being timed.
    """
    if tuning and (knobs := HostKnobs.of(source)).values:
        built = _compile(job, arch, knobs.source, native_gin, urgent)
        if isinstance(built, Build):
            return replace(built, source=source, binary=knobs.set_in(built.binary))
        if built.cause != "compile error":
            return built
    return _compile(job, arch, source, native_gin, urgent)


def _compile(job: Job, arch: str, source: str, native_gin: bool, urgent: bool) -> Build | Verdict:
    tools, included = toolchain.find(), headers.included(source, job)
    users_code = [source, *(text for name, text in included.items() if name in job.workload.headers)]
    options = _NATIVE_GIN if native_gin and any(map(uses_gin, users_code)) else _PROXY_GIN_ONLY
    options = [*options, "-shared", "-Xptxas=-v", "-Xcompiler=-fPIC,-fno-gnu-unique,-fvisibility=hidden"]
    options += ["-DNVTX_DISABLE", "-Xcompiler=-ffunction-sections"]  # NVTX and unreached code then import nothing
    options += ["-Xlinker=--as-needed,--gc-sections," + ",".join(f"--wrap={name}" for name in imports.wrapped())]
    flags = [*tools.compile_flags(arch), *options, *tools.link_flags("cublas", "cublasLt")]
    command: process.Command = [tools.nvcc, "kernel.cu", "-o", building.PRODUCT, "-I.", *flags]
    compiled = building.compile_cached(
        job,
        "nvcc",
        [tools.identity, arch, *options],
        files={**included, "kernel.cu": source},
        commands=[side_by_side(*command) if urgent else command],
        read=tools.folders,
    )
    if isinstance(compiled, Verdict):
        return compiled
    if compiled.binary is None:
        return Verdict.rejected("build", "compile error", first_errors(compiled.log, source))
    if breach := imports.breach(compiled.binary):
        return Verdict.rejected("contract", "contract", breach)
    warnings = dict.fromkeys(
        re.sub(r" (in|for) (the )?function '.*", "", note) for note in _WORTH_KNOWING.findall(compiled.log)
    )
    resources = tuple(f"{name}: {used}, {spills}" for name, spills, used in _RESOURCES.findall(compiled.log))
    return Build(source, compiled.binary, notes=tuple(f"ptxas: {note}." for note in warnings), resources=resources)


def build_runner(arch: str) -> Path:
    tools = toolchain.find()

    def nvcc(folder: Path, *arguments: str | Path) -> None:
        done = process.run([tools.nvcc, *tools.compile_flags(arch), *arguments], seconds=900, cwd=folder)
        if done.code != 0:
            raise SetupError(f"The runner does not build with {tools.identity}:\n{done.output[-3000:]}")

    def fill(folder: Path) -> None:
        sources = sorted(path for path in imports.RUNNER_SOURCE.iterdir() if path.suffix in (".cu", ".cpp"))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda path: nvcc(folder, "-c", path, f"-I{parts.FOLDER}", *_PROXY_GIN_ONLY), sources))
        objects = sorted(folder.glob("*.o"))
        exported = ["-Xlinker=--export-dynamic-symbol=__wrap_*", "-Xlinker=--export-dynamic-symbol=cuco_spare_stream"]
        nvcc(folder, *objects, "-o", "runner", *exported, *tools.link_flags(), "-ldl", "-lpthread")
        for path in objects:
            path.unlink()

    own_headers = headers.among("#include <cuco_ray/watchdog.cuh>", parts.installed()).values()
    key = cache.digest([tools.identity, arch, cache.folder_digest(imports.RUNNER_SOURCE), *own_headers])
    return cache.entry("runner", key, fill) / "runner"
