"""Writing baseline.cu: the program's own code, and a Kernel that gives the step what it found in the program."""

import itertools
import re
import textwrap
from dataclasses import replace

import numpy as np

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import DEVICE_VECTOR, as_number
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import WORK
from cuco_ray.frontends.cuda.interpreter.terms import RANK, RANKS, Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import (
    HANDLES,
    Buffer,
    Callee,
    Choice,
    CType,
    Handle,
    Pointer,
    Value,
    first,
)
from cuco_ray.frontends.cuda.lifting import algebra
from cuco_ray.frontends.cuda.lifting.entry import Entry, Slot
from cuco_ray.frontends.cuda.lifting.pruning import Pruner, edited
from cuco_ray.frontends.cuda.lifting.reading import built_with
from cuco_ray.frontends.cuda.lifting.sizes import dtype_of
from cuco_ray.frontends.cuda.lifting.symbols import RANK_NAME, RunAgain, Symbols
from cuco_ray.frontends.cuda.lifting.tensors import Tensor
from cuco_ray.frontends.cuda.lifting.trimming import (
    DEVICE,
    STREAM,
    WAIT,
    Edit,
    Trimmed,
    Unliftable,
    handles,
    whole_lines,
)
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.model import dtypes
from cuco_ray.model.source import code_only

# With 0, 1 or one value twice, a kernel that drops a term or swaps two would pass `eval`.
_FRACTIONS = (0.37, 0.83, 0.59, 0.71, 0.23, 0.43, 0.89, 0.13)
_PEERS = {
    "next|right|bottom|down|dst|dest|to": "(@.rank + 1) % @.ranks",
    "prev|left|top|up|src|source|from": "(@.rank + @.ranks - 1) % @.ranks",
    "peer|partner|other": "@.rank ^ 1",
    "root|offset|start|first": "0",
}
_MPI = {  # what stands in for each
    "MPI_Abort": "(comm, code) (exit(code), 0)",
    "MPI_Finalize": "() 0",
    "MPI_Comm_rank": "(comm, rank) (*(rank) = -1, 0)",
    **dict.fromkeys(("MPI_Comm", "MPI_Request", "MPI_Status", "MPI_Datatype"), " int"),
    **dict.fromkeys(("MPI_COMM_WORLD", "MPI_COMM_NULL", "MPI_REQUEST_NULL", "MPI_SUCCESS"), " 0"),
}
_TAKEN = ("Kernel", "Directive", "lerp")  # by the contract, the fast path and C++20


def step_text(machine: Interpreter, step: Trimmed) -> str:
    """The statements that are lifted; for a function, just its name."""
    if call := step.selection.call:
        return f"{call.routine.owner} {call.routine.name}" if call.routine else ""
    text, edits, pieces = machine.source.text, step.edits(), []
    for part in step.parts:
        start, end = whole_lines(text, machine.source.covering(part.syntax))
        pieces.append(textwrap.dedent(edited(text, (start, end), edits)).rstrip())
    return "\n".join(filter(None, pieces))


