"""The way from a baseline to a starting point. Only what the judge accepts leaves it."""

from typing import Literal

from cuco_ray.frontends.cuda.analysis import analyze
from cuco_ray.model.base import Record
from cuco_ray.model.directive import CommBackend
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.served import Served
from cuco_ray.model.verdict import Verdict
from cuco_ray.search import design_space
from cuco_ray.search.fast_path.members import Unlowerable
from cuco_ray.search.fast_path.repair import Rewriter, diagnosis
from cuco_ray.search.fast_path.rules import MAILBOX_KIB, lower_by_rules, with_headers
from cuco_ray.search.protocols import Judge, LanguageModel


class Lowering(Record):
    backend: CommBackend
    verdict: Verdict  # on the source, or else the last failure
    source: str | None = None  # only if it is verified
    method: Literal["rules", "llm"] | None = None
    model: str = ""
    rules: tuple[str, ...] = ()  # the fusion rules that wrote it
    not_fused: tuple[str, ...] = ()  # why none did
    message: str = ""  # which call could not be lowered, and why

    @property
    def ok(self) -> bool:
        return self.source is not None


async def fast_path(
    job: Job, hardware: Hardware, judge: Judge, llm: LanguageModel | None, served: Served | None = None
) -> list[Lowering]:
    """A lowering for each backend that is worth searching; if there is none, one that says why."""
    backends = design_space.backends(hardware) or ("lsa",)
    return [await lower(job, hardware, judge, llm, backend, served) for backend in backends]


async def lower(
    job: Job,
    hardware: Hardware,
    judge: Judge,
    llm: LanguageModel | None,
    backend: CommBackend,
    served: Served | None = None,
) -> Lowering:
    """`served` sizes the prompts. ReplyPending and SetupError pass through."""
    if reason := design_space.refused(hardware).get(backend):
        return Lowering(backend=backend, verdict=Verdict.rejected("contract", "directive", reason), message=reason)
    source = with_headers(job.workload)
    analysis = analyze(source)
    if not analysis.calls and not analysis.warnings:
        return _refused(backend, "The baseline has no host NCCL call that moves data.")

    calls = ", ".join(f"{call.op} on line {call.line}" for call in analysis.calls[:8])
    lowering = await _by_rules(job, judge, backend, calls)
    if lowering.ok or lowering.verdict.status == "error":
        return lowering
    problem = lowering.message
    if source != job.workload.baseline:
        problem += "\nLine numbers count the headers that call NCCL as part of the baseline."
    if llm is None:
        return lowering.model_copy(update={"message": f"{problem}\nWith --llm, a model would try."})

    attempt = await Rewriter(job, hardware, backend, served).run(llm, judge, problem)
    if attempt.verdict.ok:
        return Lowering(
            backend=backend, verdict=attempt.verdict, source=attempt.source, method="llm", model=attempt.model
        )
    message = f"{problem}\nThe model's last rewrite failed too. {diagnosis(attempt.verdict)}"
    return Lowering(backend=backend, verdict=attempt.verdict, model=attempt.model, message=message)


async def _by_rules(job: Job, judge: Judge, backend: CommBackend, calls: str) -> Lowering:
    if job.workload.standalone:
        return _refused(backend, f"{calls} cannot be lowered by rules, which need the kernel contract (docs/mpi.md).")
    try:
        tries = attempts(job, backend)
    except Unlowerable as error:
        return _refused(backend, f"{error}.")
    for sources in tries:
        for source in sources:
            verdict = await judge(source)
            if not verdict.ok:
                break
        else:
            return Lowering(backend=backend, verdict=verdict, source=source, method="rules")
        if verdict.status == "error" or verdict.stage in ("contract", "build"):
            break
    return Lowering(backend=backend, verdict=verdict, message=f"The rules rewrote {calls}. {diagnosis(verdict)}")


def attempts(job: Job, backend: CommBackend) -> list[list[str]]:
    """In order of preference. An attempt yields its last source if the judge accepts each in turn."""
    # Direct access takes it that all ranks pass the same offsets. Staging takes nothing for granted.
    direct, staged = (lower_by_rules(job.workload, backend, direct=direct) for direct in (True, False))
    has_windows = "scratch" in direct or not all(spec.ordinary for spec in job.workload.tensors.values())
    if direct == staged or not has_windows:
        return [[staged]]
    # The mailbox needs no offsets, so it hides wrong ones. The form without it goes first, since a run keeps whatever
    # the judge accepts as a candidate.
    revealing = lower_by_rules(job.workload, backend, mailbox=False) if _may_fit_mailbox(job) else direct
    return [[direct] if revealing == direct else [revealing, direct], [staged]]


def _may_fit_mailbox(job: Job) -> bool:
    """Whether the judge may see only messages that are small enough for it."""
    dims = [job.workload.largest_dims(shape, job.ranks) for shape in job.shapes]
    largest = max(spec.bytes(sizes) for sizes in dims for spec in job.workload.tensors.values())
    return job.backend == "sim" or largest <= job.ranks * MAILBOX_KIB * 1024


def _refused(backend: CommBackend, message: str) -> Lowering:
    return Lowering(backend=backend, verdict=Verdict.rejected("propose", "not lowered", message), message=message)
