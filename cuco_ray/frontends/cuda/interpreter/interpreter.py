"""Calls, kernel launches, and running a function from the outside."""

import re
from dataclasses import replace

from cuco_ray.frontends.cuda.interpreter import library, terms
from cuco_ray.frontends.cuda.interpreter.calls import Call
from cuco_ray.frontends.cuda.interpreter.conversions import as_number, decayed, template_name
from cuco_ray.frontends.cuda.interpreter.declarations import Declarations, Routine, meant
from cuco_ray.frontends.cuda.interpreter.expressions import Place
from cuco_ray.frontends.cuda.interpreter.state import MAX_SPENT, Effect, Exhausted, Given, Visit
from cuco_ray.frontends.cuda.interpreter.statements import RESULT, Statements
from cuco_ray.frontends.cuda.interpreter.terms import Number, Symbol
from cuco_ray.frontends.cuda.interpreter.values import (
    Array,
    Callee,
    Cell,
    CType,
    Pointer,
    Scope,
    Struct,
    Value,
    alternatives,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.workloads.c_types import dtype_of

MAX_DEPTH = 16  # of calls
MAX_ON_HOST = 4000  # loads and stores in a call that does not use the device

_C_NAMES = {"float64": "double", "float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_LAUNCHERS = ("cudaLaunchKernel", "cudaLaunchCooperativeKernel", "cudaLaunchKernelEx")

TemplateArguments = tuple[CType | Number, ...]


class Interpreter(Statements):
    def __init__(self, declared: Declarations, given: Given) -> None:
        super().__init__(declared, given)
        self._stack: list[Routine] = []
        self._changes_nothing: dict[Routine, bool] = {}
        self._long: set[Routine] = set()
        self._thread = Scope()  # threadIdx and its kin

    def run(self, routine: Routine, *arguments: Value, this: Struct | None = None) -> Visit:
        """Call it from outside. What `arguments` leaves open is unknown."""
        self.knows_callers = routine.name == "main"
        with self.visiting(routine.syntax, Scope()) as outside:
            if routine.owner and not this:
                this = Struct(CType(self.declared.qualified[routine.owner]), self.clock, is_foreign=True)
            given: TemplateArguments = tuple(
                self._unknown_argument(routine, parameter) for parameter in routine.template
            )
            places = [self._temporary(argument) for argument in arguments]
            self._invoke(routine, self._bind(routine, given, places, this, is_called=False))
        return outside.children[-1]

    def _unknown_argument(self, routine: Routine, parameter: Syntax) -> CType | Number:
        """A template is taken to be for the type that its NCCL calls name."""
        if "type_parameter" not in parameter.kind:
            return Symbol(name=template_name(parameter), why="a template argument")
        named = re.findall(r"\bnccl[A-Z]\w+", routine.syntax.code[routine.syntax.start : routine.syntax.end])
        dtype = next(filter(None, map(dtype_of, named)), "float32")
        return CType(_C_NAMES.get(dtype, f"{dtype}_t"))

    def follow(self, launch: Effect) -> None:
        """Run a launch's kernel for any of its threads, to fill in its accesses."""
        if launch.kernel is None:
            return
        (routine, scope), launch.kernel = launch.kernel, None
        self._thread = Scope()
        for index, extent in (("blockIdx", "gridDim"), ("threadIdx", "blockDim")):
            sizes = [as_number(launch.arguments[f"{extent}.{axis}"]) for axis in "xyz"]
            counters: list[Number] = [0 if size == 1 else Symbol("counter", index) for size in sizes]
            for counter, size in zip(counters, sizes, strict=True):
                if isinstance(counter, Symbol):
                    counter.count = size
            for name, values in ((index, counters), (extent, sizes)):
                made = self.build(CType("dim3"), name, {str(i): value for i, value in enumerate(values)}, braces=True)
                self._thread.names[name] = self.cell(name, CType("dim3"), made)
        before, self.guards, self.launch = self.guards, launch.guards, launch
        passed = [cell.value for cell in scope.names.values() if isinstance(cell, Cell)]
        scope.parent = self._thread
        touches, self.spent = len(self.touches), 0
        self._invoke(routine, scope)
        seen = (each for touch in self.touches[touches:] for each, _ in alternatives(touch.old))
        launch.symbols = frozenset().union(*(terms.origins(v.offset if isinstance(v, Pointer) else v) for v in seen))
        touched = {access.buffer for access in launch.accesses}
        for pointer in passed:  # rather than lose one to a construct that was not followed
            if isinstance(each := first(pointer), Pointer) and each.target not in touched:
                self.escape(launch, pointer if self._mentions(routine, scope, pointer) else None)
        self.guards, self.launch, self._thread = before, None, Scope()

    def _mentions(self, routine: Routine, scope: Scope, value: Value) -> bool:
        body = routine.body.code[routine.body.start : routine.body.end] if routine.body else ""
        names = (name for name, cell in scope.names.items() if isinstance(cell, Cell) and cell.value is value)
        return any(re.search(rf"\b{name}\b", body) for name in names)

    def call(self, syntax: Syntax, scope: Scope) -> Place:
        callee, listed = syntax.get("function"), syntax.get("arguments")
        while callee and callee.kind == "parenthesized_expression" and callee.children:
            callee = callee.children[0]
        if callee is None:
            return self._temporary(terms.unknown())
        name, receiver, held = callee.name or callee.text, None, None
        if callee.kind == "field_expression":
            receiver = first(self.read(self.receiver(callee, scope)))
        elif isinstance(cell := scope.find(name), Cell):
            held = first(self.load(cell))
        owner = scope.this if receiver is None else receiver
        if held is None and isinstance(owner, Struct) and name in self.declared.fields(owner.type.name):
            held = first(self.load(self.field(owner, name)))
        if isinstance(held, Callee) and held.syntax.kind != "lambda_expression":
            callee, name, receiver, held = held.syntax, held.syntax.name, None, None
        templated = next((found for part in callee.inward() if (found := part.get("arguments"))), None)
        given = self.template_arguments(templated, scope)
        places = [self.place(argument, scope) for argument in listed.children] if listed else []
        if isinstance(held, Struct):
            return self.call_operator("operator()", held, places)
        if isinstance(held, Callee):
            return self._temporary(self._call_lambda(held, places))

        if configuration := syntax.child("kernel_call_syntax"):
            sizes = [
                self.value(each.get("value") or each if each.kind == "compound_literal_expression" else each, scope)
                for each in configuration.children
            ]
            return self._temporary(self._launch(syntax, name, given, sizes, places))
        if name in _LAUNCHERS:
            return self._temporary(self._launch_by_call(syntax, name, places))
        if name.endswith("_cast") and given and places and isinstance(given[0], CType):
            return self._temporary(self.convert(self.read(places[0]), given[0]))
        if receiver is None and self.is_type(name, scope):
            values = {str(i): self.read(place) for i, place in enumerate(places)}
            return self._temporary(self.build(self.type_named(callee, scope), "", values, braces=False))
        this = receiver if isinstance(receiver, Struct) else None if callee.kind == "field_expression" else scope.this
        is_outside = callee.qualifiers[:1] == ("std",) or (callee.kind == "field_expression" and not this)
        best = [] if is_outside else self._resolve(name, places, this, callee, given, is_member=receiver is not None)
        if best[1:] and not places and not self.declared.uses_device(name):
            return self._temporary(Symbol(why=f"it is not clear which {name}() is meant"))
        if best:
            return self._enter(best[0], given, places, this)
        return self._temporary(library.call(Call(self, name, syntax, scope, places, receiver, given)))

    def call_operator(self, name: str, this: Struct, places: list[Place]) -> Place:
        best = self._resolve(name, places, this, is_member=True)
        return self._enter(best[0], (), places, this) if best else self._temporary(terms.unknown())

    def _enter(self, routine: Routine, given: TemplateArguments, places: list[Place], this: Struct | None) -> Place:
        if self.is_rehearsal and self._changes_nothing.get(routine):
            return self._temporary(None)
        scope = self._bind(routine, given, places, this if routine.owner else None)
        result = self._invoke_if_short(routine, scope)
        is_reference = isinstance(kept := scope.names[RESULT], Cell) and kept.type.form == "reference"
        return self.pointee(result) if is_reference else self._temporary(result)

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
        self.is_naming = naming
        scope.names[RESULT] = self.cell("", result)
        return scope

    def _parameter(self, parameter: Syntax, place: Place | None, scope: Scope, unnamed: str) -> Cell:
        declarator = parameter.get("declarator")
        name, c_type = (declarator.name if declarator else "") or unnamed, self.type_of(parameter, declarator, scope)
        if c_type.form == "reference" and place:
            is_value = c_type.element.const and c_type.element.is_number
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
        why = f"{routine.name}() sets it"
        written = [name for name in self.declared.reached(routine.name) if name in self.declared.written]
        keys = (key for name in written for key in self.declared.namesakes.get(name, ()))
        cells = [self.globals.get(key) or self._global(key) for key in keys]
        cells += [cell for cell in scope.names.values() if isinstance(cell, Cell) and not cell.type.const]
        for cell in cells:
            self.forget(cell.value if isinstance(cell.value, Pointer) else Pointer(cell, cell.type), why)
        self.forget(scope.this, why)
        return Symbol(real=isinstance(kept := scope.names[RESULT], Cell) and kept.type.is_real, why=why)

    def _invoke(self, routine: Routine, scope: Scope) -> Value:
        result = scope.names[RESULT]
        assert isinstance(result, Cell)
        if len(self._stack) >= MAX_DEPTH or self._stack.count(routine) > 1 or not routine.body:
            return terms.unknown()
        self._stack.append(routine)
        outer, self.within = self.within, routine.home
        naming, self.is_naming = self.is_naming, not result.type.is_number or self.declared.uses_device(routine.name)
        with self.visiting(routine.body, scope, routine):
            initializers = routine.syntax.child("field_initializer_list")
            for each in initializers.children if initializers and scope.this else ():
                self._initialize(each.children[0].name, each.children[-1], scope)
            self.block(routine.body.children, scope)
        self.is_naming, self.within = naming, outer
        self._stack.pop()
        return result.value if result.value is not None or result.type.name == "void" else terms.unknown()

    def _initialize(self, name: str, listed: Syntax, scope: Scope) -> None:
        """One entry of a constructor's list: a field, a base class, or another constructor."""
        this, places = scope.this, [self.place(argument, scope) for argument in listed.children]
        assert this
        declared = self.declared.fields(this.type.name).get(name)
        if name in self.declared.family(this.type.name):
            for routine in self._resolve(name, places, this, is_member=True)[:1]:
                self._invoke(routine, self._bind(routine, (), places, this))
        elif declared and declared.is_reference and places and (referred := self.referred(places[0])):
            this.fields[name] = referred
        else:
            cell, given = self.field(this, name), {str(i): self.read(place) for i, place in enumerate(places)}
            value = self.build(cell.type, name, given, braces=listed.kind == "initializer_list")
            cell.value = self.named(value, cell, True)

    def _call_lambda(self, callee: Callee, places: list[Place]) -> Value:
        scope, declarator, body = callee.scope.inner(), callee.syntax.get("declarator"), callee.syntax.get("body")
        listed = declarator.get("parameters") if declarator else None
        for parameter, place in zip(listed.children if listed else (), places, strict=False):
            self._parameter(parameter, place, scope, "")
        scope.names[RESULT] = result = self.cell("", CType())
        self.execute(body, scope)
        return result.value

    def construct(self, made: Struct, arguments: list[Value]) -> bool:
        places = [self._temporary(argument) for argument in arguments]
        found = self._resolve(made.type.name.rpartition("::")[2], places, made, is_member=True)
        for routine in found[:1]:
            self._invoke(routine, self._bind(routine, (), places, made))
        return bool(found)

    def _launch(
        self, site: Syntax, name: str, given: TemplateArguments, sizes: list[Value], places: list[Place]
    ) -> Value:
        stream = self.convert(sizes[3] if sizes[3:] else 0, CType("cudaStream_t"))
        launch = self.effect("launch", name, site, stream=stream)
        for extent, value in zip(("gridDim", "blockDim"), [*sizes, 1, 1], strict=False):
            shape = first(self.convert(value, CType("dim3")))
            for axis in "xyz":
                size = self.load(self.field(shape, axis)) if isinstance(shape, Struct) else terms.unknown()
                launch.arguments[f"{extent}.{axis}"] = size
        if found := self._resolve(name, places, None, site.get("function"), given, is_kernel=True):
            naming, self.launch = self.is_naming, launch  # its parameters name nothing
            launch.kernel = found[0], self._bind(found[0], given, places, None)
            self.is_naming, self.launch, launch.computes = naming, None, False
        else:
            launch.kind, launch.computes = "library", True
            for place in places:
                self.escape(launch, self.read(place))
        return 0

    def _launch_by_call(self, site: Syntax, name: str, places: list[Place]) -> Value:
        values = [first(self.read(place)) for place in places]
        kernel = next((value for value in values[:2] if isinstance(value, Callee)), None)
        sizes: list[Value] = [terms.unknown(), terms.unknown(), 0, terms.unknown()]
        if name.endswith("Ex"):
            passed = places[2:]
        else:
            listed = decayed(values[3]) if len(values) > 3 else None
            cells = listed.target.cells if isinstance(listed, Pointer) and isinstance(listed.target, Array) else {}
            sizes, passed = [*values[1:3], *values[4:]], [self.pointee(self.load(cells[i])) for i in sorted(cells)]
        given = self.template_arguments(kernel.syntax.get("arguments"), kernel.scope) if kernel else ()
        return self._launch(site, kernel.syntax.name if kernel else "", given, sizes, passed)
