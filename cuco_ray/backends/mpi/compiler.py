"""nvcc, with MPI's flags and the cache."""

import shlex
from functools import cache as remembered
from pathlib import Path

from cuco_ray.backends import cache, process
from cuco_ray.backends.building import MAX_BINARY_BYTES, Uncached, cached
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
    tools, seconds = toolchain.find(), job.judge.compile_seconds
    libraries = ("cublas", "cublasLt") if "cublas" in "".join([source, *job.workload.headers.values()]) else ()
    flags = [*tools.compile_flags(arch), "-Iinclude", *_mpi_flags(), *tools.link_flags(*libraries)]

    def fill(folder: Path) -> None:
        # Under a kernel's file name, which is the one that `first_errors` quotes lines from.
        for name, text in {**job.workload.headers, "kernel.cu": source}.items():
            (folder / name).write_text(text, errors="replace")
        (folder / "include").symlink_to(cache.INCLUDE)
        done = process.run([tools.nvcc, "kernel.cu", "-o", "program", *flags], seconds=seconds, cwd=folder)
        (folder / "include").unlink()
        if done.code is None:
            message = f"It did not compile within {seconds:g} s (judge.compile_seconds)."
            raise Uncached(Verdict.rejected("build", "compile time", message))
        if done.code < 0:
            raise Uncached(Verdict.error("build", "machine", f"nvcc was stopped: {done.output[-500:]}", retry=True))
        if done.code > 0:
            raise Uncached(Verdict.rejected("build", "compile error", first_errors(done.output, source)))
        if (folder / "program").stat().st_size > MAX_BINARY_BYTES:
            message = f"It compiles to more than {MAX_BINARY_BYTES >> 20} MiB."
            raise Uncached(Verdict.rejected("build", "too large", message))

    key = cache.digest([tools.identity, *flags, source, *cache.included(source, job.workload.headers).values()])
    folder = cached("mpi", key, fill)
    return folder if isinstance(folder, Verdict) else Build(source, (folder / "program").read_bytes())
