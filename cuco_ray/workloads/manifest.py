"""workload.yaml: its fields, and the rules between them."""

import ast
import itertools
import keyword
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from pydantic import Field

from cuco_ray.errors import InputError
from cuco_ray.model import dtypes, expression
from cuco_ray.model.base import Record
from cuco_ray.model.workload import Dims, InputSpec, OutputSpec, Range, TensorSpec, Workload
from cuco_ray.reading.document import Document, Where
from cuco_ray.reading.records import conform, validate
from cuco_ray.reading.text import suggestion

MAX_RANKS = 256
MAX_TENSORS = 128  # inputs, and outputs
MAX_BYTES_PER_RANK = 256 << 30
MAX_IMPLIED_SIM_BYTES = 1 << 20  # a default shape this small serves as `sim` too

_NAME = re.compile(r"\w[\w .+-]{0,63}")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,62}")
_FUNCTIONS = ("min", "max", "cdiv")

Shape = dict[str, int | Range]
Spec = TypeVar("Spec", bound=TensorSpec)


class _Manifest(Record):
    name: str = ""
    description: str = ""
    kind: Literal["kernel", "mpi"] = "kernel"
    ranks: tuple[int, ...] = Field((), max_length=64)
    shapes: dict[str, dict[str, object] | None] = Field({}, max_length=64)
    inputs: dict[str, InputSpec] = Field({}, max_length=MAX_TENSORS)
    outputs: dict[str, OutputSpec] = Field({}, max_length=MAX_TENSORS)
    roles: dict[str, str] = Field({}, max_length=16)
    graph: bool = False


def read_manifest(document: Document, default_name: str) -> dict[str, Any]:
    """The fields of a Workload that workload.yaml gives, checked and in their one spelling."""
    if not isinstance(document.data, dict):
        raise document.error((), "must hold `key: value` lines: ranks, shapes, inputs and outputs.")
    manifest = validate(_Manifest, document.data, document)
    name = unicodedata.normalize("NFC", manifest.name or default_name)  # macOS writes é as two characters
    name = name if manifest.name else re.sub(r"\W", "_", name)[:64] or "workload"
    if not _NAME.fullmatch(name):
        raise document.error(("name",), "may have up to 64 letters, digits, spaces and _ . + -")
    for count in manifest.ranks:
        if not 1 <= count <= MAX_RANKS:
            raise document.error(("ranks",), f"{count} is not a count from 1 to {MAX_RANKS}.")
    fields = dict(manifest) | {"name": name, "ranks": tuple(dict.fromkeys(manifest.ranks))}
    return fields | (_program_fields if manifest.kind == "mpi" else _kernel_fields)(manifest, document)


def _program_fields(manifest: _Manifest, document: Document) -> dict[str, Any]:
    for key in ("shapes", "inputs", "outputs", "roles", "graph"):
        if getattr(manifest, key):
            raise document.error((key,), "an MPI program makes and checks its own data. Remove this key.")
    any_count = {} if manifest.ranks else {"ranks": (2, 1, *range(3, 9), 16, 32, 64)}
    return {"shapes": {"default": {}, "sim": {}}, **any_count}


def _kernel_fields(manifest: _Manifest, document: Document) -> dict[str, Any]:
    examples = {"ranks": "[2, 4]", "shapes": "{default: {n: 1048576}, sim: {n: 1024}}"}
    for key, example in (examples | {"outputs": "{y: {dtype: float32, shape: [n]}}"}).items():
        if not getattr(manifest, key):
            raise document.error((key,), f"missing. Add, for example, `{key}: {example}`.")
    _check_roles(manifest, document)
    shapes = _read_shapes(manifest, document)
    inputs = {name: _read_tensor(("inputs", name), spec, manifest, document) for name, spec in manifest.inputs.items()}
    outputs = {
        name: _read_tensor(("outputs", name), spec, manifest, document) for name, spec in manifest.outputs.items()
    }
    largest = {
        shape: max(_check_sizes(shape, sizes, ranks, inputs, outputs, document) for ranks in set(manifest.ranks))
        for shape, sizes in shapes.items()
    }
    if "sim" not in shapes and largest["default"] > MAX_IMPLIED_SIM_BYTES:
        raise document.error(("shapes",), "has no `sim`. Add a tiny shape of that name, for the simulator.")
    shapes.setdefault("sim", shapes["default"])
    for name, spec in inputs.items():
        _check_range(name, spec, document)
    for name, output in outputs.items():
        _check_output(name, output, inputs, outputs, document)
    dims = next(_corners(shapes["default"], manifest.ranks[0]))
    outputs = {name: _read_roundings(name, output, dims, document) for name, output in outputs.items()}
    return {"shapes": shapes, "inputs": inputs, "outputs": outputs}


