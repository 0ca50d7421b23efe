"""What a compiler or a kernel may touch, as rules for Landlock, seccomp and namespaces. warden.c applies them."""

import contextlib
import errno
import functools
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import landlockpy
from landlockpy import AccessFS, AccessNet, Scope

from cuco_ray.model.settings.sandbox import SandboxSettings

# none: no sockets. private: a loopback of its own. nccl: this machine's, for ranks in other processes or nodes.
Network = Literal["none", "private", "nccl"]

_PATH_LISTS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "COMPILER_PATH")
_NAMED_FILES = ("NCCL_CONF_FILE", "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE", "FI_PROVIDER_PATH", "UCX_MODULE_DIR")
_PASSED_ON = re.compile(
    rf"PATH|LANG|TZ|LD_PRELOAD|GCC_EXEC_PREFIX|NVIDIA_(VISIBLE_DEVICES|TF32_OVERRIDE)|{'|'.join(_PATH_LISTS)}"
    r"|(LC|CUDA|CUBLAS|CUBLASLT|NVCC|NCCL|UCX|FI|OFI|MLX5|RDMAV|IBV|GDRCOPY|OMPI|OPAL|PMIX|MPICH|HWLOC|SHARP)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|API_KEY")

# Of an installation, such as /usr or a Conda environment. The rest of one may be the user's, as /usr/src/app often is.
_INSTALLED = ("bin", "sbin", "lib*", "include", "nvvm", "targets", "*-linux-gnu", "cuda*", "nvidia")
_MPI_DATA = ("share/*mpi*", "share/pmix", "share/prte", "etc/*mpi*", "etc/pmix*", "etc/prte*")
_FOR_ALL = ("/etc/ld.so.*", "/etc/alternatives", "/etc/localtime", "/dev/zero", "/dev/*random")
_FOR_GPUS: tuple[str, ...] = (
    "/proc",
    "/sys",
    "/run/nvidia*",
    "/etc/passwd",
    "/etc/group",
    "/etc/hosts",
    "/etc/nsswitch.conf",
)
_FOR_GPUS += ("/etc/nccl.conf", "/etc/libibverbs.d", "/etc/libnl*", "/etc/ucx", "/etc/nvidia")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/infiniband", "/dev/gdrdrv", "/dev/cxi*", "/dev/dxg")

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
_ON_FILES = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.EXECUTE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
_ALL = landlockpy.fs_for_abi(99)
# NCCL and CUDA meet other processes in /dev/shm, under names that they are told. What else is there cannot be listed.
_BY_NAME = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.MAKE_REG | AccessFS.REMOVE_FILE

_NEW_MOUNTS, _NEW_IPC, _NEW_PIDS, _NEW_NETWORK, _NEW_USER = 0x20000, 0x8000000, 0x20000000, 0x40000000, 0x10000000
ALL_NAMESPACES = _NEW_MOUNTS | _NEW_IPC | _NEW_PIDS | _NEW_NETWORK

# Landlock does not cover a file's mode, owner or times. These do nothing, since MPI gives up if they fail.
_IGNORED_CALLS = "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat utimensat"
_REFUSED_CALLS = """
    truncate setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat
    ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd setpriority ioprio_set
    mount umount2 pivot_root chroot unshare setns fsopen fsmount move_mount open_tree open_by_handle_at
    add_key keyctl request_key bpf perf_event_open userfaultfd io_uring_setup msgget msgctl semget semctl
"""
_SIGNALLING_CALLS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"


@dataclass(frozen=True)
class Sandbox:
    """It reads the system's programs and libraries and `read`, and writes only the folder that it starts in."""

    settings: SandboxSettings
    read: tuple[Path, ...] = ()
    gpus: int = 0  # how many ranks it runs on GPUs
    network: Network = "none"
    shares_memory: bool = False  # with processes outside, by CUDA IPC or /dev/shm


