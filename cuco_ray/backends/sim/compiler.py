"""Compiles a kernel's source for the simulator, and tells the kernel's mistakes from the simulator's gaps."""

import re
from collections.abc import Mapping
from pathlib import Path

from cuco_ray.backends import cache, process
from cuco_ray.backends.building import Uncached, cached
from cuco_ray.backends.cuda import imports
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sim import toolchain
from cuco_ray.backends.sim.rewrite import to_cpp
from cuco_ray.judge.compile_errors import first_errors
from cuco_ray.model.job import Job
from cuco_ray.model.source import code_only, line_at
from cuco_ray.model.verdict import Verdict

MAX_COMPILER_KIB = 8 << 20  # of address space

_MACHINE_TROUBLE = re.compile(r"No space left on device|Disk quota exceeded|Killed|internal compiler error")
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


def compile_kernel(job: Job, source: str) -> Build | Verdict:
    if refusal := _refuse_early(source, job.workload.headers):
        return refusal
    tools = toolchain.prepare()

    def fill(folder: Path) -> None:
        for name, text in {**job.workload.headers, "kernel.cu": source}.items():
            (folder / name).write_text(to_cpp(text), errors="replace")
        _compile(tools, folder, job.judge.compile_seconds)

    included = cache.included(source, job.workload.headers)
    key = cache.digest([tools.stand_ins.name, *toolchain.WRAPPED, to_cpp(source), *included.values()])
    if isinstance(folder := cached("sim", key, fill), Verdict):
        return folder

    if not (folder / "kernel.so").exists():
        return _explain((folder / "log").read_text(), source)
    binary = (folder / "kernel.so").read_bytes()
    if breach := imports.breach(binary):
        return Verdict.rejected("contract", "contract", breach)
    return Build(source, binary)


def unsupported(what: str) -> str:
    return f"The simulator cannot run {what}\nThis is not the kernel's fault: judge it on a GPU, with --backend cuda."


def _refuse_early(source: str, headers: Mapping[str, str]) -> Verdict | None:
    code = code_only(source)
    for call in re.finditer(r"\b(cuda\w+)\s*\(", code):
        if reason := imports.forbidden(call[1]):
            where = f"line {line_at(source, call.start())}"
            return Verdict.rejected("contract", "contract", f"{where} calls {call[1]}, but {reason}.")
    # Host and device code are compiled in one pass. A header that has a twin knows that.
    included = cache.included(source, headers)
    files = {name: text for name, text in included.items() if name in headers and "CUCO_SIM" not in text}
    for name, text in {"the kernel": source, **files}.items():
        if match := re.search(r"\b__CUDA_ARCH\w*", code_only(text)):
            what = f"{match.group()}, at line {line_at(text, match.start())} of {name}."
            return Verdict.error("build", "unsupported", unsupported(what))
    return None


def _compile(tools: toolchain.Toolchain, folder: Path, seconds: float) -> None:
    includes = [f"-I{path}" for path in (tools.stand_ins, tools.parts, toolchain.HERE / "include")]
    wraps = ",".join(f"--wrap={name}" for name in toolchain.WRAPPED)
    # Linking apart keeps ThreadSanitizer's library out.
    steps = [
        [
            *toolchain.KERNEL_FLAGS,
            *includes,
            "-include",
            "prelude.h",
            "-fmax-errors=20",
            "-x",
            "c++",
            "-c",
            "kernel.cu",
        ],
        ["-shared", "kernel.o", f"-Wl,--as-needed,{wraps}", "-o", "kernel.so"],
    ]
    limited = ["sh", "-c", f'ulimit -v {MAX_COMPILER_KIB} 2>/dev/null; exec "$@"', "sh", tools.compiler]
    for arguments in steps:
        done = process.run([*limited, *arguments], seconds=seconds, cwd=folder, env={"LC_ALL": "C"})
        if done.code is None:
            message = f"g++ did not compile it within {seconds:g} s (judge.compile_seconds)."
            raise Uncached(Verdict.error("build", "compile time", message))
        if done.code and (done.code < 0 or _MACHINE_TROUBLE.search(done.output)):
            raise Uncached(Verdict.error("build", "machine", f"g++ was stopped: {done.output[-500:]}", retry=True))
        if done.code:
            (folder / "log").write_text(done.output.replace(f"{tools.parts}/", "include/"))
            return
    (folder / "kernel.o").unlink()


def _explain(log: str, source: str) -> Verdict:
    # g++ names the instantiating line before an error in a header; first_errors looks for it after, in nvcc's words.
    log = re.sub(
        r"^kernel\.cu:(\d+):\d+: +required from here\n(.*error.*)",
        r"\2\nat line \1 of kernel.cu",
        log,
        flags=re.MULTILINE,
    )
    errors = first_errors(log, source)
    first = re.search(r"error: (.*)", log)
    if first and _GAP.search(first[1]):
        return Verdict.error("build", "unsupported", unsupported(f"this, if it is valid CUDA and NCCL:\n{errors}"))
    return Verdict.rejected("build", "compile error", errors)
