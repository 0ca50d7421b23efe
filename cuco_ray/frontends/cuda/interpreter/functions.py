"""Running the program's own functions, lambdas and constructors."""

import re
from dataclasses import replace

from cuco_ray.frontends.cuda.interpreter import terms
from cuco_ray.frontends.cuda.interpreter.conversions import as_number, decayed, template_name
from cuco_ray.frontends.cuda.interpreter.declarations import Declarations, Routine, meant
from cuco_ray.frontends.cuda.interpreter.loops import Loops
from cuco_ray.frontends.cuda.interpreter.state import MAX_SPENT, Exhausted, Given
from cuco_ray.frontends.cuda.interpreter.statements import RESULT
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Callee,
    Cell,
    CType,
    Place,
    Pointer,
    Scope,
    Struct,
    Value,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax

MAX_DEPTH = 16  # of calls
MAX_ON_HOST = 4000  # loads and stores in a call that does not use the device

TemplateArguments = tuple[CType | Number, ...]


class Functions(Loops):
    def __init__(self, declared: Declarations, given: Given) -> None:
        super().__init__(declared, given)
        self._stack: list[Routine] = []
        self._changes_nothing: dict[Routine, bool] = {}
        self._long: set[Routine] = set()
        self._thread = Scope()  # threadIdx and its kin

    def call_operator(self, name: str, this: Struct, places: list[Place]) -> Place:
        best = self._resolve(name, places, this, is_member=True)
        if not best and not self.launch and name.endswith(("=", "++", "--")):
            self.forget(this, f"{name} sets it")
        return self._enter(best[0], (), places, this) if best else self.temporary(terms.unknown())

    def _enter(self, routine: Routine, given: TemplateArguments, places: list[Place], this: Struct | None) -> Place:
        if self.is_rehearsal and self._changes_nothing.get(routine):
            return self.temporary(None)
        scope = self._bind(routine, given, places, this if routine.owner else None)
        result = self._invoke_if_short(routine, scope)
        is_reference = isinstance(kept := scope.names[RESULT], Cell) and kept.type.form == "reference"
        return self.pointee(result) if is_reference else self.temporary(result)

    def _resolve(
        self,
        name: str,
        places: list[Place],
        this: Struct | None,
        callee: Syntax | None = None,
        given: TemplateArguments = (),
        *,
        is_member: bool = False,
        is_kernel: bool = False,
    ) -> list[Routine]:
        """The definitions that fit a call best."""
        family = self.declared.family(this.type.name) if this else []

        def fits(routine: Routine) -> bool:
            optional = max(sum(bool(p.get("default_value")) for p in twin.parameters) for twin in self._twins(routine))
            variadic = "..." in routine.signature.text
            if not (variadic or len(routine.parameters) - optional <= len(places) <= len(routine.parameters)):
                return False
            if given and (own := self.template_arguments(routine.specialized_for, Scope())) and own != given:
                return False
            is_reachable = routine.owner in family or not (
                is_member or (routine.owner and "static" not in routine.specifiers)
            )
            return bool(routine.body) and is_reachable and ("__global__" in routine.specifiers) == is_kernel

        def likeness(routine: Routine) -> tuple[int, ...]:
            same = 0
            for parameter, place in zip(routine.parameters, places, strict=False):
                target = place[0][0]
                held = decayed(first(target.value)) if isinstance(target, Cell) else None
                c_type = target.element if isinstance(target, Pointer) else target.type
                wanted = self.type_of(parameter, parameter.get("declarator"), Scope()).variable()
                if isinstance(held, Pointer):
                    same += (wanted.inner is not None) + 2 * (wanted.element.dtype == held.element.dtype)
                else:
                    same += (
                        (wanted.inner is None) + (wanted.name == c_type.name) + (wanted.is_real == terms.is_real(held))
                    )
            is_for_here = ("__device__" in routine.specifiers) == bool(self.launch)
            nearness = family[::-1].index(routine.owner) if routine.owner in family else -1
            is_const = routine.signature.text.endswith("const")
            return is_for_here, nearness, same, bool(given and routine.specialized_for), not is_const

        found = [routine for routine in self.declared.routines.get(name, ()) if fits(routine)]
        if found[1:] and callee and not is_member and (callee.qualifiers or not this):
            found = meant({routine: routine.home for routine in found}, callee, self.within)
        ranked = {routine: likeness(routine) if found[1:] else () for routine in found}
        return [routine for routine in found if ranked[routine] == max(ranked.values())]

    def _twins(self, routine: Routine) -> list[Routine]:
        """Itself and its prototypes, which may hold the defaults."""
        alike = self.declared.routines[routine.name]
        return [t for t in alike if t is routine or (not t.body and len(t.parameters) == len(routine.parameters))]

    def _bind(
        self,
        routine: Routine,
        given: TemplateArguments,
        places: list[Place],
        this: Struct | None,
        *,
        is_called: bool = True,
    ) -> Scope:
        scope = Scope(self.scope_of(this.type) if this else self._thread, this=this)
        if this and scope.parent:
            scope.parent.parent = self._thread
        arguments = dict(zip(map(template_name, routine.template), given, strict=False))
        for parameter in routine.template:
            name, default = template_name(parameter), parameter.get("default_value") or parameter.get("default_type")
            found = arguments.get(name, self._deduced(name, routine, places))
            if found is None and default:
                found = (
                    self.type_named(default, scope) if parameter.get("default_type") else self.number(default, scope)
                )
            if "type_parameter" in parameter.kind:
                scope.names[name] = found if isinstance(found, CType) else CType()
            else:
                scope.names[name] = self.cell(
                    name, CType("int", const=True), None if isinstance(found, CType) else found
                )
        result = self.type_of(routine.syntax, routine.syntax.get("declarator"), scope)
        naming, self.is_naming = self.is_naming, not result.is_number or self.declared.uses_device(routine.name)
        for index, parameter in enumerate(routine.parameters):
            defaults = (twin.parameters[index].get("default_value") for twin in self._twins(routine))
            default = next(filter(None, defaults), None)
            place = places[index] if index < len(places) else self.place(default, scope) if default else None
            if place and not is_called and index >= len(places):  # the caller may pass something else
                likely, place = terms.estimate(self.read(place)), None
            else:
                likely = 1 if routine.name == "main" else None
            cell = self._parameter(parameter, place, scope, f"argument_{index}")
            if place is None and isinstance(value := self.load(cell), Symbol):
                value.value, value.why = likely, "no caller gives it"
        if not self.launch and (pack := re.search(r"[^,(]*\.\.\.", routine.signature.text)):  # it is not followed
            rest = places[routine.signature.text.count(",", 0, pack.start()) :]
            if "&" not in pack[0] or "const" in pack[0]:
                rest = [self.temporary(held) for each in rest if isinstance(held := self.read(each), Pointer)]
            self.forget_all(rest, f"{routine.name}() may set it")
        self.is_naming = naming
        scope.names[RESULT] = self.cell("", result)
        return scope

    def _parameter(self, parameter: Syntax, place: Place | None, scope: Scope, unnamed: str) -> Cell:
        declarator = parameter.get("declarator")
        name, c_type = (declarator.name if declarator else "") or unnamed, self.type_of(parameter, declarator, scope)
        if c_type.form == "reference" and place:
            may_keep = scope.this and any(f.is_reference for f in self.declared.fields(scope.this.type.name).values())
            is_value = c_type.element.const and c_type.element.is_number and not may_keep
            referred = None if is_value else self.referred(place)
            if referred and isinstance(referred.value, Struct):  # a constructor gets the object without its variable
                referred.type = referred.type if referred.type.name else referred.value.type
            if referred and (referred.name or referred.type.name):
                scope.names[name] = referred
                return referred
        c_type = c_type.element if c_type.form == "reference" else c_type
        c_type = replace(c_type, form="pointer") if c_type.form == "array" else c_type
        scope.names[name] = cell = self.cell(name, c_type)
        cell.value = self.named(self.convert(self.read(place), c_type, name), cell) if place else None
        return cell

    def _deduced(self, name: str, routine: Routine, places: list[Place]) -> CType | Number | None:
        for parameter, place in zip(routine.parameters, places, strict=False):
            target, specifier, declarator = place[0][0], parameter.get("type"), parameter.get("declarator")
            held = first(target.value) if isinstance(target, Cell) else None
            if declarator and isinstance(held, Array) and re.search(rf"\[ *{name} *\]", declarator.text):
                return as_number(held.length.value)
            if specifier and specifier.text == name:
                c_type = target.element if isinstance(target, Pointer) else target.type
                if declarator and re.search(r"[*\[]", declarator.text):
                    pointer = decayed(held)
                    c_type = pointer.element if isinstance(pointer, Pointer) else c_type.element
                elif not (c_type.name or c_type.inner) and isinstance(held, Number):
                    c_type = CType("float" if terms.is_real(held) else "int")
                if c_type.name or c_type.inner:
                    return c_type.variable()
        return None

    def _invoke_if_short(self, routine: Routine, scope: Scope) -> Value:
        """Long work of the host alone, such as filling an array with random numbers, is not followed."""
        if self.launch or self.allowed < MAX_SPENT or self.declared.uses_device(routine.name):
            began, touches = self.clock, len(self.touches)
            result = self._invoke(routine, scope)
            stores = (touch.is_store and touch.cell.born < began for touch in self.touches[touches:])
            self._changes_nothing[routine] = result is None and not any(stores)
            return result
        mark = self._mark()
        before = self.guards, self.visit, self.is_naming, self.is_rehearsal, self.within, list(self._stack)
        try:
            self.allowed = min(self.spent + MAX_ON_HOST, MAX_SPENT - 1) if routine not in self._long else 0
            return self._invoke(routine, scope)
        except Exhausted:
            self.guards, self.visit, self.is_naming, self.is_rehearsal, self.within, self._stack = before
            self._undo(mark)
            self._long.add(routine)
        finally:
            self.allowed = MAX_SPENT
        return self._leave_out(routine, scope)

    def _leave_out(self, routine: Routine, scope: Scope) -> Value:
        why = f"{routine.name}() sets it"
        self.pass_over(routine.name, Scope(), why)
        for cell in scope.names.values():
            if isinstance(cell, Cell) and not cell.type.const:
                self.forget(cell.value if isinstance(cell.value, Callee) else Pointer(cell, cell.type), why)
        self.forget(scope.this, why)
        return Symbol(real=isinstance(kept := scope.names[RESULT], Cell) and kept.type.is_real, why=why)

    def _invoke(self, routine: Routine, scope: Scope) -> Value:
        result = scope.names[RESULT]
        assert isinstance(result, Cell)
        if len(self._stack) >= MAX_DEPTH or self._stack.count(routine) > 1 or not routine.body:
            return terms.unknown() if self.launch else self._leave_out(routine, scope)
        self._stack.append(routine)
        outer, self.within = self.within, routine.home
        naming, self.is_naming = self.is_naming, not result.type.is_number or self.declared.uses_device(routine.name)
        with self.visiting(routine.body, scope, routine):
            initializers = routine.syntax.child("field_initializer_list")
            listed = initializers.children if initializers and scope.this else []
            if scope.this and routine.name == routine.owner:
                self._make_parts(scope.this, routine.owner, {each.children[0].name for each in listed})
            for each in listed:
                self._initialize(each.children[0].name, each.children[-1], scope)
            if scope.this and routine.name == routine.owner:
                self._take_defaults(scope.this, routine.owner)
            self.block(routine.body.children, scope)
        self.is_naming, self.within = naming, outer
        self._stack.pop()
        return result.value if result.value is not None or result.type.name == "void" else terms.unknown()

    def _make_parts(self, made: Struct, name: str, listed: set[str]) -> None:
        """Runs the default constructors of the bases and fields of class `name`, but for those that are `listed`."""
        record = self.declared.records.get(name)
        if self.launch or not record or name in listed:
            return
        for base in record.bases:
            if base not in listed and base != name:
                self._construct_as(base, made, [])
        for key, variable in record.fields.items():
            is_object = variable.declarator and variable.declarator.kind == "field_identifier" and not variable.initial
            may_be_made = is_object and key not in listed and variable.specifiers & self.declared.records.keys()
            if may_be_made and self.is_struct((cell := self.field(made, key)).type):
                cell.value = Struct(cell.type, made.born, made.guards, made.zeroed)
                self.construct(cell.value, [])

    def _take_defaults(self, made: Struct, name: str) -> None:
        """A default that names a variable is what that holds now."""
        record = self.declared.records.get(name)
        for key, variable in record.fields.items() if record and not self.launch else ():
            if variable.initial and any(each.kind == "identifier" for each in variable.initial.descendants()):
                self.field(made, key)

    def _initialize(self, name: str, listed: Syntax, scope: Scope) -> None:
        """One entry of a constructor's list: a field, a base class, or another constructor."""
        this, places = scope.this, [self.place(argument, scope) for argument in listed.children]
        assert this
        declared = self.declared.fields(this.type.name).get(name)
        if name in self.declared.family(this.type.name):
            self._construct_as(name, this, places)
        elif declared and declared.is_reference and places and (referred := self.referred(places[0])):
            this.fields[name] = referred
        else:
            cell = self.field(this, name)
            value = self.build_from(cell.type, name, places, braces=listed.kind == "initializer_list")
            cell.value = self.named(value, cell, True)

    def _call_lambda(self, callee: Callee, places: list[Place]) -> Value:
        scope, declarator, body = callee.scope.inner(), callee.syntax.get("declarator"), callee.syntax.get("body")
        listed = declarator.get("parameters") if declarator else None
        self._take_copies(callee, scope)
        for index, parameter in enumerate(listed.children if listed else ()):
            place = places[index] if index < len(places) else self.place(parameter.get("default_value"), scope)
            self._parameter(parameter, place, scope, "")
        scope.names[RESULT] = result = self.cell("", CType())
        self.execute(body, scope)
        return result.value

    def _take_copies(self, callee: Callee, scope: Scope) -> None:
        """A lambda's copies are those from when it was made. What a mutable one does to them is not followed."""
        syntax, captures, body = callee.syntax, callee.syntax.get("captures"), callee.syntax.get("body")
        if self.launch or not captures or not body or not re.search(r"[\[,] *[=\w]", captures.text):
            return
        code = body.whole
        changed = {touch.cell for touch in self.touches[callee.time :] if touch.is_store}
        own = self.declared.changed_in(code) if "mutable" in syntax.code[captures.end : body.start] else set()
        for name in dict.fromkeys(re.findall(r"\w+", code)):
            cell = None if name == RESULT or re.search(rf"& *{name}\b", captures.text) else scope.find(name)
            is_copy = re.search(rf"[\[,] *(=|{name}\b)", captures.text)
            if is_copy and isinstance(cell, Cell) and (name in own or cell in changed):
                value = self.convert(self.earlier(cell, callee.time), cell.type)
                scope.names[name] = copy = self.cell(name, cell.type, value)
                self.forget(Pointer(copy, copy.type) if name in own else None, "a mutable lambda changes it")

    def construct(self, made: Struct, places: list[Place]) -> bool:
        return self._construct_as(made.type.name.rpartition("::")[2], made, places)

    def _construct_as(self, name: str, made: Struct, places: list[Place]) -> bool:
        found = self._resolve(name, places, made, is_member=True)
        for routine in found[:1]:
            self._invoke(routine, self._bind(routine, (), places, made))
        if not (found or places):
            self._make_parts(made, name, set())
            self._take_defaults(made, name)
        for routine in () if self.launch else self.declared.routines.get(f"~{name}", ()):
            changed = self.declared.changed_in(routine.code) - self.declared.fields(name).keys()
            for key in (key for each in sorted(changed) for key in self.declared.namesakes.get(each, ())):
                self.forget(Pointer(self.global_cell(key), CType()), f"~{name}() sets it", lasting=True)
        return bool(found)
