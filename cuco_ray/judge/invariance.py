"""Batch invariance: a row's bits are the same in a part of a batch as in the whole."""

from collections.abc import Mapping
from types import ModuleType

import numpy as np

from cuco_ray.judge.arrays import Array, anywhere, count, decode
from cuco_ray.judge.cases import Case
from cuco_ray.judge.finding import Finding
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.workload import OutputSpec

Ranks = Mapping[int, Array]  # one output's bytes, by rank


def compare_rows(
    xp: ModuleType, name: str, spec: OutputSpec, whole: tuple[Case, Ranks], part: tuple[Case, Ranks]
) -> Finding | bool:
    """Whether the rows could be compared, or how they differ. They cannot if their values depend on the batch."""
    case = part[0]
    assert case.draw.cut is not None
    dim, size = case.draw.cut
    shapes = zip(spec.dimensions(whole[0].dims), spec.dimensions(case.dims), strict=True)
    axis = next((axis for axis, (old, new) in enumerate(shapes) if old != new), None)
    if axis is None or spec.valid_rows or not size:
        return False

    def by_row(case: Case, ranks: Ranks) -> list[Array]:
        """With the batch as the second axis, whether a rank holds it once, several times, or a share of it."""
        shape, rows = spec.dimensions(case.dims), case.dims[dim]
        arrays = [raw.view(f"u{ITEM_SIZES[spec.dtype]}").reshape(shape) for raw in ranks.values()]
        if shape[axis] * len(arrays) == rows:
            arrays = [xp.concatenate(arrays, axis)]
        inner = int(np.prod(shape[axis + 1 :]))
        return [array.reshape(-1, rows, inner) for array in arrays if array.shape[axis] % rows == 0]

    pairs = list(zip(by_row(*whole), by_row(*part), strict=False))
    for large, small in pairs:
        large = xp.ascontiguousarray(large[:, case.first_row : case.first_row + size])
        if large.shape != small.shape:
            return False
        if anywhere(large != small):
            before, now = (decode(xp, bits.reshape(-1).view("uint8"), spec.dtype) for bits in (large, small))
            if anywhere(~(xp.abs(now - before) <= 2 * (spec.atol + spec.rtol * xp.abs(before)))):
                return False
            return Finding(
                "not batch-invariant",
                f"{name} must be batch-invariant, but {count(large != small)} of {small.size} values have other bits "
                f"at {dim} = {size} than the same rows had, from row {case.first_row}, at {dim} = "
                f"{whole[0].dims[dim]}. Add each value's terms in an order that depends on neither size nor place.",
            )
    return bool(pairs)
