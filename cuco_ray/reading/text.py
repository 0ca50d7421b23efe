"""Text files in any common encoding, and suggestions for misspelt names."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path

from bs4 import UnicodeDammit

from cuco_ray.errors import InputError
from cuco_ray.model.source import plain_spaces

_MOST_LISTED = 24


def read_text(path: Path, limit: int) -> str:
    """The file's text with LF line ends and plain spaces. `limit` is in bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.{similar_file(path)}") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 1024} KiB.")
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path}: this is not a text file. Save it as UTF-8.")
    return plain_spaces(text).rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def closest(word: str, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence for an unknown `word`: the name that was probably meant, or else the choices."""
    names = list(known)
    if match := closest(word, names):
        return f"Did you mean {match!r}?"
    if not names:
        return "None is defined."
    return f"Choose from {', '.join(names[:_MOST_LISTED])}{', ...' if len(names) > _MOST_LISTED else '.'}"


def similar_file(path: Path) -> str:
    """A sentence, with a leading space, that names a similar neighbour of a missing path. Empty if there is none."""
    try:
        match = closest(path.name, (entry.name for entry in path.parent.iterdir()))
    except OSError:
        return ""
    return f" Did you mean {str(path.parent / match)!r}?" if match and match != path.name else ""
