"""The judge as tools for a coding agent, over MCP."""

import asyncio
import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import cuco_ray
from cuco_ray import config as configs
from cuco_ray import jobs, workloads
from cuco_ray.backends import process
from cuco_ray.backends.cascade import Cascade
from cuco_ray.errors import CucoError, InputError, SetupError
from cuco_ray.model.served import Served
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.model.source import plain_spaces
from cuco_ray.model.verdict import Verdict
from cuco_ray.reading.text import suggestion
from cuco_ray.run import single, submission
from cuco_ray.run.pool import kind_of
from cuco_ray.search.slow_path import reference
from cuco_ray.search.slow_path.prompts import Prompter
from cuco_ray.store import folder

_INSTRUCTIONS = """\
Make one multi-GPU CUDA step faster. Read `describe` first. Start from what `transform` gives, improve it with
`profile`, `time` and `check`, and `submit` each kernel that gains. Give a kernel as `source`, or as the full path of a
.cu `file`. The first call may take a minute."""
_TOOLS = ("describe", "part", "transform", "build", "time", "profile", "check", "submit")
_EXPECTED_VALUE = re.compile(r", not -?(\d[\d.]*(e[-+]\d+)?|nan|inf)\b")


def serve_mcp(
    workload: jobs.WorkloadSource,
    *,
    out: str | Path | None = None,
    backend: str = "auto",
    shape: jobs.Names = None,
    ranks: int | None = None,
    sms: int | None = None,
    config: configs.Source = None,
) -> None:
    """Serve on stdin and stdout until the client leaves. What it submits goes into the run at `out`, new or not."""
    try:
        from mcp.server.mcpserver import MCPServer
        from mcp.server.mcpserver.exceptions import ToolError
    except ImportError:
        raise SetupError("This needs the MCP library: pip install 'cuco-ray[mcp]'") from None

    with contextlib.redirect_stdout(sys.stderr):
        tools = Tools(workload, out, config, backend=backend, shape=shape, ranks=ranks, sms=sms)
    turn = threading.Lock()  # an evaluator takes one kernel at a time, and other work would show in its times

    def served(tool: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(tool)
        def call(**arguments: Any) -> Any:
            try:
                with turn:
                    return tool(**arguments)
            except CucoError as error:
                raise ToolError(str(error)) from None

        return call

    server = MCPServer("cuco-ray", instructions=_INSTRUCTIONS, version=cuco_ray.__version__, log_level="WARNING")
    for name in _TOOLS:
        server.tool()(served(getattr(tools, name)))
    with tools.resources:
        server.run()


class Tools:
    """Their docstrings are what the agent reads."""

    def __init__(
        self, workload: jobs.WorkloadSource, out: str | Path | None, config: configs.Source, **how: Any
    ) -> None:
        self.resources = contextlib.ExitStack()
        self._config = configs.load(config, workload=workload)
        self._job = jobs.make_job(workload, self._config, address="local", **how)
        workloads.require_filled(self._job.workload)
        process.require(self._job.sandbox)
        self._facts = {"source": jobs.location(workload), "config_file": jobs.file_of(config), "config": self._config}
        self._out = out or jobs.default_folder(self._job)
        if folder.has_run(self._out):
            with folder.read(self._out) as run:
                recorded = run.job()
            now = self._job.model_dump(include={"sandbox", "nccl_env"} | ({"parts"} if recorded.parts else set()))
            if changed := [name for name, value in recorded if name not in now and value != getattr(self._job, name)]:
                raise InputError(f"The run in {self._out} has another {', '.join(changed)}. Choose another --out.")
            self._job = self._job.model_copy(update={"parts": recorded.parts})

    @functools.cached_property
    def _cascade(self) -> Cascade:
        """Started late, since a client waits only seconds for its first answer."""
        return self.resources.enter_context(Cascade(self._job))

    def describe(self) -> str:
        """The task: the step and its baseline, the hardware, the contract that a kernel keeps, and the parts."""
        hardware, unlimited = self._cascade.hardware, Served(models=(), context_tokens=1 << 30, reply_tokens=0)
        text = Prompter(self._job, hardware, unlimited).system
        for name, page in reference.pages(self._job, hardware).items():
            title = page.partition("\n")[0]
            text = text.replace(page, f'{title}\n\nThe tool `part` with the name "{name}" has its reference.\n')
        return text[text.index("\n# ") + 1 :]  # its opening is for a model that has no tools

    def part(self, name: str) -> str:
        """The reference of a part that `describe` lists, or the text of any other header <cuco_ray/NAME.cuh>."""
        texts = {Path(path).stem: text for path, text in self._job.parts.items()}
        texts |= reference.pages(self._job, self._cascade.hardware)
        if Path(name).stem not in texts:
            raise InputError(f"There is no part {name!r}. {suggestion(name, texts)}")
        return texts[Path(name).stem]

    def transform(self, comm: Literal["lsa", "gin"] = "lsa") -> dict[str, Any]:
        """A kernel to start from: the baseline with its NCCL calls on the device, fused where a rule fits."""
        trial = single.lower_here(self._cascade, LlmSettings(), comm)
        return (
            _shown(trial.verdict)
            | trial.model_dump(include={"rules", "not_fused"})
            | {"source": trial.candidate.source}
        )

    def build(self, source: str = "", file: str = "", arch: str = "sm_90a") -> dict[str, Any]:
        """Compile a kernel with nvcc: its errors, or its registers, shared memory and spills. Needs no GPU."""
        return single.build_here(self._job, _kernel(source, file), arch).model_dump(mode="json")

    def time(self, source: str = "", file: str = "") -> dict[str, Any]:
        """A quick check, and a provisional speed-up over the baseline. A gain needs ci[0] above 1."""
        return _shown(self._cascade.judge(_kernel(source, file), "quick"))

    def profile(self, source: str = "", file: str = "") -> dict[str, Any]:
        """Where a kernel's time goes: its share of the bound, link traffic, each rank's timeline, and diagnoses, of
        which to act on the first. With no kernel: the baseline's compute and communication, and the bound."""
        found = self._cascade.profile(_kernel(source, file) if source or file else None)
        return _shown(found) if isinstance(found, Verdict) else found[0].model_dump(mode="json")

    def check(self, source: str = "", file: str = "") -> dict[str, Any]:
        """The full check: races, deadlocks and wrong values at every size and rank count. Records nothing."""
        return _shown(self._cascade.judge(_kernel(source, file), "full"))

    def submit(self, source: str = "", file: str = "", idea: str = "") -> dict[str, Any]:
        """Judge a kernel afresh and record it, with a line on its idea. Only the figure under `best` may be quoted."""
        kernel, cascade = _kernel(source, file), self._cascade
        with contextlib.closing(folder.RunFolder(self._out, "resume" if folder.has_run(self._out) else "new")) as run:
            if (before := run.journal.hardware()) is None:
                run.journal.add_facts(job=self._job, hardware=cascade.hardware, **self._facts)
            elif kind_of(before) != kind_of(cascade.hardware):
                raise InputError(f"The run in {run.out} began on other hardware. Start the server with another --out.")
            trial, result = asyncio.run(submission.submit(run, cascade, self._config, kernel, idea))
        best = result.best.model_dump(mode="json", include={"id", "speedup", "ci", "verified"})
        return _shown(trial.final or trial.verdict) | {"id": trial.candidate.id, "best": best, "out": result.out}


def _kernel(source: str, file: str) -> str:
    if bool(source) == bool(file) or (file and Path(file).suffix.lower() != ".cu"):
        raise InputError("Give either the kernel's text as `source`, or the path of a .cu file as `file`.")
    return workloads.read_source(file) if file else plain_spaces(source.encode(errors="replace").decode())


def _shown(verdict: Verdict) -> dict[str, Any]:
    """Without the reference's value that a message may quote."""
    shown = verdict.model_dump(mode="json", exclude={"source_hash", "judge_version", "covered", "seconds", "profile"})
    shown["projection"] = verdict.projection and verdict.projection.model_dump()
    return shown | {"message": _EXPECTED_VALUE.sub("", verdict.message)}