@dataclass(frozen=True)
class Means:
    """What this machine's kernel offers."""

    landlock: int  # the version of its interface, or 0
    seccomp: bool
    namespaces: bool

    @property
    def protects_files(self) -> bool:
        # Before its third version, Landlock lets any file be truncated.
        return self.landlock >= (1 if self.seccomp else 3) if self.landlock else self.namespaces

    def __str__(self) -> str:
        used = {f"Landlock {self.landlock}": self.landlock, "seccomp": self.seccomp, "namespaces": self.namespaces}
        guarded = {
            "your files": self.protects_files,
            "other processes": self.seccomp or self.landlock >= 6,
            "the network": self.seccomp,
        }
        text = ", ".join(name for name, there in used.items() if there) or "none"
        exposed = [what for what, safe in guarded.items() if not safe]
        return f"{text}; no protection for {' or '.join(exposed)}" if exposed else text


def environment() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name) and not _SECRET.search(name)
    }


@functools.cache
def installation(prefix: Path) -> tuple[Path, ...]:
    """The programs, libraries and headers under a prefix such as /usr or CUDA_HOME."""
    return tuple(path for part in _INSTALLED + _MPI_DATA for path in prefix.glob(part))


@contextlib.contextmanager
def rules(box: Sandbox, means: Means, program: Path, scratch: Path) -> Iterator[tuple[list[str], list[int]]]:
    """The warden's options, and the file descriptors that they name."""
    namespaces = _namespaces(box, means)
    grants = _grants(box, program, scratch)
    options, files = [f"-n{namespaces}"], []
    with contextlib.ExitStack() as stack:
        if means.landlock:
            files.append(stack.enter_context(_ruleset(box, grants, bool(namespaces & _NEW_NETWORK))).fileno())
            options.append(f"-l{files[-1]}")
        elif namespaces:
            options += [f"-p{'r' if access == _READ else 'w'}{path}" for path, access in _outermost_first(grants)]
        if means.seccomp:
            network = "nccl" if box.network == "private" and not namespaces else box.network
            files.append(call_filter(network, signals=means.landlock >= 6 or bool(namespaces & _NEW_PIDS)).fileno())
            options.append(f"-f{files[-1]}")
        yield options, files


def _namespaces(box: Sandbox, means: Means) -> int:
    """They cost milliseconds, so a child gets those that Landlock and seccomp cannot stand in for."""
    if not means.namespaces:
        return 0
    wanted = 0 if means.landlock and not (box.gpus and os.geteuid() == 0) else _NEW_MOUNTS  # root could write /proc/sys
    if box.network == "private" or (box.network == "none" and not means.seccomp):
        wanted |= _NEW_NETWORK
    if box.gpus and not box.shares_memory:
        wanted |= _NEW_MOUNTS | _NEW_IPC
    if not box.gpus and means.landlock < 6:  # CUDA must find itself in /proc, under the id that it has outside
        wanted |= _NEW_PIDS
    return wanted


def _grants(box: Sandbox, program: Path, scratch: Path) -> dict[Path, AccessFS]:
    named = re.split("[: ]", os.environ.get("LD_PRELOAD", ""))
    named += [path for name in _PATH_LISTS + _NAMED_FILES for path in os.environ.get(name, "").split(":")]
    # A library path that happens to hold the home or the project does not open them.
    private = {folder for place in (Path.home(), Path.cwd()) for folder in (place, *place.parents)}
    readable = [Path(path) for path in named if path.startswith("/") and Path(path) not in private]
    readable += [*box.read, *(Path(path).expanduser() for path in box.settings.readable)]
    readable += _system(program, os.environ.get("PATH"))
    grants = dict.fromkeys([*readable, *_found(_FOR_GPUS if box.gpus else ())], _READ)
    grants |= dict.fromkeys([Path("/dev/null"), *_found(_GPU_DEVICES if box.gpus else ())], _ON_FILES | _READ)
    if box.gpus:
        grants[Path("/proc")] |= AccessFS.WRITE_FILE | AccessFS.TRUNCATE  # CUDA gives up if it cannot name its threads
        grants |= {Path("/dev/shm"): _BY_NAME, Path.home() / ".nccl.conf": _READ}
    return {path.absolute(): access for path, access in (grants | {scratch: _ALL}).items() if os.path.exists(path)}  # noqa: PTH110


