"""From the user's own CUDA program to the files of a workload."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cuco_ray import templating, workloads
from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.declarations import Declarations, Routine
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import WORLD_RANKS, Exhausted, Given
from cuco_ray.frontends.cuda.interpreter.values import Buffer, Cell, CType, Handle, Pointer, Struct, alternatives
from cuco_ray.frontends.cuda.lifting.baseline import Baseline, step_text
from cuco_ray.frontends.cuda.lifting.entry import Entry, Slot
from cuco_ray.frontends.cuda.lifting.footprints import Footprints
from cuco_ray.frontends.cuda.lifting.pruning import Pruner
from cuco_ray.frontends.cuda.lifting.reading import read_program
from cuco_ray.frontends.cuda.lifting.selection import Selection, Selector
from cuco_ray.frontends.cuda.lifting.sizes import Sizes
from cuco_ray.frontends.cuda.lifting.symbols import RunAgain, Symbols
from cuco_ray.frontends.cuda.lifting.tensors import Tensor, Tensors
from cuco_ray.frontends.cuda.lifting.trimming import SAME_FOR_ALL, Trimmed, Unliftable
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.reading.text import suggestion
from cuco_ray.workloads import includes
from cuco_ray.workloads.manifest import MAX_RANKS, MAX_TENSORS

_TEMPLATES = templating.environment(Path(__file__).parents[1] / "templates")


def port(origin: str, ranks: int | None, defines: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The workload's files, and notes for the user. `origin` is FILE or FILE:FUNCTION. Raises InputError."""
    named = re.fullmatch(r"(?s)(.+?):((?:\w+::)*\w+)", origin) if not Path(origin).expanduser().exists() else None
    path, function = Path(named[1] if named else origin).expanduser(), named[2].rpartition("::")[2] if named else None
    if ranks is not None and not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"--ranks is {ranks}. Give a count from 1 to {MAX_RANKS}.")
    macros = [re.fullmatch(r"([A-Za-z_]\w*)(?:=(.*))?", define.strip()) for define in defines]
    if not all(macros):
        raise InputError(f"-D {defines[macros.index(None)]!r} is not NAME or NAME=VALUE.")
    declared, notes = read_program(path, {macro[1]: macro[2] or "1" for macro in macros if macro})
    given = Given(ranks)
    while True:  # each change is asked for at most once
        try:
            files, (where, *more) = _lift(declared, function, given)
            break
        except RunAgain as again:
            given = replace(given, **again.changes)
        except (Exhausted, RecursionError):
            cure = "Put the step into a function in a file without main()"
            raise InputError(f"{path}: the program is too long or too deeply nested to follow. {cure}.") from None
    if given.ranks != ranks:
        notes.append(f"The workload is for {given.ranks} ranks. If the program allows others, --ranks picks the count.")
    return files, [where, *notes, *more]


def _lift(declared: Declarations, function: str | None, given: Given) -> tuple[dict[str, str], list[str]]:
    machine, selector, selection, context = _find(declared, function, given)
    try:
        return _workload(machine, selector, selection, is_kernel=context is not None)
    except Unliftable as error:
        problem, cure = str(error), error.cure
    path, here = declared.source.files[0], selection.call.routine if selection.call else None
    others = [name for name in selector.talkers() if not here or name != here.name][:12]
    part = selector.named(others[0]) if others and not (function or context) else None
    if part and selector.computes(part):
        with contextlib.suppress(Unliftable):
            files, (where, *notes) = _workload(machine, selector, part, is_kernel=False)
            partial = f"That is only a part of the step. {problem} Its parts: {', '.join(others)}."
            return files, [f"{where} {partial}", *notes]
    if given.ranks is None and any(_runs_over_ranks(loop.counter) for loop in selector.loops()):
        raise RunAgain(ranks=2)
    if others and not cure:
        cure = f"Name one of {', '.join(others)} as the step, as in --from {path}:{others[0]}"
    cure = cure or "Move its work into a function that takes device pointers, sizes, an ncclComm_t and a cudaStream_t"
    where = declared.source.place(selection.parts[0].syntax)
    raise InputError(f"{path}: the step at {where} cannot be lifted. {problem} {cure}.")


def _runs_over_ranks(counter: terms.Symbol | None) -> bool:
    return counter is not None and bool(terms.symbols_of(counter.count) & {terms.RANKS, WORLD_RANKS})


