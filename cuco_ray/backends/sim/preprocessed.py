"""Reading what g++ -E gives, and joining its text for the device with its text for the host."""

import re
from collections.abc import Iterator

from cuco_ray.model.source import code_only

_MARKER = re.compile(r'^# (\d+) "(.*)"((?: \d)*)$', re.MULTILINE)
_CONTAINER = re.compile(r"\b(?:namespace|struct|class|union)\b[^()]*$|\bextern\s*$")
_DECORATION = re.compile(r"\b(?:alignas|__attribute__)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_ON_DEVICE = re.compile(r"\b__(?:device|global)__\b")

Place = tuple[str, int, int]  # a file, and a first and a last line


def own_code(text: str) -> str:
    """Blank out literals, directives and the system's headers. Every character keeps its offset."""
    pieces, done, system = [], 0, False
    for marker in [*_MARKER.finditer(text), None]:
        piece = text[done : marker.start() if marker else None]
        pieces.append(" " * len(piece) if system else code_only(piece))
        if marker:
            pieces.append(" " * len(marker[0]))
            done, system = marker.end(), "3" in marker[3]
    return re.sub(r"^#pragma.*", lambda line: " " * len(line[0]), "".join(pieces), flags=re.MULTILINE)


def with_host_functions(device: str, host: str) -> str:
    """nvcc compiles a file once with __CUDA_ARCH__ and once without. Host functions are taken from the second."""
    for_host = {place: host[start:end] for place, start, end in _host_bodies(host)}
    pieces, done = [], 0
    for place, start, end in _host_bodies(device):
        pieces += [device[done:start], for_host.get(place, device[start:end])]
        done = end
    return "".join([*pieces, device[done:]])


def _host_bodies(text: str) -> Iterator[tuple[Place, int, int]]:
    """Of the functions that span several lines, since only those can hold an #if."""
    code = own_code(text)
    head = opened = depth = 0
    for match in re.finditer(r"[{};]", code):
        if depth:
            depth += (match[0] == "{") - (match[0] == "}")
            if depth or re.compile(r"\s*[,{)]").match(code, match.end()):  # an initialiser: the head goes on
                continue
            if ")" in code[head:opened] and not _ON_DEVICE.search(code, head, match.end()):
                (file, first), (_, last) = _line_of(text, opened), _line_of(text, match.end())
                if last > first:
                    yield (file, first, last), opened, match.end()
        elif match[0] == "{" and not _CONTAINER.search(_DECORATION.sub("", code[head : match.start()])):
            opened, depth = match.start(), 1
            continue
        head = match.end()


def _line_of(text: str, offset: int) -> tuple[str, int]:
    marker = _MARKER.match(text, text.rfind("\n# ", 0, offset) + 1)
    return (marker[2], int(marker[1]) + text.count("\n", marker.end(), offset) - 1) if marker else ("", 0)
