"""Changing a source file's evolve blocks."""

from collections.abc import Sequence

from cuco_ray.model.blocks import END, MARKER, START, BlockError, read_blocks

__all__ = ["END", "START", "BlockError", "marked", "read_blocks", "unmarked", "with_blocks"]


def with_blocks(source: str, texts: Sequence[str]) -> str:
    """Replace the contents of every block."""
    for block, text in reversed(list(zip(read_blocks(source), texts, strict=True))):
        source = source[: block.start] + _whole_lines(text) + source[block.end :]
    return source


def marked(source: str) -> str:
    """A file with blocks is kept as it is. Any other becomes one block, so that it may gain includes too."""
    return source if read_blocks(source) else f"{START}\n{_whole_lines(source)}{END}\n"


def unmarked(source: str) -> str:
    return MARKER.sub("", source)


def _whole_lines(text: str) -> str:
    return text if not text or text.endswith("\n") else text + "\n"
