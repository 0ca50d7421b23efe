"""nvcc, with no GPU and a cache: kernels become shared objects, and the runner is built once."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuco_ray.backends import cache, process
from cuco_ray.backends.building import MAX_BINARY_BYTES, Uncached, cached
from cuco_ray.backends.cuda import imports, toolchain
from cuco_ray.backends.interface import Build
from cuco_ray.errors import SetupError
from cuco_ray.judge.compile_errors import first_errors
from cuco_ray.model.job import Job
from cuco_ray.model.source import uses_gin
from cuco_ray.model.verdict import Verdict

MAX_COMPILER_KIB = 16 << 20  # of address space

# These GIN transports need a NIC, and leaving them out makes a GIN kernel compile three times faster.
_PROXY_GIN_ONLY = [f"-DNCCL_GIN_{transport}_ENABLE=0" for transport in ("GDAKI", "GPI", "EFA_GDA")]
_MACHINE_TROUBLE = re.compile(r"No space left on device|Disk quota exceeded|Killed|died due to signal 9")
_WORTH_KNOWING = re.compile(
    r"\b[1-9]\d* bytes spill stores, \d+ bytes spill loads|Potential Performance Loss: .*?(?= in |$)"
)


def compile_kernel(job: Job, arch: str, source: str, *, native_gin: bool = False) -> Build | Verdict:
    tools = toolchain.find()
    included = cache.included(source, job.workload.headers)
    users_code = [source, *(text for name, text in included.items() if name in job.workload.headers)]
    options = [] if native_gin and any(map(uses_gin, users_code)) else _PROXY_GIN_ONLY
    options = [*options, "-shared", "-Xptxas=-v", "-Xcompiler=-fPIC,-fno-gnu-unique,-fvisibility=hidden"]
    options += ["-Xlinker=--as-needed," + ",".join(f"--wrap={name}" for name in imports.wrapped())]
    files = {**job.workload.headers, "kernel.cu": source}

    def fill(folder: Path) -> None:
        for name, text in files.items():
            (folder / name).write_text(text, errors="replace")
        (folder / "include").symlink_to(cache.INCLUDE)  # nvcc's own command lines do not survive every path
        command = [str(tools.nvcc), "kernel.cu", "-o", "kernel.so", "-Iinclude", *tools.compile_flags(arch), *options]
        limited = ["sh", "-c", f'ulimit -v {MAX_COMPILER_KIB} 2>/dev/null; exec "$@"', "sh", *command]
        seconds = job.judge.compile_seconds
        done = process.run([*limited, *tools.link_flags("cublas", "cublasLt")], seconds=seconds, cwd=folder)
        (folder / "include").unlink()
        if done.code is None:
            message = f"It did not compile within {seconds:g} s (judge.compile_seconds). Unroll or instantiate less."
            raise Uncached(Verdict.rejected("build", "compile time", message))
        if done.code and (done.code < 0 or _MACHINE_TROUBLE.search(done.output)):
            raise Uncached(Verdict.error("build", "machine", f"nvcc was stopped: {done.output[-500:]}", retry=True))
        (folder / "log").write_text(done.output)

    key = cache.digest([tools.identity, arch, *options, source, *included.values()])
    if isinstance(folder := cached("nvcc", key, fill), Verdict):
        return folder

    log, library = (folder / "log").read_text(), folder / "kernel.so"
    if not library.exists():
        return Verdict.rejected("build", "compile error", first_errors(log, source))
    if library.stat().st_size > MAX_BINARY_BYTES:
        return Verdict.rejected("build", "too large", f"It compiles to more than {MAX_BINARY_BYTES >> 20} MiB.")
    binary = library.read_bytes()
    if breach := imports.breach(binary):
        return Verdict.rejected("contract", "contract", breach)
    notes = dict.fromkeys(match for line in log.splitlines() for match in _WORTH_KNOWING.findall(line))
    return Build(source, binary, notes=tuple(f"ptxas: {note}." for note in notes))


def build_runner(arch: str) -> Path:
    tools = toolchain.find()

    def nvcc(folder: Path, *arguments: str | Path) -> None:
        done = process.run([tools.nvcc, *tools.compile_flags(arch), *arguments], seconds=900, cwd=folder)
        if done.code != 0:
            raise SetupError(f"The runner does not build with {tools.identity}:\n{done.output[-3000:]}")

    def fill(folder: Path) -> None:
        sources = sorted(path for path in imports.RUNNER_SOURCE.iterdir() if path.suffix in (".cu", ".cpp"))
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda path: nvcc(folder, "-c", path, f"-I{cache.INCLUDE}", *_PROXY_GIN_ONLY), sources))
        objects = sorted(folder.glob("*.o"))
        exported = ["-Xlinker=--export-dynamic-symbol=__wrap_*", "-Xlinker=--export-dynamic-symbol=cuco_spare_stream"]
        nvcc(folder, *objects, "-o", "runner", *exported, *tools.link_flags(), "-ldl", "-lpthread")
        for path in objects:
            path.unlink()

    own_headers = cache.included("#include <cuco_ray/watchdog.cuh>", {}).values()
    key = cache.digest([tools.identity, arch, cache.folder_digest(imports.RUNNER_SOURCE), *own_headers])
    return cache.entry("runner", key, fill) / "runner"
