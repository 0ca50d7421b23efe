"""Declarations, branches and loops."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number
from cuco_ray.frontends.cuda.interpreter.expressions import MAX_LISTED, Expressions
from cuco_ray.frontends.cuda.interpreter.state import MAX_SPENT, WORLD_RANK, Exhausted, narrowed
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol, Term
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Buffer,
    Cell,
    CType,
    Pointer,
    Scope,
    Struct,
    Value,
    choose,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax, parse_arguments

RESULT = "return"  # the name of a function's result in its scope

_FROM_ZERO = re.compile(r"\b(\w+)\s*=\s*0\s*;\s*\1\s*(<|!=)[^;]*;\s*(\+\+\s*\1|\1\s*\+\+)\s*\)")

Jumps = dict[str, Number]  # return, break or continue: the condition under which a statement ends so


class Statements(Expressions):
    def execute(self, syntax: Syntax | None, scope: Scope) -> Jumps:
        if syntax is None or syntax.text == ";":
            return {}
        if self.spent > self.allowed:
            raise Exhausted
        self.clock += 1
        within_macro = self.source.is_from_macro(syntax) and self.source.is_from_macro(self.visit.syntax)
        if self.launch or (
            within_macro and self.source.covering(syntax)[0] == self.source.covering(self.visit.syntax)[0]
        ):
            return self._execute(syntax, scope)
        with self.visiting(syntax, scope):
            return self._execute(syntax, scope)

    def _execute(self, syntax: Syntax, scope: Scope) -> Jumps:
        match syntax.kind:
            case "compound_statement" | "ERROR":
                return self.block(syntax.children, scope.inner())
            case "declaration":
                for declarator in syntax.all("declarator"):
                    self.declare(syntax, declarator, scope)
            case "type_definition" | "alias_declaration":
                alias = syntax.get("declarator")
                scope.names[(alias or syntax).name] = self.type_of(syntax, alias, scope)
            case "if_statement":
                return self._if(syntax, scope.inner())
            case "switch_statement":
                return self._switch(syntax, scope.inner())
            case "for_statement" | "while_statement" | "do_statement" | "for_range_loop":
                return self._loop(syntax, scope.inner())
            case "return_statement":
                if syntax.children and isinstance(result := scope.find(RESULT), Cell):
                    if result.type.form == "reference":
                        self.store(result, self._address(syntax.children[0], scope))
                    else:
                        self.write([(result, ())], self.value(syntax.children[0], scope), naming=False)
                return {"return": 1}
            case "break_statement" | "continue_statement":
                return {syntax.kind.removesuffix("_statement"): 1}
            case "throw_statement":
                self.exits.append(self.guards)
            case "else_clause" | "init_statement" | "labeled_statement" | "attributed_statement" if syntax.children:
                return self.execute(syntax.children[-1], scope)
            case "try_statement":
                return self.execute(syntax.get("body"), scope)
            case _:
                self.value(syntax.children[0] if syntax.kind == "expression_statement" else syntax, scope)
        return {}

    def block(self, statements: Iterable[Syntax], scope: Scope) -> Jumps:
        jumps: Jumps = {}
        with self.under():
            for statement in statements:
                if not self._go_on(jumps, self.execute(statement, scope)):
                    break
        return jumps

    def _go_on(self, jumps: Jumps, more: Jumps) -> bool:
        """Adds `more` to `jumps`, and assumes from here on that they were not taken."""
        not_yet = terms.apply("!", terms.fold("||", jumps.values(), 0)) if more else 1
        for kind, condition in more.items():
            reached = (
                condition
                if condition == 1 and len(jumps) == 1 and kind in jumps
                else terms.apply("&&", not_yet, condition)
            )
            jumps[kind] = terms.apply("||", jumps.get(kind, 0), reached)
            self.assume(terms.apply("!", condition))
        return 1 not in more.values()

    def declare(self, declaration: Syntax, declarator: Syntax, scope: Scope) -> Cell:
        name, c_type, given = declarator.name, self.type_of(declaration, declarator, scope), declarator.get("value")
        if c_type.form == "reference" and given:
            place = self.place(given, scope)
            scope.names[name] = cell = self.referred(place) or self.cell(name, c_type.element, self.read(place))
            return cell
        if self.is_struct(c_type) and not (c_type.const or self.launch) and _outlives_call(declaration):
            scope.names[name] = cell = self.singletons.setdefault(declaration, Cell(name, c_type))
            if cell.value is None:
                self.store(cell, self.initial(declarator, c_type, name, scope))
            return cell
        value = self.initial(declarator, c_type, name, scope)
        if not c_type.name and isinstance(pointer := first(value), Pointer | Struct):  # auto
            c_type = pointer.type if isinstance(pointer, Struct) else pointer.element.wrapped("pointer")
        elif not c_type.name and not c_type.inner and isinstance(value, Number):
            c_type = replace(c_type, name="float" if terms.is_real(value) else "long")
        if isinstance(value, Number | None) and c_type.is_number and _changes_between_calls(declaration, name):
            why = f"{name} is static, and changes from call to call ({self.source.place(declaration)})"
            value = Symbol("unknown", name, terms.estimate(value) or 0, real=c_type.is_real, why=why)
            self.statics.add(value)
        scope.names[name] = cell = self.cell(name, c_type)
        cell.value = self.named(value, cell)
        return cell

    def referred(self, place: list[tuple[Cell | Pointer, tuple[Number, ...]]]) -> Cell | None:
        """The one cell that a reference binds to. Device memory may then be used in any way."""
        for target, _ in place:
            if self.launch and isinstance(target, Pointer):
                self.escape(self.launch, target)
        return place[0][0] if len(place) == 1 and isinstance(place[0][0], Cell) else None

    def initial(self, declarator: Syntax | None, c_type: CType, name: str, scope: Scope) -> Value:
        given = declarator.get("value") if declarator else None
        if declarator and declarator.kind == "function_declarator":  # `dim3 grid(a, b)` parses as a prototype
            given = declarator.get("parameters")
        if given and given.kind in ("argument_list", "parameter_list"):
            listed = (
                given.children if given.kind == "argument_list" else parse_arguments(given.code, given.start, given.end)
            )
            return self.build(
                c_type, name, {str(i): self.value(each, scope) for i, each in enumerate(listed)}, braces=False
            )
        if given:
            return self.convert(self.value(given, scope), c_type, name)
        if self.is_struct(c_type):
            made = Struct(c_type, self.clock, self.guards, zeroed=self.clock < 0)
            self.construct(made, [])
            return made
        return self.fresh(self.cell(name, c_type), zeroed=True) if c_type.form == "vector" else None

    def _condition(self, clause: Syntax | None, scope: Scope) -> Number:
        if clause is None:
            return 1
        if clause.kind == "condition_clause":
            self.execute(clause.get("initializer"), scope)
            clause = clause.get("value")
        if clause and clause.kind == "declaration" and (declarator := clause.get("declarator")):
            cell = self.declare(clause, declarator, scope)
            return as_number(self.write([(cell, ())], self.value(clause.get("value"), scope)))
        return self.number(clause, scope)

    def _if(self, syntax: Syntax, scope: Scope) -> Jumps:
        condition = self.decided(self._condition(syntax.get("condition"), scope))
        sides: list[Jumps] = []
        for part, holds in (("consequence", condition), ("alternative", terms.apply("!", condition))):
            with self.under(holds):
                sides.append(self.execute(syntax.get(part), scope) if holds != 0 else {})
        return {kind: _either(condition, *(side.get(kind, 0) for side in sides)) for kind in sides[0] | sides[1]}

    def _switch(self, syntax: Syntax, scope: Scope) -> Jumps:
        subject, body = self._condition(syntax.get("condition"), scope), syntax.get("body")
        cases = [case for case in body.children if case.kind == "case_statement"] if body else []
        labels = {
            case: terms.apply("==", subject, self.number(value, scope))
            for case in cases
            if (value := case.get("value"))
        }
        default = terms.apply("!", terms.fold("||", labels.values(), 0))
        jumps: Jumps = {}
        falling: Number = 0
        for case in cases:
            if (entered := terms.apply("||", falling, labels.get(case, default))) != 0:
                with self.under(entered):
                    taken = self.block(case.children[case in labels :], scope)
                falling = terms.apply("&&", entered, terms.apply("!", terms.fold("||", taken.values(), 0)))
                for kind in taken.keys() - {"break"}:
                    jumps[kind] = terms.apply("||", jumps.get(kind, 0), terms.apply("&&", entered, taken[kind]))
        return jumps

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
            if re.search(rf"\b{index}\b", part.text) and callee and self.declared.uses_device(callee.name):
                return True
            if array and part.text.replace(" ", "").endswith(f"[{index}]"):
                held = scope.find(array.name)
                if not (isinstance(held, Cell) and held.type.element.is_number):
                    return True
        return False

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
        cell = self.referred(place) if declarator.kind == "reference_declarator" else None
        scope.names[declarator.name] = cell or self.cell(declarator.name, CType(), self.read(place))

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
            if old.target is later.target:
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


def _outlives_call(declaration: Syntax) -> bool:
    block = declaration.parent if re.match(r"(static|thread_local)\b(?! __shared__)", declaration.text) else None
    return block is not None and not (block.parent and block.parent.name == "main")


def _changes_between_calls(declaration: Syntax, name: str) -> bool:
    if not (_outlives_call(declaration) and (block := declaration.parent)):
        return False
    changed = rf"\b{name}\s*([-+*/|&^]?=(?!=)|\+\+|--)|(\+\+|--)\s*{name}\b"
    return bool(re.search(changed, block.code[declaration.end : block.end]))


def _either(condition: Number, a: Number, b: Number) -> Number:
    sides = terms.apply("&&", condition, a), terms.apply("&&", terms.apply("!", condition), b)
    return a if a == b else terms.apply("||", *sides)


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
