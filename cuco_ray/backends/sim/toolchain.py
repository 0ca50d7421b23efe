"""g++, and what is built with it once: the runtime, and the stand-ins for CUDA and NCCL as a precompiled header."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cuco_ray import parts
from cuco_ray.backends import cache, process
from cuco_ray.backends.sim import wire
from cuco_ray.errors import SetupError

HERE = Path(__file__).parent
_INCLUDE = HERE / "include"
_PRELUDE = _INCLUDE / "cuco_sim/prelude.h"

# ThreadSanitizer's instrumentation reports each access to our runtime; its own library is never linked.
KERNEL_FLAGS = (
    *("-std=c++20", "-O1", "-g1", "-w", "-fPIC", "-pipe", "-DCUCO_SIM", "-U_FORTIFY_SOURCE"),
    *("-fsanitize=thread", "-fsanitize-coverage=trace-pc"),
    *("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"),
    *("-fno-builtin-memcpy", "-fno-builtin-memmove", "-fno-builtin-memset", "-fno-extern-tls-init"),
    *("-fvisibility=hidden", "-fno-gnu-unique", "-fno-strict-aliasing", "-fwrapv", "-fno-math-errno"),
    "-fno-tree-sra",  # it would split a float4's access into four, each of them aligned
    *("-fno-plt", "-fno-stack-protector", "-ffunction-sections", "-fdiagnostics-plain-output"),
    # These passes take long on a flattened kernel, and gain little in code that is mostly calls of hooks.
    *("-fira-region=one", "-fno-forward-propagate", "-fno-dse", "-fno-if-conversion", "-fno-if-conversion2"),
    *("-fno-cprop-registers", "-fno-shrink-wrap", "--param=sccvn-max-alias-queries-per-access=50", "-Wno-psabi"),
    {"x86_64": "-mtls-dialect=gnu", "aarch64": "-mtls-dialect=trad"}.get(os.uname().machine, "-fPIC"),
)
WRAPPED = ("__tls_get_addr", "memcpy", "memmove", "memset", "exit", "clock", "__assert_fail")

_RUNTIME_FLAGS = ("-std=c++20", "-O2", "-D__host__=", "-D__device__=")
_STANDARD_HEADERS = """
    algorithm array cmath cstdint cstdio cstring deque functional map memory queue set string unordered_map
    unordered_set utility vector
"""
# A file of the runtime is compiled on its own, but for these. In the first, the hooks inline what they call.
_JOINT_UNITS = (
    "barriers clock memory ordering races scheduler",
    "async bulk_copies mbarriers proxies tensor_maps",
    "accesses arithmetic clusters forms shared warps",
    "blas matrices tensor_cores",
    "path timeline traffic",
    "collectives copies launches library network windows",
)

# CUDA's and NCCL's headers. Most are empty, since the prelude has all that they would declare.
_EMPTY_HEADERS = """
    cuda.h cuda_runtime.h cuda_runtime_api.h cudaTypedefs.h device_launch_parameters.h driver_types.h vector_types.h
    vector_functions.h math_constants.h math_functions.h device_functions.h device_types.h builtin_types.h
    library_types.h cuda_profiler_api.h cuda_fp16.h cuda_bf16.h cuda_fp8.h cuda_pipeline.h cuda_pipeline_primitives.h
    mma.h cublas_v2.h nccl.h nccl_device.h cooperative_groups.h cooperative_groups/reduce.h cooperative_groups/scan.h
    cooperative_groups/memcpy_async.h cuda/atomic cuda/cmath cuda/pipeline cuda/std/atomic
"""
_WITHIN_STD = """
    array bit cassert cfloat climits cmath concepts cstddef cstdint functional limits numeric optional span tuple
    type_traits utility
