"""A CUDA file as functions, macros and the calls in them. Broken source gives whatever could be parsed."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

from cuco_ray.model.source import code_only

MAX_TEXT = 200  # of an expression that is quoted
MAX_NESTING = 8  # loops and conditions that are remembered

_CUDA = Language(tree_sitter_cuda.language())
_MACRO_FRAME = "void f(){"
_CLASSES = ("struct_specifier", "class_specifier")
_TYPE_NAMES = (
    "alias_declaration",
    "type_definition",
    "type_parameter_declaration",
    "optional_type_parameter_declaration",
)
_JUMPS = frozenset(("return_statement", "break_statement", "continue_statement"))
_LOOPS = ("for_statement", "for_range_loop", "while_statement", "do_statement")
_NAMES = ("identifier", "field_identifier", "type_identifier", "namespace_identifier")


@dataclass(frozen=True)
class Syntax:
    """A node, with its place in the file. The body of a macro is parsed apart, and so has a `shift`."""

    node: Node
    code: str = field(repr=False)
    shift: int = 0
    _fields: dict[str, "Syntax | None"] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def kind(self) -> str:
        return self.node.type

    @property
    def start(self) -> int:
        return self.node.start_byte + self.shift

    @property
    def end(self) -> int:
        return self.node.end_byte + self.shift

    @cached_property
    def text(self) -> str:
        """On one line, and cut short."""
        text = self.code[self.start : min(self.end, self.start + 20 * MAX_TEXT)]
        return " ".join(text.replace("\\\n", " ").split())[:MAX_TEXT]

    @property
    def whole(self) -> str:
        return self.code[self.start : self.end]

    @cached_property
    def children(self) -> list["Syntax"]:
        return [Syntax(node, self.code, self.shift) for node in self.node.named_children]

    def get(self, name: str) -> "Syntax | None":
        if name not in self._fields:
            node = self.node.child_by_field_name(name)
            self._fields[name] = Syntax(node, self.code, self.shift) if node else None
        return self._fields[name]

    def all(self, name: str) -> list["Syntax"]:
        return [Syntax(node, self.code, self.shift) for node in self.node.children_by_field_name(name)]

    @property
    def parent(self) -> "Syntax | None":
        return Syntax(self.node.parent, self.code, self.shift) if self.node.parent else None

    def child(self, *kinds: str) -> "Syntax | None":
        return next((child for child in self.children if child.kind in kinds), None)

    def descendants(self) -> Iterator["Syntax"]:
        stack = [self]
        while stack:
            yield (syntax := stack.pop())
            stack += reversed(syntax.children)

    def inward(self) -> Iterator["Syntax"]:
        """From a declarator or a callee down to the name at its core."""
        syntax: Syntax | None = self
        while syntax:
            yield syntax
            inner = syntax.get("declarator") or syntax.get("name") or syntax.get("field")
            wraps = syntax.kind in ("reference_declarator", "parenthesized_declarator", "dependent_name")
            syntax = inner or (next(iter(syntax.children), None) if wraps else None)

    @cached_property
    def name(self) -> str:
        """What is declared or called: `f` for `*f[2]`, `a::f<int>` or `a.f`."""
        *_, core = self.inward()
        return core.text if core.kind in _NAMES else ""

    @property
    def qualifiers(self) -> tuple[str, ...]:
        """`a` and `b` for `a::b::f`. A leading `::` gives an empty one."""
        scopes = (part.get("scope") for part in self.inward() if part.kind == "qualified_identifier")
        return tuple(scope.name or scope.text if scope else "" for scope in scopes)


def parse(code: str) -> Syntax:
    """`code` has no comments."""
    return Syntax(Parser(_CUDA).parse(_ascii(code).encode()).root_node, code)


def parse_arguments(code: str, start: int, end: int) -> list[Syntax]:
    """The expressions of `code[start:end]`, which is a list in round brackets."""
    frame = "int x = f"
    root = Parser(_CUDA).parse(f"{frame}{_ascii(code[start:end])};".encode()).root_node
    lists = (part for part in Syntax(root, code, start - len(frame)).descendants() if part.kind == "argument_list")
    return [] if root.has_error else next((found.children for found in lists), [])


def _ascii(code: str) -> str:
    """One byte for each character, so that the parser's offsets are the source's."""
    return re.sub(r"[^\t\n\r -~]", "_", code.replace("\ufeff", " "))


@dataclass(frozen=True)
class Context:
    """What encloses a statement."""

    owner: str = ""
    namespace: tuple[str, ...] = ()
    loops: tuple[Syntax, ...] = ()
    conditions: tuple[str, ...] = ()
    lambdas: tuple[Syntax, ...] = ()

    def under(self, condition: str) -> "Context":
        return replace(self, conditions=(*self.conditions, condition[:MAX_TEXT])[-MAX_NESTING:]) if condition else self


@dataclass(eq=False)
class Site:
    """A call or a kernel launch. For a use of a macro without parameters, `argument_list` is None."""

    name: str
    callee: Syntax
    argument_list: Syntax | None
    function: "Function"
    context: Context
    launch: bool = False

    @property
    def arguments(self) -> list[Syntax]:
        return self.argument_list.children if self.argument_list else []

    @property
    def is_method(self) -> bool:
        return self.callee.kind == "field_expression"


@dataclass(frozen=True)
class Assignment:
    target: Syntax
    value: Syntax
    compound: bool = False  # such as +=


@dataclass(eq=False)
class Function:
    """A function, a prototype (which has no body) or a macro."""

    name: str
    syntax: Syntax
    owner: str = ""  # its class
    parameter_list: Syntax | None = None
    body: Syntax | None = None
    is_macro: bool = False
    namespace: tuple[str, ...] = ()
    steps: list[Site | Assignment] = field(default_factory=list)  # in the order in which they run

    @property
    def parameters(self) -> list[Syntax]:
        return self.parameter_list.children if self.parameter_list else []

    @property
    def key(self) -> tuple[str, ...]:
        """Shared by its prototypes and overloads."""
        return (self.owner, self.name) if self.owner else (*self.namespace, self.name)

    @property
    def is_const(self) -> bool:
        signature = next((part for part in self.syntax.inward() if part.kind == "function_declarator"), None)
        return signature is not None and any(child.text == "const" for child in signature.children)

    def takes(self, count: int) -> bool:
        if self.is_macro or not self.parameter_list or "..." in self.parameter_list.text:
            return True
        required = [p for p in self.parameters if p.kind == "parameter_declaration" and p.text != "void"]
        return len(required) <= count <= len(self.parameters)

    def has_specifier(self, word: str) -> bool:
        end = self.parameter_list.start if self.parameter_list else self.syntax.start
        return not self.is_macro and re.search(rf"\b{word}\b", self.syntax.code[self.syntax.start : end]) is not None


class Program:
    def __init__(self, source: str) -> None:
        self.source = source
        self.code = code_only(source, keep_strings=True)
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", source))]
        self.root = parse(self.code)
        self.top_level = Function("", self.root, body=self.root)
        self.functions = [self.top_level]
        self.named: dict[str, list[Function]] = defaultdict(list)
        self.classes: dict[str, Syntax] = {}
        self._types: set[str] = set()  # aliases and template parameters
        self._namespace_aliases: dict[str, tuple[str, ...]] = {}
        self.sites: list[Site] = []
        self.mentions: list[Syntax] = []  # of names that begin with nccl, other than as a callee or a prototype
        self.errors: list[int] = []  # offsets, in host code
        self._read()

    def line(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def definitions(self, site: Site) -> list[Function]:
        """What a call may reach in this file."""
        found = [function for function in self.named.get(site.name, ()) if function.body]
        if found and (count := self._count_arguments(site)) is not None:
            fitting = {twin.key for twin in self.named[site.name] if twin.takes(count)}  # a prototype has the defaults
            found = [function for function in found if function.key in fitting]
        here, receiver = site.function.owner, site.callee.get("argument")
        if receiver and receiver.kind != "this":  # its type is unknown: any class but the caller's own
            return [function for function in found if function.owner not in ("", here)]
        if qualifiers := site.callee.qualifiers:
            return self._qualified(found, qualifiers, site.context.namespace)
        if site.function.is_macro:
            return found
        own = [function for function in found if here and function.owner == here]
        free = [function for function in found if not function.owner]
        return own or _nearest(free, (), site.context.namespace) or free or found

    def _qualified(self, found: list[Function], qualifiers: tuple[str, ...], here: tuple[str, ...]) -> list[Function]:
        if qualifiers[-1] and (
            qualifiers[-1] in self.classes or qualifiers[-1] in self._types
        ):  # the member may be inherited
            members = [function for function in found if function.owner]
            return [function for function in members if function.owner == qualifiers[-1]] or members
        if not qualifiers[0]:
            qualifiers, here = qualifiers[1:], ()
        if qualifiers:
            qualifiers = (*self._namespace_aliases.get(qualifiers[0], qualifiers[:1]), *qualifiers[1:])
        free = [function for function in found if not function.owner]
        # A using directive lets the outer namespaces go unsaid.
        return _nearest(free, qualifiers, here) or [f for f in free if f.namespace[-len(qualifiers) :] == qualifiers]

    def _count_arguments(self, site: Site) -> int | None:
        """None if a macro or a pack may stand for several."""
        if not site.argument_list or site.argument_list.node.has_error:
            return None
        text = self.code[site.argument_list.start : site.argument_list.end]
        macros = (f for word in re.findall(r"\w+", text) for f in self.named.get(word, ()) if f.is_macro)
        return None if "..." in text or "__VA_ARGS__" in text or any(macros) else len(site.arguments)

    def _read(self) -> None:
        # A step goes on the stack under its operands, so that it is recorded after them.
        stack: list[tuple[Syntax | Site | Assignment, Function, Context]] = [(self.root, self.top_level, Context())]
        declared: set[int] = set()
        while stack:
            item, function, context = stack.pop()
            if not isinstance(item, Syntax):
                function.steps.append(item)
                self.sites += [item] if isinstance(item, Site) else []
                continue
            if item.kind == "using_declaration":  # the grammar knows no lists there
                continue
            if item.kind == "ERROR" and not function.is_macro and not function.has_specifier("__global__"):
                self.errors.append(item.start)
            if item.kind in _NAMES and item.start not in declared and item.text.startswith("nccl"):
                self.mentions.append(item)
            if new := self._function(item, function, context):
                declared.update(part.start for part in item.inward() if part.kind in _NAMES and not new.is_macro)
                function, context = new, Context(new.owner, new.namespace)
                if new.is_macro:
                    stack += [(new.body, function, context)] if new.body else []
                    continue
            if step := self._step(item, function, context):
                stack.append((step, function, context))
                if isinstance(step, Site):
                    declared.update(part.start for part in step.callee.inward())
            stack += [(child, function, inner) for child, inner in reversed(list(self._inside(item, context)))]
        self.sites.sort(key=lambda site: site.callee.start)

    def _function(self, syntax: Syntax, outer: Function, context: Context) -> Function | None:
        if syntax.kind in ("preproc_def", "preproc_function_def"):
            value = syntax.get("value")
            body = self._macro_body(value) if value and not outer.is_macro else None
            function = Function(syntax.name, syntax, "", syntax.get("parameters"), body, is_macro=True)
        elif syntax.kind in ("function_definition", "declaration", "field_declaration") and not outer.is_macro:
            parts = list(syntax.inward())
            signature = next((part for part in parts if part.kind == "function_declarator"), None)
            if not signature or (syntax.kind == "declaration" and outer is not self.top_level):
                return None
            scopes = syntax.qualifiers
            owner = scopes[-1] if scopes and scopes[-1] in self.classes else context.owner
            function = Function(syntax.name, syntax, owner, signature.get("parameters"), syntax.get("body"))
            function.namespace = (*context.namespace, *(name for name in scopes if name and name not in self.classes))
        else:
            return None
        self.functions.append(function)
        self.named[function.name].append(function)
        return function

    def _macro_body(self, value: Syntax) -> Syntax | None:
        text = re.sub(r"\\(?=[ \t]*\r?\n)|#", " ", _ascii(self.code[value.start : value.end]))
        root = Parser(_CUDA).parse(f"{_MACRO_FRAME}{text};}}".encode()).root_node
        return Syntax(root, self.code, value.start - len(_MACRO_FRAME))

    def _step(self, syntax: Syntax, function: Function, context: Context) -> Site | Assignment | None:
        if syntax.kind == "call_expression" and (callee := syntax.get("function")):
            launch = syntax.child("kernel_call_syntax") is not None
            return Site(callee.name, callee, syntax.get("arguments"), function, context, launch)
        if syntax.kind == "identifier" and any(_is_plain_macro(found) for found in self.named.get(syntax.text, ())):
            return Site(syntax.text, syntax, None, function, context)
        target = syntax.get("declarator") if syntax.kind == "init_declarator" else None
        target = syntax.get("left") if syntax.kind == "assignment_expression" else target
        value = syntax.get("value") or syntax.get("right")
        operator = syntax.get("operator")
        return Assignment(target, value, operator is not None and operator.kind != "=") if target and value else None

    def _inside(self, syntax: Syntax, context: Context) -> Iterator[tuple[Syntax, Context]]:
        """The children that are compiled, each with what encloses it."""
        children = syntax.children
        condition, alternative = syntax.get("condition"), syntax.get("alternative")
        if syntax.kind in ("preproc_if", "preproc_elif") and condition and condition.text in ("0", "1"):
            children = [child for child in children if (child == alternative) == (condition.text == "0")]
        elif syntax.kind in _CLASSES and syntax.get("body"):
            self.classes[syntax.name] = syntax
            context = replace(context, owner=syntax.name)
        elif syntax.kind == "namespace_definition" and (name := syntax.get("name")):
            names = () if syntax.text.startswith("inline") else re.findall(r"\w+", name.text)
            context = replace(context, namespace=(*context.namespace, *names))
        elif syntax.kind == "namespace_alias_definition":
            self._namespace_aliases[syntax.name] = tuple(re.findall(r"\w+", children[-1].text))
        elif syntax.kind in _TYPE_NAMES:
            self._types.add(syntax.name or next((c.text for c in children if c.kind == "type_identifier"), ""))
        elif syntax.kind in _LOOPS:
            context = replace(context, loops=(*context.loops, syntax)[-MAX_NESTING:])
        elif syntax.kind == "lambda_expression":
            context = replace(context, lambdas=(*context.lambdas, syntax)[-MAX_NESTING:])
        for child, holds in _branches(syntax, children):
            yield child, context.under(holds)
            if syntax.kind in ("compound_statement", "case_statement") and child is not children[-1]:
                for path in _exits(child, _JUMPS):
                    context = context.under(_negation(path))


def _branches(syntax: Syntax, children: list[Syntax]) -> Iterator[tuple[Syntax, str]]:
    """The parts of a statement, each with the condition under which it runs, if there is one."""
    condition, alternative, body = syntax.get("condition"), syntax.get("alternative"), syntax.get("body")
    for child in children:
        if syntax.kind == "if_statement" and condition and child != condition:
            yield child, f"!{condition.text}" if child == alternative else condition.text[1:-1].strip()
        elif syntax.kind == "switch_statement" and condition and child == body:
            yield from _cases(child.children, condition)
        else:
            yield child, ""


def _cases(cases: list[Syntax], condition: Syntax) -> Iterator[tuple[Syntax, str]]:
    subject = condition.text[1:-1].strip()
    subject = subject if re.fullmatch(r"(?:[\w.:]|->)+", subject) else f"({subject})"
    values = [value.text for case in cases if case.kind == "case_statement" and (value := case.get("value"))]
    default = " && ".join(f"{subject} != {value}" for value in values)[:MAX_TEXT]
    reaching = ""  # grows while the cases fall through
    for case in cases:
        if case.kind != "case_statement":
            yield case, ""
            continue
        label = f"{subject} == {value.text}" if (value := case.get("value")) else default
        reaching = f"{reaching} || {label}"[:MAX_TEXT] if reaching else label
        yield case, reaching
        if () in _exits(case, _JUMPS):
            reaching = ""


def _exits(syntax: Syntax, jumps: frozenset[str], depth: int = 0) -> Iterator[tuple[str, ...]]:
    """For each jump out of a statement, the conditions that lead to it."""
    if syntax.kind in jumps:
        yield ()
    elif syntax.kind.endswith(("_statement", "_loop", "else_clause")) and depth < 2 * MAX_NESTING:
        if syntax.kind in _LOOPS:
            jumps &= {"return_statement"}
        elif syntax.kind == "switch_statement":
            jumps -= {"break_statement"}
        for child, holds in _branches(syntax, syntax.children):
            yield from ((holds, *path) if holds else path for path in _exits(child, jumps, depth + 1))


def as_term(condition: str) -> str:
    """In brackets, if it would otherwise bind more loosely than the `&&` beside it."""
    outside, count = condition, 1
    while count:
        outside, count = re.subn(r"\([^()]*\)", "", outside)
    return f"({condition})" if "||" in outside or "?" in outside else condition


def _negation(conditions: tuple[str, ...]) -> str:
    terms = map(as_term, conditions) if conditions[1:] else conditions
    return f"!({' && '.join(terms)})" if conditions else ""


def _nearest(functions: list[Function], qualifiers: tuple[str, ...], here: tuple[str, ...]) -> list[Function]:
    """Those that C++ finds first, looking outwards from the namespace `here`."""
    for depth in range(len(here), -1, -1):
        if found := [function for function in functions if function.namespace == (*here[:depth], *qualifiers)]:
            return found
    return []


def _is_plain_macro(function: Function) -> bool:
    return function.is_macro and function.parameter_list is None
