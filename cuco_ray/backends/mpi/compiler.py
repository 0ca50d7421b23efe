"""nvcc, with MPI's flags and the cache."""

import shlex
from functools import cache as remembered
from pathlib import Path

from cuco_ray.backends import building, headers, process
from cuco_ray.backends.cuda import toolchain
from cuco_ray.backends.interface import Build
from cuco_ray.backends.mpi.launch import find_tool
from cuco_ray.errors import SetupError
from cuco_ray.judge.compile_errors import first_errors
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict


@remembered
def _mpi_flags() -> tuple[str, ...]:
    shown = process.run([find_tool("mpicc"), "-show"], seconds=60)
    if shown.code != 0:
        raise SetupError(f"`mpicc -show` failed: {shown.output[-500:]}")
    flags = [word for word in shlex.split(shown.output) if word.startswith(("-I", "-L", "-l"))]
    paths = [f"-Xlinker=-rpath={word[2:]}" for word in flags if word.startswith("-L")]
    return (*flags, *paths, "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX")


def compile_program(job: Job, arch: str, source: str) -> Build | Verdict:
    tools = toolchain.find()
    libraries = ("cublas", "cublasLt") if "cublas" in "".join([source, *job.workload.headers.values()]) else ()
    flags = [*tools.compile_flags(arch), "-I.", *_mpi_flags(), *tools.link_flags(*libraries)]
    compiled = building.compile_cached(
        job,
        "mpi",
        [tools.identity, *flags],
        files={**headers.included(source, job), "kernel.cu": source},
        commands=[[tools.nvcc, "kernel.cu", "-o", building.PRODUCT, *flags]],
        read=[*tools.folders, *(Path(flag[2:]) for flag in _mpi_flags() if flag.startswith(("-I", "-L")))],
    )
    if isinstance(compiled, Verdict):
        return compiled
    if compiled.binary is None:
        return Verdict.rejected("build", "compile error", first_errors(compiled.log, source))
    return Build(source, compiled.binary)
