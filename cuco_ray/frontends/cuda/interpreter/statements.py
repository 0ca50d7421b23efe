"""Declarations, branches and jumps."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number
from cuco_ray.frontends.cuda.interpreter.expressions import Expressions
from cuco_ray.frontends.cuda.interpreter.state import Exhausted
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol
from cuco_ray.frontends.cuda.interpreter.values import (
    HANDLES,
    Array,
    Cell,
    CType,
    Place,
    Pointer,
    Scope,
    Struct,
    Value,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax, parse_arguments

RESULT = "return"  # the name of a function's result in its scope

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
                        self.store(result, self.address(syntax.children[0], scope))
                    else:
                        self.write([(result, ())], self.value(syntax.children[0], scope), naming=False)
                return {"return": 1}
            case "break_statement" | "continue_statement":
                return {syntax.kind.removesuffix("_statement"): 1}
            case "throw_statement":
                self.exits.append(self.guards)
            case "goto_statement" | "labeled_statement":
                self._pass_over_jumps(syntax, scope)
                return self.execute(syntax.children[-1], scope) if syntax.children[1:] else {}
            case "else_clause" | "init_statement" | "attributed_statement" if syntax.children:
                return self.execute(syntax.children[-1], scope)
            case "try_statement":
                exits, jumps = len(self.exits), self.execute(syntax.get("body"), scope)
                for handler in (each for each in syntax.children if each.kind == "catch_clause"):
                    if not re.search(r"\b(exit|abort|MPI_Abort|throw)\b", handler.whole):
                        self.skip(syntax if self.exits[exits:] else handler, scope)
                return jumps
            case _:
                self.value(syntax.children[0] if syntax.kind == "expression_statement" else syntax, scope)
        return {}

    def _pass_over_jumps(self, syntax: Syntax, scope: Scope) -> None:
        """No goto is taken. A goto forgets what follows its label, and a label what lies between it and its gotos."""
        body, name = syntax, syntax.children[0].text
        while body.parent and body.kind != "function_definition":
            body = body.parent
        ends = [each for each in body.descendants() if (label := each.get("label")) and label.text == name]
        label = next((each for each in ends if each.kind == "labeled_statement"), syntax)
        start, end = label.start, body.end
        if syntax.kind == "labeled_statement":
            start = min(each.start for each in (syntax.parent or body).children if each.end >= ends[0].end)
            end = max(label.start, ends[-1].start)
        why = f"a goto leads to {self.source.place(label)}"
        self.pass_over(syntax.code[start:end], scope, why, lasting=syntax == label and ends[-1] != label)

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
        if names := bound_names(declarator):
            self._unpack(names, self.place(given, scope), scope, is_reference=c_type.form == "reference")
            return self.cell("", CType())
        if c_type.form == "reference" and given:
            place = self.place(given, scope)
            scope.names[name] = cell = self.referred(place) or self.cell(name, c_type.element, self.read(place))
            return cell
        if self._is_singleton(declaration, declarator, c_type, scope):
            scope.names[name] = cell = self.singletons.setdefault(declarator, Cell(name, c_type))
            if cell.value is None:
                value = self.initial(declarator, c_type, name, scope)
                self.store(cell, self.fresh(cell, zeroed=True) if value is None else value)
            return cell
        if (
            not (c_type.name or c_type.inner or self.launch)
            and given
            and given.kind in ("identifier", "field_expression")
        ):
            vectors = (each.type for each, _ in self.place(given, scope) if isinstance(each, Cell))
            c_type = next((each for each in vectors if each.form == "vector"), c_type)  # `auto` copies one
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

    def _unpack(self, names: list[Syntax], place: Place, scope: Scope, *, is_reference: bool) -> None:
        """`auto [a, b] = ...`"""
        whole = self.read(place)
        cells: list[Cell] = []
        if isinstance(whole, Struct):
            cells = [self.field(whole, name) for name in self.declared.fields(whole.type.name)]
        elif isinstance(whole, Array):
            cells = [self.element(whole, index) for index in range(len(names))]
        for name, cell in zip(names, [*cells, *[None] * len(names)], strict=False):
            if cell is None or not is_reference:
                value = self.convert(self.load(cell), cell.type) if cell else Symbol(name=name.text, sources=[whole])
                cell = self.cell(name.text, cell.type if cell else CType(), value)
            scope.names[name.text] = cell

    def _is_singleton(self, declaration: Syntax, declarator: Syntax, c_type: CType, scope: Scope) -> bool:
        """Whether a static may hold something else than it would if it were made anew at each call."""
        name, given, block = declarator.name, declarator.get("value"), declaration.parent or declaration
        if self.launch or not _outlives_call(declaration) or c_type.form == "pointer" or c_type.name in HANDLES:
            return False
        if c_type.is_number and _changes_between_calls(declaration, name):
            return False  # it becomes an unknown
        rest = block.code[declaration.end : block.end]
        may_change = name in self.declared.changed_in(rest) or re.search(rf"return\s+{name}\s*;", rest)
        if (may_change or self.is_struct(c_type)) and not c_type.const:
            return True
        used = (scope.find(each.text) for each in given.descendants()) if given else ()
        return any(isinstance(each, Cell) and not each.type.const for each in used)

    def initial(self, declarator: Syntax | None, c_type: CType, name: str, scope: Scope) -> Value:
        given = declarator.get("value") if declarator else None
        if declarator and declarator.kind == "function_declarator":  # `dim3 grid(a, b)` parses as a prototype
            given = declarator.get("parameters")
        if given and given.kind in ("argument_list", "parameter_list"):
            listed = (
                given.children if given.kind == "argument_list" else parse_arguments(given.code, given.start, given.end)
            )
            return self.build_from(c_type, name, [self.place(each, scope) for each in listed])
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

    @abstractmethod
    def _loop(self, syntax: Syntax, scope: Scope) -> Jumps: ...


def bound_names(declarator: Syntax) -> list[Syntax]:
    *_, core = declarator.inward()
    return core.children if core.kind == "structured_binding_declarator" else []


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
