"""Turns the addresses in the runtime's reports into source lines."""

import re
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from cuco_ray.backends import process
from cuco_ray.backends.interface import Build
from cuco_ray.backends.sandbox import Sandbox
from cuco_ray.model.job import Job

MAX_QUOTE = 160

_SITE = re.compile(r"(,? at )?@([0-9a-f]+)@")
# runtime/world.h numbers the judge's own actions.
_JUDGE = {0: "", 1: " to set the step's inputs", 2: " to poison it before the step", 3: " to take the step's outputs"}

Line = tuple[str, int]  # a file's name and a line's number


def name_lines(job: Job, build: Build, message: str) -> str:
    """Replace each @address@, and quote the lines of the kernel and of the workload's headers that come up."""
    files = files_of(job, build)
    addresses = sorted({int(match[2], 16) for match in _SITE.finditer(message)} - set(_JUDGE))
    chains = inlined_at(job, build, addresses)
    quotes: dict[Line, str] = {}

    def name(match: re.Match[str]) -> str:
        address = int(match[2], 16)
        if address in _JUDGE:
            return _JUDGE[address]
        chain = chains.get(address, [])
        chain = [line for line in chain if "CUCO_KERNEL" not in text_of(files, line)] or chain
        own = [line for line in chain if line[0] in files]
        # The innermost line, the kernel's own line nearest to it, and the outermost.
        shown = list(dict.fromkeys(chain[:1] + own[:1] + own[-1:]))
        quotes.update({line: text_of(files, line)[:MAX_QUOTE] for line in shown if line in own})
        return (match[1] or "") + (" from ".join(map(label, shown)) or "an unknown line")

    named = _SITE.sub(name, message)
    return "\n".join([named, *(f"  {label(line)}: {text}" for line, text in quotes.items())])


def own_sites(job: Job, build: Build, sites: Collection[int]) -> set[int]:
    """Those that lie in the kernel or the workload's headers, and not in a header part."""
    files = files_of(job, build)
    return {site for site, chain in inlined_at(job, build, sorted(sites)).items() if chain and chain[0][0] in files}


def nearest_own_lines(job: Job, build: Build, sites: Collection[int]) -> set[Line]:
    files = files_of(job, build)
    chains = inlined_at(job, build, sorted(sites)).values()
    return {line for chain in chains for line in [line for line in chain if line[0] in files][:1]}


def files_of(job: Job, build: Build) -> dict[str, str]:
    return {**job.workload.headers, "kernel.cu": build.source}


def text_of(files: Mapping[str, str], line: Line) -> str:
    file, number = line
    return "".join(files.get(file, "").split("\n")[number - 1 : number]).strip()


def label(line: Line) -> str:
    file, number = line
    return f"line {number}" if file == "kernel.cu" else f"{file}:{number}"


def inlined_at(job: Job, build: Build, addresses: list[int]) -> dict[int, list[Line]]:
    """For each address, its line and those of the calls inlined there, less the simulator's and the system's."""
    chains: dict[int, list[Line]] = {}
    if not addresses or not shutil.which("addr2line"):
        return chains
    chain: list[Line] = []
    with tempfile.TemporaryDirectory(prefix="cuco-sim-") as folder:
        Path(folder, "kernel.so").write_bytes(build.binary)
        command = ["addr2line", "-aie", "kernel.so", *map(hex, addresses)]
        done = process.run(command, seconds=60, cwd=Path(folder), box=Sandbox(job.sandbox))
    for text in done.output.splitlines():
        if re.fullmatch(r"0x[0-9a-f]+", text):
            chain = chains.setdefault(int(text, 16), [])
        elif (match := re.match(r"(.*):([1-9]\d*)", text)) and not re.search(r"/cuco_sim/|/include/c\+\+/", text):
            chain.append((Path(match[1]).name, int(match[2])))
    return chains
