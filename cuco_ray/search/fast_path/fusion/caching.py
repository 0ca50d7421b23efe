"""What of a chain stays in L2 while a block works on a piece, and what only passes through."""

from cuco_ray.codegen.domain import ONE, ZERO, count
from cuco_ray.model.dtypes import ITEM_SIZES
from cuco_ray.model.size import Size
from cuco_ray.search.fast_path.fusion import indexing
from cuco_ray.search.fast_path.fusion.chain import Chain
from cuco_ray.search.fast_path.fusion.step import RANKS

PIECE_KIB = (64, 96, 128, 192, 256, 384, 512)
_KEPT_KIB = 100  # by each of an H100's some 300 blocks, so that a third of its L2 is left
_STREAMING_BYTES = 8 << 20  # a chain that touches less fits in L2 whole


def footprint(chain: Chain) -> Size:
    """The bytes that all pieces together touch."""
    step, touched = chain.step, dict[str, Size]()
    for move in chain.moves.values():
        touched |= {move.send.buffer: move.sent, move.recv.buffer: move.received}
    for at, member in chain.members.items():
        visited = count(indexing.sizes(member.loop.extents))
        for name in sorted((step.reads[at] | step.writes[at]) - touched.keys()):
            touched[name] = min(step.elements(name), visited, key=step.domain.typical)
    return sum((size * ITEM_SIZES[step.buffers[name].dtype] for name, size in touched.items()), ZERO)


def piece_kib(chain: Chain, kept: int) -> int:
    """The largest piece whose part of those `kept` bytes stays in L2."""
    touched = chain.step.domain.typical(footprint(chain))
    return max((kib for kib in PIECE_KIB if kib * kept <= _KEPT_KIB * touched), default=PIECE_KIB[0])


def prefetched(chain: Chain) -> dict[str, bool]:
    """The buffers that come from memory, of which each piece loads one stretch of each share; True if several."""
    step, domain, found, written = chain.step, chain.step.domain, {}, set[str]()
    for at in chain.nodes:
        member = chain.members.get(at)
        for name in sorted(step.reads[at] - written) if member else ():
            assert member
            elements, shares = step.elements(name), RANKS if member.by_share else ONE
            parts = [indexing.grains(member.loop, domain, i, elements) for i in indexing.loads(member.loop, name)]
            if (
                domain.equal(elements, count(indexing.sizes(member.loop.extents)))
                and domain.typical(elements / shares / chain.units) * 4 > chain.widest
                and any(domain.quotient(each, shares * chain.units) for each in parts)
            ):
                found[name] = member.by_share
        written |= step.writes[at]
    return found


def streams(chain: Chain, at: int, buffer: str) -> bool:
    """Whether that node uses each element of the buffer once, and is the last of a large chain to use it."""
    step, typical = chain.step, chain.step.domain.typical
    used_again = any(buffer in step.reads[later] | step.writes[later] for later in chain.nodes if later > at)
    if used_again or typical(footprint(chain)) < _STREAMING_BYTES:
        return False
    if at not in chain.members:
        return True
    loop = chain.members[at].loop
    loads, stores = indexing.loads(loop, buffer), indexing.stores(loop, buffer)
    by_data = any(index.name.startswith("_t") for place in loads + stores for index in place.indices)
    whole = typical(step.elements(buffer)) >= typical(count(indexing.sizes(loop.extents)))
    adds = any(store.adds for store in loop.stores if store.buffer == buffer)
    return whole and not by_data and not adds and not (loads and loop.row_wise)