class Baseline:
    def __init__(
        self,
        machine: Interpreter,
        step: Trimmed,
        entry: Entry,
        symbols: Symbols,
        tensors: dict[Buffer, Tensor],
        *,
        has_race: bool,
    ) -> None:
        self._machine, self._step, self._entry, self._symbols, self._tensors = machine, step, entry, symbols, tensors
        self._lifted = step_text(machine, step)
        self._ctx = next(
            name for name in ("ctx", "context", "cuco_context") if not re.search(rf"\b{name}\b", self._lifted)
        )
        self._names: dict[Term, str] = {RANK: f"{self._ctx}.rank", RANKS: f"{self._ctx}.ranks"}
        self._names |= {symbol: f'{self._ctx}.dim("{name}")' for symbol, name in symbols.dims.items()}
        self._fractions = itertools.cycle(_FRACTIONS)
        self._members: dict[Handle, str] = {}
        self._placeholders: dict[Value, str] = {}
        working = [stream for effect in step.effects if effect.kind in WORK for stream in handles(effect, "stream")]
        # The default stream waits for the others and they for it, which one stream does too.
        is_single = has_race or any(stream.is_default for stream in working)
        self._side = [] if is_single else [stream for stream in step.streams if stream not in working[:1]]
        self.unfilled: list[Slot] = []

    def fields(self, pruner: Pruner) -> dict[str, object]:
        """For the template."""
        entry, source, call = self._entry, self._machine.source, self._step.selection.call
        statements = [self._line(slot) for slot in entry.statements]
        if call and call.routine:
            template = f"<{', '.join(map(self._line, entry.template))}>" if entry.template else ""
            name = call.routine.name if entry.receiver else f"{call.routine.namespace}{call.routine.name}"
            name = "::step" if name == "step" and not entry.receiver else name
            arguments = "".join(f"\n    {self._line(slot)}," for slot in entry.arguments).removesuffix(",")
            work = f"{entry.receiver}{name}{template}({arguments});"
        else:
            work = self._without_thrust(self._lifted.replace(STREAM, f"{self._ctx}.stream"))
            if any(_leaves(part.syntax) for part in self._step.parts):
                work = f"do {{\n{textwrap.indent(work, '  ')}\n}} while (false);"
        body = "\n".join([*statements, *[""] * bool(statements and not call), work]).replace(DEVICE, self._names[RANK])

        edits = self._step.edits() | self._edits_of_globals()
        initializers = self._initializers()
        settings = self._settings(pruner)
        pruner.reach("\n".join([body, *settings, self._lifted if call else ""]), edits, entry.classes)
        local = {slot.cell.name for slot in entry.statements if slot.cell.name in source.sizes}
        code = pruner.text(edits | initializers | self._opened(), local)
        code, body = _renamed(code, body, set(self._machine.declared.routines) | set(self._machine.declared.qualified))
        self._refuse_missing(code, body)
        scratch = [tensor for tensor in self._tensors.values() if tensor.is_scratch]
        return {
            "ctx": self._ctx,
            "code": code,
            "body": body,
            "words": set(re.findall(r"\w+", code_only(code + body))),
            "stream": STREAM,
            "wait": WAIT,
            "mpi": _MPI,
            "device": DEVICE,
            "questions": self._questions(pruner),
            "scratch": [
                (tensor, self._cpp(terms.apply("*", tensor.count, dtypes.ITEM_SIZES[dtype_of(tensor.buffer)])))
                for tensor in scratch
            ],
            "members": [(handle, name, self._stream_of(handle)) for handle, name in list(self._members.items())],
            "side_streams": [name for handle, name in self._members.items() if handle in self._side],
            "types": {kind: name for name, kind in HANDLES.items()},
            "settings": settings,
        }

    def _without_thrust(self, text: str) -> str:
        """Each device_vector has become a pointer and a size."""
        for name in (slot.cell.name for slot in self._entry.statements if slot.cell.type.name == DEVICE_VECTOR):
            cast = rf"(thrust::)?raw_pointer_cast\(\s*({name}\.data\(\)|&{name}\[0\])\s*\)"
            text = re.sub(rf"{cast}|\b{name}\.data\(\)\.get\(\)", name, text)
            text = re.sub(rf"\b{name}\.size\(\)", f"{name}_size", text)
        return text

    def _questions(self, pruner: Pruner) -> dict[str, str]:
        questions = dict(self._entry.questions)
        for macro in pruner.undecided() + pruner.choosing({slot.cell.name for slot in self._entry.slots}):
            if file := built_with(self._machine.source, macro):
                cure = f"if so, run init again with -D {macro}"
                questions[macro] = f"it is taken as undefined here, but {file} may define it; {cure}"
        for tensor in (tensor for tensor in self._tensors.values() if tensor.holds_indices):
            questions[tensor.name] = (
                "it holds indices, so give it `range: [lowest, highest]` in workload.yaml; "
                "if they depend on a dimension, draw them in make_inputs of a reference.py"
            )
        return questions

    def _line(self, slot: Slot) -> str:
        if slot.value is None:
            return slot.form
        text, doubt = self._text(slot)
        if doubt := doubt or slot.conflict:
            self.unfilled.append(slot)
            text += f" /* TODO: {slot.cell.name or 'value'} -- {doubt} */"
        return slot.form.replace("@", text)

    def _text(self, slot: Slot) -> tuple[str, str]:
        """The value, and why the user must confirm it."""
        c_type = slot.cell.type.variable()
        value, is_doubtful = self._symbols.settle(slot.value)
        doubt = "it depends on how the program is run" if is_doubtful else ""
        if isinstance(value, Choice):  # by the rank, or by a size
            a, b = (self._text(replace(slot, value=side))[0] for side in (value.a, value.b))
            return f"{self._cpp(value.condition)} ? {a} : {b}", doubt
        if isinstance(value, Handle):
            return self._handle(value), ""
        if isinstance(value, Callee):
            return self._machine.source.text[slice(*self._machine.source.covering(value.syntax))], doubt
        if isinstance(value, Pointer) and isinstance(value.target, Buffer):
            return self._pointer(value, c_type.element if c_type.inner else value.element), doubt
        number = as_number(value)
        if c_type.inner and number != 0:
            if c_type.element.name == "char" and c_type.element.const:
                return '""', ""
            raise Unliftable(f"The step uses the pointer {slot.cell.name}, and it is not clear what that points to.")
        if self._symbols.is_open(number) or len(self._cpp(number)) > 2000:
            told = (each for each in terms.symbols_of(number) if each.why)
            reasons = sorted((not terms.origins(each) & self._symbols.turns, each.why) for each in told)
            why = reasons[0][1] if reasons else "only the running program knows it"
            return self._placeholder(slot, number, c_type), why
        return self._literal(number, c_type), doubt

    def _placeholder(self, slot: Slot, number: Number, c_type: CType) -> str:
        name = slot.cell.name.lower().replace("_", "")
        if number in self._symbols.doubtful:
            return self._names[RANK if RANK_NAME.fullmatch(name) else RANKS]
        if (likely := terms.estimate(number)) is not None and slot.cell.name != "argc":
            return self._literal(likely, c_type)
        if c_type.is_real:
            return self._placeholders.setdefault(number, self._literal(next(self._fractions), c_type))
        if c_type.dtype in (None, "bool"):
            return "{}"
        peers = (
            text for pattern, text in _PEERS.items() if re.fullmatch(rf"({pattern})(rank|peer)?|rank({pattern})", name)
        )
        return next(peers, "1").replace("@", self._ctx)

    def _literal(self, number: Number, c_type: CType) -> str:
        if isinstance(number, Term):
            is_name = isinstance(number, Symbol) and number.kind == "name"
            return (
                self._cpp(number)
                if is_name or c_type.dtype or not c_type.name
                else f"static_cast<{c_type}>({self._cpp(number)})"
            )
        if c_type.inner:
            return "nullptr"
        if c_type.dtype == "bool":
            return "true" if number else "false"
        if c_type.is_real:
            is_single = c_type.dtype != "float64" and abs(number) < 3.4e38
            return f"{np.float32(number)!s}f" if is_single else self._cpp(float(number))
        if c_type.name and not c_type.dtype:
            return f"static_cast<{c_type}>({number})" if number else "{}"
        return f"{number}ull" if number >= 1 << 63 else self._cpp(number)

    def _cpp(self, number: Number) -> str:
        return algebra.for_cpp(
            number if terms.is_real(number) or terms.is_test(number) else algebra.simplified(number), self._names
        )

    def _pointer(self, pointer: Pointer, element: CType) -> str:
        assert isinstance(pointer.target, Buffer)
        tensor = self._tensors[pointer.target]
        memory = f"{tensor.name}_" if tensor.is_scratch else f'{self._ctx}.tensor("{tensor.name}")'
        offset, size = algebra.simplified(self._symbols.resolve(pointer.offset)), self._machine.size_of(element)
        if offset == 0:
            return f"{memory}.data" if element.name == "void" else f"{memory}.as<{element}>()"
        if (
            element.name != "void"
            and algebra.simplified(terms.apply("*", count := algebra.simplified(terms.apply("/", offset, size)), size))
            == offset
        ):
            return f"{memory}.as<{element}>() + ({self._cpp(count)})"
        return f"reinterpret_cast<{element}*>({memory}.as<char>() + ({self._cpp(offset)}))"

    def _handle(self, handle: Handle) -> str:
        if handle.kind == "comm":
            return f"{self._ctx}.comm"
        if handle.kind == "stream" and handle not in self._side:
            return f"{self._ctx}.stream"
        if handle not in self._members:
            name = f"{handle.name.rstrip('_') or handle.kind}_"
            while name in self._members.values():
                name += "_"
            self._members[handle] = name
        return self._members[handle]

    def _stream_of(self, handle: Handle) -> str:
        used = (
            stream
            for effect in self._step.effects
            if effect.arguments.get("handle") is handle
            for stream in handles(effect, "stream")
        )
        return self._handle(next(used, Handle("stream")))

    def _settings(self, pruner: Pruner) -> list[str]:
        """What the program tells its kernels and handles before the step."""
        lines = []
        for effect in self._machine.effects[: self._step.parts[0].effects.start]:
            subject, listed = first(effect.arguments.get("0")), effect.site.get("arguments")
            if effect.kind == "setting" and listed:
                values = [self._symbols.settle(value)[0] for value in list(effect.arguments.values())[1:]]
                given = [
                    self._cpp(self._symbols.resolve_sizes(as_number(value)))
                    for value in values
                    if not self._symbols.is_open(value)
                ]
                is_kept = isinstance(subject, Callee) and subject.syntax.name in pruner.words
                if len(given) == len(values) and (is_kept or subject in self._members):
                    name = self._members[subject] if isinstance(subject, Handle) else listed.children[0].text
                    lines.append(f"{effect.name}({', '.join([name, *given])});")
        return list(dict.fromkeys(lines))

    def _edits_of_globals(self) -> set[Edit]:
        """Ranks may be threads of one process, so each has its own copy of a global that the step is given."""
        declared, source = self._machine.declared, self._machine.source
        items = [item for item in declared.items if item.names & set(self._entry.globals) and not item.owner]
        starts = [source.covering(item.syntax)[0] for item in items if "thread_local" not in item.syntax.text]
        return {(start, start, "thread_local ") for start in starts}

    def _initializers(self) -> set[Edit]:
        """A variable in device memory starts with what the program copies to it."""
        edits, source = set(), self._machine.source
        for key, slots in itertools.groupby(self._entry.initializers, key=lambda slot: slot.form):
            values = ", ".join(self._line(replace(slot, form="@")) for slot in slots)
            declarator = self._machine.declared.globals[key].declarator
            assert declarator
            if self._names[RANKS] in values:
                raise RunAgain(ranks=2)
            if f"{self._ctx}." in values:
                problem = f"{declarator.name} ({source.place(declarator)}) holds an address or depends on the rank."
                raise Unliftable(problem, "Pass its value to the kernels as an argument")
            bare = declarator.get("declarator") if declarator.kind == "init_declarator" else declarator
            assert bare
            braced = values if self._machine.globals[key].type.is_number else f"{{{values}}}"
            edits.add((source.covering(bare)[1], source.covering(declarator)[1], f" = {braced}"))
        return edits

    def _opened(self) -> set[Edit]:
        """The Kernel sets the fields of a class from outside."""
        edits, source = set(), self._machine.source
        for record in filter(None, map(self._machine.declared.records.get, self._entry.classes)):
            if body := record.syntax.get("body"):
                edits |= {
                    (*source.covering(part), "public") for part in body.children if part.kind == "access_specifier"
                }
                start = source.covering(record.syntax)[0]
                edits |= {(start, start + len("class"), "struct")} if record.syntax.kind == "class_specifier" else set()
            for field in record.fields.values():  # a reference becomes a copy, and none is const
                inward = field.declarator.inward() if field.declarator else ()
                *_, outermost = field.declaration, *(part for part in inward if part.kind == "pointer_declarator")
                edits |= {(*source.covering(part), "") for part in outermost.children if part.text == "const"}
                if field.declarator and field.is_reference:
                    edits.add((start := source.covering(field.declarator)[0], start + 1, " "))
        return edits

    def _refuse_missing(self, *texts: str) -> None:
        missing = rf"\b(?!({'|'.join(_MPI)})\b)MPI_\w+|\b{DEVICE_VECTOR}\b(?!\.h)"
        for found in re.finditer(missing, code_only("\n".join(texts))):
            where = self._machine.source.where(code_only(self._machine.source.text).find(found[0]))
            raise Unliftable(f"The step needs code that uses {found[0]} (see {where}), which a workload lacks.")


def _leaves(syntax: Syntax) -> bool:
    """Whether it has a `break` or `continue` of the loop that it was lifted out of."""
    if syntax.kind in ("break_statement", "continue_statement"):
        return True
    is_own = syntax.kind.startswith(("for_", "while_", "do_", "switch_", "lambda_"))
    return not is_own and any(map(_leaves, syntax.children))


def _renamed(code: str, body: str, declared: set[str]) -> tuple[str, str]:
    for name in declared.intersection(_TAKEN):
        code, body = (re.sub(rf"(?<!std::)\b{name}\b", f"{name}_", text) for text in (code, body))
    return code, body
