"""Which part of a program's run is its step.

A driver is a function that sets things up or measures. The step is what a driver repeats or times: one function if
that holds all its device work, and else a run of the driver's own statements.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.interpreter import Interpreter
from cuco_ray.frontends.cuda.interpreter.state import WORK, WORLD_RANKS, Effect, Visit
from cuco_ray.frontends.cuda.interpreter.values import Handle, Pointer, alternatives, first

_COMPUTE = ("launch", "library")
_SET_UP = ("set_up", "outside", "symbol")


@dataclass(frozen=True)
class Selection:
    parts: tuple[Visit, ...]  # statements in a row, or one call
    is_repeated: bool = False
    is_timed: bool = False
    is_warm_up: bool = False

    @property
    def call(self) -> Visit | None:
        return self.parts[0] if self.parts[0].routine else None


def is_clock(effect: Effect) -> bool:
    event = first(effect.arguments.get("event"))
    return effect.kind == "clock" or (isinstance(event, Handle) and event.is_timed and not event.is_awaited)


def within(visit: Visit) -> Iterator[Visit]:
    pending = [visit]
    while pending:
        yield (visit := pending.pop())
        pending += reversed(visit.children)


class Selector:
    def __init__(self, machine: Interpreter, root: Visit) -> None:
        self._machine, self._root = machine, root

    def best(self) -> Selection | None:
        found = list(self._in_function(self._root, Selection(())))
        return max(reversed(found), key=self._merit, default=None)

    def named(self, name: str) -> Selection | None:
        calls = [visit for visit in within(self._root) if visit.routine and visit.routine.name == name]
        talking = [Selection((call,), self._is_in_loop(call)) for call in calls if self._effects(call, "nccl")]
        return max(reversed(talking), key=self._merit, default=None)

    def talkers(self) -> list[str]:
        """The functions that call NCCL and might serve as a step. Those that compute come first, the latest first."""
        calls = [visit for visit in within(self._root) if visit.routine and self._effects(visit, "nccl")][::-1]
        fit = [call for call in calls if not self._effects(call, *_SET_UP)]
        fit.sort(key=lambda call: not self.computes(Selection((call,))))
        return list(dict.fromkeys(call.routine.name for call in fit if call.routine and call.routine.name != "main"))

    def computes(self, selection: Selection) -> bool:
        return any(self._effects(part, *_COMPUTE) for part in selection.parts)

    def loops(self) -> list[Visit]:
        return [visit for visit in within(self._root) if visit.is_loop]

    def repetitions(self, selection: Selection) -> list[tuple[Visit, ...]]:
        """Every other time that the same function or statements ran."""
        head, count = selection.parts[0], len(selection.parts)
        alike = [visit for visit in within(self._root) if visit.syntax == head.syntax and visit is not head]
        if selection.call:
            return [(visit,) for visit in alike if visit.routine]
        siblings = ((visit.parent.children, visit) for visit in alike if visit.parent)
        return [tuple(row[row.index(visit) :][:count]) for row, visit in siblings]

    def _merit(self, selection: Selection) -> tuple[bool, ...]:
        computes = self.computes(selection)
        main = selection.is_repeated or selection.is_timed
        return not selection.is_warm_up, computes and main, computes, selection.is_timed, main, bool(selection.call)

    def _effects(self, visit: Visit, *kinds: str) -> list[Effect]:
        effects = self._machine.effects[visit.effects.start : visit.effects.stop]
        return [effect for effect in effects if effect.kind in kinds or ("clock" in kinds and is_clock(effect))]

    def _is_in_loop(self, visit: Visit) -> bool:
        return visit.is_loop or (visit.parent is not None and self._is_in_loop(visit.parent))

    def _in_function(self, call: Visit, where: Selection) -> Iterator[Selection]:
        if self._is_driver(call):
            yield from self._in_block(call.children, where)
        elif self._effects(call, "nccl"):
            yield replace(where, parts=(call,))

    def _is_driver(self, call: Visit) -> bool:
        if (call.routine and call.routine.name == "main") or self._effects(call, *_SET_UP):
            return True
        inner = self._only_call(call.children)
        if inner and self._is_driver(inner):
            return True
        loops = [part for part in call.children if self._repeats(part)]
        steps = (self._only_call(loop.children[-1:]) for loop in loops)
        measures = any(self._effects(part, "clock") for part in call.children if part not in loops)
        warms = any(self._is_warm_up(part) and self._effects(part, "nccl") for part in call.children)
        alone = sum(bool(self._effects(part, *WORK)) for part in call.children) <= len(loops) + 1
        return warms or (bool(loops) and measures) or (alone and any(s and self._effects(s, *_COMPUTE) for s in steps))

    def _in_block(self, parts: list[Visit], where: Selection) -> Iterator[Selection]:
        """The statements of a driver. Set-up and the first and last look at the clock divide them into runs."""
        clocks = [index for index, part in enumerate(parts) if self._effects(part, "clock")]
        run: list[Visit] = []
        here = where
        for index, part in enumerate(parts):
            is_timed = where.is_timed or bool(clocks and clocks[0] < index < clocks[-1])
            is_warm_up = self._is_warm_up(part) and bool(self._effects(part, *WORK))
            inside = self._inside(part, replace(where, is_timed=is_timed, is_warm_up=where.is_warm_up or is_warm_up))
            moves = () if is_timed else ("from_host", "to_host")
            if (
                inside is None
                and not is_warm_up
                and index not in clocks[:1] + clocks[-1:]
                and not self._effects(part, *_SET_UP, *moves)
            ):
                run.append(part)
                here = replace(where, is_timed=is_timed)
                continue
            yield from self._in_run(run, here)
            yield from inside if inside is not None else self._in_run([part], replace(where, is_warm_up=is_warm_up))
            run = []
        yield from self._in_run(run, here)

    def _inside(self, part: Visit, where: Selection) -> list[Selection] | None:
        """None for a statement that is plain work."""
        if not self._effects(part, "nccl"):
            return None
        if part.is_loop and (self._repeats(part) or self._is_batched(part)):
            turn = next(turn for turn in reversed(part.children) if self._effects(turn, "nccl"))
            return list(self._in_turn(turn, replace(where, is_repeated=True)))
        if call := self._only_call([part]):
            return list(self._in_function(call, where)) if self._is_driver(call) else None
        drives = self._effects(part, *_SET_UP, "clock") or any(map(self._repeats, self._statements(part)))
        return list(self._in_block(part.children, where)) if drives and part.children else None

    def _statements(self, visit: Visit) -> Iterator[Visit]:
        for child in visit.children:
            yield from () if child.routine else (child, *self._statements(child))

    def _in_turn(self, turn: Visit, where: Selection) -> Iterator[Selection]:
        parts = turn.children if turn.syntax.kind == "compound_statement" and not self._is_macro(turn) else [turn]
        talking = [part for part in parts if self._effects(part, "nccl")]
        working = [part for part in parts if self._effects(part, *_COMPUTE, "nccl")]
        if len(working) == 1 and (inside := self._inside(working[0], where)) is not None:
            yield from inside
        elif any(map(self._repeats, talking)) and any(self._effects(p, "set_up", "clock") for p in parts):
            yield from self._in_block(parts, replace(where, is_repeated=False))
        else:
            yield from self._in_run(parts, where, is_whole=True)

    def _in_run(self, parts: list[Visit], where: Selection, *, is_whole: bool = False) -> Iterator[Selection]:
        working = [part for part in parts if self._effects(part, *WORK, "group")]
        if not (is_whole or where.is_timed):
            while working and not self._effects(working[0], "nccl", "group") and not self._reads(working[0]):
                del working[0]  # it makes the inputs
            calls = [call for part in working if (call := self._only_call([part])) and self._effects(call, "nccl")]
            bare = all(self._only_call([part]) in calls or not self._effects(part, *_COMPUTE) for part in working)
            if bare and len({call.routine for call in calls}) == 1:  # the others are there to warm up
                yield replace(where, parts=(calls[-1],))
                return
        if any(self._effects(part, "nccl") for part in working):
            call = self._only_call(working)
            ordering = [
                part
                for part in parts[: parts.index(working[0])]
                if self._effects(part, "wait", "record") and not self._effects(part, "clock")
            ]
            run = parts[parts.index([*ordering, *working][0]) : parts.index(working[-1]) + 1]
            yield replace(where, parts=(call,) if call and not self._effects(call, "set_up") else tuple(run))

    def _reads(self, part: Visit) -> bool:
        for effect in self._effects(part, "launch"):
            self._machine.follow(effect)
        return any(not access.writes for effect in self._effects(part, *WORK) for access in effect.accesses)

    def _only_call(self, parts: list[Visit]) -> Visit | None:
        """The call that holds all the device work of these statements, if no loop lies between."""
        working = [part for part in parts if self._effects(part, *WORK)]
        if len(working) != 1 or working[0].routine:
            return working[0] if len(working) == 1 else None
        call = None if working[0].is_loop else self._only_call(working[0].children)
        return call if call and len(self._effects(call, *WORK)) == len(self._effects(working[0], *WORK)) else None

    def _repeats(self, part: Visit) -> bool:
        """Whether it is a loop that does the same each turn, and not one over peers, chunks or layers."""
        calls = self._effects(part, "nccl") if part.is_loop else []
        groups = (
            [effect for effect in self._machine.effects[: part.effects.start] if effect.kind == "group"]
            if calls
            else []
        )
        if not calls or (groups and groups[-1].name == "ncclGroupStart"):
            return False
        if part.counter and {terms.RANKS, WORLD_RANKS} & terms.symbols_of(part.counter.count):
            return False
        turns = [self._effects(turn, "nccl") for turn in part.children]
        places: dict[int, set[object]] = defaultdict(set)
        buffers: dict[int, set[object]] = defaultdict(set)
        for key, call in ((key, call) for turn in turns for key, call in enumerate(turn)):
            given = [
                each for name in ("send", "recv", "count", "peer") for each, _ in alternatives(call.arguments.get(name))
            ]
            numbers = [each.offset if isinstance(each, Pointer) else each for each in given]
            if any(part.counter in terms.origins(number) for number in numbers):
                return False
            places[key].add(frozenset(map(terms.estimate, numbers)))
            buffers[key].update(access.buffer for access in call.accesses[:1])
        return all(len(each) == 1 for each in places.values()) and all(len(each) <= 2 for each in buffers.values())

    def _is_batched(self, loop: Visit) -> bool:
        """Whether each turn hands other data to one whole step."""
        call = self._only_call(loop.children[-1:])
        return bool(call and self._effects(call, *_COMPUTE) and self._effects(call, "nccl"))

    def _is_macro(self, visit: Visit) -> bool:
        return self._machine.source.is_from_macro(visit.syntax)

    def _is_warm_up(self, part: Visit) -> bool:
        """Whether the line that it begins on says so, or a comment just above."""
        text, (start, _) = self._machine.source.text, self._machine.source.covering(part.syntax)
        line = text.rfind("\n", 0, start) + 1
        above = text[text.rfind("\n", 0, max(line - 1, 0)) + 1 : line]
        said = text[line : text.find("\n", start)] + (above if re.match(r"\s*(//|/\*|\w*(RANGE|Range))", above) else "")
        return bool(re.search(r"(?i)warm", re.sub(r"(?i)(after|\+|>=?|==)\s*\w*warm", "", said)))
