"""The commands and their flags. Each flag has the name of the API's keyword."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import cuco_ray
from cuco_ray.errors import InputError

_DESCRIPTION = """\
Searches for a faster version of a multi-GPU CUDA step, one that communicates
from inside its kernels, and judges every candidate before it reports a gain."""

_EPILOG = """\
start with:
  cuco-ray doctor                 what works on this machine
  cuco-ray run gemm_allgather     search a built-in workload
  cuco-ray init my_step           begin a workload of your own

built-in workloads:
  {built_in}

exit status: 0 done or accepted, 1 rejected, 2 could not do the job"""


def _hint(word: str, known: Iterable[str]) -> str:
    from cuco_ray.reading.text import closest  # too slow to import for --help

    bare = {name.lstrip("-"): name for name in known}
    match = closest(word.lstrip("-"), bare)
    return f". Did you mean {bare[match]}?" if match else ""


_ARGUMENTS: dict[str, dict[str, Any]] = {
    "workload": {"metavar": "WORKLOAD", "help": "a built-in name, a folder, a PyTorch step's .py, or an MPI program"},
    "file": {"metavar": "FILE", "help": "a .cu file"},
    "file_or_workload": {"metavar": "FILE|WORKLOAD", "help": "any CUDA source, or a workload"},
    "run": {"metavar": "DIR", "help": "a run's folder or URI"},
    "run_or_workload": {"metavar": "RUN|WORKLOAD", "help": "a run's folder or URI, or the workload of FILE"},
    "[file]": {"metavar": "FILE", "nargs": "?", "help": "a .cu file to judge and export"},
    "[file]:profile": {"metavar": "FILE", "nargs": "?", "help": "a .cu file (default: the baseline)"},
    "--name": {"metavar": "NAME", "help": "the package's name (default: the workload's)"},
    "folder": {"metavar": "DIR", "help": "the folder to create"},
    "--config": {"metavar": "FILE", "help": "a YAML file of settings, over the workload's own; flags override it"},
    "--backend": {
        "metavar": "auto|cuda|sim",
        "type": str.lower,
        "default": "auto",
        "help": "GPUs or the CPU simulator (default: GPUs if there are any)",
    },
    "--shape": {
        "metavar": "SHAPE",
        "action": "append",
        "help": "a name, or sizes such as tokens=512; repeat it for a geometric mean",
    },
    "--ranks": {"metavar": "N", "type": int, "help": "the rank count (default: the workload's first)"},
    "--sms": {"metavar": "N", "type": int, "help": "a budget of SMs for each rank (default: all)"},
    "--candidates": {"metavar": "N", "type": int, "help": "stop at this total of candidates"},
    "--islands": {"metavar": "N", "type": int, "help": "populations that evolve side by side"},
    "--llm": {"metavar": "URL", "help": "http://HOST:PORT/v1, vllm:MODEL, dir:PATH or replay:PATH (default: none)"},
    "--model": {"metavar": "NAME", "help": "the model's name, or several with commas (default: the one served)"},
    "--seed": {"metavar": "N", "type": int, "help": "seeds the search's random choices"},
    "--address": {"metavar": "RAY", "help": "a Ray cluster, such as auto or HOST:6379 (default: this machine)"},
    "--comm": {
        "metavar": "lsa|gin",
        "type": str.lower,
        "required": True,
        "help": "the device API to lower to",
    },
    "--plain": {"action": "store_true", "help": "only replace the NCCL calls, and fuse nothing"},
    "--arch": {"metavar": "SM", "type": str.lower, "default": "sm_90a", "help": "the GPU's (default: sm_90a, Hopper)"},
    "--from": {"dest": "source", "metavar": "FILE", "help": "your CUDA or PyTorch source; FILE:NAME picks the step"},
    "--from:run": {"dest": "from_run", "metavar": "RUN", "help": "take an earlier run's best kernels as seeds"},
    "--define": {
        "dest": "defines",
        "metavar": "NAME[=VALUE]",
        "action": "append",
        "default": [],
        "help": "a macro that your build defines",
    },
    "--force": {"action": "store_true", "help": "go on although the workload or the hardware has changed"},
    "--full": {"action": "store_true", "help": "try every path on all GPUs and nodes, in up to five minutes"},
    "--json": {"action": "store_true", "help": "print one JSON object and nothing else on stdout"},
}

_SHORT = {"--define": ["-D"]}
_JUDGING = "--backend --shape --ranks --sms --config"

# name: what it does, its arguments, and what -o names
COMMANDS: dict[str, tuple[str, str, dict[str, Any] | None]] = {
    "run": (
        "lower a workload to device code, then search for a faster kernel",
        f"workload {_JUDGING} --candidates --islands --llm --model --seed --from:run --address",
        {"metavar": "DIR", "help": "the run's new folder, or a URI (default: under runs/)"},
    ),
    "resume": ("go on with a run", "run --candidates --config --llm --model --address --force", None),
    "eval": ("judge one kernel: build, check and time it", f"workload file {_JUDGING} --address", None),
    "profile": (
        "show where a step's time goes, and what to do about it",
        f"workload [file]:profile {_JUDGING}",
        {"metavar": "TRACE.json", "help": "a trace to write, for ui.perfetto.dev"},
    ),
    "build": ("compile one kernel for a GPU, without one", "workload file --arch --config", None),
    "analyze": ("list the host NCCL calls, and the fusion rules that fit them", "file_or_workload --ranks", None),
    "transform": (
        "lower the baseline to device code, fused where a rule fits, and judge it",
        "workload --comm --plain --backend --shape --ranks --config --llm --model",
        {"metavar": "FILE", "required": True, "help": "the kernel to write"},
    ),
    "status": ("show how far a run is", "run", None),
    "report": (
        "write a run's report, also while it goes on",
        "run",
        {"metavar": "FILE", "help": "the page to write (default: report.html in the run's folder)"},
    ),
    "export": (
        "write a run's winner, or a kernel that passes the judge, as a package",
        f"run_or_workload [file] --name {_JUDGING} --address",
        {"metavar": "DIR", "help": "the folder to create (default: export/ in the run's folder, or NAME)"},
    ),
    "init": ("write a small workload that already runs, and a config", "folder --from --ranks --define", None),
    "mcp": (
        "serve the judge to a coding agent, over stdio",
        f"workload {_JUDGING}",
        {"metavar": "DIR", "help": "the run that gets its submissions, new or not (default: under runs/)"},
    ),
    "doctor": (
        "check this machine, or a cluster, and name each cure",
        "--full --config --llm --model --address",
        {"metavar": "FILE", "help": "what --full writes, to attach to a report (default: cuco-ray-doctor-TIME.json)"},
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removesuffix('.')}{'' if message[-1] == '?' else '.'} See `{self.prog} --help`.")


def parse(words: list[str]) -> argparse.Namespace:
    """Raises InputError, or exits after --help and --version."""
    # The loader could list these too, but it imports pydantic.
    built_in = sorted(path.parent.name for path in Path(cuco_ray.__file__).parent.glob("workloads/*/workload.yaml"))
    root = _Parser(
        prog="cuco-ray",
        description=_DESCRIPTION,
        epilog=_EPILOG.format(built_in="\n  ".join(built_in)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    root.add_argument("--version", action="version", version=f"cuco-ray {cuco_ray.__version__}")
    commands = root.add_subparsers(dest="command", metavar="COMMAND", title="commands", required=True)
    for name, (summary, names, output) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.allow_abbrev = False
        for argument in (*names.split(), "--json"):
            command.add_argument(
                *_SHORT.get(argument, ()), argument.partition(":")[0].strip("[]"), **_ARGUMENTS[argument]
            )
        if output:
            command.add_argument("-o", "--out", **output)

    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        root.error(f"{words[0]!r} is not one of {', '.join(COMMANDS)}{_hint(words[0], COMMANDS)}")
    arguments, unknown = root.parse_known_args(words or ["--help"])
    if len(unknown) == 1 and unknown[0][:1] != "-" and getattr(arguments, "file", "") is None:
        arguments.file = unknown.pop()  # argparse gives up on an optional FILE at the first flag
    if unknown:
        command = commands.choices[arguments.command]
        flags = [
            name.partition(":")[0]
            for name in f"{COMMANDS[arguments.command][1]} --json --out".split()
            if name[0] == "-"
        ]
        hint = _hint(unknown[0].partition("=")[0], flags) if unknown[0].startswith("-") else ""
        command.error(f"{arguments.command} does not take {unknown[0]}{hint}")
    return arguments
