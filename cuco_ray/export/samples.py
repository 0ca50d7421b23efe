"""Inputs that an export checks itself with. Only the workload knows which are valid, so they are made here."""

from dataclasses import dataclass

import numpy as np

from cuco_ray.export.interface import Shape
from cuco_ray.judge.cases import CaseMaker
from cuco_ray.judge.plan import Draw
from cuco_ray.model.dtypes import ITEM_SIZES, is_float
from cuco_ray.model.workload import Workload

# Of each tensor only so many elements are kept, and then repeated. Primes, so that no layout hides a wrong offset.
_PERIODS = (8191, 8179, 8171, 8167, 8161, 8147, 8123, 8117)
_MOST_INDICES = 1 << 20  # wider integers may be offsets or permutations, which must stay whole
_MOST_MADE_BYTES = 32 << 20  # larger shapes borrow a smaller one's values where they can

Values = list[dict[str, bytes]]  # by rank, then by input


@dataclass(frozen=True)
class Sample:
    dims: tuple[int, ...]
    pieces: list[list[tuple[int, int]]]  # offset and length in the file, by rank, then by tensor


def make(workload: Workload, dims: list[str], shapes: tuple[Shape, ...]) -> tuple[bytes, list[list[Sample]]]:
    """The file, and each shape's samples: one at its largest sizes, then one at its smallest."""

    def ends(shape: Shape) -> list[tuple[int, ...]]:
        return list(dict.fromkeys(tuple(size.values[end] for size in shape.sizes) for end in (-1, 0)))

    def total_bytes(point: tuple[int, tuple[int, ...]]) -> int:
        named = dict(zip(dims, point[1], strict=True)) | {"ranks": point[0]}
        return point[0] * sum(spec.bytes(named) for spec in workload.inputs.values())

    has_indices = any(_is_index(spec.dtype) for spec in workload.inputs.values())
    data, offsets = bytearray(), dict[bytes, int]()
    latest: dict[int, Values] = {}
    samples = {}
    for point in sorted(
        {(shape.ranks, end) for shape in shapes for end in ends(shape)}, key=lambda p: (total_bytes(p), p)
    ):
        ranks, sizes = point
        if ranks not in latest or has_indices or total_bytes(point) <= _MOST_MADE_BYTES or not _is_rich(latest[ranks]):
            latest[ranks] = _values(workload, dict(zip(dims, sizes, strict=True)), ranks)
        for piece in (piece for own in latest[ranks] for piece in own.values()):
            if offsets.setdefault(piece, len(data)) == len(data):
                data += piece
        pieces = [[own.get(name, b"") for name in workload.inputs] for own in latest[ranks]]
        samples[point] = Sample(sizes, [[(offsets.get(piece, 0), len(piece)) for piece in own] for own in pieces])
    return bytes(data), [[samples[shape.ranks, end] for end in ends(shape)] for shape in shapes]


def _is_index(dtype: str) -> bool:
    return not is_float(dtype) and ITEM_SIZES[dtype] > 1


def _is_rich(values: Values) -> bool:
    return any(len(piece) >= min(_PERIODS) for own in values for piece in own.values())


def _values(workload: Workload, sizes: dict[str, int], ranks: int) -> Values:
    fixed = workload.model_copy(update={"shapes": {"sample": sizes}})
    case = CaseMaker(fixed, "sample", ranks, np, seed=0).case(Draw(0))
    kept = {
        name: ITEM_SIZES[spec.dtype] * (_MOST_INDICES if _is_index(spec.dtype) else _PERIODS[place % len(_PERIODS)])
        for place, (name, spec) in enumerate(workload.inputs.items())
    }
    return [{name: raw[: kept[name]].tobytes() for name, raw in own.items()} for own in case.inputs]
