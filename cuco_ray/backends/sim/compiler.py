"""Compiles a kernel's source for the simulator, and tells the kernel's mistakes from the simulator's gaps."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from cuco_ray.backends import building, headers
from cuco_ray.backends.cuda import imports
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import toolchain
from cuco_ray.backends.sim.preprocessed import with_host_functions
from cuco_ray.backends.sim.rewrite import to_cpp
from cuco_ray.judge.compile_errors import first_errors
from cuco_ray.model.job import Job
from cuco_ray.model.source import code_only, line_at
from cuco_ray.model.verdict import Verdict

DEFAULT_ARCH = "sm_90a"
MAX_PREPROCESSED_BYTES = 8 << 20

_UNKNOWN = "this. If it is valid CUDA and NCCL, write it with plainer calls or loops:"
_VENDOR_NAME = (
    r"(?:__\w+|cu(?:da|blas|co_sim|[A-Z])\w*|CU\w+|nccl\w+|NCCL_\w+|nvcuda|cooperative_groups|cub|thrust|atomic[A-Z]\w+"
    r"|h2?(?:sin|cos|tanh|ceil|floor|rint|trunc|log2)|(?:(?:sin|cos|sincos)pi|erfc?inv|erfcx|rcbrt|rhypot|r?norm\w*)f?)"
)
# Errors that nvcc and the real headers need not share.
_GAP = re.compile(
    rf"""'{_VENDOR_NAME}'\ (?:was\ not\ declared|has\ not\ been\ declared|does\ not\ name)
       | cuco_sim_has_no_\w+
       | (?:is\ not\ a\ member\ of|in\ namespace|in)\ '(?:struct\ )?{_VENDOR_NAME}.*
       | '(?:const\ |struct\ |using\ )*{_VENDOR_NAME}.*\ has\ no\ (?:non-static\ data\ )?member
       | (?:no\ matching\ function\ for\ call\ to|call\ of\ overloaded)\ '{_VENDOR_NAME}
       | cuco_sim::(?:Narrow|Pair|Packed)<[^>]*>(?![*\[])
       | ^\ *(?!cuco_ray/)(?:cu|nv|nccl|thrust|coop|device_|sm_)[\w/.]*:\ No\ such\ file""",
    re.VERBOSE,
)


def compile_kernel(job: Job, source: str, arch: str = DEFAULT_ARCH, *, guarded: bool = False) -> Build | Verdict:
    """Device code takes the branches that it would take on a GPU of `arch`. Guards take half as long again to build."""
    tools, files = toolchain.prepare(), {**headers.included(source, job), "kernel.cu": source}
    host_macros, device_macros = _macros(arch)
    device = _preprocess(job, tools, files, [*host_macros, *device_macros])
    if isinstance(device, Verdict):
        return device
    text = device
    if any(
        re.search(r"__CUDA_ARCH_(?!LIST)", files[name])
        for name in files
        if name in ("kernel.cu", *job.workload.headers)
    ):
        host = _preprocess(job, tools, files, host_macros)
        if isinstance(host, Verdict):
            return host
        text = with_host_functions(device, host)

    linker = ["--as-needed", "--gc-sections", "--undefined=cuco_sim_first_thread_local"]
    linker += [f"--wrap={name}" for name in toolchain.WRAPPED]
    guards = ["-fsanitize=object-size,bounds-strict"] if guarded else []
    commands = [
        [tools.compiler, *toolchain.KERNEL_FLAGS, *guards, "-fmax-errors=20", "-c", "kernel.ii"],
        # Linking apart keeps ThreadSanitizer's library out. What nothing reaches is dropped, with its imports.
        [tools.compiler, "-shared", "kernel.o", "-Wl," + ",".join(linker), "-o", building.PRODUCT],
    ]
    files = {"kernel.cu": source, "kernel.ii": _rewritten(text)}
    compiled = building.compile_cached(
        job, "sim", [*commands[1], *guards], files=files, commands=commands, read=tools.folders
    )
    if isinstance(compiled, Verdict):
        return compiled
    if compiled.binary is None:
        return _explain(compiled.log, source, two_sided=text != device)
    return _check_imports(compiled.binary, source, tools.runtime) or Build(source, compiled.binary)


def unsupported(what: str) -> str:
    return f"The simulator cannot run {what}\nA kernel that it cannot check for races does not count as verified."


def _macros(arch: str) -> tuple[list[str], list[str]]:
    """What nvcc defines for both sides, and for the device alone."""
    number = re.sub(r"\D", "", arch)
    specific = [f"-D__CUDA_ARCH_{kind}__={number}0" for kind in ("SPECIFIC", "FAMILY_SPECIFIC")]
    specific = [*specific, f"-D__CUDA_ARCH_FEAT_SM{number}_ALL"] if arch.endswith("a") else []
    return [f"-D__CUDA_ARCH_LIST__={number}0"], [f"-D__CUDA_ARCH__={number}0", *specific]


def _preprocess(job: Job, tools: toolchain.Toolchain, files: Mapping[str, str], macros: list[str]) -> str | Verdict:
    """The prelude stays precompiled: the text only names its file."""
    command = [tools.compiler, *toolchain.KERNEL_FLAGS, *macros, "-I.", *(f"-I{path}" for path in tools.folders)]
    command += ["-E", "-fpch-preprocess", "-ftrack-macro-expansion=0", "-fno-working-directory", "-include"]
    command += [str(tools.stand_ins / "prelude.h"), "-x", "c++", "kernel.cu", "-o", building.PRODUCT]
    done = building.compile_cached(
        job, "sim-preprocessed", [*command, tools.libraries], files=files, commands=[command], read=tools.folders
    )
    if isinstance(done, Verdict):
        return done
    if done.binary is None:
        return _explain(done.log, files["kernel.cu"])
    if len(done.binary) > MAX_PREPROCESSED_BYTES:
        message = f"With its headers and macros it has more than {MAX_PREPROCESSED_BYTES >> 20} MiB."
        return Verdict.rejected("build", "too large", message)
    return done.binary.decode(errors="replace")


_rewritten = functools.lru_cache(maxsize=16)(to_cpp)


@functools.cache
def _provided(runtime: Path) -> frozenset[str]:
    return frozenset(imports.symbols(runtime.read_bytes(), defined=True))


def _check_imports(binary: bytes, source: str, runtime: Path) -> Verdict | None:
    # Threads first: starting one brings in other forbidden calls, which would explain less.
    names = sorted(imports.symbols(binary, defined=False), key=lambda name: "thread" not in name)
    for name in names:
        if reason := imports.forbidden(name):
            return _forbidden(name, reason, source)
    for name in names:
        if re.match(r"cuda|cu[A-Z]|cublas|nccl", name) and name not in _provided(runtime):
            what = f"{name}{_where(name, source)}. Leave the call out of the step and its constructor."
            return Verdict.error("build", "unsupported", unsupported(what))
    return None


def _where(name: str, source: str) -> str:
    call = re.search(rf"\b{re.escape(name)}\s*\(", code_only(source))
    return f" at line {line_at(source, call.start())}" if call else ""


def _forbidden(name: str, reason: str, source: str) -> Verdict:
    mangled = re.match(r"_ZNSt(\d+)", name)
    readable = f"std::{name[mangled.end() :][: int(mangled[1])]}" if mangled else name
    return Verdict.rejected("contract", "contract", f"It calls {readable}{_where(name, source)}, but {reason}.")


def _explain(log: str, source: str, *, two_sided: bool = False) -> Verdict:
    for call in re.finditer(r"\b(cuda\w+)\s*\(", code_only(source)):
        if reason := imports.forbidden(call[1]):
            return _forbidden(call[1], reason, source)
    # g++ names the instantiating line before an error in a header; first_errors looks for it after, in nvcc's words.
    log = re.sub(
        r"^kernel\.cu:(\d+):\d+: +required from here\n(.*error.*)",
        r"\2\nat line \1 of kernel.cu",
        log,
        flags=re.MULTILINE,
    )
    errors = first_errors(log.replace("./cuco_ray/", "include/cuco_ray/"), source)
    first = re.search(r"error: (.*)", log)
    if first and _GAP.search(first[1]):
        return Verdict.error("build", "unsupported", unsupported(f"{_UNKNOWN}\n{errors}"))
    if first and two_sided and "declared" in first[1]:
        what = f"a name that is declared only without __CUDA_ARCH__. Declare it for both sides:\n{errors}"
        return Verdict.error("build", "unsupported", unsupported(what))
    return Verdict.rejected("build", "compile error", errors)
