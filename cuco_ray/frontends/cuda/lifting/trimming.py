"""Fitting the selected code to the kernel contract: what of it stays, and what is reworded.

Clocks, the host's waits and its copies from and to the caller's memory go, since a winner could drop them unseen and
be praised for it. Work on the default stream moves to the step's.
"""

import re
from bisect import bisect_right
from collections import defaultdict

from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import WORK, Effect, Touch, Visit
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Buffer,
    Callee,
    Cell,
    Handle,
    Pointer,
    Value,
    alternatives,
    first,
)
from cuco_ray.frontends.cuda.lifting.selection import Selection, is_clock, within
from cuco_ray.frontends.cuda.operations import OPERATIONS
from cuco_ray.frontends.cuda.preprocessor import Span
from cuco_ray.frontends.cuda.syntax import Syntax

Edit = tuple[int, int, str]  # of Source.text

# What the reworded code names. templates/baseline.cu.j2 defines them.
STREAM, WAIT, DEVICE = "step_stream", "wait_for_step", "step_rank"
SAME_FOR_ALL = (
    "Do the step's work in loops `for (int i = 0; i < gpus; ++i)`, over the count that NCCL was given, "
    "in which each turn uses only the elements [i] and reaches other GPUs through NCCL"
)

_NEEDED = (*WORK, "group", "record", "wait", "from_host")
_ONE_THREAD = re.compile(r"#\s*pragma\s+omp\s+(master|masked|single|section)\b.*\s*\Z")
_REFUSED = {
    "set_up": ("allocates, frees or creates", ""),
    "outside": ("is neither CUDA nor NCCL", ""),
    "symbol": ("sets a device variable", "Pass the value to the kernels as an argument"),
    "managed": ("is used by the host", "Use cudaMemcpy or cudaMemset there"),
}


class Unliftable(InputError):
    """The selected code cannot be a step. Another part of the program may."""

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(problem)
        self.cure = cure


