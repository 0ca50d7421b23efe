"""What the compilers of all back ends share: a candidate's build, in the sandbox and in the cache."""

import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cuco_ray.backends import cache, process
from cuco_ray.backends.sandbox import Sandbox
from cuco_ray.judge.compile_errors import first_errors
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Verdict

MAX_BINARY_BYTES = 64 << 20
PRODUCT = "kernel.so"

_CLOCK_SLACK = 10  # the limit is on CPU time; the clock only ends a compiler that the machine holds up
_MACHINE_TROUBLE = re.compile(
    r"(No space left on device|Disk quota exceeded|File too large|Cannot allocate memory|Input/output error)\W*$"
    r"|^\S+ *: .*(signal terminated program|terminated with signal|died due to signal|out of memory)"
    r"|^(Killed|Terminated|File size limit exceeded)",
    re.MULTILINE,
)
# Any other failure may not be the source's, and is tried again next time.
_SOURCES_FAULT = re.compile(r"[:(]\d+\)?: (fatal |catastrophic )?error|^ptxas.*(error|fatal)|undefined reference", re.M)


@dataclass(frozen=True)
class Compiled:
    binary: bytes | None  # None if the source is wrong
    log: str


class _Uncached(Exception):
    """Ends a build with a verdict that stays out of the cache, as one must that may differ next time."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def compile_cached(
    job: Job,
    kind: str,
    identity: Iterable[str],
    *,
    files: Mapping[str, str],
    commands: Sequence[process.Command],
    read: Iterable[Path] = (),
) -> Compiled | Verdict:
    """Write `files`, of which kernel.cu is one, into a folder, and run `commands` there to make PRODUCT.

    `identity` is all else that the result depends on, and `read` what the commands need beyond the system's folders.
    """
    box, seconds = Sandbox(job.sandbox, tuple(read)), job.judge.compile_seconds

    def fill(folder: Path) -> None:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8", errors="replace")
        log = ""
        for command in commands:
            done = process.run(
                command, seconds=seconds * _CLOCK_SLACK, cpu_seconds=seconds, cwd=folder, env={"LC_ALL": "C"}, box=box
            )
            log += done.output
            if done.code != 0:
                _check_failure(done, files["kernel.cu"], seconds)
                (folder / PRODUCT).unlink(missing_ok=True)
                break
        for path in list(folder.rglob("*")):
            if path.name != PRODUCT and path.is_file():
                path.unlink()
        (folder / "log").write_text(log, encoding="utf-8")

    try:
        folder = cache.entry(kind, cache.digest([*identity, *(part for item in files.items() for part in item)]), fill)
    except _Uncached as uncached:
        return uncached.verdict
    except cache.Unwritable as error:
        return Verdict.error("build", "machine", str(error), retry=True)
    product = folder / PRODUCT
    if product.exists() and product.stat().st_size > MAX_BINARY_BYTES:
        return Verdict.rejected("build", "too large", f"It compiles to more than {MAX_BINARY_BYTES >> 20} MiB.")
    return Compiled(product.read_bytes() if product.exists() else None, (folder / "log").read_text(encoding="utf-8"))


def _check_failure(done: process.Finished, source: str, seconds: float) -> None:
    if done.limit == "cpu":
        message = f"It did not compile within {seconds:g} s (judge.compile_seconds). Unroll or instantiate less."
        raise _Uncached(Verdict.rejected("build", "compile time", message))
    if done.limit not in ("", "time"):
        raise _Uncached(Verdict.rejected("build", "too large", f"Its compiler {done.problem}."))
    by_signal = done.code is None or done.code < 0 or done.code - 128 in signal.valid_signals()  # the last by a shell
    silent = not re.search("error|fatal", done.output, re.IGNORECASE)  # a full disk takes no message either
    if by_signal or silent or _MACHINE_TROUBLE.search(done.output):
        how = done.problem or "was stopped, as by a signal or a full disk"
        problem = f"The compiler {how}, working in {cache.root()}. {done.output[-500:]}"
        raise _Uncached(Verdict.error("build", "machine", problem.strip(), retry=True))
    if not _SOURCES_FAULT.search(done.output):
        raise _Uncached(Verdict.rejected("build", "compile error", first_errors(done.output, source)))