def _find(
    declared: Declarations, function: str | None, given: Given
) -> tuple[Interpreter, Selector, Selection, Struct | None]:
    path = declared.source.files[0]
    bodies = [routine for alike in declared.routines.values() for routine in alike if routine.body]
    talking = [routine for routine in bodies if not declared.reached(routine.name).isdisjoint(OPERATIONS)]
    if function and function not in (names := [routine.name for routine in talking]):
        raise InputError(
            f"{path}: no function {function!r} here leads to a host NCCL call. {suggestion(function, names)}"
        )
    if kernel := re.search(r"\bCUCO_KERNEL\s*\(\s*(?:\w*::)*(\w+)", declared.source.expanded):
        return _find_in_kernel(Interpreter(declared, given), kernel[1])

    def rank_as_root(routine: Routine) -> tuple[bool, ...]:
        is_here = declared.source.place(routine.syntax).startswith(f"{path.name}:")
        return routine.name == "main", is_here, bool(declared.reached(routine.name) & {"__global__", "cublasHandle_t"})

    called = {word for routine in talking for word in routine.words - {routine.name}}
    roots = [r for r in talking if r.name == "main" or (r.name == function if function else r.name not in called)]
    for root in sorted(roots, key=rank_as_root)[::-1]:
        if root.name == "main" and function and function not in declared.reached("main"):
            continue
        machine = Interpreter(declared, given)
        selector = Selector(machine, machine.run(root))
        if not machine.devices <= given.devices:
            raise RunAgain(devices=given.devices | machine.devices)
        if selection := selector.named(function) if function else selector.best():
            return machine, selector, selection, None
    for routine in (each for each in talking if each.name != "main" and each.words & OPERATIONS.keys()):
        raise InputError(
            f"{path}: nothing is seen to call {routine.name}(), at {declared.source.place(routine.syntax)}. "
            f"Name the step, as in --from {path}:{routine.name}."
        )
    raise InputError(f"{path}: no host NCCL call moves data here. Name the file that calls, say, ncclAllReduce.")


def _find_in_kernel(machine: Interpreter, name: str) -> tuple[Interpreter, Selector, Selection, Struct]:
    """A file that keeps the kernel contract is run as the judge would run it."""
    context, kernel = Struct(CType("Context"), -1), Struct(CType(name), -1)
    given = {
        "rank": terms.RANK,
        "ranks": machine.ranks,
        "sms": 4,
        "comm": Handle("comm"),
        "stream": Handle("stream", "ctx"),
    }
    context.fields |= {key: Cell(key, CType(), value) for key, value in given.items()}
    for member in (name, "prepare", "step"):
        for routine in machine.declared.routines.get(member, ()):
            if routine.owner == name and routine.body:
                selector = Selector(machine, machine.run(routine, context, this=kernel))
                if member == "step" and (selection := selector.named("step")):
                    return machine, selector, selection, context
    raise InputError(f"{machine.source.files[0]}: no host NCCL call moves data in {name}::step.")


def _workload(
    machine: Interpreter, selector: Selector, selection: Selection, *, is_kernel: bool
) -> tuple[dict[str, str], list[str]]:
    source, path = machine.source, machine.source.files[0]
    step = Trimmed(machine, selection, selector.repetitions(selection))
    pruner = Pruner(machine.declared)
    lambdas = (source.text[slice(*source.covering(each.syntax))] for each in step.lambdas)
    pruner.reach("\n".join([step_text(machine, step), *lambdas]), step.edits())
    entry = Entry(machine, step, pruner.fixed)
    # The user may answer otherwise, so nothing must be concluded from the branches that such a value takes.
    doubts = {slot.cell.name: slot.conflict for slot in entry.slots if slot.conflict and isinstance(slot.value, int)}
    if doubts and not machine.given.doubts:
        raise RunAgain(step=tuple(part.syntax for part in selection.parts), doubts=doubts)
    symbols = Symbols(machine, step, entry)

    names = _tensor_names(entry, symbols, is_kernel=is_kernel)
    for buffer in symbols.buffers():
        if machine.given.devices and buffer.size is None:
            raise Unliftable(f"It uses {buffer.name}, which is not seen to be this GPU's own.", SAME_FOR_ALL)
        if buffer.element.inner or (buffer not in names and not is_kernel):
            raise Unliftable(f"The step reaches {buffer.name} through a table of pointers, or a variable of its own.")
    sizes = Sizes(machine, symbols, names)
    footprints = Footprints(step.effects, symbols, sizes)
    describer = Tensors(machine, step, sizes)
    tensors = {
        b: describer.describe(name, b, footprints.usage[b], is_checked=is_kernel) for b, name in names.items() if name
    }
    inputs, outputs = ([t for t in tensors.values() if getattr(t, side)] for side in ("is_input", "is_output"))
    if not outputs:
        raise Unliftable("The step writes none of the buffers that it is given, so nothing could be checked.")
    if max(len(inputs), len(outputs)) > MAX_TENSORS:
        raise Unliftable(f"The step has more than {MAX_TENSORS} inputs or outputs.")

    if is_kernel:
        text, headers = includes.flattened(workloads.read_source(path), path.parent)
        for tensor in tensors.values() if re.search(r"[.>]\s*window\b", source.expanded) else ():
            del tensor.keys["ordinary"]
        files = {"baseline.cu": text, **headers}
    else:
        baseline = Baseline(machine, step, entry, symbols, tensors, has_race=footprints.race is not None)
        files = {"baseline.cu": _TEMPLATES.get_template("baseline.cu.j2").render(baseline.fields(pruner))}
        sources = (symbol for slot in baseline.unfilled for symbol in terms.origins(slot.value))
        if machine.given.ranks is None and any(map(_runs_over_ranks, sources)):
            raise RunAgain(ranks=2)
    manifest = _TEMPLATES.get_template("workload.yaml.j2").render(
        origin=path.name,
        sizes=sizes,
        dims=symbols.dims,
        inputs=inputs,
        outputs=outputs,
        scratch=[t for t in tensors.values() if t.is_scratch],
    )
    files = {"workload.yaml": manifest, **files}
    notes = [_where(machine, step), *_rest(machine, selector, selection), *symbols.notes]
    notes += _changes(machine, step, footprints, list(tensors.values()))
    if max((sizes.at(count, sizes.sim, sizes.ranks[0]) or 0 for count in sizes.counts.values()), default=0) > 1 << 16:
        notes.append("The simulator will be slow: sizes that the kernels have compiled in cannot shrink for `sim`.")
    if undecided := [] if is_kernel else pruner.undecided():
        notes.append(
            f"Taken as undefined: {', '.join(undecided)}. If your build defines one, run init again with -D NAME."
        )
    if unfilled := re.findall(r"/\* TODO: ([\w.]+)", files["baseline.cu"]):
        notes.append(f"`run` and `export` wait for each TODO of baseline.cu: {', '.join(dict.fromkeys(unfilled))}.")
    notes += ["Check what is marked TODO in workload.yaml."] * ("TODO" in manifest)
    return files, [*notes, "There is no reference.py, so the baseline's outputs count as right."]


