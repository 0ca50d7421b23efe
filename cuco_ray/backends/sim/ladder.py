"""Smaller shapes that resemble a listed one."""

import math
from collections.abc import Mapping, Sequence

from cuco_ray.model.job import Job
from cuco_ray.model.workload import Range, Workload

MINIATURE_BYTES = 192 << 10

Dims = dict[str, int]


class Ladder:
    """Its rungs lead up to `top`, a setting of a listed shape, and share its remainders by ever higher powers of two.

    A kernel may count on what its listed shapes have in common. So where there is a `sim` shape, no rung is below it,
    and each keeps the factors that all listed sizes have. Factors that the kernel tests for are kept too.
    """

    def __init__(
        self,
        workload: Workload,
        listed: Mapping[str, Mapping[str, int | Range]],
        name: str,
        ranks: int,
        top: Dims | None = None,
        tested: Sequence[int] = (),
    ) -> None:
        self.name, self.ranks = name, ranks
        self._workload, self._listed, self._tested = workload, listed, tested
        self.top = top or {dim: _largest(size) for dim, size in listed[name].items()}
        self.ranges = {dim: size for dim, size in listed[name].items() if isinstance(size, Range)}
        powers = range(max(self.top.values(), default=0).bit_length() + 1)
        rungs = [{dim: self.size(dim, 1 << power) for dim in self.top} for power in powers]
        self.rungs = [rung for rung in rungs if self.bytes(rung) < math.inf]

    def within(self, limit: float) -> Dims:
        """The highest rung with at most so many bytes on a rank, or else the lowest."""
        return [self.rungs[0], *(rung for rung in self.rungs if self.bytes(rung) <= limit)][-1]

    def size(self, dim: str, power: int, least: int = 1) -> int:
        size, own = self.top[dim], self.ranges.get(dim)
        factors = [math.gcd(size, self.ranks), own.step if own else 1]
        factors += [math.gcd(size, constant) for constant in self._tested if 0 < constant <= power]
        if "sim" in self._listed:
            sizes = [shape[dim] for shape in self._listed.values()]
            factors.append(
                math.gcd(*(n for one in sizes for n in (one.values[:2] if isinstance(one, Range) else [one])))
            )
            least = max(least, _largest(self._listed["sim"][dim]))
        least = max(least, own.min if own else 0)
        return min(size, least + (size - least) % math.lcm(power, *filter(None, factors)))

    def bytes(self, dims: Dims) -> float:
        """On a rank. Infinite if the workload's expressions refuse the sizes."""
        specs, dims = self._workload.tensors.values(), dims | {"ranks": self.ranks}
        try:
            valid = all(size >= 0 for spec in specs for size in spec.dimensions(dims))
        except ValueError:
            return math.inf
        return sum(spec.bytes(dims) for spec in specs) if valid else math.inf


def with_sim_shape(job: Job, ranks: int) -> Job:
    """For a workload that lists none: a miniature of its first timed shape."""
    workload = job.workload
    ladder = Ladder(workload, workload.shapes, job.shapes[0], math.lcm(ranks, *workload.ranks))
    sizes: dict[str, int | Range] = {**ladder.within(MINIATURE_BYTES)}
    sizes |= {dim: own.model_copy(update={"max": sizes[dim]}) for dim, own in ladder.ranges.items()}
    return job.model_copy(update={"workload": workload.model_copy(update={"shapes": workload.shapes | {"sim": sizes}})})


def _largest(size: int | Range) -> int:
    return size.values[-1] if isinstance(size, Range) else size
