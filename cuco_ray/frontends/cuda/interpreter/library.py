"""What the host functions of CUDA, NCCL, cuBLAS and MPI do, as far as a step depends on it."""

import re

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.calls import DEVICE, HOST, VOID, Call, method, models
from cuco_ray.frontends.cuda.interpreter.conversions import as_number, decayed
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANK, EffectKind
from cuco_ray.frontends.cuda.interpreter.terms import RANK, Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Buffer,
    Callee,
    Cell,
    CType,
    Handle,
    Pointer,
    Struct,
    Value,
    alternatives,
    first,
)
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.model import dtypes
from cuco_ray.workloads.c_types import dtype_of

_SETTER = re.compile(r"(?i)option|arg|flag|param|query|get_to|read|load|parse|from_|^(value|tie|exchange|bind)$")
_KEEPER = re.compile(r"(?i)option|flag|regist|bind|^(value|bool_switch)$")  # it sets the variable later
_LOOKS = re.compile(r"c?r?(begin|end)|empty|size|length|capacity|reserve|shrink_to_fit|count|find|load|value")


def call(made: Call) -> Value:
    """A model that returns nothing has succeeded. The first whose pattern fits counts."""
    if made.receiver is not None and (result := method(made)) is not None:
        return result
    table = DEVICE if made.machine.launch else HOST
    model = next(model for pattern, model in table if pattern.fullmatch(made.name))
    return 0 if (result := model(made)) is None else result


@models("cudaMallocHost|cudaHostAlloc")
def _allocate_pinned(c: Call) -> None:
    c.effect("set_up")
    c.give(0, decayed(c.machine.array(c.machine.cell(c.target(0).name, CType()), VOID, c.number(1))))


@models("cudaMalloc(Managed|Async)?|ncclMemAlloc")
def _allocate(c: Call) -> None:
    c.effect("set_up")
    cell = c.target(0)
    element = cell.type.element if cell.type.inner else VOID
    c.give(0, Pointer(Buffer(cell.name, element, c.number(1), c.name == "ncclMemAlloc", c.machine.guards), element))


@models("ncclComm(Window)?Register")
def _register(c: Call) -> None:
    """Registering memory from cudaMalloc does not make it fit for a window."""
    for pointer, _ in alternatives(c[1]):
        if isinstance(pointer, Pointer) and isinstance(buffer := pointer.target, Buffer):
            is_default = all(terms.estimate(each) for each in c.machine.guards if each not in buffer.guards)
            buffer.registered |= is_default and (buffer.from_nccl or "Window" in c.name)
    c.effect("set_up")


@models("ncclCommInitAll")
def _create_all(c: Call) -> None:
    machine = c.machine
    c.effect("set_up")
    machine.devices.add(repr(c.number(1)))
    own = machine.pointee(machine.combine("+", c[0], WORLD_RANK))
    machine.write(own, Handle("comm", "comm", machine.clock, rank=WORLD_RANK, ranks=c.number(1)))


@models("cudaSetDevice")
def _set_device(c: Call) -> None:
    c.effect("device")


@models("cudaGetDeviceCount|omp_get_thread_num")
def _ask_devices(c: Call) -> Value:
    if not c.machine.given.devices:
        return _other(c)
    c.give(0, c.machine.world_ranks)
    return 0 if c.values else WORLD_RANK


@models(r"cuda(Stream|Event)Create\w*|cublas(Lt)?Create(_v2)?|ncclCommInit\w+|ncclCommSplit")
def _create(c: Call) -> None:
    c.effect("set_up")
    index = 3 if c.name == "ncclCommSplit" else 0
    kinds = {"Stream": "stream", "Event": "event", "Lt": "blas_lt", "blas": "blas", "Comm": "comm"}
    handle = Handle(next(kind for word, kind in kinds.items() if word in c.name), c.target(index).name, c.machine.clock)
    if "InitRank" in c.name:
        handle.ranks, handle.rank = c.number(1), c.number(2 if "Scalable" in c.name else 3)
        groups = [effect.name for effect in c.machine.effects if effect.kind == "group"]
        is_one_of_many = c.machine.in_thread or groups[-1:] == ["ncclGroupStart"]
        if is_one_of_many and (handle.rank == 1 or getattr(handle.rank, "kind", "") == "counter"):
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


@models("cudaDeviceGetStreamPriorityRange")
def _priorities(c: Call) -> None:
    c.give(0, 0)
    c.give(1, -5)


@models("MPI_Comm_(rank|size)|ncclComm(UserRank|Count)")
def _ask_rank(c: Call) -> None:
    is_rank = c.name.lower().endswith("rank")
    if c.name.startswith("nccl"):
        c.give(1, RANK if is_rank else c.machine.ranks)
    elif c.word(0) == "MPI_COMM_WORLD":
        c.effect("outside")
        c.give(1, WORLD_RANK if is_rank else c.machine.world_ranks)
    else:
        _other(c)


@models("|".join(OPERATIONS))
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


@models("ncclGroup(Start|End)")
def _group(c: Call) -> None:
    c.effect("group")


@models(r"cudaMemcpy(2D)?(Async)?")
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
                    "+", machine.convert(pointer, VOID.wrapped("pointer")), terms.apply("*", row, c.number(pitch))
                )
                machine.access(effect, start, c.number(4), writes=writes)
            elif on_device[writes]:
                machine.access(effect, pointer, c.number(2), writes=writes)
    if not on_device[1]:
        machine.pointee(to)  # so that a pointer that no caller gave is known to be the host's
        machine.forget(to, "it is read from the device")


