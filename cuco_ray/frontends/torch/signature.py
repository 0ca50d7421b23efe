"""The workload's tensors and roles, and how the function's arguments and results map to them."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from cuco_ray.codegen.domain import Point
from cuco_ray.frontends.torch.fitting import Fitter, Unfit, condition
from cuco_ray.frontends.torch.operations import GroupSlot, Path, Slot
from cuco_ray.frontends.torch.survey import Plan
from cuco_ray.frontends.torch.variants import tabled
from cuco_ray.judge.pytorch.nested import leaves
from cuco_ray.model.function import Value
from cuco_ray.model.workload import TensorSpec

Key = tuple[int, int]  # (ranks, rank)
Seen = list[tuple[Point, Any]]


class Signature:
    """Raises Unfit. A tensor whose shape differs between ranks becomes several, each with a role."""

    def __init__(self, plan: Plan, returned: Mapping[Path, str]) -> None:
        self._plan, self._returned = plan, returned
        self.inputs: dict[str, TensorSpec] = {}
        self.outputs: dict[str, TensorSpec] = {}
        self.roles: dict[str, str] = {}
        self.names: dict[Key, dict[Path, str]] = {}
        self._seen: dict[Path, Seen] = defaultdict(list)
        forms: dict[Key, dict[str, Any]] = {}
        for sample in plan.samples:
            for rank, trace in enumerate(sample.traces):
                form = {"argument": trace.arguments, "result": trace.result}
                known = forms.setdefault(key := (sample.dims["ranks"], rank), form)
                if _outline(known) != _outline(form):
                    raise Unfit
                self.names[key] = {}
                for path, leaf in leaves(form):
                    self._seen[path].append(({**sample.dims, "rank": rank}, leaf))
        for path, seen in sorted(self._seen.items(), key=lambda item: item[0][0]):
            self._add_tensors(path, [(point, leaf) for point, leaf in seen if _is_own_tensor(path, leaf)])

        self.parameters = {}
        for name in plan.samples[0].traces[0].arguments:
            values = self._by_rank({key: form["argument"][name] for key, form in forms.items()}, ("argument", name))
            by_rank = Value(kind="by_rank", keys=tuple(values), items=tuple(values.values()))
            self.parameters[name] = by_rank if len(values) > 1 else by_rank.items[0]
        self.results = self._by_rank({key: form["result"] for key, form in forms.items()}, ("result",))

    def _condition(self, keys: Sequence[Key]) -> str:
        points = {key: {"ranks": key[0], "rank": key[1]} for key in self.names}
        return condition([points[key] for key in keys], [point for key, point in points.items() if key not in keys])

    def _add_tensors(self, path: Path, seen: Seen) -> None:
        histories: dict[Key, list[tuple[str, tuple[int, ...]]]] = defaultdict(list)
        for point, slot in seen:
            histories[point["ranks"], point["rank"]].append((slot.dtype, slot.shape))
        kinds: dict[int, dict[str, list[Key]]] = {ranks: defaultdict(list) for ranks, _ in self.names}
        for key, history in histories.items():
            kinds[key[0]][str(history)].append(key)
        if len({len(each) for each in kinds.values()}) > 1:  # a role needs a rank at every count
            raise Unfit
        for parts in zip(*(each.values() for each in kinds.values()), strict=True):
            keys = list(itertools.chain(*parts))
            own = [({**point, "rank": 0}, slot) for point, slot in seen if (point["ranks"], point["rank"]) in keys]
            if len({(slot.dtype, len(slot.shape)) for _, slot in own}) > 1:
                raise Unfit
            fitter = Fitter([point for point, _ in own], tabled(self._plan))
            shape = tuple(str(fitter.number(sizes)) for sizes in zip(*(slot.shape for _, slot in own), strict=True))
            spec = TensorSpec(dtype=own[0][1].dtype, shape=shape, role=self._role(keys), ordinary=True)
            name = self._name(path)
            for key in keys:
                self.names[key][path] = name
            if path[0] == "argument":
                self.inputs[name] = spec
            if path[0] == "result" or any(slot.written for _, slot in own):
                self.outputs[name] = spec

    def _role(self, keys: Sequence[Key]) -> str | None:
        if len(keys) == len(self.names):
            return None
        test = self._condition(keys)
        known = {text: role for role, text in self.roles.items()}
        usual = {"rank == 0": "first", "rank != 0": "not_first", "rank == ranks - 1": "last"}
        self.roles[role := known.get(test) or usual.get(test) or f"role_{len(self.roles) + 1}"] = test
        return role

    def _name(self, path: Path) -> str:
        if path[0] == "argument":
            stem = "_".join(path[1:])
        else:
            stem = self._returned.get(path[1:]) or "_".join((self._returned.get((), "out"), *path[1:]))
        stem = re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", stem)[:56]
        names = [stem, f"{stem}_out"][: 1 + (path[0] == "result")]
        names += [f"{stem}_{number}" for number in range(2, len(self.inputs) + len(self.outputs) + 3)]
        return next(name for name in names if name not in self.inputs and name not in self.outputs)

    def _by_rank(self, forms: Mapping[Key, Any], path: Path) -> dict[str, Value]:
        keys: dict[Value, list[Key]] = defaultdict(list)
        for key, form in forms.items():
            keys[self._value(form, path, key)].append(key)
        return {self._condition(own): each for each, own in keys.items()}

    def _value(self, form: Any, path: Path, key: Key) -> Value:
        if isinstance(form, dict):
            items = tuple(self._value(item, (*path, str(name)), key) for name, item in form.items())
            return Value(kind="dict", items=items, keys=tuple(map(str, form)))
        if isinstance(form, tuple | list):
            items = tuple(self._value(item, (*path, str(at)), key) for at, item in enumerate(form))
            if fields := getattr(form, "__match_args__", ()):
                return Value(kind="tuple", text=type(form).__name__, items=items, keys=fields)
            return Value(kind="list" if isinstance(form, list) else "tuple", items=items)
        if form is GroupSlot:
            return Value(kind="group")
        if isinstance(form, Slot):
            if name := self.names[key].get(form.argument or path):
                return Value(kind="tensor", text=name)
            return Value(kind="constant", text=f"torch.empty({form.shape}, dtype=torch.{form.dtype})")
        seen = [(point, leaf) for point, leaf in self._seen[path] if type(leaf) is type(form)]
        if all(repr(leaf) == repr(form) for _, leaf in seen):
            return Value(kind="constant", text=_source(form))
        try:
            if type(form) is int:
                size = Fitter([point for point, _ in seen], tabled(self._plan)).number([leaf for _, leaf in seen])
                return Value(kind="size", text=str(size))
        except Unfit:
            pass
        return Value(kind="varying")


def _is_own_tensor(path: Path, leaf: Any) -> bool:
    return isinstance(leaf, Slot) and (path[0] == "argument" or (leaf.argument is None and all(leaf.shape)))


def _outline(form: Any) -> list[tuple[Path, bool]]:
    return [(path, _is_own_tensor(path, leaf)) for path, leaf in leaves(form)]


def _source(constant: Any) -> str:
    if isinstance(constant, float) and not math.isfinite(constant):
        return f"float('{constant}')"
    spellings = {
        "device": f"torch.{constant!r}",
        "RedOpType": f"torch.distributed.ReduceOp.{getattr(constant, 'name', '')}",
    }
    return spellings.get(type(constant).__name__, repr(constant))
