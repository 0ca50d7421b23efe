"""The part of a program's text that its step needs. What the step never reaches need not even compile."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from cuco_ray.frontends.cuda.interpreter.declarations import Declarations, Item
from cuco_ray.frontends.cuda.lifting.trimming import Edit, whole_lines
from cuco_ray.frontends.cuda.preprocessor import Span
from cuco_ray.model.source import code_only

# A header with one of these names stays only if the code has a word that begins as the pattern says.
_OPTIONAL_HEADERS = {
    r"mpi\.h|omp\.h|unistd\.h|getopt\.h|dirent\.h|pthread\.h|fcntl\.h|net\w*\.h|(sys|arpa|netinet)/.*": r"(?!)",
    r"(nvtx3/|nvToolsExt).*": "nvtx|NVTX",
    r"cuda_profiler_api\.h": "cudaProfiler",
    r"cublasLt\.h": "cublasLt",
    r"cublas.*": "cublas",
    r"cudnn.*": "cudnn",
    r"curand.*": "curand",
    r"nvml.*": "nvml",
    r"nvshmem.*": "nvshmem",
    r"cub/.*": r"cub\b",
    r"thrust/.*": r"thrust\b",
    r"iostream|iomanip": r"(cout|cerr|clog)\b",
    r"[fs]stream": r"\w+stream\b",
    r"chrono": r"chrono\b",
    r"thread|mutex|future|random|filesystem": r"(thread|mutex|future|mt19937|\w+_distribution|filesystem)\b",
}
_LONE_COMMENT = r"(?m)(?:(?:^//.*\n)+|^/\*(?:[^*]|\*(?!/))*\*/\n)(?=\n)"  # it was about code that is gone
_HARMLESS = re.compile(r"^_|NVTX|PROFIL|DEBUG")  # of macros
_ALWAYS = " "  # in place of a name
_LICENCE = r"(?i)copyright|licen[cs]e"


class Pruner:
    def __init__(self, declared: Declarations) -> None:
        self._declared, self._source = declared, declared.source
        self._code = code_only(self._source.text)
        self._written = set(re.findall(r"\w+", self._code))
        self._spans = {item: self._span(item) for item in declared.items}
        self._macros = [each for each in self._source.directives if each.kind in ("define", "undef")]
        self._open = [(group.start, group.end) for group in self._source.conditions if group.is_open]
        self._kept: set[Item] = set()
        self.words: set[str] = set()  # in all that stays
        self.fixed: set[str] = set()  # in the functions and types that stay

    def reach(self, text: str, edits: Iterable[Edit] = (), bare: Collection[str] = ()) -> None:
        """Keeps what `text` needs, after `edits`. Classes named in `bare` lose their constructors and destructors."""
        edits, self._kept, self.fixed = sorted(edits), set(), set()
        self.words = _words(text)
        by_name: dict[str, list[Item | Span]] = defaultdict(list)
        for macro in self._macros:
            by_name[macro.name].append(macro.span)
        for item in self._declared.items:
            if not (item.names and _is_special(item) and item.owner in bare):
                # A using declaration or a device's operator is needed without being named.
                is_implied = not item.owner and (not item.names or _is_device_operator(item))
                for name in (_ALWAYS,) if is_implied else {*item.names, item.owner} - {""}:
                    by_name[name].append(item)
        pending = [*self.words, _ALWAYS]
        seen: set[Item | Span] = set()
        while pending:
            for found in by_name.get(pending.pop(), ()):
                if found in seen or (isinstance(found, Item) and not self._is_wanted(found)):
                    continue
                seen.add(found)
                words = _words(self._own_text(found, edits))
                if isinstance(found, Item):
                    self._kept.add(found)
                    expanded = _words(self._own_expansion(found))
                    self.fixed |= expanded - _declared_in(found)
                    words |= expanded - self._written  # made with ##
                pending += words - self.words
                self.words |= words

    def _is_wanted(self, item: Item) -> bool:
        if not item.owner:
            return "main" not in item.names
        is_used = _is_special(item) or item.names & self.words or "virtual" in item.syntax.text
        return item.owner in self.words and bool(is_used)

    def _members(self, item: Item) -> list[Item]:
        start, end = item.syntax.start, item.syntax.end
        is_class = not item.owner and item.names & self._declared.records.keys()
        return (
            [each for each in self._declared.items if each.owner and start < each.syntax.start < end]
            if is_class
            else []
        )

    def _own_text(self, found: Item | Span, edits: list[Edit]) -> str:
        if not isinstance(found, Item):
            return edited(self._source.text, found, edits)
        return edited(
            self._source.text,
            self._spans[found],
            [*edits, *((*self._spans[each], "") for each in self._members(found))],
        )

    def _own_expansion(self, item: Item) -> str:
        members = [(each.syntax.start, each.syntax.end, "") for each in self._members(item)]
        return edited(self._source.expanded, (item.syntax.start, item.syntax.end), members)

    def _span(self, item: Item) -> Span:
        """With what stands before it on its line, and may have expanded to nothing."""
        start, end = self._source.covering(item.syntax)
        line = max(self._code.rfind(mark, 0, start) for mark in "\n;") + 1
        before = re.search(r"(?<!\w)(\w++(\([^;{}]*\))?\s*+)*$", self._code[line:start])
        return whole_lines(self._source.text, (line + before.start() if before else start, end))

    def text(self, edits: Iterable[Edit], dropped_macros: set[str]) -> str:
        source = self._source
        gone = [span for item, span in self._spans.items() if item not in self._kept]
        copies: set[tuple[str, str]] = set()  # several files may have the same declaration
        for item in sorted(self._kept, key=self._spans.__getitem__):
            parent = item.syntax.parent
            key = (
                parent.text[:60] if parent and parent.parent else "",
                " ".join(source.expanded[item.syntax.start : item.syntax.end].split()),
            )
            gone += [self._spans[item]] if key in copies and not item.owner else []
            copies.add(key)
        stays = sorted(self._spans[item] for item in self._kept)
        defined: dict[str, str] = {}
        for directive in source.directives:
            written, name = " ".join(source.text[slice(*directive.span)].split()), directive.name
            if directive.kind == "include":
                is_needed = defined.get(name) != written and self._needs_header(name)
            elif directive.kind in ("define", "undef"):
                is_needed = name in self.words - dropped_macros and (
                    defined.get(name) != written or self._is_open(directive.span)
                )
            else:
                is_needed = any(start < directive.span[0] < end for start, end in stays)
            defined[name] = written
            gone += [] if is_needed else [directive.span]
        for start, end in self._open:
            if not _words(self._source.text[start:end]) & self._defined_within(start, end) and not any(
                a < start < b for a, b in stays
            ):
                gone.append((start, end))
        removals = [(self._with_comments(start), end, "") for start, end in gone]
        text = edited(source.text, (0, len(source.text)), [*edits, *removals])
        text = re.sub(r"(?m)^[ \t]*//[ \t]*EVOLVE-BLOCK-\w+.*\n?", "", text)
        text = re.sub(_LONE_COMMENT, lambda found: found[0] if re.search(_LICENCE, found[0]) else "", text + "\n\n")
        return re.sub(r"\n\s*\n\s*\n", "\n\n", text).strip()

    def _is_open(self, span: Span) -> bool:
        return any(start <= span[0] < end for start, end in self._open)

    def _defined_within(self, start: int, end: int) -> set[str]:
        """The names that stay, of those in a condition that is left to the compiler."""
        names = {name for item in self._kept if start <= self._spans[item][0] < end for name in item.names}
        return names | {
            macro.name for macro in self._macros if start <= macro.span[0] < end and macro.name in self.words
        }

    def _needs_header(self, name: str) -> bool:
        wanted = next((words for pattern, words in _OPTIONAL_HEADERS.items() if re.fullmatch(pattern, name)), None)
        return wanted is None or any(re.match(wanted, word) for word in self.words)

    def _with_comments(self, start: int) -> int:
        """Back over the comments before it, up to a licence."""
        text, at = self._source.text, start
        while at and text[at - 1] == "\n" and not self._code[(line := text.rfind("\n", 0, at - 1) + 1) : at].strip():
            at = line
        is_within_comment = text.rfind("/*", 0, at) > text.rfind("*/", 0, at) and "*/" in text[at:start]
        return start if is_within_comment or re.search(_LICENCE, text[at:start]) else at

    def undecided(self) -> list[str]:
        """The macros that were taken as undefined, where that shaped the code that stays."""
        kept = [self._spans[item] for item in self._kept] + [
            macro.span for macro in self._macros if macro.name in self.words
        ]
        guards = {macro.name for macro in self._macros}
        matter = (
            group
            for group in self._source.conditions
            if group.skipped.strip() and any(start < group.end and group.start < end for start, end in kept)
        )
        names = (name for group in matter for name in sorted(group.undefined - guards))
        return [name for name in dict.fromkeys(names) if not _HARMLESS.search(name)]

    def choosing(self, variables: set[str]) -> list[str]:
        """Those that may choose a value anywhere: the program has a default for them, or sets one of `variables`."""
        defaults = {macro.name for macro in self._macros} - self._source.sizes.keys()
        names: set[str] = set()
        for group in self._source.conditions:
            sets_one = self._declared.changed_in(group.skipped) & variables
            names |= group.undefined if sets_one else group.undefined & defaults
        return [name for name in sorted(names) if not _HARMLESS.search(name)]


def _is_special(item: Item) -> bool:
    """A constructor, a destructor or an operator of a class."""
    return bool(item.owner) and item.names <= {item.owner, f"~{item.owner}"}


def _is_device_operator(item: Item) -> bool:
    return any(name.startswith("operator") for name in item.names) and "__device__" in item.syntax.text


def _declared_in(item: Item) -> set[str]:
    """Its own names, and its parameters', which hide the globals of those names."""
    parameters = (part for part in item.syntax.descendants() if part.kind.endswith("parameter_declaration"))
    return {*item.names, *(part.name for part in parameters)}


def edited(text: str, span: Span, edits: Iterable[Edit]) -> str:
    """`text[span]` after the edits within it. Of two that overlap, the one that begins first and is longer counts."""
    pieces, done = [], span[0]
    for start, end, new in sorted(edits, key=lambda edit: (edit[0], edit[0] != edit[1], -edit[1])):
        if span[0] <= start and end <= span[1] and (start >= done or (not new and end > done)):
            pieces += [text[done:start], new]
            done = end
    return "".join([*pieces, text[done : span[1]]])


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", code_only(text)))
