"""The user's PyTorch function, as a workload keeps it."""

from collections.abc import Iterator, Mapping
from typing import Literal

from cuco_ray.model import expression
from cuco_ray.model.base import Record


class Value(Record):
    """An argument or a result. What `text` holds depends on the kind:

    tensor    its name in the workload. A result that names an input is that argument itself
    constant  Python source, such as `1e-06`, `None` or `torch.bfloat16`
    size      an integer expression over the dimensions, `rank` and `ranks`
    varying   nothing: a constant that differs between shapes or ranks, as `example_inputs` gives it
    group     nothing: the process group
    tuple     the name of its class, if it has named fields
    by_rank   nothing: an argument whose form differs between ranks. `keys` has a condition for each of `items`
    """

    kind: Literal["tensor", "constant", "size", "varying", "group", "by_rank", "tuple", "list", "dict"]
    text: str = ""
    items: tuple["Value", ...] = ()  # of a tuple, list or dict
    keys: tuple[str, ...] = ()  # of a dict, or the fields of a named tuple

    def leaves(self) -> Iterator["Value"]:
        if self.kind in ("by_rank", "tuple", "list", "dict"):
            for item in self.items:
                yield from item.leaves()
        else:
            yield self

    def at(self, names: Mapping[str, int]) -> "Value":
        """Its form on one rank. `names` has the dimensions, `rank` and `ranks`."""
        if self.kind != "by_rank":
            return self
        return next(item for key, item in zip(self.keys, self.items, strict=True) if expression.evaluate(key, names))


class Function(Record):
    file: str  # such as step.py
    source: str  # it defines `name` and `example_inputs`
    name: str = "step"
    signature: str = ""  # its parameters as a `def` lists them, such as `x, w, *, eps`
    modules: dict[str, str] = {}  # path: source, of the files beside it that it imports
    parameters: dict[str, Value] = {}  # all of them, in order, with those that keep their default
    results: dict[str, Value] = {}  # a condition over the dimensions, `rank` and `ranks`: what is returned there
    caches: bool = False  # its first call does more than later ones
    rearranged: tuple[str, ...] = ()  # the parameters whose lists or dicts it changes, as by `state["step"] += 1`

    @property
    def hindrance(self) -> str:
        """What keeps a kernel from taking its place in a program, if anything does."""
        return " ".join(
            f"{self.file}: {self.name} changes the entries of `{name}`, which a kernel cannot do for its caller. "
            "Update tensors with `copy_`, keep counters in tensors, or work on a copy of the list or dict."
            for name in self.rearranged[:1]
        )

    def arguments(self, names: Mapping[str, int]) -> Value:
        """One rank's, as a dict. `names` has the dimensions, `rank` and `ranks`."""
        items = tuple(value.at(names) for value in self.parameters.values())
        return Value(kind="dict", items=items, keys=tuple(self.parameters))

    def result(self, names: Mapping[str, int]) -> Value:
        """`names` has the dimensions, `rank` and `ranks`."""
        return next(value for condition, value in self.results.items() if expression.evaluate(condition, names))
