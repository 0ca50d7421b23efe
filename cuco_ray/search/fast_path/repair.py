"""Lowering by an LLM: rewrite, build and verify, show what failed, and repair."""

from dataclasses import dataclass

from cuco_ray.frontends.cuda.analysis import analyze, indirect_uses, pasted_uses
from cuco_ray.frontends.cuda.syntax import Program
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.served import Served
from cuco_ray.model.source import read_directive
from cuco_ray.model.verdict import Verdict
from cuco_ray.search import blocks
from cuco_ray.search.design_space import conservative
from cuco_ray.search.fast_path.rendering import render
from cuco_ray.search.fast_path.rules import with_evolve_block, with_headers
from cuco_ray.search.protocols import Judge, LanguageModel, Prompt, PromptRefused, Reply
from cuco_ray.search.slow_path.edits import ReplyError, apply_reply
from cuco_ray.search.slow_path.prompts import Prompter, editable

REPAIRS = 4
MAX_CALLS_SHOWN = 20
ASSUMED = Served(models=(), context_tokens=32768, reply_tokens=8192)

# The model may change the whole file, so the user's own markers travel under another name.
_MARKER, _KEPT = "EVOLVE-BLOCK", "USER-BLOCK"


@dataclass(frozen=True)
class Attempt:
    source: str
    verdict: Verdict
    model: str


class Rewriter:
    def __init__(self, job: Job, hardware: Hardware, backend: CommBackend, served: Served | None) -> None:
        self._job, self._backend = job, backend
        self._system = Prompter(job, hardware, served or ASSUMED).system
        self._original = editable(with_headers(job.workload))
        self._their_blocks = _MARKER in job.workload.baseline

    async def run(self, llm: LanguageModel, judge: Judge, problem: str) -> Attempt:
        """The first attempt that is verified, or else the last. `problem` is why the rules did not do."""
        source = self._original.replace(_MARKER, _KEPT) if self._their_blocks else blocks.unmarked(self._original)
        failures = [problem]
        for _ in range(1 + REPAIRS):
            try:
                reply = await llm.complete(self._prompt(source, failures))
            except PromptRefused as refusal:
                return Attempt(source, Verdict.error("propose", "prompt refused", str(refusal)), "")
            try:
                source = _applied(source, reply)
                finished = with_evolve_block(source.replace(_KEPT, _MARKER))
                attempt = Attempt(finished, self._shortfall(source) or await judge(finished), reply.model)
            except (ReplyError, blocks.BlockError) as error:
                attempt = Attempt(source, Verdict.rejected("propose", "bad reply", str(error)), reply.model)
            if attempt.verdict.status != "rejected":
                break
            failures.append(diagnosis(attempt.verdict))
        return attempt

    def _prompt(self, source: str, failures: list[str]) -> Prompt:
        repairing = len(failures) > 1
        task = render(
            "lowering.md.j2",
            source=source,
            calls=analyze(source).calls[:MAX_CALLS_SHOWN],
            earlier=failures[:-1],
            problem=failures[-1],
            repairing=repairing,
            directive=conservative(self._backend),
            kernel=not self._job.workload.standalone,
            keep=_KEPT,
        )
        messages = ({"role": "system", "content": self._system}, {"role": "user", "content": task})
        return Prompt("repair" if repairing else "lowering", messages, temperature=0.2)

    def _shortfall(self, source: str) -> Verdict | None:
        """What the judge would accept, since it is correct, although it is no lowering."""
        left = [f"{call.op} on line {call.line}" for call in analyze(source).calls]
        program = Program(source)
        left += [mention.text for mention in indirect_uses(program)] + [name for _, name in pasted_uses(program)]
        if left:
            return Verdict.rejected("propose", "not lowered", f"the host still calls {', '.join(left[:8])}")
        if self._their_blocks and source.count(_KEPT) != self._original.count(_MARKER):
            return Verdict.rejected("propose", "markers", f"keep every {_KEPT}-START and {_KEPT}-END line")
        try:
            declared = read_directive(source)
        except ValueError as error:
            return Verdict.rejected("propose", "directive", str(error))
        if not self._job.workload.standalone and (declared is None or declared.backend != self._backend):
            return Verdict.rejected("propose", "directive", f"declare CUCO_DIRECTIVE({conservative(self._backend)});")
        return None


def diagnosis(verdict: Verdict) -> str:
    outcome = "was rejected" if verdict.status == "rejected" else "could not be judged"
    return f"It {outcome} at the {verdict.stage} stage ({verdict.cause}): {verdict.message}"


def _applied(source: str, reply: Reply) -> str:
    if reply.truncated:
        raise ReplyError("truncated", "the reply is truncated at the token limit; write less, or use edits")
    return blocks.unmarked(apply_reply(blocks.marked(source), blocks.unmarked(reply.text)))
