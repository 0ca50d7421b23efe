"""NAME.step as code: its signature, and the way between its arguments and the operator's."""

import ast
import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from cuco_ray.errors import InputError
from cuco_ray.export import sizes
from cuco_ray.model.function import Function, Value
from cuco_ray.model.workload import Range, Workload

Way = tuple[int | str, ...]  # the indices and keys that lead to a leaf


@dataclass(frozen=True)
class Number:
    name: str
    code: str  # over the parameters
    judged: str  # code for the value that the kernel has built in; empty if only example_inputs knows


@dataclass(frozen=True)
class Result:
    condition: str
    code: str


class Call:
    """A CUDA workload is called as if its function took the inputs, and returned the outputs."""

    def __init__(self, workload: Workload, shape: str) -> None:
        self._workload, self._sizes = workload, workload.shapes[shape]
        self._dims, self._inputs = list(self._sizes), list(workload.inputs)
        self._fresh = [name for name in workload.outputs if name not in workload.inputs]
        if not self._inputs:
            raise InputError(f"{workload.name} has no input, so a call would not say on which device it is to run.")
        self.optional = [name for name, spec in workload.inputs.items() if spec.role and workload.function]
        self._number_equations: dict[str, str] = {}
        function = workload.function or self._implied_function()
        if function.hindrance:
            raise InputError(function.hindrance)
        self.module = module_name(function.file)

        self.group = "None"
        self.conditions: list[str] = []  # that the arguments have the operator's form
        self.constants: list[str] = []  # that those compare with
        self.numbers: list[Number] = []
        self._tensors: dict[str, str] = {}  # name: code over the parameters
        self._only_where = ""  # the ranks that have the argument at hand, if not all
        self.uses_rank = len(function.results) > 1
        self._schema: list[tuple[str, str, str]] = []
        rebuilt = {name: self._take(value, name, name) for name, value in function.parameters.items()}
        self.tensors = [self._tensor_code(name) for name in self._inputs]
        if self.uses_rank:  # which rank takes which form is known only for these
            self.conditions.insert(0, f"_ranks in {workload.ranks}")
        places = [place for place, (kind, _, _) in enumerate(self._schema) if kind.startswith("Tensor")]
        self.tensor_places = tuple(places[list(self._tensors).index(name)] for name in self._inputs)

        self.signature = function.signature  # a user's defaults may name anything, so they are copied on import
        self.without_gradients = _is_without_gradients(function)
        arguments = next(n for n in ast.walk(ast.parse(f"lambda {self.signature}: 0")) if isinstance(n, ast.arguments))
        self.forwarded = _passed(arguments, {name: name for name in rebuilt})
        self.rebuilt = _passed(arguments, rebuilt)
        self.schema = self._operator_parameters()
        self.solutions = self._solutions_by_role()

        self.results = [Result(self._code(when), self._give(value)) for when, value in function.results.items()]
        self.results_use_sizes = any(
            leaf.kind == "size" for tree in function.results.values() for leaf in tree.leaves()
        )
        self.ways = {n: way for tree in function.results.values() for n, way in _ways(tree) if n in self._fresh}

    def _code(self, expression: str) -> str:
        return sizes.as_code(expression, self._dims)

    def _tensor_code(self, name: str) -> str:
        if name not in self.optional:
            return self._tensors[name]
        role = self._workload.roles[self._workload.inputs[name].role or ""]
        return f"{self._tensors[name]} if {self._on_ranks(role)} else None"

    def _solve(self, inputs: Sequence[str], *, guess: bool) -> tuple[list[tuple[int, str]], list[str]]:
        """From these inputs and the numbers: code for each dimension by its place, and the dimensions left open."""
        equations = self._number_equations | {
            f"_t[{self._inputs.index(name)}].shape[{axis}]": text
            for name in inputs
            for axis, text in enumerate(self._workload.inputs[name].shape)
        }
        solved: dict[str, str] = {}
        left: list[str] = []
        while len(known := [*solved, *left]) < len(self._dims):
            found = sizes.solve(equations, self._dims, known, guess=False)
            if found := found or sizes.solve(equations, self._dims, known, guess=guess):
                solved[found[0]] = found[1]
            else:
                left.append(min((name for name in self._dims if name not in known), key=self._varies))
        return [(self._dims.index(name), code) for name, code in solved.items()], left

    def _solutions_by_role(self) -> dict[str, list[tuple[int, str]]]:
        """By a condition on the rank. Outside a tensor's role, a PyTorch step does not have that argument."""
        workload, found = self._workload, {}
        roles = list(dict.fromkeys(workload.inputs[name].role for name in self.optional))
        for rank, ranks in [(rank, count) for count in workload.ranks for rank in range(count)]:
            own = [role for role in roles if workload.has_role(role, rank, ranks)]
            condition = " and ".join(f"{'not ' * (r not in own)}({self._code(workload.roles[r])})" for r in roles if r)
            if condition not in found:
                inputs = [n for n in self._inputs if n not in self.optional or workload.inputs[n].role in own]
                found[condition] = self._solve(inputs, guess=True)[0]
        return found

    def _varies(self, name: str) -> int:
        """A range varies most."""
        found = [shape[name] for shape in self._workload.shapes.values()]
        return 2 if any(isinstance(size, Range) for size in found) else int(len(set(found)) > 1)

    def _implied_function(self) -> Function:
        def free(name: str) -> str:
            return free(f"{name}_") if keyword.iskeyword(name) or name in parameters else name

        parameters: dict[str, Value] = {}
        for name in self._inputs:
            parameters[free(name.lstrip("_") or "x")] = Value(kind="tensor", text=name)
        listed = [*parameters, "*"]
        for dim in self._solve(self._inputs, guess=False)[1]:
            listed.append(
                (name := free(dim.lstrip("_") or "n")) + ("" if self._varies(dim) else f"={self._sizes[dim]}")
            )
            parameters[name] = Value(kind="size", text=dim)
        listed.append(f"{(name := free('group'))}=None")
        parameters[name] = Value(kind="group")
        outputs = tuple(Value(kind="tensor", text=name) for name in self._workload.outputs)
        result = outputs[0] if len(outputs) == 1 else Value(kind="tuple", items=outputs)
        return Function(
            file="step.py", source="", signature=", ".join(listed), parameters=parameters, results={"1": result}
        )

    def _take(self, value: Value, code: str, name: str) -> str:
        """Adds the argument at `code` to the operator's. Returns code that makes it again from those."""
        if value.kind == "by_rank":
            return self._take_by_rank(value, code, name)
        if value.kind == "group":
            self.group = code
            return "group"
        if value.kind == "tensor":
            if value.text not in self._tensors:
                self._tensors[value.text] = code
                mutable = f"(a{len(self._schema)}!)" if value.text in self._workload.outputs else ""
                self._add_parameter(f"Tensor{mutable}", value.text)
            first = self._tensors[value.text]
            self.conditions.append(f"_isinstance({code}, _Tensor)" if first == code else f"{code} is {first}")
            return f"_t[{self._inputs.index(value.text)}]"
        if value.kind in ("size", "varying") or (value.kind == "constant" and _is_number(value.text)):
            return self._take_number(value, code, name)
        if value.kind == "constant":
            held = f"_constant{len(self.constants)}"
            self.conditions.append(
                f"{code} is None" if value.text == "None" else f"not _isinstance({code}, _Tensor) and {code} == {held}"
            )
            self.constants.append(value.text)
            return held
        keys = value.keys if value.kind == "dict" else range(len(value.items))
        kinds = "_Mapping" if value.kind == "dict" else "_Sequence"
        self.conditions += [f"_isinstance({code}, {kinds})", f"_len({code}) == {len(value.items)}"]
        self.conditions += [f"{key!r} in {code}" for key in value.keys if value.kind == "dict"]
        if value.kind == "tuple" and value.keys:
            self.conditions.append(f"_getattr({code}, '_fields', ()) == {value.keys}")
        pairs = zip(keys, value.items, strict=True)
        return self._container(value, [self._take(item, f"{code}[{key!r}]", f"{name}_{key}") for key, item in pairs])

    def _container(self, value: Value, items: list[str], module: str = "") -> str:
        if value.kind == "dict":
            return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(value.keys, items, strict=True)) + "}"
        listed = f"[{', '.join(items)}]" if value.kind == "list" else f"({''.join(f'{item}, ' for item in items)})"
        if not value.keys:
            return listed
        self.constants.append(f"collections.namedtuple({value.text!r}, {value.keys})")
        return f"{module}_constant{len(self.constants) - 1}{listed}"

    def _take_by_rank(self, value: Value, code: str, name: str) -> str:
        outer, tests, rebuilt = self.conditions, [], []
        for key, item in zip(value.keys, value.items, strict=True):
            self.conditions, self._only_where = [], self._on_ranks(key)
            rebuilt.append(f"{self._take(item, code, name)} if {self._only_where} else ")
            tests.append(f"({' and '.join(self.conditions) or True}) if {self._only_where} else ")
        self.conditions, self._only_where = [*outer, f"({''.join(tests)}False)"], ""
        return f"({''.join(rebuilt)}None)"

    def _on_ranks(self, condition: str) -> str:
        """As code that the step's own parameters cannot confuse."""
        self.uses_rank = True
        return re.sub(r"\branks?\b", r"_\g<0>", f"({self._code(condition)})")

    def _take_number(self, value: Value, code: str, name: str) -> str:
        held, is_size = f"_n[{len(self.numbers)}]", value.kind == "size"
        judged = self._code(value.text) if is_size else value.text
        self.conditions.append(f"_isinstance({code}, {'_Integer' if is_size else '_Number'})")
        if self._only_where:
            code = f"({code} if {self._only_where} else 0)"
            judged = judged and f"{judged} if {self._only_where.replace('_rank', 'rank')} else 0"
        elif is_size:
            self._number_equations[held] = value.text
        self.numbers.append(Number(name, code, judged))
        self._add_parameter("SymInt" if is_size else "Scalar", name, value.text if value.kind == "constant" else "")
        return held

    def _add_parameter(self, kind: str, name: str, default: str = "") -> None:
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        while keyword.iskeyword(name) or any(name == taken for _, taken, _ in self._schema):
            name += "_"
        self._schema.append((kind, name, default))

    def _operator_parameters(self) -> tuple[tuple[str, str, str], ...]:
        """The process group's name ends them. Only the last may have defaults."""
        self._add_parameter("str", "group", '""')
        required = max(place for place, (_, _, default) in enumerate(self._schema) if not default)
        return tuple((kind, name, value * (place > required)) for place, (kind, name, value) in enumerate(self._schema))

    def _give(self, value: Value) -> str:
        match value.kind:
            case "tensor" if value.text in self._fresh:
                return f"_outputs[{self._fresh.index(value.text)}]"
            case "tensor":
                return f"_arguments[0][{self._inputs.index(value.text)}]"
            case "constant" if value.text.startswith("torch.empty("):  # a tensor without elements
                return value.text.replace("torch.empty", "_arguments[0][0].new_empty").replace("torch.", "_torch.")
            case "constant":
                self.constants.append(value.text)
                return f"_workload._constant{len(self.constants) - 1}"
            case "size":
                return self._code(value.text)
            case "tuple" | "list" | "dict":
                return self._container(value, [self._give(item) for item in value.items], "_workload.")
        raise InputError(
            f"The step of {self._workload.name} returns a value that is no tensor and differs between sizes or ranks, "
            "which its kernel does not compute. Return it as a tensor, or leave it out."
        )


