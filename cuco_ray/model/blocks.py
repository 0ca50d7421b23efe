"""Evolve blocks: the parts of a source file that mutations may change."""

import re
from dataclasses import dataclass

from cuco_ray.model.source import line_at

START = "// EVOLVE-BLOCK-START"
END = "// EVOLVE-BLOCK-END"

MARKER = re.compile(r"^\ufeff?[ \t]*//[ \t]*EVOLVE-BLOCK-(START|END)\b[^\n]*\n?", re.MULTILINE)


class BlockError(ValueError):
    """The markers do not pair up. The message names the line."""


@dataclass(frozen=True)
class Block:
    """`source[start:end]` is the whole lines between two markers."""

    start: int
    end: int
    text: str


def read_blocks(source: str) -> list[Block]:
    """The blocks in order; none for a file without markers. Raises BlockError."""
    blocks, opening = [], None
    for marker in MARKER.finditer(source):
        if (marker[1] == "START") == (opening is not None):
            problem = "inside another block" if opening else f"without {START} before it"
            raise BlockError(f"line {line_at(source, marker.start())}: EVOLVE-BLOCK-{marker[1]} {problem}")
        if opening:
            blocks.append(Block(opening.end(), marker.start(), source[opening.end() : marker.start()]))
        opening = None if opening else marker
    if opening:
        raise BlockError(f"line {line_at(source, opening.start())}: EVOLVE-BLOCK-START without {END} after it")
    return blocks
