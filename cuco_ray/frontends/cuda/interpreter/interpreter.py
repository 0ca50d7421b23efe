"""Calls, kernel launches, and running a function from the outside."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from cuco_ray.frontends.cuda.interpreter import library, terms
from cuco_ray.frontends.cuda.interpreter.calls import Call
from cuco_ray.frontends.cuda.interpreter.conversions import THREADS, as_number, decayed, template_name
from cuco_ray.frontends.cuda.interpreter.declarations import Routine
from cuco_ray.frontends.cuda.interpreter.functions import Functions, TemplateArguments
from cuco_ray.frontends.cuda.interpreter.state import Effect, Visit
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
    alternatives,
    first,
)
from cuco_ray.frontends.cuda.syntax import Syntax
from cuco_ray.workloads.c_types import dtype_of

_C_NAMES = {"float64": "double", "float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_LAUNCHERS = ("cudaLaunchKernel", "cudaLaunchCooperativeKernel", "cudaLaunchKernelEx")


class Interpreter(Functions):
    def run(self, routine: Routine, *arguments: Value, this: Struct | None = None) -> Visit:
        """Call it from outside. What `arguments` leaves open is unknown."""
        self.knows_callers = routine.name == "main"
        with self.visiting(routine.syntax, Scope()) as outside:
            if self.knows_callers:
                self._start_up()
            if routine.owner and not this:
                this = Struct(CType(self.declared.qualified[routine.owner]), self.clock, is_foreign=True)
            given: TemplateArguments = tuple(
                self._unknown_argument(routine, parameter) for parameter in routine.template
            )
            places = [self.temporary(argument) for argument in arguments]
            self._invoke(routine, self._bind(routine, given, places, this, is_called=False))
        return outside.children[-1]

    def _start_up(self) -> None:
        """What runs before main(). Globals that depend on nothing that changes can wait until they are used."""
        declared = self.declared
        changing = {*declared.records, *declared.aliases, *declared.routines, "&"}
        changing |= declared.written.keys() & declared.namesakes.keys()
        for key, variable in declared.globals.items():
            words = set(re.findall(r"\w+|&", variable.declaration.whole)) - {key.split()[0]}
            is_template = (parent := variable.declaration.parent) and parent.kind == "template_declaration"
            if words & changing and not (is_template or variable.specifiers & {"constexpr", "extern"}):
                self.global_cell(key)
        early = re.findall(r"\(\(\s*constructor\b[^;{]*?(\w+)\s*\(\s*(?:void)?\s*\)", self.source.text)
        self.pass_over(" ".join(early), Scope(), "it is set before main()")

    def _unknown_argument(self, routine: Routine, parameter: Syntax) -> CType | Number:
        """A template is taken to be for the type that its NCCL calls name."""
        if "type_parameter" not in parameter.kind:
            return Symbol(name=template_name(parameter), why="a template argument")
        named = re.findall(r"\bnccl[A-Z]\w+", routine.syntax.whole)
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
        names = (name for name, cell in scope.names.items() if isinstance(cell, Cell) and cell.value is value)
        return any(re.search(rf"\b{name}\b", routine.code) for name in names)

    def call(self, syntax: Syntax, scope: Scope) -> Place:
        callee = syntax.get("function")
        while callee and callee.kind == "parenthesized_expression" and callee.children:
            callee = callee.children[0]
        if callee is None:
            return self.temporary(terms.unknown())
        if callee.kind != "field_expression":
            return self._call_on(None, [], callee, syntax, scope)
        owner = self.receiver(callee, scope)
        return self._with_each(self.read(owner), lambda each: self._call_on(each, owner, callee, syntax, scope))

    def _with_each(self, value: Value, call: Callable[[Value], Place]) -> Place:
        """Calls each object or function that it may be."""
        found = [pair for pair in alternatives(value) if isinstance(pair[0], Struct | Callee)]
        if len({each for each, _ in found}) < 2:
            return call(first(value))
        return self._one_of([(partial(call, each), conditions) for each, conditions in found])

    def _one_of(self, calls: Sequence[tuple[Callable[[], Place], tuple[Number, ...]]]) -> Place:
        place: Place = []
        for call, conditions in calls:
            with self.under(*conditions):
                place += [(target, (*conditions, *more)) for target, more in call()]
        return place

    def _call_on(self, receiver: Value, owner: Place, callee: Syntax, syntax: Syntax, scope: Scope) -> Place:
        """The callee may be a variable, a field or an expression that holds a function."""
        name, held, this = callee.name, None, scope.this if receiver is None else receiver
        is_global = name in self.declared.globals and name not in self.declared.routines
        if callee.kind in ("lambda_expression", "pointer_expression", "subscript_expression", "call_expression"):
            held = self.value(callee.get("argument") if callee.kind == "pointer_expression" else callee, scope)
            held = self.read(self.pointee(held)) if isinstance(first(held), Pointer) else held
        elif not owner and (isinstance(scope.find(name), Cell) or is_global):
            held = self.load(self.variable(callee, scope))
        elif isinstance(this, Struct) and name in self.declared.fields(this.type.name):
            held = self.load(self.field(this, name))
        return self._with_each(held, lambda each: self._call(each, receiver, owner, callee, syntax, scope))

    def _call(self, held: Value, receiver: Value, owner: Place, callee: Syntax, syntax: Syntax, scope: Scope) -> Place:
        name, listed = callee.name or callee.text, syntax.get("arguments")
        if isinstance(held, Callee) and held.syntax.kind != "lambda_expression":
            callee, name, receiver, held = held.syntax, held.syntax.name, None, None
        templated = next((found for part in callee.inward() if (found := part.get("arguments"))), None)
        given = self.template_arguments(templated, scope)
        places = [self.place(argument, scope) for argument in listed.children] if listed else []
        if isinstance(held, Struct):
            return self.call_operator("operator()", held, places)
        if isinstance(held, Callee):
            return self.temporary(self._call_lambda(held, places))

        if configuration := syntax.child("kernel_call_syntax"):
            sizes = [
                self.value(each.get("value") or each if each.kind == "compound_literal_expression" else each, scope)
                for each in configuration.children
            ]
            return self.temporary(self._launch(syntax, name, given, sizes, places))
        if name in _LAUNCHERS:
            return self.temporary(self._launch_by_call(syntax, name, places))
        if name.endswith("_cast") and given and places and isinstance(given[0], CType):
            return self.temporary(self.convert(self.read(places[0]), given[0]))
        if receiver is None and self.is_type(name, scope):
            return self.temporary(self.build_from(self.type_named(callee, scope), "", places))
        if isinstance(receiver, Array) and name in ("at", "front", "back"):
            last = terms.apply("-", as_number(self.load(receiver.length)), 1) if name == "back" else 0
            return self.pointee(self.combine("+", receiver, self.read(places[0]) if places else last))
        if name in ("ref", "cref") and places and name not in self.declared.routines:
            return places[0]
        is_pool = isinstance(receiver, Array) and receiver.element.name in THREADS and name == "emplace_back"
        if is_pool or (name in (*THREADS, "async", "pthread_create") and name not in self.declared.routines):
            return self.temporary(self.start_thread(places))
        this = receiver if isinstance(receiver, Struct) else None if callee.kind == "field_expression" else scope.this
        is_outside = callee.qualifiers[:1] == ("std",) or (callee.kind == "field_expression" and not this)
        best = [] if is_outside else self._resolve(name, places, this, callee, given, is_member=receiver is not None)
        if best[1:] and not (places and self.launch) and not self.declared.uses_device(name):
            which = Symbol(why=f"it is not clear which {name}() is meant")
            tests = [terms.apply("==", which, index) for index in range(len(best) - 1)]
            others = [terms.apply("!", test) for test in tests]
            calls = [partial(self._enter, routine, given, places, this) for routine in best]
            return self._one_of([(call, (*others[:i], *tests[i : i + 1])) for i, call in enumerate(calls)])
        if best:
            return self._enter(best[0], given, places, this)
        return self.temporary(library.call(Call(self, name, syntax, scope, places, receiver, given, owner)))

    def start_thread(self, places: list[Place]) -> Value:
        """One that uses a GPU runs here and now. What any other may set is unknown from here on."""
        values = [first(self.read(place)) for place in places]
        index, work = next(((i, each) for i, each in enumerate(values) if isinstance(each, Callee)), (0, None))
        places, why = places[index + 1 :], "a thread sets it"
        if not (work and self.leads_to_device(work.syntax, work.scope)):
            for value in values:
                self.forget(value if isinstance(value, Callee | Pointer) else None, why, lasting=True)
            for routine in self.declared.routines.get(work.syntax.name, ()) if work else ():
                self.forget_all([each for i, each in enumerate(places) if routine.may_set(i)], why, lasting=True)
            return terms.unknown()
        before, self.in_thread = self.in_thread, True
        if work.syntax.kind == "lambda_expression":
            self._call_lambda(work, places)
        else:
            alike = self.declared.routines[work.syntax.name]
            is_method = places and any(each.owner and "static" not in each.specifiers for each in alike)
            owner = first(self.read(places.pop(0))) if is_method else None
            owner = first(self.read(self.pointee(owner))) if isinstance(owner, Pointer) else owner
            this = owner if isinstance(owner, Struct) else None
            for routine in self._resolve(work.syntax.name, places, this)[:1]:
                self._enter(routine, self.template_arguments(work.syntax.get("arguments"), work.scope), places, this)
        self.in_thread = before
        return 0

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
