"""The coarse step graph of CUDA source: cuBLAS products, NCCL calls, and opaque work between them."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from cuco_ray.codegen.domain import Domain, count
from cuco_ray.frontends.cuda.constants import Constants, Path, Pointer, Unknown
from cuco_ray.frontends.cuda.dataflow import Event, Trace, arguments_of
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.frontends.cuda.syntax import Program, Site, Syntax
from cuco_ray.model import graph
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.model.workload import Range, Workload

_SIMPLE = "handle ta tb m n k alpha a lda b ldb beta c ldc"
_EXTENDED = "handle ta tb m n k alpha a at lda b bt ldb beta c ct ldc"
_STRIDED = "handle ta tb m n k alpha a at lda sa b bt ldb sb beta c ct ldc sc"
_PRODUCTS = {
    "cublasGemmEx": f"{_EXTENDED} compute algo",
    "cublasSgemmEx": _EXTENDED,
    "cublasHgemm": _SIMPLE,
    "cublasSgemm": _SIMPLE,
    "cublasDgemm": _SIMPLE,
    "cublasGemmStridedBatchedEx": f"{_STRIDED} batch compute algo",
}
_TYPES = {"CUDA_R_16BF": "bfloat16", "CUDA_R_16F": "float16", "CUDA_R_32F": "float32", "CUDA_R_64F": "float64"}
_TYPES |= {"cublasHgemm": "float16", "cublasSgemm": "float32", "cublasDgemm": "float64", "CUDA_R_8I": "int8"}
_TYPES |= {
    "ncclHalf": "float16",
    "ncclFloat": "float32",
    "ncclDouble": "float64",
    "ncclChar": "int8",
    "ncclInt": "int32",
}
_TYPES |= {f"nccl{dtype.capitalize()}": dtype for dtype in ITEM_SIZES}
_QUERIES = ("tensor", "dim", "has_role", "handle")
RANKS, ONE = Size.of("ranks"), Size.of(1)


class _Unread(Exception):
    """Why a call stays opaque."""


@dataclass(frozen=True)
class Call:
    """The one place that makes a node's call and no other, with its arguments that point into the node's buffers."""

    site: Site
    pointers: Mapping[str, tuple[Syntax, Size]]  # by buffer, with the offset
    conditions: tuple[str, ...]  # and the loops around it


@dataclass(frozen=True)
class SourceGraph:
    variant: graph.Variant
    calls: tuple[tuple[Call, ...], ...]  # for each node; none for an opaque one
    unread: tuple[tuple[str, int, str], ...]  # each call of NCCL or product that stays opaque: name, line and reason


def read(program: Program, workload: Workload | None = None, domain: Domain | None = None) -> SourceGraph:
    """Without a workload, the function with the most NCCL calls counts as the step."""
    return _Reader(program, workload, domain).read()


class _Reader:
    def __init__(self, program: Program, workload: Workload | None, domain: Domain | None) -> None:
        def divide(a: Size, b: Size) -> Size:
            return (domain.quotient(a, b) if domain else a / b) or Size.call("//", a, b)

        shapes = workload.shapes.values() if workload else ()
        varying = {name for shape in shapes for name, size in shape.items() if isinstance(size, Range)}
        self.program, self.domain, self.tensors = program, domain, workload.tensors if workload else {}
        self.values = Constants(program, workload.shapes["default"] if workload else None, varying, divide)
        runs = [[event for event in run if event.site.name not in _QUERIES] for run in Trace(program).runs]
        self.visits = Counter(site for run in runs for event in run for site in _path(event))
        self.events = max(runs, key=_rank_as_step, default=[])
        self.buffers: dict[str, graph.Buffer] = {}

    def read(self) -> SourceGraph:
        nodes: list[graph.Node] = []
        calls: list[tuple[Call, ...]] = []
        unread, open_group = [], None
        for event in self.events:  # products go first, since they know their buffers' types
            with contextlib.suppress(_Unread, Unknown):
                self._product(event)
        for event in self.events:
            lines, node = (self.program.line(event.site.callee.start),), None
            try:
                node = self._exchange(event) if event.operation else self._product(event)
                call = node and self._call(event, node)
            except (_Unread, Unknown) as problem:
                reason = str(problem) if isinstance(problem, _Unread) else f"the value of `{problem}` is not known"
                unread.append((event.name, lines[0], reason))
                node = None
            group = event.group if event.operation in ("ncclSend", "ncclRecv") else None
            if not node or not call:
                views = self._touched(event)
                if views or event.operation or event.site.launch or event.kernel:
                    nodes.append(graph.Opaque(name=event.name, inputs=views, outputs=views, lines=lines))
                    calls.append(())
            elif group and group is open_group and isinstance(last := nodes[-1], graph.Exchange):
                assert isinstance(node, graph.Exchange)
                nodes[-1] = last.model_copy(update={"transfers": last.transfers + node.transfers})
                calls[-1] += (call,)
            else:
                nodes.append(node.model_copy(update={"lines": lines}))
                calls.append((call,))
            open_group = group
        return SourceGraph(graph.Variant(buffers=self.buffers, nodes=tuple(nodes)), tuple(calls), tuple(unread))

    def _touched(self, event: Event) -> tuple[graph.View, ...]:
        """Each name among the arguments may be a pointer."""
        found = set()
        for part in (part for argument in event.site.arguments for part in argument.descendants()):
            if part.kind in ("identifier", "call_expression", "field_expression"):
                with contextlib.suppress(Unknown):
                    found.add(self.values.pointer(part, _path(event)).buffer)
        return tuple(graph.View(buffer=name, shape=(), strides=()) for name in sorted(found))

    def _view(self, pointer: Pointer, dtype: str, shape: tuple[Size, ...], strides: tuple[Size, ...]) -> graph.View:
        """A buffer that is no tensor is as large as its largest use."""
        name, elements = pointer.buffer, count(shape)
        known = self.buffers.get(name)
        if name in self.tensors:
            self.buffers[name] = graph.Buffer(dtype=self.tensors[name].dtype, shape=self.tensors[name].shape)
        elif not known or (pointer.offset == 0 and self._is_larger(elements, Size.parse(known.shape[0]))):
            self.buffers[name] = graph.Buffer(dtype=known.dtype if known else dtype, shape=(str(elements),))
        if self.buffers[name].dtype != dtype:
            raise _Unread(f"it takes {name.lstrip('&')} for {dtype}, which is {self.buffers[name].dtype} elsewhere")
        texts = {"shape": tuple(map(str, shape)), "strides": tuple(map(str, strides))}
        return graph.View(buffer=name, offset=str(pointer.offset), **texts)

    def _is_larger(self, a: Size, b: Size) -> bool:
        return self.domain.typical(a) > self.domain.typical(b) if self.domain else a == b * RANKS

    def _product(self, event: Event) -> graph.Product | None:
        site, path, values = event.site, _path(event), self.values
        name = site.name.removesuffix("_v2").removesuffix("_64")
        if site.is_method and name == "linear" and len(site.arguments) == 6:  # blas.cuh
            a, b, c = (values.place(each, path) for each in site.arguments[:3])
            m, n, k = (values.size(each, path) for each in site.arguments[3:])
            left = self._view(a, "bfloat16", (ONE, m, k), (ONE, k, ONE))
            right = self._view(b, "bfloat16", (ONE, k, n), (ONE, ONE, k))
            return graph.Product(inputs=(left, right), outputs=(self._view(c, "bfloat16", (ONE, m, n), (ONE, n, ONE)),))
        if name not in _PRODUCTS or len(_PRODUCTS[name].split()) != len(site.arguments):
            if re.match(r"cublas.*([Gg]emm|Matmul$)", name):
                raise _Unread("this form of product is not read; cublasGemmEx is")
            return None

        given = dict(zip(_PRODUCTS[name].split(), site.arguments, strict=True))
        words: dict[str, str] = {
            key: values.word(given[key], path)
            for key in ("ta", "tb", "alpha", "beta", "at", "bt", "ct")
            if key in given
        }
        if not re.fullmatch(r"1(\.0*)?[fF]?", words["alpha"]) or not re.fullmatch(r"(0\.?0*|\.0+)[fF]?", words["beta"]):
            raise _Unread("its alpha is not plainly 1, or its beta 0")
        numbers = {
            key: values.size(given[key], path)
            for key in ["m", "n", "k", "lda", "ldb", "ldc", "sa", "sb", "sc", "batch"]
            if key in given
        }

        def matrix(key: str, rows: str, columns: str) -> graph.View:
            """cuBLAS is column-major, so each of its matrices is the transpose of one that is row-major."""
            turned, kind, leading = words.get(f"t{key}", "CUBLAS_OP_N"), words.get(f"{key}t", name), numbers[f"ld{key}"]
            if turned not in ("CUBLAS_OP_N", "CUBLAS_OP_T") or kind not in _TYPES:
                raise Unknown(turned if kind in _TYPES else kind)
            strides = (numbers.get(f"s{key}", ONE), *((leading, ONE) if turned == "CUBLAS_OP_N" else (ONE, leading)))
            shape = (numbers.get("batch", ONE), numbers[rows], numbers[columns])
            return self._view(values.place(given[key], path), _TYPES[kind], shape, strides)

        return graph.Product(inputs=(matrix("b", "n", "k"), matrix("a", "k", "m")), outputs=(matrix("c", "n", "m"),))

    def _exchange(self, event: Event) -> graph.Exchange:
        operation, path, values = OPERATIONS[event.operation], _path(event), self.values
        given = arguments_of(event.site, event.operation)
        if not given or operation.method not in get_args(graph.Collective):
            raise _Unread("no rule knows this call")
        if (kind := values.word(given["dtype"], path)) not in _TYPES:
            raise Unknown(kind)
        reduction = values.word(given["reduction"], path) if "reduction" in given else ""
        if reduction not in ("", "ncclSum", "ncclProd", "ncclMax", "ncclMin", "ncclAvg"):
            raise Unknown(reduction)
        pointers = {side: values.place(given[side], path) for side in ("send", "recv") if side in given}
        dtype, elements = _TYPES[kind], values.size(given["count"], path)
        held = [
            each[p.buffer].dtype for p in pointers.values() for each in (self.tensors, self.buffers) if p.buffer in each
        ]
        if held and not reduction:  # what is only moved may be counted in bytes
            dtype, elements = held[0], elements * ITEM_SIZES[dtype] / ITEM_SIZES[held[0]]
        fields: dict[str, Any] = {
            "send": None,
            "recv": None,
            "op": operation.method,
            "reduction": reduction[4:].lower(),
        }
        for side, pointer in pointers.items():
            fields[side] = self._view(
                pointer, dtype, (elements * (RANKS if side in operation.per_rank else 1),), (ONE,)
            )
        peer = str(values.size(given["peer"], path)) if "peer" in given else ""
        return graph.Exchange(transfers=(graph.Transfer(count=str(elements), peer=peer, **fields),))

    def _call(self, event: Event, node: graph.Node) -> Call:
        path = _path(event)
        while path and (self.visits[path[-1]] > 1 or path[-1].function.is_macro):
            path = path[:-1]
        pointers = {}
        for argument in path[-1].arguments if path else ():
            with contextlib.suppress(Unknown):
                pointer = self.values.place(argument, path)
                pointers[pointer.buffer] = argument, pointer.offset
        if not path or not node.reads | node.writes <= pointers.keys():
            raise _Unread("it is in a helper that is used several times, and does more than this call")
        conditions = tuple(condition for site in _path(event) for condition in site.context.conditions)
        conditions += tuple(f"loop at {loop.start}" for loop in event.loops if loop.kind != "do_statement")
        return Call(path[-1], {name: pointers[name] for name in sorted(node.reads | node.writes)}, conditions)


def _path(event: Event) -> Path:
    return (*event.callers, event.site)


def _rank_as_step(run: list[Event]) -> tuple[bool, int]:
    root = _path(run[0])[0].function if run else None
    return bool(root and root.owner and root.name == "step"), sum(bool(event.operation) for event in run)