class Trimmed:
    def __init__(self, machine: Interpreter, selection: Selection, repetitions: list[tuple[Visit, ...]]) -> None:
        self._machine, self.selection, self.repetitions = machine, selection, repetitions
        self.born, self.guards = selection.parts[0].born, selection.parts[0].guards
        self._hoisted: set[Cell] = set()
        self._dropped = {effect for part in selection.parts for effect in self._effects(part) if self._is_idle(effect)}
        self.parts = list(selection.parts) if selection.call else self._sliced()
        self._starts = [part.born for part in self.parts]
        everything = [effect for part in self.parts for effect in self._effects(part)]
        for effect in everything:
            if effect.kind in _REFUSED:
                what, cure = _REFUSED[effect.kind]
                problem = f"{machine.source.place(effect.site)}: {effect.name} {what}, amid the step's work."
                raise Unliftable(problem, cure)
        self._device_loops = [visit for part in self.parts for visit in within(part) if visit.is_over_devices]
        self._refuse_other_devices(everything)
        self._dropped.update(effect for effect in everything if effect.kind == "across")
        self._drop_waits(everything)
        self.effects = [effect for effect in everything if effect not in self._dropped]
        self.left_out = [effect for effect in everything if effect in self._dropped and effect.kind != "across"]
        self._removed = {effect.visit for effect in self.left_out if self._is_all_dropped(effect.visit)}

        gone = {index for visit in self._removed for index in visit.touches}
        self.touches: list[Touch] = [machine.touches[i] for part in self.parts for i in part.touches if i not in gone]
        held = (touch.old for touch in self.touches if isinstance(touch.old, Callee) and not self.is_own(touch.cell))
        self.lambdas = [each for each in dict.fromkeys(held) if each.syntax.kind == "lambda_expression"]
        followed = len(machine.touches)
        for effect in self.effects:
            machine.follow(effect)
        self.touches += machine.touches[followed:]
        self.streams = list(dict.fromkeys(handle for effect in self.effects for handle in handles(effect, "stream")))

    def is_own(self, cell: Cell) -> bool:
        """Whether the code that stays declares it."""
        index = bisect_right(self._starts, cell.born) - 1
        return index >= 0 and (cell.born <= self.parts[index].ended or cell.born > self._machine.visit.ended)

    def _effects(self, visit: Visit) -> list[Effect]:
        return self._machine.effects[visit.effects.start : visit.effects.stop]

    def _touches(self, visit: Visit) -> list[Touch]:
        return self._machine.touches[visit.touches.start : visit.touches.stop]

    def _refuse_other_devices(self, effects: list[Effect]) -> None:
        in_turn = {effect for loop in self._device_loops for effect in self._effects(loop)}
        idle = {effect.visit for effect in self._dropped}  # such as a look at the first GPU's clock
        source = self._machine.source
        for visit in (visit for part in self.parts for visit in within(part)):
            start = source.covering(visit.syntax)[0]
            is_alone = _ONE_THREAD.search(source.text, max(start - 200, 0), start)
            if is_alone and any(effect.kind in WORK for effect in self._effects(visit)):
                raise Unliftable(f"{source.place(visit.syntax)} runs on one GPU only.", SAME_FOR_ALL)
        for effect in effects:
            if effect.kind == "across" and effect.visit not in idle:
                raise Unliftable(f"{source.place(effect.site)}: one GPU uses another's {effect.name}.", SAME_FOR_ALL)
            if effect.kind in WORK and in_turn and effect not in in_turn:
                raise Unliftable(f"{source.place(effect.site)}: {effect.name} runs on one GPU only.", SAME_FOR_ALL)

    def _is_idle(self, effect: Effect) -> bool:
        if effect.kind not in ("to_host", "from_host"):
            return effect.kind in ("barrier", "device") or is_clock(effect)
        cells = _host_cells(effect.arguments["to" if effect.kind == "to_host" else "source"])
        if any(cell.born >= self.born for cell in cells):
            return False
        end = self.selection.parts[-1].touches.stop
        if effect.kind == "from_host":
            earlier = self._machine.touches[self.selection.parts[0].touches.start : effect.time]
            return not any(touch.is_store and touch.cell in cells for touch in earlier)
        later = self._machine.touches[effect.visit.touches.stop : end]
        return not any(not touch.is_store and touch.cell in cells for touch in later)

    def _sliced(self) -> list[Visit]:
        """The statements that enqueue work, and those that they depend on. Set-up between them is done beforehand."""
        kept: list[Visit] = []
        needed: set[Cell] = set()
        for part in reversed(self.selection.parts):
            effects = [effect for effect in self._effects(part) if effect not in self._dropped]
            stored = {touch.cell for touch in self._touches(part) if touch.is_store}
            declared = {
                cell
                for cell in part.scope.names.values()
                if isinstance(cell, Cell) and part.born <= cell.born <= part.ended
            }
            works = any(_changes_device(effect, has_stores=bool(stored)) for effect in effects)
            if not works and (any(effect.kind == "set_up" for effect in effects) or declared & self._hoisted):
                self._hoisted |= stored | declared
            elif (
                works
                or (stored | declared) & needed
                or part.syntax.kind.startswith(("type_def", "alias"))
                or any(e.kind == "sync" for e in effects)
            ):
                kept.append(part)
                needed |= {touch.cell for touch in self._touches(part)}
        return kept[::-1]

    def _drop_waits(self, effects: list[Effect]) -> None:
        """With one stream, and nothing for the host to read, the host's waits order nothing."""
        kept = [effect for effect in effects if effect not in self._dropped]
        streams = {_identity(handle) for effect in kept if effect.kind in WORK for handle in handles(effect, "stream")}
        last = max(index for index, effect in enumerate(kept) if effect.kind in WORK)
        if not any(effect.kind in ("to_host", "from_host") for effect in kept):
            waits = [(index, effect) for index, effect in enumerate(kept) if effect.kind == "sync"]
            needed = {effect.site for index, effect in waits if len(streams) > 1 and index < last}
            self._dropped |= {effect for _, effect in waits if effect.site not in needed}
        stay = {effect.site for effect in effects if effect not in self._dropped}
        self._dropped -= {effect for effect in effects if effect.site in stay}

    def _is_all_dropped(self, visit: Visit) -> bool:
        """Whether a whole statement can go."""
        inner = visit.syntax.children[:1]
        is_call = visit.syntax.kind == "expression_statement" and inner[0].kind in (
            "call_expression",
            "parenthesized_expression",
            "cast_expression",
        )
        is_plain = is_call or (self._machine.source.is_from_macro(visit.syntax) and visit.syntax.kind != "declaration")
        return is_plain and not visit.routine and all(effect in self._dropped for effect in self._effects(visit))

    def edits(self) -> set[Edit]:
        source = self._machine.source
        edits = {self._removal(visit) for visit in self._removed}
        for effect in self.left_out:
            if effect.visit not in self._removed:
                callee = effect.site.get("function")
                if effect.name == "now" and callee:
                    end = source.written(callee)[1]
                    edits.add((end - len("now"), end, "time_point"))
                else:
                    edits.add((*source.written(effect.site), "cudaSuccess" if effect.name.startswith("cuda") else "0"))
        edits.update(self._one_turn(visit.syntax) for visit in self._device_loops)
        by_site = defaultdict(list)
        for effect in self.effects:
            by_site[effect.site].append(effect)
        for effects in by_site.values():
            edits.update(self._rewording(effects[0], all(map(self._is_on_default_stream, effects))))
        return edits

    def _one_turn(self, loop: Syntax) -> Edit:
        source, test = self._machine.source, loop.get("condition")
        start = source.covering(loop)[0]
        end = source.text.rindex(")", start, source.covering(loop.children[-1])[0]) + 1
        if test:
            return start, end, f"for (const int {test.children[0].text} : {{{DEVICE}}})"
        return start, end, re.sub(r"(?s)for(.*?[^:]):(?!:)(.*)\)", rf"if\1=\2[{DEVICE}]; true)", source.text[start:end])

    def _removal(self, visit: Visit) -> Edit:
        text, (start, end) = self._machine.source.text, self._machine.source.covering(visit.syntax)
        parent = visit.syntax.parent
        if not parent or parent.kind != "compound_statement":
            return start, re.compile(r"(\s*;)?").match(text, end).end(), "{}"  # type: ignore[union-attr]
        return (*whole_lines(text, (start, end)), "")

    def _is_on_default_stream(self, effect: Effect) -> bool:
        """A variable from outside the step is given the step's stream instead."""
        streams = handles(effect, "stream")
        return bool(streams) and all(
            stream.is_default and (stream.born >= self.born or not stream.name) for stream in streams
        )

    def _rewording(self, effect: Effect, is_on_default: bool) -> list[Edit]:
        written, callee = self._machine.source.written, effect.site.get("function")
        listed = effect.site.child("kernel_call_syntax") or effect.site.get("arguments")
        if not callee or not listed:
            return []
        if effect.name == "cudaDeviceSynchronize":
            return [(*written(callee), WAIT)]
        if not is_on_default or effect.kind == "library":
            return []
        arguments, edits = listed.children, []
        if re.fullmatch(r"cudaMem(cpy|set)(2D)?", effect.name):
            edits.append((*written(callee), f"{effect.name}Async"))
            if effect.kind in ("to_host", "from_host"):
                start, end = written(effect.site)
                edits += [(start, start, "("), (end, end, f", cudaStreamSynchronize({STREAM}))")]
        position = _stream_position(effect, listed)
        if position < len(arguments):
            return [*edits, (*written(arguments[position]), STREAM)]
        end = written(listed)[1] - (3 if listed.kind == "kernel_call_syntax" else 1)
        return [*edits, (end, end, ", 0" * (position - len(arguments)) + f", {STREAM}")]


