"""From a model's reply to a source file: SEARCH/REPLACE edits, or a rewrite of the evolve blocks."""

import difflib
import re
from dataclasses import dataclass
from itertools import zip_longest

from cuco_ray.model.blocks import END, START, BlockError, read_blocks
from cuco_ray.model.source import MAX_SOURCE_BYTES, code_only, line_at, plain_spaces
from cuco_ray.search.blocks import with_blocks

MAX_REPLY_CHARACTERS = 4 * MAX_SOURCE_BYTES
MAX_EDITS = 200

_OPEN = re.compile(r"\s*<{5,9} ?SEARCH\b")
_DIVIDE = re.compile(r"\s*={7}\s*$")
_CLOSE = re.compile(r"\s*>{5,9} ?REPLACE\b")
_FENCE = re.compile(r"\s*(`{3,})\s*([^`\s]*)[^`]*$")
_ENTRY = re.compile(r"CUCO_KERNEL\(|^intmain\(")  # in a line without spacing
_CODE_LANGUAGES = {"", "c", "cc", "cpp", "c++", "cxx", "cu", "cuda", "cuda-cpp"}


class ReplyError(Exception):
    """The reply gives no kernel. The message goes back to the model in later prompts."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class _Edit:
    search: list[str]
    replace: list[str]


def apply_reply(parent: str, reply: str) -> str:
    """`parent` has LF line ends and at least one evolve block. Raises ReplyError, and then nothing is applied."""
    if len(reply) > MAX_REPLY_CHARACTERS:
        raise ReplyError("too large", f"a reply may have at most {MAX_REPLY_CHARACTERS} characters")
    lines = plain_spaces(reply).replace("\r\n", "\n").split("\n")
    edits, fences = _read_edits(lines), _read_fences(lines)
    try:
        return _edited(parent, edits) if edits else _rewritten(parent, fences, lines)
    except BlockError as error:
        raise ReplyError("markers", f"{error}; keep the markers as they are") from None


def _read_edits(lines: list[str]) -> list[_Edit]:
    edits: list[_Edit] = []
    side: list[str] | None = None
    for line in lines:
        if _OPEN.match(line):
            if side is not None:
                raise ReplyError("bad edit", f"edit {len(edits)} has no >>>>>>> REPLACE line")
            edits.append(_Edit([], []))
            side = edits[-1].search
        elif side is None:
            continue
        elif _CLOSE.match(line):
            if side is edits[-1].search:
                raise ReplyError("bad edit", f"edit {len(edits)} has no ======= line")
            side = None
        elif _DIVIDE.match(line) and side is edits[-1].search:
            side = edits[-1].replace
        else:
            side.append(line)
    if side is not None:
        raise ReplyError("truncated", f"the reply is truncated: edit {len(edits)} never ends")
    if len(edits) > MAX_EDITS:
        raise ReplyError("too large", f"a reply may have at most {MAX_EDITS} edits; rewrite the block instead")
    return edits


def _read_fences(lines: list[str]) -> list[str]:
    """The text of each fence that holds code."""
    fences, opening = [], None
    body: list[str] = []
    for line in lines:
        if opening is None:
            opening, body = _FENCE.match(line), []
        elif line.rstrip().endswith(opening[1]) and not line.lstrip().startswith("//"):
            text = "\n".join([*body, line.rstrip().rstrip("`")])
            if opening[2].lower() in _CODE_LANGUAGES and text.strip() and not re.match(r'\s*\{\s*"', text):
                fences.append(text)
            opening = None
        else:
            body.append(line)
    if opening is not None:
        raise ReplyError("truncated", "the reply is truncated: a code fence never closes")
    return fences


def _edited(parent: str, edits: list[_Edit]) -> str:
    child = parent
    for number, edit in enumerate(edits, 1):
        child = _apply(child, edit, f"edit {number}")
    _check_frame(parent, child)
    return with_blocks(parent, [block.text for block in read_blocks(child)])


def _apply(source: str, edit: _Edit, name: str) -> str:
    wanted = [line for line in edit.search if line.strip()]
    if not wanted:
        raise ReplyError("empty search", f"the SEARCH of {name} is empty; quote the lines to replace")
    lines = source.split("\n")
    filled = [at for at, line in enumerate(lines) if line.strip()]
    have, want = [lines[at].split() for at in filled], [line.split() for line in wanted]
    starts = [at for at, line in enumerate(have) if line == want[0] and have[at : at + len(want)] == want]
    if len(starts) == 1:
        lines[filled[starts[0]] : filled[starts[0] + len(want) - 1] + 1] = edit.replace
        return "\n".join(lines)

    piece = "\n".join(edit.search).strip()  # it may begin and end in the middle of a line
    if starts:
        places = [filled[at] + 1 for at in starts]
    else:
        edges = (r"(?<!\w)" if piece[0].isalnum() else "", r"(?!\w)" if piece[-1].isalnum() else "")
        found = list(re.finditer(re.escape(piece).join(edges), source))
        if len(found) == 1:
            return source[: found[0].start()] + "\n".join(edit.replace).strip() + source[found[0].end() :]
        places = [line_at(source, match.start()) for match in found[:8]]
    if places:
        raise ReplyError(
            "ambiguous search",
            f"the SEARCH of {name} matches more than once, at lines {', '.join(map(str, places[:8]))}; quote more",
        )
    absent = next((" ".join(line) for line in want if line not in have), None)
    detail = "its lines are not consecutive in the file" if absent is None else f"the file has no line `{absent[:200]}`"
    near = difflib.get_close_matches(absent[:200], [" ".join(line) for line in have], 1) if absent else []
    raise ReplyError(
        "no match", f"the SEARCH of {name} matches nothing: {detail}" + "".join(f"; nearest: `{n}`" for n in near)
    )


def _rewritten(parent: str, fences: list[str], lines: list[str]) -> str:
    count = len(read_blocks(parent))
    with_markers = [text for text in fences if "EVOLVE-BLOCK-" in text]
    if not fences and (unfenced := _unfenced_code(parent, lines)):
        with_markers = [unfenced]
    if with_markers:
        if with_markers[-1].rfind("EVOLVE-BLOCK-START") > with_markers[-1].rfind("EVOLVE-BLOCK-END"):
            raise ReplyError("truncated", f"the reply is truncated: its last block has no {END}")
        one_each = len(with_markers) == count and all(len(read_blocks(text)) == 1 for text in with_markers)
        return _from_markers(parent, "\n".join(with_markers) if one_each else with_markers[-1])
    if not fences:
        raise ReplyError("no code", "the reply has neither SEARCH/REPLACE edits nor code in a fence")
    if count == 1:
        return with_blocks(parent, [_without_frame(parent, max(fences, key=len))])
    if len(fences) != count:
        raise ReplyError("markers", f"the file has {count} evolve blocks; give each between {START} and {END}")
    return with_blocks(parent, fences)


def _unfenced_code(parent: str, lines: list[str]) -> str:
    """Bare code with markers, less the prose before and after it."""
    if not any(line.strip().startswith(START) for line in lines):
        return ""
    known = {text for _, text in _frame(parent)}
    code = [at for at, line in enumerate(lines) if _squeezed(line) in known or line.startswith(("#include", "CUCO_"))]
    return "\n".join(lines[code[0] : code[-1] + 1]) if code else ""


def _from_markers(parent: str, text: str) -> str:
    blocks, count = read_blocks(text), len(read_blocks(parent))
    if len(blocks) != count:
        raise ReplyError(
            "markers", f"the file has {count} evolve blocks and the reply has {len(blocks)}; give them all"
        )
    if code_only(with_blocks(text, [""] * count)).strip():  # more than the blocks: it is the whole file
        _check_frame(parent, text)
    return with_blocks(parent, [block.text for block in blocks])


def _without_frame(parent: str, text: str) -> str:
    """The one block's new content, from a fence that holds either just that, or the whole file less its markers."""
    frame = _frame(code_only(parent, keep_strings=True), parent)
    opening = line_at(parent, read_blocks(parent)[0].start)
    lines = text.split("\n")
    code = [(at, _squeezed(line)) for at, line in enumerate(code_only(text, keep_strings=True).split("\n"))]
    code = [(at, line) for at, line in code if line]
    head = [line for number, line in frame if number < opening]
    tail = [line for number, line in frame if number >= opening]
    written = [line for _, line in code]
    if not any(_ENTRY.search(line) for _, line in frame) or not any(map(_ENTRY.search, written)):
        return text
    ends = written[: len(head)] + written[max(len(head), len(written) - len(tail)) :]
    for (number, line), new in zip_longest(frame, ends):
        if line != new:
            raise _outside(parent, number)
    first = code[len(head) - 1][0] + 1 if head else 0
    return "\n".join(lines[first : code[-len(tail)][0] if tail else len(lines)])


