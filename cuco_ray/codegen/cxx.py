"""How a graph's types, names and sizes are written in C++."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from cuco_ray import templating
from cuco_ray.model.size import COMPARISONS, Atom, Size

TEMPLATES = templating.environment(Path(__file__).parent / "templates")

_TYPES = {"float64": "double", "float32": "float", "float16": "f16", "bfloat16": "bf16", "bool": "bool"}
_TYPES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_FUNCTIONS = {"//": "floor_div", "%": "floor_mod", "min": "minimum", "max": "maximum", "cdiv": "cdiv"}
_RESERVED = frozenset((Path(__file__).parent / "reserved.txt").read_text(encoding="utf-8").split())


def c_type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


class Names:
    """Gives each thing an identifier that is like its own name, and that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def new(self, wish: str) -> str:
        name = re.sub(r"^(?=_|\d)", "n", re.sub(r"\W+|__+", "_", wish))
        # Names in capitals may be macros, and the others are those of a functor's own variables.
        if name in _RESERVED or re.fullmatch(r"[iv]\d+|[A-Z][A-Z_\d]{2,}|(nccl|cuda|cublas|Loop|comm_).*", name):
            name += "_"
        stem, number = name, 1
        while name in self._taken:
            name = f"{stem.rstrip('_')}_{(number := number + 1)}"
        self._taken.add(name)
        return name


def on_host(size: Size | str, dims: Mapping[str, str]) -> str:
    """`dims` has the identifier of each dimension."""

    def spell(atom: Atom) -> str | None:
        if atom.op in _FUNCTIONS:
            return f"{_FUNCTIONS[atom.op]}({', '.join(arg.text(spell) for arg in atom.args)})"
        return dims.get(atom.name)

    return (Size.parse(size) if isinstance(size, str) else size).text(spell)


def real_on_host(arithmetic: str, dims: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: dims.get(word[0], word[0]), arithmetic)


def as_test(condition: str, dims: Mapping[str, str]) -> str:
    terms = Size.parse(condition).terms
    if not all(monomial and all(atom.op in COMPARISONS for atom, _ in monomial) for monomial in terms):
        return on_host(condition, dims)
    choices = [" && ".join(on_host(Size.of(atom), dims) for atom, _ in monomial) for monomial in terms]
    return " || ".join(f"({choice})" if len(choices) > 1 else choice for choice in choices)