def _changes_device(effect: Effect, *, has_stores: bool) -> bool:
    if effect.kind == "outside":  # MPI may be given device memory
        return any(access.writes for access in effect.accesses)
    return effect.kind in (*_NEEDED, "symbol") or (effect.kind == "managed" and has_stores)


def _stream_position(effect: Effect, listed: Syntax) -> int:
    if effect.kind == "nccl":
        return OPERATIONS[effect.name].parameters.index("stream")
    if effect.kind == "launch":
        return 3 if listed.kind == "kernel_call_syntax" else 5
    if "Memcpy" in effect.name:
        return 7 if "2D" in effect.name else 4
    return {"fill": 3, "record": 1}.get(effect.kind, 0)


def handles(effect: Effect, argument: str) -> list[Handle]:
    return [each for each, _ in alternatives(effect.arguments.get(argument)) if isinstance(each, Handle)]


def whole_lines(text: str, span: Span) -> Span:
    """A statement with its semicolon, and with its lines and last comment if it has them to itself."""
    line = text.rfind("\n", 0, span[0]) + 1
    rest = re.compile(r"([ \t]*;)*([ \t]*(//[^\n]*)?\n)?").match(text, span[1])
    assert rest
    if rest[2] and not text[line : span[0]].strip():
        return line, rest.end()
    return span[0], max(span[1], rest.end(1))


def _identity(stream: Handle) -> Handle | None:
    return None if stream.is_default else stream


def _host_cells(pointer: Value) -> set[Cell]:
    target = each.target if isinstance(each := first(pointer), Pointer) else None
    target = target.on_host if isinstance(target, Buffer) else target
    return {*target.cells.values(), target.rest} if isinstance(target, Array) else {target} if target else set()
