"""What the functions of CUDA, NCCL, cuBLAS, MPI and the standard library do, as far as a step depends on it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number, decayed
from cuco_ray.frontends.cuda.interpreter.expressions import Expressions, Place
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANK, Effect, EffectKind
from cuco_ray.frontends.cuda.interpreter.terms import RANK, Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Buffer,
    Cell,
    CType,
    Handle,
    Pointer,
    Scope,
    Struct,
    Value,
    alternatives,
    first,
)
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.model import dtypes
from cuco_ray.workloads.c_types import dtype_of

_VOID = CType("void")
_SETTER = re.compile(r"(?i)option|arg|flag|param|query|get_to|read|load|parse|from_|^(value|tie)$")


@dataclass
class Call:
    machine: Expressions
    name: str
    site: Syntax
    scope: Scope
    places: list[Place]
    receiver: Value = None
    template: tuple[CType | Number, ...] = ()

    @cached_property
    def values(self) -> list[Value]:
        return [self.machine.as_address(self.machine.read(place)) for place in self.places]

    def __getitem__(self, index: int) -> Value:
        """An argument that is left out is 0, as a stream is."""
        return self.values[index] if -len(self.values) <= index < len(self.values) else 0

    def number(self, index: int) -> Number:
        return as_number(self[index])

    def word(self, index: int) -> str:
        return value.name if isinstance(value := self[index], Symbol) and value.kind == "name" else ""

    def stream(self, index: int | None) -> Value:
        return self.machine.convert(0 if index is None else self[index], CType("cudaStream_t"))

    def effect(self, kind: EffectKind, **arguments: Value) -> Effect:
        return self.machine.effect(kind, self.name, self.site, **arguments)

    def target(self, index: int) -> Cell:
        """The variable that an argument is the address of."""
        found = self.machine.pointee(self[index])[0][0]
        return found if isinstance(found, Cell) else self.machine.cell("", CType())

    def give(self, index: int, value: Value) -> None:
        self.machine.write(self.machine.pointee(self[index]), value)


Model = Callable[[Call], Value]

_HOST: list[tuple[re.Pattern[str], Model]] = []
_DEVICE: list[tuple[re.Pattern[str], Model]] = []


def _models(pattern: str, *tables: list[tuple[re.Pattern[str], Model]]) -> Callable[[Model], Model]:
    def add(model: Model) -> Model:
        for table in tables or (_HOST,):
            table.append((re.compile(pattern), model))
        return model

    return add


def call(made: Call) -> Value:
    """A model that returns nothing has succeeded. The first whose pattern fits counts."""
    if made.receiver is not None and (result := _method(made)) is not None:
        return result
    table = _DEVICE if made.machine.launch else _HOST
    model = next(model for pattern, model in table if pattern.fullmatch(made.name))
    return 0 if (result := model(made)) is None else result


def _method(c: Call) -> Value:
    machine, owner = c.machine, c.receiver
    if isinstance(owner, Struct) and owner.type.name == "Context":
        return _context(c, owner)
    if isinstance(owner, Struct) and owner.type.name == "Tensor" and c.template and isinstance(c.template[0], CType):
        return machine.convert(machine.load(machine.field(owner, "data")), c.template[0].wrapped("pointer"))
    if isinstance(owner, Pointer):
        return _method_of_owner(c, owner)
    if not isinstance(owner, Array):
        return None
    length = as_number(machine.load(owner.length)) if c.name not in ("data", "begin") else 0
    if c.name == "push_back" and length == 0 and machine.device_count is not None:
        machine.write(machine.pointee(machine.combine("+", owner, WORLD_RANK)), c[0])
        owner.length.value = machine.device_count
        return 0
    if c.name in ("push_back", "emplace_back"):
        machine.write(machine.pointee(machine.combine("+", owner, length)), c[0])
    if c.name in ("push_back", "emplace_back", "resize", "assign", "clear"):
        machine.store(owner.length, terms.apply("+", length, 1) if "back" in c.name else c.number(0))
        if c.name == "assign":
            machine.forget(owner, "it is assigned at run time")
        return 0
    if c.name == "at":
        return machine.read(machine.pointee(machine.combine("+", owner, c[0])))
    return {"size": length, "data": decayed(owner), "begin": decayed(owner)}.get(c.name)


def _method_of_owner(c: Call, owner: Pointer) -> Value:
    """A smart pointer or a device_vector."""
    if isinstance(buffer := owner.target, Buffer) and c.name in ("resize", "size"):
        item = c.machine.size_of(owner.element)
        buffer.size = terms.apply("*", c.number(0), item) if c.values else buffer.size
        return None if buffer.size is None else terms.apply("/", buffer.size, item)
    if c.name == "reset" and (callee := c.site.get("function")):
        return c.machine.write(c.machine.place(callee.get("argument"), c.scope), c[0])
    return owner if c.name in ("get", "data", "begin") else None


def _context(c: Call, context: Struct) -> Value:
    """cuco_ray::Context, for a file that keeps the kernel contract. What it hands out is kept among its fields."""
    name = found[1] if (found := re.search(r'\(\s*"(\w+)"', c.site.text)) else ""
    if c.name == "dim":
        return context.fields.setdefault(f"dim {name}", Cell(name, CType(), Symbol(name=name))).value
    if c.name == "side_stream":
        return Handle("stream", "side_stream")
    if c.name not in ("tensor", "scratch"):
        return None
    tensor = Struct(CType("Tensor"), -1)
    tensor.fields["data"] = Cell("data", _VOID.wrapped("pointer"), Pointer(Buffer(name, _VOID), _VOID))
    return context.fields.setdefault(f"tensor {name}", Cell(name, CType(), tensor)).value if name else tensor


@_models("min|max|MIN|MAX|fminf?|fmaxf?|u?llmin|u?llmax|umin|umax", _HOST, _DEVICE)
def _extreme(c: Call) -> Value:
    c.machine.note_arithmetic(*c.values)
    return terms.apply("min" if "min" in c.name.lower() else "max", c.number(0), c.number(1))


@_models("swap", _HOST, _DEVICE)
def _swap(c: Call) -> None:
    for place, value in zip(c.places, c.values[::-1], strict=True):
        c.machine.write(place, value, naming=False)
        if isinstance(pointer := first(value), Pointer) and isinstance(pointer.target, Buffer):
            pointer.target.swapped = True


@_models("move|forward|__builtin_expect|__builtin_assume_aligned|raw_pointer_cast", _HOST, _DEVICE)
def _same(c: Call) -> Value:
    return c[0]


@_models("exit|_Exit|abort|MPI_Abort|terminate|assert", _HOST, _DEVICE)
def _exit(c: Call) -> None:
    failed = terms.apply("!", terms.truth(c.number(0))) if c.name == "assert" else 1
    if failed != 0:
        with c.machine.under(failed):
            c.machine.exits.append(c.machine.guards)


@_models(r"__ld(g|ca|cg|cs|cv|lu)", _DEVICE)
def _load(c: Call) -> Value:
    return c.machine.read(c.machine.pointee(c[0]))


@_models(r"__st(wb|cg|cs|wt)", _DEVICE)
def _store(c: Call) -> None:
    c.machine.write(c.machine.pointee(c[0]), c[1])


@_models(r"(unsafe)?[aA]tomic[A-Z]\w+", _DEVICE)
def _atomic(c: Call) -> Value:
    machine, pointer = c.machine, first(c[0])
    assert machine.launch
    machine.note_arithmetic(*c.values)
    size = machine.size_of(pointer.element) if isinstance(pointer, Pointer) else 0
    for writes in (False, True):
        machine.access(machine.launch, c[0], size, writes=writes, is_atomic=True, value=terms.unknown(c[1]))
    target = pointer.target if isinstance(pointer, Pointer) else None
    if isinstance(cell := target.rest if isinstance(target, Array) else target, Cell) and cell.born < 0:
        machine.store(cell, terms.unknown(c[1]))
    is_alone = (parent := c.site.parent) is not None and parent.kind == "expression_statement"
    if not (is_alone and isinstance(pointer, Pointer) and isinstance(pointer.target, Buffer)):
        machine.launch.arguments["atomic"] = 1  # its order may reach whatever the kernel writes
    return terms.unknown(*c.values, real=isinstance(pointer, Pointer) and pointer.element.is_real)


@_models(".*", _DEVICE)
def _on_device(c: Call) -> Value:
    assert c.machine.launch
    if not c.name.startswith(("__shfl", "make_", "printf")):
        c.machine.note_arithmetic(*c.values)
    for value in c.values:
        c.machine.escape(c.machine.launch, value)
        c.machine.forget(value if isinstance(value, Pointer) else None, "")
    is_whole = re.search(r"(2|_as_)u?(int|short|ll)|rank|size|ballot|popc|ffs|clz", c.name)
    is_real = re.search(r"float|half|double", c.name) or any(map(terms.is_real, c.values))
    return terms.unknown(*c.values, c.receiver, real=bool(is_real and not is_whole))


@_models(f"({'|'.join(terms.MATHS)})f?")
def _maths(c: Call) -> Value:
    return terms.apply(c.name if c.name in terms.MATHS else c.name[:-1], *map(as_number, c.values))


@_models("malloc|calloc")
def _allocate_on_host(c: Call) -> Value:
    size, fill = (terms.apply("*", c.number(0), c.number(1)), 0) if c.name == "calloc" else (c.number(0), None)
    return decayed(c.machine.array(c.machine.cell("", CType()), _VOID, size, fill))


@_models("make_(unique|shared)")
def _make(c: Call) -> Value:
    c_type = c.template[0] if c.template and isinstance(c.template[0], CType) else CType()
    if c_type.form == "array":
        return decayed(c.machine.array(c.machine.cell("", c_type), c_type.element, c.number(0)))
    return c.machine.on_heap(c_type, [c.machine.read(place) for place in c.places])


@_models("cudaMallocHost|cudaHostAlloc")
def _allocate_pinned(c: Call) -> None:
    c.effect("set_up")
    c.give(0, decayed(c.machine.array(c.machine.cell(c.target(0).name, CType()), _VOID, c.number(1))))


@_models("cudaMalloc(Managed|Async)?|ncclMemAlloc")
def _allocate(c: Call) -> None:
    c.effect("set_up")
    cell = c.target(0)
    element = cell.type.element if cell.type.inner else _VOID
    c.give(0, Pointer(Buffer(cell.name, element, c.number(1), c.name == "ncclMemAlloc", c.machine.guards), element))


@_models("ncclComm(Window)?Register")
def _register(c: Call) -> None:
    """Registering memory from cudaMalloc does not make it fit for a window."""
    for pointer, _ in alternatives(c[1]):
        if isinstance(pointer, Pointer) and isinstance(buffer := pointer.target, Buffer):
            is_default = all(terms.estimate(each) for each in c.machine.guards if each not in buffer.guards)
            buffer.registered |= is_default and (buffer.from_nccl or "Window" in c.name)
    c.effect("set_up")


@_models("ncclCommInitAll")
def _create_all(c: Call) -> None:
    machine = c.machine
    c.effect("set_up")
    machine.devices.add(repr(c.number(1)))
    own = machine.pointee(machine.combine("+", c[0], WORLD_RANK))
    machine.write(own, Handle("comm", "comm", machine.clock, rank=WORLD_RANK, ranks=c.number(1)))


@_models("cudaSetDevice")
def _set_device(c: Call) -> None:
    c.effect("device")


@_models("cudaGetDeviceCount|omp_get_thread_num")
def _ask_devices(c: Call) -> Value:
    if not c.machine.given.devices:
        return _other(c)
    c.give(0, c.machine.world_ranks)
    return 0 if c.values else WORLD_RANK


@_models(r"cuda(Stream|Event)Create\w*|cublas(Lt)?Create(_v2)?|ncclCommInit\w+|ncclCommSplit")
def _create(c: Call) -> None:
    c.effect("set_up")
    index = 3 if c.name == "ncclCommSplit" else 0
    kinds = {"Stream": "stream", "Event": "event", "Lt": "blas_lt", "blas": "blas", "Comm": "comm"}
    handle = Handle(next(kind for word, kind in kinds.items() if word in c.name), c.target(index).name, c.machine.clock)
    if "InitRank" in c.name:
        handle.ranks, handle.rank = c.number(1), c.number(2 if "Scalable" in c.name else 3)
        groups = [effect.name for effect in c.machine.effects if effect.kind == "group"]
        if groups[-1:] == ["ncclGroupStart"] and (handle.rank == 1 or getattr(handle.rank, "kind", "") == "counter"):
            c.machine.devices.add(repr(handle.ranks))
    elif c.name == "ncclCommSplit":
        handle.ranks, handle.rank = _split(c)
    handle.is_urgent = "Priority" in c.name and (terms.estimate(c[2]) or 0) < 0
    c.give(index, handle)


def _split(c: Call) -> tuple[Number, Number]:
    """The size of a new communicator and the rank in it, for ranks that are split into rows or columns."""
    parent, colour, key = first(c[0]), c.number(1), c.number(2)
    if isinstance(parent, Handle) and isinstance(colour, Term) and colour.args[:1] == (parent.rank,):
        width = colour.args[-1]
        place = terms.apply("%" if colour.op == "/" else "/", colour.args[0], width)
        if colour.op in ("/", "%") and key in (parent.rank, place, 0):
            return width if colour.op == "/" else terms.apply("/", as_number(parent.ranks), width), place
    return terms.unknown(), terms.unknown(WORLD_RANK)


@_models("cudaDeviceGetStreamPriorityRange")
def _priorities(c: Call) -> None:
    c.give(0, 0)
    c.give(1, -5)


@_models("MPI_Comm_(rank|size)|ncclComm(UserRank|Count)")
def _ask_rank(c: Call) -> None:
    is_rank = c.name.lower().endswith("rank")
    if c.name.startswith("nccl"):
        c.give(1, RANK if is_rank else c.machine.ranks)
    elif c.word(0) == "MPI_COMM_WORLD":
        c.effect("outside")
        c.give(1, WORLD_RANK if is_rank else c.machine.world_ranks)
    else:
        _other(c)


@_models("|".join(OPERATIONS))
def _communicate(c: Call) -> None:
    machine = c.machine
    given = dict(zip(OPERATIONS[c.name].parameters, [*c.values, *[0] * 12], strict=False))
    given |= {"send": given["data"], "recv": given["data"]} if "data" in given else {}
    given["stream"] = machine.convert(given["stream"], CType("cudaStream_t"))
    effect = c.effect("nccl", **given)
    typed = [each.element for side in ("send", "recv") if isinstance(each := first(given.get(side)), Pointer)]
    dtype = dtype_of(word.name) if isinstance(word := given["dtype"], Symbol) and word.kind == "name" else None
    dtype = dtype or next((element.dtype for element in typed if element.dtype), None)
    size = terms.apply("*", as_number(given["count"]), dtypes.ITEM_SIZES[dtype] if dtype else terms.unknown())
    is_root = terms.apply("==", RANK, as_number(given.get("peer", 0)))
    for side in ("send", "recv"):
        if isinstance(pointer := first(given.get(side)), Pointer) and isinstance(buffer := pointer.target, Buffer):
            buffer.element = CType(f"{dtype}_t") if dtype and buffer.element.name == "void" else buffer.element
        whole = terms.apply("*", machine.ranks, size) if side in OPERATIONS[c.name].per_rank else size
        machine.access(
            effect, given.get(side), whole, is_root if side == OPERATIONS[c.name].at_root else 1, writes=side == "recv"
        )


@_models("ncclGroup(Start|End)")
def _group(c: Call) -> None:
    c.effect("group")


@_models(r"cudaMemcpy(2D)?(Async)?")
def _copy(c: Call) -> None:
    machine, is_2d = c.machine, "2D" in c.name
    to, source, kind = (c[0], c[2], c.word(6)) if is_2d else (c[0], c[1], c.word(3))
    on_device = [isinstance(p := first(each), Pointer) and isinstance(p.target, Buffer) for each in (source, to)]
    if named := re.fullmatch(r"cudaMemcpy(Host|Device)To(Host|Device)", kind):
        on_device = [side == "Device" for side in named.groups()]
    kinds: dict[tuple[bool, ...], EffectKind] = {
        (True, True): "copy",
        (True, False): "to_host",
        (False, True): "from_host",
    }
    stream = c.stream((7 if is_2d else 4) if "Async" in c.name else None)
    if any(on_device):
        effect = c.effect(kinds[tuple(on_device)], stream=stream, to=to, source=source)
        for pointer, pitch, writes in ((source, 3, False), (to, 1, True)):
            if on_device[writes] and is_2d:
                row = Symbol("counter")
                row.count = c.number(5)
                start = machine.combine(
                    "+", machine.convert(pointer, _VOID.wrapped("pointer")), terms.apply("*", row, c.number(pitch))
                )
                machine.access(effect, start, c.number(4), writes=writes)
            elif on_device[writes]:
                machine.access(effect, pointer, c.number(2), writes=writes)
    if not on_device[1]:
        machine.pointee(to)  # so that a pointer that no caller gave is known to be the host's
        machine.forget(to, "it is read from the device")


@_models(r"cudaMemcpyToSymbol(Async)?")
def _copy_to_symbol(c: Call) -> None:
    machine, to, source = c.machine, first(c[0]), first(c[1])
    c.effect("symbol")
    why = f"{machine.source.place(c.site)} copies to it"
    if not isinstance(to, Pointer):
        is_whole = isinstance(source, Pointer) and not isinstance(first(machine.read(machine.pointee(source))), Array)
        machine.write(c.places[0], machine.read(machine.pointee(source)) if is_whole else Symbol(why=why))
    elif isinstance(to.target, Array):
        length = to.target.length.value
        is_whole = c.number(3) == 0 and c.number(2) == terms.apply("*", as_number(length), machine.size_of(to.element))
        machine.forget(to, why)
        for index in range(length) if isinstance(length, int) and length <= 256 and is_whole else ():
            machine.store(
                machine.element(to.target, index), machine.read(machine.pointee(machine.combine("+", source, index)))
            )


@_models(r"cudaMemset(Async)?")
def _fill(c: Call) -> None:
    effect = c.effect("fill", stream=c.stream(3 if "Async" in c.name else None), byte=c[1])
    c.machine.access(effect, c[0], c.number(2), writes=True)


@_models("cudaEventRecord(WithFlags)?|cudaStreamWaitEvent")
def _order(c: Call) -> None:
    event, stream = (c[1], c.stream(0)) if "Wait" in c.name else (c[0], c.stream(1))
    c.effect("wait" if "Wait" in c.name else "record", event=event, stream=stream)
    for each, _ in alternatives(event):
        if isinstance(each, Handle):
            each.is_awaited |= "Wait" in c.name


@_models("cuda(Device|Stream|Event)Synchronize")
def _synchronize(c: Call) -> None:
    c.effect("sync", **({"stream": c.stream(0)} if "Stream" in c.name else {"event": c[0]} if c.values else {}))


@_models("cudaEventElapsedTime|MPI_Wtime|omp_get_wtime|now|gettimeofday|clock_gettime|clock")
def _clock(c: Call) -> Value:
    c.effect("clock")
    for value in c.values:
        c.machine.forget(value, "it is a time")
        if isinstance(event := first(value), Handle):
            event.is_timed = True
    return 0 if c.values else Symbol(real=True, why="it is a time")


@_models("cudaFuncSetAttribute|cublasSet(MathMode|PointerMode|AtomicsMode)(_v2)?")
def _setting(c: Call) -> None:
    c.effect("setting", **{str(index): value for index, value in enumerate(c.values)})
    if isinstance(handle := first(c[0]), Handle):
        handle.is_rounding |= "TF32" in c.word(1)


@_models("cublasSetStream(_v2)?")
def _set_stream(c: Call) -> None:
    if isinstance(handle := first(c[0]), Handle):
        c.machine.store(c.machine.stream_of(handle), c.stream(1))


@_models(r"cublas([SDH]gemm(_v2|StridedBatched)?|GemmEx)")
def _product(c: Call) -> None:
    machine, handle = c.machine, first(c[0])
    stream = machine.load(machine.stream_of(handle)) if isinstance(handle, Handle) else c.stream(None)
    effect = c.effect("library", handle=handle, stream=stream, repeats=1)
    m, n, k = (c.number(index) for index in (3, 4, 5))
    wide = int(c.name == "cublasGemmEx" or "Strided" in c.name)  # each matrix has one more argument
    a, b, beta, out = 7, 9 + wide, 11 + 2 * wide, 12 + 2 * wide
    batch: Number = Symbol("counter") if "Strided" in c.name else 0
    if isinstance(batch, Symbol):
        batch.count = c.number(-1)
    plain_a, plain_b = (c.word(index) == "CUBLAS_OP_N" for index in (1, 2))
    matrices = [(a, *((m, k) if plain_a else (k, m)), False), (b, *((k, n) if plain_b else (n, k)), False)]
    matrices += [(out, m, n, False)] * (machine.read(machine.pointee(c[beta])) != 0) + [(out, m, n, True)]
    machine.read(machine.pointee(c[6]))
    for index, rows, columns, writes in matrices:
        pointer, column = first(c[index]), Symbol("counter")
        if c.name == "cublasGemmEx" and isinstance(pointer, Pointer) and pointer.element.name == "void":
            element = {"32F": "float", "64F": "double", "16F": "__half", "16BF": "__nv_bfloat16", "8I": "int8_t"}
            pointer = machine.convert(pointer, CType(element.get(c.word(index + 1)[7:], "int")).wrapped("pointer"))
        if isinstance(pointer, Pointer):
            column.count, leading = columns, c.number(index + 1 + (c.name == "cublasGemmEx"))
            start = terms.apply("+", terms.apply("*", column, leading), terms.apply("*", batch, c.number(index + 2)))
            size = terms.apply("*", rows, machine.size_of(pointer.element))
            machine.access(effect, machine.combine("+", pointer, start), size, writes=writes)
    words = " ".join([c.name, *map(c.word, range(len(c.values)))])
    adds_in = (
        "__half" if re.search("Hgemm|COMPUTE_16F", words) else "double" if re.search("Dgemm|64F", words) else "float"
    )
    effect.computes, effect.sums = True, {Cell("", CType(adds_in)): k}
    if re.search("FAST_(TF32|16)", words) or (isinstance(handle, Handle) and handle.is_rounding):
        effect.sums[Cell("", CType("__nv_bfloat16" if "FAST_16BF" in words else "__half"))] = 2


@_models("MPI_Bcast")
def _broadcast(c: Call) -> None:
    """A variable gets the root's value."""
    cell = pointer.target if isinstance(pointer := c[0], Pointer) else None
    held = cell.value if isinstance(cell, Cell) and c.word(4) == "MPI_COMM_WORLD" else None
    if isinstance(held, Number) and all(each.kind != "counter" for each in terms.origins(held)):
        c.effect("outside")
        c.give(0, terms.substitute(held, {WORLD_RANK: c.number(3)}))
    else:
        _other(c)


