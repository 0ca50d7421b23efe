"""The flaws that cost a kernel the most. A new one is a function of the evidence, and its place in `_LOOKS`."""

from collections.abc import Iterable, Sequence

from cuco_ray.judge.profile import traffic_flaws, waiting_flaws, work_flaws
from cuco_ray.judge.profile.evidence import Evidence
from cuco_ray.model.profile import Diagnosis

_MOST = 3
_LOOKS = (
    traffic_flaws.sent_twice,
    traffic_flaws.tiny_chunks,
    traffic_flaws.narrow_accesses,
    traffic_flaws.scattered_accesses,
    traffic_flaws.few_senders,
    traffic_flaws.ranks_take_turns,
    traffic_flaws.peers_in_turn,
    traffic_flaws.no_overlap,
    traffic_flaws.host_collectives,
    waiting_flaws.extra_tasks,
    waiting_flaws.late_rank,
    waiting_flaws.needless_barriers,
    waiting_flaws.local_barriers,
    waiting_flaws.many_fences,
    waiting_flaws.sleeps,
    waiting_flaws.sleepy_polls,
    waiting_flaws.many_launches,
    work_flaws.few_blocks,
    work_flaws.uneven_blocks,
    work_flaws.extra_work,
)
_LOOKS_ON_GPU = (
    traffic_flaws.no_overlap,
    traffic_flaws.host_collectives,
    waiting_flaws.extra_tasks,
    waiting_flaws.late_rank,
    waiting_flaws.many_launches,
    work_flaws.few_blocks,
)
# A flaw, and the others that it brings about. Those are left out, unless they cost far more than it could explain.
_SYMPTOMS = {
    "data sent twice": ("no overlap", "extra work", "tiny chunks", "peers in turn", "late rank"),
    "tiny chunks": (
        "extra work",
        "no overlap",
        "many launches",
        "many fences",
        "few senders",
        "local barriers",
        "peers in turn",
    ),
    "few senders": ("no overlap", "uneven blocks", "peers in turn", "extra work"),
    "ranks take turns": ("late rank", "needless barrier", "no overlap"),
    "peers in turn": ("no overlap", "many fences"),
    "late rank": (
        "too few blocks",
        "sleep",
        "no overlap",
        "extra work",
        "uneven blocks",
        "many launches",
        "ranks take turns",
    ),
    "needless barrier": ("many fences", "local barriers", "many launches"),
    "too few blocks": ("few senders", "no overlap", "peers in turn"),
    "too few threads": ("few senders", "no overlap", "peers in turn"),
}
_EXPLAINS = 3  # times its own cost
_OF_SMALL_SIZES = {"few senders", "uneven blocks"}  # as when all the data is one chunk
# A loop of one turn hides these.
_OF_LOOPS = {"data sent twice", "tiny chunks", "uncoalesced", "needless barrier", "many fences"}


def diagnose(evidence: Evidence) -> list[Diagnosis]:
    return dearest(found for look in (_LOOKS if evidence.trace.path else _LOOKS_ON_GPU) if (found := look(evidence)))


def beside_larger(own: Iterable[Diagnosis], larger: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Those of a tiny shape, less what is only due to its size, and then what a larger shape adds."""
    confirmed = {one.flaw for one in larger}
    kept = [one for one in own if one.flaw in confirmed or one.flaw not in _OF_SMALL_SIZES]
    known = {name for one in kept for name in (one.flaw, *_SYMPTOMS.get(one.flaw, ()))}
    return [*kept, *(one for one in larger if one.flaw in _OF_LOOPS - known)][:_MOST]


def dearest(diagnoses: Iterable[Diagnosis]) -> list[Diagnosis]:
    """Of several of one flaw, the first counts."""
    found: dict[str, Diagnosis] = {}
    for one in diagnoses:
        found.setdefault(one.flaw, one)
    for flaw, symptoms in _SYMPTOMS.items():
        if cause := found.get(flaw):
            for symptom in symptoms:
                if symptom in found and found[symptom].cost_us <= _EXPLAINS * cause.cost_us:
                    del found[symptom]
    return sorted(found.values(), key=lambda one: -one.cost_us)[:_MOST]