"""
# These are read only by the kernels that include them.
_LIBRARIES = {
    "cub.h": """
        cub/block/block_load.cuh cub/block/block_reduce.cuh cub/block/block_scan.cuh cub/block/block_store.cuh
        cub/warp/warp_reduce.cuh cub/warp/warp_scan.cuh cub/util_type.cuh cuda/functional
    """,
    "cub_device.h": """
        cub/cub.cuh cub/device/device_histogram.cuh cub/device/device_radix_sort.cuh cub/device/device_reduce.cuh
        cub/device/device_scan.cuh cub/device/device_segmented_reduce.cuh cub/device/device_select.cuh
    """,
    "cublas_lt.h": "cublasLt.h",
    "cuda_ptx.h": "cuda/barrier cuda/ptx",
    "nvtx.h": "nvToolsExt.h nvtx3/nvToolsExt.h nvtx3/nvToolsExtCuda.h nvtx3/nvToolsExtCudaRt.h nvtx3/nvtx3.hpp",
}
STAND_INS = {
    **dict.fromkeys(_EMPTY_HEADERS.split(), ""),
    **{f"cuda/std/{name}": f"#include <{name}>\n" for name in _WITHIN_STD.split()},
    **{
        name: f"#include <cuco_sim/libraries/{library}>\n"
        for library, names in _LIBRARIES.items()
        for name in names.split()
    },
}


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    runtime: Path
    stand_ins: Path  # a folder with prelude.h and STAND_INS
    libraries: str  # a digest of the headers that are not precompiled

    @property
    def folders(self) -> tuple[Path, ...]:
        return self.stand_ins, _INCLUDE


def prepare() -> Toolchain:
    """Ask for each use: the cache may have lost a file."""
    builder, libraries = _builder(), cache.folder_digest(_INCLUDE / "cuco_sim/libraries")
    with ThreadPoolExecutor() as pool:
        program, stand_ins = pool.submit(builder.runtime), builder.stand_ins()
        return Toolchain(builder.compiler, program.result(), stand_ins, libraries)


def runtime() -> Path:
    """The part of `prepare` that a run needs."""
    return _builder().runtime()


def _builder() -> "_Builder":
    compiler = shutil.which("g++")
    if compiler is None or sys.platform != "linux":
        raise SetupError("The simulator needs Linux and g++ 11 or later. Install it, as with `apt install g++`.")
    real = Path(compiler).resolve()
    return _Builder(compiler, f"{real} {real.stat().st_mtime_ns}")


@dataclass(frozen=True)
class _Builder:
    compiler: str
    version: str

    def runtime(self) -> Path:
        def link(folder: Path) -> None:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                self._run(folder, *pool.map(self._unit, _units()), "-rdynamic", "-ldl", "-o", "simulator")

        return cache.entry("sim-runtime", cache.digest([self.version, *_units().values()]), link) / "simulator"

    def stand_ins(self) -> Path:
        def fill(folder: Path) -> None:
            _write(folder, STAND_INS)
            shutil.copy(_PRELUDE, folder)
            self._run(folder, *KERNEL_FLAGS, "-x", "c++-header", _PRELUDE, "-o", "prelude.h.gch")

        key = cache.digest([self.version, str(HERE), *KERNEL_FLAGS, repr(STAND_INS), _with_includes(_PRELUDE)])
        return cache.entry("sim-headers", key, fill)

    def _unit(self, names: tuple[str, ...]) -> Path:
        def precompile(folder: Path) -> None:
            _write(folder, {"standard.h": _including(_STANDARD_HEADERS.split())})
            self._run(folder, *_RUNTIME_FLAGS, "-x", "c++-header", "standard.h")

        def fill(folder: Path) -> None:
            key = cache.digest([self.version, *_RUNTIME_FLAGS, _STANDARD_HEADERS])
            standard = cache.entry("sim-standard", key, precompile) / "standard.h"
            _write(folder, dict.fromkeys(("cuda_runtime.h", "nccl.h"), ""))
            _write(folder, {"records.h": wire.header(), "unit.cpp": _including(["cuco_sim/calls.h", *names])})
            includes = ["-I.", f"-I{HERE / 'runtime'}", f"-I{parts.FOLDER}", "-include", str(standard)]
            self._run(folder, *_RUNTIME_FLAGS, *includes, "-c", "unit.cpp")

        return cache.entry("sim-unit", cache.digest([self.version, _units()[names]]), fill) / "unit.o"

    def _run(self, folder: Path, *arguments: str | Path) -> None:
        done = process.run([self.compiler, f"-I{_INCLUDE}", *arguments], seconds=900, cwd=folder)
        if "No space left on device" in done.output:
            raise cache.unwritable("No space left on device")
        if done.code != 0:
            raise SetupError(
                f"The simulator does not build with {self.compiler}; it needs g++ 11 or later.\n{done.output[:3000]}"
            )


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def _including(names: Iterable[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in names)


@functools.cache
def _units() -> dict[tuple[str, ...], str]:
    """The files of each unit of the runtime, with a digest of all that it is made from."""
    units = [tuple(f"{name}.cpp" for name in unit.split()) for unit in _JOINT_UNITS]
    units += [(path.name,) for path in sorted((HERE / "runtime").glob("*.cpp")) if path.name not in sum(units, ())]
    common = [*_RUNTIME_FLAGS, wire.header()]
    return {
        names: cache.digest([*common, _with_includes(*(HERE / "runtime" / name for name in names))]) for names in units
    }


@functools.cache
def _with_includes(*sources: Path) -> str:
    """A digest of the sources and of each of our headers that they include, at any depth."""
    paths, texts = list(sources), []
    for path in paths:
        texts.append(path.read_text(encoding="utf-8"))
        for name in re.findall(r'#include [<"]([^>"]+)', texts[-1]):
            places = (folder / name for folder in (path.parent, _INCLUDE, parts.FOLDER))
            paths += [place for place in places if place.is_file() and place not in paths]
    return cache.digest(texts)