def _tensor_names(entry: Entry, symbols: Symbols, *, is_kernel: bool) -> dict[Buffer, str]:
    """After the variable that holds it. Fields of one name take their objects' names too."""
    holders: dict[Buffer, Slot] = {}
    for slot in entry.slots:
        for pointer, _ in alternatives(symbols.settle(slot.value)[0]):
            if isinstance(pointer, Pointer) and isinstance(pointer.target, Buffer):
                holders.setdefault(pointer.target, slot)
    counts, names = Counter(slot.cell.name for slot in holders.values()), dict[Buffer, str]()
    for buffer, slot in holders.items():
        path = "_".join(re.findall(r"[^\W_]+", slot.form)) if counts[slot.cell.name] > 1 and "." in slot.form else ""
        name = buffer.name if is_kernel else (path or slot.cell.name or buffer.name).strip("_")[:56] or "data"
        names[buffer] = name if name not in names.values() else f"{name}_{len(names)}"
    return names


def _where(machine: Interpreter, step: Trimmed) -> str:
    source, call = machine.source, step.selection.call
    if call and call.routine:
        return f"The step is {call.routine.name}(), from {source.place(call.routine.syntax)}. FILE:NAME picks another."
    last = source.where(source.covering(step.parts[-1].syntax)[1] - 1).rpartition(":")[2]
    return (
        f"The step is lifted from {source.place(step.parts[0].syntax)} to {last}. FILE:NAME names a function instead."
    )


def _rest(machine: Interpreter, selector: Selector, selection: Selection) -> list[str]:
    """Set-up or MPI may have cut a function in two."""
    call = selection.parts[-1].parent
    if not (call and call.routine and call.routine.name != "main"):
        return []
    later = (part for part in call.children if part.born > selection.parts[-1].ended)
    places = [machine.source.place(part.syntax) for part in later if selector.computes(Selection((part,)))]
    return [f"That is only a part of {call.routine.name}(): its work from {at} on is left out." for at in places[:1]]


def _changes(machine: Interpreter, step: Trimmed, footprints: Footprints, tensors: list[Tensor]) -> list[str]:
    place, notes = machine.source.place, []
    if left_out := list(dict.fromkeys(f"{effect.name} ({place(effect.site)})" for effect in step.left_out)):
        notes.append(f"Left to the caller, as the host's own business: {', '.join(left_out[:8])}.")
    if footprints.race:
        writer, reader = (f"{effect.name} ({place(effect.site)})" for effect in footprints.race)
        notes.append(f"Nothing makes {reader} wait for {writer}, on another stream. The baseline runs both on one.")
    if scratch := [tensor.name for tensor in tensors if tensor.is_scratch]:
        notes.append(f"Private scratch, which is not checked and which a winner need not fill: {', '.join(scratch)}.")
    return notes
