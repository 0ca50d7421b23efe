"""A step's parameters as a workload's tensors and dimensions. What the source does not tell is marked as a guess."""

import itertools
import keyword
import re
from dataclasses import dataclass

from cuco_ray.frontends.cuda.dataflow import Event, arguments_of
from cuco_ray.frontends.cuda.pointers import is_bare
from cuco_ray.frontends.cuda.sizes import Sizes, elements
from cuco_ray.frontends.cuda.step import Step
from cuco_ray.frontends.cuda.syntax import Program, Syntax
from cuco_ray.model import dtypes
from cuco_ray.workloads.c_types import dtype_of, is_template_parameter, unaliased

_RANK = re.compile(r"(my|world|tp)?(rank|pe)(id)?")
_RANKS = re.compile(r"(n|num)?(ranks|pes|gpus|devs|devices|procs)|(world|comm|tp|group)size|world")
_PEER = re.compile(r"root|src|dst|peer|next|prev")
_PER_RANK = {  # the sides of a collective that hold `count` elements for every rank
    "ncclAllGather": ("recv",),
    "ncclGather": ("recv",),
    "ncclReduceScatter": ("send",),
    "ncclScatter": ("send",),
    "ncclAlltoAll": ("send", "recv"),
}
_C_NAMES = {"float64": "double", "float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_TOLERANCES = {"float64": "1e-9", "float32": "1e-4", "float16": "1e-2", "bfloat16": "3e-2"}


@dataclass
class Tensor:
    name: str
    c_type: str
    dtype: str = ""
    shape: str = ""
    guessed: tuple[str, ...] = ()

    @property
    def tolerance(self) -> str | None:
        return _TOLERANCES.get(self.dtype, "0.125") if dtypes.is_float(self.dtype) else None

    @property
    def item_size(self) -> int:
        return dtypes.ITEM_SIZES[self.dtype]


class Signature:
    def __init__(self, program: Program, step: Step) -> None:
        self._program, self._step = program, step
        self._transfers = [e for e in step.events if e.operation and arguments_of(e.site, e.operation)]
        self._tensors: dict[str, Tensor] = {}
        self._names: dict[str, str] = {}  # integer parameter: its dimension, or `ranks`
        self._fractions = itertools.cycle((0.37, 0.83, 0.59, 0.71, 0.23, 0.43, 0.89, 0.13))
        self.dims: dict[str, int | None] = {}  # with the value that the file uses, if it tells
        self.members: list[tuple[str, str]] = []  # what Kernel must make: type and name
        self.arguments: list[str] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.scratch: list[Tensor] = []

        given = step.call.arguments if step.call else []
        self._given = {parameter.name: value for parameter, value in zip(step.function.parameters, given, strict=False)}
        if step.is_kernel:
            self._read_context()
        else:
            self.arguments = [self._argument(parameter) for parameter in step.function.parameters]
        for tensor in self._tensors.values():
            self._size(tensor)
            self._place(tensor)
        if step.is_kernel and self.inputs and not self.outputs:  # written through a pointer that could not be followed
            self.outputs.append(self.inputs.pop())
            self.outputs[0].guessed += ("direction",)
        self.arguments = [
            self._pointer(self._tensors[text]) if text in self._tensors else text for text in self.arguments
        ]

    def _read_context(self) -> None:
        code = self._program.code
        self.dims = dict.fromkeys(re.findall(r'\.dim\("(\w+)"\)', code))
        for name, c_type in re.findall(r'\.tensor\("(\w+)"\)(?:\.as<([\w: ]+)>)?', code):
            if c_type or name not in self._tensors:
                self._tensors[name] = Tensor(name, c_type)

    def _argument(self, parameter: Syntax) -> str:
        """What Kernel passes for a parameter. For a tensor, its name."""
        name, declared = parameter.name, parameter.text.partition("=")[0]
        c_type = re.sub(rf"\b{re.escape(name)}\b\s*(\[\])?\s*$|[*&]|__restrict__", "", declared).strip()
        plain, word = c_type.replace("const", "").strip(), name.lower().replace("_", "")
        if declared.count("*") + declared.count("[") == 1:
            self._tensors[name] = Tensor(name, c_type)
            return name
        if plain == "ncclComm_t":
            return "ctx.comm"
        if plain == "cudaStream_t" and name == self._first_stream():
            return "ctx.stream"
        if plain in ("cudaStream_t", "cudaEvent_t", "cublasHandle_t"):
            self.members.append((plain, name))
            return name
        if "int" in (dtype_of(plain) or "") and "*" not in declared:
            if _RANK.fullmatch(word):
                return "ctx.rank"
            if not _PEER.match(word):
                return self._dimension(name, word)
        value = self._given.get(name) or parameter.get("default_value")
        if value and re.fullmatch(r"-?[\d.]+(e-?\d+)?f?|true|false|nccl\w+", value.text):
            return value.text
        return f"{self._placeholder(plain)} /* TODO: {name} */"

    def _placeholder(self, c_type: str) -> str:
        """With 0, 1 or one value twice, a kernel that drops a term or swaps two would pass."""
        concrete = self._concrete(c_type)
        value = f"{next(self._fractions)}f" if dtypes.is_float(dtype_of(concrete) or "") else ""
        if self._is_generic(c_type) and concrete != "float":  # the template deduces its type from this too
            return f"{concrete}({value or 3})"
        return value or "{}"

    def _first_stream(self) -> str:
        return next(parameter.name for parameter in self._step.function.parameters if "cudaStream_t" in parameter.text)

    def _dimension(self, name: str, word: str) -> str:
        if _RANKS.fullmatch(word):
            self._names[name] = "ranks"
            return "ctx.ranks"
        dimension = self._names[name] = f"{name}_" if keyword.iskeyword(name) or name in ("min", "max") else name
        call, value = self._step.call, self._given.get(name)
        self.dims[dimension] = Sizes(self._program, {}).constant(value, call.function) if call and value else None
        return f'ctx.dim("{dimension}")'

    def _size(self, tensor: Tensor) -> None:
        sides = [
            (event, side)
            for event in self._transfers
            for side, names in (("send", event.reads), ("recv", event.writes))
            if tensor.name in names
        ]
        sent_as = (dtype_of(arguments_of(event.site, event.operation)["dtype"].text) for event, _ in sides)
        dtype = dtype_of(self._concrete(tensor.c_type or "void")) or next(filter(None, sent_as), None)
        tensor.dtype = dtype or "float32"
        shape = self._allocated(tensor) or self._transferred(sides)
        tensor.shape = shape or self._guess(sides)
        is_told = dtype and (self._sent_type or not self._is_generic(tensor.c_type))
        tensor.guessed = tuple(what for what, known in (("dtype", is_told), ("shape", shape)) if not known)

    def _transferred(self, sides: list[tuple[Event, str]]) -> str | None:
        """The count of the calls that take the whole buffer. None if one takes a part, which may lie beyond it."""
        bare = [(event, side) for event, side in sides if self._is_bare(event, side)]
        # A collective that works in place takes one rank's part of what its other side has whole.
        whole = [event for event, side in bare if side in _PER_RANK.get(event.operation, ())]
        if any((event, side) not in bare and event not in whole for event, side in sides):
            return None
        # The longest expression is the one with `ranks` in it.
        return max(filter(None, (self._count(event, side) for event, side in bare)), key=len, default=None)

    def _is_bare(self, event: Event, side: str) -> bool:
        pointer = arguments_of(event.site, event.operation)[side]
        return is_bare(self._program, event.site, pointer, event.callers)

    def _guess(self, sides: list[tuple[Event, str]]) -> str:
        """A matrix, or what a call moves: whichever is larger, since too small a buffer would be overrun."""
        counts = [self._count(event, side) or "" for event, side in sides or [(e, "") for e in self._transfers]]
        sizes = [" * ".join(list(self.dims)[:2]), *counts]
        return max(sizes, key=lambda size: (bool(re.search("[A-Za-z]", size)), size.count("*"), len(size))) or "1024"

    def _count(self, event: Event, side: str) -> str | None:
        count = arguments_of(event.site, event.operation)["count"]
        size = Sizes(self._program, self._names).read(count, event.site.function, event.callers)
        for_each_peer = event.operation in ("ncclSend", "ncclRecv") and event.loops
        in_parts = for_each_peer and not (side and self._is_bare(event, side))
        return f"ranks, {size}" if size and (in_parts or side in _PER_RANK.get(event.operation, ())) else size

    def _allocated(self, tensor: Tensor) -> str | None:
        """The size of the buffer that the file's own call passes."""
        call, buffer = self._step.call, self._given.get(tensor.name)
        if not (call and buffer):
            return None
        outer = {self._given[name].text: dimension for name, dimension in self._names.items() if name in self._given}
        for site in self._program.sites:
            allocates = site.name in ("cudaMalloc", "ncclMemAlloc") and len(site.arguments) == 2
            if allocates and re.search(rf"&\s*{re.escape(buffer.text)}\W*$", site.arguments[0].text):
                size = Sizes(self._program, outer).read(site.arguments[1], site.function)
                # A size that names no dimension would not shrink with the `sim` shape.
                return elements(size, tensor.item_size) if size and re.search("[A-Za-z]", size) else None
        return None

    def _place(self, tensor: Tensor) -> None:
        touching = [event for event in self._step.events if tensor.name in event.reads | event.writes]
        if "const" in tensor.c_type.split() or not any(tensor.name in event.writes for event in touching):
            self.inputs.append(tensor)
            return
        first, last = touching[0], touching[-1]
        if not first.operation and tensor.name in first.reads & first.writes:
            tensor.guessed += ("direction",)
        # Of a library call it is only known that it touches a buffer; `const` tells its inputs from its result.
        if tensor.name in first.reads and (first.operation or first.site.launch or self._step.is_kernel):
            self.inputs.append(tensor)
            self.outputs.append(tensor)
        elif tensor.name in last.writes or self._step.is_kernel:
            self.outputs.append(tensor)
        else:
            self.scratch.append(tensor)

    def _pointer(self, tensor: Tensor) -> str:
        memory = tensor.name if tensor in self.scratch else f'ctx.tensor("{tensor.name}")'
        return f"{memory}.as<{self._concrete(tensor.c_type) if self._is_generic(tensor.c_type) else tensor.c_type}>()"

    def _is_generic(self, c_type: str) -> bool:
        parent = self._step.function.syntax.node.parent
        is_template = parent is not None and parent.type == "template_declaration"
        return is_template and is_template_parameter(unaliased(c_type, ""), self._program.code)

    def _concrete(self, c_type: str) -> str:
        """A template is instantiated for the type that its NCCL calls name."""
        return (self._sent_type or "float") if self._is_generic(c_type) else unaliased(c_type, self._program.code)

    @property
    def _sent_type(self) -> str | None:
        sent = (dtype_of(arguments_of(event.site, event.operation)["dtype"].text) for event in self._transfers)
        return next((_C_NAMES.get(dtype, f"{dtype}_t") for dtype in sent if dtype), None)

    def bytes_in_cpp(self, tensor: Tensor) -> str:
        factors = " * ".join(f"({part})" if re.search("[-+/]", part) else part for part in tensor.shape.split(", "))
        named = re.sub(r"[A-Za-z_]\w*", lambda m: "ctx.ranks" if m[0] == "ranks" else f'ctx.dim("{m[0]}")', factors)
        return f"{named.replace('//', '/')} * {tensor.item_size}"
