"""What a program declares outside its functions, under the bare names. Namespaces only choose among namesakes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from cuco_ray.frontends.cuda.preprocessor import Source
from cuco_ray.frontends.cuda.syntax import Syntax, parse

RECORDS = ("struct_specifier", "class_specifier", "union_specifier")

_CHANGED = re.compile(
    r"\b(\w+)(?=(?:\s*(?:(?:\.|->)\s*\w+|\[[^;\]]*\]))*\s*(?:(?:[-+*/%|&^]|<<|>>)?=(?!=)|\+\+|--))"
    r"|(?:(?:[(,={]|\breturn)\s*&|&\s*\w+\s*=|\+\+|--|>>|ToSymbol\w*\s*\()\s*(\w+)"
)

T = TypeVar("T")


@dataclass(eq=False)
class Routine:
    name: str
    syntax: Syntax
    signature: Syntax
    template: list[Syntax]
    owner: str
    namespace: str  # with its `::`

    @property
    def body(self) -> Syntax | None:
        return self.syntax.get("body")

    @property
    def home(self) -> str:
        return f"{self.namespace}{self.owner}::" if self.owner else self.namespace

    @property
    def specialized_for(self) -> Syntax | None:
        return next(filter(None, (part.get("arguments") for part in self.signature.inward())), None)

    @cached_property
    def parameters(self) -> list[Syntax]:
        listed = self.signature.get("parameters")
        return [parameter for parameter in listed.children if parameter.text != "void"] if listed else []

    @property
    def code(self) -> str:
        return self.body.whole if self.body else ""

    def may_set(self, index: int) -> bool:
        """Whether it takes that argument by a reference that is not const."""
        return any(re.fullmatch(r"(?!.*\bconst\b).*&.*", each.text) for each in self.parameters[index : index + 1])

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.syntax.whole))

    @cached_property
    def specifiers(self) -> set[str]:
        return set(re.findall(r"\w+", self.syntax.code[self.syntax.start : self.signature.start]))


@dataclass(eq=False)
class Variable:
    """A global, a field, or with `is_alias` a name for a type."""

    declaration: Syntax
    declarator: Syntax | None
    namespace: str = ""

    @cached_property
    def specifiers(self) -> set[str]:
        first = self.declaration.get("declarator") or self.declaration
        return set(re.findall(r"\w+", self.declaration.code[self.declaration.start : first.start]))

    @property
    def is_reference(self) -> bool:
        return self.declarator is not None and self.declarator.kind == "reference_declarator"

    @property
    def initial(self) -> Syntax | None:
        if not self.declarator or self.declaration.kind != "field_declaration":
            return self.declarator.get("value") if self.declarator else None
        following = [child for child in self.declaration.children if child.start >= self.declarator.end]
        return following[0] if following and following[0] in self.declaration.all("default_value") else None


@dataclass(eq=False)
class Record:
    syntax: Syntax
    template: list[Syntax]
    bases: list[str]
    fields: dict[str, Variable] = field(default_factory=dict)


@dataclass(frozen=True)
class Item:
    """One declaration, which stays or goes as a whole."""

    syntax: Syntax
    names: frozenset[str]  # it is needed where one of them is; with none, always
    owner: str = ""  # and only together with this class


class Declarations:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.routines: dict[str, list[Routine]] = defaultdict(list)
        self.globals: dict[str, Variable] = {}  # a later one of the same name has a number after it
        self.namesakes: dict[str, dict[str, str]] = defaultdict(dict)  # their keys, each with its namespace
        self.aliases: dict[str, Variable] = {}
        self.records: dict[str, Record] = {}
        self.enumerators: dict[str, tuple[Syntax | None, int]] = {}  # the last value given, and how far past it
        self.qualified: dict[str, str] = {}  # of types
        self.items: list[Item] = []
        self._uses_device: dict[str, bool] = {}
        self._reached: dict[str, set[str]] = {}
        self._read_all(parse(source.expanded), "")

    def record(self, name: str) -> Record | None:
        return self.records.get(name.rpartition("::")[2])

    def is_union(self, name: str) -> bool:
        return (record := self.record(name)) is not None and record.syntax.kind == "union_specifier"

    def family(self, name: str) -> list[str]:
        """A class and its bases."""
        names = [name.rpartition("::")[2]]
        for each in names:  # the list grows
            names += [base for base in self.records[each].bases if base not in names] if each in self.records else []
        return names

    def fields(self, name: str) -> dict[str, Variable]:
        records = (self.records[each] for each in reversed(self.family(name)) if each in self.records)
        return {name: variable for record in records for name, variable in record.fields.items()}

    def static_field(self, owner: str, name: str) -> str | None:
        """Its key among the globals."""
        homes = self.namesakes.get(name, {}).items()
        return next(
            (key for key, home in homes for each in self.family(owner) if f"::{home}".endswith(f"::{each}::")), None
        )

    def reached(self, name: str) -> set[str]:
        """The words in the functions of that name, and in those that they name."""
        if name not in self._reached:
            words, pending = {name}, [name]
            while pending:
                for routine in self.routines.get(pending.pop(), ()):
                    pending += routine.words - words
                    words |= routine.words
            self._reached[name] = words
        return self._reached[name]

    def uses_device(self, name: str) -> bool:
        if name not in self._uses_device:
            prefixes = ("cuda", "nccl", "cublas", "MPI_", "__global__")
            self._uses_device[name] = any(word.startswith(prefixes) for word in self.reached(name))
        return self._uses_device[name]

    def changed_in(self, code: str) -> set[str]:
        """The names that it may assign to, or through."""
        names = {name for found in _CHANGED.findall(code) for name in found if name}
        for callee, listed in re.findall(r"\b(\w+)\s*\((?=([^;{}]*))", code):
            for index, argument in enumerate(listed.split(",") if callee in self.routines else ()):
                if any(routine.may_set(index) for routine in self.routines[callee]):
                    names.update(re.findall(r"\w+", argument)[:1])
        return names

    @cached_property
    def written(self) -> dict[str, Routine]:
        routines = (routine for alike in self.routines.values() for routine in alike)
        return {name: routine for routine in routines for name in self.changed_in(routine.code)}

    @cached_property
    def shared(self) -> set[str]:
        """The words in declarations of variables as `extern`."""
        return set(re.findall(r"\w+", " ".join(re.findall(r"\bextern\b([^;({]*);", self.source.expanded))))

    def _read_all(self, scope: Syntax, namespace: str) -> None:
        for child in scope.children:
            body = child.get("body")
            if (
                child.kind in ("namespace_definition", "linkage_specification")
                and body
                and body.kind == "declaration_list"
            ):
                name = child.get("name")
                self._read_all(body, f"{namespace}{name.text}::" if name else namespace)
            elif child.kind == "ERROR":
                self._read_all(child, namespace)
            elif child.text != ";":
                self._add_item(child, namespace, "")

    def _add_item(self, syntax: Syntax, namespace: str, within: str) -> None:
        names, owner = self._read(syntax, namespace, within, [])
        if names is not None:
            self.items.append(Item(syntax, frozenset(names), owner))

    def _read(self, syntax: Syntax, namespace: str, owner: str, template: list[Syntax]) -> tuple[set[str] | None, str]:
        """Returns the names that it declares, and their class. No names for a field, which is no item of its own."""
        if syntax.kind in ("template_declaration", "linkage_specification") and syntax.children:
            parameters = syntax.get("parameters")
            return self._read(syntax.children[-1], namespace, owner, parameters.children if parameters else [])
        if syntax.kind == "alias_declaration":
            self.aliases[syntax.name] = Variable(syntax, None)
            return None if owner else {syntax.name}, ""
        declarators = syntax.all("declarator")
        specifier = syntax.get("type") if declarators or syntax.kind == "field_declaration" else syntax
        alias = declarators[0].name if syntax.kind == "type_definition" and declarators else ""
        names = self._read_type(specifier, alias, f"{namespace}{owner}::" if owner else namespace, template)
        for declarator in declarators:
            *_, core = inward = list(declarator.inward())
            signature = next((part for part in inward if part.kind == "function_declarator"), None)
            name = declarator.name or core.text
            if signature and (listed := signature.get("parameters")) and not owner:  # `Config c(size);` is an object
                signature = None if any(each.text in self.globals for each in listed.children) else signature
            if syntax.kind == "type_definition":
                if not (name in self.records and name in names):
                    self.aliases[name] = Variable(syntax, declarator)
            elif signature and "(*" not in signature.text.replace(" ", "")[:2]:
                owner = next((scope for scope in declarator.qualifiers if scope in self.records), owner)
                self.routines[name].append(Routine(name, syntax, signature, template, owner, namespace))
                return set() if name.startswith("operator") and owner else {name}, owner
            elif owner and not Variable(syntax, declarator).specifiers & {"static"}:
                self.records[owner].fields[name] = Variable(syntax, declarator)
            else:
                scopes = "".join(f"{scope}::" for scope in (owner, *declarator.qualifiers) if scope)
                self._add_global(name, Variable(syntax, declarator, namespace + scopes))
            names.add(name)
        if not names and syntax.kind != "using_declaration" and syntax.kind != "namespace_alias_definition":
            names = {""}  # such as a static_assert
        return None if owner else names, ""

    def _add_global(self, name: str, variable: Variable) -> None:
        keys = self.namesakes[name]
        key = next((key for key, namespace in keys.items() if namespace == variable.namespace), None)
        is_specialized = variable.initial and variable.declaration.kind == "field_declaration"
        if key is None or (is_specialized and self.globals[key].initial):
            key = f"{name} {len(keys)}" if keys else name
        elif "extern" not in self.globals[key].specifiers and (self.globals[key].initial or not variable.initial):
            return
        self.globals[key], keys[key] = variable, variable.namespace

    def _read_type(self, specifier: Syntax | None, alias: str, namespace: str, template: list[Syntax]) -> set[str]:
        if not specifier or specifier.kind not in (*RECORDS, "enum_specifier"):
            return set()
        name, body = specifier.name or alias, specifier.get("body")
        if not body:
            return set() if specifier.parent and specifier.parent.get("declarator") else {name}
        self.qualified[name] = namespace + name
        if specifier.kind == "enum_specifier":
            last, past = None, -1
            for enumerator in body.children:
                last, past = (value, 0) if (value := enumerator.get("value")) else (last, past + 1)
                self.enumerators[enumerator.name] = self.enumerators[f"{name}::{enumerator.name}"] = last, past
            return {name, *(enumerator.name for enumerator in body.children)} - {""}
        clause = specifier.child("base_class_clause")
        self.records[name] = Record(specifier, template, [base.name for base in clause.children] if clause else [])
        for member in body.children if name else ():
            self._add_item(member, namespace, name)
        return {name} - {""}


def meant(homes: Mapping[T, str], use: Syntax, within: str) -> list[T]:
    """Of the declarations of one name, each with its namespace, those that a use in the namespace `within` may mean."""
    qualified = "".join(f"{scope}::" for scope in use.qualifiers if scope)
    outer = [] if use.text.startswith("::") else re.findall(r"\w+::", within)
    for depth in range(len(outer), -1, -1):
        if found := [each for each, home in homes.items() if home == "".join(outer[:depth]) + qualified]:
            return found
    return [each for each, home in homes.items() if home.endswith(qualified)] or list(homes)
