"""A Loop of the step graph as a device functor (include/cuco_ray/loops.cuh), which any kernel can call."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cuco_ray.codegen import precision
from cuco_ray.codegen.cxx import TEMPLATES, Names, c_type, on_host, real_on_host
from cuco_ray.codegen.domain import ONE, ZERO, Domain
from cuco_ray.codegen.lanes import Lanes, Spread
from cuco_ray.model.dtypes import ITEM_SIZES, is_float, limits
from cuco_ray.model.graph import Buffer, Loop, Store
from cuco_ray.model.size import Atom, Size

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SHORT_ROW, _SHORT_COLUMN = 4, 128  # one thread walks a row of this length; the second, if its elements lie apart
BYTES_IN_FLIGHT, _ROW_BYTES = 96, 160  # of a thread; the second, if it may keep a row
_FAR, _TILE = 16, 24  # a stride at which loads share no sector, and the least extent that is worth a tile
_INLINE = 72  # characters of an expression that is written where it is used


@dataclass(frozen=True)
class Functor:
    """`members` is the body of a struct. Its fields take `buffers` and then `sizes`, which are host expressions."""

    members: str
    buffers: tuple[str, ...]
    sizes: tuple[str, ...]
    extents: tuple[str, ...]  # of the indices that `at` takes
    columns: str | None  # if `at` takes a Row
    lanes: tuple[int, ...]  # the first that divides all of `multiples` is right
    multiples: tuple[str, ...]
    pattern: str  # equal for functors that differ only in their fields' names
    needs: frozenset[Size]  # `multiples`, as sizes
    fetched: int  # the bytes that one call of an element-wise functor loads
    kept: int  # how many rows it keeps in registers, from one pass to the next
    across: int | None  # the axis along which it loads, if it transposes

    def launch(self, body: str) -> str:
        """The statement that runs it as a kernel of its own. `body` makes the struct."""
        return TEMPLATES.get_template("launch.cuh.j2").render(made=self, body=body).strip()


@dataclass(frozen=True)
class Form:
    """What a fused kernel asks of a functor."""

    lanes: int | None = None
    split: bool = False  # unless it takes a Row, `fetch` makes the loads and `at` takes what that returns
    quick: bool = False  # it uses loops_quick.cuh, approximately where that cannot show, and keeps rows in registers
    given: str = ""  # a buffer that is not loaded: `at` takes its elements last, as `values`
    returned: str = ""  # a buffer that is not stored: its elements replace `values`
    values: str = ""  # their dtype
    types: Mapping[str, str] = field(default_factory=dict)  # by buffer: what stands in for its pointer


@dataclass
class _Block:
    """Statements for one index, and for each of its lanes."""

    once: list[tuple[str, str, str]] = field(default_factory=list)  # type, name, value
    packs: list[tuple[str, str, str, str]] = field(default_factory=list)  # type, name, address, mask
    each: list[tuple[str, str, str]] = field(default_factory=list)
    sums: list[tuple[str, str, str]] = field(default_factory=list)  # variable, reduction, value
    stores: list[dict[str, object]] = field(default_factory=list)
    fetched: int = 0  # the bytes of `packs`
    arrays: dict[str, str] = field(default_factory=dict)  # for each pack, the first of any pass that has its address


def batch_for(fetched: int, most: int = BYTES_IN_FLIGHT) -> int:
    """How many calls that each load so many bytes a thread should have in flight."""
    return 4 if fetched <= 32 else 2 if 2 * fetched <= most else 1


def functor(
    loop: Loop,
    buffers: Mapping[str, Buffer],
    domain: Domain,
    dims: Mapping[str, str],
    pointers: Mapping[str, str],
    form: Form | None = None,
) -> Functor:
    """`dims` and `pointers` have the identifiers of dimensions and buffers."""
    return _Writer(loop, buffers, domain, dims, pointers, form or Form()).write()


class _Writer:
    def __init__(
        self,
        loop: Loop,
        buffers: Mapping[str, Buffer],
        domain: Domain,
        dims: Mapping[str, str],
        pointers: Mapping[str, str],
        form: Form,
    ) -> None:
        self.loop, self.terms, self.buffers, self.domain = loop, loop.terms, buffers, domain
        self.dims, self.pointers, self.form = dims, pointers, form
        self.extents = [Size.parse(extent) for extent in loop.extents]
        self.indices = {f"_{axis}": Size.index(f"_{axis}", extent) for axis, extent in enumerate(self.extents)}
        self.indices |= {f"_t{at}": Size.index(f"_t{at}", Size.of(1 << 31)) for at in range(len(loop.terms))}
        self.column = f"_{len(self.extents) - 1}" if loop.row_wise else None
        self.on_column: list[bool] = []  # for each term
        self.phase: list[int] = []  # how many reductions, one after another, it waits for
        for at, term in enumerate(self.terms):
            own = any(index.name == self.column for size in self._sizes(at) for index in size.indices)
            self.on_column.append(term.op != "reduce" and (own or any(self.on_column[arg] for arg in term.args)))
            self.phase.append(max((self.phase[arg] for arg in term.args), default=0) + (term.op == "reduce"))
        self.together = loop.row_wise and not self._one_thread_walks_a_row()
        self.outer = self.extents[:-1] if loop.row_wise else self.extents
        self.lanes = self._choose_lanes()
        self.varies: list[bool] = []  # between lanes
        for at, term in enumerate(self.terms):
            own = any(self.lanes.spread(size) is not Spread.SAME for size in self._sizes(at))
            self.varies.append(
                not self.together if term.op == "reduce" else own or any(self.varies[a] for a in term.args)
            )
            if self.varies[at]:
                self.lanes.varying.add(f"_t{at}")
        self.names = Names([*dims.values(), *pointers.values()])
        self.fields: dict[str, tuple[str, str]] = {}  # by the host's expression: type and name
        self.uses = Counter([arg for term in self.terms for arg in term.args] + [s.value for s in loop.stores])
        self.quick = precision.approximable(loop) if form.quick else set()
        self.count = 0

    def _parse(self, text: str) -> Size:
        return Size.parse(text, self.indices)

    def _sizes(self, at: int) -> list[Size]:
        term = self.terms[at]
        return [self._parse(text) for text in (term.text, *term.masks)] if term.op in ("load", "size") else []

    def _one_thread_walks_a_row(self) -> bool:
        loads = [self._sizes(at)[0] for at, term in enumerate(self.terms) if term.op == "load" and self.on_column[at]]
        last = self.indices[f"_{len(self.extents) - 2}"] if self.extents[1:] else None
        apart = any(last and load.linear().get(last) == 1 for load in loads)
        along = all(load.linear().get(self.indices[self.column or ""]) == 1 for load in loads)
        return self.domain.typical(self.extents[-1]) <= (_SHORT_COLUMN if apart and not along else _SHORT_ROW)

    def _choose_lanes(self) -> Lanes:
        axis = len(self.extents) - 1 if self.together else len(self.outer) - 1
        extent = self.extents[axis] if axis >= 0 else ONE
        moved = [(term.buffer, term.text) for term in self.terms if term.buffer]
        moved += [(store.buffer, store.index) for store in self.loop.stores]
        dense = [
            name for name, index in moved if self._parse(index).linear().get(self.indices.get(f"_{axis}", ZERO)) == 1
        ]
        count = min(8, 16 // min((ITEM_SIZES[self.buffers[name].dtype] for name in dense), default=16))
        for store in (store for store in self.loop.stores if store.adds):  # a warp's atomics should lie side by side
            count = min(count, max(4 // ITEM_SIZES[self.buffers[store.buffer].dtype], 1))
        count = self.form.lanes or count
        while self.domain.typical(extent) % count:
            count //= 2
        return Lanes(self.domain, f"_{axis}", count, {extent} if extent.number is None else set(), set())

    def write(self) -> Functor:
        known: dict[int, str] = {}
        passes: list[dict[str, Any]] = []
        for phase in range(1, max(self.phase) + 1):
            sums = [at for at, term in enumerate(self.terms) if term.op == "reduce" and self.phase[at] == phase]
            before = self._per_row([self.terms[at].args[0] for at in sums], known)
            variables = [self._accumulator(at) for at in sums]
            inside = dict(known)
            block = self._block([self.terms[at].args[0] for at in sums], [], inside)
            for at, (_, name, _, by) in zip(sums, variables, strict=True):
                known[at] = name if self.together else f"{name}[l]"
                block.sums.append((known[at], by, inside[self.terms[at].args[0]]))
            passes.append({"before": before, "variables": variables, "block": block})
        per_row = [store for store in self.loop.stores if store.per_row or not self.loop.row_wise]
        if per_element := [store for store in self.loop.stores if store not in per_row]:
            before = self._per_row(self._needs(per_element), known)
            passes.append({"before": before, "variables": [], "block": self._block([], per_element, dict(known))})
        last = self._block([], per_row, known) if per_row else None

        columns = self._fixed(self.extents[-1]) if self.loop.row_wise else ""
        used = list(dict.fromkeys([t.buffer for t in self.terms if t.buffer] + [s.buffer for s in self.loop.stores]))
        used = [name for name in used if name not in (self.form.given, self.form.returned)]
        members = TEMPLATES.get_template("functor.cuh.j2").render(
            pointers=[(self._pointer_type(name), self.pointers[name]) for name in used],
            split=self.form.split and not self.together,
            load="fetched" if self.form.quick else "load",
            values=self.form.values and c_type(self.form.values),
            fields=self.fields.values(),
            axes=[f"i{axis}" for axis in range(len(self.outer))],
            together=self.together,
            column=f"i{len(self.outer)}",
            columns=columns,
            passes=self._batched(passes),
            last=last,
        )
        own = [self.pointers[name] for name in used] + [name for _, name in self.fields.values()]
        multiples = sorted({on_host(size, self.dims) for size in self.lanes.multiples if self.lanes.count > 1})
        return Functor(
            members=members,
            buffers=tuple(used),
            sizes=tuple(self.fields),
            extents=tuple(on_host(extent, self.dims) for extent in self.outer or [ONE]),
            columns=on_host(self.extents[-1], self.dims) if self.together else None,
            lanes=(self.lanes.count, 1) if multiples else (self.lanes.count,),
            multiples=tuple(multiples),
            pattern=re.sub(r"\w+", lambda word: f"@{own.index(word[0])}" if word[0] in own else word[0], members),
            needs=frozenset(self.lanes.multiples if self.lanes.count > 1 else ()),
            fetched=last.fetched if last else 0,
            kept=len({to for each in passes for name, to in each["block"].arrays.items() if name != to}),
            across=self._across() if self.form == Form() and not self.loop.row_wise and self.lanes.count > 1 else None,
        )

    def _across(self) -> int | None:
        typical, (*axes, last) = self.domain.typical, (self.indices[f"_{axis}"] for axis in range(len(self.extents)))
        loads = (self._sizes(at)[0].linear() for at, term in enumerate(self.terms) if term.op == "load")
        for strides in (strides for strides in loads if typical(strides.get(last, ZERO)) >= _FAR):
            for axis, index in enumerate(axes):
                if strides.get(index) == 1 and min(typical(self.extents[axis]), typical(self.extents[-1])) >= _TILE:
                    return axis
        return None

    def _batched(self, passes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Several turns along a row load together, since a fused kernel has too few threads for one load each.

        Passes that load the same share an array, which holds all of a row that takes one batch.
        """
        blocks = [each["block"] for each in passes if self.form.quick and self.together]
        blocks = [block for block in blocks if block.packs and not block.once]
        batch = min((batch_for(block.fetched, _ROW_BYTES) for block in blocks), default=0)
        arrays: dict[tuple[str, str], str] = {}
        for block in blocks:
            block.arrays = {name: arrays.setdefault((at, mask), name) for _, name, at, mask in block.packs}
        return [each | {"batch": batch if each["block"].arrays else 0} for each in passes]

    def _pointer_type(self, buffer: str) -> str:
        plain = f"{'const ' * (buffer not in self.loop.writes)}{c_type(self.buffers[buffer].dtype)}*"
        return self.form.types.get(buffer, plain)

    def _accumulator(self, at: int) -> tuple[str, str, str, str]:
        by, dtype = self.terms[at].text, self.terms[at].dtype
        low, high = ("-inf", "inf") if is_float(dtype) else map(str, limits(dtype))
        start = self._constant({"sum": "0", "prod": "1", "max": low, "min": high}[by], dtype)
        return c_type(dtype), self._variable(), start, by.title()

    def _variable(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def _needs(self, stores: Iterable[Store]) -> list[int]:
        data = [index.name for store in stores for index in self._parse(store.index).indices]
        return [store.value for store in stores] + sorted(int(name[2:]) for name in data if name.startswith("_t"))

    def _missing(self, targets: Iterable[int], known: Mapping[int, str]) -> list[int]:
        found, pending = set(), list(targets)
        while pending:
            if (at := pending.pop()) not in known and at not in found:
                found.add(at)
                pending += self.terms[at].args
        return sorted(found)

    def _per_row(self, targets: Sequence[int], known: dict[int, str]) -> _Block:
        """What need not be worked out again for each column."""
        block = _Block()
        missing = self._missing(targets, known)
        fixed = [at for at in missing if not self.on_column[at] and not self.varies[at]]
        inside = {arg for at in missing if at not in fixed for arg in self.terms[at].args} | set(targets)
        for at in fixed:
            self._define(at, block, known, named=at in inside)
        return block

    def _block(self, targets: Sequence[int], stores: Sequence[Store], known: dict[int, str]) -> _Block:
        block = _Block()
        for at in self._missing([*targets, *self._needs(stores)], known):
            self._define(at, block, known)
        for store in stores:
            index = self._parse(store.index)
            alone = self.together and store.per_row
            packed = not alone and self.lanes.spread(index) is Spread.NEXT
            by_data = any(each.name.startswith("_t") for each in index.indices)
            if store.buffer == self.form.returned:
                block.stores.append({"how": "return", "value": _bare(known[store.value]), "pack": ""})
                continue
            block.stores.append(
                {
                    "pointer": self.pointers[store.buffer],
                    "index": (place := self._index(index, known, lane=not packed and not alone)),
                    "address": self._address(store.buffer, place),
                    "value": _bare(known[store.value]),
                    "how": "accumulate" if store.adds else "scatter" if by_data else "store",
                    "type": c_type(self.buffers[store.buffer].dtype),
                    "pack": self._variable() if packed else "",
                }
            )
        return block

    def _define(self, at: int, block: _Block, known: dict[int, str], *, named: bool = False) -> None:
        term, sizes = self.terms[at], self._sizes(at)
        if term.op == "load" and term.buffer == self.form.given:
            known[at] = self._variable()
            block.each.append((c_type(term.dtype), known[at], f"{c_type(term.dtype)}(values[l])"))
            return
        spreads = [self.lanes.spread(size) for size in sizes]
        if term.op == "load" and spreads[0] is Spread.NEXT and all(each is Spread.SAME for each in spreads[1:]):
            index, *masks = (self._index(size, known, lane=False) for size in sizes)
            address = self._address(term.buffer, index)
            block.packs.append((c_type(term.dtype), name := self._variable(), address, " && ".join(masks)))
            block.fetched += ITEM_SIZES[term.dtype] * self.lanes.count
            known[at] = f"{name}[l]"
            return
        value = self._value(at, sizes, known)
        # A load is never put off, since a store may overwrite its element.
        plain = term.op == "const" or (term.op == "cast" and self.terms[term.args[0]].op in ("load", "const", "size"))
        if term.op != "load" and len(value) <= _INLINE and (plain or (self.uses[at] <= 1 and not named)):
            known[at] = value
        else:
            known[at] = self._variable()
            (block.each if self.varies[at] else block.once).append((c_type(term.dtype), known[at], _bare(value)))

    def _address(self, buffer: str, index: str) -> str:
        """What stands in for a pointer needs the whole index at once."""
        return f"{self.pointers[buffer]} + {f'({index})' if buffer in self.form.types else index}"

    def _value(self, at: int, sizes: Sequence[Size], known: Mapping[int, str]) -> str:
        """As one operand."""
        term, kind = self.terms[at], c_type(self.terms[at].dtype)
        args = [known[arg] for arg in term.args]
        texts = [self._index(size, known, lane=self.varies[at]) for size in sizes]
        match term.op:
            case "const":
                return self._constant(term.text, term.dtype)
            case "size":
                return f"{kind}({_bare(texts[0])})"
            case "load":
                element = f"{self.pointers[term.buffer]}[{_bare(texts[0])}]"
                return f"({' && '.join(texts[1:])} ? {element} : {kind}())" if term.masks else element
            case "cast" if self.form.quick and term.dtype == "float32" and (text := self._widened(at, known)):
                return text
            case "cast":
                inner = (
                    re.sub(r"^int64_t(\(.*\))$", r"\1", args[0]) if self.terms[term.args[0]].op == "size" else args[0]
                )
                return f"{kind}({_bare(inner)})"
            case "bits":
                return f"bits<{kind}>({_bare(args[0])})"
            case "where":
                return f"({args[0]} ? {args[1]} : {args[2]})"
            case op if at in self.quick and self.varies[at]:
                value = f"{precision.QUICK[op]}({', '.join(map(_bare, args))})"
            case op if op in _TESTS:
                return f"({args[0]} {_TESTS[op]} {args[1]})"
            case "div" if not is_float(term.dtype):
                value = f"trunc_div({_bare(args[0])}, {_bare(args[1])})"
            case op if op in _INFIX:
                value = f"({args[0]} {_INFIX[op]} {args[1]})"
            case "neg":
                value = f"(-{args[0]})"
            case op:
                value = f"{op}({', '.join(map(_bare, args))})"
        return value if ITEM_SIZES[term.dtype] >= 4 else f"{kind}({_bare(value)})"  # C computes small types as int

    def _widened(self, at: int, known: Mapping[int, str]) -> str:
        """A cast to float32 in its quick form, if it has one."""
        source, text = self.terms[arg := self.terms[at].args[0]], known[arg]
        if source.op == "load" and source.dtype in ("bfloat16", "int8") and text.endswith("[l]"):
            return f"widened({text.removesuffix('[l]')}, l)"
        is_rounding = source.op == "cast" and self.terms[source.args[0]].dtype == "float32"
        return f"rounded{text.removeprefix('bf16')}" if is_rounding and text.startswith("bf16(") else ""

    def _constant(self, text: str, dtype: str) -> str:
        if text.lstrip("-") in ("inf", "nan"):
            value = {"inf": "INFINITY", "-inf": "(-INFINITY)"}.get(text, "NAN")
            return value if dtype == "float32" else f"{c_type(dtype)}({_bare(value)})"
        if not re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", text):
            return self._field(real_on_host(text, self.dims), c_type(dtype), "factor")
        if dtype == "float32" and abs(float(text)) <= limits(dtype)[1]:
            return f"({float(text)!r}f)" if text[0] == "-" else f"{float(text)!r}f"
        return f"{c_type(dtype)}({f'{int(text) + 1} - 1' if text == str(-(1 << 63)) else text})"

    def _field(self, value: str, kind: str, wish: str) -> str:
        if value not in self.fields:
            self.fields[value] = kind, value if value.isidentifier() else self.names.new(wish)
        return self.fields[value][1]

    def _fixed(self, size: Size) -> str:
        """The host works it out, since a division would cost every thread dearly."""
        if size.number is not None:
            return str(size.number)
        wish = str(size).replace(" / ", "_by_").replace(" * ", "_")
        return self._field(
            on_host(size, self.dims), "Index", wish if wish.isidentifier() and len(wish) < 28 else "size"
        )

    def _divisor(self, atom: Atom) -> str:
        """A field that divides by multiplying, if one can."""
        number, by = atom.args
        if not self.form.quick or atom.op not in ("//", "%") or by.indices or by.number is not None:
            return ""
        fits = self.domain.at_most(0, number) and self.domain.at_most(number + by, (1 << 31) - 1)
        return self._field(f"Divisor({on_host(by, self.dims)})", "Divisor", "divisor") if fits else ""

    def _index(self, size: Size, known: Mapping[int, str], *, lane: bool) -> str:
        def atom_text(atom: Atom) -> str:
            if atom.name.startswith("_t"):
                return f"Index({_bare(known[int(atom.name[2:])])})"
            if atom.name:
                return f"(i{atom.name[1:]} + l)" if lane and atom.name == self.lanes.axis else f"i{atom.name[1:]}"
            a, b = self._index(atom.args[0], known, lane=lane), self._divisor(atom)
            b = b or self._index(atom.args[1], known, lane=lane)
            if atom.op in ("//", "%") and not self.domain.at_most(0, atom.args[0]):
                return f"{'floor_div' if atom.op == '//' else 'floor_mod'}({a}, {b})"
            a, b = (
                text if atom.op == "<" or arg.atom or not arg.indices else f"({text})"
                for text, arg in zip((a, b), atom.args, strict=True)
            )
            return f"({a} {atom.op.replace('//', '/')} {b})"

        text = ""
        for moving, fixed in sorted(size.linear().items(), key=lambda part: (part[0] == 1, str(part[0]))):
            negative = all(factor < 0 for factor in fixed.terms.values())
            factors = [atom_text(atom) for atom, power in next(iter(moving.terms)) for _ in range(power)]
            if (fixed := -fixed if negative else fixed) != 1 or not factors:
                factors.append(self._fixed(fixed))
            text += (" - " if negative else " + ") + " * ".join(factors)
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}" if text else "0"


def _bare(text: str) -> str:
    """Without the parentheses around the whole."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if at == len(text) - 1 and text[0] == "(" else text
    return text
