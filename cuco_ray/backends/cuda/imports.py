"""Which outside functions a compiled kernel may call. The runner watches the rest of the contract as it runs."""

import io
import re
from functools import cache
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

RUNNER_SOURCE = Path(__file__).parent / "runner"

_GPU_LIBRARY = re.compile(r"_*(cuda|cu[A-Z]|cublas|p?nccl|nvml|nvrtc)")
# These neither enqueue work nor keep anything beyond the kernel's life.
_HARMLESS = re.compile(
    r"""__cuda(GetKernel|P\w+CallConfiguration|(Un)?[rR]egister(FatBinary(End)?|Function|Var)|InitModule)
      | cuda(Get(LastError|ErrorName|ErrorString|Device|DeviceCount|DeviceProperties|SymbolAddress|SymbolSize)
            |PeekAtLastError|DeviceGet\w+|Func\w+|Occupancy\w+|EventElapsedTime|PointerGetAttributes|\w+GetVersion
            |HostGetDevicePointer|StreamIsCapturing|StreamGet(Flags|Priority)|Profiler(Start|Stop))(_v2)?
      | cuTensorMap\w+
      | nccl(Get(Version|ErrorString|LastError|\w+Pointer)|Comm(Count|CuDevice|UserRank|QueryProperties|GetAsyncError)
            |Team\w+|\w+CreateRequirement|LLA2ACalcSlots|WinGetUserPtr|RedOp\w+)
      | cublas((Get|Set)(Workspace|SmCountTarget|MathMode|PointerMode|AtomicsMode)|Get(Stream|Version|Status\w+))(_v2)?
      | cublasLt(Create|Destroy|Get\w+|Matmul(Desc|Preference|Algo)\w+|MatrixLayout\w+)""",
    re.VERBOSE,
)
_REASONS = {
    r"pthread_create|thrd_create|clone3?|GOMP_\w+|_ZNSt6thread.*|cudaLaunchHostFunc|cudaStreamAddCallback": (
        "a kernel starts no host threads or callbacks: all its work is on its streams"
    ),
    r"v?fork|system|popen|exec[lv]\w*|posix_spawnp?|syscall|kill|signal|sigaction|dl\w*(open|sym)|dl_iterate_phdr": (
        "a kernel stays inside its own code"
    ),
    r"(__)?(f?open|openat|creat|fdopen|freopen|p?read|p?write|dprintf)(64)?(_2|_chk)?": "a kernel uses no files",
    r"socket|_ZNSt\d+basic_(.?fstream|filebuf).*": "a kernel uses no files or sockets",
    r"mmap(64)?|shm\w+|memfd_create|sem_open|(secure_)?getenv|setenv|putenv|_*environ|cudaIpc\w+|cudaMallocManaged": (
        "ranks share no host memory"
    ),
    r"clock_gettime|gettimeofday|time|clock|u?sleep|nanosleep|_ZNSt6chrono.*3nowEv": "a kernel reads no host clock",
    r"cudaDeviceSetLimit|cudaStreamSetAttribute|cudaCtxResetPersistingL2Cache": "nothing may stay in L2 between steps",
    r"cudaMallocAsync|cudaFreeAsync": "a step never allocates; use ctx.scratch or cudaMalloc in the constructor",
    r"cudaGraph\w+|cudaStream\w+Capture": "the runner does any capturing; set `graph: true` in workload.yaml",
}
_UNKNOWN = "the runner cannot tell when or where its work runs; docs/kernels.md lists what a kernel may call"


@cache
def wrapped() -> tuple[str, ...]:
    """The calls that go to the runner first."""
    listed = (RUNNER_SOURCE / "calls.h").read_text()
    return tuple(re.findall(r"^(?:(?:ENQUEUES|SETUP)\(\w+, |(?:RECLAIMED|CUSTOM)\()(\w+)", listed, re.MULTILINE))


def symbols(binary: bytes, *, defined: bool) -> list[str]:
    table = ELFFile(io.BytesIO(binary)).get_section_by_name(".dynsym")
    assert isinstance(table, SymbolTableSection)
    return [symbol.name for symbol in table.iter_symbols() if (symbol["st_shndx"] != "SHN_UNDEF") == defined]


def forbidden(name: str) -> str | None:
    """Why no kernel may call this function."""
    return next((reason for pattern, reason in _REASONS.items() if re.fullmatch(pattern, name)), None)


def breach(binary: bytes) -> str | None:
    # Threads first: starting one brings in other forbidden calls, which would explain less.
    for name in sorted(symbols(binary, defined=False), key=lambda name: "thread" not in name):
        unwatched = _GPU_LIBRARY.match(name) and not _HARMLESS.fullmatch(name)
        if reason := forbidden(name) or (unwatched and _UNKNOWN):
            return f"It calls {_readable(name)}, but {reason}."
    return None


def _readable(name: str) -> str:
    """Enough of C++'s name mangling for `std::thread` and the like."""
    match = re.match(r"_ZNSt(\d+)", name)
    return f"std::{name[match.end() : match.end() + int(match[1])]}" if match else name
