"""How this node's NCCL is set up. A runner must find the same in its sandbox, or its baseline is not the user's."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from cuco_ray.backends.cuda import devices

ETC = Path("/etc")

_DEFAULT_TOPOLOGY = Path("/var/run/nvidia-topologyd")
_NAMES_A_FILE = re.compile(r"NCCL_\w+_(FILE|PLUGIN)=(/.*\.(xml|conf|so[.\d]*))")
_PROXY_GIN = "2"


def settings(given: Mapping[str, str]) -> dict[str, str]:
    """What NCCL ends up with. Its files fill in only what the environment leaves open."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")} | dict(given)
    for file in (_users_file(variables), ETC / "nccl.conf"):
        variables = dict(line.split("=", 1) for line in _lines(file) if re.match(r"NCCL_\w+=", line)) | variables
    return variables


def environment(given: Mapping[str, str]) -> dict[str, str]:
    """`given`, and what a runner needs besides."""
    variables, known = dict(given), settings(given)
    if (file := _users_file(known)).is_file():
        variables["NCCL_CONF_FILE"] = str(file)  # NCCL looks in HOME, which for a runner is its scratch folder
    # NCCL would choose EFA's own GIN transport, which kernels are built without.
    if "NCCL_GIN_TYPE" not in known and any(map(devices.is_efa, devices.rdma_nics())):
        variables["NCCL_GIN_TYPE"] = _PROXY_GIN
    return variables


def files(variables: Mapping[str, str]) -> list[Path]:
    """Topologies and plugins. NCCL goes on without a word, and more slowly, when it cannot read one."""
    named = (_NAMES_A_FILE.fullmatch(f"{name}={value}") for name, value in settings(variables).items())
    libraries = (line for file in (ETC / "ld.so.conf.d").glob("*.conf") for line in _lines(file))
    paths = [*(match[2] for match in named if match), *(line for line in libraries if line.startswith("/"))]
    return [_DEFAULT_TOPOLOGY, *map(Path, paths)]


def _users_file(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf")


def _lines(file: Path) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from map(str.strip, file.read_text(errors="replace").splitlines())
