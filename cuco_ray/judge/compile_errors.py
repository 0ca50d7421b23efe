"""Cuts a compiler's output down to what a model can act on."""

import re

MAX_ERRORS = 5
MAX_LINE = 300

# nvcc writes file(line), g++ file:line:column.
_ERROR = re.compile(
    r"(?P<file>[^\s:(]+)[:(](?P<line>\d+)(?::\d+)?\)?: (?:catastrophic |fatal )?error(?: #\S+)?: (?P<text>.*)"
)
_FROM_KERNEL = re.compile(r"at line (\d+) of kernel\.cu")


def first_errors(log: str, source: str) -> str:
    """The first errors, each with the line of kernel.cu that it is about."""
    lines, found = source.splitlines(), list(_ERROR.finditer(log))
    errors: dict[str, None] = {}
    for error, following in zip(found, [*found[1:], None], strict=False):
        text, number = error["text"][:MAX_LINE], int(error["line"])
        if error["file"] != "kernel.cu":
            text = f"{text} (in {error['file'].rpartition('include/')[2]}, line {number})"
            cause = _FROM_KERNEL.search(log, error.end(), following.start() if following else len(log))
            number = int(cause[1]) if cause else 0
        quoted = f"\n    {lines[number - 1].strip()[:MAX_LINE]}" if 0 < number <= len(lines) else ""
        errors[f"line {number}: {text}{quoted}" if number else text] = None
    if not errors:
        errors = {line[:MAX_LINE]: None for line in log.splitlines() if re.search(r"error|fatal", line)}
    return "\n".join(list(errors)[:MAX_ERRORS]) or log[-1000:] or "The compiler failed without a message."