@_models("MPI_Barrier")
def _barrier(c: Call) -> None:
    c.effect("barrier")


@_models(r"cuda(Free\w*|\w+Destroy)|nccl(MemFree|Comm(Destroy|Finalize|\w*Deregister))|cublas(Lt)?Destroy\w*")
def _release(c: Call) -> None:
    c.effect("set_up")


@_models(r"f?printf|puts|fflush|free|nvtx\w+|cudaProfiler\w+|cuda(Get|PeekAt)LastError|\w+GetErrorString")
def _harmless(c: Call) -> None:
    c.values  # noqa: B018 - the step still has to give them


@_models(".*")
def _other(c: Call) -> Value:
    machine = c.machine
    pointers = [value for value in c.values if isinstance(p := first(value), Pointer) and isinstance(p.target, Buffer)]
    handles = [each for value in c.values if isinstance(each := first(value), Handle)]
    pointers = [value for value in pointers if handles or not _is_text(first(value))]
    is_outside = re.fullmatch(r"MPI_\w+|f?open|f?read|f?write|fscanf|getenv", c.name)
    if pointers and not is_outside and not re.fullmatch(r"mem(set|cpy)|cuda(Pointer|Mem[AP])\w+", c.name):
        stream = next(
            (each if each.kind == "stream" else machine.load(machine.stream_of(each)) for each in handles), None
        )
        effect = c.effect(
            "library", stream=stream, handle=next((each for each in handles if each.kind == "blas"), None)
        )
        effect.computes = True
        for pointer in pointers:
            machine.escape(effect, pointer)
    elif is_outside:
        effect = c.effect("outside")
        for pointer in pointers:
            machine.escape(effect, pointer)
    for index, value in enumerate(c.values):
        if isinstance(value, Pointer) and not (index == 1 and c.name == "memcpy"):
            machine.forget(value, f"{c.name}() sets it")
    if re.match(r"cuda|nccl|cublas|MPI_", c.name):
        return 0
    for index, place in enumerate(c.places):
        for cell, _ in place if _may_set(c, index) else ():
            if isinstance(cell, Cell) and not cell.type.const:
                machine.forget(Pointer(cell, cell.type), f"{c.name}() sets it")
    return Symbol(
        sources=c.values,
        real=c.name in ("atof", "stof", "stod", "strtod", "strtof") or any(map(terms.is_real, c.values)),
        why=f"it comes from {c.name}()",
    )


def _may_set(c: Call, index: int) -> bool:
    """Whether an argument is passed by reference. Without a prototype, the function's name has to tell."""
    taken = [each.parameters[index:] for each in c.machine.declared.routines.get(c.name, ())]
    if not taken:
        return bool(_SETTER.search(c.name))
    return any(re.fullmatch(r"(?!.*\bconst\b).*&.*", rest[0].text) for rest in taken if rest)


def _is_text(pointer: Value) -> bool:
    """Characters that nothing was seen to allocate on the device, as those of argv."""
    buffer = pointer.target if isinstance(pointer, Pointer) else None
    return isinstance(buffer, Buffer) and buffer.size is None and buffer.element.name == "char"