def module_name(file: str) -> str:
    name = re.sub(r"\W", "_", PurePosixPath(file).stem, flags=re.ASCII)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"step_{name}"


def _is_number(source: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.][-+.\de]*|True|False", source))


def _ways(value: Value, way: Way = ()) -> Iterator[tuple[str, Way]]:
    if value.kind == "tensor":
        yield value.text, way
    for place, item in enumerate(value.items):
        yield from _ways(item, (*way, value.keys[place] if value.kind == "dict" else place))


def _is_without_gradients(function: Function) -> bool:
    steps = [node for node in ast.parse(function.source).body if getattr(node, "name", "") == function.name]
    decorators = map(ast.unparse, getattr(steps[-1], "decorator_list", ()) if steps else ())
    return any(re.fullmatch(r"(\w+\.)*(no_grad|inference_mode)(\(\))?", text) for text in decorators)


def _passed(arguments: ast.arguments, codes: dict[str, str]) -> str:
    passed = [codes[argument.arg] for argument in (*arguments.posonlyargs, *arguments.args)]
    passed += [f"*{codes.get(arguments.vararg.arg, '()')}"] if arguments.vararg else []
    passed += [f"{argument.arg}={codes[argument.arg]}" for argument in arguments.kwonlyargs]
    passed += [f"**{codes.get(arguments.kwarg.arg, '{}')}"] if arguments.kwarg else []
    return ", ".join(passed)
