"""Finds nvcc and NCCL: those named by CUDA_HOME and NCCL_HOME, else NVIDIA's wheels, else the system's."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cuco_ray.backends import process, sandbox
from cuco_ray.errors import SetupError

OLDEST_NCCL = (2, 30)
_CURE = "Install the `cuda` extra (pip install '.[cuda]' in the checkout)"


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    cuda_version: str
    cuda_include: Path
    cuda_lib: Path
    nccl_version: str
    nccl_include: Path
    nccl_lib: Path

    @property
    def identity(self) -> str:
        """For cache keys. Binaries hold no paths, so they serve every node with these versions."""
        return f"CUDA {self.cuda_version}, NCCL {self.nccl_version}"

    @property
    def folders(self) -> tuple[Path, ...]:
        """What nvcc, and what it has built, must be able to read."""
        own = (self.cuda_include, self.cuda_lib, self.nccl_include, self.nccl_lib)
        return (*own, *sandbox.installation(self.nvcc.parents[1]))

    def compile_flags(self, arch: str) -> list[str]:
        code = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
        return ["-std=c++20", "-O3", code, "--expt-relaxed-constexpr", f"-I{self.nccl_include}"]

    def link_flags(self, *libraries: str) -> list[str]:
        """The CUDA runtime and NCCL, and others such as "cublas". Wheels lack the plain .so names."""
        flags = ["-cudart=none", "-cudadevrt=none", f"-L{self.nccl_lib}", f"-L{self.cuda_lib}", "-l:libnccl.so.2"]
        for name in ("cudart", *libraries):
            versioned = sorted(self.cuda_lib.glob(f"lib{name}.so.*"))
            if not versioned:
                raise SetupError(f"{self.cuda_lib} has no lib{name}. {_CURE}, or set CUDA_HOME to a full toolkit.")
            flags.append(f"-l:{versioned[0].name}")
        return flags

    def environment(self) -> dict[str, str]:
        """What a program built with this toolchain needs to find its libraries."""
        folders = [str(self.nccl_lib), str(self.cuda_lib), os.environ.get("LD_LIBRARY_PATH", "")]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def _homes(variable: str, wheel: str) -> Iterator[Path]:
    """A variable that is set is the only place looked at: a silent fallback would hide a typing error."""
    if named := os.environ.get(variable):
        yield Path(named)
        return
    yield from (Path(folder) / "nvidia" / wheel for folder in sys.path if folder)
    if found := shutil.which("nvcc"):
        yield Path(found).resolve().parent.parent
    yield from (Path("/usr/local/cuda"), Path("/usr/local"), Path("/usr"))


def _library_folder(home: Path, name: str) -> Path | None:
    folders = [home / "lib64", home / "lib", *home.glob("lib/*-linux-gnu")]
    return next((folder for folder in folders if any(folder.glob(f"lib{name}.so.*"))), None)


def _find_cuda() -> tuple[Path, str, Path, Path]:
    for home in _homes("CUDA_HOME", "cu13"):
        nvcc = home / "bin" / "nvcc"
        if nvcc.is_file() and (lib := _library_folder(home, "cudart")):
            version = re.search(r"V(\d+\.\d+\.\d+)", process.run([nvcc, "--version"], seconds=60).output)
            if version:
                return nvcc, version[1], home / "include", lib
    raise SetupError(f"No CUDA toolkit with nvcc was found. {_CURE}, or set CUDA_HOME.")


def _find_nccl() -> tuple[str, Path, Path]:
    seen = ""
    for home in _homes("NCCL_HOME", "nccl"):
        header = home / "include" / "nccl.h"
        if header.is_file() and (lib := _library_folder(home, "nccl")):
            numbers = re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text(errors="replace"))
            if tuple(map(int, numbers)) >= OLDEST_NCCL:
                return ".".join(numbers), header.parent, lib
            seen = f" ({home} has {'.'.join(numbers)})"
    raise SetupError(f"NCCL {OLDEST_NCCL[0]}.{OLDEST_NCCL[1]} or later was not found{seen}. {_CURE}, or set NCCL_HOME.")


@cache
def find() -> Toolchain:
    """Raises SetupError, with the cure."""
    return Toolchain(*_find_cuda(), *_find_nccl())
