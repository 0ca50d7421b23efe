"""g++, and what is built with it once: the runtime, and the stand-ins for CUDA and NCCL as a precompiled header."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache as memoised
from pathlib import Path

from cuco_ray.backends import cache, process
from cuco_ray.backends.sim import wire
from cuco_ray.backends.sim.rewrite import to_cpp
from cuco_ray.errors import SetupError

HERE = Path(__file__).parent

# ThreadSanitizer's instrumentation reports each access to our runtime; its own library is never linked.
KERNEL_FLAGS = (
    *("-std=c++20", "-O1", "-g1", "-w", "-fPIC", "-pipe", "-DCUCO_SIM", "-U_FORTIFY_SOURCE"),
    *("-fsanitize=thread", "-fsanitize-coverage=trace-pc"),
    *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
    *("-fno-builtin-memcpy", "-fno-builtin-memmove", "-fno-builtin-memset", "-fno-extern-tls-init"),
    *("-fvisibility=hidden", "-fno-gnu-unique", "-fno-strict-aliasing", "-fwrapv", "-fno-math-errno"),
    "-fno-tree-sra",  # it would split a float4's access into four, each of them aligned
    *("-fno-stack-protector", "-fdiagnostics-plain-output"),
    {"x86_64": "-mtls-dialect=gnu", "aarch64": "-mtls-dialect=trad"}.get(os.uname().machine, "-fPIC"),
)
WRAPPED = ("__tls_get_addr", "memcpy", "memmove", "memset", "exit", "__assert_fail")

_RUNTIME_FLAGS = ("-std=c++20", "-O2", "-D__host__=", "-D__device__=")
_STANDARD_HEADERS = """
    algorithm array cmath cstdint cstdio cstring deque functional map memory queue set string unordered_map
    unordered_set utility vector
"""
# These files of the runtime are one unit, so that the hooks inline what they call.
_HOOKS = ("barriers", "clock", "memory", "ordering", "races", "scheduler")

# The prelude has all that these would declare.
_EMPTY_HEADERS = """
    cuda.h cuda_runtime.h cuda_runtime_api.h cudaTypedefs.h device_launch_parameters.h driver_types.h vector_types.h
    vector_functions.h math_constants.h cuda_fp16.h cuda_bf16.h cuda_fp8.h cuda_pipeline.h cuda_pipeline_primitives.h
    mma.h cublas_v2.h nccl.h nccl_device.h cooperative_groups.h cooperative_groups/reduce.h
    cooperative_groups/memcpy_async.h cuda/atomic cuda/barrier cuda/cmath
    cuda/pipeline cuda/std/atomic cuda/std/array cuda/std/bit
    cuda/std/cmath cuda/std/cstddef cuda/std/cstdint cuda/std/limits cuda/std/type_traits cuda/std/utility
"""


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    runtime: Path
    stand_ins: Path  # a folder with prelude.h
    parts: Path  # a folder with cuco_ray/*.cuh as plain C++


def prepare() -> Toolchain:
    return _prepare(cache.root(), os.environ.get("PATH"))


@memoised
def _prepare(_cache_root: Path, search_path: str | None) -> Toolchain:
    compiler = shutil.which("g++", path=search_path)
    if compiler is None or sys.platform != "linux":
        raise SetupError("The simulator needs Linux and g++ 11 or later. Install it, as with `apt install g++`.")
    real = Path(compiler).resolve()
    version = f"{real} {real.stat().st_mtime_ns}"
    identity, records = [version, cache.folder_digest(HERE / "include")], wire.header()

    def build(folder: Path, *arguments: str | Path) -> None:
        done = process.run([compiler, f"-I{HERE / 'include'}", *arguments], seconds=900, cwd=folder)
        if done.code != 0:
            raise SetupError(
                f"The simulator does not build with {real}; it needs g++ 11 or later.\n{done.output[-3000:]}"
            )

    def fill_standard(folder: Path) -> None:
        (folder / "standard.h").write_text("".join(f"#include <{name}>\n" for name in _STANDARD_HEADERS.split()))
        build(folder, *_RUNTIME_FLAGS, "-x", "c++-header", "standard.h")

    def fill_runtime(folder: Path) -> None:
        standard = cache.entry(
            "sim-standard", cache.digest([version, *_RUNTIME_FLAGS, _STANDARD_HEADERS]), fill_standard
        )

        def unit(sources: list[Path]) -> Path:
            def fill(into: Path) -> None:
                _write_empty_headers(into)
                (into / "records.h").write_text(records)
                names = ["cuco_sim/calls.h", *(path.name for path in sources)]
                (into / "unit.cpp").write_text("".join(f"#include <{name}>\n" for name in names))
                includes = ["-I.", f"-I{HERE / 'runtime'}", f"-I{cache.INCLUDE}", "-include", standard / "standard.h"]
                build(into, *_RUNTIME_FLAGS, *includes, "-c", "unit.cpp")

            key = cache.digest([standard.name, records, *_with_includes(sources)])
            return cache.entry("sim-unit", key, fill) / "unit.o"

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            build(folder, *pool.map(unit, _units()), "-rdynamic", "-ldl", "-o", "simulator")

    def fill_stand_ins(folder: Path) -> None:
        _write_empty_headers(folder)
        shutil.copy(HERE / "include/cuco_sim/prelude.h", folder)
        build(folder, *KERNEL_FLAGS, "-x", "c++-header", HERE / "include/cuco_sim/prelude.h", "-o", "prelude.h.gch")

    def fill_parts(folder: Path) -> None:
        (folder / "cuco_ray").mkdir()
        for path in (cache.INCLUDE / "cuco_ray").glob("*.*h"):
            (folder / "cuco_ray" / path.name).write_text(to_cpp(path.read_text()))

    context = (cache.INCLUDE / "cuco_ray/context.cuh").read_text()
    runtime_key = cache.digest([*identity, cache.folder_digest(HERE / "runtime"), context, records])
    parts_key = cache.digest([cache.folder_digest(cache.INCLUDE), (HERE / "rewrite.py").read_text()])
    try:
        with ThreadPoolExecutor() as pool:
            runtime = pool.submit(cache.entry, "sim-runtime", runtime_key, fill_runtime)
            stand_ins = cache.entry(
                "sim-headers", cache.digest([*identity, str(HERE), *KERNEL_FLAGS, _EMPTY_HEADERS]), fill_stand_ins
            )
            return Toolchain(
                compiler, runtime.result() / "simulator", stand_ins, cache.entry("sim-parts", parts_key, fill_parts)
            )
    except OSError as error:
        raise SetupError(
            f"Cannot write to the compile cache: {error}. Set CUCO_RAY_CACHE to another folder."
        ) from error


def _write_empty_headers(folder: Path) -> None:
    for name in _EMPTY_HEADERS.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def _units() -> list[list[Path]]:
    sources = sorted((HERE / "runtime").glob("*.cpp"))
    return [[path for path in sources if path.stem in _HOOKS], *([path] for path in sources if path.stem not in _HOOKS)]


def _with_includes(sources: list[Path]) -> list[str]:
    """The text of each source and of each of our headers that they include, at any depth."""
    paths, texts = list(sources), []
    for path in paths:
        texts.append(path.read_text())
        for name in re.findall(r'#include [<"]([^>"]+)', texts[-1]):
            places = (folder / name for folder in (path.parent, HERE / "include", cache.INCLUDE))
            paths += [place for place in places if place.is_file() and place not in paths]
    return texts
