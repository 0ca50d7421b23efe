"""Joining the caller's Ray or a named cluster, or starting a private one on loopback."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from cuco_ray.backends import cache
from cuco_ray.backends.cuda.devices import count_gpus
from cuco_ray.backends.process import on_exit
from cuco_ray.errors import InputError, SetupError

_USERS_HOME = "CUCO_RAY_USERS_HOME"
_MARK = "CUCO_RAY_PRIVATE_RAY"  # in the environment of a private Ray's processes, with its own folder as the value
_LONGEST_TEMP = 16  # Ray's socket paths add about 90 bytes, and Unix allows 107
_INLINE_BYTES = 128 << 20  # above the largest build

# Ray's servers die with us, but its agents and workers would linger. Kill those marked $1. Then remove the builds
# that they left unfinished in the cache $2, whose locks are now free, and the other folders.
_JANITOR = """mark=$1 cache=$2; shift 2
for _ in 1 2 3; do
  grep -lzxsF "$mark" /proc/[0-9]*/environ | xargs -r grep -lzs ^RAY_RAYLET_PID= | cut -d/ -f3 | xargs -r kill -KILL
  sleep 0.05
done
for draft in "$cache"/*/*.draft-*; do [ -d "$draft" ] && flock -n "${draft%.draft-*}.lock" rm -rf "$draft"; done
rm -rf "$@"
"""


def _joined() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def named_address(address: str | None) -> str | None:
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address or None


def lone_machine_gpus(address: str | None) -> int | None:
    """How many GPUs a run on a lone machine has. None for a cluster, where a run never falls back. Starts nothing."""
    if named_address(address):
        return None
    if not _joined():
        return count_gpus()
    nodes = [node for node in sys.modules["ray"].nodes() if node["Alive"]]
    return int(nodes[0]["Resources"].get("GPU", 0)) if len(nodes) == 1 else None


def local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Connection:
    """Ours to Ray. A process has only one, so overlapping runs share it, and the last one closes it."""

    lock = threading.RLock()
    current: "Connection | None" = None

    def __init__(self, address: str | None, cpus: int) -> None:
        self.address, self.users = address, 0
        self._vital: list[psutil.Process] = []
        with contextlib.ExitStack() as stack:
            if not address:
                scratch, logs = stack.enter_context(_janitor())
                stack.enter_context(loopback(within=scratch))
            import ray

            # Ray's processes die with the thread that started them, and the caller's may end before another run.
            owner = stack.enter_context(ThreadPoolExecutor(1, "cuco-ray connection"))
            stack.callback(lambda: owner.submit(ray.shutdown).result())
            (owner.submit(_join, address) if address else owner.submit(self._start, cpus, scratch, logs)).result()
            if threading.current_thread() is threading.main_thread() and (ours := signal.getsignal(signal.SIGTERM)):
                signal.signal(signal.SIGTERM, ours)  # Ray's native code has put its own in front
            self.close = stack.pop_all().close

    def _start(self, cpus: int, scratch: str, logs: str) -> None:
        import ray

        others = psutil.Process().children()
        # Ray's servers inherit this thread's mask. A hang-up would end them, and Ray then us, before the run is saved.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        try:
            # Without SPT_NOENV, the titles that Ray gives its processes overwrite the mark.
            with _environment({_MARK: scratch, "SPT_NOENV": "1", "TMPDIR": scratch}):
                ray.init(
                    "local",
                    num_cpus=cpus,
                    num_gpus=count_gpus(),
                    object_store_memory=1 << 30,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    job_config=_job_config(sysconfig.get_path("stdlib")),
                    _temp_dir=logs,
                )
        except Exception as error:  # Ray raises a bare Exception when its start takes over 30 s
            raise SetupError(
                f"Ray did not start: {error}\nOn a busy machine, try again; its start is three times quicker once "
                f"`{sys.executable} -m compileall -q {Path(ray.__file__).parent}` has run."
            ) from error
        return_home()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child not in others and child.name() in ("raylet", "gcs_server"):
                    self._vital.append(child)

    def is_alive(self) -> bool:
        """Nobody would restart a private Ray."""
        try:
            return all(process.status() != psutil.STATUS_ZOMBIE for process in self._vital)
        except psutil.NoSuchProcess:
            return False


@contextlib.contextmanager
def connect(address: str | None = None, *, cpus: int | None = None) -> Iterator[Connection | None]:
    """Yields the connection if it is to a private Ray, which gets `cpus` logical CPUs. A caller's is left running."""
    address = named_address(address)
    with Connection.lock:
        if Connection.current is None and not _joined():
            Connection.current = Connection(address, cpus or local_cpus())
        if ours := Connection.current:
            if address not in (None, ours.address):
                raise InputError(f"This process is using another Ray than {address}. Start a process for each.")
            ours.users += 1
    try:
        yield ours if ours and not ours.address else None
    finally:
        with Connection.lock:
            if ours:
                ours.users -= 1
            if ours and not ours.users:
                Connection.current = None
                ours.close()


def _job_config(*first: str) -> Any:
    """Ray has its workers import from the current folder before all else, where a fractions.py would end them."""
    from ray.job_config import JobConfig

    class Config(JobConfig):
        def _serialize(self) -> Any:
            ours = {str(Path(folder).absolute()) for folder in sys.path}
            self._py_driver_sys_path: list[str] = [*filter(ours.__contains__, self._py_driver_sys_path), *first]
            return super()._serialize()  # workers put each entry in front of the last

    return Config()


@contextlib.contextmanager
def _janitor() -> Iterator[tuple[str, str]]:
    """Folders for a private Ray's workers and for Ray itself. They go with all its processes, even on our SIGKILL."""
    base = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    scratch = tempfile.mkdtemp(prefix="cuco-ray-")
    logs = tempfile.mkdtemp(
        prefix="cuco-ray-", dir=base if len(bytes(base)) <= _LONGEST_TEMP and base.is_dir() else "/tmp"
    )
    with on_exit(_JANITOR, f"{_MARK}={scratch}", str(cache.root()), scratch, logs):
        yield scratch, logs


def _join(address: str) -> None:
    import ray

    cure = "Give the head's HOST:PORT as `ray start` printed it, or `auto` on a node of the cluster."
    if address.startswith(("http://", "https://")):
        raise InputError(f"{address} is a dashboard's address, for `ray job submit`. {cure}")
    try:
        if address != "auto":  # Ray itself would retry for minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not parts.hostname or not parts.port:
                raise InputError(f"{address!r} is not the address of a Ray cluster. {cure}")
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        # Ray Client pickles a job's config, and keeps our folders from the workers anyway.
        job_config: Any = None if "://" in address else _job_config()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, job_config=job_config)
    except ray.exceptions.AuthenticationError as error:
        raise SetupError(f"The Ray cluster at {address} wants its token: {error}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise SetupError(f"Cannot join the Ray cluster at {address}: {error}. {cure}") from None


@contextlib.contextmanager
def loopback(within: str | None = None) -> Iterator[None]:
    """A Ray that is started inside this block listens on 127.0.0.1 only, and asks nothing of the network."""
    with tempfile.TemporaryDirectory(prefix="cuco-ray-home-", dir=within) as home:
        # Without this file in its home, a Ray head asks the clouds' metadata addresses where it runs.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        token = Path(home) / "token"  # keeps the machine's other users out
        token.write_text(secrets.token_hex(32))
        settings = {
            _USERS_HOME: str(Path.home()),
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray probes an outside address, and listens there
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_task_events_report_interval_ms": "0",  # these two feed a dashboard, and there is none
            "RAY_enable_metrics_collection": "0",
            # Ray ends a driver that touches a dead raylet's object store, with no word. So nothing goes through that.
            "RAY_max_direct_call_object_size": str(_INLINE_BYTES),
            "RAY_task_rpc_inlined_bytes_limit": str(2 * _INLINE_BYTES),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token),
            "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo"),
        }
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

        def read_again() -> None:
            """Ray reads its variables and its token only once, and the caller may use Ray before and after us."""
            Config.initialize("")
            AuthenticationTokenLoader.instance().reset_cache()

        was_enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            with _environment(settings):
                read_again()
                yield
        finally:
            read_again()
            ray_constants.ENABLE_RAY_CLUSTER = was_enabled


def return_home() -> None:
    """Once a private Ray has started, and in its workers: use the user's own home again, with its caches."""
    if home := os.environ.get(_USERS_HOME):
        os.environ["HOME"] = home


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