def _check_frame(parent: str, child: str) -> None:
    """Outside the blocks a child may respace lines and drop comment lines, since the parent's text is what is kept."""
    ours, theirs = _frame(parent), [line for _, line in reversed(_frame(child))]
    differs = None  # the first line since the two last agreed
    for number, line in ours:
        if theirs and theirs[-1] == line:
            theirs.pop()
            differs = None
            continue
        differs = differs or number
        if not line.startswith("//") or "EVOLVE-BLOCK-" in line:
            raise _outside(parent, differs if theirs and theirs[-1].startswith("//") else number)
    if theirs:
        raise _outside(parent, ours[-1][0])


def _frame(source: str, marked: str | None = None) -> list[tuple[int, str]]:
    """The numbered lines outside the blocks, without spacing. `marked` has the markers, if `source` lost them."""
    inside: set[int] = set()
    for block in read_blocks(marked or source):
        first = line_at(source, block.start)
        inside.update(range(first, first + block.text.count("\n")))
    lines = enumerate(source.split("\n"), 1)
    return [(number, _squeezed(line)) for number, line in lines if number not in inside and line.strip()]


def _squeezed(line: str) -> str:
    return "".join(line.split())


def _outside(parent: str, number: int) -> ReplyError:
    line = parent.split("\n")[number - 1].strip()
    return ReplyError(
        "outside blocks", f"the reply changes text outside the evolve blocks, at line {number}: `{line[:200]}`"
    )