@functools.cache
def _system(program: Path, search_path: str | None) -> list[Path]:
    tools = [
        program,
        *(Path(path) for name in ("gcc", "g++", "as", "ld") if (path := shutil.which(name, path=search_path))),
    ]
    prefixes = {Path("/"), Path("/usr"), Path("/usr/local")}
    prefixes |= {path.parents[1] for tool in tools for path in (tool, tool.resolve()) if path.parent.name == "bin"}
    return [*tools, *_found(_FOR_ALL), *(path for prefix in prefixes for path in installation(prefix))]


def _found(patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in Path("/").glob(pattern[1:])]


def _outermost_first(grants: dict[Path, AccessFS]) -> list[tuple[Path, AccessFS]]:
    """A link may lead out of its folder, so its target is mounted too."""
    both = {place: access for path, access in grants.items() for place in (path, path.resolve())}
    return sorted(
        (path, access)
        for path, access in both.items()
        if not any(both.get(parent) == access for parent in path.parents)
    )


def _ruleset(box: Sandbox, grants: dict[Path, AccessFS], own_network: bool) -> landlockpy.Ruleset:
    tcp = AccessNet.BIND_TCP | AccessNet.CONNECT_TCP
    ruleset = landlockpy.Ruleset(
        handled_net=AccessNet.NONE if own_network else tcp,
        scoped=Scope.SIGNAL | (Scope.NONE if box.shares_memory else Scope.ABSTRACT_UNIX_SOCKET),
    )
    for path, access in grants.items():
        ruleset.allow_path(path, access if path.is_dir() else access & _ON_FILES)
    if box.network != "none" and ruleset.handled_net:
        # NCCL and MPI listen on ports that the kernel picks, and services on ones below those.
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        ruleset.allow_port(0, AccessNet.BIND_TCP)
        for port in range(first, last + 1):
            ruleset.allow_port(port, AccessNet.CONNECT_TCP)
    return ruleset


@functools.cache
def call_filter(network: Network, *, signals: bool) -> IO[bytes]:
    """A file with the seccomp program. `signals`: something else keeps them inside. Raises RuntimeError."""
    import pyseccomp as seccomp

    calls, refuse = seccomp.SyscallFilter(seccomp.ALLOW), seccomp.ERRNO(errno.EPERM)
    answers = dict.fromkeys(_IGNORED_CALLS.split(), 0)
    answers |= dict.fromkeys(_REFUSED_CALLS.split() + ([] if signals else _SIGNALLING_CALLS.split()), errno.EPERM)
    answers["clone3"] = errno.ENOSYS  # its flags cannot be seen; the C library then uses clone
    for name, answer in answers.items():
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:  # an old library knows only old calls
            calls.add_rule(seccomp.ERRNO(answer), name)
    calls.add_rule(refuse, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _NEW_USER, _NEW_USER))
    calls.add_rule(refuse, "prlimit64", seccomp.Arg(0, seccomp.NE, 0))  # on another process

    def refuse_sockets(family: int, kind: int) -> None:
        matches = seccomp.Arg(0, seccomp.MASKED_EQ, 0xFFFF, family), seccomp.Arg(1, seccomp.MASKED_EQ, 0xF, kind)
        calls.add_rule(seccomp.ERRNO(errno.EACCES), "socket", *matches)

    if network == "none":
        calls.add_rule(seccomp.ERRNO(errno.EACCES), "socket")
    else:
        refuse_sockets(socket.AF_UNIX, socket.SOCK_STREAM)  # as Docker's and the SSH agent's are
    if network == "nccl":
        refuse_sockets(socket.AF_INET, socket.SOCK_DGRAM)
        refuse_sockets(socket.AF_INET6, socket.SOCK_DGRAM)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    calls.export_bpf(file)
    return file
