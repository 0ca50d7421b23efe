"""How much of the check plan a GPU can afford. The cost is bounded by the size of all ranks' tensors."""

from cuco_ray.backends.cuda.batches import chance
from cuco_ray.judge import plan
from cuco_ray.model.job import Job
from cuco_ray.model.verdict import Depth

SMALL_BYTES = 64 << 20
OTHER_RANKS_BYTES = 256 << 20
OTHER_SHAPE_BYTES = 1 << 30
SWEEP_BYTES = 8 << 30
FEWEST_SIZES, MOST_SIZES = 32, 256


def checks(job: Job, source: str, depth: Depth) -> list[plan.Check]:
    """Those that `depth` adds."""
    ranks, shapes = job.ranks, job.workload.shapes
    others: list[str] = []
    for name, dims in shapes.items():
        if size(job, name, ranks) <= OTHER_SHAPE_BYTES and dims not in (shapes[n] for n in (*job.shapes, *others)):
            others.append(name)
    reach = plan.Reach(
        ranks,
        timed=job.shapes,
        others=tuple(others),
        small=shape_within(job, SMALL_BYTES, ranks),
        other_ranks={n: shape_within(job, OTHER_RANKS_BYTES, n) for n in job.workload.ranks if n != ranks},
        sweep={n: max(FEWEST_SIZES, min(MOST_SIZES, SWEEP_BYTES // (size(job, n, ranks) + 1))) for n in shapes},
        cheap_steps=True,
    )
    return [check for check in plan.checks(job, source, reach, chance) if check.depth == depth]


def size(job: Job, shape: str, ranks: int) -> int:
    return job.workload.bytes_per_rank(shape, ranks) * ranks


def shape_within(job: Job, limit: int, ranks: int) -> str:
    """The first timed shape if it is small enough, else the largest that is, else the smallest of all."""
    if size(job, job.shapes[0], ranks) <= limit:
        return job.shapes[0]
    by_size = sorted(job.workload.shapes, key=lambda shape: size(job, shape, ranks))
    return [by_size[0], *(shape for shape in by_size if size(job, shape, ranks) <= limit)][-1]