def with_shape(workload: Workload, shape: str) -> tuple[Workload, str]:
    """A workload that has `shape`, and its name there. Raises InputError.

    `shape` is one of the workload's names, or dimensions such as `tokens=1..512,hidden=64` that replace the default's.
    """
    if shape in workload.shapes:
        return workload, shape
    if "=" not in shape:
        raise InputError(f"{workload.name} has no shape {shape!r}. {suggestion(shape, workload.shapes)}")
    document, default = Document(f"--shape {shape[:80]}"), workload.shapes["default"]
    given: Shape = {}
    for part in filter(str.strip, shape.split(",")):
        key, equals, size = (text.strip() for text in part.partition("="))
        if not equals:
            raise document.error((), f"{key[:60]!r} is not NAME=SIZE. Write numbers without commas.")
        if key not in default:
            raise document.error((), f"{workload.name} has no dimension {key[:60]!r}. {suggestion(key, default)}")
        if key in given:
            raise document.error((key,), "given twice. Keep one.")
        given[key] = _read_size((key,), size, document)
    name = ",".join(f"{key}={_written(given[key])}" for key in default if key in given)
    _check_ranges_are_few(name, default | given, document)
    # Sizes may suit only some of the rank counts, as 6 rows suit 2 ranks and not 4.
    refusals = {}
    for ranks in workload.ranks:
        try:
            _check_sizes(name, default | given, ranks, workload.inputs, workload.outputs, document)
        except InputError as error:
            refusals[ranks] = error
    if workload.ranks[0] in refusals:
        raise refusals[workload.ranks[0]]
    suited = tuple(ranks for ranks in workload.ranks if ranks not in refusals)
    return workload.model_copy(update={"shapes": workload.shapes | {name: default | given}, "ranks": suited}), name


def _written(size: int | Range) -> str:
    return f"{size.min}..{size.max}" if isinstance(size, Range) else str(size)


def _check_ranges_are_few(name: str, shape: Shape, document: Document) -> None:
    if sum(isinstance(size, Range) for size in shape.values()) > 4:
        raise document.error(("shapes", name), "at most 4 dimensions may have a range.")


def _check_range(name: str, spec: InputSpec, document: Document) -> None:
    if spec.range is None:
        return
    where, (low, high) = ("inputs", name, "range"), spec.range
    if low > high:
        raise document.error(where, f"must be [lowest, highest]. Did you mean [{high:g}, {low:g}]?")
    least, most = dtypes.limits(spec.dtype)
    if low < least or high > most:
        raise document.error(where, f"{spec.dtype} holds only {least:g} to {most:g}.")
    if not dtypes.is_float(spec.dtype) and (low % 1 or high % 1):
        raise document.error(where, f"{spec.dtype} takes whole numbers.")


def _check_identifier(where: Where, document: Document) -> None:
    if not _IDENTIFIER.fullmatch(str(where[-1])):
        raise document.error(where, "a name may have up to 63 ASCII letters, digits and _, and no digit first.")


def _evaluate(text: str, dims: Dims, where: Where, document: Document, context: str = "") -> int:
    try:
        return expression.evaluate(text, dims)
    except ValueError as error:
        problem = str(error)
    if "is not a dimension" in problem:
        names = (node.id for node in ast.walk(ast.parse(text.strip())) if isinstance(node, ast.Name))
        unknown = next(name for name in names if name not in dims and name not in _FUNCTIONS)
        raise document.error(where, f"{unknown!r} is not a dimension. {suggestion(unknown, dims)}")
    raise document.error(where, f"{context}{problem}.")


