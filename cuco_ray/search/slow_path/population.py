"""The accepted kernels that an island breeds from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

from cuco_ray.model.candidate import Candidate
from cuco_ray.model.directive import Directive
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.slow_path.fingerprint import structure

Cell = tuple[str, str, str, str]  # a directive without its granularity

_SETTINGS_KEPT = 3  # of one structure, so that there is a fallback if the best fails a deeper check
_LEAST_SHARE = 0.25  # of the best speed, so that an untimed kernel has a chance


def cell_of(directive: Directive) -> Cell:
    return directive.backend, directive.issuer, directive.placement, directive.sync_scope


@dataclass(frozen=True)
class Member:
    candidate: Candidate
    verdict: Verdict

    @property
    def id(self) -> int:
        return self.candidate.id

    @property
    def score(self) -> float:
        """For ordering accepted kernels: one that could not be timed comes last."""
        return self.verdict.score or 0.0

    @cached_property
    def structure(self) -> str:
        return structure(self.candidate.source)


class Population:
    """Bounded, but starting points, the champion and the archive's best of each directive always stay."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._members: dict[int, Member] = {}
        self._ranked: list[Member] | None = None

    def add(self, member: Member) -> None:
        self._members[member.id] = member
        self._ranked = None
        self._evict()

    def remove(self, candidate_id: int) -> None:
        if self._members.pop(candidate_id, None):
            self._ranked = None

    def get(self, candidate_id: int | None) -> Member | None:
        return None if candidate_id is None else self._members.get(candidate_id)

    @property
    def members(self) -> list[Member]:
        """Fastest first."""
        if self._ranked is None:
            self._ranked = sorted(self._members.values(), key=lambda member: (-member.score, member.id))
        return self._ranked

    @property
    def champion(self) -> Member | None:
        """Only a kernel that has passed the full check can be."""
        return next((member for member in self.members if member.score and member.verdict.depth != "quick"), None)

    def archive(self) -> dict[Cell, Member]:
        best: dict[Cell, Member] = {}
        for member in self.members:
            if member.candidate.directive:
                best.setdefault(cell_of(member.candidate.directive), member)
        return best

    def distinct(self) -> list[Member]:
        """The best of each structure, fastest first. The baseline counts only where it is the sole starting point."""
        seeded = any(m.candidate.island is None and m.candidate.origin != "baseline" for m in self.members)
        best: dict[str, Member] = {}
        for member in self.members:
            if not (seeded and member.candidate.origin == "baseline"):
                best.setdefault(member.structure, member)
        return list(best.values())

    def _evict(self) -> None:
        spared = {member.id for member in (*self.archive().values(), self.champion) if member}
        counts: dict[str, int] = {}
        kept = []
        for member in self.members:
            counts[member.structure] = count = counts.get(member.structure, 0) + 1
            in_reach = len(counts) <= self._size and count <= _SETTINGS_KEPT
            if in_reach or member.id in spared or member.candidate.island is None:
                kept.append(member)
        self._ranked, self._members = kept, {member.id: member for member in kept}


def draw(scores: Sequence[float], selection: float, rng: Random) -> int:
    """An index into falling scores, by a power law over both rank and speed: in a short list, rank says little."""
    shares = [max(score / (scores[0] or 1), _LEAST_SHARE) for score in scores]
    return rng.choices(range(len(scores)), [(share**2 / rank) ** selection for rank, share in enumerate(shares, 1)])[0]
