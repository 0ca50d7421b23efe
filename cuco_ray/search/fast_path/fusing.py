"""The fast path's second stage under the judge: fused kernels where rules fit, and the plain lowering behind them."""

import math
from collections.abc import Callable

from cuco_ray.model.directive import CommBackend
from cuco_ray.model.hardware import Hardware
from cuco_ray.model.job import Job
from cuco_ray.model.served import Served
from cuco_ray.model.source import read_knobs, with_knobs
from cuco_ray.search import design_space
from cuco_ray.search.fast_path.fusion import Design, Plan, plan
from cuco_ray.search.fast_path.lowering import Lowering, lower
from cuco_ray.search.protocols import Judge, LanguageModel


def planned(job: Job, backend: CommBackend) -> Plan:
    """For the job's first shape, unless that is only the simulator's."""
    return plan(job.workload, backend, job.ranks, next((name for name in job.shapes if name != "sim"), "default"))


async def judged(design: Design, backend: CommBackend, judge: Judge) -> Lowering:
    source = design.source
    verdict = await judge(source)
    # Peers that add into one inbox round more often than a tight tolerance may allow.
    exact = with_knobs(source, {knob.name: 1 for knob in read_knobs(source) if knob.name.endswith("_chain")})
    if verdict.status == "rejected" and verdict.stage in ("check", "simulate") and exact != source:
        source, verdict = exact, await judge(exact)
    if verdict.ok:
        return Lowering(backend=backend, verdict=verdict, source=source, method="rules", rules=design.rules)
    message = f"The judge did not accept the kernel of {', '.join(design.rules)}: {verdict.message}"
    return Lowering(backend=backend, verdict=verdict, message=message)


async def best(
    job: Job,
    hardware: Hardware,
    judge: Judge,
    llm: LanguageModel | None,
    backend: CommBackend,
    served: Served | None = None,
    *,
    quick: Judge | None = None,
    ahead: Callable[[str], object] = lambda source: None,
) -> Lowering:
    """The first fused kernel that the judge accepts, or the fastest where times are measured. Else the plain one.

    With `quick`, a cheaper judge, only kernels that it finds fast enough to win go on to `judge`.
    `ahead` hears of each fused kernel before the first is judged.
    """
    if backend in design_space.refused(hardware):
        return await lower(job, hardware, judge, llm, backend, served)
    found, tried, fused = planned(job, backend), [], None
    for design in found.designs:
        ahead(design.source)
    # No score is above the measured speed-up. A kernel with no quick time may have any.
    most = [(quick and (await quick(design.source)).speedup) or math.inf for design in found.designs]
    for design, speedup in sorted(zip(found.designs, most, strict=True), key=lambda pair: -pair[1]):
        if fused and speedup <= _score(fused):
            break
        tried.append(attempt := await judged(design, backend, judge))
        if attempt.ok and (attempt.verdict.timing != "measured" or attempt.verdict.ci is None):
            return attempt
        fused = max((each for each in tried if each.ok), key=_score, default=None)
    if fused and quick and not _is_faster(await lower(job, hardware, quick, None, backend), fused):
        return fused
    plain = await lower(job, hardware, judge, None if fused else llm, backend, served)
    reasons = [each.message for each in tried] or [str(finding) for finding in found.findings]
    if fused:
        if not _is_faster(plain, fused):
            return fused
        ours = _score(fused)
        where = "here" if ours == fused.verdict.speedup else "on the real link, as modelled"
        reasons = [f"The kernel of {', '.join(fused.rules)} is slower {where}, at {ours:.2f}×."]
    return plain.model_copy(update={"not_fused": tuple(reasons)})


def _score(lowering: Lowering) -> float:
    return lowering.verdict.score or 0


def _is_faster(plain: Lowering, fused: Lowering) -> bool:
    """Clearly so: by the low end of its interval."""
    return plain.verdict.ci is not None and plain.verdict.scored(plain.verdict.ci[0]) > _score(fused)
