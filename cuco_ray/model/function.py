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
    """

    kind: Literal["tensor", "constant", "size", "varying", "group", "tuple", "list", "dict"]
    text: str = ""
    items: tuple["Value", ...] = ()  # of a tuple, list or dict
    keys: tuple[str, ...] = ()  # of a dict

    def leaves(self) -> Iterator["Value"]:
        if self.kind in ("tuple", "list", "dict"):
            for item in self.items:
                yield from item.leaves()
        else:
            yield self


class Function(Record):
    file: str  # such as step.py
    source: str  # it defines `name` and `example_inputs`
    name: str = "step"
    modules: dict[str, str] = {}  # path: source, of the files beside it that it imports
    parameters: dict[str, Value] = {}  # all of them, in order, with those that keep their default
    results: dict[str, Value] = {}  # a condition over the dimensions, `rank` and `ranks`: what is returned there

    def result(self, names: Mapping[str, int]) -> Value:
        """`names` has the dimensions, `rank` and `ranks`."""
        return next(value for condition, value in self.results.items() if expression.evaluate(condition, names))