def _check_roles(manifest: _Manifest, document: Document) -> None:
    for role, condition in manifest.roles.items():
        where = ("roles", role)
        _check_identifier(where, document)
        for ranks in manifest.ranks:
            dims = [{"rank": rank, "ranks": ranks} for rank in range(ranks)]
            if not sum(bool(_evaluate(condition, each, where, document, f"with {ranks} ranks, ")) for each in dims):
                raise document.error(where, f"none of {ranks} ranks meets {condition!r}.")


def _read_shapes(manifest: _Manifest, document: Document) -> dict[str, Shape]:
    """Every shape with every dimension: what one leaves out, it takes from the default."""
    shapes: dict[str, Shape] = {}
    for written, sizes in manifest.shapes.items():
        name = written.lower() if written.lower() in ("default", "sim") else written
        if name in shapes:
            raise document.error(("shapes", written), "given twice. Keep one.")
        if not _NAME.fullmatch(name):
            raise document.error(("shapes", written), "a name may have up to 64 letters, digits, spaces and _ . + -")
        shapes[name] = {key: _read_size(("shapes", name, key), size, document) for key, size in (sizes or {}).items()}
    if "default" not in shapes:
        shapes = {"default": next((shapes[name] for name in shapes if name != "sim"), shapes.get("sim", {})), **shapes}
    for name, shape in shapes.items():
        for key in shape.keys() - shapes["default"].keys():
            hint = suggestion(key, shapes["default"])
            raise document.error(("shapes", name, key), f"the default shape has no such dimension. {hint}")
        _check_ranges_are_few(name, shapes["default"] | shape, document)
    return {name: shapes["default"] | shape for name, shape in shapes.items()}


def _read_size(where: Where, size: Any, document: Document) -> int | Range:
    _check_identifier(where, document)
    if where[-1] in ("rank", "ranks", *_FUNCTIONS) or keyword.iskeyword(str(where[-1])):
        raise document.error(where, "this name is reserved. Choose another.")
    if isinstance(size, str) and (ends := re.fullmatch(r"(\d+) *\.\. *(\d+)", size)):
        size = {"min": ends[1], "max": ends[2]}
    if isinstance(size, Mapping):
        span = validate(Range, size, document, where)
        if not 0 <= span.min <= span.max < 1 << 62 or span.step < 1 or (span.max - span.min) % span.step:
            raise document.error(where, "needs 0 <= min <= max, and a step of at least 1 that leads from min to max.")
        return span if span.min < span.max else span.min
    if isinstance(size, str) and re.fullmatch(r"[\d\s()]+[*/+-][\d\s()*/+-]+", size):
        size = _evaluate(size, {}, where, document)
    size = conform(int, size, document, where)
    if type(size) is not int or not 0 <= size < 1 << 62:
        forms = "a whole number, such as 4096, or a range, such as {min: 1, max: 4096}"
        raise document.error(where, f"must be {forms}, not {'empty' if size is None else repr(size)[:60]}.")
    return size


def _read_tensor(where: Where, spec: Spec, manifest: _Manifest, document: Document) -> Spec:
    _check_identifier(where, document)
    dtype = _read_dtype((*where, "dtype"), spec.dtype, document)
    if spec.role is not None and spec.role not in manifest.roles:
        hint = suggestion(spec.role, manifest.roles)
        raise document.error((*where, "role"), f"{spec.role!r} is not under `roles`. {hint}")
    shape = _split_at_commas(",".join(spec.shape))
    if len(shape) > 8:
        raise document.error((*where, "shape"), "may have at most 8 dimensions.")
    return spec.model_copy(update={"dtype": dtype, "shape": shape})


def _read_dtype(where: Where, text: str, document: Document) -> str:
    written = re.sub(r"^(torch|numpy|np|cupy|cp|jnp)\.", "", text.strip().lower())
    dtype = dtypes.SPELLINGS.get(written) or dtypes.SPELLINGS.get(written.removesuffix("_t"))
    if dtype is None:
        hint = suggestion(written, dtypes.SPELLINGS if written else dtypes.ITEM_SIZES)
        raise document.error(where, f"{text!r} is unknown. {hint}")
    return dtype