@models(r"cudaMemcpyToSymbol(Async)?")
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


@models(r"cudaMemset(Async)?")
def _fill(c: Call) -> None:
    effect = c.effect("fill", stream=c.stream(3 if "Async" in c.name else None), byte=c[1])
    c.machine.access(effect, c[0], c.number(2), writes=True)


@models("cudaEventRecord(WithFlags)?|cudaStreamWaitEvent")
def _order(c: Call) -> None:
    event, stream = (c[1], c.stream(0)) if "Wait" in c.name else (c[0], c.stream(1))
    c.effect("wait" if "Wait" in c.name else "record", event=event, stream=stream)
    for each, _ in alternatives(event):
        if isinstance(each, Handle):
            each.is_awaited |= "Wait" in c.name


@models("cuda(Device|Stream|Event)Synchronize")
def _synchronize(c: Call) -> None:
    c.effect("sync", **({"stream": c.stream(0)} if "Stream" in c.name else {"event": c[0]} if c.values else {}))


@models("cudaEventElapsedTime|MPI_Wtime|omp_get_wtime|now|gettimeofday|clock_gettime|clock")
def _clock(c: Call) -> Value:
    c.effect("clock")
    for value in c.values:
        c.machine.forget(value, "it is a time")
        if isinstance(event := first(value), Handle):
            event.is_timed = True
    return 0 if c.values else Symbol(real=True, why="it is a time")


@models("cudaFuncSetAttribute|cublasSet(MathMode|PointerMode|AtomicsMode)(_v2)?")
def _setting(c: Call) -> None:
    c.effect("setting", **{str(index): value for index, value in enumerate(c.values)})
    if isinstance(handle := first(c[0]), Handle):
        handle.is_rounding |= "TF32" in c.word(1)


@models("cublasSetStream(_v2)?")
def _set_stream(c: Call) -> None:
    if isinstance(handle := first(c[0]), Handle):
        c.machine.store(c.machine.stream_of(handle), c.stream(1))


@models(r"cublas([SDH]gemm(_v2|StridedBatched)?|GemmEx)")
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


@models("MPI_Bcast")
def _broadcast(c: Call) -> None:
    """A variable gets the root's value."""
    cell = pointer.target if isinstance(pointer := c[0], Pointer) else None
    held = cell.value if isinstance(cell, Cell) and c.word(4) == "MPI_COMM_WORLD" else None
    if isinstance(held, Number) and all(each.kind != "counter" for each in terms.origins(held)):
        c.effect("outside")
        c.give(0, terms.substitute(held, {WORLD_RANK: c.number(3)}))
    else:
        _other(c)


@models("MPI_Barrier")
def _barrier(c: Call) -> None:
    c.effect("barrier")


@models(r"cuda(Free\w*|\w+Destroy)|nccl(MemFree|Comm(Destroy|Finalize|\w*Deregister))|cublas(Lt)?Destroy\w*")
def _release(c: Call) -> None:
    c.effect("set_up")


@models(r"f?printf|puts|fflush|free|nvtx\w+|cudaProfiler\w+|cuda(Get|PeekAt)LastError|\w+GetErrorString")
def _harmless(c: Call) -> None:
    c.values  # noqa: B018 - the step still has to give them


@models(".*")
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
    is_api, why = re.match(r"cuda|nccl|cublas|MPI_", c.name), f"{c.name}() sets it"
    lasting = not is_api and bool(_KEEPER.search(c.name))
    for index, value in enumerate(c.values):
        is_callback = isinstance(value, Callee) and not is_api
        if (isinstance(first(value), Pointer) or is_callback) and not (index == 1 and c.name == "memcpy"):
            machine.forget(value, why, lasting=lasting)
    if is_api:
        return 0
    prototypes = machine.declared.routines.get(c.name, [])
    is_const = (
        all(each.signature.text.endswith("const") for each in prototypes) if prototypes else _LOOKS.fullmatch(c.name)
    )
    changed = list(c.owner) if isinstance(c.receiver, Struct | Array | int | float) and not is_const else []
    for name in sorted(machine.declared.shared) if prototypes else ():
        changed += [(machine.global_cell(key), ()) for key in machine.declared.namesakes.get(name, ())]
    for index, place in enumerate(c.places):  # without a prototype, the function's name has to tell
        guessed = _SETTER.search(c.name) or (isinstance(c[index], Struct) and c.receiver is None)
        changed += place if (any(each.may_set(index) for each in prototypes) if prototypes else guessed) else []
    for cell, _ in changed:
        if isinstance(cell, Cell):
            machine.forget(Pointer(cell, cell.type), why, lasting=lasting)
            if isinstance(cell.value, Array) and cell.type.form == "vector" and cell.type.length is None:
                machine.forget(Pointer(cell.value.length, CType()), why)
    return Symbol(
        sources=c.values,
        real=c.name in ("atof", "stof", "stod", "strtod", "strtof") or any(map(terms.is_real, c.values)),
        why=f"it comes from {c.name}()",
    )


def _is_text(pointer: Value) -> bool:
    """Characters that nothing was seen to allocate on the device, as those of argv."""
    buffer = pointer.target if isinstance(pointer, Pointer) else None
    return isinstance(buffer, Buffer) and buffer.size is None and buffer.element.name == "char"
