"""The command line. It only calls the API, and imports that late so that --help is instant."""

import contextlib
import io
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from cuco_ray.cli import parser
from cuco_ray.cli.outcome import FAILED, INTERRUPTED, Outcome, printable
from cuco_ray.errors import CucoError


class _Forgiving(io.FileIO):
    """For stderr: a closed pipe, a lost terminal or a full log must not stop a search."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # A terminal may know no × and µ.
    if (stderr := sys.__stderr__) and sys.stderr is stderr:
        raw = _Forgiving(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(raw), stderr.encoding, "replace", line_buffering=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    outcome = _outcome(words)
    if outcome.complaint:
        print(printable(outcome.complaint), file=sys.stderr)
    text = json.dumps(outcome.data, indent=2) if "--json" in words else printable(outcome.text)
    try:
        if text:
            print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        if not isinstance(error, BrokenPipeError):  # as after `| head`
            print(f"cuco-ray: cannot write the result to stdout: {error.strerror}.", file=sys.stderr)
            return max(outcome.code, FAILED)
    return outcome.code


def _outcome(words: list[str]) -> Outcome:
    command = next(iter(words), "")
    try:
        arguments = vars(parser.parse(words))
        del arguments["json"]
        with contextlib.nullcontext() if command == "mcp" else _stdout_to_stderr():  # its protocol is on stdout
            from cuco_ray.cli import commands

            return commands.BY_NAME[arguments.pop("command")](**arguments)
    except CucoError as error:
        return Outcome.failure(command, _noted(str(error), error), FAILED)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return Outcome.failure(command, _noted(f"{where}{error.strerror or error}.", error), FAILED)
    except KeyboardInterrupt as interrupt:
        return Outcome.failure(command, _noted("interrupted.", interrupt), INTERRUPTED)
    except Exception as error:  # noqa: BLE001 - Python's own exit status, 1, would read as "rejected"
        traceback.print_exc()
        return Outcome.failure(command, f"a bug in cuco-ray; please report the traceback above: {error!r}", FAILED)


def _noted(message: str, error: BaseException) -> str:
    return "\n".join([message, *getattr(error, "__notes__", ())])


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Stdout carries the result alone, whatever Ray, a native library or a reference.py prints."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
