"""The one launcher of native programs. A child ends with all that it started, even if this process is killed."""

import contextlib
import functools
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import landlockpy

from cuco_ray.backends import cache, sandbox
from cuco_ray.backends.sandbox import Means, Sandbox
from cuco_ray.errors import SetupError
from cuco_ray.model.settings.sandbox import SandboxSettings

MAX_OUTPUT_BYTES = 1 << 20  # that is read
MAX_PRINTED_BYTES = 64 << 20
MAX_FILE_BYTES = 16 << 30
MAX_TASKS = 1024  # processes and threads

_WARDEN = Path(__file__).with_name("warden.c")
# A program does not bring these on itself. The last is for a limit on file sizes.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU, signal.SIGXFSZ)

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Finished:
    code: int | None  # negative for a signal; None if it was stopped
    output: str  # the start of stdout and stderr together
    limit: str = ""  # what stopped it: "time" on the clock, or its own "cpu", "idle", "memory", "tasks" or "output"
    problem: str = ""  # that in words, to follow "It"
    from_outside: bool = False  # the machine ended it, through no fault of its own


class Child:
    """A running program.

    In a sandbox, `cwd` is its scratch folder, which is removed if this process is killed, and it has limits. Among them
    are `cpu_seconds` of work, and `idle_seconds` with every thread asleep.
    """

    def __init__(
        self,
        command: Command,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        box: Sandbox | None = None,
        pass_fds: Sequence[int] = (),
        cpu_seconds: float = 0,
        idle_seconds: float = 0,
        grace_seconds: float = 0,  # between SIGTERM and SIGKILL
        inherited: Mapping[str, str] = os.environ,  # outside a sandbox
    ) -> None:
        if not (found := shutil.which(command[0])):
            raise FileNotFoundError(f"{command[0]} is not a program")
        program = Path(found).absolute()
        self._problems = {"time": "did not end in time"}
        self._finished: Finished | None = None
        with contextlib.ExitStack() as stack:
            options, files, environment = [f"-g{grace_seconds}"], list(pass_fds), dict(inherited)
            if box:
                assert cwd, "a sandbox needs its scratch folder"
                cwd = cwd.resolve()
                options += [f"-s{cwd}", *self._limits(box, cpu_seconds, idle_seconds)]
                environment = sandbox.environment() | {"HOME": str(cwd), "TMPDIR": str(cwd)}
                if box.settings.enabled:
                    require(box.settings)
                    rules, held = stack.enter_context(sandbox.rules(box, means(), program, cwd))
                    options, files = options + rules, files + held
            warden = _warden()
            self._report, theirs = os.pipe()
            stack.callback(os.close, theirs)
            self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
            self._process = subprocess.Popen(
                [warden, f"-r{theirs}", *options, "--", program, *command[1:]],
                bufsize=0,
                cwd=cwd,
                env=environment | dict(env or {}),
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs, *files],
                start_new_session=True,
            )

    def _limits(self, box: Sandbox, cpu_seconds: float, idle_seconds: float) -> list[str]:
        gib = box.settings.memory_gib * max(1, box.gpus)
        self._problems |= {
            "cpu": f"took more than {cpu_seconds:g} s of CPU time",
            "idle": "waited on the host for something that never came, such as a mutex",
            "memory": f"used more than {gib:g} GiB of host memory (sandbox.memory_gib)",
            "tasks": f"started more than {MAX_TASKS} processes and threads",
            "output": f"printed more than {MAX_PRINTED_BYTES >> 20} MiB",
        }
        limits = {"C": cpu_seconds, "I": idle_seconds, "M": gib * 2**30, "T": MAX_TASKS, "O": MAX_PRINTED_BYTES}
        return [f"-{letter}{value}" for letter, value in (limits | {"F": MAX_FILE_BYTES}).items()]

    def has_ended(self, within: float = 0) -> bool:
        """Waits for up to `within` seconds."""
        if self._finished:
            return True
        report = select.poll()
        report.register(self._report, select.POLLIN)
        return bool(report.poll(min(within * 1000, 2**31 - 1)))

    def tail(self, size: int) -> str:
        """The end of what it has printed since `forget_output`."""
        file = self._log.fileno()
        return os.pread(file, size, max(0, os.fstat(file).st_size - size)).decode(errors="replace")

    def forget_output(self) -> None:
        self._log.truncate(0)

    def stop(self) -> Finished:
        """End it if it still runs, and say how it ended. Raises SetupError if it could not be started."""
        if self._finished is None:
            ended = self.has_ended()
            self._process.communicate(b"\n")
            with os.fdopen(self._report) as file:
                report = dict(line.partition(" ")[::2] for line in file.read().splitlines())
            self._finished = self._outcome(report, ended)
            if "launch" in report:
                raise SetupError(f"Cannot start a program: {report['launch']}. `cuco-ray doctor` checks the sandbox.")
        return self._finished

    def _outcome(self, report: dict[str, str], ended: bool) -> Finished:
        output = os.pread(self._log.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        if limit := next((name for name in self._problems if name in report), "" if ended else "time"):
            return Finished(None, output, limit, self._problems[limit])
        code = os.waitstatus_to_exitcode(int(report.get("status", signal.SIGKILL)))  # none if the warden was killed
        if -code in _FROM_OUTSIDE:
            return Finished(
                code, output, problem=f"was ended from outside ({signal.strsignal(-code)})", from_outside=True
            )
        return Finished(code, output)

    def close(self) -> None:
        with self._log:
            self.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run(
    command: Command,
    *,
    seconds: float,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    box: Sandbox | None = None,
    cpu_seconds: float = 0,
    idle_seconds: float = 0,
) -> Finished:
    """Run a `Child` for at most `seconds` on the clock."""
    with Child(command, cwd=cwd, env=env, box=box, cpu_seconds=cpu_seconds, idle_seconds=idle_seconds) as child:
        child.has_ended(seconds)
        return child.stop()


@contextlib.contextmanager
def on_exit(script: str, *arguments: str) -> Iterator[None]:
    """Run a shell script when the block ends, or when this process is killed in it."""
    command, quiet = ["sh", "-c", f"read -r _\n{script}", "sh", *arguments], subprocess.DEVNULL
    env = {"PATH": os.environ.get("PATH", os.defpath)}  # a private Ray ends whatever inherits its mark
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield


def python_path() -> str:
    """For a Python child in another folder, so that it imports what this process does."""
    return os.pathsep.join(str(Path(path).absolute()) for path in sys.path)


def require(settings: SandboxSettings) -> None:
    """Raises SetupError if these settings forbid running a stranger's code here."""
    if settings.enabled and settings.required and not means().protects_files:
        raise SetupError(
            "This machine has neither Landlock nor user namespaces, so model-written code could change your files. "
            "If it is a throw-away container, allow that with `sandbox: {required: false}` in a --config file."
        )


@functools.cache
def means() -> Means:
    """Each is tried, since a container may refuse what its kernel has."""

    def works(*options: str, files: Sequence[int] = ()) -> bool:
        with tempfile.TemporaryDirectory(prefix="cuco-") as folder:
            command: Command = [_warden(), "-r1", f"-s{folder}", "-F1", *options, "--", "/bin/sh", "-c", ":"]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=files) as warden:
                return warden.stdout is not None and warden.stdout.read() == b"status 0\n"

    landlock, seccomp = 0, False
    with contextlib.suppress(OSError):
        landlock = landlockpy.abi_version()
    with contextlib.suppress(OSError, RuntimeError):  # no libseccomp
        calls = sandbox.call_filter("none", signals=True).fileno()
        seccomp = works(f"-f{calls}", files=[calls])
    return Means(landlock, seccomp, works(f"-n{sandbox.ALL_NAMESPACES}"))


def _warden() -> Path:
    def fill(folder: Path) -> None:
        if not shutil.which("gcc"):
            raise SetupError("cuco-ray needs Linux, with gcc and g++. Install them, as with `apt install g++`.")
        done = subprocess.run(["gcc", "-O1", _WARDEN, "-o", folder / "warden"], capture_output=True, text=True)
        if done.returncode:
            raise cache.unwritable(done.stderr[-500:])

    return cache.entry("warden", cache.digest([_WARDEN.read_bytes(), os.uname().machine]), fill) / "warden"