def _read_roundings(name: str, output: OutputSpec, dims: Dims, document: Document) -> OutputSpec:
    counts = {}
    for written, count in output.roundings.items():
        where = ("outputs", name, "roundings", written)
        dtype = _read_dtype(where, written, document)
        if not dtypes.is_float(dtype) or _evaluate(count, dims, where, document) < 1:
            raise document.error(where, "must name a float type and a count of at least 1, as in {float32: n}.")
        counts[dtype] = count
    return output.model_copy(update={"roundings": counts})


def _split_at_commas(text: str) -> tuple[str, ...]:
    """YAML does not split `m, n`, and does split `[cdiv(m, 2)]`. Only commas outside parentheses count here."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return tuple(part.strip() for part in parts if part.strip())


def _corners(shape: Shape, ranks: int) -> Iterator[dict[str, int]]:
    """The largest dimensions first, then each range's other telling values."""
    choices = [
        (size.max, size.min, size.min + size.step) if isinstance(size, Range) else (size,) for size in shape.values()
    ]
    for values in itertools.product(*choices):
        yield dict(zip(shape, values, strict=True)) | {"ranks": ranks}


def _check_sizes(
    name: str,
    shape: Shape,
    ranks: int,
    inputs: dict[str, InputSpec],
    outputs: dict[str, OutputSpec],
    document: Document,
) -> int:
    """Return the bytes of one rank's tensors."""
    context = f"at shape {name!r} with {ranks} ranks, "
    largest: dict[str, tuple[int, ...]] = {}
    specs = [("inputs", *item) for item in inputs.items()] + [("outputs", *item) for item in outputs.items()]
    for section, tensor, spec in specs:
        where = (section, tensor, "shape")
        first, *others = (
            tuple(_evaluate(text, dims, where, document, context) for text in spec.shape)
            for dims in _corners(shape, ranks)
        )
        if min(first, default=1) < 1 or any(size < 0 for sizes in others for size in sizes):
            raise document.error(where, f"{context}a dimension is not positive.")
        if any(math.prod(sizes) > math.prod(first) for sizes in others):
            raise document.error(where, f"{context}it must be largest where every range is at its max.")
        if getattr(spec, "constant", False) and any(sizes != first for sizes in others):
            raise document.error(where, f"{context}it varies between steps, which a constant input may not.")
        if largest.setdefault(tensor, first) != first:
            raise document.error(where, f"{context}it differs from inputs.{tensor}, which it updates in place.")
    tensors: dict[str, TensorSpec] = {**outputs, **inputs}
    total = sum(math.prod(sizes) * dtypes.ITEM_SIZES[tensors[tensor].dtype] for tensor, sizes in largest.items())
    if total > MAX_BYTES_PER_RANK:
        needs = f"{total >> 30:,} GiB" if total < 1 << 70 else "over a billion GiB"
        raise document.error(("shapes", name), f"needs {needs} a rank; the limit is {MAX_BYTES_PER_RANK >> 30} GiB.")
    return total


def _check_output(
    name: str, output: OutputSpec, inputs: dict[str, InputSpec], outputs: dict[str, OutputSpec], document: Document
) -> None:
    def refuse(key: str, problem: str) -> Exception:
        return document.error(("outputs", name, key), problem)

    for key in ("rtol", "atol"):
        if getattr(output, key) < 0:
            raise refuse(key, "must not be negative.")
    if output.rtol >= 1:
        raise refuse("rtol", "must be below 1, or an output of zeros would pass.")
    if output.error_vs_baseline is not None and output.error_vs_baseline <= 0:
        raise refuse("error_vs_baseline", "must be above 0, such as 2 for twice the baseline's error.")
    if source := inputs.get(name):
        for key in ("dtype", "ordinary"):
            if getattr(source, key) != getattr(output, key):
                raise refuse(key, f"differs from inputs.{name}, which it updates in place. Make them equal.")
        if source.constant:
            raise document.error(("inputs", name, "constant"), "a constant input cannot be an output too.")
    if output.valid_rows is not None:
        count = outputs.get(output.valid_rows)
        if count is None or output.valid_rows == name:
            hint = suggestion(output.valid_rows, (other for other in outputs if other != name))
            raise refuse("valid_rows", f"must name another output, which holds the count. {hint}")
        if "int" not in count.dtype or any(text.strip() != "1" for text in count.shape) or not output.shape:
            raise refuse("valid_rows", f"{output.valid_rows!r} must be one integer: {{dtype: int32, shape: [1]}}.")
