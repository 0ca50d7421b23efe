"""A YAML file as nested dicts and lists that remember their lines.

Scalars stay text until the field's type is known, so `1e-5` can be a number, `no` a name and `010` ten.
"""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cuco_ray.errors import InputError
from cuco_ray.reading.text import read_text

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000  # with aliases expanded
MAX_DEPTH = 20
COMMA_CURE = "Write numbers without commas, as in 1048576 or 0.001."

Where = tuple[str | int, ...]  # the keys and indices that lead to a value

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class Unquoted(str):
    """A scalar written without quotes, which may therefore mean a number or a truth value."""


def canonical(key: object) -> str:
    """`Sync-Scope`, `sync scope` and `syncScope` are all one key."""
    return "".join(character for character in str(key).lower() if character not in "_- ")


@dataclass
class Document:
    name: str  # the file, or what else the values came from
    data: Any = None
    lines: dict[tuple[str, ...], int] = field(default_factory=dict)

    def error(self, where: Where, problem: str) -> InputError:
        keys = tuple(canonical(key) for key in where)
        line = next((self.lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self.lines), None)
        place = f"{self.name}:{line}" if line else self.name
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in where).lstrip(".")
        return InputError(": ".join(part for part in (place, path, problem) if part))


def read_document(path: Path) -> Document:
    text = re.sub(r"(?m)^(```|~~~).*", "", read_text(path, MAX_BYTES))  # as pasted with its Markdown fence
    # A tab is ambiguous only as indentation, among spaces.
    text = re.sub(r"(?m)(?<=\S)[ \t]*\t|^[ \t]+(?=#|$)" if "\n " in text else r"\t", "  ", text)
    document = Document(str(path))
    try:
        _check_depth(text, document)
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.tag != _NULL]
    except yaml.YAMLError as error:
        line = f":{mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"{path}{line}: not valid YAML: {error}".replace(' in "<unicode string>",', "")) from None
    if len(roots) > 1:
        raise InputError(f"{path}:{roots[1].start_mark.line + 1}: a second YAML document starts here. Keep one.")
    if roots:
        document.data = _Expander(document).expand(roots[0], ())
    return document


def _check_depth(text: str, document: Document) -> None:
    """PyYAML composes by recursion, and is slow on long files, so look at the events first."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise _too_large(document)


def _too_large(document: Document) -> InputError:
    return document.error((), f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels, with aliases expanded.")


@dataclass
class _Expander:
    document: Document
    values: int = 0

    def expand(self, node: yaml.Node, where: Where, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large(self.document)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.document.error(where, f"the tag {node.tag!r} is not supported. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, where, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item, (*where, index), depth + 1) for index, item in enumerate(node.value)]
        if node.tag == _NULL:
            return None
        return node.value if getattr(node, "style", None) else Unquoted(node.value)

    def _mapping(self, node: yaml.MappingNode, where: Where, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        self._check_commas(node, where)
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.document.error(where, f"line {key.start_mark.line + 1}: a key must be a name.")
            if key.tag == _MERGE:
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(part, yaml.MappingNode):
                        raise self.document.error(where, "<< merges mappings only.")
                    merged = self.expand(part, where, depth) | merged
                continue
            name = key.value.strip()
            self.document.lines[tuple(canonical(step) for step in (*where, name))] = key.start_mark.line + 1
            if name in own:
                raise self.document.error((*where, name), "given twice. Keep one.")
            own[name] = self.expand(value, (*where, name), depth)
        return merged | own

    def _check_commas(self, node: yaml.MappingNode, where: Where) -> None:
        """YAML reads `{n: 1,024}` as n: 1, and a key 024 without a value."""
        for (key, value), (stray, nothing) in itertools.pairwise(node.value if node.flow_style else ()):
            if nothing.tag != _NULL or not all(isinstance(part, yaml.ScalarNode) for part in (key, value, stray)):
                continue
            written = f"{value.value},{stray.value}"
            if re.fullmatch(r"[-+]?[\d.]+,\d[\w.+-]*", written):
                raise self.document.error(
                    (*where, key.value),
                    f"a comma splits {written[:60]!r} in two. {COMMA_CURE} A list needs [brackets].",
                )
