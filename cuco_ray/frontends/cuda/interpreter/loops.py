"""Loops: unrolled, run once for any turn, or cut to the turn of one GPU."""

import re
from collections.abc import Callable
from typing import Any

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number
from cuco_ray.frontends.cuda.interpreter.places import MAX_LISTED
from cuco_ray.frontends.cuda.interpreter.state import MAX_SPENT, WORLD_RANK, narrowed
from cuco_ray.frontends.cuda.interpreter.statements import Jumps, Statements, bound_names
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Buffer,
    Callee,
    Cell,
    CType,
    Pointer,
    Scope,
    Value,
    choose,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.model.source import code_only

_FROM_ZERO = re.compile(r"\b(\w+)\s*=\s*0\s*;\s*\1\s*(<|!=)[^;]*;\s*(\+\+\s*\1|\1\s*\+\+)\s*\)")
_STARTS_THREAD = re.compile(r"thread|async|emplace_back")


class Loops(Statements):
    def _loop(self, syntax: Syntax, scope: Scope) -> Jumps:
        """Unrolled while its condition is decided. What is left of it runs once, for any turn."""
        self.execute(syntax.get("initializer"), scope)
        is_written = not self.launch and not self.source.is_from_macro(syntax)
        if is_written and self.given.devices and self.device_count is None and self._over_devices(syntax, scope):
            return {}
        test, strides, begin = self._parts(syntax, scope)
        self.visit.is_loop |= is_written

        def turn() -> Jumps:
            begin()
            taken = self.execute(syntax.get("body"), scope)
            return {kind: condition for kind, condition in taken.items() if kind != "continue"}

        jumps: Jumps = {}
        with self.under():
            for count in range(MAX_LISTED + 1):
                holds = 1 if syntax.kind == "do_statement" and not count else self.decided(test())
                if holds == 0:
                    break
                is_short = count < MAX_LISTED and self.spent < MAX_SPENT / 3 and not self._is_long(syntax, scope)
                if isinstance(holds, Term) or not (is_short or (syntax.kind == "do_statement" and not count)):
                    counter = Symbol("counter", why=f"it changes in the loop at {self.source.place(syntax)}")
                    self.visit.counter = counter if is_written else self.visit.counter
                    self._go_on(jumps, self._any_turn(counter, test, turn, strides))
                    break
                if not self._go_on(jumps, turn()):
                    break
                if update := syntax.get("update"):
                    self.value(update, scope)
                for cell, _ in strides() if syntax.kind == "for_range_loop" else ():
                    self.store(cell, self.combine("+", self.load(cell), 1))
        return {"return": jumps["return"]} if "return" in jumps else {}

    def _over_devices(self, loop: Syntax, scope: Scope) -> bool:
        """If it is a loop over the GPUs of the process, runs it as each rank would: for its own GPU alone."""
        test, body, declarator = loop.get("condition"), loop.get("body"), loop.get("declarator")
        if declarator and isinstance(over := first(self.value(loop.get("right"), scope)), Array):
            count = as_number(self.load(over.length))
            if repr(count) not in self.given.devices or over.element.is_number:
                return False
            self._take_element(declarator, self.combine("+", over, WORLD_RANK), scope)
        elif test and body and (counted := _FROM_ZERO.search(loop.code[loop.start : body.start])):
            count = self.number(test.get("right"), scope)
            if repr(count) not in self.given.devices or not self._picks_device(body, counted[1], scope):
                return False
            self.write(self.place(test.get("left"), scope), WORLD_RANK, naming=False)
        else:
            return False
        self.visit.is_over_devices, self.device_count, mark = True, count, self._mark()
        self.execute(body, scope)
        touches = self.touches[mark[0] :]
        read_first = {touch.cell: not touch.is_store for touch in reversed(touches)}
        outer = [*self.globals.values(), *(scope.this.fields.values() if scope.this else ())]
        changed = dict.fromkeys(touch.cell for touch in touches if touch.is_store and read_first[touch.cell])
        if carried := [cell for cell in changed if scope.find(cell.name) is cell or cell in outer]:
            self._undo(mark)
            for cell in carried:
                self.effect("across", cell.name, loop)
                self.forget(Pointer(cell, cell.type), f"it changes in the loop at {self.source.place(loop)}")
            self.execute(body, scope)
        self.device_count = None
        return True

    def _picks_device(self, body: Syntax, index: str, scope: Scope) -> bool:
        """Whether the index chooses a GPU or something of one. A loop that only fills in numbers is no such loop."""
        for part in body.descendants():
            callee, array = part.get("function"), part.get("argument") if part.get("indices") else None
            if callee and re.search(rf"\b{index}\b", part.whole):
                starts = _STARTS_THREAD.search(callee.text) and self.leads_to_device(part, scope)
                if starts or self.declared.uses_device(callee.name):
                    return True
            if array and part.text.replace(" ", "").endswith(f"[{index}]"):
                held = scope.find(array.name)
                if not (isinstance(held, Cell) and held.type.element.is_number):
                    return True
        return False

    def leads_to_device(self, syntax: Syntax, scope: Scope) -> bool:
        """Whether it, or a lambda that it names, names a function that uses a GPU."""
        words = re.findall(r"\w+", code_only(syntax.whole))
        held = (cell.value for cell in map(scope.find, words) if isinstance(cell, Cell))
        words += [word for each in held if isinstance(each, Callee) for word in re.findall(r"\w+", each.syntax.whole)]
        return any(map(self.declared.uses_device, words))

    def _is_long(self, loop: Syntax, scope: Scope) -> bool:
        condition = loop.get("condition")
        if condition and condition.children and condition.kind in ("condition_clause", "parenthesized_expression"):
            condition = condition.children[-1]
        bound = condition.get("right") if condition else None
        if bound is None or bound.kind != "number_literal":
            return loop.kind != "for_range_loop" and (condition is None or condition.text in ("true", "1"))
        return (terms.estimate(self.number(bound, scope)) or 0) > MAX_LISTED

    def _parts(
        self, loop: Syntax, scope: Scope
    ) -> tuple[Callable[[], Number], Callable[[], list[tuple[Cell, Value]]], Callable[[], object]]:
        """Its test, the variables that move by a fixed amount with that amount, and what begins each turn."""
        if loop.kind == "for_range_loop" and (declarator := loop.get("declarator")):
            index, over = self.cell("", CType("long"), 0), first(self.value(loop.get("right"), scope))
            length = as_number(self.load(over.length)) if isinstance(over, Array) else terms.unknown()

            def begin() -> None:
                self._take_element(declarator, self.combine("+", over, self.load(index)), scope)

            return lambda: terms.apply("<", as_number(self.load(index)), length), lambda: [(index, 1)], begin

        def strides() -> list[tuple[Cell, Value]]:
            update = loop.get("update")
            found: list[tuple[Cell, Value]] = []
            for part in update.descendants() if update else ():
                operator, target = part.get("operator"), part.get("left") or part.get("argument")
                if target and operator and part.kind in ("update_expression", "assignment_expression"):
                    cell, amount = self.referred(self.place(target, scope)), part.get("right")
                    by = self.number(amount, scope) if amount else 1
                    by = terms.apply(operator.kind[0], 0, by) if operator.kind[0] in "+-" else terms.unknown(by)
                    found += [(cell, by)] if cell else []
            return found

        return lambda: terms.truth(self._condition(loop.get("condition"), scope)), strides, lambda: None

    def _take_element(self, declarator: Syntax, address: Value, scope: Scope) -> None:
        place = self.pointee(address)
        if names := bound_names(declarator):
            return self._unpack(names, place, scope, is_reference=declarator.kind == "reference_declarator")
        cell = self.referred(place) if declarator.kind == "reference_declarator" else None
        value = None if cell else self.read(place)
        value = value if declarator.kind == "reference_declarator" else self.convert(value, CType())
        scope.names[declarator.name] = cell or self.cell(declarator.name, CType(), value)

    def _any_turn(
        self,
        counter: Symbol,
        test: Callable[[], Number],
        turn: Callable[[], Jumps],
        strides: Callable[[], list[tuple[Cell, Value]]],
    ) -> Jumps:
        """Each variable that a turn changes becomes an unknown. The turn runs again until it changes no other."""
        self.clock += 1
        began, moving = self.clock, strides()
        for cell, amount in moving:
            self.store(cell, self.combine("+", self.load(cell), self.combine("*", counter, amount)))
        changed: dict[Cell, Value] = {}
        is_within_one, self.is_rehearsal = self.is_rehearsal, True
        while True:
            mark = self._mark()
            holds = test()
            with self.under(holds):
                jumps = turn()
            stored = (touch.cell for touch in self.touches[mark[0] :] if touch.is_store and touch.cell.born < began)
            after = {cell: cell.value for cell in stored}
            if after.keys() <= changed.keys() and self.is_rehearsal == is_within_one:
                break
            self.is_rehearsal = is_within_one
            self._undo(mark)
            for cell in after.keys() - changed.keys():
                changed[cell] = self._unsettled(cell, after[cell], counter, holds)
        counter.count, bound = _count(counter, holds)
        for cell, value in changed.items():
            if isinstance(value, Symbol):
                last = narrowed(cell.value, self.guards)
                is_flag = isinstance(last, Term) and last.op == "select" and value in terms.symbols_of(last.args[0])
                likely = terms.estimate(last.args[1] if isinstance(last, Term) and is_flag else last)
                value.value = value.value if likely is None else likely
                self.store(
                    cell, Symbol("unknown", value.name, value.value, real=value.real, sources=[value], why=value.why)
                )
                if self.launch and value.real:
                    self.launch.sums[cell] = terms.apply("*", self.launch.sums.get(cell, 1), bound)
        for cell, _ in moving:
            self._unsettled(cell, cell.value, counter, holds)
        return {"return": terms.truth(terms.unknown(jumps["return"]))} if "return" in jumps else {}

    def _unsettled(self, cell: Cell, after: Value, counter: Symbol, holds: Number) -> Value:
        before, later = narrowed(cell.value, self.guards), first(after)
        value = before
        if isinstance(old := first(before), Pointer) and isinstance(later, Pointer):
            if old.target is not later.target and isinstance(old.target, Cell):
                for each in (old, later):
                    self.forget(each, counter.why, lasting=True)
            elif old.target is later.target:
                value = Pointer(old.target, old.element, terms.unknown(counter))
            elif isinstance(old.target, Buffer) and isinstance(later.target, Buffer):
                old.target.swapped = later.target.swapped = True
                value = choose(terms.apply("==", terms.apply("%", counter, 2), 0), before, later)
        elif isinstance(later, Number) and isinstance(old, Number | None) and cell.type.form != "pointer":
            name, is_real = cell.name if self.is_naming else "", cell.type.is_real or terms.is_real(later)
            value = Symbol(
                "unknown", name, terms.estimate(old), real=is_real, sources=[holds, counter], why=counter.why
            )
        else:
            self.forget(before, counter.why)
        self.store(cell, value)
        return value

    def _records(self) -> list[list[Any]]:
        return [
            self.touches,
            self.effects,
            self.exits,
            self.visit.children,
            self.launch.accesses if self.launch else [],
        ]

    def _mark(self) -> list[int]:
        return [len(record) for record in self._records()]

    def _undo(self, mark: list[int]) -> None:
        for touch in reversed(self.touches[mark[0] :]):
            if touch.is_store:
                touch.cell.value = touch.old
        for record, length in zip(self._records(), mark, strict=True):
            del record[length:]


def _count(counter: Symbol, holds: Number) -> tuple[Number | None, Number]:
    """At least as many turns as a loop makes, and the length of what it runs over."""
    for test in terms.conjuncts(holds):
        if isinstance(test, Term) and test.op in terms.COMPARISONS:
            for moving, bound in (test.args, test.args[::-1]):
                if counter in terms.symbols_of(moving) - terms.symbols_of(bound):
                    start, second = (terms.substitute(moving, {counter: turn}) for turn in (0, 1))
                    turns = terms.apply("/", terms.apply("-", bound, start), terms.apply("-", second, start))
                    length = bound.args[0] if isinstance(bound, Term) and bound.op == "/" else bound  # not in tiles
                    return terms.apply("+", turns, int(test.op != "!=")), length
    return None, 1
